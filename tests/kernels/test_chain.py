"""A chain of matmuls as one kernel has the bits of its matmuls one by one.

Without a Hopper GPU it runs in the interpreter, which takes one block after another. So there the card has one SM.
"""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import COMPILER_OPTIONS
from specjax.kernels import sm90
from specjax.kernels.device import device_profile
from specjax.kernels.matmul.chain import choose_chain, multiply_chain, multiply_link, no_counts
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.rounding import pack
from specjax.kernels.matmul.sm90 import codes
from specjax.kernels.matmul.sm90.persistent import counters, mailbox, pairs, residency, row
from specjax.kernels.norm import CenteredNorm, Norm
from tests.devices import pretend_device
from tests.kernels.test_quantized_matmul import move_bits
from tests.parameters import named


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    channels: int
    projected: int
    scheme: str | None = None
    bias: bool = False
    gemma: bool = False
    activation: str | None = None  # of a plain MLP, which comes with LayerNorm

    def arrays(self):
        keys = iter(jax.random.split(jax.random.key(self.tokens), 24))

        def normal(*shape):
            return jax.random.normal(next(keys), shape, jnp.bfloat16)

        def link(rows, inputs, *, normed=False, **options):
            weight = normal(rows, inputs) * inputs**-0.5
            norm = Norm(normal(inputs), 0.05, self.gemma) if normed and not self.activation else None
            if normed and self.activation:
                options["layer_norm"] = CenteredNorm(normal(inputs), normal(inputs), 0.05)
            bias = normal(rows) if self.bias else None
            return Link(pack(weight, self.scheme) if self.scheme else weight, norm, bias, **options)

        links = [
            link(self.hidden, self.hidden, residual=True),
            link(self.channels, self.hidden, normed=True, activation=self.activation)
            if self.activation
            else link(2 * self.channels, self.hidden, normed=True, gate="gelu_tanh" if self.gemma else "silu"),
            link(self.hidden, self.channels, residual=True),
            link(self.projected, self.hidden, normed=True),
        ]
        return normal(self.tokens, self.hidden), normal(self.tokens, self.hidden), links


SMALL = {
    "one token": Case(1, 128, 64, 64, bias=True),
    "a plain layer": Case(1, 128, 64, 64, bias=True, activation="gelu"),
    "one token, too wide for one SM's mailbox": Case(1, 128, 192, 64, bias=True),
    "two tokens": Case(2, 128, 192, 64, bias=True),
    "int8": Case(3, 128, 192, 64, "int8", bias=True),
}
RARER = {
    "the most tokens": Case(32, 128, 1280, 64, gemma=True),
    "int4": Case(16, 256, 2560, 128, "int4"),
}
FULL_SIZE = {
    f"{scheme or 'bfloat16'}, {tokens} x {sizes[0]}": Case(tokens, *sizes, scheme, bias=sizes[0] == 896)
    for scheme, tokens, sizes in [
        (None, 1, (4096, 14336, 6144)),
        (None, 32, (4096, 14336, 6144)),
        (None, 1, (576, 1536, 960)),
        (None, 1, (896, 4864, 1152)),
        (None, 1, (2048, 8192, 3072)),
        (None, 5, (576, 1536, 960)),
        (None, 24, (896, 4864, 1152)),
        (None, 8, (8192, 28672, 10240)),
        ("int8", 1, (4096, 14336, 6144)),
        ("int8", 16, (4096, 14336, 6144)),
        ("int8", 3, (896, 4864, 1152)),
        ("fp8", 32, (4096, 11008, 12288)),
        ("int4", 2, (4096, 14336, 6144)),
        ("int4", 16, (576, 1536, 960)),
        ("int4", 24, (8192, 28672, 10240)),
    ]
} | {
    f"{activation}, {width}": Case(1, width, 4 * width, 3 * width, bias=True, activation=activation)
    for activation, width in [("gelu", 1280), ("gelu_tanh", 384), ("relu", 768)]
}


def chained(x, stream, links):
    """Twice, as the second launch counts in what the first returns."""
    _, zeros = multiply_chain(stream, x, links, "mosaic", no_counts())
    return multiply_chain(x, stream, links, "mosaic", zeros)[0]


def one_by_one(x, stream, links, backend):
    results = []
    for link in links:
        x = multiply_link(x, link, backend, stream)
        stream = x if link.residual else stream
        results.append(x)
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("case", named(SMALL | RARER | FULL_SIZE))
def test_a_chain_has_the_bits_of_its_links(case):
    x, stream, links = jax.jit(case.arrays)()
    assert choose_chain("mosaic", x.dtype, case.tokens, links).backend == "mosaic"
    expected = jax.jit(one_by_one, static_argnums=3, compiler_options=COMPILER_OPTIONS)(x, stream, links, "mosaic")
    run = jax.jit(chained, compiler_options=COMPILER_OPTIONS)
    for _ in range(20):  # a race would show only now and then
        for got, want in zip(run(x, stream, links), expected, strict=True):
            assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
    assert np.isfinite(np.asarray(expected[-1], np.float32)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [0xFFFF, 0x7F80, 0])
