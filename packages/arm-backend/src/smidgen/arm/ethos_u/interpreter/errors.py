"""Why the interpreter stops."""

from __future__ import annotations

from smidgen.errors import SmidgenError


class StreamError(SmidgenError):
    """A command stream is malformed, or does what an NPU cannot do right."""


class UnknownModeError(StreamError):
    """A command stream uses something that may be valid, but whose effect is not known here."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise StreamError(fault)


def require_known(condition: object, what: str) -> None:
    if not condition:
        raise UnknownModeError(f"the interpreter does not know {what}")
