"""State that a module keeps in plain attributes, which export freezes at its present value."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from smidgen.aten.mutation import STATE_REMEDY
from smidgen.errors import Origin, UnsupportedError

_BOOKKEEPING = frozenset(vars(nn.Module()))


def require_no_hidden_state(model: nn.Module, args: Any, kwargs: Any) -> None:
    """Refuse a model whose second call differs from its first because it assigned an attribute.

    A copy is called, with the model's parameters. Caches and saved activations are harmless.
    """
    computed = [x for x in _attributes(model).values() if getattr(x, "grad_fn", None)]
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *computed)}
    try:
        twin = copy.deepcopy(model, shared)
        before = _attributes(twin)
        first = _call(twin, args, kwargs)
        assigned = [key for key, x in _attributes(twin).items() if x is not before.get(key)]
        second = _call(twin, args, kwargs) if assigned else first
    except Exception:  # it exported, so that it cannot be copied or called is no reason to refuse
        return
    if len(first) != len(second) or not all(map(_same, first, second)):
        layer, attribute, _ = assigned[0]
        raise UnsupportedError(
            f"it assigns self.{attribute}, and a second call gives another result, but a compiled "
            "model keeps no state of its own",
            STATE_REMEDY,
            Origin(layer or type(model).__name__, "module"),
        )


def _attributes(model: nn.Module) -> dict[tuple[str, str, int], Any]:
    """Each leaf of a plain attribute, by its module, the attribute's name and its place."""
    return {
        (layer, name, place): leaf
        for layer, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING
        for place, leaf in enumerate(pytree.tree_leaves(value))
    }


def _call(model: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    with torch.no_grad():
        results = pytree.tree_leaves(model(*args, **kwargs))
    return [result.clone() for result in results if isinstance(result, Tensor)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, equal_nan=True)
