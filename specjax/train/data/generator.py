"""The target writes its own data: answers to prompts, and the prompts too if there are none."""

import dataclasses
import functools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjax.checksums import digest
from specjax.decode import Sampling, Status, create_pools, jit_generate, pad_prompts
from specjax.decode.state import Pools
from specjax.errors import TrainingError
from specjax.kernels.device import device_profile
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.cache import Cache
from specjax.train.data.examples import Example, Prompt, shared_start
from specjax.train.data.quoting import Exchange, quoting_prompts
from specjax.train.fitting.compiler import Compiler, Program
from specjax.train.settings import Plan

# Left to itself, a model asks much the same thing each time. A first word or two spreads it over kinds of task.
_OPENINGS = (
    *("Write a", "Write a short story about", "Write a Python function that", "Write a program", "Write a letter"),
    *("Explain", "Explain why", "Describe", "Compare", "Summarize", "List"),
    *("Give me", "Suggest", "Create a", "Rewrite"),
    *("What", "What is", "What are", "How", "How do I", "How many", "Why", "Which", "Who", "When", "Can you", "If"),
    *("Solve", "Find the", "Calculate", "Given", "Suppose", "Imagine you are", "You are a", "I", "I need", "My", "A"),
)
_PROMPT_TOKENS = 24
_CPU_PAGE_SIZE = 16
_SHARE_OF_MEMORY = 0.25
_MOST_ROWS, _MOST_LONG_ROWS, _SHORT_PROMPT = 1024, 256, 128  # all rows prefill at once, which takes memory too
_ROWS_FOR_EACH_QUOTING = 4


