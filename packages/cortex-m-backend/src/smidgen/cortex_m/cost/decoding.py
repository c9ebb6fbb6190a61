"""What the timing of an instruction depends on: its kind, and the registers that it touches."""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from smidgen.cortex_m.assembler.operands import (
    OPPOSITE,
    Label,
    Lane,
    Mem,
    QReg,
    Register,
    Shifted,
    SReg,
    registers_in,
)
from smidgen.cortex_m.assembler.program import Instruction


class Kind(Enum):
    """Instructions that every core times alike."""

    SIMPLE = auto()
    PACKED = auto()  # saturation, extension, bit fields and the DSP extension's lanes
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    LONG_MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    STORE = auto()
    LOAD_PAIR = auto()
    STORE_PAIR = auto()
    LOAD_LIST = auto()
    STORE_LIST = auto()
    IF_THEN = auto()
    BRANCH = auto()
    CALL = auto()
    LOOP_START = auto()
    LOOP_END = auto()
    PAIR_MOVE = auto()  # between two core registers and the FPU
    FLOAT = auto()
    FLOAT_MULTIPLY_ADD = auto()
    FLOAT_DIVIDE = auto()
    VECTOR = auto()
    VECTOR_MULTIPLY = auto()
    VECTOR_LOAD = auto()
    VECTOR_STORE = auto()
    GATHER = auto()
    SCATTER = auto()
    LANE_MOVE = auto()


LOADS = frozenset({Kind.LOAD, Kind.LOAD_PAIR, Kind.LOAD_LIST, Kind.VECTOR_LOAD, Kind.GATHER})
STORES = frozenset({Kind.STORE, Kind.STORE_PAIR, Kind.STORE_LIST, Kind.VECTOR_STORE, Kind.SCATTER})
MULTIPLIES = frozenset({Kind.MULTIPLY, Kind.MULTIPLY_ADD, Kind.LONG_MULTIPLY})
PAIRS = frozenset({Kind.LOAD_PAIR, Kind.STORE_PAIR})
LISTS = frozenset({Kind.LOAD_LIST, Kind.STORE_LIST})

_CONDITION = f"({'|'.join(OPPOSITE)})?"
_SCALAR = (
    (Kind.BRANCH, rf"b{_CONDITION}$|bx|cbn?z"),
    (Kind.CALL, r"blx?$"),
    (Kind.LOOP_START, r"dls|wls"),
    (Kind.LOOP_END, r"le$|letp"),
    (Kind.IF_THEN, r"it[te]*$"),
    (Kind.LOAD_PAIR, r"ldrd"),
    (Kind.STORE_PAIR, r"strd"),
    (Kind.LOAD_LIST, r"v?(ldm|pop)"),
    (Kind.STORE_LIST, r"v?(stm|push)"),
    (Kind.LOAD, r"v?ldr"),
    (Kind.STORE, r"v?str"),
    (Kind.DIVIDE, r"sdiv|udiv"),
    (Kind.LONG_MULTIPLY, r"[su]m(ull|lal)|umaal"),
    (Kind.MULTIPLY_ADD, r"ml[as]|smm?l[as]"),
    (Kind.MULTIPLY, r"mul|smu|smmul"),
    (Kind.PACKED, r"[su](xt|sat|bfx)|pkh|sel|rev|rbit|usad|q|\w+(add|sub)(8|16)"),
    (Kind.FLOAT_DIVIDE, r"vdiv|vsqrt"),
    (Kind.FLOAT_MULTIPLY_ADD, r"vfn?m[as]|vn?ml[as]"),
    (Kind.FLOAT, r"v(add|sub|n?mul|cvt|abs|neg|cmp)"),
)
_VECTOR = (
    (Kind.VECTOR_LOAD, r"vld"),
    (Kind.VECTOR_STORE, r"vst"),
    (Kind.VECTOR_MULTIPLY, r"v[qrd]*m(ul|la|ls)|vaddl?v|vf|vcvt|vcmp|vpt"),
)
_NO_RESULT = re.compile(r"v?cm[pn]|tst|teq|vpt|vctp")
_TWO_RESULTS = re.compile(r"[su]m(ull|lal)|umaal|vr?ml[as]l(da)?v|vaddlv")
_KEEPS_RESULT = re.compile(
    r"movt|bfi|[su]mlal|umaal|vfm|vq?r?d?ml[as][sh]*t?$|v\w+va|vq?movu?n|vq?r?shru?n|vs[lr]i"
)


