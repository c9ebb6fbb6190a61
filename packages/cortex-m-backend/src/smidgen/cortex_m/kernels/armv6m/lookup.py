"""Tables: int16 ones, and any function from a byte to a byte, such as a change of quantization."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from smidgen.cortex_m.assembler import R4, R5, R6, R7, Assembler, Reg, Routine, registers
from smidgen.cortex_m.kernels.armv6m.access import assembler_for
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.tables import byte_table, centered_table
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS

SOURCE, TARGET, COUNT = Reg(0, "input"), Reg(1, "output"), Reg(2, "bytes left")

_TURN = 16
"""The bytes of one turn of the main loop."""


def look_up(layer: Layer) -> Iterator[Kernel]:
    (x,) = layer.inputs
    table = byte_table(layer.op, x)
    flips = torch.equal(table.view(torch.uint8), torch.arange(256, dtype=torch.uint8) ^ 0x80)
    for unrolled in True, False:
        turns = (x.numel - 1) // _TURN if unrolled else 0
        counts = {"whole turns": turns, "last bytes": x.numel - turns * _TURN}
        if flips:
            routine = _flip_routine(layer.target, unrolled=unrolled)
            call = Call(routine, (Input(), Output(), x.numel), counts=counts, names=("bytes",))
        else:
            arguments = Input(), Output(), x.numel, Data.of(table, "table")
            call = Call(
                _table_routine(unrolled=unrolled), arguments, counts=counts, names=("bytes",)
            )
        yield Kernel("armv6m sign flip" if flips else "armv6m table", (call,), leads=(0,))


def interpolate(layer: Layer, op: ops.Table) -> Kernel:
    (x,) = layer.inputs
    arguments = Input(), Output(), x.nbytes, centered_table(op, x)
    call = Call(_interpolating_routine(), arguments, counts={"codes": x.numel}, names=("bytes",))
    return Kernel("armv6m table", (call,), leads=(0,))


@cache
def _interpolating_routine() -> Routine:
    asm = Assembler(
        "interpolate", "Looks int16 codes up. Arguments: input, output, bytes, the table's middle."
    )
    index, table, shifted = Reg(2, "index"), Reg(3, "table"), Reg(4, "table, one entry on")
    code, base, rise = Reg(5, "code"), Reg(6, "entry"), Reg(7, "rise to the next")
    asm.adds(SOURCE, SOURCE, index)
    asm.adds(TARGET, TARGET, index)
    asm.rsbs(index, index, 0)
    asm.adds(shifted, table, 2)
    top = asm.place("code")
    asm.ldrsh(code, SOURCE[index])
    asm.asrs(rise, code, TABLE_FRACTION_BITS)
    asm.lsls(rise, rise, 1)
    asm.ldrsh(base, table[rise])
    asm.ldrsh(rise, shifted[rise])
    asm.subs(rise, rise, base)
    asm.lsls(code, code, 32 - TABLE_FRACTION_BITS)
    asm.lsrs(code, code, 32 - TABLE_FRACTION_BITS)
    asm.muls(code, code, rise)
    asm.asrs(code, code, TABLE_FRACTION_BITS)
    asm.adcs(code, code, base)  # the last bit shifted out rounds
    asm.strh(code, TARGET[index])
    asm.adds(index, index, 2)
    asm.branch(top, "ne", turns="codes")
    return asm.finish()


@cache
def _table_routine(*, unrolled: bool) -> Routine:
    asm = Assembler("look_up", "Looks bytes up. Arguments: input, output, count, table.")
    table, codes = Reg(3, "table"), registers("code", 4, 5, 6, 7)

    def convert(first: int, count: int) -> None:
        """From the Cortex-M3 up, loads are faster in a row, if none needs the one before."""
        for offset, code in enumerate(codes[:count], first):
            asm.ldrb(code, SOURCE[offset])
        for code in codes[:count]:
            asm.ldrb(code, table[code])
        for offset, code in enumerate(codes[:count], first):
            asm.strb(code, TARGET[offset])

    if unrolled:
        with _whole_turns(asm):
            for offset in range(0, _TURN, len(codes)):
                convert(offset, len(codes))
            _advance(asm, _TURN)
    with asm.loop(COUNT, turns="last bytes"):
        convert(0, 1)
        _advance(asm, 1)
    return asm.finish()


@cache
def _flip_routine(target: Target, *, unrolled: bool) -> Routine:
    asm = assembler_for(
        target, "flip_signs", "From uint8 to int8. Arguments: input, output, count."
    )
    signs, words = Reg(3, "sign bits"), (R4, R5, R6, R7)
    asm.constant(signs, 0x80808080)
    if unrolled:
        with _whole_turns(asm):
            asm.ldm(SOURCE.updated, words)
            for word in words:
                asm.eors(word, word, signs)
            asm.stm(TARGET.updated, words)
    with asm.loop(COUNT, turns="last bytes"):
        asm.ldrb(R4, SOURCE[0])
        asm.eors(R4, R4, signs)
        asm.strb(R4, TARGET[0])
        _advance(asm, 1)
    return asm.finish()


def _advance(asm: Assembler, count: int) -> None:
    asm.adds(SOURCE, SOURCE, count)
    asm.adds(TARGET, TARGET, count)


@contextmanager
def _whole_turns(asm: Assembler) -> Iterator[None]:
    """Repeat the block while more than a turn's bytes are left, so that at least one remains."""
    test = asm.label("more_turns")
    asm.branch(test)
    top = asm.place("turn")
    yield
    asm.place(test)
    asm.subs(COUNT, COUNT, _TURN)
    asm.branch(top, "gt", times="whole turns")
    asm.adds(COUNT, COUNT, _TURN)
