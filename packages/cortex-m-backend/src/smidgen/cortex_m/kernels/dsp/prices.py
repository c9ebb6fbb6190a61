"""What speed is worth in RAM, where a kernel can trade one for the other."""

from __future__ import annotations

_RAM_PRICE = 0.3
_SMALL_TENSOR = 8192


def with_ram_price(instructions: float, ram_bytes: int, tensor_bytes: int) -> float:
    """A cost by which a kernel may be 3 % slower to save a tenth of its tensors' size in RAM.

    Small tensors count as 8 KB, since they seldom make a model's peak.
    """
    return instructions * (1 + _RAM_PRICE * ram_bytes / max(tensor_bytes, _SMALL_TENSOR))
