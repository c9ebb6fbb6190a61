"""The routines that turn `Runs` back into bytes: `unpack(runs, scratch, count of runs, base)`.

Each instruction set has one loop over the runs. A format adds the step that unpacks its codes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from smidgen.cortex_m.assembler import (
    LR,
    Q0,
    R4,
    Assembler,
    QReg,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.helium.isa import BYTES, VECTOR_BYTES, WORDS, HeliumAssembler
from smidgen.cortex_m.kernels.kernel import Call, Data, Scratch, Work
from smidgen.cortex_m.kernels.narrow.runs import GROUP_BYTES, Runs
from smidgen.cortex_m.kernels.packing import in_each_lane
from smidgen.cortex_m.kernels.portable.records import call
from smidgen.firmware.cores import Isa
from smidgen.ir.weight_formats import INT4, WeightFormat

_STORED, _TARGET = Reg(0, "stored"), Reg(1, "unpacked")
_RUNS, _BASE = Reg(2, "runs left"), Reg(3, "base")
_MASK, _OFFSET, _FLIPS = Reg(6, "mask"), Reg(7, "offset"), Reg(3, "flips")
_WIDE_MASK = Reg(12, "mask")
_VECTOR_MASK, _VECTOR_BASE = QReg(2, "mask"), QReg(3, "base")

_C_RUN, _C_GROUP, _C_WORD = Work(28, 20), Work(38, 28), Work(9, 6)
"""About what GCC's loops take on a Cortex-M4. They are a small part of any layer in C."""


class Unpacker(NamedTuple):
    """A format's steps. They move `_STORED` and `_TARGET` on, and have masks for one code a byte.

    Attributes:
        armv6m: One group, with r4 and r5. It cannot add by bytes, but adding `_OFFSET` never
            carries, and `_FLIPS` does the rest.
        dsp: One group, with r4 to r7.
        helium: As many stored bytes as a register says, with q0, q1 and r4 to r11.
        in_c: The function in `portable/c/unpack.c` that stands for the whole routine.
    """

    armv6m: Callable[[Assembler], None]
    dsp: Callable[[Thumb2Assembler], None]
    helium: Callable[[HeliumAssembler, Reg], None]
    in_c: str


