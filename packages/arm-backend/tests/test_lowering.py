"""Every op's TOSA is valid and gives the reference's bits, as does its stream on every NPU."""

import functools

import pytest
import torch

from smidgen import arm
from smidgen.arm.ethos_u.copies import with_quick_copies
from smidgen.arm.ethos_u.interpreter import stream_runner
from smidgen.arm.ethos_u.interpreter.stream import traced_operations
from smidgen.arm.ethos_u.repair import repaired
from smidgen.arm.ethos_u.vela import run_vela
from smidgen.arm.ethos_u.workarounds import avoid_vela_faults
from smidgen.arm.specs import spec_for
from smidgen.arm.tosa.lowering import lower, lowering_of
from smidgen.arm.tosa.lowering.functions import FORMULAS
from smidgen.arm.tosa.serialization import serialize
from smidgen.ir import Op, Quant, SmidgenError, TensorType, UnsupportedError, ops, type_of
from smidgen.ir.ops.table import FUNCTIONS
from smidgen_testing import typed_ops
from smidgen_testing.tosa import run_tosa, validate_tosa
from smidgen_testing.typed_ops import FAMILIES, Maker, graph_of, random_buffers

U55, U65, U85 = "ethos-u55-128", "ethos-u65-512", "ethos-u85-256"
CASES = dict.fromkeys([*FAMILIES, typed_ops.picking])
WIDTHS = pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=["int8", "int16"])


@functools.cache
def every_op(dtype, *without):
    """One graph with all the cases, its samples and the reference's results."""
    graph = graph_of([family for family in CASES if family not in without], dtype)
    samples = random_buffers(graph, 3 if dtype != torch.float32 else 1)
    return graph, samples, [graph.execute(sample) for sample in samples]


def cases_for(target, dtype):
    no_matmul = dtype == torch.int16 and not spec_for(target).limits.wide_matmul
    return every_op(dtype, typed_ops.products if no_matmul else None)


def assert_tosa_agrees(target, profiles, graph, samples, expected):
    tosa = serialize(lower(graph, spec_for(target).limits))
    validate_tosa(tosa, profiles)
    found = run_tosa(tosa, samples, [type_of(node) for node in graph.outputs])
    for ours, reference in zip(found, expected, strict=True):
        for node, a, b in zip(graph.outputs, ours, reference, strict=True):
            slack = 1e-4 if a.is_floating_point() else 0
            torch.testing.assert_close(a, b, atol=slack, rtol=slack, msg=f"{node.name} differs")


def test_every_op_has_a_lowering_and_a_case():
    without = {op for op in ops.ALL_OPS if lowering_of(op) is None}
    assert without == {ops.Item, ops.RealFft, ops.InverseRealFft}  # the walk does or refuses them
    graphs = every_op(torch.int8)[0], graph_of(typed_ops.FLOAT_FAMILIES, torch.int8)
    covered = {type(op) for graph in graphs for _, op in graph.ops(Op)}
    assert set(ops.ALL_OPS) - covered == {ops.Custom}  # its lowering refuses
    assert set(FORMULAS) == set(FUNCTIONS)


@WIDTHS
@pytest.mark.parametrize("target", ["tosa-int", U55, U85])
def test_integers_are_exact(target, dtype):
    assert_tosa_agrees(target, "pro_int", *cases_for(target, dtype))


def test_floats_are_close():
    assert_tosa_agrees(
        "tosa-fp", "pro_fp", *every_op(torch.float32, typed_ops.indices, typed_ops.picking)
    )


def test_floats_with_indices_or_codes_need_both_profiles():
    graph = graph_of([typed_ops.indices, typed_ops.picking, typed_ops.float_borders], torch.float32)
    samples = random_buffers(graph, 2)
    expected = [graph.execute(sample) for sample in samples]
    assert_tosa_agrees("vgf", "pro_fp,pro_int", graph, samples, expected)


@pytest.mark.needs("ethosu.vela")
@WIDTHS
@pytest.mark.parametrize("target", [U55, U65, U85])
def test_the_command_stream_of_every_op_is_exact(target, dtype):
    spec, (graph, samples, expected) = spec_for(target), cases_for(target, dtype)
    program = lower(graph, spec.limits)
    program.outputs += program.index_errors
    result = run_vela(avoid_vela_faults(with_quick_copies(program), spec), spec)
    stream = repaired(result.stream)
    assert list(traced_operations(stream))  # or each DMA would have been made to run by itself
    with stream_runner(stream, [type_of(node) for node in graph.outputs]) as run:
        torch.testing.assert_close(run(samples), expected, rtol=0, atol=0)
    assert sum(result.node_cycles.values()) == result.cycles


