"""The suite that every model family passes, ours and yours."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from specjax.cache.none import NoCache
from specjax.decode.drafting.drafter import Context, Drafter, Memory
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.decode.scoring import token_logprobs
from specjax.decode.tree import Tree
from specjax.engine.llm import LLM
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.media import MediaItem
from specjax.engine.requests.prompts import Prompt
from specjax.engine.requests.results import Result
from specjax.engine.setup.weights import cast
from specjax.errors import ConfigError, GenerationError, ModelError
from specjax.model.encoder_decoder import EncoderDecoderConfig, text_piece
from specjax.model.encoders.encoder import Inputs, Piece
from specjax.model.loading.kinds import load_model
from specjax.model.parallel.sharding import check_divides
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE

_NEW_TOKENS = 48
_PARAMS = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, return_generation_logits=True)


@dataclasses.dataclass(frozen=True)
class ModelReport:
    errors: dict[str, float]  # for each check that ran, the largest error in a logit over the largest logit
    skipped: dict[str, str]  # for each that did not, why


class _Oracle(Drafter):
    """It knows the text, and puts a wrong draft before each right one, so that committing has to move the path."""

    text: Int[Array, " T"]
    size = 6
    depth = 3

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        rows = context.rows
        right = self.text.at[rows.cached[:, None] + jnp.array([0, 1, 1, 2, 2, 3])].get(mode="clip")
        tokens = (right + jnp.array([0, 1, 0, 1, 0, 0])) % context.target.config.vocab_size
        parents = jnp.broadcast_to(jnp.array([0, 0, 0, 2, 2, 4]), tokens.shape)
        return Tree(tokens, parents, jnp.full_like(rows.cached, self.size), self.depth), memory


@dataclasses.dataclass(frozen=True)
class _Source:
    """What an encoder-decoder model reads in every check, and the tokens that a model needs in every prompt."""

    start: tuple[int, ...] = ()
    piece: Piece | None = None
    end: tuple[int, ...] = ()

    @classmethod
    def of(cls, target: Target, given: ArrayLike | None) -> Self:
        config = target.config
        if not isinstance(config, EncoderDecoderConfig):
            if given is not None:
                raise ConfigError("source is for an encoder-decoder model")
            infilling = config.infilling
            return cls(end=(infilling.generation_mask, infilling.start_token)) if infilling else cls()
        random = np.random.default_rng(0)
        if config.audio_shape is None:
            ids = random.integers(config.vocab_size, size=PAGE_SIZE + 5) if given is None else np.ravel(given)
            return cls((config.start_token,), text_piece(ids.tolist()))
        mel = random.standard_normal(config.audio_shape) if given is None else np.reshape(given, config.audio_shape)
        return cls((config.start_token,), Piece({"mel": mel.astype(np.float32)}, mel.shape[1] // 2))

    def framed(self, ids: list[int]) -> list[int]:
        """As many tokens, with those that are needed in their places and no earlier."""
        filler = min({0, 1, 2} - {*self.end})
        inner = [filler if token in self.end else token for token in ids[len(self.start) : len(ids) - len(self.end)]]
        return [*self.start, *inner, *self.end]

    def prompt(self, ids: list[int]) -> Prompt:
        if self.piece is None:
            return ids
        if "mel" in self.piece.inputs:
            return {"prompt_token_ids": ids, "multi_modal_data": {"audio": MediaItem.of(0, [self.piece])}}
        return {"encoder_prompt": self.piece.inputs["tokens"][: self.piece.count], "decoder_prompt": ids}

    def model(self, target: Any) -> Target:
        """With the encoder's output as the engine computes it."""
        return target if self.piece is None else _with_source(target, self.piece.inputs, self.piece.count)


