"""Records as JSON documents that carry the version of their format."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from smidgen.errors import SmidgenError

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    format_version: int


def encode(record: object, version: int) -> bytes:
    """Indented JSON with `format_version` first."""
    fields = {"format_version": version, **msgspec.to_builtins(record)}
    return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def decode(text: str | bytes, kind: type[Record], newest: int, name: str) -> Record:
    """Read what `encode` wrote at a version up to `newest`. `name` is the file's, for messages."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            raise SmidgenError(
                f"{name} has format version {version}, and this release reads up to {newest}",
                "upgrade Smidgen, or compile the model again",
            )
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise SmidgenError(f"{name} is damaged: {error}", "compile the model again") from error
