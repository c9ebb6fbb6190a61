"""Each fault of Vela shows when its workaround is off, and is gone when it is on."""

from dataclasses import replace

import pytest
import torch

from smidgen import arm
from smidgen.arm import npu_compiler
from smidgen.arm.compiler import Job, build_graph
from smidgen.arm.ethos_u import repair, vela, workarounds
from smidgen.artifacts.options import Options
from smidgen.ir import Origin, Quant, UnsupportedError, ops, type_of
from smidgen_testing.typed_ops import Maker, random_buffers

pytestmark = pytest.mark.needs("ethosu.vela")

U55, U85 = "ethos-u55-32", "ethos-u85-256"


def at_fault(m):
    """What the builder gets from here on is the layer that a refusal must name."""
    m.b.origin = Origin("faulty")
    return m


def part(m, x, starts, sizes):
    return m.add(ops.Slice(starts, sizes, (1,) * len(sizes)), x)


def residual_addition(m):
    x = m.x(1, 4, 4, 8)
    y = m.conv(x, 8, (1, 1))
    return at_fault(m).add(ops.Add(quant=m.quant()), x, y)


def table_after_transpose(m):
    x = m.add(ops.Permute((0, 3, 1, 2)), m.x(1, 6, 5, 4))
    return at_fault(m).add(ops.Table((ops.Step("sigmoid"),), m.quant(1)), x)


def transposed_table_in_part(m):
    x = m.add(ops.Permute((0, 3, 1, 2)), m.x(1, 2, 3, 4))
    x = m.add(ops.Table((ops.Step("silu"),), m.quant(1)), x)
    return at_fault(m).add(ops.Pad(((0, 0), (1, 2), (2, 2), (1, 1))), x)


def table_between_tables(m):
    wide = Quant(1e-4, 0, torch.int16)
    x = m.x(1, 7, 2, 1, quant=wide)
    gated = m.add(ops.Mul(quant=wide), x, m.add(ops.Table((ops.Step("tanh"),), wide), x))
    return at_fault(m).add(ops.Table((ops.Step("sigmoid"),), wide), gated)


def slice_of_narrowed_sums(m):
    rows, columns = ops.Sampling(3, 16, 5, 6), ops.Sampling(3, 4, -1, 6)
    x = m.add(ops.ResizeBilinear(rows, columns, quant=m.quant()), m.x(1, 8, 2, 32))
    thrice = ops.Sampling(9, 1, -1, 3)
    return at_fault(m).add(ops.ResizeBilinear(thrice, thrice, quant=type_of(x).quant), x)


def weights_over_an_operand(m):
    x = m.add(ops.Permute((0, 2, 3, 1)), m.x(2, 8, 1, 12))
    x = m.conv(x, 8, (1, 1), (1, 3), (0, 0, 1, 1), groups=8)
    x = m.add(ops.Table((ops.Step("silu"),), m.quant(1)), m.add(ops.Reshape((2, 5, 8)), x))
    product = m.add(ops.MatMul(quant=m.quant(20)), m.x(2, 12, 8), m.x(2, 8, 12))
    return m.add(ops.ArgMax(2), product), x, m.add(ops.Permute((0, 2, 1)), product)


def rescale_of_parts(m):
    corners = ops.Sampling(16, 7, 0, 15)
    return at_fault(m).add(ops.ResizeBilinear(corners, corners, quant=m.quant()), m.x(1, 8, 8, 2))


def product_of_slice(m):
    x = m.x(4, 4, 8)
    left, right = (part(m, x, (first, 0, 0), (2, 4, 8)) for first in (0, 2))
    right = m.add(ops.Permute((0, 2, 1)), right)
    return at_fault(m).add(ops.MatMul(quant=m.quant(20)), left, right)


def reduction_in_place(m):
    x = part(m, m.x(1, 3, 4, 9), (0, 1, 1, 2), (1, 2, 3, 6))
    return at_fault(m).add(ops.ReduceMax((3,)), x)


