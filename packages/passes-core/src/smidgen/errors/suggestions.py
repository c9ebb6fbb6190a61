"""What a mistyped name probably meant."""

from __future__ import annotations

import difflib
from collections.abc import Collection


def nearest_target(typed: str, names: Collection[str]) -> str | None:
    """The target that `typed` abbreviates, or else the one that looks most like it."""
    typed = typed.lower().replace("+", "plus").replace("_", "-")
    shortened = [name for name in names if f"-{typed}-" in f"-{name}-"]  # "m4", "u55"
    shortened += [name for name in names if name.startswith(typed)]
    return next(iter(shortened or difflib.get_close_matches(typed, names, 1, 0.5)), None)
