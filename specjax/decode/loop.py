"""The loops that keep a generation on the device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.prefill import prefill_chunk
from specjax.decode.round import speculative_round
from specjax.decode.rows import Status
from specjax.decode.state import Speculator, State
from specjax.pytree import Struct

_BACKENDS = (
    "xla_config_assigner_backends" if jax.__version_info__ >= (0, 12) else "xla_gpu_experimental_autotune_backends"
)

# By default XLA runs a GPU loop from the host, which waits for the condition on every pass. These options record the
# whole loop as one CUDA graph. Only an outermost `jax.jit` accepts them, and other devices ignore them.
# In such a graph a loop's condition has to compute something, such as a comparison. XLA orders its test only after the
# condition's own kernels, so a loop that merely reads a flag from its carry reads a stale one.
# Leave the scheduling mode alone: on JAX 0.11.2, CONCURRENT is faster, but gave NaN logits after a SnapKV prefill.
COMPILER_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    # This fusion slices by a loop's counter from the host, and one such slice keeps every loop around it off the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # A dot must sum its inputs in order, or a token's bits depend on its batch. Triton's do if XLA has not split them,
    # and cuBLAS splits by itself. JAX 0.12 renamed the list of back ends.
    "xla_gpu_experimental_force_split_k": 1,
    _BACKENDS: "TRITON,CUBLASLT,CUDNN,BLOCK_LEVEL_EMITTER,NATIVE_EMITTER",
}


def prefill(speculator: Speculator, state: State, width: int) -> State:
    """Run chunks until no row is prefilling."""
    return lax.while_loop(
        lambda state: jnp.any(state.rows.status == Status.PREFILLING),
        lambda state: prefill_chunk(speculator, state, width),
        state,
    )


class StopLoss(Struct):
    """Ends a run of rounds once its rows are, on average, too far behind where plain decoding would be."""

    price: Float[Array, ""]  # the tokens that plain decoding gives in the time of a round
    allowance: Float[Array, ""]  # in tokens, and above 0


def run_rounds(
    speculator: Speculator, state: State, max_rounds: Int[Array, ""] | int, stop_loss: StopLoss | None = None
) -> State:
    """Run rounds until `max_rounds` have passed, or no row is running."""
    start = state.rows.lengths

    def unfinished(carry: tuple[State, Int[Array, ""]]) -> Bool[Array, ""]:
        state, rounds = carry
        rows = state.rows
        lead = 1 if stop_loss is None else rows.lengths - start + stop_loss.allowance - rounds * stop_loss.price
        return (rounds < max_rounds) & (jnp.where(rows.running, lead, 0).sum() > 0)

    def one_round(carry: tuple[State, Int[Array, ""]]) -> tuple[State, Int[Array, ""]]:
        state, rounds = carry
        return speculative_round(speculator, state)[0], rounds + 1

    return lax.while_loop(unfinished, one_round, (state, jnp.int32(0)))[0]
