"""The questions of a run, at each temperature and seed, and the prompt for each of their turns."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from specjax.bench.results.report import Row
from specjax.bench.settings import PromptsSettings
from specjax.bench.workloads.contexts import make_prompts
from specjax.text.prompt_files import read_prompts
from specjax.text.tokenizer import Tokenizer

_RANDOM_PROMPTS, _RANDOM_LENGTH = 4, 1024

type Turn = str | list[int]


@dataclasses.dataclass(frozen=True)
class Conversation:
    columns: Row  # the question's number and category, the temperature and the seed
    turns: Sequence[Turn]


def plan_conversations(settings: PromptsSettings, vocab_size: int) -> list[Conversation]:
    """Questions come outermost, so a run that is cut short has every setting for those that it reached."""
    questions: list[tuple[int, str, Sequence[Turn]]] = []
    if settings.prompts is None:
        prompts = make_prompts([], vocab_size, settings.limit or _RANDOM_PROMPTS, settings.context or _RANDOM_LENGTH)
        questions += [(number, "random", [ids]) for number, ids in enumerate(prompts.tolist(), 1)]
    else:
        seen = collections.Counter[str]()
        for number, question in enumerate(read_prompts(settings.prompts), 1):
            seen[question.category] += 1
            if settings.limit is None or seen[question.category] <= settings.limit:
                questions.append((number, question.category, question.turns))
    return [
        Conversation({"question": number, "category": category, "temperature": temperature, "seed": seed}, turns)
        for (number, category, turns), temperature, seed in itertools.product(
            questions, settings.temperatures, settings.seeds
        )
    ]


def encode(turns: Sequence[Turn], answers: Sequence[str], tokenizer: Tokenizer | None, *, raw: bool) -> list[int]:
    """The prompt for the turn that follows these answers."""
    if not isinstance(last := turns[len(answers)], str):
        return last
    assert tokenizer is not None
    said = [*(str(text) for pair in zip(turns, answers, strict=False) for text in pair), last]
    if raw:
        return tokenizer.encode("\n".join(said))
    roles = itertools.cycle(("user", "assistant"))
    return tokenizer.encode_chat([{"role": next(roles), "content": text} for text in said])