@dataclasses.dataclass(frozen=True)
class DataGenerator:
    """It writes a batch at a time, and keeps each batch in a file named after the prompts and how they are answered."""

    target: Target
    tokenizer: Tokenizer
    plan: Plan
    prompts: Sequence[Prompt]  # empty to make them up
    cache: Cache

    @property
    def rows(self) -> int:
        if self.plan.on_cpu:
            return 64 if (self.plan.minutes or 10) >= 10 else 16  # a batch must be a small part of the time
        config = self.target.config
        token = 2 * config.num_layers * config.num_kv_heads * config.head_dim * self.target.dtype.itemsize
        width = self._answer_width([])
        fitting = _SHARE_OF_MEMORY * self.plan.memory // (token * (width + self._most_answered))
        return int(np.clip(fitting, 1, _MOST_ROWS if width <= _SHORT_PROMPT else _MOST_LONG_ROWS))

    def cached(self) -> Iterator[list[Example]]:
        """The batches written so far, by this run or another."""
        done = 0
        while batch := self.cache.answers(self.name, done):
            done += len(batch)
            yield batch

    def warm_up(self, compiler: Compiler, done: int, wanted: int) -> list[Program]:
        """Start to compile what `write` runs."""
        rows = min(self.rows, wanted)
        shapes = [(rows, self._answer_width(self.prompts[done : done + rows]), self._most_answered)]
        if self._invents_turns:
            shapes.insert(0, (rows, self._opening_width, self._most_invented))
        if quoting := self._quoting_rows(rows):
            shapes.append((quoting, *self._quoting_shape))

        def lower(rows: int, width: int, most: int) -> jax.stages.Lowered:
            pools = jax.eval_shape(lambda: self._pools(rows, width + most))
            arguments = self._arguments([[0]], np.arange(rows), width, most, 1.0)
            return jit_generate.lower(self.target, **arguments, pools=pools)

        return [compiler.start(("write", *shape), functools.partial(lower, *shape)) for shape in shapes]

    def write(self, done: int, wanted: int) -> list[Example]:
        """The batch that follows the first `done` examples, of `wanted` in all."""
        rows = min(self.rows, wanted)
        numbers = np.arange(done, done + rows)
        questions = [] if self.prompts else self._invent(numbers)
        encode = self._asked if self._invents_turns else self.tokenizer.encode
        prompts = [*self.prompts[done : done + rows], *map(encode, questions)]
        width = self._answer_width(prompts)
        answers = self._continue(prompts, numbers, width, self._most_answered, self.plan.temperature)
        if quoting := self._quoting_rows(rows):
            width, most = self._quoting_shape
            rng = random.Random(f"{self.plan.seed} {done}")
            more = quoting_prompts(list(map(Exchange, questions, answers)), quoting, width, self.tokenizer, rng)
            prompts += more
            answers += self._continue(more, done + rows + np.arange(quoting), width, most, self.plan.temperature)
        self.cache.keep_answers(self.name, done, prompts, answers)
        return [Example.answered(*pair) for pair in zip(prompts, answers, strict=True)]

    @functools.cached_property
    def _stops(self) -> tuple[int, ...]:
        return end_of_turn_ids(self.target.config, self.tokenizer)

    @functools.cached_property
    def name(self) -> str:
        plan = self.plan
        prompts = b"[%b]" % b", ".join(repr(list(prompt)).encode() for prompt in self.prompts)
        return digest([plan.raw, plan.temperature, plan.max_length, plan.seed, prompts if self.prompts else _OPENINGS])

    @property
    def _invents_turns(self) -> bool:
        return not (self.prompts or self.plan.raw) and bool(self.tokenizer.chat_template)

    @property
    def _most_invented(self) -> int:
        return min(_PROMPT_TOKENS, self.plan.max_length // 8)

    @property
    def _most_answered(self) -> int:
        """A batch waits for its longest answer, so a short run that asks its own questions fills narrow batches."""
        if self.plan.is_short and not self.prompts:
            narrow = min(self.plan.rows)
            return max(narrow - self._answer_width([]), narrow // 2)
        return 3 * self.plan.max_length // 4

    def _quoting_rows(self, rows: int) -> int:
        """On a CPU, long prompts would leave no time for the answers."""
        return rows // _ROWS_FOR_EACH_QUOTING if self._invents_turns and not self.plan.on_cpu else 0

    @property
    def _quoting_shape(self) -> tuple[int, int]:
        """The most tokens of a prompt and of its answer."""
        most = min(self._most_answered, self.plan.max_length // 4)
        return self.plan.max_length - most, most

    @functools.cached_property
    def _opening_width(self) -> int:
        return _width_for(max(map(len, self._open_turns.values())))

    @functools.cached_property
    def _longest_prompt(self) -> int:
        """That a batch is padded for, since each width compiles. On a CPU padding costs more than that."""
        if self.prompts:
            return 1 if self.plan.on_cpu else max(map(len, self.prompts))
        if self._invents_turns:
            return max(len(self._asked(opening)) for opening in _OPENINGS) + self._most_invented
        return max(len(self.tokenizer.encode(opening)) for opening in _OPENINGS)

    def _answer_width(self, prompts: Sequence[Prompt]) -> int:
        return _width_for(max([self._longest_prompt, *map(len, prompts)]))

    def _invent(self, numbers: np.ndarray) -> list[str]:
        """The model continues a user's turn (Xu et al., "Magpie", 2024). One with no template continues the words."""
        openings = [_OPENINGS[number % len(_OPENINGS)] for number in numbers]
        if not self._invents_turns:
            return openings
        starts = [self._open_turns[opening] for opening in openings]
        rests = self._continue(starts, numbers + 2**30, self._opening_width, self._most_invented, 1.0)
        questions = []
        for opening, start, rest in zip(openings, starts, rests, strict=True):
            text = opening + self.tokenizer.detokenizer(start).push([t for t in rest if t not in self._stops])
            sentences = re.match(r".*[.?!](?=\s|$)", text, re.DOTALL)
            questions.append(sentences[0] if sentences else text)
        return questions

    @functools.cached_property
    def _open_turns(self) -> dict[str, Prompt]:
        pairs = {opening: (self._asked(f"{opening} one"), self._asked(f"{opening} two")) for opening in _OPENINGS}
        return {opening: one[: shared_start(one, other)] for opening, (one, other) in pairs.items()}

    def _asked(self, text: str) -> Prompt:
        return self.tokenizer.encode_chat([{"role": "user", "content": text}])

    def _continue(
        self, prompts: Sequence[Prompt], numbers: np.ndarray, width: int, most: int, temperature: float
    ) -> list[Prompt]:
        arguments = self._arguments(prompts, numbers, width, most, temperature)
        out = jit_generate(self.target, **arguments, pools=self._pools(len(numbers), width + most))
        tokens, lengths, status = jax.device_get((out.tokens, out.lengths, out.status))
        if failed := set(status.tolist()) - {Status.STOP, Status.LENGTH}:
            raise TrainingError(f"The target could not answer a prompt: {Status(failed.pop()).name}")
        return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)][: len(prompts)]

    def _arguments(
        self, prompts: Sequence[Prompt], numbers: np.ndarray, width: int, most: int, temperature: float
    ) -> dict[str, Any]:
        # Each shape compiles, so a short batch is filled up with one-token rows.
        padded, lengths = pad_prompts([*prompts, *[[0]] * (len(numbers) - len(prompts))], width)
        return {
            "prompts": padded,
            "prompt_lengths": lengths,
            "max_tokens": most,
            "sampling": Sampling.create(len(numbers), temperature=temperature, seed=self.plan.seed, sample=numbers),
            "stop_tokens": np.array(self._stops, np.int32),
        }

    def _pools(self, rows: int, length: int) -> Pools:
        # XLA's attention gathers whole pages, and on a CPU a large batch of them falls out of the processor's cache.
        page_size = _CPU_PAGE_SIZE if device_profile().is_cpu else PAGE_SIZE
        return create_pools(self.target, None, batch=rows, max_length=length, page_size=page_size)


def _width_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), 16)
