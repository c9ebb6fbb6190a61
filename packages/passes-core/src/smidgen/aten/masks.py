"""Attention masks.

Models hide scores from a softmax by adding or filling in minus infinity, which no quantization
can hold beside the scores. This separates the two again:

    softmax(scores + zeros.masked_fill(hidden, -inf))  ->  masked_softmax(scores, ~hidden)
"""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.aten.constants import Constants
from smidgen.aten.editor import Editor, by_position, replace
from smidgen.aten.spellings.softmax import SOFTMAX, masked_softmax
from smidgen.aten.toolkit import arguments, dtype_of, is_op, names_of, shape_of

HIDDEN = -1e4
"""A constant this low stands for minus infinity."""

_SWAMPING = -1e7
"""Added to this, float32 scores lose their differences."""

_LEAST_FACTOR = 1 / 64
"""A score of `HIDDEN` times this still gets a probability of zero."""

_LONGEST_SEARCH = 12
_VIEWS = ("view", "reshape", "_unsafe_view", "expand", "unsqueeze", "squeeze", "repeat", "slice")
_COPIES = ("alias", "clone", "contiguous", "to", "_to_copy")


class _HiddenRow(enum.IntEnum):
    """What the softmax gives for a row that is hidden entirely. Of two masks the higher decides."""

    ZEROS = 0
    UNMASKED = 1
    UNIFORM = 2

    @classmethod
    def of(cls, fill: float, *, added: bool) -> _HiddenRow:
        if math.isinf(fill):
            return cls.ZEROS
        return cls.UNMASKED if added and fill > _SWAMPING else cls.UNIFORM


class _Parts(NamedTuple):
    """A tensor as `scores` where `keep` holds, and as very low elsewhere."""

    scores: Node | None  # None is zero
    keep: Node | None = None
    row: _HiddenRow = _HiddenRow.ZEROS


def recognise_softmax_masks(module: GraphModule, editor: Editor, constants: Constants) -> None:
    for node in list(module.graph.nodes):
        if is_op(node, *SOFTMAX) and node not in constants:
            source, axis, *_ = arguments(node)
            scores, keep, row = _Splitter(node, editor, constants).split(source, _LONGEST_SEARCH)
            if keep and isinstance(scores, Node) and shape_of(scores) == shape_of(node):
                if (
                    keep in constants
                    and constants.value(keep).expand(shape_of(node)).any(axis).all()
                ):
                    row = _HiddenRow.ZEROS  # there is no such row, and this costs nothing
                replace(node, editor.call(node, _softmax, scores, keep, axis, row))


def _softmax(scores: Tensor, keep: Tensor, axis: int, row: _HiddenRow) -> Tensor:
    keep = keep.reshape((1,) * (scores.dim() - keep.dim()) + keep.shape)
    if row is _HiddenRow.UNMASKED:
        keep = keep | ~keep.any(axis, keepdim=True)
    result: Tensor = masked_softmax(scores, keep, axis)
    if row is _HiddenRow.UNIFORM:
        return result + (1 - keep.any(axis, keepdim=True).to(scores.dtype)) / scores.shape[axis]
    return result


class _Splitter:
    def __init__(self, softmax: Node, editor: Editor, constants: Constants) -> None:
        self.softmax, self.editor, self.constants = softmax, editor, constants

    def split(self, node: Any, depth: int) -> _Parts:
        if not depth or not isinstance(node, Node):
            return _Parts(node or None)
        if node in self.constants:
            return self._constant(node)
        args = arguments(node) if names_of(node) else []
        parts = _Parts(node)
        if is_op(node, "add") and args[2] == 1:
            parts = self._sum(self.split(args[0], depth - 1), self.split(args[1], depth - 1))
        elif is_op(node, "where"):
            parts = self._choice(args[0], args[1], args[2], depth - 1)
        elif is_op(node, "masked_fill"):
            parts = self._choice(args[1], args[2], args[0], depth - 1)
        elif is_op(node, "mul"):
            parts = self._product(args[0], args[1], depth - 1)
        elif is_op(node, "div.Tensor", "div.Scalar") and (by := self.constants.scalar(args[1])):
            parts = self._product(args[0], 1 / by, depth - 1)
        elif is_op(node, *_COPIES):
            parts = self.split(args[0], depth - 1)
        elif is_op(node, *_VIEWS):
            parts = self._view(node, self.split(args[0], depth - 1))
        return parts if parts.keep is not None else _Parts(node)

    def _call(self, function: Any, *args: Any) -> Node:
        result: Node = self.editor.call(self.softmax, function, *args)
        return result

    def _constant(self, node: Node) -> _Parts:
        value = self.constants.value(node)
        hidden = value <= HIDDEN
        if not hidden.any():
            return _Parts(node if value.any() else None)
        scores = self._call(torch.masked_fill, node, self._call(torch.le, node, HIDDEN), 0.0)
        keep = self._call(torch.gt, node, HIDDEN)
        row = _HiddenRow.of(float(value[hidden].max()), added=True)
        return _Parts(scores if value[~hidden].any() else None, keep, row)

    def _sum(self, a: _Parts, b: _Parts) -> _Parts:
        if a.keep is None and b.keep is None:
            return _Parts(None)
        scores = self._joined(torch.add, a.scores, b.scores)
        return _Parts(scores, self._joined(torch.logical_and, a.keep, b.keep), max(a.row, b.row))

    def _choice(self, condition: Node, chosen: Any, other: Any, depth: int) -> _Parts:
        for fill, rest in ((chosen, other), (other, chosen)):
            value = self.constants.scalar(fill)
            if value is not None and value <= HIDDEN:
                keep = self._call(torch.logical_not, condition) if fill is chosen else condition
                shown = self.split(rest, depth)
                row = _HiddenRow.of(value, added=shown.scores is None)
                return self._sum(shown, _Parts(None, keep, row))
        return _Parts(None)

    def _product(self, a: Any, b: Any, depth: int) -> _Parts:
        """`(1 - mask) * -10000`, or masked scores times a temperature."""
        x, number = (b, a) if a in self.constants else (a, b)
        factor = self.constants.scalar(number)
        if factor is None:
            return _Parts(None)
        if factor <= HIDDEN and self._is_zero_or_one(x):
            return _Parts(None, self._call(torch.lt, x, 0.5), _HiddenRow.of(factor, added=True))
        if factor < _LEAST_FACTOR or (parts := self.split(x, depth)).keep is None:
            return _Parts(None)
        return parts._replace(scores=parts.scores and self._call(torch.mul, parts.scores, factor))

    def _is_zero_or_one(self, node: Node) -> bool:
        if dtype_of(node) == torch.bool:
            return True
        inverts = is_op(node, "rsub") and arguments(node)[1:] == [1, 1]
        passes = inverts or is_op(node, *_VIEWS, *_COPIES)
        return passes and self._is_zero_or_one(node.all_input_nodes[0])

    def _view(self, node: Node, parts: _Parts) -> _Parts:
        if parts.keep is None:
            return parts
        source, *rest = arguments(node)
        view = by_position(node.target)
        scores, keep = (
            self._call(view, self._call(Tensor.expand, part, shape_of(source)), *rest)
            if isinstance(part, Node)
            else part
            for part in parts[:2]
        )
        return _Parts(scores, keep, parts.row)

    def _joined(self, function: Any, a: Node | None, b: Node | None) -> Node | None:
        return self._call(function, a, b) if a is not None and b is not None else a or b
