"""Samples that run together give what each gives alone."""

import pytest
import torch

from smidgen.errors import SmidgenError
from smidgen.ir import Builder, TensorType, ops, type_of
from smidgen.ir.ops.custom import Operand
from smidgen.ir.together import execute_each
from smidgen_testing.graphs import SIGNED, conv, imported_conv, random_buffers


def assert_same_as_alone(graph, samples):
    for buffers, found in zip(samples, execute_each(graph, samples), strict=True):
        torch.testing.assert_close(found, graph.execute(buffers), rtol=0, atol=0)
        assert all(output.is_contiguous() for output in found)


@pytest.mark.parametrize("count", [0, 1, 2, 65])
def test_any_number_of_samples_with_a_constant_among_the_outputs(count):
    b = Builder()
    x = b.input("x", TensorType.of((1, 4, 5, 6), SIGNED))
    y = imported_conv(b, imported_conv(b, x, 4, (3, 3), padding=1, groups=4), 3)
    constant = b.add(ops.Constant(torch.arange(6.0)))
    graph = b.finish(y, constant, x)
    assert_same_as_alone(graph, [random_buffers(graph) for _ in range(count)])


def test_an_op_that_looks_at_its_data_runs_and_refuses_as_it_does_alone():
    b = Builder()
    indices = b.input("indices", TensorType((3,), torch.int32))
    graph = b.finish(b.add(ops.Embedding(torch.randn(5, 2)), indices))
    samples = [[torch.randint(5, (3,), dtype=torch.int32)] for _ in range(4)]
    assert_same_as_alone(graph, samples)
    samples[2][0][1] = 5
    with pytest.raises(SmidgenError):
        execute_each(graph, samples)


def test_a_custom_op_gets_one_sample_at_a_time():
    @torch.library.custom_op("smidgen_tests::doubled_alone", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_vmap(lambda _, axes, x: (3 * x, axes[0]))
    b = Builder()
    x = conv(b, b.input("x", TensorType.of((1, 2, 2, 3), SIGNED)), 4)
    overload = torch.ops.smidgen_tests.doubled_alone.default
    graph = b.finish(
        b.add(ops.Custom(overload, (("x", Operand(0)),), (type_of(x),), type_of(x)), x)
    )
    assert_same_as_alone(graph, [random_buffers(graph) for _ in range(3)])
