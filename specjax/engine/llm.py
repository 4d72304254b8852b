"""The front door: prompts in, results out."""

import collections
import copy
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
from jax.typing import DTypeLike

from specjax.decode.controls.custom import LogitsProcessor, StoppingCriterion
from specjax.decode.drafting.drafter import Drafter
from specjax.decode.drafting.packing import can_pack
from specjax.decode.sampling.accept import Fidelity, Rule
from specjax.decode.state import Pools, Speculator
from specjax.engine.executor.encoders import Encoders
from specjax.engine.executor.extras import Extras
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.executor.trace_cache import TraceCache
from specjax.engine.params.beam import Beam, BeamSearchParams
from specjax.engine.params.defaults import generation_defaults
from specjax.engine.params.fields import check_count, is_integer
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.params.transcription import TranscriptionParams
from specjax.engine.requests.beam_jobs import BeamJob, follow_searches
from specjax.engine.requests.input_processor import InputProcessor
from specjax.engine.requests.job import Job, Listener, stream
from specjax.engine.requests.loras import Loras
from specjax.engine.requests.prompts import Prompt, Prompts
from specjax.engine.requests.request import Request
from specjax.engine.requests.results import Delta, Metrics, Result
from specjax.engine.requests.sources import Sources
from specjax.engine.scheduler.prefill_throttle import PrefillThrottle
from specjax.engine.scheduler.scheduler import Scheduler
from specjax.engine.scheduler.warm_up import warm_up, warm_up_in_background
from specjax.engine.scheduler.worker import Worker
from specjax.engine.setup.auto_drafter import choose_drafter, is_auto
from specjax.engine.setup.capacity import check_capacity_settings, most_rows, plan_capacity
from specjax.engine.setup.drafter_placement import DrafterPlacement
from specjax.engine.setup.drafters import DrafterLike, build_drafter, screen_drafter
from specjax.engine.setup.loaded_model import FoundTarget, LoadConfig, LoadedModel
from specjax.engine.setup.media import Media
from specjax.engine.setup.rules import build_rule, check_rule_fits, may_adapt
from specjax.engine.setup.weight_updates import Update, WeightUpdates
from specjax.engine.setup.weights import NewWeights
from specjax.engine.speech.transcriber import Progress, Run, Transcriber
from specjax.engine.tensor_dump import TensorDump, observer_for
from specjax.errors import ConfigError, RequestError
from specjax.kernels.choice import check_backend_name
from specjax.media.transcription import Transcription
from specjax.media.urls import UrlReader
from specjax.model.adapters.lora_loader import read_lora
from specjax.model.parallel.mesh import mesh_of, replicate
from specjax.model.streaming import slowness
from specjax.model.target import Target
from specjax.text.media_parts import take_media, with_media
from specjax.text.tokenizer import Message, Tokenizer

_log = logging.getLogger("specjax")


class _Pin(NamedTuple):
    prompt: Prompt
    lora: str | None
    keys: list[bytes]


