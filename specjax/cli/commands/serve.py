"""`specjax serve`."""

from __future__ import annotations

import itertools
import json
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax import terminal
from specjax.cli import common
from specjax.cli.engine import Engine, with_engine_options
from specjax.errors import ConfigError
from specjax.serve.settings import ServerSettings
from specjax.text.parsers import reasoning, tool_formats
from specjax.text.prompt_files import read_text

if TYPE_CHECKING:
    from specjax.engine.setup.loaded_model import FoundTarget
    from specjax.text.tokenizer import Tokenizer

_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@with_engine_options
def serve(
    engine: Engine,
    max_num_seqs: Annotated[int | None, typer.Option(help="The most samples that run at once.")] = None,
    max_prefill_share: Annotated[
        float, typer.Option(help="Of the time, for a flood of prompts beside other clients' streams. 1 is no limit.")
    ] = 0.15,
    gpu_memory_utilization: Annotated[float, typer.Option(help="The share of the card's memory to use.")] = 0.9,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse the cache of shared prefixes.")] = True,
    max_loras: Annotated[int, typer.Option(help="Room for adapters.", show_default="those of --lora")] = 0,
    allow_lora_updates: Annotated[bool, typer.Option(help="Let clients load and unload adapters.")] = False,
    max_prompt_vectors: Annotated[int, typer.Option(help="Room for the vectors of prompt_embeds.")] = 0,
    pin_system_prompt: Annotated[Path | None, typer.Option(help="A file with a system prompt to keep cached.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = ServerSettings.host,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = ServerSettings.port,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="MODEL")] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="A key that clients may send. Repeat it for more.", show_default="SPECJAX_API_KEY"),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="The origin of a web page that may use the server, or a JSON list of them.")
    ] = None,
    generation_config: Annotated[bool, typer.Option(help="Chats take defaults from generation_config.json.")] = True,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file, or its text.", show_default="the model's own")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, typer.Option(help="A JSON object of arguments for the template.")
    ] = None,
    tool_call_parser: Annotated[
        str, typer.Option(help=f"{', '.join(tool_formats.FORMATS)}, or auto: as the template has it.")
    ] = "auto",
    reasoning_parser: Annotated[
        str, typer.Option(help=f"{', '.join(reasoning.FORMATS)}, none, or auto: as the template has it.")
    ] = "auto",
    log_requests: Annotated[bool, typer.Option(help="Write a line for each request, without its text.")] = True,
    max_body_bytes: Annotated[int, typer.Option(help="A larger body gets a 413.")] = ServerSettings.max_body_bytes,
    max_media_bytes: Annotated[
        int, typer.Option(help="By how much it may be larger, if the model takes images or audio.")
    ] = ServerSettings.max_media_bytes,
    max_audio_seconds: Annotated[
        float, typer.Option(help="A longer recording to transcribe gets a 400.")
    ] = ServerSettings.max_audio_seconds,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(help="A host that a chat's images and audio may be fetched from. Repeat it.")
    ] = None,
    allowed_local_media_path: Annotated[
        str | None, typer.Option(help="A folder that a chat's file URLs may lead into.")
    ] = None,
    max_queue: Annotated[int, typer.Option(help="More requests under way get a 429.")] = ServerSettings.max_queue,
    max_n: Annotated[int, typer.Option(help="More choices in a request get a 400.")] = ServerSettings.max_n,
    client_timeout: Annotated[
        float, typer.Option(help="Seconds before a client that does not send or read is dropped.")
    ] = ServerSettings.client_timeout,
    drain_timeout: Annotated[
        float, typer.Option(help="Seconds that requests have to finish after SIGTERM.")
    ] = ServerSettings.drain_timeout,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    settings = ServerSettings(
        served_model_name=served_model_name or engine.model,
        host=host,
        port=port,
        api_key=api_key or _keys_in_environment(),
        allowed_origins=[origin for text in allowed_origins or () for origin in _origins(text)],
        generation_config=generation_config,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        default_chat_template_kwargs=_template_arguments(default_chat_template_kwargs),
        log_requests=log_requests,
        allow_lora_updates=allow_lora_updates,
        max_body_bytes=max_body_bytes,
        max_media_bytes=max_media_bytes,
        max_audio_seconds=max_audio_seconds,
        allowed_media_domains=allowed_media_domains or (),
        allowed_local_media_path=allowed_local_media_path,
        max_queue=max_queue,
        max_n=max_n,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
    )
    if allow_lora_updates and not (max_loras or engine.loras):
        raise ConfigError("--allow-lora-updates needs room for adapters; give --max-loras")
    if 0 < max_loras < len(engine.loras):
        raise ConfigError(f"--max-loras is {max_loras}, and --lora names {len(engine.loras)} adapters")
    if settings.served_model_name in engine.loras:
        raise ConfigError(f"The model and one of its adapters are both called {settings.served_model_name!r}")
    if pin_system_prompt is not None and not enable_prefix_caching:
        raise ConfigError("--pin-system-prompt needs the prefix cache; leave out --no-enable-prefix-caching")
    system_prompt = None if pin_system_prompt is None else read_text(pin_system_prompt).removesuffix("\n")
    template = None if chat_template is None else _template_text(chat_template)
    share = _claim_memory(gpu_memory_utilization)

    from specjax.serve import server

    server.listen(settings).close()  # a port that is taken should not cost the minutes of loading and compiling
    common.import_engine()

    from specjax.engine.setup.loaded_model import FoundTarget
    from specjax.model.encoder_decoder import EncoderDecoderConfig
    from specjax.serve.served import Served

    found = FoundTarget.of(engine.model, engine.revision, engine.tokenizer)
    tokenizer, pinned = _check_model(engine, found, template, system_prompt)
    has_chats = not isinstance(found.config, EncoderDecoderConfig)
    llm = engine.load(
        tokenizer=tokenizer,
        max_num_seqs=max_num_seqs,
        max_prefill_share=max_prefill_share,
        gpu_memory_utilization=share,
        enable_prefix_caching=enable_prefix_caching,
        max_loras=max_loras or len(engine.loras),
        max_prompt_vectors=max_prompt_vectors,
        generation_config="auto" if generation_config and has_chats else "specjax",
    )
    terminal.say(Served.of(llm, settings).describe())
    compiling = llm.warm_up_in_background()
    if pinned:
        llm.pin_prefix(pinned)
    threading.Thread(target=_report, args=[compiling], daemon=True).start()
    server.serve(llm, settings)


