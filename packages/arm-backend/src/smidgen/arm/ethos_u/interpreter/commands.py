"""The payload that the driver is given, as a list of commands.

A command is a word with its code in the low half and a parameter in the high half. With bit 14 of
the code set, a second word follows. Most commands set a register, and the rest start operations.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from smidgen.arm.ethos_u.interpreter.errors import require, require_known
from smidgen.arm.ethos_u.interpreter.hardware import Hardware

LONG = 0x4000
"""The bit of a command's code that says that a second word follows."""

_CONFIGURE, _START_COMMANDS, _PAD = 1, 2, 5
"""The driver's actions, in the low byte of the words before the commands."""


class Command(NamedTuple):
    """`value` is the parameter; for a long command, the second word with the parameter above it."""

    code: int
    value: int

    @property
    def words(self) -> tuple[int, ...]:
        if self.code & LONG:
            return self.code | (self.value >> 32) << 16, self.value & 0xFFFFFFFF
        return (self.code | self.value << 16,)


@dataclass(frozen=True)
class Payload:
    """The driver's actions up to the one that starts the commands, and what they say."""

    preamble: bytes
    hardware: Hardware
    commands: tuple[Command, ...]

    @classmethod
    def parse(cls, data: bytes) -> Payload:
        require(data[:4] == b"COP1" and len(data) % 4 == 0, "it is not in the format COP1")
        words = struct.unpack(f"<{len(data) // 4}I", data)
        at, hardware = 1, None
        while at + 2 < len(words) and (action := words[at] & 0xFF) != _START_COMMANDS:
            require_known(action in (_CONFIGURE, _PAD), f"the driver's action {action}")
            if action == _CONFIGURE:
                hardware = Hardware.of(words[at + 1])
            at += 3 if action == _CONFIGURE else 1
        count = len(words) - at - 1
        require(count > 0 and words[at] == _start_word(count), "its length is not as it says")
        require(hardware, "it names no NPU")
        assert hardware is not None
        return cls(data[: 4 * at], hardware, tuple(_split(words[at + 1 :])))

    def to_bytes(self) -> bytes:
        words = [word for command in self.commands for word in command.words]
        return self.preamble + struct.pack(f"<{len(words) + 1}I", _start_word(len(words)), *words)


def _start_word(count: int) -> int:
    return _START_COMMANDS | (count >> 16) << 8 | (count & 0xFFFF) << 16


def _split(words: Iterable[int]) -> Iterable[Command]:
    remaining = iter(words)
    for word in remaining:
        code, value = word & 0xFFFF, word >> 16
        if code & LONG:
            second = next(remaining, -1)
            require(second >= 0, "its last command is cut off")
            value = value << 32 | second
        yield Command(code, value)
