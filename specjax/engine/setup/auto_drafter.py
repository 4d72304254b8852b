"""`drafter="auto"`: the best drafter that is at hand. It downloads nothing, and names those that could be."""

from collections.abc import Iterator
from pathlib import Path

from specjax.checkpoint.folder import Checkpoint
from specjax.decode.drafting.drafter import Drafter, Plain
from specjax.decode.sampling.accept import Fidelity, Rule
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.engine.setup.drafters import DrafterLike, build_drafter
from specjax.engine.setup.trained_drafters import trained_for
from specjax.errors import CheckpointError, DrafterError, brief
from specjax.model.mtp_plan import PREFIX
from specjax.model.parallel.mesh import mesh_of
from specjax.model.target import Target

# By the target's name without its owner, so that a mirror or a folder of that name is known too.
PUBLISHED = {
    "gemma-4-26B-A4B-it": ("google/gemma-4-26B-A4B-it-assistant",),
    "gemma-4-31B-it": ("google/gemma-4-31B-it-assistant",),
    "gemma-4-E2B-it": ("google/gemma-4-E2B-it-assistant",),
    "gemma-4-E4B-it": ("google/gemma-4-E4B-it-assistant",),
    "gpt-oss-120b": ("z-lab/gpt-oss-120b-DFlash",),
    "gpt-oss-20b": ("z-lab/gpt-oss-20b-DFlash", "RedHatAI/gpt-oss-20b-speculator.eagle3"),
    "Llama-3.1-8B-Instruct": (
        "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
        "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
    ),
    "Llama-3.3-70B-Instruct": ("RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3",),
    "Qwen3-14B": ("deepseek-ai/dspark_qwen3_14b_block7",),
    "Qwen3-32B": ("RedHatAI/Qwen3-32B-speculator.eagle3",),
    "Qwen3-4B": ("deepseek-ai/dspark_qwen3_4b_block7", "z-lab/Qwen3-4B-DFlash-b16"),
    "Qwen3-8B": (
        "deepseek-ai/dspark_qwen3_8b_block7",
        "z-lab/Qwen3-8B-DFlash-b16",
        "RedHatAI/Qwen3-8B-speculator.eagle3",
    ),
    "Qwen3-Coder-30B-A3B-Instruct": ("z-lab/Qwen3-Coder-30B-A3B-DFlash",),
    "Qwen3.5-27B": ("z-lab/Qwen3.5-27B-DFlash",),
    "Qwen3.5-35B-A3B": ("z-lab/Qwen3.5-35B-A3B-DFlash",),
    "Qwen3.5-4B": ("z-lab/Qwen3.5-4B-DFlash",),
    "Qwen3.5-9B": ("z-lab/Qwen3.5-9B-DFlash",),
}


def is_auto(spec: DrafterLike) -> bool:
    return (spec.source if isinstance(spec, DrafterConfig) else spec) == "auto"


def choose_drafter(
    target: Target, checkpoint: Checkpoint | None, rule: Rule, *, progress: bool = False
) -> tuple[Drafter, str]:
    """The drafter, and a line that says what it is. A head that does not load is named, and passed over."""
    if rule.fidelity is not Fidelity.TEXT:
        return Plain(), "Drafter: none, as under this acceptance rule a drafter would change the text."
    notes = []
    checkpoint = checkpoint and checkpoint.with_weights()
    for source, words in _heads(target, checkpoint) if checkpoint else ():
        try:
            drafter = build_drafter(source, target, None, checkpoint=checkpoint, progress=progress)
            break
        except (CheckpointError, DrafterError) as error:
            notes.append(f"Passed over {words}: {brief(error).rstrip('.')}.")
    else:
        drafter = build_drafter("suffix", target, None)
        words = "suffix lookup"
    if published := checkpoint and published_for(checkpoint.name):
        notes.append(f"Published for this model, and likely faster: {', '.join(published)}.")
    elif checkpoint and words == "suffix lookup":
        notes.append("`specjax train` makes a stronger one.")
    return drafter, " ".join([f"Drafter: {words}.", *notes])


def published_for(model: str) -> tuple[str, ...]:
    name = Path(model).name.lower().removeprefix("meta-")
    return next((drafters for target, drafters in PUBLISHED.items() if target.lower() == name), ())


def _heads(target: Target, checkpoint: Checkpoint) -> Iterator[tuple[str | Path, str]]:
    if any(name.startswith(PREFIX) for name in checkpoint.tensors):
        yield "mtp", "the model's own MTP head"
    mesh = mesh_of(target)
    if not (mesh and mesh.is_multi_process):  # each host has notes of its own, and all must choose alike
        for folder in trained_for(checkpoint):
            yield folder, f"{folder}, which `specjax train` made for these weights"
