"""Folds an eval-mode BatchNorm into the convolution or linear layer before it.

y = conv(x, w, b)                      y = conv(x, w * gain, (b - mean) * gain + beta)
z = batch_norm(y, gamma, beta, ...) ->     with gain = gamma / sqrt(variance + eps)
"""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten.toolkit import named_arguments
from smidgen.passes.aten.aliasing import visible_writes, written_by
from smidgen.passes.aten.nodes import (
    add_attribute,
    erase_unused,
    operator_name,
    set_argument,
    stored_tensor,
)
from smidgen.passes.aten.values import Snapshot

_BATCH_NORMS = (
    "batch_norm", "native_batch_norm", "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
)  # fmt: skip
_PRODUCERS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "convolution", "linear")


class FoldBatchNormPass(PassBase):
    """Folds each eval-mode BatchNorm of a float ATen graph into its producer's parameters.

    The producer must have no other user, and its channels must be the normalized axis. It gets
    new parameters, so a layer that shares the old ones is not affected.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        norms = [node for node in graph.nodes if operator_name(node) in _BATCH_NORMS]
        if not norms:
            return PassResult(graph_module, False)
        before = Snapshot(graph_module)
        written = {value.target for node in visible_writes(graph) for value in written_by(node)}
        folded = [_fold(graph_module, norm, written) for norm in norms]
        before.refresh(graph_module)
        return PassResult(graph_module, any(folded))


def _fold(module: GraphModule, norm: Node, written: Collection[object]) -> bool:
    given = named_arguments(norm)
    producer, results = given["input"], _results(norm)
    if given.get("training") or given.get("running_mean") is None or not results:
        return False
    if operator_name(producer) not in _PRODUCERS or len(producer.users) > 1:
        return False
    layer = named_arguments(producer)
    sources = [layer["weight"], layer["bias"]]
    sources += [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    tensors = [stored_tensor(module, source) for source in sources]
    for source, tensor in zip(sources, tensors, strict=True):
        if source is not None and (tensor is None or source.target in written):
            return False
    weight, bias, gamma, beta, mean, variance = tensors
    assert weight is not None and mean is not None and variance is not None
    # BatchNorm works on axis 1. After a Linear with more batch axes, or a convolution with none,
    # that is not the channel axis.
    if "val" not in producer.meta or producer.meta["val"].dim() != weight.dim():
        return False

    gain = _or(gamma, 1.0) * torch.rsqrt(variance.double() + given["eps"])
    new_bias = (_or(bias, 0.0) - mean.double()) * gain + _or(beta, 0.0)
    if "transpose" in operator_name(producer) or layer.get("transposed"):
        # These weights are [input channel, output channel of the group, ...].
        gain = gain.view(layer["groups"], -1).repeat_interleave(len(weight) // layer["groups"], 0)
    new_weight = weight.double() * gain.view(*gain.shape, *[1] * (weight.dim() - gain.dim()))
    for name, tensor in (("weight", new_weight), ("bias", new_bias)):
        parameter = torch.nn.Parameter(tensor.to(weight.dtype))  # training may go on
        stem = f"{producer.name}_folded_{name}"
        set_argument(producer, name, add_attribute(module, producer, stem, parameter))
    for result in results:
        result.replace_all_uses_with(producer)
    erase_unused([*norm.users, norm, *filter(None, sources)][::-1])
    return True


def _results(norm: Node) -> list[Node]:
    """The nodes that stand for the normalized tensor; none if the statistics are used too."""
    if operator_name(norm) == "batch_norm":
        return [norm]
    used = [item for item in norm.users if item.users or item.target is not operator.getitem]
    return used if all(item.args[1:] == (0,) for item in used) else []


def _or(tensor: Tensor | None, default: float) -> Tensor | float:
    return default if tensor is None else tensor.double()
