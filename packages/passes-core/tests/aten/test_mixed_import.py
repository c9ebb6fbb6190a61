"""Graphs with float and integer parts, and the ports of a model that came from a file."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the Q/DQ operators
import torch.nn.functional as F
from torch import nn

from smidgen.aten import FilePort, ImportOptions, ModelFile, import_graph, working_copy
from smidgen.aten.canonical import canonicalize
from smidgen.aten.grid import FLOAT_KEY, GRID_KEY, Grid
from smidgen.aten.importer import Importer
from smidgen.ir import Op, Quant, ops, type_of
from smidgen.passes import (
    ActivationFusionPass,
    FoldPadIntoConvPass,
    PassManager,
    RemoveConstantChannelsPass,
    layout_passes,
)
from smidgen_testing.models import Model, eager, of

Q = torch.ops.quantized_decomposed


def rounded(x, scale, zero_point=0, dtype=torch.int8):
    grid = scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *grid), *grid)


def exported(model, *inputs):
    return torch.export.export(model.eval(), inputs).module(check_guards=False)


def optimized(graph):
    passes = [*layout_passes(), FoldPadIntoConvPass(), ActivationFusionPass()]
    return PassManager([*passes, RemoveConstantChannelsPass()])(graph.copy()).graph_module


def kinds(graph):
    return [type(op).__name__ for _, op in graph.ops(Op)]


def dtypes(nodes):
    return [type_of(node).dtype for node in nodes]


def test_what_a_converted_graph_leaves_unquantized_is_computed_in_float():
    def forward(m, x):
        x = rounded((x - 1000) * 0.1, 0.03)
        x = rounded(F.conv2d(x, rounded(m.weight, 0.01), padding=1).relu(), 0.03, -128)
        return m.head(x).exp()

    torch.manual_seed(0)
    model = Model(forward, weight=torch.randn(4, 3, 3, 3) / 5, head=nn.Conv2d(4, 2, 1))
    x = torch.randn(1, 3, 6, 6) * 10 + 1000
    graph = import_graph(exported(model, x), ImportOptions(channels_last=True))
    final = optimized(graph)
    assert kinds(final) == ["Table", "Quantize", "Conv2d", "Dequantize", "Conv2d", "Table"]
    assert dtypes(final.inputs + final.outputs) == [torch.float32] * 2
    assert torch.equal(final(x), graph(x))
    torch.testing.assert_close(final(x), eager(model, (x,)), atol=0.03, rtol=0)


@pytest.mark.parametrize("float_outputs", [False, True])
def test_a_noted_value_stays_float_for_float_users(float_outputs):
    x = torch.linspace(-1, 1, 16)[None]
    module = canonicalize(working_copy(exported(of(lambda x: (x.tanh(), x.sigmoid())), x)))
    source, tanh, sigmoid, output = module.graph.nodes
    source.meta[GRID_KEY] = sigmoid.meta[GRID_KEY] = Grid(Quant(0.01), (-128, 127))
    source.meta[FLOAT_KEY] = tanh.meta[FLOAT_KEY] = True
    output.meta[FLOAT_KEY] = float_outputs
    importer = Importer(module, ImportOptions(), quantized=True)
    assert importer.float_nodes == [tanh]
    second = torch.float32 if float_outputs else torch.int8
    assert dtypes(importer.graph.outputs) == [torch.float32, second]
    exact, coarse = importer.graph(x)
    torch.testing.assert_close(exact, x.tanh())
    torch.testing.assert_close(coarse, x.sigmoid(), atol=0.007, rtol=0)


def test_a_file_keeps_its_ports_and_constants():
    def forward(m, x):
        x = rounded(x, 0.02, 100, torch.uint8)
        padded = F.pad(x.permute(0, 3, 1, 2), (0, 1, 0, 1), value=-torch.inf)
        pooled = F.max_pool2d(padded, 3, 2).permute(0, 2, 3, 1)
        return rounded(pooled + rounded(m.offset, 0.25, 3), 0.05, 60, torch.uint8)

    torch.manual_seed(0)
    model, x = Model(forward, offset=torch.randn(3)), torch.randn(1, 6, 6, 3)
    module = exported(model, x)
    quants = Quant(0.02, 100, torch.uint8), Quant(0.05, 60, torch.uint8)
    file = ModelFile((FilePort("in:0", quants[0]),), (FilePort("a/b", quants[1]),), True)
    file.attach(module)
    graph = optimized(import_graph(module, ImportOptions(channels_last=True)))
    ports = graph.signature.inputs + graph.signature.outputs
    assert [(port.name, port.order) for port in ports] == [("in:0", None), ("a/b", None)]
    assert tuple(type_of(node).quant for node in graph.inputs + graph.outputs) == quants
    assert not {"Permute", "Pad"} & set(kinds(graph))
    assert [op.quant for _, op in graph.ops(ops.Constant)] == [Quant(0.25, 3)]
    torch.testing.assert_close(graph(x), eager(model, (x,)), atol=0.051, rtol=0)


@pytest.mark.parametrize("between", [lambda y: y, lambda y: rounded(y, 0.01)])
def test_a_batch_norm_after_quantized_weights(between):
    def forward(m, x):
        y = F.linear(rounded(x, 0.03), rounded(m.weight, 0.01))
        return rounded(m.norm(between(y)), 0.05)

    torch.manual_seed(0)
    model, x = (
        Model(forward, weight=torch.randn(4, 8) / 9, norm=nn.BatchNorm1d(4)),
        torch.randn(6, 8),
    )
    model.norm.weight.data = torch.tensor([4.0, -3, 0, 1])
    graph = import_graph(exported(model, x))
    ((_, layer),) = graph.ops(ops.Linear)
    assert torch.equal(layer.weights.values[0], (model.weight[0] / 0.01).round().char())
    assert not graph.ops(ops.Dequantize)
    torch.testing.assert_close(graph(x), eager(model, (x,)), atol=0.051, rtol=0)


def test_float_ports_of_a_file_for_a_target_without_floats():
    module = exported(of(lambda x: rounded(rounded(x, 0.03).tanh(), 0.01)), torch.zeros(1, 4))
    ModelFile((FilePort("x", in_float=True),), (FilePort("y", in_float=True),)).attach(module)
    assert kinds(import_graph(module)) == ["Quantize", "Table", "Dequantize"]
    graph = import_graph(module, ImportOptions(float_ports=False))
    assert kinds(graph) == ["Table"]
    assert "'x', 'y' in float" in graph.notes[0]
