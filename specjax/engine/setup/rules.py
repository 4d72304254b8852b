"""From a user's description to an acceptance rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from specjax.decode.generation import begin
from specjax.decode.sampling.accept import Fidelity, Rejection, Rule, SharedNoise, Threshold, Typical
from specjax.decode.state import Speculator
from specjax.engine.executor.dispatch import Flat, on_each_device
from specjax.errors import ConfigError

_RULES: dict[str, type[Rule]] = {
    "shared-noise": SharedNoise,
    "rejection": Rejection,
    "threshold": Threshold,
    "typical": Typical,
}


def build_rule(spec: Rule | str) -> Rule:
    """A rule as it is, or from a name with its settings in order, such as "threshold:0.5,0.9"."""
    if isinstance(spec, Rule):
        return spec
    name, _, settings = str(spec).partition(":")
    if name not in _RULES:
        raise ConfigError(f"acceptance must be one of {', '.join(_RULES)}, not {spec!r}")
    rule = _RULES[name]
    names = [field.name for field in dataclasses.fields(rule)]
    try:
        values = dict(zip(names, map(float, settings.split(",")), strict=True)) if settings else {}
    except ValueError:
        wanted = f"the numbers {','.join(names)}" if names else "nothing"
        raise ConfigError(f"The acceptance rule {name} takes {wanted} after its name, not {settings!r}") from None
    return rule(**values)


def may_adapt(rule: Rule, wanted: bool | None) -> bool:
    """Adapting follows the clock, so it must not run under a rule whose text depends on the tree."""
    harmless = rule.fidelity in (Fidelity.TEXT, Fidelity.SIMULATED)
    if wanted and not harmless:
        raise ConfigError(f"adaptive=True would change a seed's text from run to run under {type(rule).__name__}")
    return harmless if wanted is None else wanted


def check_rule_fits(speculator: Speculator) -> None:
    """Trace the rule on one of the drafter's trees, so that it can refuse them at load and not at the first request."""

    def trace(flat: Flat) -> None:
        speculator = flat.whole()
        ones = jnp.ones((1, 1), jnp.int32)
        _, state = begin(speculator.target, ones, ones[0], max_tokens=1, drafter=speculator.drafter)
        tree, _ = speculator.drafter.propose(state.context(speculator, state.rows.running), state.memory)
        speculator.rule(tree, jnp.zeros((1, tree.size, speculator.target.config.vocab_size)), state.rows)

    if speculator.rule.needs_draws:
        jax.eval_shape(functools.partial(on_each_device, trace), Flat.of(speculator))
