"""Moves a model's own decoding of all its boxes into the suppression, which decodes only a few.

    offsets ── slice, mul, exp, add, cat ── boxes ── suppression      becomes
    offsets ──────────────────────────── (anchors) ── suppression

Models write that arithmetic in many ways. So it is recognised by its results: the anchors are read
off from a few inputs, and must then give the same boxes for random ones. Only smooth operators may
take part, since a random input could miss where a clamp begins.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import replace as with_fields
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.aten.constants import Constants
from smidgen.aten.editor import add_attribute
from smidgen.aten.spellings.suppression import SUPPRESSION, op_for, settings_of
from smidgen.aten.toolkit import arguments, dtype_of, is_op, picked_results, run_call, shape_of
from smidgen.ir.ops.suppression import BoxCoding
from smidgen.ir.walks import reachable

_SMOOTH = (
    "add", "sub", "rsub", "mul", "div.Tensor", "div.Scalar", "neg", "exp", "cat", "stack", "slice",
    "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "reshape", "view",
    "squeeze", "unsqueeze", "permute", "transpose", "clone", "alias", "contiguous",
)  # fmt: skip

_TOLERANCE = 2e-6
"""Of the largest coordinate: a few roundings of float32."""


def decode_boxes_lazily(module: GraphModule, *, gathers_too: bool = False) -> None:
    """Rewrite the graph in place.

    Args:
        gathers_too: Where the kept boxes are gathered from all by their indices, take the
            suppression's own. That changes what the unused places of the list hold.
    """
    for node in [node for node in module.graph.nodes if is_op(node, SUPPRESSION)]:
        boxes, scores, given_anchors, settings = arguments(node)
        constants, op = Constants(module), op_for(settings)
        for offsets in _sources(boxes, constants) if given_anchors is None else ():
            if fitted := _fit(offsets, boxes, op.coding, constants):
                anchors, coding = fitted
                if gathers_too and coding.log_sizes and not op.coding.centered:
                    _take_own_boxes(node, boxes, constants)
                stored = add_attribute(module, node, f"{node.name}_anchors", anchors)
                stored.meta["val"] = boxes.meta["val"].new_empty(anchors.shape)
                node.args = offsets, scores, stored, settings_of(with_fields(op, coding=coding))
                node.kwargs = {}
                break


def _sources(boxes: Node, constants: Constants) -> list[Node]:
    """The values of the boxes' shape that smooth operators alone turn into them, earliest first."""

    def operands(node: Node) -> list[Node]:
        is_smooth = is_op(node, *_SMOOTH) or node.target is operator.getitem
        return [x for x in node.all_input_nodes if is_smooth and x not in constants]

    def is_only_source(source: Node) -> bool:
        between = reachable([boxes], lambda x: [] if x is source else operands(x))
        return all(x is source or operands(x) for x in between)

    before = set(reachable([boxes], operands)) - {boxes}
    floats = (x for x in boxes.graph.nodes if x in before and dtype_of(x) == torch.float32)
    return [x for x in floats if shape_of(x) == shape_of(boxes) and is_only_source(x)]


def _evaluate(node: Node, given: Mapping[Node, Any], constants: Constants) -> Any:
    """A value that is computed from the `given` ones alone."""
    needed = set(reachable([node], lambda x: [] if x in given else x.all_input_nodes))
    values = dict(given)
    for each in (x for x in node.graph.nodes if x in needed and x not in given):
        if each in constants:
            values[each] = constants.value(each)
        else:
            values[each] = run_call(each, values.__getitem__)
    return values[node]


def _fit(
    offsets: Node, boxes: Node, given: BoxCoding, constants: Constants
) -> tuple[Tensor, BoxCoding] | None:
    """The anchors and the coding with which `offsets` give `boxes`, if there are any."""

    def decoded(x: Tensor) -> tuple[Tensor, Tensor]:
        """The centers and the sizes."""
        first, second = _evaluate(boxes, {offsets: x}, constants).double().chunk(2, -1)
        return (first, second) if given.centered else ((first + second) / 2, second - first)

    zeros = torch.zeros(shape_of(offsets), dtype=torch.float64)
    (centers, sizes), (moved, grown) = decoded(zeros), decoded(zeros + 1)
    log_sizes = bool(sizes.any())
    sizes = sizes if log_sizes else grown
    growth = (grown / sizes).log() if log_sizes else torch.ones_like(sizes)
    factors = torch.cat([(moved - centers) / sizes, growth], -1).flatten(0, 1).mean(0)
    noise = torch.randn(zeros.shape, generator=torch.Generator().manual_seed(0)).double()
    shifts, logs = (noise * factors).chunk(2, -1)
    ours = centers[0] + shifts * sizes[0], (logs.exp() if log_sizes else logs) * sizes[0]
    found, wanted = torch.cat(ours, -1), torch.cat(decoded(noise), -1)
    if not ((sizes > 0).all() and (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max()):
        return None
    anchors = torch.cat([centers[0], sizes[0]], -1).float()
    return anchors, BoxCoding(True, tuple(factors.tolist()), log_sizes)


def _take_own_boxes(suppression: Node, boxes: Node, constants: Constants) -> None:
    """Replace each value that is `boxes` at the kept indices, as random ones show."""
    generator, results = torch.Generator().manual_seed(0), suppression.meta["val"]
    some_boxes = torch.rand(shape_of(boxes), generator=generator)
    made_up = [torch.zeros(x.shape, dtype=x.dtype) for x in results]
    _, _, classes, indices, _ = made_up
    indices.random_(shape_of(boxes)[1], generator=generator)
    classes.random_(shape_of(arguments(suppression)[1])[2], generator=generator)
    wanted = some_boxes.take_along_dim(indices[..., None], 1).flatten()
    given = {boxes: some_boxes, suppression: made_up}
    for node in _computed_from(given, constants):
        could_be = dtype_of(node) == torch.float32 and node.meta["val"].numel() == len(wanted)
        if could_be and torch.equal(_evaluate(node, given, constants).flatten(), wanted):
            graph = node.graph
            with graph.inserting_before(node):
                own = picked_results(suppression).get(0)
                if own is None:
                    own = graph.call_function(operator.getitem, (suppression, 0))
                    own.meta = {**suppression.meta, "val": results[0]}
                view = graph.call_function(torch.ops.aten.reshape.default, (own, shape_of(node)))
            node.replace_all_uses_with(view, propagate_meta=True)


def _computed_from(sources: Collection[Node], constants: Constants) -> list[Node]:
    """In order, the calls that depend on nothing else."""
    found: dict[Node, None] = {}
    for node in next(iter(sources)).graph.nodes:
        variables = [x for x in node.all_input_nodes if x not in constants]
        is_call = node.op == "call_function" and node not in sources
        if is_call and variables and all(x in sources or x in found for x in variables):
            found[node] = None
    return list(found)
