"""The NPU that a command stream was compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from smidgen.arm.ethos_u.interpreter.errors import require_known

TABLE_BYTES = 2048
"""Every NPU has this much memory for lookup tables."""

_PRODUCTS = {
    0: ("u55", (32, 64, 128, 256)),
    1: ("u65", (256, 512)),
    2: ("u85", (128, 256, 512, 1024, 2048)),
}


@dataclass(frozen=True)
class Hardware:
    """A family, such as `u55`, with its MACs per cycle."""

    family: str
    macs: int

    @classmethod
    def of(cls, configuration: int) -> Hardware:
        """The NPU with this value in its CONFIG register."""
        family, sizes = _PRODUCTS.get(configuration >> 28, ("", ()))
        macs = 1 << (configuration & 15)
        require_known(macs in sizes, f"the NPU with the configuration {configuration:#x}")
        return cls(family, macs)

    @property
    def weight_streams(self) -> int:
        """How many decoders share an operation's output channels."""
        return min(max(self.macs // 256, 1), 4)

    @property
    def internal_bytes(self) -> int:
        """The internal memory that a DMA can address. It ends with the tables."""
        if self.family == "u85":
            return TABLE_BYTES
        return {32: 16, 64: 16, 128: 24}.get(self.macs, 48) * 1024
