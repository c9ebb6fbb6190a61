"""Permutes, slices, concatenations and patterned takes, as strided copies.

Pieces of one or two bytes go a vector at a time along the best of the loops, with a gather or a
scatter on whichever side is not contiguous. Longer pieces are copied as they lie.

    r0 r1    the source and the destination     q0       data
    r2       the length of a run                q1 q2    the offsets of a gather and a scatter
    r3-r8    the loops' counters
"""

from __future__ import annotations

from functools import partial

from smidgen.cortex_m.assembler import Q0, R3, R4, R5, R6, R7, R8, R12, QReg, Reg, Routine
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    VECTOR_BYTES,
    Access,
    HeliumAssembler,
    vectors_for,
)
from smidgen.cortex_m.kernels.kernel import Declined, Layer, Offer
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.strided_copies import NO_PATTERN, Copy, copies_of, copying_kernel
from smidgen.cortex_m.kernels.strides import Stride

_POINTERS = _SOURCE, _DESTINATION = Reg(0, "source"), Reg(1, "destination")
_LENGTH, _SPARE = Reg(2, "length"), R12
_COUNTERS = R3, R4, R5, R6, R7, R8
_OFFSETS = QReg(1, "gather offsets"), QReg(2, "scatter offsets")


def rearrange(layer: Layer) -> Offer:
    copies = copies_of(layer)
    if copies is None:
        return NO_PATTERN
    if any(len(copy.loops) > len(_COUNTERS) for copy in copies):
        return Declined("it moves data along too many axes")
    routine_for = partial(_routine, width=layer.output.dtype.itemsize)
    return copying_kernel("helium", layer, copies, routine_for)


def _routine(copy: Copy, width: int) -> Routine:
    asm = HeliumAssembler("copy", f"(source, destination): {copy.piece}-byte pieces.")
    loops = list(copy.loops)
    run = (
        loops[-1] if copy.in_order else max(reversed(loops), key=partial(_merit, piece=copy.piece))
    )
    if copy.piece == width and run.size >= 4:
        loops.remove(run)
        lane = _prepare_offsets(asm, run, width)
        asm.constant(_LENGTH, run.size)
        body = partial(_copy_elements, asm, run, width, lane)
    else:
        asm.constant(_LENGTH, copy.piece)
        if copy.piece <= VECTOR_BYTES:
            asm.lanewise("vctp.", 1, _LENGTH)
        body = partial(_copy_piece, asm, copy.piece)
    loop_nest(asm, loops, _POINTERS, body, counters=_COUNTERS)
    return asm.finish()


def _merit(loop: Stride, piece: int) -> tuple[int, int]:
    """Full vectors count most, then the sides that need no gather or scatter."""
    return min(loop.size, 8), loop.steps.count(piece)


def _prepare_offsets(asm: HeliumAssembler, run: Stride, width: int) -> int:
    """Fill in the offsets, and return the narrowest lane that holds them. They are unsigned."""

    def holds_offsets(lane: int) -> bool:
        last_lane = VECTOR_BYTES // lane - 1
        return all(0 <= step * last_lane < 256**lane for step in run.steps)

    lane = next((lane for lane in (1, 2) if lane >= width and holds_offsets(lane)), 4)
    for offsets, step in zip(_OFFSETS, run.steps, strict=True):
        if step != width:
            asm.constant(_LENGTH, 0)
            asm.lanewise("vidup.u", lane, offsets, _LENGTH, 1)
            asm.constant(_SPARE, step)
            asm.lanewise("vmul.i", lane, offsets, offsets, _SPARE)
    return lane


def _copy_elements(asm: HeliumAssembler, run: Stride, width: int, lane: int) -> list[int]:
    lanes, access = VECTOR_BYTES // lane, Access(width, lane, signed=False)
    sides = (access.load, asm.load_next), (access.store, asm.store_next)
    with asm.element_loop(lane, _LENGTH, vectors_for(run.size, lane)):
        for (mnemonic, move), pointer, offsets, step in zip(
            sides, _POINTERS, _OFFSETS, run.steps, strict=True
        ):
            if step == width:
                move(access, Q0, pointer, lanes * step)
            else:
                asm.emit(mnemonic, Q0, pointer[offsets])
                asm.add_constant(pointer, pointer, lanes * step)
    return [round_up(run.size, lanes) * step for step in run.steps]


def _copy_piece(asm: HeliumAssembler, piece: int) -> list[int]:
    short = piece <= VECTOR_BYTES
    vectors = vectors_for(piece)
    with asm.predicated(piece < VECTOR_BYTES) if short else asm.element_loop(1, _LENGTH, vectors):
        step = piece if short else VECTOR_BYTES
        asm.load_next(BYTES, Q0, _SOURCE, step)
        asm.store_next(BYTES, Q0, _DESTINATION, step)
    return [round_up(piece, step)] * 2
