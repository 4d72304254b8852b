"""What `specjax doctor` says of a model. No weights are fetched or read."""

from specjax.checkpoint.folder import Checkpoint, stored_dtype
from specjax.checkpoint.quantized.published import stored_scheme
from specjax.checkpoint.tensor import float_dtype
from specjax.engine.setup.kernel_plan import kernel_plan
from specjax.errors import ConfigError
from specjax.kernels.choice import fastest_dtype, kernels_for
from specjax.model.config import cache_settings
from specjax.model.loading.kinds import find_target, target_config
from specjax.model.presets import all_presets, preset_config
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model
from specjax.pytree import size_of


def model_report(
    name: str, revision: str | None, dtype: str, quantization: str | None, kv_cache_dtype: str, backend: str
) -> list[tuple[str, str]]:
    """Labels and texts."""
    if name.lower() not in all_presets():
        checkpoint = find_target(name, revision)
        config = target_config(checkpoint)
        stored = _stored_dtype(checkpoint)
        quantization = quantization or stored_scheme(checkpoint)
    elif revision is None:
        config = preset_config(name)
        stored = "bfloat16"
    else:
        raise ConfigError(f"{name} is a preset, and a revision is for a hub id; leave the revision out")
    if dtype == "auto":
        dtype = fastest_dtype() or stored
    model = abstract_model(config, float_dtype(dtype)).configured(**cache_settings(config, kv_cache_dtype))
    if quantization is not None:
        model = quantize(model, quantization)

    weights = f"{size_of(model) / 1e9:.2f} GB of weights in {quantization or model.dtype}"
    report = [("Model", f"{name}: {config.model_type}, {config.num_layers} layers, {weights}")]
    for operation, choice in kernel_plan(model, backend).items():
        reason = f", and not {kernels_for(backend)}: {choice.reason}" if choice.reason else ""
        report.append(("Kernel", f"{operation}: {choice.backend}{reason}"))
    return report


def _stored_dtype(checkpoint: Checkpoint) -> str:
    if checkpoint.on_hub is None:
        return stored_dtype(checkpoint).name
    return checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
