"""Plain PT2E, quantization-aware training, and graphs from other quantizers."""

import io

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as annotations
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from smidgen.aten import import_graph
from smidgen.ir import SmidgenError, ops, type_of
from smidgen.quantizer import Quantizer, get_symmetric_quantization_config, import_model, quantize
from smidgen_testing.models import Model, draw, eager, of, snr_db, trained
from smidgen_testing.operators import CASES

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def converted(model, samples, quantizer):
    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(), quantizer)
    for sample in samples:
        prepared(*sample)
    return convert_pt2e(prepared)


def agreement(a, b, samples):
    return snr_db([eager(a, x) for x in samples], [eager(b, x) for x in samples])


@pytest.mark.parametrize(
    "name",
    [
        "batch norm beside its input",
        "batch norm on shared weights",
        "batch norm across a linear layer",
        "transposed, grouped",
        "cat, relu second",
        "silu and add in place",
        "streaming lstm",
        "causal attention",
    ],
)
def test_plain_pt2e_is_right_and_imports(name):
    model, samples = CASES[name].build()
    graph = converted(model, samples, Quantizer())
    assert agreement(model, graph, samples) > 28
    assert agreement(model, import_graph(graph), samples) > 28


@pytest.mark.parametrize("name", ["linear after flatten", "cat, relu second", "layer norm"])
def test_compiling_directly_gives_the_bits_of_pt2e(name):
    model, samples = CASES[name].build()
    direct = import_model(model, samples[0], calibration=samples).graph
    through = import_model(quantize(model, samples[0], calibration=samples)).graph
    assert agreement(direct, through, samples) == 200


@pytest.mark.parametrize(
    "name", ["layer norm", "group norm", "gru cell", "nearest", "stack and select"]
)
def test_a_dynamic_batch_stays_dynamic_until_the_import(name):
    model, samples = CASES[name].build()
    batches = [
        tuple(torch.cat([x] * count) for x in sample) for count, sample in enumerate(samples, 2)
    ]
    dynamic = torch.export.ShapesCollection()
    for x in batches[0]:
        dynamic[x] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, batches[0], dynamic_shapes=dynamic)
    prepared = prepare_pt2e(program.module(), Quantizer())
    for batch in batches:
        prepared(*batch)
    assert agreement(model, import_model(convert_pt2e(prepared), samples[0]).graph, samples) > 28


def test_a_saved_converted_model_imports():
    model, samples = CASES["gru"].build()
    saved = io.BytesIO()
    torch.export.save(
        torch.export.export(quantize(model, samples[0], calibration=samples), samples[0]), saved
    )
    assert agreement(model, import_model(torch.export.load(saved)).graph, samples) > 28


def test_training_folds_batch_norms_correctly():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3)),
    )
    trained(model).train()
    model[5].weight.data[0] *= -1
    x, y = torch.randn(16, 2, 4, 4), torch.randint(3, (16,))
    quantizer = Quantizer().set_global(get_symmetric_quantization_config(is_qat=True))
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    optimizer, losses = torch.optim.SGD(prepared.parameters(), 0.1), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(prepared(x), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    result = convert_pt2e(prepared)
    with pytest.raises(SmidgenError, match="move_exported_model_to_eval"):
        import_model(result)
    pt2e.move_exported_model_to_eval(result)
    graph = import_model(result).graph
    assert len(graph.ops(ops.Weighted)) == 3
    assert agreement(result, graph, [(x,)]) > 35


class Foreign(annotations.Quantizer):
    """Gives every input and result of some operators an observer of its own."""

    def __init__(self, operators, activation=None, weight=None):
        self.operators = operators
        self.activation = activation or spec(torch.uint8, torch.per_tensor_affine)
        self.weight = weight or spec(torch.int8, torch.per_tensor_symmetric)

    def annotate(self, model):
        for node in model.graph.nodes:
            if any(name in str(node.target) for name in self.operators) and node.op != "get_attr":
                specs = {
                    x: self.weight if x.op == "get_attr" else self.activation
                    for x in node.all_input_nodes[:2]
                }
                node.meta["quantization_annotation"] = annotations.QuantizationAnnotation(
                    specs, self.activation, allow_implicit_sharing=False, _annotated=True
                )
        return model

    def validate(self, model):
        pass


def spec(dtype, scheme, observer=pt2e.MinMaxObserver, **options):
    limits = torch.iinfo(dtype)
    return annotations.QuantizationSpec(dtype, observer, limits.min, limits.max, scheme, **options)


def test_a_cat_of_different_scales_requantizes_each():
    model = of(lambda x, y: torch.cat([x, y], 1))
    samples = draw([(1, 4), lambda: torch.randn(1, 4) * 5 + 3], 8)
    foreign = converted(model, samples, Foreign(["cat"]))
    graph = import_model(foreign).graph
    assert type_of(graph.inputs[0]).quant != type_of(graph.inputs[1]).quant
    assert agreement(foreign, graph, samples) > 45


def test_another_quantizer_can_be_given():
    model, samples = CASES["linear after flatten"].build()
    quantizer = Foreign(["conv2d", "linear"])
    graph = import_model(model, samples[0], calibration=samples, quantizer=quantizer).graph
    assert agreement(model, graph, samples) > 30


@pytest.mark.parametrize(("quantized", "left"), [("linear", "tanh"), ("tanh", "fc")])
def test_what_another_quantizer_leaves_in_float_is_named(quantized, left):
    model, samples = Model(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(4, 4)), draw([(2, 4)], 2)
    graph = import_model(converted(model.eval(), samples, Foreign([quantized]))).graph
    assert graph.notes == [f"The model's quantization leaves '{left}' in float."]
    assert agreement(model, graph, samples) > 30


PER_COLUMN = spec(torch.int8, torch.per_channel_symmetric, pt2e.PerChannelMinMaxObserver, ch_axis=1)
DYNAMIC = spec(torch.int8, torch.per_tensor_affine, pt2e.PlaceholderObserver, is_dynamic=True)


@pytest.mark.parametrize(
    ("quantizer", "reason"),
    [
        (Foreign(["linear", "tanh"], weight=PER_COLUMN), "another axis"),
        (
            Foreign(["linear", "tanh"], weight=spec(torch.uint8, torch.per_tensor_affine)),
            "symmetric",
        ),
        (Foreign(["linear", "tanh"], spec(torch.int16, torch.per_tensor_affine)), "zero point"),
        (Foreign(["linear", "tanh"], DYNAMIC), "statically"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_reason(quantizer, reason):
    model = Model(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(4, 4)).eval()
    model.fc.weight.data += 0.4
    with pytest.raises(SmidgenError, match=reason):
        import_model(converted(model, draw([(2, 4)], 2), quantizer))
