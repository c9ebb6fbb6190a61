"""The audio front end: the signal processing around a Fourier transform, which runs in float.

A spectrum spans more decibels than integers hold. So everything is float from the samples, or from
the last learned layer, to the transform, and from there on up to the next learned layer.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.analysis import Analysis
from smidgen.aten.registry import Role
from smidgen.aten.spellings.fourier import TRANSFORMS
from smidgen.aten.toolkit import arguments, is_op
from smidgen.ir.ops.weighted import bands_of

_ARITHMETIC = (
    "add", "sub", "rsub", "mul", "div", "maximum", "minimum", "max", "min", "amax", "amin", "mean",
    "sum",
)  # fmt: skip


def find_front_end(analysis: Analysis) -> set[Node]:
    """Its calls. There are none in a graph without a transform."""
    found = {node for node in analysis.roles if is_op(node, *TRANSFORMS)}
    pending = list(found)
    while pending:
        for source in analysis.variables(pending.pop()):
            if source in analysis.roles and source not in found and _is_fixed(source, analysis):
                found.add(source)
                pending.append(source)
    after = {node for node in found if is_op(node, *TRANSFORMS)}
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
    return len(matrix) > 1 and bool(others.abs().max() <= 1e-4 * products.diagonal().max())
