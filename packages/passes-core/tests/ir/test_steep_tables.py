"""int16 functions where they are too steep for one table."""

import pytest
import torch

from smidgen.ir import Quant, TensorType, ops, verify
from smidgen.ir.ops import Step
from smidgen.ir.ops.table import evaluate, table
from smidgen.ir.steep_tables import correct_steep_tables
from smidgen_testing.typed_ops import STEEP_FUNCTIONS, Maker, steep_graph

CODES = torch.arange(-32768, 32768).short()


@pytest.mark.parametrize(("steps", "reach", "output_reach"), STEEP_FUNCTIONS)
def test_every_result_is_that_of_an_input_within_two_steps(steps, reach, output_reach):
    source, quant = (Quant.covering(0, each, torch.int16) for each in (reach, output_reach))
    graph = steep_graph(len(CODES), [(steps, reach, output_reach)])
    verify(graph)
    x = source.dequantize(CODES)
    around = torch.stack([evaluate(steps, x + by * source.scale) for by in range(-2, 3)])
    defined = ~around[2].isnan()
    around = quant.quantize(around.where(~around.isnan(), around[2])).long()
    (found,) = graph.execute([CODES])
    assert (found >= around.amin(0) - 3)[defined].all()
    assert (found <= around.amax(0) + 3)[defined].all()
    assert len(graph.ops(ops.Table)) > 1


@pytest.mark.parametrize(
    ("function", "source"),
    [
        ("sigmoid", Quant.covering(0, 16, torch.int16)),
        ("tanh", Quant.covering(0, 16, torch.int16)),
        ("floor", Quant.covering(0, 16, torch.int16)),
        ("sqrt", Quant.covering(0, 1)),
    ],
)
def test_a_table_that_needs_no_help_or_is_beyond_it_stays_alone(function, source):
    m = Maker(torch.int16)
    x = m.input(TensorType.of((4,), source))
    graph = m.finish([table(m.b, x, [Step(function)], Quant.covering(0, 16, torch.int16))])
    correct_steep_tables(graph)
    assert len(graph.ops(ops.Table)) == 1
