"""All the steps from a job to an automaton."""

import dataclasses
import json

import numpy as np
from jaxtyping import Int

from specjax.grammar import free_text
from specjax.grammar.automaton import BEFORE_ANSWER, IN_ANSWER, Automaton
from specjax.grammar.build.lift import lift
from specjax.grammar.build.machine import Edge, Machine, machine_of
from specjax.grammar.build.nfa import MAX_BOUNDED_DEPTH
from specjax.grammar.build.vocabulary import Vocabulary
from specjax.grammar.expressions import ALL_BYTES, ANY_BYTE, Expression, Repeat, Rule, choice, one_of, series
from specjax.grammar.job import Job, Thoughts
from specjax.grammar.limits import Budget, too_large
from specjax.grammar.narrow import with_a_way_to_the_end
from specjax.grammar.regular import utf8
from specjax.grammar.translate import Translator

_SPACE = one_of(b" \t\r\n")
_MOST_SPACES = 8  # around a model's thoughts, where a grammar waits


def compile_job(job: Job, vocabulary: Vocabulary) -> Automaton:
    budget = Budget()
    translator = Translator(budget)
    try:
        body = Repeat(ANY_BYTE) if job.format is None else translator.expression(json.loads(job.format))
        marked: tuple[Rule, ...] = ()
        if job.thoughts:
            body, marked = _after_thoughts(job.thoughts, body, None if job.format is None else _MOST_SPACES, budget)
        # Where a byte can be had only within longer tokens, the dead ends show only in a table of tokens.
        stack = job.stack and vocabulary.has_single_bytes
        machine = machine_of(Rule("the grammar", body), vocabulary.alphabet, budget, stack=stack, marked=marked)
    except RecursionError:
        raise too_large("it is nested too deeply") from None
    closers = _closers(machine, marked, job.thoughts, vocabulary) if job.thoughts else IN_ANSWER
    automaton = lift(
        machine, vocabulary, budget, closers=closers, prefix=utf8.literal(job.prefix), ends=bool(job.format)
    )
    if job.format and not stack:
        automaton = with_a_way_to_the_end(automaton)
    bounded = [
        f"{name!r:.80} nests at most {MAX_BOUNDED_DEPTH} deep where no bracket or keyword shows that it is over"
        for name in machine.bounded
    ]
    return dataclasses.replace(automaton, warnings=(*translator.warnings, *bounded))


def _after_thoughts(
    tags: Thoughts, answer: Expression, most_spaces: int | None, budget: Budget
) -> tuple[Expression, tuple[Rule, ...]]:
    """The whole output; and its rules that are not the answer, the thoughts first."""
    answer = Rule("the answer", answer)
    thoughts = Rule("thoughts", free_text.up_to({utf8.literal(tags.end): b""}, ALL_BYTES, budget, may_end=False))
    gap = Rule("the space before the answer", Repeat(_SPACE, 0, most_spaces))
    if tags.start is None:
        return series(thoughts, gap, answer), (thoughts, gap)
    opening = Rule("the tag before thoughts", series(Repeat(_SPACE, 0, most_spaces), utf8.literal(tags.start)))
    return choice([series(opening, thoughts, gap, answer), answer]), (thoughts, gap, opening)


def _closers(
    machine: Machine, marked: tuple[Rule, ...], tags: Thoughts, vocabulary: Vocabulary
) -> Int[np.ndarray, " S"]:
    end = tags.end.encode()

    def closes(state: int, text: bytes) -> bool:
        for byte in text:
            if machine.parts[state] is not marked[0]:
                return False
            state = Edge(*machine.edges[machine.table[state, machine.kinds[byte]]]).target
        return machine.parts[state] is not marked[0]

    closers = np.array([IN_ANSWER if part is None else BEFORE_ANSWER for part in machine.parts])
    for state, part in enumerate(machine.parts):
        if part is marked[0]:
            rest = next(end[-size:] for size in range(1, len(end) + 1) if closes(state, end[-size:]))
            closers[state] = vocabulary.first_token(rest)
    return closers
