"""A guard on torchao's BatchNorm folding.

`prepare_pt2e` folds before it calls any quantizer, and does so even where the layer's result or
its weights have another user: `y = conv(x); bn(y) + y` comes out wrong without a word. No hook
runs early enough, so its two folding functions are wrapped to leave exactly those cases alone.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, wraps

import torch
from torch.fx import GraphModule, Node

from smidgen.aten.analysis import takes_batch_norm
from smidgen.aten.toolkit import is_op, named_arguments


@cache
def make_torchao_folding_safe() -> None:
    entry_points = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    for name in ("_fuse_conv_bn_", "_fuse_linear_bn_"):
        setattr(entry_points, name, _guarded(getattr(entry_points, name)))


def _guarded(fold: Callable[[GraphModule], None]) -> Callable[[GraphModule], None]:
    @wraps(fold)
    def guarded(module: GraphModule) -> None:
        shields = []
        for norm in list(module.graph.nodes):
            if is_op(norm, "batch_norm", "_native_batch_norm_legit_no_training"):
                layer = norm.all_input_nodes[0]
                if not _can_fold_into(layer):
                    with module.graph.inserting_before(norm):
                        shield = module.graph.call_function(torch.ops.aten.alias.default, (layer,))
                    norm.update_arg(0, shield)
                    shields.append(shield)
        fold(module)
        for shield in shields:
            shield.replace_all_uses_with(shield.all_input_nodes[0])
            module.graph.erase_node(shield)
        module.recompile()

    return guarded


def _can_fold_into(layer: Node) -> bool:
    parameters = [arg for arg in layer.args[1:3] if isinstance(arg, Node)]
    private = all(arg.op == "get_attr" and len(arg.users) == 1 for arg in parameters)
    transposed = is_op(layer, "conv_transpose1d", "conv_transpose2d")
    grouped = transposed and named_arguments(layer)["groups"] > 1  # torchao raises on these
    return takes_batch_norm(layer) and private and not grouped
