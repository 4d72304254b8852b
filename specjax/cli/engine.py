"""The options that `generate`, `chat`, `transcribe` and `serve` share, and the `LLM` that they describe."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from specjax.cli import common
from specjax.cli.failures import interruptible
from specjax.errors import ConfigError, brief
from specjax.terminal import say

if TYPE_CHECKING:
    from specjax.engine.llm import LLM

_NOT_OF_LLM = ("lora", "coordinator", "num_hosts", "host_index", "dump_names")
_IN_JSON = ("limit_mm_per_prompt", "mm_processor_kwargs")
_DRAFTER_HELP = (
    "auto, none, a checkpoint, ngram, suffix, self, mtp or module:factory, then any settings: NAME,depth=6,top_k=4."
)


@dataclasses.dataclass(frozen=True)
class Engine:
    """Each field is an option of those commands, and but for adapters and hosts an argument of `LLM` too."""

    model: common.Model
    revision: common.Revision = None
    drafter: Annotated[str, common.option(_DRAFTER_HELP)] = "auto"
    acceptance: common.Acceptance = "shared-noise"
    adaptive: Annotated[bool | None, common.option("Draft less while that is faster.", False)] = None
    tokenizer: Annotated[str | None, common.option("A folder or a hub id, in place of the model's own.")] = None
    token_map: Annotated[Path | None, common.option("A file of the only token ids that the model may give.")] = None
    dtype: common.Dtype = "auto"
    quantization: common.Quantization = None
    quantize_embeddings: common.QuantizeEmbeddings = False
    kv_cache_dtype: common.KvCacheDtype = "auto"
    sliding_window: Annotated[int | None, common.option("How many tokens a layer sees.", "the model's own")] = None
    attention_sinks: Annotated[int, common.option("How many first tokens a sliding window sees too.")] = 0
    lora: Annotated[list[str] | None, common.option("A PEFT adapter, as [NAME=]SOURCE. A server takes several.")] = None
    max_lora_rank: Annotated[int, common.option("The highest rank of an adapter.")] = 16
    limit_mm_per_prompt: Annotated[str | None, common.option('As JSON: {"image": 4}.', "16 of each")] = None
    mm_processor_kwargs: Annotated[str | None, common.option("Settings of the image processor, as JSON.")] = None
    encoder_cache_tokens: Annotated[int | None, common.option("How many encoder results are held at once.")] = None
    tensor_parallel_size: Annotated[int, common.option("The number of devices to split the model over.")] = 1
    enable_expert_parallel: Annotated[bool, common.option("Give each of those devices whole experts.")] = False
    pipeline_parallel_size: Annotated[int, common.option("The number of stages to cut the layers into.")] = 1
    gpu_weights_percent: common.GpuWeightsPercent = 1
    coordinator: Annotated[str | None, common.option("With several hosts: the first one's ADDRESS:PORT.")] = None
    num_hosts: Annotated[int | None, common.option("With --coordinator.", "as the cluster says")] = None
    host_index: Annotated[int | None, common.option("With --coordinator, from 0.", "as the cluster says")] = None
    backend: common.Backend = "auto"
    max_model_len: Annotated[int | None, common.option("The context.", "as much as fits")] = None
    kv_cache_tokens: Annotated[int | None, common.option("The cache's size.", "what fits")] = None
    dump_tensors: Annotated[Path | None, common.option("Write each step's tensors into this new folder.")] = None
    dump_names: Annotated[str | None, common.option("Only those with one of these in their names: a,b.", "all")] = None

    @property
    def loras(self) -> dict[str, str]:
        pairs = [text.split("=", 1) for text in self.lora or ()]
        if len(named := {pair[0]: pair[-1] for pair in pairs}) < len(pairs):
            raise ConfigError("Each --lora needs a name of its own")
        return named

    @property
    def only_lora(self) -> str | None:
        if len(self.loras) > 1:
            raise ConfigError("This command uses one --lora; a server takes several")
        return next(iter(self.loras), None)

    def load(self, **more: Any) -> "LLM":
        """`more` holds the arguments of `LLM` that each command sets for itself. Hosts after the first exit here."""
        arguments = {name: value for name, value in vars(self).items() if name not in _NOT_OF_LLM}
        arguments |= {"max_loras": len(self.loras)} | more
        arguments["drafter"] = common.drafter_config(self.drafter)
        arguments |= {name: _parsed(name, arguments[name]) for name in _IN_JSON if arguments[name] is not None}
        if self.dump_names is not None and self.dump_tensors is None:
            raise ConfigError("--dump-names needs --dump-tensors")
        follows = self._join_hosts()

        common.import_engine()
        from specjax.engine.llm import LLM
        from specjax.engine.tensor_dump import TensorDump
        from specjax.model.adapters.lora_loader import screen_lora

        if self.dump_names is not None:
            arguments["dump_tensors"] = TensorDump(self.dump_tensors, self.dump_names.split(","))
        for source in self.loras.values():
            screen_lora(source, self.max_lora_rank)  # before the target's weights are fetched
        is_kept_here = common.keep_compiled_programs()
        llm = LLM(**arguments, progress=True, trace_cache=bool(is_kept_here))
        if follows:
            with interruptible():  # it waits for the first host in native code
                llm.follow()
            sys.exit()
        if llm.drafter_note:
            say(llm.drafter_note)
        for name, source in self.loras.items():
            llm.load_lora(name, source)
        return llm

    def _join_hosts(self) -> bool:
        """Whether this host follows another."""
        if self.coordinator is None:
            if self.num_hosts is not None or self.host_index is not None:
                raise ConfigError("--num-hosts and --host-index need --coordinator")
            return False

        import jax

        try:
            hosts = self.coordinator, self.num_hosts, self.host_index
            jax.distributed.initialize(*hosts, coordinator_bind_address=self.coordinator)
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"Cannot join the hosts at {self.coordinator}: {brief(error)}") from error
        if self.tensor_parallel_size * self.pipeline_parallel_size != jax.device_count():
            raise ConfigError(
                f"The hosts have {jax.device_count()} devices, "
                "so give that as --tensor-parallel-size, or as its product with --pipeline-parallel-size"
            )
        return jax.process_index() > 0


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--{name.replace('_', '-')} is not JSON: {brief(error)}") from None


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so show it the fields of `Engine` in place of the command's first parameter."""
    shared = inspect.signature(Engine).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        engine = Engine(**{name: values.pop(name) for name in shared})
        command(engine, **values)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    return gather
