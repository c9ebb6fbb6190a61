"""What one instruction reads and writes: its opcode's declaration, applied to its operands."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from smidgen.cortex_m.assembler.errors import AssemblerError
from smidgen.cortex_m.assembler.opcodes import LISTS, LOADS, SCALAR, VECTOR, Declaration, Kind
from smidgen.cortex_m.assembler.operands import (
    PC,
    SP,
    Lane,
    Mem,
    Operand,
    QReg,
    Register,
    Shifted,
    Updated,
    registers_in,
)

_VECTOR_BITS = 128


class Effects(NamedTuple):
    """An instruction as a pipeline sees it. Registers are given by their `key`.

    Attributes:
        name: Its mnemonic without the type of its lanes.
        narrow: Whether it takes 16 bits.
        results: Without a base register that it steps.
        sources: In order, and without the registers of the address.
        address: The base first.
        steps_base: Whether it writes that base back.
        words: How many a list of registers holds.
        lanes: Of a vector instruction; 0 for any other.
        shifts: Whether an operand passes through the barrel shifter.
        immediate: Whether its last operand is a number.
        loaded_bytes: How many it reads from memory.
        from_flash: Whether those are constants. Only a caller can tell that.
    """

    name: str
    kind: Kind
    opcode: Declaration
    narrow: bool
    results: tuple[int, ...]
    sources: tuple[int, ...]
    address: tuple[int, ...]
    steps_base: bool
    words: int
    lanes: int
    shifts: bool
    immediate: bool
    loaded_bytes: int
    from_flash: bool = False


def effects_of(mnemonic: str, operands: Sequence[Operand], *, narrow: bool) -> Effects:
    values: list[Register] = []
    address: list[Register] = []
    steps_base = shifts = names_lane = False
    for operand in operands:
        if isinstance(operand, Register):
            values.append(operand)
        elif isinstance(operand, Mem):
            address, steps_base = registers_in(operand), operand.mode in ("pre", "post")
        else:
            values += registers_in(operand)
            steps_base |= isinstance(operand, Updated)
            shifts |= isinstance(operand, Shifted) and operand.bits != 0
            names_lane |= isinstance(operand, Lane)
    name, opcode, kind, lanes = _look_up(mnemonic, QReg in map(type, values))
    written, updates, words = opcode.results, opcode.updates, 0
    if kind in LISTS:
        on_stack = name.endswith(("push", "pop"))
        address = [SP if on_stack else values.pop(0)]
        doubles = operands[-1].count("d") if isinstance(operands[-1], str) else 0
        words = len(values) + 2 * doubles
    elif lanes and QReg in map(type, address):
        kind = Kind.GATHER if kind in LOADS else Kind.SCATTER
    elif names_lane:
        kind, written = Kind.LANE_MOVE, len(values) // 2
    elif name == "vmov" and len(values) > 2:
        kind, written = Kind.PAIR_MOVE, 2
    elif name in ("vshl", "vrshl", "vqshl", "vqrshl") and len(operands) == 2:
        updates = True  # the form that shifts in place, by a core register
    elif name == "add" and values[0].key == PC.key:
        kind = Kind.JUMP
    elif name == "mov" and shifts:
        kind, shifts = Kind.SHIFT, False
    loaded_bytes = 0
    if kind in LOADS:
        written = len(values)
        loaded_bytes = opcode.nbytes * (lanes or words or written) or _VECTOR_BITS // 8
    keys = tuple([register.key for register in values])
    return Effects(
        name,
        kind,
        opcode,
        narrow,
        keys[:written],
        keys if updates else keys[written:],
        tuple([register.key for register in address]),
        steps_base,
        words,
        lanes,
        shifts,
        bool(operands) and isinstance(operands[-1], int),
        loaded_bytes,
    )


@cache
def _look_up(mnemonic: str, vector: bool) -> tuple[str, Declaration, Kind, int]:
    """Its name, its declaration, its timing class and its lanes."""
    name, _, lane_type = mnemonic.partition(".")
    opcode = (VECTOR if vector else SCALAR).get(name)
    if opcode is None:
        raise AssemblerError(f"`{mnemonic}` is not declared in assembler/opcodes.py")
    if not vector:
        return name, opcode, opcode.kind, 0
    bits = re.search(r"\d+", lane_type)
    adds_floats = lane_type.startswith("f") and name in ("vadd", "vsub", "vcadd")
    kind = Kind.VECTOR_MULTIPLY if adds_floats else opcode.kind
    return name, opcode, kind, _VECTOR_BITS // int(bits[0] if bits else 32)
