"""From a recorded graph to a module whose layers are as PyTorch would have them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from smidgen.aten.grid import along
from smidgen.aten.toolkit import arguments, is_op, shape_of, trace_origin
from smidgen.importers.quantization import DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE, dequantized
from smidgen.importers.recorder import Recorder, is_known

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_INT8 = torch.iinfo(torch.int8)


def finish(recorder: Recorder, results: Sequence[Tensor], notes: list[str]) -> GraphModule:
    """The module that returns `results`. The recorder must still be recording."""
    graph = recorder.graph
    nodes = tuple(map(recorder.node_of, results))
    output = graph.output(nodes[0] if len(nodes) == 1 else nodes)
    graph.eliminate_dead_code()
    quantized = bool(graph.find_nodes(op="call_function", target=QUANTIZE))
    if not quantized:
        _dequantize_constants(graph)
    rounded_again = []
    for layer in [x for x in graph.nodes if is_op(x, "linear", *_CONVOLUTIONS, *_TRANSPOSED)]:
        with graph.inserting_before(layer):
            while _absorb_next(recorder, layer):
                pass
            if quantized and _make_symmetric(recorder, layer):
                rounded_again.append(trace_origin(layer).layer)
    if rounded_again:
        notes.append(
            f"The weights of {len(rounded_again)} layers, first '{rounded_again[0]}', are not "
            "symmetric int8 in the file. They were rounded again, which adds a little noise."
        )
    output.meta = {}
    graph.eliminate_dead_code()
    with _disable_current_modes(), torch.inference_mode(False):
        return _as_module(graph)


def _known_value(arg: Any) -> Tensor | None:
    value = arg.meta.get("val") if isinstance(arg, Node) else None
    return value if isinstance(value, Tensor) and is_known(value) else None


def _dequantize_constants(graph: Graph) -> None:
    """Quantized weights among float activations only save space: the model is a float one."""
    for node in list(graph.nodes):
        if node.op == "call_function" and _known_value(node) is not None:
            with graph.inserting_before(node):
                constant = graph.create_node("get_attr", "constant")
            node.replace_all_uses_with(constant, propagate_meta=True)


def _absorb_next(recorder: Recorder, layer: Node) -> bool:
    """Take in a number for each channel that is added to, or multiplies, the layer's result.

    Files write a bias, or a BatchNorm in inference, as such operators. Left apart, each would
    cost a pass over the tensor and a rounding.
    """
    if len(layer.users) != 1:
        return False
    (user,) = layer.users
    if not is_op(user, "add.Tensor", "mul.Tensor") or shape_of(user) != shape_of(layer):
        return False
    source, weight, bias, *geometry = arguments(layer)
    shape = shape_of(layer)
    axis = len(shape) - 1 if is_op(layer, "linear") else 1
    term = _known_value(user.args[1] if user.args[0] is layer else user.args[0])
    offset = torch.zeros(shape[axis]) if bias is None else _known_value(bias)
    if term is None or offset is None or not term.is_floating_point():
        return False
    sizes = (1,) * (len(shape) - term.dim()) + tuple(term.shape)
    if term.numel() != sizes[axis]:
        return False
    term = term.flatten().expand(shape[axis])
    if is_op(user, "add"):
        offset = offset + term
    elif weight.op == "get_attr" and not is_op(layer, *_TRANSPOSED):
        values = weight.meta["val"]
        weight, offset = recorder.node_of(values * along(term, 0, values.dim())), offset * term
    else:
        return False
    layer.args = (source, weight, recorder.node_of(offset), *geometry)
    user.replace_all_uses_with(layer)
    layer.graph.erase_node(user)
    return True


def _make_symmetric(recorder: Recorder, layer: Node) -> bool:
    """Round weights again whose codes, less their zero point, do not fit int8."""
    weight = source = arguments(layer)[1]
    real = _known_value(weight)
    if real is None or weight.op == "get_attr":
        return False
    while source.target not in (DEQUANTIZE, DEQUANTIZE_CHANNELS):
        source = source.all_input_nodes[0]
    codes, _, zero_point, *rest = (
        arg.meta["val"] if isinstance(arg, Node) else arg for arg in source.args
    )
    if source.target is DEQUANTIZE_CHANNELS:
        zero_point = along(zero_point, rest[0], codes.dim())
    centered = codes.long() - zero_point
    if _INT8.min <= int(centered.min()) and int(centered.max()) <= _INT8.max:
        return False
    axis = int(is_op(layer, *_TRANSPOSED))
    scales = real.movedim(axis, 0).flatten(1).abs().amax(1).clamp(min=1e-20) / _INT8.max
    codes = (real / along(scales, axis, real.dim())).round().to(torch.int8)
    symmetric = dequantized(codes, scales, torch.zeros(1), axis)
    layer.update_arg(1, recorder.node_of(symmetric))
    return True


def _as_module(recorded: Graph) -> GraphModule:
    """A copy with the inputs first, and with ordinary tensors as its buffers."""
    root, graph = torch.nn.Module(), Graph()
    copies: dict[Node, Node] = {}
    for node in sorted(recorded.nodes, key=lambda node: node.op != "placeholder"):
        if node.op == "get_attr":
            name = f"constant{len(copies)}"
            root.register_buffer(
                name, node.meta["val"].clone(memory_format=torch.contiguous_format)
            )
            copies[node] = graph.get_attr(name)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = pytree.tree_map_only(Tensor, _shape_alone, node.meta)
    return GraphModule(root, graph, "ModelFile").eval()


def _shape_alone(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")
