"""The calls that are computed in float whatever the precision, since integers cannot do them.

- **The audio front end.** A spectrum spans more decibels than integers hold. So everything is float
  from the samples, or from the last learned layer, to the transform, and from there on up to the
  next learned layer.
- **Tests for NaN and infinity.** No integer holds those. So a test is float, with the selections
  that it decides, and with whatever leads up to them from where such a value can arise.
- **Casts to whole numbers,** back to the last learned layer: 1 must not arrive as 0.999.
- **Non-maximum suppression,** and all that follows it. Its list is short, and often empty. Also
  boxes that were moved apart by class before it, since they then span many images.
- **A model with decision trees.** A rounded feature would take another branch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.analysis import Analysis
from smidgen.aten.registry import Role
from smidgen.aten.spellings.fourier import TRANSFORMS
from smidgen.aten.spellings.suppression import SUPPRESSION
from smidgen.aten.spellings.trees import TREES
from smidgen.aten.toolkit import arguments, dtype_of, is_float, is_op, is_truncation
from smidgen.ir.ops.weighted import bands_of

_ARITHMETIC = (
    "add", "sub", "rsub", "mul", "div", "maximum", "minimum", "max", "min", "amax", "amin", "mean",
    "sum",
)  # fmt: skip

_SELECTIONS = ("where", "masked_fill")
_CAN_LEAVE_THE_NUMBERS = (
    "reciprocal", "log", "log10", "log1p", "log2", "sqrt", "rsqrt", "pow", "exp", "expm1",
)  # fmt: skip
"""The functions that give NaN or infinity for some finite arguments."""

_ORTHOGONAL = 1e-4
"""Rows count as orthogonal if their products are within this share of their squared lengths."""


def find_always_float(analysis: Analysis) -> set[Node]:
    """The calls that have no integer form."""
    if any(is_op(node, TREES) for node in analysis.roles):
        return set(analysis.roles)
    casts = (x for x in analysis.roles if is_truncation(x) and x not in analysis.whole.ranges)
    before_casts = _with_sources(
        casts, analysis, lambda x: analysis.roles.get(x) is not Role.WEIGHTED
    )
    found = _front_end(analysis) | _around_tests(analysis) | before_casts | _moved_apart(analysis)
    return (found | from_suppression(analysis)) & analysis.roles.keys()


def is_all_float(analysis: Analysis) -> bool:
    """Whether no call has an integer form, so that there is nothing to calibrate."""
    return find_always_float(analysis) >= analysis.roles.keys()


def from_suppression(analysis: Analysis) -> set[Node]:
    """The non-maximum suppressions, and what is computed from their results."""
    found: set[Node] = set()
    for node in analysis.roles:
        if is_op(node, SUPPRESSION) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _moved_apart(analysis: Analysis) -> set[Node]:
    """From a class's number to the `boxes + number * size` that a suppression takes."""
    from_classes: set[Node] = set()
    for node in analysis.roles:
        is_cast = is_op(node, "to", "_to_copy") and is_float(node)
        is_number = is_cast and dtype_of(arguments(node)[0]) == torch.int64
        is_learned = analysis.roles[node] is Role.WEIGHTED
        if is_number or not (is_learned or from_classes.isdisjoint(node.all_input_nodes)):
            from_classes.add(node)
    boxes = {arguments(node)[0] for node in analysis.roles if is_op(node, SUPPRESSION)}
    return _with_sources(boxes & from_classes, analysis, from_classes.__contains__)


def inputs_with_missing_values(analysis: Analysis) -> set[Node]:
    """The inputs in which the model expects NaN or infinity, since it looks for them."""
    return {node for node in _around_tests(analysis) if node.op == "placeholder"}


def _with_sources(
    nodes: Iterable[Node], analysis: Analysis, admits: Callable[[Node], bool]
) -> set[Node]:
    """`nodes`, and what they are computed from, for as long as `admits` holds."""
    found = set(nodes)
    for node in reversed(analysis.roles):
        if node in found:
            found.update(filter(admits, analysis.variables(node)))
    return found


def _around_tests(analysis: Analysis) -> set[Node]:
    """The tests that can find NaN or infinity, and the calls and inputs that may hold those."""
    special: set[Node] = set()  # the values that can be NaN or infinite
    verdicts: set[Node] = set()  # the tests, and the truth values that follow from them
    readers: set[Node] = set()
    for node, role in analysis.roles.items():
        sources = analysis.variables(node)
        special.update(x for x in sources if x.op == "placeholder" and is_float(x))
        reads_special = not special.isdisjoint(sources)
        reads_verdict = not verdicts.isdisjoint(sources)
        if reads_special and _is_test(node, analysis):
            readers.add(node)
            verdicts.add(node)
        elif reads_verdict and is_op(node, *_SELECTIONS):
            readers.add(node)
        elif reads_verdict and (dtype_of(node) == torch.bool or role is Role.RESULT):
            verdicts.add(node)
            readers.update([node] if reads_special else [])
        passes_on = role is not Role.WEIGHTED and dtype_of(node) != torch.bool
        if is_op(node, *_CAN_LEAVE_THE_NUMBERS) or (reads_special and passes_on):
            special.add(node)
    return _with_sources(readers, analysis, special.__contains__)


def _is_test(node: Node, analysis: Analysis) -> bool:
    """Whether the call is there to tell NaN or infinity from the other numbers."""
    if is_op(node, "smidgen::difference"):
        return node.args[0] is node.args[1]  # as in `x != x`
    step = analysis.steps.get(node)
    if step is None or step.function != "step":
        return is_op(node, "nan_to_num", TREES)  # a tree's splits have a side for NaN
    return is_op(node, "isnan") or math.isinf(step.arguments[0])


def _front_end(analysis: Analysis) -> set[Node]:
    transforms = [node for node in analysis.roles if is_op(node, *TRANSFORMS)]
    found = _with_sources(
        transforms, analysis, lambda node: node in analysis.roles and _is_fixed(node, analysis)
    )
    after = set(transforms)
    for node in analysis.roles if found else ():
        sources = analysis.variables(node)
        if (
            not after.isdisjoint(sources)
            and found.issuperset(sources)
            and _is_fixed(node, analysis)
        ):
            found.add(node)
            after.add(node)
    return found


def _is_fixed(node: Node, analysis: Analysis) -> bool:
    """Whether a call is signal processing, as opposed to a learned layer."""
    if analysis.roles[node] is Role.WEIGHTED:
        matrix = _matrix_of(node, analysis)
        return matrix is not None and (bands_of(matrix) is not None or _is_orthogonal(matrix))
    return analysis.roles[node] is not Role.COMPUTE or is_op(node, *_ARITHMETIC)


def _matrix_of(layer: Node, analysis: Analysis) -> Tensor | None:
    """The weights of a linear layer or a pointwise convolution."""
    weight = arguments(layer)[1]
    values: Tensor | None = (
        analysis.constants.value(weight) if weight in analysis.constants else None
    )
    if values is None or values.dim() < 2 or values[0].numel() != values.shape[1]:
        return None
    return values.flatten(1)


def _is_orthogonal(matrix: Tensor) -> bool:
    """Whether its rows are, as those of a DCT or a DFT, and hardly ever learned ones."""
    products = matrix.double() @ matrix.double().T
    others = products - torch.diag(products.diagonal())
    return len(matrix) > 1 and bool(others.abs().max() <= _ORTHOGONAL * products.diagonal().max())
