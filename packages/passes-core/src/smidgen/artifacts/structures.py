"""The nesting of a model's arguments and results as JSON.

A saved build must open without the user's classes, so named tuples and dataclasses come back as
named tuples with the same fields, and other custom containers as tuples.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from torch.utils import _pytree as pytree


def encode(structure: pytree.TreeSpec) -> Any:
    """None for a leaf, and otherwise `[kind, keys, children]`."""
    if structure.is_leaf():
        return None
    kind, context = structure.type, structure.context
    children = [encode(child) for child in structure.children()]
    if kind is list:
        return ["list", None, children]
    if kind in (dict, collections.OrderedDict):
        keys = [key if isinstance(key, int) else str(key) for key in context]
        return ["dict", keys, children]
    if kind is collections.namedtuple:
        return ["fields", [context.__name__, context._fields], children]
    if dataclasses.is_dataclass(kind) and context and isinstance(context[0], list):
        return ["fields", [kind.__name__, context[0]], children]  # type: ignore[union-attr]
    return ["tuple", None, children]


def decode(stored: Any) -> pytree.TreeSpec:
    """The structure for a result of `encode`."""
    return pytree.tree_structure(_example(stored))


def _example(stored: Any) -> Any:
    if stored is None:
        return 0
    kind, keys, children = stored
    items = [_example(child) for child in children]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if kind == "fields":
        return collections.namedtuple(*keys, rename=True)(*items)
    return items if kind == "list" else tuple(items)
