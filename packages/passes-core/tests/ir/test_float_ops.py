"""The ops of graphs that mix float and integer layers."""

import math

import torch

from smidgen.artifacts.graph_file import GraphReader, GraphWriter
from smidgen.ir import Builder, Quant, TensorType, Value, ops


def test_quantize_rounds_halves_to_even_and_saturates():
    x = torch.tensor([0.25, 0.75, -0.25, 1e30, -math.inf, math.nan])
    assert ops.Quantize(Quant(0.5, 3))(Value(x)).data.tolist() == [3, 5, 3, 127, -128, 3]


def test_every_code_survives_a_trip_through_float():
    quant = Quant(0.0123, 0, torch.int16)
    codes = torch.arange(-32768, 32768).short()
    assert torch.equal(ops.Quantize(quant)(ops.Dequantize()(Value(codes, quant))).data, codes)


def test_a_mixed_graph_with_int8_weights_is_saved_and_loaded():
    torch.manual_seed(0)
    layer, x, source = torch.nn.Linear(16, 4).requires_grad_(False), torch.randn(3, 16), Quant(0.03)
    b = Builder()
    real = b.add(ops.Dequantize(), b.input("x", TensorType.of(x.shape, source)))
    weights = ops.Weights.of(layer.weight, layer.bias, None, layer.weight.abs().amax(1) / 127)
    y = b.add(ops.Linear(weights, quant=None), real)
    graph = b.finish(b.add(ops.Quantize(Quant(1e-4, 0, torch.int16)), y))
    writer = GraphWriter()
    reader = GraphReader(writer.finish(writer.encode(graph)))
    loaded = reader.decode(reader.document)
    assert loaded.ops(ops.Linear)[0][1].weights.values.dtype == torch.int8
    assert torch.equal(loaded(x), graph(x))
    assert (graph(x) - layer(x)).abs().max() < 0.02