class LLM:
    """A model, its drafter and their cache. It may be called from several threads.

    Args:
        model: A hub id, a Hugging Face folder, a converted folder, or a model in memory.
        drafter: A model in any of those forms, a name such as "auto", a `DrafterConfig`, a `Drafter`, or None.
        revision: The commit, tag or branch of a model on the hub. A drafter's is in its `DrafterConfig`.
        acceptance: "shared-noise", "rejection", "typical", or a rule from `specjax.decode`.
        adaptive: Draft less, or not at all, while that is faster. On by default where it cannot change the text.
        tokenizer: A folder, a hub id or a transformers tokenizer, in place of the model's own.
        dtype: "auto" keeps the weights' dtype, except that a CPU runs a checkpoint in float32, its fastest.
        quantization: "int8", "fp8" or "int4", to pack the weights as they load.
        quantize_embeddings: Pack the embedding tables in int8.
        kv_cache_dtype: "int8" or "fp8" for the target's cache; "auto" is the model's dtype.
        tensor_parallel_size: The number of devices to split the target over; see docs/guide/parallel.md.
        enable_expert_parallel: Give each of those devices some whole experts, in place of a slice of every one.
        pipeline_parallel_size: The number of stages to cut the layers into, each on that many devices of its own.
        gpu_weights_percent: Below 1, only that share of the layers stays on the device; see docs/guide/streaming.md.
        sliding_window: How many of the latest tokens a layer sees, or that for each layer, in place of the model's.
        attention_sinks: How many of the first tokens stay in sight of a sliding window.
        max_loras: How many LoRA adapters can be loaded at once, each of a rank up to `max_lora_rank`.
        max_prompt_vectors: How many vectors the prompts that run at once can have in place of tokens.
        limit_mm_per_prompt: The most inputs in one prompt, such as `{"image": 4}`. With 0 that encoder is not loaded.
        mm_processor_kwargs: Settings of the model's image processor, in place of its own.
        encoder_cache_tokens: How many of the encoders' results are held at once, over all requests.
        backend: "mosaic" or "mosaic-sm80" on a GPU, "native" on a CPU, "xla", or "auto". Results say which ran.
        max_model_len: The longest prompt and output together. By default the model's, or as much of it as fits.
        max_num_seqs: The most requests that run at once. By default 64 on a GPU and 8 on a CPU.
        max_prefill_share: The share of the time that a flood of prompts gets beside other groups' streams.
        kv_cache_tokens: The cache's size over all requests. By default at most half of the free memory.
        gpu_memory_utilization: Let the cache grow until this share of the memory that JAX may use is taken.
        enable_prefix_caching: Reuse the pages of prefixes that earlier requests have had.
        generation_config: With "auto", fields left out of `SamplingParams` come from generation_config.json.
        logits_processors: Pure JAX functions `(logits, seen) -> logits`; see docs/reference/controls.md.
        stopping_criteria: Pure JAX functions `(seen) -> bool`.
        token_map: The only token ids that the target can give, or a file of them, to shrink its output head.
        dump_tensors: A folder for each step's tensors, or a `TensorDump`; see docs/guide/debugging.md.
        trace_cache: Find programs in JAX's compile cache without tracing them, as the commands do.
        progress: Show progress bars on stderr while weights load and programs compile.
    """

    def __init__(
        self,
        model: str | Path | Target,
        drafter: DrafterLike = None,
        *,
        revision: str | None = None,
        acceptance: Rule | str = "shared-noise",
        adaptive: bool | None = None,
        tokenizer: Any = None,
        dtype: DTypeLike = "auto",
        quantization: str | None = None,
        quantize_embeddings: bool = False,
        kv_cache_dtype: str = "auto",
        tensor_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        pipeline_parallel_size: int = 1,
        gpu_weights_percent: float = 1,
        sliding_window: int | Sequence[int | None] | None = None,
        attention_sinks: int = 0,
        max_loras: int = 0,
        max_lora_rank: int = 16,
        max_prompt_vectors: int = 0,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        encoder_cache_tokens: int | None = None,
        backend: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        generation_config: Literal["specjax", "auto"] = "specjax",
        logits_processors: Sequence[LogitsProcessor] = (),
        stopping_criteria: Sequence[StoppingCriterion] = (),
        token_map: str | Path | Sequence[int] | None = None,
        progress: bool = False,
        trace_cache: bool = False,
        dump_tensors: str | Path | TensorDump | None = None,
        max_prefill_share: float = 1,
    ) -> None:
        rule, rows = build_rule(acceptance), most_rows(max_num_seqs)
        adaptive = may_adapt(rule, adaptive)
        throttle = PrefillThrottle(max_prefill_share)
        if generation_config not in ("specjax", "auto"):
            raise ConfigError(f"generation_config must be 'specjax' or 'auto', not {generation_config!r}")
        sizes: dict[str, Any] = {
            "max_loras": max_loras,
            "max_lora_rank": max_lora_rank,
            "max_prompt_vectors": max_prompt_vectors,
        }
        for name, size in sizes.items():
            check_count(name, size, least=1 if name == "max_lora_rank" else 0)
        load_config = LoadConfig(
            dtype,
            quantization,
            kv_cache_dtype,
            tensor_parallel_size,
            sliding_window,
            attention_sinks,
            token_map,
            max_model_len,
            enable_expert_parallel,
            quantize_embeddings=quantize_embeddings,
            pipeline_parallel_size=pipeline_parallel_size,
            gpu_weights_percent=gpu_weights_percent,
        )
        described = model, getattr(drafter, "source", drafter), dtype, quantization, rows, max_model_len
        label = repr([each for each in described if isinstance(each, str | Path | int)])
        traces = TraceCache(label) if trace_cache and dump_tensors is None else None  # JAX keeps no callbacks
        found = FoundTarget.of(model, revision, tokenizer)
        check_capacity_settings(found.config, max_model_len, kv_cache_tokens, gpu_memory_utilization)
        load_config.check(found.config)
        check_backend_name(backend)
        observer = observer_for(dump_tensors, found.config.num_layers)
        self._sources = Sources.of(found, max_model_len)
        settings = self._sources.not_applied(found.generation_config) if self._sources else found.generation_config
        self._model_defaults = functools.cache(functools.partial(generation_defaults, settings))
        self._defaults = self.generation_defaults if generation_config == "auto" else {}
        screen_drafter(drafter, found.config, found.tokenizer)
        media = Media.find(found, limit_mm_per_prompt, mm_processor_kwargs, encoder_cache_tokens)
        self._model, target = LoadedModel.load(found, load_config, progress=progress)
        self._media = media.load(found, target.dtype, progress=progress)

        checkpoint = None if isinstance(found.model, Target) else found.model
        self._drafter_note = None
        if is_auto(drafter):
            drafting, self._drafter_note = choose_drafter(target, checkpoint, rule, progress=progress)
        else:
            drafting = build_drafter(drafter, target, self.tokenizer, checkpoint=checkpoint, progress=progress)
        placement = DrafterPlacement(drafting, target, drafter)
        drafting = placement.place(drafting)
        speculator = _speculator(target, drafting, rule, backend).replace(observer=observer)
        own_rules: list[LogitsProcessor] = [self._sources.speech] if self._sources and self._sources.speech else []
        functions = (*own_rules, *logits_processors), tuple(stopping_criteria)
        reads_rows = max_loras or self._sources or self._media.row_settings["rope_sections"] or target.config.infilling
        may_pack = can_pack(target) and not reads_rows and rule.fidelity is Fidelity.TEXT
        levels = SpeculationLevels(
            speculator.drafter, rows, adaptive=adaptive, may_pack=may_pack, slowness=slowness(target)
        )
        extras = Extras(target, self._model.abstract, **sizes, **self._media.tables(speculator, max_model_len, rows))
        encoders = Encoders(self._media.encoders, self._model.abstract, extras)
        reserved = self._media.working_bytes(extras.encoder_pages)
        capacity = plan_capacity(target, levels, max_model_len, kv_cache_tokens, gpu_memory_utilization, reserved)

        request_encoder = RequestEncoder(
            capacity.max_model_len,
            target.config.vocab_size,
            len(self._model.eos),
            *functions,
            drafting.size - 1,
            drafting.depth,
            first_feature=extras.vector_rows,
            source_pages=self._sources.most_pages if self._sources else 0,
            infilling=target.config.infilling,
            **self._media.row_settings,
        )
        request_encoder.check_functions()
        self._runner = Runner(speculator, capacity, request_encoder, levels, extras, encoders, traces)
        self._loras = Loras(max_loras)
        self._input_processor = InputProcessor(
            self._model, self._runner, self._loras, self._media, self._sources, prefix_caching=enable_prefix_caching
        )
        self._scheduler = Scheduler(self._runner, throttle)
        self._thread = Worker(self._scheduler)
        self._progress = progress
        self._updates = WeightUpdates(self._model, placement, drafter)
        self._max_lora_rank = max_lora_rank
        self._pins: list[_Pin] = []

    @property
    def backend(self) -> str:
        return self._runner.speculator.backend

    @property
    def drafter_note(self) -> str | None:
        """What "auto" chose, and the published drafters that it knows for this model."""
        return self._drafter_note

    @property
    def max_model_len(self) -> int:
        return self._runner.capacity.max_model_len

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._model.tokenizer

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """The model's generation_config.json, as keywords of `SamplingParams`."""
        return copy.deepcopy(self._model_defaults())

    @property
    def media_limits(self) -> dict[str, int]:
        """The kinds of media that a prompt may have, and how many of each."""
        return {"audio": 1} if self._sources and self._sources.extractor else self._media.accepted

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether a prompt goes to an encoder, and the output starts afresh."""
        return self._sources is not None

    @property
    def loras(self) -> list[str]:
        """The names of the adapters that are loaded."""
        return self._loras.names

    def generate(
        self, prompts: Prompts, params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Continue each prompt: text, token ids and vectors, or a dict. Every one is checked before any is run.

        A prompt's `n` samples follow one another in the list.
        """
        each = _numbered(self._requests, *_paired(prompts, params))
        return self._run([request for samples in each for request in samples])

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result:
        """Answer a conversation."""
        if isinstance(params, SamplingParams) and params.n > 1:
            raise RequestError("chat gives one result. For n samples, use generate([apply_chat_template(messages)]).")
        return self.generate([self.apply_chat_template(messages)], params)[0]

    def apply_chat_template(self, messages: Sequence[Message], tools: Any = None, **template_kwargs: Any) -> Any:
        """A conversation as a prompt, for streaming it or for generating many at once: ids, or with media a dict."""
        messages, parts = take_media(messages, self.media_limits)
        return with_media(self._input_processor.chat_ids(messages, tools, template_kwargs), parts, UrlReader())

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | BeamSearchParams | None = None,
        on_delta: Listener | None = None,
        *,
        group: tuple[Hashable, ...] | None = None,
    ) -> Job:
        """Start a request, and return at once. `on_delta` runs on the engine's thread, and must not block.

        It is given each piece of each sample, and last a piece with the result, or a `GenerationError`.
        Jobs with the same `group` take one share of the batch between them; see docs/guide/engine.md.
        The samples of a beam search are its best beams.
        """
        if isinstance(params, BeamSearchParams):
            return BeamJob(self._worker, [self._input_processor.search(prompt, params)], on_delta, group)
        return Job(self._worker, self._requests(prompt, params), on_delta, group)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """Yield the output in pieces. Closing or dropping the iterator cancels the request."""
        return stream(self._worker, self._requests(prompt, params))

    def beam_search(self, prompts: Prompts, params: BeamSearchParams | Sequence[BeamSearchParams]) -> list[list[Beam]]:
        """The best continuations of each prompt, best first. Every prompt is checked before any is searched."""
        requests = _numbered(self._input_processor.search, *_paired(prompts, params))
        if self._runner.speculator.drafter.size > 1:
            _log.warning("Beam search runs without the drafter.")
        found = dict(follow_searches(self._worker, requests, streaming=False))
        return [found[number] for number in range(len(requests))]

    def stream_beams(self, prompt: Prompt, params: BeamSearchParams) -> Iterator[list[Beam]]:
        """Yield the best beams so far, and last the result. Closing or dropping the iterator cancels the search."""
        updates = follow_searches(self._worker, [self._input_processor.search(prompt, params)], streaming=True)
        return (beams for _, beams in updates)

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        temperature: float = 0.0,
        seed: int = 0,
        logprobs: bool = False,
        lora: str | None = None,
        cache_salt: str | None = None,
    ) -> Transcription:
        """What is said in a recording of any length: a path, a file's bytes, or `(samples, rate)`.

        The language is detected unless it is given. The task "translate" gives English. `prompt` is text that the
        recording seems to follow, such as names in their spelling. `logprobs` fills in each segment's `avg_logprob`.
        """
        params = TranscriptionParams(
            language=language,
            task=task,
            prompt=prompt,
            temperature=temperature,
            seed=seed,
            logprobs=logprobs,
            lora=lora,
            cache_salt=cache_salt,
        )
        return collections.deque(self.transcribe_windows(audio, params), maxlen=1)[0].so_far

    def transcribe_windows(self, audio: Any, params: TranscriptionParams, run: Run | None = None) -> Iterator[Progress]:
        """`transcribe`, with news after each window. `run` gives the result of one request."""
        if not (self._sources and self._sources.speech):
            raise RequestError("Only a Whisper model transcribes, and its folder must have generation_config.json")
        tokenizer = self._input_processor.need_tokenizer("use generate")
        run = run or (lambda prompt, each: self.generate([prompt], each)[0])
        return Transcriber(self._sources, tokenizer, params, run).windows(audio)

    def pin_prefix(self, prompt: Prompt, *, lora: str | None = None) -> None:
        """Cache the whole pages of a prompt now, and keep them until the cache is emptied or that adapter unloaded."""
        if not self._input_processor.prefix_caching:
            raise ConfigError("pin_prefix needs enable_prefix_caching=True")
        [request] = self._input_processor.requests(prompt, SamplingParams(lora=lora))
        request.limit = len(request.prompt)
        request.pin = True
        if not all(table.can_pin(request.limit) for table in self._scheduler.kv_manager.tables):
            raise RequestError(
                f"With this drafter, pinning keeps all {request.limit} tokens in the cache, which holds fewer; "
                "raise kv_cache_tokens or max_num_seqs"
            )
        snapshots = self._scheduler.kv_manager.snapshots
        if snapshots and not snapshots.can_pin():
            raise RequestError(
                "The cache has no room for the recurrent state of another pinned prefix; raise max_num_seqs, "
                "or call release_cache"
            )
        self._run([request])
        self._pins.append(_Pin(copy.deepcopy(prompt), lora, request.pinned_keys(request.length)))

    def load_lora(self, name: str, source: str | Path, *, revision: str | None = None) -> None:
        """Make a PEFT adapter, a folder or a hub id, available as `SamplingParams(lora=name)`. Nothing compiles."""
        self._loras.check_new(name)
        lora = read_lora(source, self._model.abstract, self._max_lora_rank, revision)

        def write() -> ConfigError | None:
            in_use = [request.adapter for request in self._scheduler.requests]
            try:
                self._loras.add(name, in_use, lambda slot: self._runner.write_adapter(slot, lora))
            except ConfigError as refusal:  # raised here, it would make the running requests start again
                return refusal
            return None

        if refusal := self._worker.post(write).result():
            raise refusal

    def unload_lora(self, name: str) -> None:
        """The requests that have it already run to their end."""
        self._loras.drop(name)
        keys = [key for pin in self._pins if pin.lora == name for key in pin.keys]
        self._pins = [pin for pin in self._pins if pin.lora != name]
        if keys:
            self._worker.post(lambda: self._scheduler.kv_manager.unpin(keys))

    def follow(self) -> None:
        """On every host but the first: run this host's share of each request, until the first host's `LLM` is gone.

        A failure ends this process, and with it the other hosts'.
        """
        if not self._runner.broadcaster or self._runner.broadcaster.leads:
            raise ConfigError("follow is for the hosts after the first, when a model is split over several")
        self._runner.follow(update_weights=lambda parts: self._runner.use(self._with_shared_weights(parts)))

    def release_cache(self) -> None:
        """Give the cache's memory back, and with it every cached prefix. The next request takes it again."""
        self._pins = []
        self._worker.post(self._scheduler.restart).result()

    def update_weights(self, weights: NewWeights | None = None, *, drafter: NewWeights | None = None) -> None:
        """Use these values for the target, or its drafter's network, from now on. Nothing compiles.

        Each is a module, its `nnx.State`, or a dict of tensors under Hugging Face's names, and is only read.
        """
        worker = self._worker
        broadcaster = self._runner.broadcaster
        update = self._updates.checked(weights, drafter)
        ready = None if broadcaster else self._updates.applied(update, self._runner.speculator)
        self._pins = []

        def swap() -> None:
            self._scheduler.clear()
            if broadcaster:
                broadcaster.send("update_weights", update.parts)
            self._runner.use(ready or self._with_shared_weights(update.parts, update))

        worker.post(swap).result()

    def warm_up(self, batch_sizes: Sequence[int] | None = None) -> None:
        """Compile now what batches of these sizes, or of any size, would otherwise compile when they first need it."""
        possible = range(1, self._runner.capacity.max_num_seqs + 1)
        if bad := [size for size in batch_sizes or () if not is_integer(size) or size not in possible]:
            raise ConfigError(f"A batch size must be from 1 to max_num_seqs, which is {possible[-1]}, not {bad[0]!r}")
        sizes = possible if batch_sizes is None else batch_sizes
        self._worker.post(lambda: warm_up(self._scheduler, sizes, progress=self._progress)).result()
        self._pin_again()

    def warm_up_in_background(self) -> list[Future[None]]:
        """Compile what one request needs, and the rest from then on. Each future is a program that is to come.

        Meanwhile requests use the programs that are ready, and wait for a place in the largest batch among them.
        """
        futures = self._worker.post(lambda: warm_up_in_background(self._scheduler, progress=self._progress)).result()
        self._pin_again()
        return futures

    def metrics(self) -> Metrics:
        return self._scheduler.metrics()

    @property
    def _worker(self) -> Worker:
        if self._runner.broadcaster and not self._runner.broadcaster.leads:
            raise ConfigError("Only the first host takes requests; on the others, call follow")
        return self._thread

    def _requests(self, prompt: Prompt, params: SamplingParams | None) -> list[Request]:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}")
        return self._input_processor.requests(
            prompt, params.with_defaults(self._defaults) if self._defaults else params
        )

    def _run(self, requests: list[Request]) -> list[Result]:
        job = Job(self._worker, requests)
        try:
            return job.results()
        finally:
            job.cancel()

    def _with_shared_weights(self, parts: tuple[bool, bool], update: Update | None = None) -> Speculator:
        return self._updates.applied(self._updates.shared(parts, update), self._runner.speculator)

    def _pin_again(self) -> None:
        pins, self._pins = self._pins, []
        for pin in pins:
            self.pin_prefix(pin.prompt, lora=pin.lora)


def _speculator(target: Target, drafter: Drafter, rule: Rule, backend: str) -> Speculator:
    pools = jax.eval_shape(lambda: Pools.create(target, drafter, num_pages=1))
    speculator = Speculator(target, drafter, pools.backend(backend, target), replicate(mesh_of(target), rule))
    check_rule_fits(speculator)
    return speculator


def _paired(prompts: Prompts, params: Any) -> tuple[list[Prompt], list[Any]]:
    listed: list[Prompt] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    each = list(params) if isinstance(params, Sequence) else [params] * len(listed)
    if len(each) != len(listed):
        raise RequestError(f"There are {len(listed)} prompts and {len(each)} params; give one, or one for each")
    return listed, each


def _numbered[T](check: Callable[..., T], prompts: Sequence[Prompt], *others: Sequence[Any]) -> list[T]:
    """Map over the prompts. An error says which of them it is about."""
    checked = []
    for number, arguments in enumerate(zip(prompts, *others, strict=True), 1):
        try:
            checked.append(check(*arguments))
        except RequestError as error:
            raise RequestError(f"Prompt {number}: {error}" if len(prompts) > 1 else str(error)) from None
    return checked