def test_the_mailbox_passes_any_token(bits):
    """A word that looked as if it had not come would be waited for until the launch failed."""
    x, _, links = jax.jit(SMALL["a plain layer"].arrays)()
    x = jnp.asarray(np.full(x.shape, bits, np.uint16).view(x.dtype))
    links = [link.replace(bias=None) for link in links]
    expected = jax.jit(one_by_one, static_argnums=3)(x, x, links, "mosaic")
    for got, want in zip(jax.jit(chained)(x, x, links), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got, np.float32), np.asarray(want, np.float32))


def without_ptx(monkeypatch):
    """The interpreter has none, and its one block needs to wait for no other."""

    def post(letter, y):
        letter[...] = jax.lax.bitcast_convert_type(y.reshape(-1, 2), jnp.int32)

    def add_product(sums, part, weights):
        return sums + jnp.dot(weights[...], part[...], preferred_element_type=jnp.float32)

    def receive(letter, vector):
        vector[...] = jax.lax.bitcast_convert_type(letter[...], vector.dtype).ravel()

    monkeypatch.setattr(codes, "move_bits", move_bits)
    monkeypatch.setattr(counters, "_by_one_thread", lambda *_: None)
    monkeypatch.setattr(mailbox, "post", post)
    monkeypatch.setattr(mailbox, "receive", receive)
    monkeypatch.setattr(row, "swizzle", lambda token: None)
    monkeypatch.setattr(row, "add_product", add_product)
    monkeypatch.setattr(row, "finished", lambda sums: sums)
    monkeypatch.setattr(pairs, "of_product", lambda sums: sums[-1])
    monkeypatch.setattr(pairs, "load", lambda band: band[...])
    monkeypatch.setattr(pairs, "store", lambda band, y: jax.ref.set(band, ..., y))


@pytest.mark.skipif(device_profile().is_gpu or jax.__version_info__ < (0, 12), reason="needs JAX 0.12's interpreter")
@pytest.mark.parametrize("case", named(SMALL) + named(RARER, pytest.mark.slow))
def test_an_interpreted_chain_matches_xla(case, monkeypatch):
    x, stream, links = jax.jit(case.arrays)()
    pretend_device(monkeypatch, sms=1)
    without_ptx(monkeypatch)
    monkeypatch.setattr(sm90, "overlaid", lambda *groups: groups)
    assert choose_chain("mosaic", x.dtype, case.tokens, links).backend == "mosaic"
    # A 16-bit link reads rows that are still on their way, past its last token.
    detect_races = case.scheme is not None
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races)):
        results, zeros = jax.jit(lambda *arrays: multiply_chain(*arrays, "mosaic", no_counts()))(x, stream, links)
    assert not np.asarray(zeros).any()
    for got, want in zip(results, jax.jit(one_by_one, static_argnums=3)(x, stream, links, "xla"), strict=True):
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize("name", ["one token", "a plain layer"])
def test_the_mailbox_lowers(name):
    """The interpreter does not meet its PTX."""
    traced = jax.jit(chained).trace(*jax.eval_shape(SMALL[name].arrays))
    assert "matmul_chain" in traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=True)


@pytest.mark.parametrize(("tokens", "scheme"), [(2, None), (1, "int8")])
def test_layer_norm_is_left_to_separate_kernels_without_the_mailbox(tokens, scheme):
    *_, links = jax.eval_shape(Case(tokens, 256, 1024, 768, scheme, activation="gelu").arrays)
    assert "only for one token" in choose_chain("mosaic", jnp.bfloat16, tokens, links).reason


@pytest.mark.gpu
def test_the_card_is_asked_whether_all_blocks_run_at_once():
    sms = device_profile().sms
    assert residency.all_run_at_once(sms)
    assert not residency.all_run_at_once(sms + 2)


_RIVAL = """
import jax
from tests.kernels.test_chain import Case, chained
arrays = jax.jit(Case(1, 2048, 8192, 3072).arrays)()
run = jax.jit(chained)
jax.block_until_ready(run(*arrays))
print("running", flush=True)
while True:
    jax.block_until_ready([run(*arrays) for _ in range(100)])
"""


@pytest.mark.gpu
def test_a_chain_runs_beside_another_process_on_the_card():
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen([sys.executable, "-c", _RIVAL], stdout=subprocess.PIPE, env=environment, text=True) as rival:
        try:
            assert rival.stdout.readline() == "running\n"
            assert residency.all_run_at_once(device_profile().sms)
            test_a_chain_has_the_bits_of_its_links(Case(1, 2048, 8192, 3072, "int8"))
            assert rival.poll() is None
        finally:
            rival.kill()


def test_blocks_that_cannot_all_run_at_once_leave_the_links_to_separate_kernels(monkeypatch, caplog):
    *_, links = jax.eval_shape(Case(1, 2048, 8192, 3072).arrays)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(residency, "all_run_at_once", lambda blocks: False)
    monkeypatch.setattr(residency, "objection", residency.objection.__wrapped__)
    assert "cannot keep" in choose_chain("mosaic", jnp.bfloat16, 1, links).reason
    assert "separate kernels" in caplog.text
