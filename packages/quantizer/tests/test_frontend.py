"""Models as people bring them: what imports, what is refused, and what the check says."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from smidgen.artifacts.accuracy import AccuracyWarning
from smidgen.ir import Quant, SmidgenError, ops, type_of
from smidgen.quantizer import Quantizer, import_model
from smidgen_testing.models import Model, draw, eager, of, snr_db, trained


def check(model, samples, **options):
    """The imported graph, and its ratio to eager PyTorch."""
    graph = import_model(model, samples[0], calibration=samples, **options).graph
    return graph, snr_db([eager(model, x) for x in samples], [graph(*x) for x in samples])


def test_the_model_and_the_samples_are_not_changed():
    model = trained(nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)))
    samples = draw([(1, 2, 3, 3)], 2)
    program = torch.export.export(model, (samples[0][0].clone(),))
    before = copy.deepcopy((model.state_dict(), program.state_dict, samples, str(program.graph)))
    for source in (model, program, program.module()):
        import_model(source, samples[0], calibration=samples)
    torch.testing.assert_close((model.state_dict(), program.state_dict, samples), before[:3])
    assert str(program.graph) == before[3]


def test_dynamic_shapes_take_the_examples_sizes():
    model = Model(lambda m, x: m.fc(x.view(x.shape[0], -1)), fc=nn.Linear(6, 3))
    program = torch.export.export(
        model, (torch.randn(4, 2, 3),), dynamic_shapes=(({0: torch.export.Dim("n")},),)
    )
    samples = draw([(1, 2, 3)], 8)
    graph = import_model(program, samples[0], calibration=samples).graph
    assert type_of(graph.outputs[0]).shape == (1, 3)
    assert "Dynamic shapes" in graph.notes[0]
    assert snr_db([eager(model, x) for x in samples], [graph(*x) for x in samples]) > 30


def test_keywords_numbers_and_strides():
    class Scaled(nn.Module):
        def forward(self, x, factor, *, y):
            return x * factor - y

    x, y = torch.randn(2, 1, 3, 2, 2)
    graph = import_model(
        torch.export.export(Scaled(), (x, 3), {"y": y}), calibration=[(x, y)]
    ).graph
    found = graph(x.contiguous(memory_format=torch.channels_last), 3, y=y)
    assert snr_db([x * 3 - y], [found]) > 30
    with pytest.raises(SmidgenError, match="is 4, but the model was compiled for 3"):
        graph(x, 4, y=y)


def test_numpy_examples_and_a_loader_that_reuses_its_buffer():
    buffer = torch.empty(1, 4)
    rows = (buffer.fill_(value) for value in (-3, 1))
    imported = import_model(nn.Linear(4, 2), (X.double().numpy(),), calibration=rows)
    assert imported.samples[0][0][:, 0].tolist() == [-3, 1]


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_row_that_an_added_mask_hides_entirely(fill):
    model = of(lambda x, hidden: (x + hidden * fill).softmax(-1))
    assert check(model, [(X, torch.tensor([[True] * 4, [True, False] * 2]))])[1] > 35


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[0]])
def test_a_write_shows_through_an_idle_dropout(part):
    def function(x):
        y = x * 3
        same = F.dropout(y, training=False)
        part(y).neg_()
        return same + x

    assert check(of(function), [(X,)])[1] > 30


def test_an_instance_norm_in_core_aten():
    model, samples = trained(nn.InstanceNorm2d(3, affine=True)), draw([(2, 3, 4, 4)], 1)
    program = torch.export.export(model, samples[0]).run_decompositions()
    graph = import_model(program, quantized=False).graph
    torch.testing.assert_close(graph(*samples[0]), eager(model, samples[0]))


@pytest.mark.parametrize("function", [lambda x: (x - 128) / 128, lambda x: (~x).float()])
def test_bytes_that_wrap_are_refused_inside_a_chain_too(function):
    pixels = torch.randint(256, (2, 4), dtype=torch.uint8)
    with pytest.raises(SmidgenError, match="computes in uint8"):
        import_model(of(function), (pixels,), calibration=pixels)


class Remembering(nn.Module):
    def __init__(self, start, *, reads):
        super().__init__()
        self.last, self.reads = start, reads

    def forward(self, x):
        self.last = x + self.last if self.reads and self.last is not None else x.tanh()
        return self.last


def test_state_that_starts_as_none_is_refused_if_it_is_read():
    model = nn.Sequential(Remembering(None, reads=True))
    with pytest.raises(SmidgenError, match=r"layer '0'.*self\.last.*keeps no state"):
        import_model(model, (X,), calibration=X)
    assert model[0].last is None


@pytest.mark.parametrize("reads", [False, True])
def test_a_tensor_attribute_is_state_if_it_is_read(reads):
    model = nn.Sequential(Remembering(start := torch.zeros(2, 4), reads=reads))
    graph = import_model(model, (X,), calibration=[X, -X]).graph
    assert len(graph.signature.state) == reads
    assert model[0].last is start


def test_a_chain_of_functions_is_one_table_and_a_factor_is_free():
    graph, _ = check(of(lambda x: (x.abs() + 1).log().clamp(max=1).neg()), draw([(32,)], 2))
    assert [type(op) for _, op in graph.ops(object) if callable(op)] == [ops.Table]
    graph, _ = check(of(lambda x: x / 8), draw([(32,)], 2))
    assert not graph.ops(ops.Table)


@pytest.mark.parametrize(
    ("weight", "bias", "signal"),
    [(0.0, 1.0, 1.0), (1e-6, 1e6, 1.0), (1.0, 1.0, 0.0), (1e-9, 0.0, 1e-6), (1e6, 0.0, 1e6)],
)
def test_extreme_parameters_and_signals(weight, bias, signal):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4, bias=False))
    model[0].weight.data *= weight
    model[0].bias.data *= bias
    assert check(model, draw([lambda: torch.randn(2, 8) * signal], 4))[1] > 28


def test_a_maximum_far_finer_than_an_input_imports_in_int16():
    x, y = -1 - torch.rand(4, 8), 1e-6 * torch.rand(4, 8)
    graph = import_model(of(torch.maximum), (x, y), calibration=[(x, y)], precision="int16").graph
    assert (graph(x, y) - y).abs().max() < 1e-8


def test_a_difference_finer_than_its_inputs_is_loud():
    x = torch.randn(4, 8)
    imported = import_model(of(torch.sub), (x, x), calibration=[(x, x + 1e-6)])
    with pytest.warns(AccuracyWarning):
        assert imported.check(imported.graph).poor
    assert imported.graph(x, x).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("scale", "offset", "given", "expected"),
    [
        (1, 0, (0, 255), Quant(1.0, 0, torch.uint8)),
        (1 / 255, 0, (0, 1), Quant(1 / 255, 0, torch.uint8)),
        (1 / 64, -2, (-2, 127 / 64), Quant(1 / 64, 128, torch.uint8)),
    ],
)
def test_camera_bytes_are_taken_as_they_are(scale, offset, given, expected):
    pixels = torch.randint(20, 200, (1, 3, 4, 4), dtype=torch.uint8)
    x = pixels * scale + float(offset)
    graph, ratio = check(nn.Conv2d(3, 4, 3), [(x,)], input_dtype="uint8", input_range=given)
    assert type_of(graph.inputs[0]).quant == expected
    assert torch.equal(graph.encode([x])[0], pixels)
    assert ratio > 30


def counting(m, x):
    m.count.add_(1)
    return x + m.count


X = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.BatchNorm1d(4)), {}, r"layer '0'.*training mode"),
        (nn.BatchNorm1d(4, track_running_stats=False).eval(), {}, "no running statistics"),
        (of(lambda x: x[:, :0]), {}, "no elements"),
        (nn.Sequential(nn.Dropout()), {}, "training mode"),
        (Model(counting, count=torch.tensor(0)), {}, "state is float or bool"),
        (of(lambda x: x.sort()[0].cummax(1)[0]), {}, r"aten.sort.*cummax(.|\n)*\.py:\d+"),
        (of(lambda x: x + torch.rand(4)), {}, "rand"),
        (of(lambda x: x[x > 0]), {}, "depends on the data"),
        (of(lambda x: x if x.sum() > 0 else -x), {}, "cannot trace"),
        (of(lambda x: x.long() // 2), {}, "int64|floor_divide"),
        (of(lambda x: F.conv1d(x[None], x[None])), {}, "depend on the model's input"),
        (of(torch.log), {}, "NaN or infinite"),
        (of(lambda x: x.expand(2**13, 2**13, 2, 4) + 1), {}, "above the limit"),
        (nn.Linear(4, 4).state_dict(), {}, "OrderedDict"),
        (nn.ReLU(), {"quantizer": Quantizer}, "pass an instance"),
        (nn.ReLU(), {"calibration": None}, "needs calibration"),
        (nn.ReLU(), {"input_dtype": "uint8"}, "input_range"),
        (nn.ReLU(), {"input_dtype": "uint8", "input_range": (0, 1)}, "outside the input range"),
        (nn.ReLU(), {"input_dtype": "float16"}, "int8 or uint8"),
    ],
)
def test_refusals_name_the_cause(model, options, message):
    with pytest.raises(SmidgenError, match=message):
        import_model(model, (X,), **{"calibration": X, **options})


def test_a_model_made_in_inference_mode_gets_a_remedy_that_works():
    with torch.inference_mode():
        model = nn.Linear(4, 4)
    with pytest.raises(SmidgenError, match="copy.deepcopy"):
        import_model(model, (X,), calibration=X)
    assert check(copy.deepcopy(model), [(X,)])[1] > 30


def test_an_accumulator_never_overflows_silently():
    model = nn.Linear(70_000, 1)
    nn.init.ones_(model.weight)
    with pytest.raises(SmidgenError, match="could overflow"):
        check(model, draw([lambda: torch.rand(1, 70_000)], 1))


def test_the_check_sees_a_broken_pass():
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), draw([(4, 8)], 16)
    imported = import_model(model, samples[0], calibration=samples)
    (good,) = imported.check(imported.graph).outputs
    ((node, table),) = imported.graph.ops(ops.Table)
    node.target = ops.Table((ops.Step("abs"),), table.quant)
    with pytest.warns(AccuracyWarning, match="A pass changed"):
        (bad,) = imported.check(imported.graph).outputs
    assert good.snr_db > 35 > 5 > bad.snr_db


def test_threads_do_not_disturb_each_other():
    def text(model):
        return str(import_model(model, (X,), calibration=[X] * 20).graph)

    models = [nn.Sequential(nn.Linear(4, n), nn.LayerNorm(n)) for n in range(4, 10)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(text, models)) == [text(model) for model in models]


def test_whole_numbers_that_int8_cannot_hold_are_refused():
    counts = torch.tensor([[0, 3, 127]])
    graph, ratio = check(of(lambda n: n.float().sqrt()), [(counts,)])
    assert ratio > 40
    with pytest.raises(SmidgenError, match="outside 0 to 127"):
        graph(counts + 1)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("signal", [1.0, 1e6])
def test_a_state_that_saturated_gates_leave_at_nothing(kind, signal):
    model = kind(4, 2, bias=False)
    nn.init.constant_(model.weight_ih_l0, -8.0 if kind is nn.LSTM else 8.0)
    x = (torch.rand(3, 1, 4) + 0.5) * signal
    graph = import_model(model, (x,), calibration=[x]).graph
    torch.testing.assert_close(graph(x), eager(model, (x,)), atol=1e-4, rtol=0)
