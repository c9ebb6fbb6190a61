"""Mends the faults of Vela that are cheaper to mend in its output than to avoid in its input.

A U55 or U65 can add two operands that it scales by a 16-bit multiplier each, which is what
Smidgen's TOSA asks for. If the two differ, Vela 5.2.0 selects a mode that scales only one of them:

    Vela's:  ONLY_B   OPA_SCALE = the smaller multiplier   OPB_SCALE = the larger, which is ignored
    mended:  BOTH     OPA_SCALE = A's multiplier           OPB_SCALE = B's multiplier

Keeping Vela from fusing the multipliers would take twice the cycles and three times the arena.

Vela also leaves out waits. A U85 gathers by DMA, and Vela counts only one row of the table and a
quarter of the indices among what that DMA reads. Rarely a U55's stream lacks a wait too. So each
stream is traced for the memory that its operations use, and gets a wait wherever two may collide.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from smidgen.arm.ethos_u.interpreter.arithmetic import Elementwise
from smidgen.arm.ethos_u.interpreter.commands import Command, Payload
from smidgen.arm.ethos_u.interpreter.errors import StreamError
from smidgen.arm.ethos_u.interpreter.hazards import missing_waits
from smidgen.arm.ethos_u.interpreter.registers import U55_REGISTERS, Operation
from smidgen.arm.ethos_u.interpreter.stream import CommandStream, traced_operations
from smidgen.arm.ethos_u.interpreter.u55 import REVERSED_BIT, SCALE_MODE_BIT, ScaleMode
from smidgen.arm.ethos_u.interpreter.u85 import INDEXED_BIT

_CODES = {name: code for code, name in U55_REGISTERS.items()}
_PRECISION, _BROADCAST = _CODES["IFM_PRECISION"], _CODES["IFM2_BROADCAST"]
_SCALE_A, _SCALE_B = _CODES["OPA_SCALE"], _CODES["OPB_SCALE"]
_KERNELS = (Operation.CONV, Operation.DEPTHWISE, Operation.POOL, Operation.ELEMENTWISE)
_DMA_SOURCE = _CODES["DMA0_SRC_REGION"]
_IDLE = Command(Operation.KERNEL_WAIT, 0), Command(Operation.DMA_WAIT, 0)


def repaired(stream: CommandStream) -> CommandStream:
    """The stream with its additions and subtractions mended, and with the waits that it lacked."""
    payload = Payload.parse(stream.commands)
    if payload.hardware.family != "u85":
        payload = replace(payload, commands=tuple(_with_both_operands_scaled(payload.commands)))
    waits = set(_places_to_wait(replace(stream, commands=payload.to_bytes()), payload))
    commands: list[Command] = []
    for at, command in enumerate(payload.commands):
        commands += (*_IDLE, command) if at in waits else (command,)
    mended = replace(payload, commands=tuple(commands))
    return replace(stream, commands=mended.to_bytes(), has_all_waits=True)


def has_gather(stream: CommandStream) -> bool:
    """Whether a U85's stream has a DMA by indices."""
    commands = Payload.parse(stream.commands).commands
    return any(code == _DMA_SOURCE and value >> INDEXED_BIT & 1 for code, value in commands)


def _places_to_wait(stream: CommandStream, payload: Payload) -> Iterator[int]:
    """The positions of the commands before which all earlier operations must finish."""
    try:
        for wait in missing_waits(traced_operations(stream), payload.hardware):
            yield wait.position
    except StreamError:
        # The check refuses such a stream. Unchecked, it is safe if each DMA runs by itself.
        for at, command in enumerate(payload.commands):
            if command.code == Operation.DMA_START:
                yield from (at, at + 1)


def _with_both_operands_scaled(commands: Sequence[Command]) -> Iterator[Command]:
    """Vela sets a register only when it changes, so these four are set anew for each operation."""
    meant: dict[int, int] = {}
    emitted: dict[int, int] = {}
    for command in commands:
        if command.code in (_PRECISION, _BROADCAST, _SCALE_A, _SCALE_B):
            meant[command.code] = command.value
            continue
        if command.code in _KERNELS:
            wanted = _registers_for(command, meant)
            yield from (Command(*pair) for pair in wanted.items() if pair not in emitted.items())
            emitted = wanted
        yield command


def _registers_for(operation: Command, meant: dict[int, int]) -> dict[int, int]:
    mode = meant[_PRECISION] >> SCALE_MODE_BIT & 3
    # A scale with a shift, or without a larger one beside it, is a true use of the other modes.
    if mode == ScaleMode.BOTH or not meant[_SCALE_A] <= meant[_SCALE_B] < 1 << 15:
        return dict(meant)
    smaller, larger = meant[_SCALE_A], meant[_SCALE_B]
    of_a, of_b = (smaller, larger) if mode == ScaleMode.ONLY_A else (larger, smaller)
    broadcast, reversal = meant[_BROADCAST], 1 << REVERSED_BIT
    # Which multiplier a reversed operand gets is not known, and a sum needs no reversal.
    # The lowering avoids a difference that does.
    if broadcast & reversal and operation.value == Elementwise.ADD:
        broadcast, of_a, of_b = broadcast & ~reversal, of_b, of_a
    precision = meant[_PRECISION] & ~(3 << SCALE_MODE_BIT)
    return {_PRECISION: precision, _BROADCAST: broadcast, _SCALE_A: of_a, _SCALE_B: of_b}
