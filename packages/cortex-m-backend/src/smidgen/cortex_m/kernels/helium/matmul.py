"""Products of two computed int8 matrices.

One routine turns the right matrix into packed weights in scratch, like a layer's, and
`Dense` then runs on the rows of the left one. With `a` and `b` for the two matrices' codes,

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)

where the second term is their bias, and the third is what each row's sums start from.

While packing:

    r0 r2 r4 r6      the columns' sums       r5         the packed
    r1 r3            the columns; their row  r7         16 rows of four columns
    r8-r11           words on their way      r12 lr     the tiles and the chunks left
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from smidgen.cortex_m.assembler import Q0, Q1, Q2, Q3, R0, R2, R8, R9, R10, R11, Reg, Routine
from smidgen.cortex_m.kernels.helium.convolution import pointwise_routine
from smidgen.cortex_m.kernels.helium.dense import Dense
from smidgen.cortex_m.kernels.helium.isa import (
    OVERREAD,
    VECTOR_BYTES,
    WORDS,
    Access,
    HeliumAssembler,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler, Narrowing
from smidgen.cortex_m.kernels.helium.tile import NEXT_WEIGHTS, SUMS
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Declined,
    Input,
    Kernel,
    Layer,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.cortex_m.kernels.loop_nest import in_turns
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.ir import Rescale, ops

_COLUMNS, _ROW, _BLOCK = Reg(1, "columns"), Reg(3, "row"), Reg(7, "block")
_WORDS, _TILES = (R8, R9, R10, R11), Reg(12, "tiles")
_VECTORS = Q0, Q1, Q2, Q3
_BLOCK_BYTES = QUAD * VECTOR_BYTES


def matmul(layer: Layer, op: ops.MatMul) -> Iterator[Offer]:
    a, b = layer.inputs
    (batch, rows, depth), columns, width = a.shape, b.shape[2], op.q.dtype.itemsize
    if a.dtype != torch.int8:
        yield Declined("its inputs are not int8")
        return
    rescale = op.rescale(a, b)
    rescaler = ChannelRescaler.uniform(rescale, Narrowing(width, op.limits))
    # A single row is paired with itself.
    input_step, output_step = (depth, columns * width) if rows > 1 else (0, 0)
    dense = Dense(
        depth=depth,
        channels=columns,
        pixels=2,
        width=1,
        source=Access.whole(depth),
        output_step=output_step,
        rescaler=rescaler,
        weights_zero_point=b.q.zero_point,
    )
    pack = _Packer(dense, rescale, a.q.zero_point, b.q.zero_point).routine()
    multiply = pointwise_routine(dense, input_step)
    calls = [Call(pack, (Scratch(), Input(1, 0, depth * columns), Scratch(_BLOCK_BYTES)))]
    for first, steps in Tiling(max(2, rows), 2).runs():
        source = Input(0, first * input_step, rows * depth)
        target = Output(first * output_step, rows * columns * width)
        arguments = (source, target, Scratch(_BLOCK_BYTES), op.q.zero_point, steps)
        calls.append(
            Call(multiply, arguments, counts={"pairs": steps}, names=("zero_point", "pairs"))
        )
    scratch_bytes = _BLOCK_BYTES + dense.packed_bytes
    yield Kernel("helium matmul", (Loop(batch, tuple(calls)),), scratch_bytes, (), OVERREAD)


@dataclass(frozen=True)
class _Packer:
    dense: Dense
    rescale: Rescale
    left_zero_point: int
    zero_point: int

    def routine(self) -> Routine:
        dense = self.dense
        asm = HeliumAssembler("pack", f"(block, matrix, weights): {dense.depth}x{dense.channels}.")
        asm.mov(_BLOCK, R0)
        asm.mov(NEXT_WEIGHTS, R2)
        for columns in in_turns(dense.channels, QUAD, partial(asm.loop, _TILES)):
            self._tile(asm, columns)
            if columns == QUAD:
                asm.adds(_COLUMNS, _COLUMNS, QUAD)
        return asm.finish()

    def _tile(self, asm: HeliumAssembler, columns: int) -> None:
        dense = self.dense
        for total in SUMS[0]:
            asm.constant(total, -dense.depth * self.zero_point)
        staying = dense.chunk_order[0] * VECTOR_BYTES
        for first, stop in (staying, dense.depth), (0, staying):
            asm.add_constant(_ROW, _COLUMNS, first * dense.channels)
            for rows in asm.unrolled(stop - first, VECTOR_BYTES):
                self._chunk(asm, rows, columns)
        asm.comment("the bias, and the rescale")
        asm.pack(Q0, SUMS[0])
        asm.constant(R0, -self.left_zero_point)
        asm.vmul_i32(Q0, Q0, R0)
        asm.store_next(WORDS, Q0, NEXT_WEIGHTS, VECTOR_BYTES)
        for parameter in dense.rescaler.words(self.rescale):
            asm.broadcast(Q0, 4, parameter, R0)
            asm.store_next(WORDS, Q0, NEXT_WEIGHTS, VECTOR_BYTES)

    def _chunk(self, asm: HeliumAssembler, rows: int, columns: int) -> None:
        """Transpose up to 16 rows of four columns, with zeros for the missing rows."""
        step = self.dense.channels
        for row in range(VECTOR_BYTES):
            word = _WORDS[row % len(_WORDS)]
            if row < rows:
                asm.step_word(asm.ldr, word, _ROW, step)
            elif row < rows + len(_WORDS):
                asm.constant(word, 0)
            if word == _WORDS[-1]:
                asm.stm(_BLOCK.updated, _WORDS)
        asm.subs(_BLOCK, _BLOCK, _BLOCK_BYTES)
        asm.load_split(1, _VECTORS, _BLOCK, 0)
        for vector, total in zip(_VECTORS[:columns], SUMS[0], strict=False):
            asm.store_next(WORDS, vector, NEXT_WEIGHTS, VECTOR_BYTES)
            asm.emit("vaddva.s8", total, vector)
