"""The fields of a chat or a completion that ask for a beam search. Its choices are the best beams."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from specjax.engine.params.beam import BeamSearchParams
from specjax.engine.params.controls import ControlParams
from specjax.engine.params.sampling import SamplingParams
from specjax.serve.json_object import ClosedObject, Json, any_of, refusal

_CONTROLS = {field.name for field in dataclasses.fields(ControlParams)}
_OFF = {"temperature": 0, "top_k": -1, "speculate": False}
# The values of the sampling settings that a search has no quarrel with. Any seed gives the same beams.
_NEUTRAL = {
    field.name: (field.default, _OFF.get(field.name, field.default))
    for field in dataclasses.fields(SamplingParams)
    if field.name not in {*_CONTROLS, "n", "seed"}
}
_SETTINGS = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")


class BeamFields(ClosedObject):
    use_beam_search: bool = False
    beam_width: int | None = None  # by default `n`, as in vLLM
    length_penalty: float = BeamSearchParams.length_penalty
    early_stopping: Annotated[bool | str, any_of(bool, str)] = BeamSearchParams.early_stopping
    num_beam_groups: int = BeamSearchParams.num_beam_groups
    diversity_penalty: float = BeamSearchParams.diversity_penalty

    def beam_settings(self, n: int, widest: int, given: Mapping[str, Any]) -> Json | None:
        """The keywords that `BeamSearchParams` has beside the controls. `given` are those for `SamplingParams`."""
        if not self.use_beam_search:
            for name in ("beam_width", *_SETTINGS):
                if getattr(self, name) != BeamFields.model_fields[name].default:
                    raise refusal(name, "needs use_beam_search", "unsupported_value")
            return None
        width = n if self.beam_width is None else self.beam_width
        if not n <= width <= widest:
            raise refusal("beam_width", f"must be from n, {n}, to {widest}")
        for name, value in given.items():
            if name in _NEUTRAL and value not in _NEUTRAL[name]:
                raise refusal(name, "cannot go with use_beam_search", "unsupported_value")
        settings: Json = {"beam_width": width, "n": n} | {name: getattr(self, name) for name in _SETTINGS}
        BeamSearchParams(**settings)  # checks them
        return settings
