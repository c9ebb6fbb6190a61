"""Whole-number arithmetic that sizes and loop counts need."""

from __future__ import annotations


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` hold `count` items."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `count`."""
    return ceil_div(count, multiple) * multiple
