"""Every op, loops and odd ports, from typed graphs to running code."""

import re

import pytest
import torch

from smidgen.cortex_m import compile_graph
from smidgen.cortex_m.residual import ResidualConv
from smidgen.firmware import RunError, run_on_host, run_on_qemu
from smidgen.ir import Op, Origin, Quant, TensorType, UnsupportedError, ops, type_of
from smidgen_testing import typed_ops
from smidgen_testing.firmware import CROSS_TOOLS
from smidgen_testing.typed_ops import Maker, random_buffers

needs_qemu = pytest.mark.needs(*CROSS_TOOLS)
PLACES = ["host", pytest.param("qemu", marks=needs_qemu)]


def assert_exact(graph, on, target="cortex-m4"):
    build = compile_graph(graph, target=target)
    samples = random_buffers(graph, 2)
    for sample, found in zip(samples, build.execute(samples, on), strict=True):
        assert all(map(torch.equal, graph.execute(sample), found))
    return build


def test_every_op_is_lowered_or_refused():
    lowered = set()
    for family in (*typed_ops.FAMILIES, *typed_ops.FLOAT_FAMILIES):
        graph = typed_ops.graph_of([family], torch.int8)
        assert compile_graph(graph, target="cortex-m0").report.layers
        lowered |= {type(op) for _, op in graph.ops(Op)}
    assert set(ops.ALL_OPS) - lowered == {ops.Custom}


def test_a_custom_op_is_refused_by_layer():
    m = Maker(torch.int8)
    x = m.x(1, 4)
    m.b.origin = Origin("head.special", "special")
    custom = ops.Custom(torch.ops.aten.erf.default, (), (type_of(x),), type_of(x))
    with pytest.raises(UnsupportedError, match=r"layer 'head.special'.*custom op aten.erf"):
        compile_graph(m.finish([m.add(custom, x)]), target="cortex-m4")


@pytest.mark.parametrize("on", PLACES)
def test_outputs_that_are_inputs_constants_or_repeats_and_unused_inputs(on):
    m = Maker(torch.int8)
    pixels = m.input(TensorType.of((1, 5), Quant(0.1, 128, torch.uint8)))
    signed = m.add(ops.Requantize(quant=Quant(0.1, 0)), pixels)
    wide = m.add(ops.Requantize(quant=Quant(0.001, 0, torch.int16)), signed)
    outputs = [*typed_ops.ports(m), wide, m.add(ops.ArgMax(1), signed), m.linear(signed, 3)]
    build = assert_exact(m.finish(outputs), on)
    assert {port.dtype for port in (*build.report.inputs, *build.report.outputs)} == {
        "uint8", "int8", "int16", "int32",
    }  # fmt: skip


@pytest.mark.parametrize("on", PLACES)
def test_a_model_that_does_nothing(on):
    m = Maker(torch.int8)
    assert assert_exact(m.finish([m.x(3)]), on).report.arena_bytes == 4


def recurrent(steps, width, results=(0, 1, 2), reverse=False):
    """Two states that swap places in every step, so that carrying them in place would show."""
    m, cell = Maker(torch.int8), Maker(torch.int8)
    quant = m.quant()
    sequence, first, second = m.x(steps, width), m.x(1, 8, quant=quant), m.x(1, 8, quant=quant)
    x = cell.input(type_of(sequence).with_shape((1, width)))
    a, b = cell.input(type_of(first)), cell.input(type_of(second))
    body = cell.finish([cell.add(ops.Add(quant=quant), cell.linear(x, 8), b), a])
    scan = m.add(ops.Scan(body, reverse), sequence, first, second)
    return m.finish([m.add(ops.Item(index), scan) for index in results])


@pytest.mark.parametrize("on", PLACES)
@pytest.mark.parametrize(
    "graph", [(5, 8), (4, 3, (0, 2), True), (3, 4, (1,))], ids=["all", "reverse", "last"]
)
def test_a_scan_gives_the_references_bits(graph, on):
    assert_exact(recurrent(*graph), on, "cortex-m0plus")


@pytest.mark.parametrize("on", PLACES)
def test_a_scan_inside_a_scan(on):
    inner, m, cell = recurrent(3, 4, (1,), reverse=True), Maker(torch.int8), Maker(torch.int8)
    rows, state = (type_of(node) for node in inner.inputs[:2])
    x, before = cell.input(rows.with_shape((1, 12))), cell.input(state)
    body = cell.finish(cell.b.inline(inner, cell.add(ops.Reshape((3, 4)), x), before, before))
    scan = m.add(ops.Scan(body), m.input(rows.with_shape((5, 12))), m.input(state))
    assert_exact(m.finish([m.add(ops.Item(0), scan)]), on)


def test_a_scans_code_does_not_grow_with_the_sequence():
    short, long = (compile_graph(recurrent(n, 8), target="cortex-m55") for n in (10, 1000))
    for name, text in short.files.items():
        assert text.count(b"\n") == long.files[name].count(b"\n")
    assert sum(layer.macs for layer in long.report.layers) == 1000 * 8 * 8


def test_a_history_that_nothing_reads_takes_no_memory():
    build = compile_graph(recurrent(1000, 4, results=(1,)), target="cortex-m4")
    assert build.report.arena_bytes < 1000 * 4 + 200


@pytest.mark.parametrize("index", [-1, 7, 2**31 - 1])
def test_an_index_outside_an_embedding_is_a_status(index):
    m = Maker(torch.int8)
    rows = ops.Embedding(torch.ones(7, 4, dtype=torch.int8), m.quant())
    graph = m.finish([m.linear(m.add(rows, m.input(TensorType((2,), torch.int32))), 3)])
    build = compile_graph(graph, target="cortex-m4", name="words")
    assert re.search(rb"\bint words_run\(", build.files["words.h"])
    sample = [torch.tensor([0, index], dtype=torch.int32)]
    with pytest.raises(RunError, match="words_run returned -1"):
        run_on_host(build.files, build.interface, [sample], sanitize=True)


@pytest.mark.parametrize("conv_first", [True, False])
def test_a_residual_convolution_runs_without_a_tuned_kernel(conv_first):
    m = Maker(torch.int8)
    x = m.x(1, 5, 3, 3)
    conv = m.conv(x, 3, (3, 3), (1, 1), (1, 1, 1, 1)).target
    fused = ResidualConv(conv, ops.Add(-1.0, quant=m.quant()), conv_first)
    build = assert_exact(m.finish([m.add(fused, x, x)]), "host")
    assert not build.graph.ops(ResidualConv)


@needs_qemu
def test_moves_keep_every_byte_on_the_smallest_core():
    m = Maker(torch.int8)
    x = m.x(1, 41, 7, 3)
    for _ in range(16):
        x = m.conv(x, 3, (3, 1), (1, 1), (1, 1, 0, 0))
    graph = m.finish([x])
    free = compile_graph(graph, target="cortex-m0", optimize="size").report.arena_bytes
    build = compile_graph(graph, target="cortex-m0", optimize="size", ram_budget=free - 4)
    assert any(layer.operator == "Move" for layer in build.report.layers)
    samples = random_buffers(graph, 1)
    device = run_on_qemu(build.files, build.interface, "cortex-m0", samples, trace=True)
    host = run_on_host(build.files, build.interface, samples, trace=True, sanitize=True)
    assert device.traces == host.traces
    assert torch.equal(device.outputs[0][0], graph.execute(samples[0])[0])
