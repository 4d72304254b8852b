"""What `matmul` should give, in NumPy, whatever form its weight has."""

import numpy as np

from specjax.kernels.norm import Norm

EPS = 0.05  # large enough to matter
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def options_of(case, scale, bias, residual):
    norm = Norm(scale, EPS, case.zero_centered) if case.norm else None
    gate = ("gelu_tanh" if case.gelu else "silu") if case.gated else None
    return {"norm": norm, "bias": bias, "gate": gate, "residual": residual, "dtype": case.result}


def assert_is_product(out, case, x, weight, scale, bias, residual):
    """The reference is computed in the precision of the arrays."""
    if case.norm:
        x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + EPS) * (scale + case.zero_centered)
    y = x @ weight.T + (bias if case.bias else 0)
    if case.gated:
        gate, up = np.split(y, 2, axis=-1)
        gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        y = (gelu if case.gelu else gate / (1 + np.exp(-gate))) * up
    y = y + (residual if case.residual else 0)

    assert out.dtype == (case.result or case.dtype)
    error = np.linalg.norm(np.asarray(out).astype(y.dtype) - y, axis=-1)
    assert np.all(error <= TOLERANCE[case.dtype] * np.linalg.norm(y, axis=-1))