class Decoded(NamedTuple):
    """An instruction, as a pipeline sees it.

    Attributes:
        name: Its mnemonic without the lanes' type.
        results: Without a base register that it updates.
        sources: In order, and without the registers of the address.
        words: How many words a list of registers holds.
        lanes: Of a vector instruction; 0 for any other.
    """

    name: str
    kind: Kind
    narrow: bool
    results: tuple[Register, ...]
    sources: tuple[Register, ...]
    address: tuple[Register, ...]
    words: int
    lanes: int
    shifts: bool
    immediate: bool


def decode(instruction: Instruction) -> Decoded:
    operands = instruction.operands
    values = [r for each in operands if not isinstance(each, Mem) for r in registers_in(each)]
    address = [r for each in operands if isinstance(each, Mem) for r in registers_in(each)]
    vector = any(isinstance(register, QReg) for register in values)
    name, kind, lanes, written, keeps = _classify(instruction.mnemonic, vector)
    words = 0
    if kind in LISTS:
        if not name.endswith(("push", "pop")):
            address, values = values[:1], values[1:]
        doubles = operands[-1].count("d") if isinstance(operands[-1], str) else 0
        words = len(values) + 2 * doubles
    elif any(isinstance(register, QReg) for register in address):
        kind = Kind.GATHER if kind in LOADS else Kind.SCATTER
    elif any(isinstance(each, Lane) for each in operands):
        kind, written = Kind.LANE_MOVE, len(values) // 2
    elif name == "vmov" and len(values) == 4:
        kind, written = Kind.PAIR_MOVE, 2
    if kind in LOADS:
        written = len(values)
    to_label = bool(operands) and isinstance(operands[-1], Label)
    return Decoded(
        name,
        kind,
        narrow=instruction.size == 2 or (to_label and kind in (Kind.BRANCH, Kind.LOAD)),
        results=tuple(values[:written]),
        sources=tuple(values if keeps else values[written:]),
        address=tuple(address),
        words=words,
        lanes=lanes,
        shifts=any(isinstance(each, Shifted) and each.bits for each in operands),
        immediate=bool(operands) and isinstance(operands[-1], int),
    )


def is_core_register(register: Register) -> bool:
    return not isinstance(register, QReg | SReg)


@cache
def _classify(mnemonic: str, vector: bool) -> tuple[str, Kind, int, int, bool]:
    """Its name, its kind, its lanes, how many results it has, and whether it also reads those."""
    name, _, lane_type = mnemonic.partition(".")
    table, other = (_VECTOR, Kind.VECTOR) if vector else (_SCALAR, Kind.SIMPLE)
    kind = next((kind for kind, pattern in table if re.match(pattern, name)), other)
    if kind is Kind.VECTOR and lane_type.startswith("f") and name.startswith(("vadd", "vsub")):
        kind = Kind.VECTOR_MULTIPLY  # floating point shares the multiplier's pipe
    bits = re.search(r"\d+", lane_type)
    lanes = 128 // int(bits[0] if bits else 32) if vector else 0
    control = kind in (Kind.BRANCH, Kind.CALL, Kind.LOOP_START, Kind.LOOP_END)
    if control or kind in STORES or _NO_RESULT.match(name):
        return name, kind, lanes, 0, False
    return name, kind, lanes, 2 if _TWO_RESULTS.match(name) else 1, bool(_KEEPS_RESULT.match(name))
