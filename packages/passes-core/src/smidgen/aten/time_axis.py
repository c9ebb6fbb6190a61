"""Whether the inputs' first axis is time, in a model that was exported for a single step.

Such an axis looks like a batch of one. Running a longer input step by step, each from the initial
state, would silently give something else than PyTorch does.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from smidgen.aten import toolkit

_KEY = "smidgen_time_first"
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "smidgen::recurrent")


def note_time_axis(module: GraphModule) -> None:
    """Run the graph on two rows, and note if a recurrent layer then takes two steps."""
    layers = [node for node in module.graph.nodes if toolkit.is_op(node, *_RECURRENT)]
    layers = [node for node in layers if _steps(node, node.meta["val"]) == 1]
    examples = [node.meta["val"] for node in toolkit.tensor_inputs(module)]
    if not layers or any(x.shape[:1] != (1,) for x in examples):
        return

    def visit(node: Node, result: Any) -> Any:
        reshapes = toolkit.is_op(node, "view", "reshape", "_unsafe_view")
        if reshapes and result.numel() != node.meta["val"].numel() and node.args[1][0] != -1:  # type: ignore[index]
            raise RuntimeError("export wrote the batch size into this shape")
        if node in layers and _steps(node, result) > 1:
            module.graph.output_node().meta[_KEY] = True
        return result

    with suppress(RuntimeError, IndexError):  # its shapes allow no second row
        rows = [torch.zeros(2, *x.shape[1:], dtype=x.dtype) for x in examples]
        toolkit.run_graph(module, rows, visit)


def is_time_first(module: GraphModule) -> bool:
    return bool(module.graph.output_node().meta.get(_KEY))


def _steps(layer: Node, results: Any) -> int:
    return int(results[0].shape[1 if toolkit.named_arguments(layer).get("batch_first") else 0])
