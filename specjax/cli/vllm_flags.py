"""The flags of `vllm serve` that are spelled otherwise here, ask for what always holds, or have no like."""

from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand

from specjax import terminal
from specjax.errors import ConfigError

_RENAMED = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-ep": "--enable-expert-parallel",
    "--lora-modules": "--lora",
    "--enable-log-requests": "--log-requests",
    "--no-enable-log-requests": "--no-log-requests",
    "--disable-log-requests": "--no-log-requests",
    "--disable-uvicorn-access-log": "--no-log-requests",
    "--nnodes": "--num-hosts",
    "--node-rank": "--host-index",
}
_LISTS = ("--allowed-media-domains", "--lora", "--api-key")  # vLLM takes several values after one flag
_NOT_NEEDED = {
    "--enable-auto-tool-choice": "tool calls are always parsed",
    "--enable-reasoning": "reasoning is parsed if the template has it",
    "--enable-chunked-prefill": "prefill is always in chunks",
    "--enable-request-id-headers": "every reply has X-Request-Id",
    "--enable-prompt-tokens-details": "usage always has cached_tokens",
    "--enable-lora": "--lora and --max-loras make room for adapters",
    "--disable-log-stats": "no statistics are logged; see /metrics",
    "--async-scheduling": "scheduling always overlaps with the device",
    "--trust-remote-code": "a checkpoint's code is never run, and a model that needs it is refused",
}
# Taken with these values, which say what holds here anyway.
_ONLY_AS = {
    "--data-parallel-size": ("1",),
    "-dp": ("1",),
    "--scheduling-policy": ("priority",),
    "--tokenizer-mode": ("auto", "hf"),
    "--load-format": ("auto", "safetensors"),
    "--chat-template-content-format": ("auto",),
    "--runner": ("auto", "generate"),
    "--block-size": ("64",),
    "--swap-space": ("0",),
    "--cpu-offload-gb": ("0",),
}
_DRAFTER = "use --drafter, as in --drafter ngram,depth=4 or --drafter CHECKPOINT"
_ONE_GRAMMAR_ENGINE = "there is one engine for grammars; leave it out"
_NO_TLS = "put a proxy in front for TLS"
_ANSWERS = {
    "--model": "give the model first, as in specjax serve MODEL",
    "--speculative-config": _DRAFTER,
    "-sc": _DRAFTER,
    "--speculative-model": _DRAFTER,
    "--num-speculative-tokens": _DRAFTER,
    "--enforce-eager": "programs are always compiled, and kept for the next start",
    "--compilation-config": "programs are always compiled, and kept for the next start",
    "--max-num-batched-tokens": "chunks of a prompt are sized for you; --max-num-seqs limits the batch",
    "--kv-cache-memory-bytes": "use --kv-cache-tokens",
    "--num-gpu-blocks-override": "use --kv-cache-tokens",
    "--attention-backend": "use --backend",
    "--enable-prompt-embeds": "use --max-prompt-vectors",
    "--master-addr": "use --coordinator ADDRESS:PORT",
    "--master-port": "use --coordinator ADDRESS:PORT",
    "--distributed-executor-backend": "use --tensor-parallel-size, and --coordinator for several hosts",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--seed": "give a seed in each request",
    "--override-generation-config": "give those fields in each request, or edit generation_config.json",
    "--hf-overrides": "edit config.json, or use --max-model-len and --sliding-window",
    "--guided-decoding-backend": _ONE_GRAMMAR_ENGINE,
    "--structured-outputs-config": _ONE_GRAMMAR_ENGINE,
    "--allowed-headers": "a page in --allowed-origins may send any header",
    "--allowed-methods": "a page in --allowed-origins may use every route",
    "--ssl-keyfile": _NO_TLS,
    "--ssl-certfile": _NO_TLS,
    "--uvicorn-log-level": "use --no-log-requests for a quiet log",
}


class TakesVllmFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {flag: not each.is_flag for each in self.params if hasattr(each, "is_flag") for flag in each.opts}
        return super().parse_args(ctx, list(_translated(list(args), takes_value)))


def _translated(words: list[str], takes_value: dict[str, bool]) -> Iterator[str]:
    """`takes_value` has our own flags."""
    has_model = False
    while words:
        word = words.pop(0)
        if word == "--":
            yield from (word, *words)
            return
        if not word.startswith("-"):
            has_model = True
            yield word
            continue
        flag, has_value, value = word.partition("=")
        flag = flag.replace("_", "-").partition(".")[0]
        flag = _RENAMED.get(flag, flag)
        if has_value:
            words.insert(0, value)
        if flag == "--generation-config" and words[:1] in (["auto"], ["vllm"]):
            yield flag if words.pop(0) == "auto" else "--no-generation-config"
        elif takes_value.get(flag) and words:
            yield from (flag, words.pop(0))
            while flag in _LISTS and has_model and words and not words[0].startswith("-"):
                yield from (flag, words.pop(0))
        elif flag in takes_value or not _is_dealt_with(flag, words):
            yield f"{flag}={words.pop(0)}" if has_value else flag


def _is_dealt_with(flag: str, following: list[str]) -> bool:
    if flag in _ANSWERS:
        raise ConfigError(f"{flag} is vLLM's: {_ANSWERS[flag]}")
    if flag in _ONLY_AS and (not following or following.pop(0) not in _ONLY_AS[flag]):
        raise ConfigError(f"{flag} is vLLM's, and here can only be {' or '.join(_ONLY_AS[flag])}")
    if flag in _NOT_NEEDED:
        terminal.say(f"{flag} is not needed: {_NOT_NEEDED[flag]}")
    return flag in _ONLY_AS or flag in _NOT_NEEDED