def _four_bits_on_armv6m(asm: Assembler) -> None:
    low, high = Reg(4, "codes"), Reg(5, "codes")
    for _ in range(GROUP_BYTES // 4):
        asm.ldm(_STORED.updated, [low])
        asm.lsrs(high, low, 4)
        for codes in (low, high):
            asm.emit("ands", codes, codes, _MASK)
            asm.adds(codes, codes, _OFFSET)
            asm.eors(codes, codes, _FLIPS)
        asm.stm(_TARGET.updated, [low, high])


def _four_bits_with_dsp(asm: Thumb2Assembler) -> None:
    codes = registers("codes", 4, 5, 6, 7)
    asm.ldm(_STORED.updated, codes[::2])
    for low, high in (codes[:2], codes[2:]):
        asm.and_(high, _WIDE_MASK, low.lsr(4))
        asm.and_(low, low, _WIDE_MASK)
    for each in codes:
        asm.emit("uadd8", each, each, _BASE)
    asm.stm(_TARGET.updated, codes)


def _four_bits_with_helium(asm: HeliumAssembler, count: Reg) -> None:
    source, first, second = Reg(4, "source"), Reg(5, "first half"), Reg(6, "second half")
    low, high = QReg(0, "codes"), QReg(1, "codes")
    asm.mov(source, _STORED)
    asm.mov(first, _TARGET)
    asm.adds(second, _TARGET, count)
    asm.adds(_STORED, _STORED, count)
    asm.adds(_TARGET, second, count)
    with asm.element_loop(1, count, "groups"):
        asm.load_next(BYTES, high, source, VECTOR_BYTES)
        asm.emit("vand", low, high, _VECTOR_MASK)
        asm.lanewise("vadd.i", 1, low, low, _VECTOR_BASE)
        asm.store_next(BYTES, low, first, VECTOR_BYTES)
        asm.lanewise("vshr.u", 1, high, high, 4)
        asm.lanewise("vadd.i", 1, high, high, _VECTOR_BASE)
        asm.store_next(BYTES, high, second, VECTOR_BYTES)


UNPACKERS = {
    INT4: Unpacker(
        _four_bits_on_armv6m, _four_bits_with_dsp, _four_bits_with_helium, "unpack_weights"
    ),
}


def unpacking_call(original: bytes, target: Scratch, stored: WeightFormat, isa: Isa) -> Call:
    """The call that puts these bytes, and up to three more, at `target`."""
    runs = Runs.of(original, stored, in_parts=isa is Isa.HELIUM)
    arguments = Data(runs.content, "weights"), target, len(runs.sizes), runs.base
    groups, words = zip(*runs.sizes, strict=True)
    if isa is Isa.PORTABLE:
        work = _C_RUN * len(groups) + _C_GROUP * sum(groups) + _C_WORD * sum(words)
        work = replace(work, constant_bytes=len(runs.content), constant_loads=len(runs.content) / 4)
        return replace(call("unpack", UNPACKERS[stored].in_c, *arguments), work=work)
    if isa is Isa.HELIUM:  # its loops turn once for each vector
        groups = tuple(ceil_div(each * GROUP_BYTES, VECTOR_BYTES) for each in groups)
        words = tuple(ceil_div(4 * each, VECTOR_BYTES) for each in words)
    counts = {"runs": len(groups), **_counts("groups", groups), **_counts("words", words)}
    routine = {Isa.ARMV6M: _armv6m, Isa.DSP: _dsp, Isa.HELIUM: _helium}[isa](stored)
    return Call(routine, arguments, counts=counts, names=("runs", "base"))


def _counts(name: str, turns: tuple[int, ...]) -> dict[str, float]:
    entered = sum(map(bool, turns))
    return {name: max(sum(turns) / max(entered, 1), 1), f"no {name}": 1 - entered / len(turns)}


def _summary(stored: WeightFormat) -> str:
    return f"Unpacks {stored.bits}-bit weights, and copies the words between them."


def _copy_words(asm: Assembler, count: Reg) -> None:
    """The flags say whether `count` is zero."""
    with asm.skip_if("eq", taken="no words"), asm.loop(count, turns="words"):
        asm.ldm(_STORED.updated, [R4])
        asm.stm(_TARGET.updated, [R4])


@cache
def _armv6m(stored: WeightFormat) -> Routine:
    asm = Assembler("unpack", _summary(stored))
    count, runs, header = Reg(2, "count"), Reg(12, "runs left"), LR
    asm.mov(runs, _RUNS)
    asm.constant(_MASK, in_each_lane(2**stored.bits - 1, 1))
    asm.constant(_OFFSET, in_each_lane(128 + stored.limits[0], 1))
    asm.eors(_FLIPS, _FLIPS, _OFFSET)  # it held the base
    with asm.loop(runs, spare=count, turns="runs"):
        asm.ldm(_STORED.updated, [count])
        asm.mov(header, count)
        asm.uxth(count, count)
        asm.cmp(count, 0)
        with asm.skip_if("eq", taken="no groups"), asm.loop(count, turns="groups"):
            UNPACKERS[stored].armv6m(asm)
        asm.mov(count, header)
        asm.lsrs(count, count, 16)
        _copy_words(asm, count)
    return asm.finish()


@cache
def _dsp(stored: WeightFormat) -> Routine:
    asm = Thumb2Assembler("unpack", _summary(stored))
    count, header = Reg(8, "count"), Reg(9, "header")
    asm.constant(_WIDE_MASK, in_each_lane(2**stored.bits - 1, 1))
    with asm.loop(_RUNS, turns="runs"):
        asm.ldr(header, _STORED.post(4))
        asm.uxth(count, header)
        asm.cmp(count, 0)
        with asm.skip_if("eq", taken="no groups"), asm.loop(count, turns="groups"):
            UNPACKERS[stored].dsp(asm)
        asm.lsrs(count, header, 16)
        _copy_words(asm, count)
    return asm.finish()


@cache
def _helium(stored: WeightFormat) -> Routine:
    asm = HeliumAssembler("unpack", _summary(stored))
    count, header = Reg(3, "count"), Reg(12, "header")
    source, target = Reg(4, "source"), Reg(5, "target")
    asm.lanewise("vdup.", 4, _VECTOR_BASE, _BASE)
    asm.vmov_i8(_VECTOR_MASK, 2**stored.bits - 1)
    with asm.loop(_RUNS, turns="runs"):
        asm.ldr(header, _STORED.post(4))
        asm.uxth(count, header)
        asm.lsls(count, count, GROUP_BYTES.bit_length() - 1)
        with asm.skip_if("eq", taken="no groups"):
            UNPACKERS[stored].helium(asm, count)
        asm.lsrs(count, header, 16)
        with asm.skip_if("eq", taken="no words"):
            asm.mov(source, _STORED)
            asm.mov(target, _TARGET)
            asm.add(_STORED, _STORED, count.lsl(2))
            asm.add(_TARGET, _TARGET, count.lsl(2))
            with asm.element_loop(4, count, "words"):
                asm.load_next(WORDS, Q0, source, VECTOR_BYTES)
                asm.store_next(WORDS, Q0, target, VECTOR_BYTES)
    return asm.finish()