def _report(compiling: list[Future[None]]) -> None:
    failed = sum(future.exception() is not None for future in compiling)
    terminal.say(f"Compiling failed for {failed} of the programs" if failed else "Every batch size is ready")


def _keys_in_environment() -> list[str] | None:
    """A single key may hold commas and spaces, so several have a variable of their own."""
    keys = []
    if "SPECJAX_API_KEY" in os.environ:
        keys.append(os.environ["SPECJAX_API_KEY"])
    if "SPECJAX_API_KEYS" in os.environ:
        keys += [key.strip() for key in os.environ["SPECJAX_API_KEYS"].split(",")]
    if "" in keys:
        raise ConfigError("A key in SPECJAX_API_KEY or SPECJAX_API_KEYS is empty. To serve without keys, unset both.")
    return keys or None


def _origins(text: str) -> list[str]:
    try:
        return json.loads(text) if text.startswith("[") else [text]
    except ValueError as error:
        raise ConfigError(f"--allowed-origins is not a valid JSON list: {error}") from None


def _template_arguments(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise ConfigError(f"--default-chat-template-kwargs is not valid JSON: {error}") from None


def _template_text(given: str) -> str:
    text = given if "{{" in given or "{%" in given else read_text(Path(given))
    if not text.strip():
        raise ConfigError(f"--chat-template names an empty file, {given}")
    return text


def _check_model(
    engine: Engine, found: FoundTarget, template: str | None, system_prompt: str | None
) -> tuple[Tokenizer, list[int]]:
    """Refuse what only a server cannot use, before any weights are fetched. Also returns the tokens to pin."""
    from specjax.serve.served import need_tokenizer

    tokenizer = need_tokenizer(found.tokenizer)
    if template is not None:
        tokenizer = tokenizer.with_chat_template(template)
    if system_prompt is None:
        return tokenizer, []
    pinned = _start_of_chats(tokenizer, system_prompt)
    context = engine.max_model_len or found.config.max_positions
    if len(pinned) >= context:
        raise ConfigError(f"--pin-system-prompt comes to {len(pinned)} tokens, and the context holds {context}")
    return tokenizer, pinned


def _claim_memory(share: float) -> float:
    """Give JAX this share of the card, unless the user has given it one. Returns the engine's share of JAX's."""
    if not 0 < share <= 1:
        raise ConfigError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share}")
    if any(name in os.environ for name in _MEMORY_VARIABLES):
        return share
    os.environ[_MEMORY_VARIABLES[0]] = str(share)
    return 1.0


def _start_of_chats(tokenizer: Tokenizer, system_prompt: str) -> list[int]:
    """The tokens that come before the user's first words, whatever those are."""
    system = {"role": "system", "content": system_prompt}
    one, other = (tokenizer.encode_chat([system, {"role": "user", "content": text}]) for text in "a1")
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