def check_model(
    model: str | Path | Target,
    tokens: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    source: ArrayLike | None = None,
    prompt_length: int = 200,
    tolerance: float = 1e-4,
) -> ModelReport:
    """Run a model in every way that specjax can, and raise a `ModelError` that names the first to differ.

    In float32, a pass over `tokens` with no cache must give `logits`, which come from another implementation. Such a
    pass is then the reference for the engine, whose cache starts full of NaN: a prefill in chunks and single steps,
    trees, a cached prefix, and two devices if there are two. Last, in bfloat16, those ways must give the same bits.
    Make `prompt_length` longer than the model's sliding window. For an encoder-decoder model, `source` is the ids or
    the mel spectrogram that go with `tokens`; by default it is random.
    """
    if (tokens is None) != (logits is None):
        raise ConfigError("Give both tokens and the logits that are expected for them, or neither")
    target = load_model(model, "float32") if isinstance(model, str | Path) else cast(model, jnp.float32)
    length = prompt_length + _NEW_TOKENS
    if not PAGE_SIZE + 2 <= prompt_length <= target.config.max_positions - _NEW_TOKENS - 1:
        most = target.config.max_positions - _NEW_TOKENS - 1
        raise ConfigError(f"prompt_length must be from {PAGE_SIZE + 2} to {most} for this model, not {prompt_length}")
    report = ModelReport({}, {})
    read = _Source.of(target, source)

    def compare(check: str, found: ArrayLike, expected: ArrayLike) -> None:
        error = float(np.abs(np.subtract(found, expected)).max() / np.abs(expected).max())
        if not error <= tolerance:
            raise ModelError(f"In the check {check!r} a logit is off by {error:.1e} of the largest, over {tolerance}")
        report.errors[check] = error

    def generate(check: str, llm: LLM, params: SamplingParams = _PARAMS) -> Result:
        try:
            [result] = llm.generate([read.prompt(prompt)], params)
        except GenerationError as error:
            raise ModelError(f"The check {check!r} failed. Is a slot read before it is written? {error}") from error
        whole = np.asarray(_whole_logits(read.model(target), np.array([prompt + result.token_ids])))[0, :-1]
        following = whole[prompt_length - 1 :]
        compare(check, following[np.arange(_NEW_TOKENS), result.token_ids], following.max(axis=1))
        assert result.generation_logits is not None
        compare(check, result.generation_logits, following)
        if result.prompt_logits is not None:
            compare("chunked prefill", result.prompt_logits, whole[:prompt_length])
        return result

    if tokens is None or logits is None:
        report.skipped["golden logits"] = "none were given"
    else:
        found = _whole_logits(read.model(target), np.atleast_2d(tokens))
        compare("golden logits", found, np.reshape(logits, found.shape))

    prompt = read.framed(np.random.default_rng(0).integers(target.config.vocab_size, size=prompt_length).tolist())
    if target.config.infilling:
        report.skipped["chunked prefill"] = "its prompt attends both ways, and is one chunk"
    blind = _poisoned_engine(target, np.zeros(length, np.int32))
    plain = generate(
        "plain steps", blind, dataclasses.replace(_PARAMS, return_prompt_logits=not target.config.infilling)
    )
    text = np.array(prompt + plain.token_ids, np.int32)
    knowing = _poisoned_engine(target, text)
    if generate("trees", knowing).stats.accepted < _NEW_TOKENS // 2:
        raise ModelError("In the check 'trees' the model did not accept the tokens that it gives by plain steps")
    if not generate("cached prefix", knowing).cached_tokens:
        raise ModelError("In the check 'cached prefix' no page of the prompt was found in the cache")
    if objection := _why_not_split(target):
        report.skipped["two devices"] = objection
    else:
        generate("two devices", _poisoned_engine(target, text, tensor_parallel_size=2))
    _check_bits(cast(target, jnp.bfloat16), prompt, read)
    report.errors["same bits"] = 0.0
    return report


def _check_bits(target: Target, prompt: list[int], read: _Source) -> None:
    """Each way to a token must give it the very logprob that plain steps do."""
    params = SamplingParams(seed=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=0)
    length = len(prompt) + _NEW_TOKENS
    [plain] = LLM(target, max_model_len=length, max_num_seqs=1).generate([read.prompt(prompt)], params)
    text = prompt + plain.token_ids
    room = min(2 * length, target.config.max_positions)
    llm = LLM(target, _Oracle(jnp.asarray(text)), adaptive=False, max_model_len=room, max_num_seqs=2)
    cold, _ = llm.generate([read.prompt(prompt), read.prompt(read.framed(prompt[::-1]))], params)
    warm, _ = llm.generate([read.prompt(prompt), read.prompt(read.framed(prompt[:1]))], params)

    def values(logprobs: Any) -> list[float]:
        return [each.logprob for each in logprobs]

    expected = values(plain.logprobs)
    ways = {
        "in trees, beside another row": values(cold.logprobs),
        "after a cached prefix": values(warm.logprobs),
        "in token_logprobs": token_logprobs(read.model(target), np.array([text]))[0, len(prompt) - 1 :].tolist(),
    }
    if not target.config.infilling:
        scoring = dataclasses.replace(params, max_tokens=1, prompt_logprobs=0, cache_salt="cold")
        [scored] = llm.generate([read.prompt(text)], scoring)
        ways["as a prompt"] = values((scored.prompt_logprobs or [])[len(prompt) :])
    for way, found in ways.items():
        if found != expected:
            raise ModelError(
                f"In the check 'same bits' a logprob differs {way}. Pass each 16-bit result of your own layers "
                "through `stored`, and take no sum but with a `Linear` or a norm."
            )


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _with_source(model: Any, inputs: Inputs, count: int) -> Target:
    return model.with_source(Piece(inputs, count))


@jax.jit
def _whole_logits(target: Target, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    with jax.default_matmul_precision("highest"):
        return target.logits(target(tokens, positions, NoCache())[0])


def _poisoned_engine(target: Target, text: Int[np.ndarray, " T"], **options: Any) -> LLM:
    sizes: dict[str, Any] = {
        "max_model_len": len(text),
        "max_num_seqs": 1,
        "kv_cache_tokens": 2 * len(text) + PAGE_SIZE,
    }
    llm = LLM(target, _Oracle(jnp.asarray(text)), adaptive=False, **sizes, **options)
    device = llm._runner.device
    pools, states = jax.tree.map(lambda array: array * np.nan, (device.state.pools, device.state.states))
    device.state = device.state.replace(pools=pools, states=states)
    return llm


def _why_not_split(target: Target) -> str | None:
    if jax.local_device_count() < 2:
        return "JAX sees one; on a CPU, set JAX_NUM_CPU_DEVICES=2"
    try:
        check_divides(target, 2)
    except ConfigError as error:
        return str(error)
    return None
