"""`specjax chat`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax.cli.compiling import CompileClock
from specjax.cli.engine import Engine, with_engine_options
from specjax.cli.failures import Terminated, one_line
from specjax.cli.reply import Reply
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import GenerationError, RequestError
from specjax.terminal import for_stdout, say, show

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.requests.results import Delta, Result
    from specjax.text.detokenizer import Detokenizer

_MODELS_OWN = "the model's own"


@with_engine_options
def chat(
    engine: Engine,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    colour: Annotated[bool, typer.Option("--colour", "--color", help="Show accepted drafts in green.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.", show_default="no limit")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default=_MODELS_OWN)] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.", show_default=_MODELS_OWN)] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much mass.", show_default=_MODELS_OWN)] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text, with any drafter.")] = None,
) -> None:
    """Talk to a model. Ctrl-C cuts a reply short, /clear starts again, and /exit or Ctrl-D leaves."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    given = {name: value for name, value in options.items() if value is not None}
    params = SamplingParams(max_tokens=max_tokens, lora=engine.only_lora, **given)
    llm = engine.load(max_num_seqs=1, generation_config="auto")
    with CompileClock() as clock:
        conversation = _Conversation(llm, params, system, colour, clock)
        conversation.rehearse()
        for line in _lines():
            if line == "/clear":
                conversation.history.clear()
            else:
                conversation.answer(line)


@dataclasses.dataclass
class _Conversation:
    llm: LLM
    params: SamplingParams
    system: str | None
    colour: bool
    clock: CompileClock
    history: list[dict[str, str]] = dataclasses.field(default_factory=list)

    def rehearse(self) -> None:
        """Refuse a base model, and compile what a short turn needs, before the user has typed one."""
        prompt = self._prompt({"role": "user", "content": "Hi"})
        self.llm.generate([prompt], SamplingParams(max_tokens=1, lora=self.params.lora))

    def answer(self, line: str) -> None:
        """The engine's prefix cache holds the earlier turns, so only what is new is prefilled."""
        question = {"role": "user", "content": line}
        pieces: list[str] = []
        self.clock.note_output()
        try:
            self._show(self._prompt(question), pieces)
        except Terminated:
            raise
        except KeyboardInterrupt:
            show("")
        except (RequestError, GenerationError) as error:
            if any(pieces):
                show("")
            say(f"error: {one_line(error)} (/clear starts a new conversation)")
            return
        self.history += [question, {"role": "assistant", "content": "".join(pieces)}]

    def _prompt(self, question: dict[str, str]) -> list[int]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return self.llm.apply_chat_template([*system, *self.history, question])

    def _show(self, prompt: list[int], pieces: list[str]) -> None:
        """The text is added to `pieces` as it comes, so that a reply that is cut short is kept."""
        assert self.llm.tokenizer
        detokenizer = self.llm.tokenizer.detokenizer(prompt)
        reply = Reply(self.llm.stream(prompt, self.params), self.clock)
        for delta in reply:
            text = _coloured(delta, detokenizer) if self.colour else for_stdout(delta.text or "")
            print(text, end="\n" if delta.result else "", flush=True)
            pieces.append(delta.text or "")
        say(_summary(reply.result, reply.wait, reply.speed))


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a line that is not text is refused alone
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line


def _coloured(delta: Delta, detokenizer: Detokenizer) -> str:
    """The delta's own text, cut where its tokens end. A character goes with the token that completes it."""
    rest, shown = delta.text or "", ""
    for token_id, drafted in zip(delta.token_ids, delta.drafted, strict=True):
        size = len(detokenizer.push([token_id]))
        piece = for_stdout(rest[:size])
        rest = rest[size:]
        shown += typer.style(piece, fg="green") if drafted and piece else piece
    return shown + for_stdout(rest)


def _summary(result: Result, wait: float, speed: float) -> str:
    parts = [
        f"{len(result.token_ids)} tokens at {speed:.1f} a second",
        f"{result.stats.tokens_per_round:.2f} a round",
        f"the first after {wait:.2f} s",
        f"{result.cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached",
    ]
    if result.finish_reason == "length":
        parts.append("cut off by --max-tokens or the context")
    return f"[{'; '.join(parts)}]"
