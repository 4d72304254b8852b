"""`specjax generate`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax.cli.batch import Answer, answer_in_order
from specjax.cli.compiling import CompileClock
from specjax.cli.engine import Engine, with_engine_options
from specjax.cli.failures import undisturbed
from specjax.cli.reply import Reply
from specjax.cli.transcript import Transcript
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import RequestError
from specjax.paths import expand
from specjax.terminal import say, show
from specjax.text.prompt_files import read_json, read_prompts, read_stream

if TYPE_CHECKING:
    from specjax.engine.llm import LLM
    from specjax.engine.requests.job import Job
    from specjax.engine.requests.prompts import Prompt

_BATCHES_AHEAD = 16  # keeps the batch full while short answers wait to be written after a long one


@with_engine_options
def generate(
    engine: Engine,
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Without one, it is read from stdin.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file of prompts: text, JSON, JSON Lines or CSV.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image that goes before each prompt. Repeat it.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A recording, likewise.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens for each prompt.")] = 256,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="1")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.", show_default="all")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the odds.", show_default="1")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text, with any drafter.")] = None,
    more: Annotated[
        str,
        typer.Option("--params", help='Other fields of SamplingParams, as JSON: {"stop": "."}.', show_default=False),
    ] = "{}",
    json_schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema for the output.")] = None,
    generation_config: Annotated[bool, typer.Option(help="Take defaults from generation_config.json.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")] = False,
) -> None:
    """Answer a prompt, or a file of them."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    params = _params(more, json_schema, **sampling, max_tokens=max_tokens, lora=engine.only_lora)
    texts = _texts(prompt, prompts)
    media = _media(image=image, audio=audio)
    alone = len(texts) == params.n == 1
    llm = engine.load(max_num_seqs=1 if alone else None, generation_config="auto" if generation_config else "specjax")

    def encode(text: str) -> Prompt:
        if raw or llm.is_encoder_decoder:
            return {"prompt": text, "multi_modal_data": media} if media else text
        parts = [{"type": kind, kind: file} for kind, files in media.items() for file in files]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        return llm.apply_chat_template([{"role": "user", "content": content}])

    transcript = Transcript(texts, params.n, as_json=as_json)
    with CompileClock() as clock:
        if alone:
            speed = _answer_one(Reply(llm.stream(encode(texts[0]), params), clock), transcript, as_json=as_json)
        else:
            began = clock.now()
            _answer_many(llm, texts, encode, params, transcript, clock)
            speed = transcript.totals.tokens / (clock.now() - began)
    if transcript.totals.first:
        sampled = params.with_defaults(llm.generation_defaults if generation_config else {}).temperature > 0
        say(transcript.totals.summary(speed, clock.seconds, sampled=sampled))
    if transcript.failed:
        sys.exit(f"error: {transcript.failed} of the {len(texts)} prompts failed")


def _answer_one(reply: Reply, transcript: Transcript, *, as_json: bool) -> float:
    """Returns the speed."""
    for delta in reply:
        if not as_json:
            show(delta.text or "", end="\n" if delta.result else "")
    if as_json:
        with undisturbed():
            transcript.write(Answer(1, [reply.result]))
    else:
        transcript.totals.add(reply.result)
    return reply.speed


def _answer_many(
    llm: LLM,
    texts: list[str],
    encode: Callable[[str], Prompt],
    params: SamplingParams,
    transcript: Transcript,
    clock: CompileClock,
) -> None:
    from specjax.engine.setup.capacity import most_rows

    def submit(text: str) -> Job:
        return llm.submit(encode(text), params, group=("prompts",))  # one group runs in order

    def write(answer: Answer) -> None:
        if answer.number == 1 and isinstance(answer.error, RequestError):
            submit("Hi").cancel()  # a fault in the options or the template is raised once, and not for every prompt
        transcript.write(answer)
        clock.note_output()

    has_logits = params.return_prompt_logits or params.return_generation_logits
    samples = most_rows(None) * (1 if has_logits else _BATCHES_AHEAD)
    try:
        answer_in_order(texts, submit, write, window=max(samples // params.n, 2))
    except KeyboardInterrupt:
        if unanswered := transcript.unanswered():
            with contextlib.suppress(OSError):  # the terminal may have hung up
                say(f"These prompts were not finished: {unanswered}")
        raise


def _params(text: str, schema: Path | None, **options: Any) -> SamplingParams:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"--params is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(f"--params must be a JSON object, not {text!r:.60}")
    if schema is not None:
        options["json_schema"] = json.dumps(read_json(schema))
    for name in fields:
        if name in options:
            raise RequestError(f"Give {name} as --{name.replace('_', '-')}, and not in --params")
        if name not in {field.name for field in dataclasses.fields(SamplingParams)}:
            raise RequestError(f"In --params, {name!r} is no field of SamplingParams")
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
        fields["logit_bias"] = {int(key) if key.isdecimal() else key: value for key, value in bias.items()}
    return SamplingParams(**fields, **{name: value for name, value in options.items() if value is not None})


def _media(**given: list[Path] | None) -> dict[str, list[Path]]:
    """A mistyped name is refused before the model loads."""
    media = {kind: files for kind, files in given.items() if files}
    for file in itertools.chain(*media.values()):
        if not expand(file).exists():
            raise RequestError(f"There is no file {file}")
    return media


def _texts(prompt: str | None, file: Path | None) -> list[str]:
    if file is not None:
        if prompt is not None:
            raise RequestError("Give a prompt or --prompts, not both")
        return [question.turns[0] for question in read_prompts(file)]
    if prompt is None and not sys.stdin.isatty():
        prompt = read_stream(sys.stdin.buffer, "stdin").removesuffix("\n")
    if not prompt:
        raise RequestError("There is no prompt. Give one as an argument, on stdin, or with --prompts FILE.")
    return [prompt]
