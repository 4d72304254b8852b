"""The front door: prompts in, results out."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.decode.accept import Rule
from specjax.decode.state import Decoder, Pools
from specjax.engine.capacity import plan_capacity
from specjax.engine.drafters import DrafterLike, build_drafter
from specjax.engine.params import SamplingParams, is_integer
from specjax.engine.request import Request
from specjax.engine.results import Delta, Result
from specjax.engine.rules import build_rule, check_rule_fits, may_adapt
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler
from specjax.engine.tokenizer import Message, Tokenizer
from specjax.engine.weights import snapshot, with_values
from specjax.errors import ConfigError, GenerationError, RequestError
from specjax.model.checkpoint import load_model, open_checkpoint
from specjax.model.checkpoint.tensor import float_dtype
from specjax.model.llama import Llama
from specjax.paged_attention.backend import choose_backend

type Prompt = str | Sequence[int]


class LLM:
    """A model, its drafter and their cache, on the default device. It may be called from several threads.

    Args:
        model: A hub id, a Hugging Face folder, a converted folder, or a `Llama` in memory.
        drafter: A model in any of those forms, a name such as "ngram", a `DrafterConfig`, a `Drafter`, or None.
        acceptance: "shared-noise", "rejection", "typical", or a rule from `specjax.decode`.
        adaptive: Draft less, or not at all, while that is faster. On by default where it cannot change the text.
        tokenizer: A folder, a hub id or a transformers tokenizer, in place of the model's own.
        dtype: "auto" keeps the weights' dtype, except that a CPU runs a checkpoint in float32, its fastest.
        backend: "mosaic", "xla", or "auto" for Mosaic wherever it can run. Results say which ran.
        max_model_len: The longest prompt and output together. By default the model's, or as much of it as fits.
        max_num_seqs: The most requests that run at once. By default 64 on a GPU and 8 on a CPU.
        kv_cache_tokens: The cache's size over all requests. By default at most half of the free memory.
        progress: Show progress bars on stderr while weights load.
    """

    def __init__(
        self,
        model: str | Path | Llama,
        drafter: DrafterLike = None,
        *,
        acceptance: Rule | str = "shared-noise",
        adaptive: bool | None = None,
        tokenizer: Any = None,
        dtype: DTypeLike = "auto",
        backend: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        kv_cache_tokens: int | None = None,
        progress: bool = False,
    ) -> None:
        chosen = None if isinstance(dtype, str) and dtype == "auto" else float_dtype(dtype)
        rule = build_rule(acceptance)
        adaptive = may_adapt(rule, adaptive)
        self._tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
        if isinstance(model, Llama):
            target = snapshot(model, chosen)
        elif isinstance(model, str | Path):
            checkpoint = open_checkpoint(model)
            self._tokenizer = self._tokenizer or Tokenizer.from_folder(checkpoint.folder)
            widened = jnp.float32 if chosen is None and jax.default_backend() == "cpu" else chosen
            target = snapshot(load_model(checkpoint, widened, progress=progress))
        else:
            raise ConfigError(f"A model is a hub id, a folder or a specjax.Llama, not {type(model).__name__}")

        built = build_drafter(drafter, target, self._tokenizer, progress=progress)
        pools = jax.eval_shape(lambda: Pools.create(target, built, num_pages=1))
        decoder = Decoder(target, built, choose_backend(backend, pools.each()), rule)
        check_rule_fits(decoder)
        capacity = plan_capacity(target, built, max_model_len, max_num_seqs, kv_cache_tokens)

        self._eos = target.config.eos_token_ids
        if not self._eos and self._tokenizer and self._tokenizer.eos_token_id is not None:
            self._eos = (self._tokenizer.eos_token_id,)
        self._runner = Runner(decoder, capacity, num_stop_tokens=max(len(self._eos), 1), adaptive=adaptive)
        self._scheduler = Scheduler(self._runner)

    @property
    def backend(self) -> str:
        return self._runner.decoder.backend

    @property
    def max_model_len(self) -> int:
        return self._runner.capacity.max_model_len

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Continue each prompt, given as text or as token ids. Every one is checked before any is run."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts and {len(each)} params; give one, or one for each")
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(self._request(prompt, own))
            except RequestError as error:
                raise RequestError(f"Prompt {index + 1}: {error}" if len(prompts) > 1 else str(error)) from None

        with self._scheduler.serving(requests):
            for request in requests:
                while request.outcome is None:
                    self._scheduler.step()
        return [self._result(request) for request in requests]

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result:
        """Answer a conversation."""
        return self.generate([self.apply_chat_template(messages)], params)[0]

    def apply_chat_template(self, messages: Sequence[Message]) -> list[int]:
        """A conversation as a prompt, for streaming it or for generating many at once."""
        return self._need_tokenizer().encode_chat(messages)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """Yield the output in pieces. Closing or dropping the iterator cancels the request."""
        request = self._request(prompt, params)
        request.streaming = True
        return self._deltas(request)

    def update_weights(self, weights: Llama | nnx.State) -> None:
        """Use these values for the target from now on. Nothing compiles, and the caller's arrays are only read."""
        decoder = self._runner.decoder
        self._scheduler.swap(decoder.replace(target=with_values(decoder.target, weights, decoder.target.dtype)))

    def warm_up(self, batch_sizes: Sequence[int] | None = None) -> None:
        """Compile now what batches of these sizes, or of any size, would otherwise compile when they first need it."""
        possible = range(1, self._runner.capacity.max_num_seqs + 1)
        if bad := [size for size in batch_sizes or () if not is_integer(size) or size not in possible]:
            raise ConfigError(f"A batch size must be from 1 to max_num_seqs, which is {possible[-1]}, not {bad[0]!r}")
        self._scheduler.warm_up(possible if batch_sizes is None else batch_sizes)

    def _deltas(self, request: Request) -> Iterator[Delta]:
        detokenizer = self._tokenizer.detokenizer(request.prompt) if self._tokenizer else None
        sent, ended = 0, False
        with self._scheduler.serving([request]):
            while not ended:
                while request.outcome is None and len(request.output) == sent:
                    self._scheduler.step()
                # In this order, because another thread's step may add tokens and then end the request.
                ended, ids = request.outcome is not None, request.output[sent:]
                sent += len(ids)
                result = self._result(request) if ended else None
                text = None
                if detokenizer:
                    text = detokenizer.push(_spoken(ids, request)) + (detokenizer.flush() if ended else "")
                yield Delta(text=text, token_ids=ids, result=result)

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}")
        ids = self._need_tokenizer().encode(prompt) if isinstance(prompt, str) else _token_ids(prompt)
        vocab_size, longest = self._runner.decoder.target.config.vocab_size, self.max_model_len
        if not ids:
            raise RequestError("The prompt is empty")
        if len(ids) > longest:
            raise RequestError(f"The prompt has {len(ids)} tokens, and the context holds {longest}; shorten it")
        if min(ids) < 0 or max(ids) >= vocab_size:
            bad = next(token for token in ids if not 0 <= token < vocab_size)
            raise RequestError(f"The token id {bad} is outside the model's vocabulary of 0 to {vocab_size - 1}")
        return Request(
            prompt=ids,
            params=params,
            seed=secrets.randbits(53) if params.seed is None else int(params.seed),  # 53 bits survive any JSON reader
            limit=min(len(ids) + (params.max_tokens or longest), longest),
            stop_tokens=() if params.ignore_eos else self._eos,
        )

    def _result(self, request: Request) -> Result:
        assert request.outcome is not None
        if isinstance(request.outcome, GenerationError):
            raise request.outcome
        text = None
        if self._tokenizer:
            detokenizer = self._tokenizer.detokenizer(request.prompt)
            text = detokenizer.push(_spoken(request.output, request)) + detokenizer.flush()
        return Result(
            text=text,
            token_ids=request.output,
            prompt_token_ids=request.prompt,
            finish_reason=request.outcome,
            stats=request.stats,
            seed=request.seed,
            backend=self.backend,
            fidelity=self._runner.decoder.rule.fidelity.value,
        )

    def _need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("This model has no tokenizer. Pass tokenizer= to LLM, or give prompts as token ids.")
        return self._tokenizer


def _token_ids(prompt: Any) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
    if not isinstance(ids, list | tuple) or not all(map(is_integer, ids)):
        raise RequestError(f"A prompt is a string or a list of token ids, not {prompt!r:.60}")
    return [int(token) for token in ids]


def _spoken(ids: list[int], request: Request) -> list[int]:
    """The token that stopped a request is no part of its text, even if the tokenizer does not call it special."""
    return [token for token in ids if token not in request.stop_tokens]