def lone_element_in_part(m):
    x = part(m, m.x(2), (1,), (1,))
    y = m.add(
        ops.Add(quant=type_of(x).quant), x, m.add(ops.Table((ops.Step("tanh"),), m.quant(1)), x)
    )
    return at_fault(m).add(ops.Concat(0), m.x(1, quant=type_of(x).quant), y)


def maximum_of_column(m):
    column = m.add(ops.Pad(((2, 1), (0, 0)), 0.5), m.x(3, 1))
    return at_fault(m).add(ops.ReduceMax((0,)), column)


def wide_rescale_in_place(m):
    x = part(m, m.x(1, 5, 8), (0, 2, 0), (1, 3, 8))
    return at_fault(m).add(ops.Normalize(1e-5, False, quant=m.quant()), x)


def rescale_of_clipped_codes(m):
    x = m.maximum(m.x(1, 4, 4, 2, quant=Quant(0.02)), (2, 2))
    return at_fault(m).add(ops.Requantize(quant=Quant(1e-4, 0, torch.int16)), x)


def reshaped_rescale(m):
    x = m.add(ops.Normalize(1e-5, False, quant=Quant(0.02)), m.x(5, 1, 3))
    x = m.add(ops.Reshape((5, 3, 1)), x)
    first, second = m.x(5, 1, 1), m.x(1, 3, 1)
    return [at_fault(m).add(ops.Add(quant=m.quant(6)), x, other) for other in (first, second)]


def convolution_of_widened_codes(m):
    x = m.add(
        ops.Requantize(quant=Quant(0.02, 0, torch.int16)), m.x(1, 4, 4, 2, quant=Quant(0.02, 9))
    )
    weights = m.weights(x, 3, 1, 1, 2)
    quant = Quant(2e-4, 0, torch.int16)
    return at_fault(m).add(ops.Conv2d(weights, ops.Window((1, 1)), 1, quant=quant), x)


def split_window_on_slice(m):
    x = part(m, m.x(3, 5, 3, 3), (0, 0, 0, 0), (3, 4, 3, 3))
    return at_fault(m).conv(x, 4, (5, 1), (1, 1), (1, 0, 0, 0))


def multiplied_channels_in_part(m):
    x = m.conv(m.x(1, 3, 4, 3), 6, (3, 2), (1, 2), groups=3)
    return at_fault(m).add(ops.Concat(3), m.x(1, 1, 2, 1, quant=type_of(x).quant), x)


def two_sided_broadcast(m):
    x = m.x(1, 4, 1, 3)
    other = m.x(1, 1, 5, 3, quant=type_of(x).quant)
    flat = m.linear(m.add(ops.Reshape((1, 12)), x), 2)
    return flat, at_fault(m).add(ops.Extremum(True), x, other)


def transpose_of_output(m):
    best = m.add(ops.TopK(1, 2), m.x(2, 4, 3))
    return best, at_fault(m).add(ops.Gather(1), m.x(2, 4, 3), best)


def equal_weights(m):
    x, results = m.x(1, 3, 3, 4), []
    weights, quant = m.weights(x, 4, 1, 1, 4), m.quant(6)
    for step in range(3):
        moved = replace(weights, bias=weights.bias + 3000 * step)
        results.append(m.add(ops.Conv2d(moved, ops.Window((1, 1)), 1, quant=quant), x))
        at_fault(m)
    return results


CASES = {
    residual_addition: U55,
    table_after_transpose: U55,
    transposed_table_in_part: "ethos-u65-256",
    table_between_tables: U85,
    slice_of_narrowed_sums: "ethos-u65-512",
    rescale_of_parts: U55,
    product_of_slice: U55,
    reduction_in_place: U85,
    lone_element_in_part: U85,
    maximum_of_column: U55,
    wide_rescale_in_place: U55,
    rescale_of_clipped_codes: U85,
    reshaped_rescale: U55,
    convolution_of_widened_codes: U85,
    split_window_on_slice: U85,
    multiplied_channels_in_part: U55,
    two_sided_broadcast: U55,
    transpose_of_output: U85,
    equal_weights: U85,
}


