"""Laying a flat build out as a Zephyr module or an Arduino library."""

from __future__ import annotations

from collections.abc import Mapping

from smidgen.errors import SmidgenError

PACKAGES = ("zephyr", "arduino")


def lay_out(files: Mapping[str, bytes], name: str, package: str | None) -> dict[str, bytes]:
    if package is None:
        return dict(files)
    raise SmidgenError("not yet")


def flat_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return dict(files)
