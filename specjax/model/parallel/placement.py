"""Where a target's arrays go: its layers to their stages, and each matrix in shares to a stage's devices.

A program takes arrays of the same shapes on every device. So the stages share *slots*: one array, which holds a weight
of a different layer in each stage. Every layer keeps its place in the model and points to its slots, and it has its own
values only on the devices that run it.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from specjax.cache.spec import shared_sources
from specjax.cache.stages import ONE_STAGE, Stages
from specjax.errors import ConfigError
from specjax.model.encoder_decoder import EncoderDecoder
from specjax.model.layers.linear import Linear, linears, replace_linear
from specjax.model.parallel.mesh import block_on, is_stacked, mesh_of, replicate, stack, stage_mesh
from specjax.model.parallel.pipeline import stages_of
from specjax.model.parallel.sharding import shard_linear
from specjax.model.target import Target
from specjax.model.transformer import Transformer
from specjax.pytree import rebuilt, shapes_of, size_of


def plan_stages(model: Target, count: int) -> Stages:
    """Runs of about equal bytes. The model may be abstract."""
    if count == 1:
        return ONE_STAGE
    if not isinstance(model, Transformer):
        raise ConfigError(f"pipeline_parallel_size is for a specjax.Transformer, not a {type(model).__name__}")
    if isinstance(model, EncoderDecoder):
        raise ConfigError("pipeline_parallel_size cannot go with an encoder-decoder model; use tensor_parallel_size")
    sources = shared_sources(model.cache_specs())
    layers = range(len(model.layers))
    cuts = [cut for cut in layers[1:] if not any(source < cut <= reader for reader, source in sources.items())]
    if len(cuts) < count - 1:
        reason = ", and those that share keys and values stay together" if sources else ""
        raise ConfigError(
            f"pipeline_parallel_size is {count}, and can be at most {len(cuts) + 1}: "
            f"the model has {len(layers)} layers{reason}"
        )
    before = np.cumsum([0, *map(size_of, model.layers)])
    starts = [0]
    for later in range(count - 1, 0, -1):  # the stages after the one that is being cut off
        possible = [cut for cut in cuts[: len(cuts) - later + 1] if cut > starts[-1]]
        even = before[starts[-1]] + (before[-1] - before[starts[-1]]) / (later + 1)
        starts.append(possible[np.abs(before[possible] - even).argmin()])
    return Stages(tuple(starts))


def stage_of_path(stages: Stages, path: str) -> int | None:
    """None for what is outside the layers."""
    return stages.of(int(path.split(".")[1])) if path.startswith("layers.") else None


def assign_slots[K: Hashable](arrays: Iterable[tuple[int | None, K]]) -> list[tuple[K, int]]:
    """Given each array's stage and kind, its slot. The n-th arrays of one kind in every stage have the same."""
    taken: collections.Counter[tuple[int | None, K]] = collections.Counter()
    slots = []
    for stage, kind in arrays:
        slots.append((kind, taken[stage, kind]))
        taken[stage, kind] += 1
    return slots


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh
    stages: Stages = ONE_STAGE
    expert_parallel: bool = False

    def linear(self, path: str, linear: Linear) -> Linear:
        """One matrix, ahead of the rest of its model."""
        stage = stage_of_path(self.stages, path)
        mesh = self.mesh if stage is None else stage_mesh(self.mesh, stage)
        return shard_linear(mesh, linear, expert_parallel=self.expert_parallel)

    def model[M](self, model: M) -> M:
        """For running under `shard_map`. Its arrays may be on the host, or abstract."""
        model = rebuilt(model)
        for path, linear in linears(model):
            if not is_stacked(jax.tree.leaves(linear)[0]):
                replace_linear(model, path, self.linear(path, linear))
        if self.stages.count > 1:
            self._share_slots(model)
        return replicate(self.mesh, model)

    def _share_slots(self, model: Any) -> None:
        layers = [self._on_its_stage(index, layer) for index, layer in enumerate(model.layers)]
        leaves, structure = jax.tree.flatten(layers)
        stages = [self.stages.of(index) for index, layer in enumerate(layers) for _ in jax.tree.leaves(layer)]
        kinds = [jax.ShapeDtypeStruct(leaf.sharding.shard_shape(leaf.shape), leaf.dtype) for leaf in leaves]
        slots = assign_slots(zip(stages, kinds, strict=True))
        held = dict(zip(zip(stages, slots, strict=True), leaves, strict=True))
        is_abstract = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)

        def fill(kind: jax.ShapeDtypeStruct, nth: int) -> Any:
            """A stage with nothing for a slot shows its first array of that kind again, which takes no memory."""

            def block(index: int) -> Any:
                stage = index // self.mesh.devices.shape[1]
                if (stage, (kind, 0)) not in held:
                    held[stage, (kind, 0)] = _zeros(stage_mesh(self.mesh, stage), kind)
                array = held.get((stage, (kind, nth)), held[stage, (kind, 0)])
                return block_on(self.mesh.devices.flat[index], array)

            return stack(self.mesh, (lambda _: kind) if is_abstract else block)

        filled = {slot: fill(*slot) for slot in dict.fromkeys(slots)}
        for index, layer in enumerate(jax.tree.unflatten(structure, [filled[slot] for slot in slots])):
            model.layers[index] = layer
        model.stages = self.stages

    def _on_its_stage[L](self, index: int, layer: L) -> L:
        mesh = stage_mesh(self.mesh, self.stages.of(index))
        return jax.tree.map(lambda array: array if is_stacked(array) else stack(mesh, lambda _: array), layer)


def map_blocks[M](change: Callable[[M], M], model: M) -> M:
    """Change each device's part of a model by itself, or the whole of one that is not split.

    The layers of the other stages are abstract in a device's part.
    """
    mesh = mesh_of(model)
    if mesh is None:
        return change(model)
    stages = stages_of(model)
    devices = list(mesh.devices.flat)

    def changed(device: jax.Device) -> Any:
        part: Any = jax.tree.map(lambda array: block_on(device, array), model)
        for index, layer in enumerate(list(part.layers) if stages.count > 1 else ()):
            if device not in mesh.devices[stages.of(index)]:
                part.layers[index] = shapes_of(layer)
        return change(part)

    if stages.count == 1:
        return stack(mesh, lambda index: changed(devices[index]))
    parts = {device: changed(device) for device in mesh.local_devices}
    first = parts[mesh.local_devices[0]]

    def take_layer(index: int) -> Any:
        own = stage_mesh(mesh, stages.of(index))
        layer = stack(own, lambda nth: parts.get(own.devices.flat[nth], first).layers[index])
        for part in parts.values():
            part.layers[index] = None
        return layer

    layers = [take_layer(index) for index in range(len(first.layers))]
    whole = stack(mesh, lambda index: parts[devices[index]])
    for index, layer in enumerate(layers):
        whole.layers[index] = layer
    return Placement(mesh, stages).model(whole)


def _zeros(mesh: Mesh, block: jax.ShapeDtypeStruct) -> Any:
    return stack(mesh, lambda _: np.zeros(block.shape, block.dtype))
