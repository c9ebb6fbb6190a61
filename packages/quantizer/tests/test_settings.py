"""The setters, seen in the types of the imported graph."""

import pytest
import torch
from torch import nn

from smidgen.ir import SmidgenError, ops, origin_of, type_of
from smidgen.quantizer import (
    Quantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
    get_weight_only_quantization_config,
    import_model,
)
from smidgen_testing.models import Model, draw, eager, of, snr_db, trained

INT8 = get_symmetric_quantization_config()
INT16 = get_symmetric_a16w8_quantization_config()


@pytest.fixture(scope="module")
def program():
    blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())])
    model = Model(
        lambda m, x: m.head(m.middle(m.blocks[0](x))),
        blocks=blocks,
        middle=nn.Linear(8, 8),
        head=nn.Linear(8, 4),
    )
    return torch.export.export(trained(model), (torch.randn(2, 8),))


def imported(program, quantizer):
    return import_model(program, calibration=torch.randn(8, 8), quantizer=quantizer).graph


def widths(program, quantizer):
    """The bits of the input, and then of each linear layer's result."""
    graph = imported(program, quantizer)
    nodes = [*graph.inputs, *(node for node, _ in graph.ops(ops.Linear))]
    return [8 * type_of(node).dtype.itemsize for node in nodes]


@pytest.mark.parametrize(
    ("configure", "expected"),
    [
        (lambda q: q, [8, 8, 8, 8]),
        (lambda q: q.set_global(INT16), [16, 16, 16, 16]),
        (lambda q: q.set_module_name("middle", INT16), [8, 16, 16, 8]),
        (lambda q: q.set_module_name("blocks", INT16), [16, 16, 8, 8]),
        (lambda q: q.set_module_name("head", INT8).set_global(INT16), [16, 16, 8, 8]),
        (
            lambda q: q.set_module_type(nn.Linear, INT16).set_module_name("head", INT8),
            [16, 16, 16, 8],
        ),
        (lambda q: q.set_module_name("head", INT8).set_module_type(nn.Linear, INT16), [16] * 4),
        (lambda q: q.set_global(INT16).set_io(INT8), [8, 16, 16, 8]),
        (lambda q: q.set_module_name("blocks.0.1", INT16), [16, 16, 8, 8]),
    ],
)
def test_the_most_recent_specific_setter_wins(program, configure, expected):
    assert widths(program, configure(Quantizer())) == expected


def test_a_name_that_matches_nothing_is_an_error(program):
    with pytest.raises(SmidgenError, match=r"'midle'.*matches no layer(.|\n)*'middle'"):
        imported(program, Quantizer().set_module_name("midle", INT16))


@pytest.mark.parametrize(
    ("configure", "expected"),
    [
        (lambda q: q.set_module_name("middle", None), [8, 8, 32, 8]),
        (lambda q: q.set_module_name("blocks", None), [32, 32, 8, 8]),
        (lambda q: q.set_global(None).set_module_name("middle", INT8), [32, 32, 8, 32]),
        (lambda q: q.set_global(None).set_io(INT8), [8, 32, 32, 32]),
        (lambda q: q.set_io(None), [32, 8, 8, 8]),
    ],
)
def test_none_means_float(program, configure, expected):
    assert widths(program, configure(Quantizer())) == expected


@pytest.mark.parametrize(("io", "stored"), [(None, torch.float32), (INT8, torch.int8)])
@pytest.mark.parametrize("layers", [None, INT8])
def test_the_outputs_have_the_type_that_is_set(program, io, stored, layers):
    graph = imported(program, Quantizer().set_global(layers).set_io(io))
    assert type_of(graph.outputs[0]).dtype == stored


def test_float_layers_may_keep_int8_weights_and_need_no_samples(program):
    quantizer = Quantizer().set_global(get_weight_only_quantization_config())
    graph, x = import_model(program, quantizer=quantizer).graph, torch.randn(2, 8)
    kinds = {(type_of(node).dtype, op.weights.values.dtype) for node, op in graph.ops(ops.Linear)}
    assert kinds == {(torch.float32, torch.int8)}
    assert 35 < snr_db([program.module()(x).detach()], [graph(x)]) < 80


def test_weights_per_tensor(program):
    config = get_symmetric_quantization_config(is_per_channel=False)
    graph = imported(program, Quantizer().set_module_name("head", config))
    scales = {origin_of(n).layer: op.weights.scales.unique() for n, op in graph.ops(ops.Linear)}
    assert (len(scales["head"]), len(scales["middle"])) == (1, 8)


def test_a_table_covers_codes_that_the_limits_leave_out():
    model, samples = of(torch.sigmoid), draw([(1, 256)], 4)
    quantizer = Quantizer().set_global(get_symmetric_quantization_config(act_qmin=-127))
    graph = import_model(model, samples[0], calibration=samples, quantizer=quantizer).graph
    assert snr_db([eager(model, x) for x in samples], [graph(*x) for x in samples]) > 40
    (codes,) = graph.execute([torch.arange(-128, 128).to(torch.int8)[None]])
    assert codes.min() >= -127
    assert (codes.int().diff() >= 0).all()


def test_a_streamed_state_leaves_as_it_enters():
    model = Model(lambda m, x, h, c: m.lstm(x, (h, c))[1], lstm=nn.LSTM(3, 4, 2)).eval()
    samples = draw([(2, 1, 3), (2, 1, 4), (2, 1, 4)], 3)
    graph = import_model(model, samples[0], calibration=samples).graph
    assert [*map(type_of, graph.inputs[1:])] == [*map(type_of, graph.outputs)]
    assert type_of(graph.outputs[1]).dtype == torch.int16


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Quantizer().set_global("int8"),
        lambda: Quantizer().set_module_type(nn.ReLU(), INT8),
        lambda: Quantizer().set_custom_op(torch.relu),
        lambda: get_symmetric_quantization_config(is_dynamic=True),
        lambda: get_symmetric_quantization_config(act_qmax=255),
    ],
)
def test_mistaken_settings_are_refused(mistake):
    with pytest.raises(SmidgenError):
        mistake()
