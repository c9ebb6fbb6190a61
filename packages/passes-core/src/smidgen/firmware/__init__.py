"""What the backends share once a model is C: its interface, its packaging and ways to run it.

The names are imported on first use, so that `cores` and `layouts` need no torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from smidgen.firmware import cores
from smidgen.firmware.c_text import c_bytes, c_comment, c_identifier, c_string, model_name
from smidgen.firmware.runners.tools import RunError

if TYPE_CHECKING:
    from smidgen.firmware.interface import Buffer, Interface, TracePoint, Untraceable
    from smidgen.firmware.layouts import PACKAGES, lay_out
    from smidgen.firmware.runners.host import run_on_host
    from smidgen.firmware.runners.qemu import run_on_qemu
    from smidgen.firmware.runners.records import Run
    from smidgen.firmware.sources import render_sources

__all__ = [
    "PACKAGES", "Buffer", "Interface", "Run", "RunError", "TracePoint", "Untraceable", "c_bytes",
    "c_comment", "c_identifier", "c_string", "cores", "lay_out", "model_name", "render_sources",
    "run_on_host", "run_on_qemu",
]  # fmt: skip

_HOMES = {
    **dict.fromkeys(("Buffer", "Interface", "TracePoint", "Untraceable"), "interface"),
    **dict.fromkeys(("PACKAGES", "lay_out"), "layouts"),
    "Run": "runners.records",
    "render_sources": "sources",
    "run_on_host": "runners.host",
    "run_on_qemu": "runners.qemu",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
