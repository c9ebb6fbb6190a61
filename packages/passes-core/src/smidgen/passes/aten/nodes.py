"""Moved to `smidgen.aten.toolkit`."""

from smidgen.aten.toolkit import operator_name

__all__ = ["operator_name"]