def graph_of(*cases):
    m, outputs = Maker(torch.int8), []
    for case in cases:
        m.b.origin = Origin("before")
        result = case(m)
        outputs += result if isinstance(result, tuple | list) else [result]
    return m.finish(outputs)


def compile_as_it_is(graph, target, check=True):
    """Without the passes, which could move the operators apart."""
    spec = arm.EthosUCompileSpec(target)
    job = Job(spec, arm.EthosUPartitioner(spec), False, Options(check=check))
    return build_graph(job, graph, None)


def switch_off(case, monkeypatch):
    if case is residual_addition:
        monkeypatch.setattr(npu_compiler, "repaired", lambda stream: stream)
    elif case is equal_weights:
        monkeypatch.setattr(vela, "tell_weights_apart", lambda program: program)
    else:
        others = [each for each in workarounds.WORKAROUNDS if each.__name__ != case.__name__]
        monkeypatch.setattr(workarounds, "WORKAROUNDS", others)


def test_each_workaround_has_a_case():
    assert {each.__name__ for each in workarounds.WORKAROUNDS} < {case.__name__ for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_fault_is_refused_with_its_layer(case, monkeypatch):
    switch_off(case, monkeypatch)
    with pytest.raises(
        UnsupportedError, match=r"Vela (compiles it wrongly|failed|dropped)"
    ) as refusal:
        compile_as_it_is(graph_of(case), CASES[case])
    assert refusal.value.origin.layer == "faulty"


@pytest.mark.parametrize("target", [U55, "ethos-u65-512", U85])
def test_the_workarounds_give_the_references_bits(target):
    build = compile_as_it_is(graph_of(*CASES), target)
    samples = random_buffers(build.graph, 4)
    torch.testing.assert_close(
        build.execute(samples, "npu"), build.execute(samples), rtol=0, atol=0
    )


def test_a_missing_wait_is_added(monkeypatch):
    checked = compile_as_it_is(graph_of(weights_over_an_operand), U55)
    unchecked = compile_as_it_is(graph_of(weights_over_an_operand), U55, check=False)
    assert unchecked.stages[0].stream == checked.stages[0].stream
    monkeypatch.setattr(repair, "missing_waits", lambda operations, hardware: ())
    with pytest.raises(UnsupportedError, match="a wait is missing"):
        compile_as_it_is(graph_of(weights_over_an_operand), U55)


def test_without_the_check_a_fault_reaches_the_build(monkeypatch):
    switch_off(residual_addition, monkeypatch)
    build = arm.compile_graph(graph_of(residual_addition), target=U55, check=False)
    samples = random_buffers(build.graph, 1)
    assert not torch.equal(build.execute(samples, "npu")[0][0], build.execute(samples)[0][0])


def test_with_allow_cpu_a_layer_that_vela_gets_wrong_runs_there(monkeypatch):
    switch_off(residual_addition, monkeypatch)
    build = arm.compile_graph(graph_of(residual_addition), target=U55, allow_cpu=True)
    (moved,) = build.report.cpu_operators
    assert moved.layer == "faulty" and "Vela compiles it wrongly" in moved.reason
    samples = random_buffers(build.graph, 1)
    assert torch.equal(build.execute(samples, "npu")[0][0], build.execute(samples)[0][0])


def test_operands_keep_their_multipliers_in_either_order():
    m = Maker(torch.int8)
    fine, coarse = Quant(0.01, 3), Quant(0.04, -7)
    outputs = [
        m.add(ops.Add(alpha, quant=m.quant(6)), m.x(*first, quant=a), m.x(*second, quant=b))
        for alpha in (1.0, -1.0)
        for first, second in (((3, 4), (1, 4)), ((1, 4), (3, 4)), ((1, 1), (3, 4)))
        for a, b in ((fine, coarse), (coarse, fine), (fine, fine))
    ]
    build = arm.compile_graph(m.finish(outputs), target=U55, check=False)
    samples = random_buffers(build.graph, 3)
    torch.testing.assert_close(
        build.execute(samples, "npu"), build.execute(samples), rtol=0, atol=0
    )
