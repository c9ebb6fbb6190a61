"""The routine that runs blocks of channels (see `blocks`) over all inputs of one vector at a time.

It serves linear layers and convolutions of few pixels, where no tile of pixels can share weights.

    r4   index of the input, up to 0      r5   the vector's end      r7   the next weights
"""

from __future__ import annotations

from functools import cache
from typing import Generic, NamedTuple

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Assembler, Mem, Reg, Routine, Thumb2Assembler
from smidgen.cortex_m.kernels.armv6m.access import Word, address_of, keep, read_parameters
from smidgen.cortex_m.kernels.armv6m.blocks import (
    RECORDS,
    VALUE,
    WEIGHTS,
    ChannelBlock,
    OutputParameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import WINDOW, CursorParameters, WindowCursor
from smidgen.cortex_m.kernels.armv6m.ladders import Ladder

SUMMING = Ladder("summing", rung_bytes=6)

_INDEX, _VECTOR_END, _ZERO = Reg(4, "index"), Reg(5, "vector's end"), Reg(6, "zero")


class VectorParameters(NamedTuple, Generic[Word]):
    """The parameters that follow the output's, ahead of the cursor's if there is one."""

    vectors: Word
    vector_bytes: Word
    summing_entry: Word
    inputs_entry: Word


def inputs_ladder(block: ChannelBlock) -> Ladder:
    return Ladder("inputs", rung_bytes=6 + block.multiply_bytes)


@cache
def dense_routine(block: ChannelBlock, *, windows: bool) -> Routine:
    """The vectors are `windows`, or lie one after another."""
    asm = (Thumb2Assembler if block.thumb2 else Assembler)(
        "dense_convolution" if windows else "dense_pointwise",
        f"A matrix times each of some vectors, {block.channels} channels at a time. "
        "Arguments: input, output, scratch, parameters, weights.",
    )
    source, output = keep(asm, R0, R1)
    outputs: OutputParameters[Mem] = read_parameters(asm, OutputParameters, R3)
    parameters: VectorParameters[Mem] = read_parameters(asm, VectorParameters, R3)
    cursor = WindowCursor(asm, read_parameters(asm, CursorParameters, R3)) if windows else None
    if cursor:
        cursor.start(source, R2)
    with asm.loop(parameters.vectors, spare=R0, turns="pixels"):
        if cursor:
            cursor.advance()
        else:
            asm.ldr(WINDOW, source)
        asm.ldr(_INDEX, parameters.vector_bytes)
        asm.adds(_VECTOR_END, WINDOW, _INDEX)
        if not cursor:
            asm.str_(_VECTOR_END, source)
        state = _note_start(asm, block, parameters)

        asm.ldr(RECORDS, asm.argument(4))
        top, whole, upper, entry = asm.place("block"), R0, R1, R2
        address_of(asm, R0, state)
        asm.ldm(R0, [whole, upper, entry, _INDEX, _VECTOR_END])
        asm.movs(_ZERO, 0)
        block.start(asm, whole, upper)
        for _ in inputs_ladder(block).climb(asm, entry, _INDEX, _ZERO):
            asm.ldrsb(VALUE, _VECTOR_END[_INDEX])
            asm.ldm(RECORDS.updated, WEIGHTS[: block.words])
            asm.adds(_INDEX, _INDEX, 1)
            block.multiply(asm)
        block.store(asm, outputs, output, top)
    return asm.finish()


def _note_start(asm: Assembler, block: ChannelBlock, parameters: VectorParameters[Mem]) -> Mem:
    """Sum the vector of `_INDEX` inputs, and note in the frame what every block starts from."""
    index, total, state = R2, R3, asm.local(5 * 4)
    asm.rsbs(_INDEX, _INDEX, 0)
    asm.movs(index, _INDEX)
    asm.movs(total, 0)
    asm.movs(_ZERO, 0)
    asm.ldr(R0, parameters.summing_entry)
    for _ in SUMMING.climb(asm, R0, index, _ZERO):
        asm.ldrsb(VALUE, _VECTOR_END[index])
        asm.adds(total, total, VALUE)
        asm.adds(index, index, 1)
    block.starting_values(asm, total, R0, R1)
    asm.ldr(R2, parameters.inputs_entry)
    address_of(asm, R3, state)
    asm.stm(R3.updated, [R0, R1, R2, _INDEX, _VECTOR_END])
    return state
