"""Passes one token's result from the blocks that made it to all others, in one trip to memory each way.

A counter takes two more, as the stores have to be counted, and the count has to be read. Here a word shows by
itself that it has come. It starts as zero, and is posted with its bits flipped. No result has all bits set, since a
conversion to 16 bits gives a NaN without a sign.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu

from specjax.kernels.matmul.sm90.persistent import pairs
from specjax.kernels.matmul.sm90.persistent.counters import GIVE_UP, PATIENCE
from specjax.kernels.sm90 import Ref

_THREADS = 128
_PIECE = 16  # bytes of one load


def post(letter: Ref, y: pairs.Pairs) -> None:
    pairs.store(letter, y, flipped=True)


def receive(letter: Ref, vector: Ref) -> None:
    """Wait until all of `letter` has been posted, and put it into `vector`, in shared memory."""
    pieces = 4 * letter.shape[0] // _PIECE
    turns = range(-(-pieces // _THREADS))  # in the last, spare threads repeat the last piece

    def words(turn: int) -> list[str]:
        return [f"word{4 * turn + index}" for index in range(4)]

    def piece(turn: int) -> str:
        return "{" + ", ".join(words(turn)) + "}"

    every_word = [word for turn in turns for word in words(turn)]
    lines = [
        f".reg .b32 thread, least, looks, to, place<{len(turns)}>, word<{len(every_word)}>;",
        ".reg .b64 from; .reg .pred done;",
        f"mov.u32 thread, %tid.x; and.b32 thread, thread, {_THREADS - 1}; mov.u32 looks, 0;",
        *(f"add.u32 place{turn}, thread, {turn * _THREADS};" for turn in turns),
        f"min.u32 place{turns[-1]}, place{turns[-1]}, {pieces - 1};",
        "AGAIN: mov.u32 least, 1;",
        *(
            f"mad.wide.u32 from, place{turn}, {_PIECE}, $0; ld.relaxed.gpu.global.v4.b32 {piece(turn)}, [from];"
            for turn in turns
        ),
        *(f"min.u32 least, least, {word};" for word in every_word),
        "setp.ne.u32 done, least, 0; @done bra DONE;",
        f"add.u32 looks, looks, 1; setp.lt.u32 done, looks, {PATIENCE}; @done bra AGAIN;",
        GIVE_UP,
        "DONE: bar.warp.sync 0xffffffff;",
        *(f"not.b32 {word}, {word};" for word in every_word),
        *(f"mad.lo.u32 to, place{turn}, {_PIECE}, $1; st.shared.v4.b32 [to], {piece(turn)};" for turn in turns),
    ]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def run(_: Any, *refs: Any) -> None:
        mgpu.warpgroup_barrier()  # no warp still reads the token before
        mgpu.utils.inline_ptx("{" + "\n".join(lines) + "}", *map(mgpu.utils.memref_ptr, refs))
        mgpu.warpgroup_barrier()

    run(letter, vector)