@pytest.mark.needs("ethosu.vela")
@pytest.mark.parametrize("target", [name for name in arm.TARGETS if name.startswith("ethos-u")])
def test_the_forms_for_an_npu_are_exact_on_every_size(target):
    """The compile runs the stream, and refuses one that differs or lacks a wait."""
    wide = target.endswith(("-64", "-512"))
    graph = graph_of([typed_ops.npu_forms], torch.int16 if wide else torch.int8)
    assert not arm.compile_graph(graph, target=target).report.cpu_operators


@WIDTHS
def test_the_forms_for_an_npu_are_valid_tosa(dtype):
    graph = graph_of([typed_ops.npu_forms], dtype)
    samples = random_buffers(graph, 1)
    assert_tosa_agrees(U55, "pro_int", graph, samples, [graph.execute(samples[0])])


def test_padding_with_the_code_zero_is_not_left_for_vela_to_mistake():
    m = Maker(torch.int8)
    x = m.x(1, 4, 4, 2, quant=Quant(0.1, -10))
    padded = m.add(ops.Pad(((0, 0), (1, 1), (1, 1), (0, 0)), 1.0), x)
    graph = m.finish([m.conv(padded, 2, (3, 3))])
    assert "PAD" not in {step.operator for step in lower(graph, spec_for(U55).limits).live()}
    samples = random_buffers(graph, 1)
    assert_tosa_agrees(U55, "pro_int", graph, samples, [graph.execute(samples[0])])


def test_unrolled_steps_share_their_weights():
    def size(steps):
        m, cell = Maker(torch.int8), Maker(torch.int8)
        sequence, state = m.x(steps, 64), m.x(1, 64)
        step = cell.input(type_of(sequence).with_shape((1, 64)))
        cell.input(type_of(state))
        body = cell.finish([cell.linear(step, 64, quant=type_of(state).quant)])
        history = m.add(ops.Item(0), m.add(ops.Scan(body), sequence, state))
        return len(serialize(lower(m.finish([history]), spec_for("tosa-int").limits)))

    assert size(3) - size(2) < 64 * 64 / 2


def long_embedding(m):
    rows = torch.zeros(70_000, 1, dtype=torch.int8)
    return m.add(ops.Embedding(rows, Quant(1.0)), m.input(TensorType((1,), torch.int32)))


def long_loop(m):
    state, cell = m.x(1, 2), Maker(m.dtype)
    step, before = cell.input(type_of(state)), cell.input(type_of(state))
    body = cell.finish([cell.add(ops.Extremum(True), step, before)])
    scan = m.add(ops.Scan(body), m.x(10**6, 2, quant=type_of(state).quant), state)
    return m.add(ops.Item(1), scan)


REFUSALS = {
    "would be unrolled": (U85, torch.int8, long_loop),
    "only in int8": (U55, torch.int16, lambda m: next(typed_ops.products(m))),
    "cannot find the largest": (U55, torch.int8, lambda m: m.add(ops.ArgMax(0), m.x(40_000))),
    "cannot look up": (U55, torch.int8, long_embedding),
    "too large to be split": (U85, torch.int16, lambda m: m.conv(m.x(1, 70, 1, 64), 1, (70, 1))),
    "leaves undefined": (
        U85,
        torch.int16,
        lambda m: m.conv(m.x(1, 3, 3, 64), 2, (3, 3), reach=1e-4),
    ),
    "7 separate axes": (
        "tosa-int",
        torch.int8,
        lambda m: m.add(ops.Permute(tuple(range(7))[::-1]), m.x(*[2] * 7)),
    ),
    "has only integers": (U55, torch.float32, lambda m: m.linear(m.x(3), 2)),
    "has only floats": ("tosa-fp", torch.int8, lambda m: m.linear(m.x(3), 2)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_limits_are_refused_with_the_layer(cause):
    target, dtype, make = REFUSALS[cause]
    m = Maker(dtype)
    graph = m.finish([make(m)])
    with pytest.raises(UnsupportedError, match=cause) as refusal:
        lower(graph, spec_for(target).limits)
    assert refusal.value.origin and refusal.value.remedy


def test_a_failing_reference_model_is_an_error_and_not_a_crash():
    with pytest.raises(SmidgenError, match="reference model failed"):
        run_tosa(b"not a TOSA file", [[torch.zeros(1)]], [TensorType.of((1,), None)])
