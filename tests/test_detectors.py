"""Non-maximum suppression from PyTorch, TFLite and ONNX, against independent results."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from smidgen import arm, cortex_m
from smidgen.artifacts import load
from smidgen.artifacts.accuracy import AccuracyWarning
from smidgen.detection import non_max_suppression
from smidgen.errors import AccuracyError, SmidgenError
from smidgen.ir import ops, type_of
from smidgen.quantizer.check.boxes import _margin_db
from smidgen_testing.builds import Command
from smidgen_testing.detectors import onnx_detector, tflite_detector
from smidgen_testing.model_files import assert_close, loaded, run_in_onnxruntime
from smidgen_testing.tflite_files import run_in_litert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def overlap(a, b):
    sides = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
    shared = max(next(sides), 0) * max(next(sides), 0)
    return shared / (sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - shared)


@pytest.mark.parametrize(("best_only", "across"), list(itertools.product((False, True), repeat=2)))
@pytest.mark.parametrize("box_format", ["corners", "centers", "offsets", "linear offsets"])
def test_the_function_against_a_plain_loop(box_format, best_only, across):
    torch.manual_seed(0)
    raw, scores, anchors = torch.rand(60, 4) + 0.2, torch.rand(60, 4), torch.rand(60, 4) + 0.2
    center, size = raw.chunk(2, 1)
    if "offsets" in box_format:
        center = anchors[:, :2] + center * 0.1 * anchors[:, 2:]
        size = anchors[:, 2:] * ((size * 0.6).exp() if box_format == "offsets" else size * 0.6)
    corners, kept = torch.cat([center - size / 2, center + size / 2], 1), []
    for box, kind in sorted(
        itertools.product(range(60), range(3)), key=lambda x: -scores[x[0], x[1] + 1]
    ):
        own = scores[box, 1:]
        rivals = [corners[other] for other, its in kept if across or its == kind]
        is_candidate = own[kind] > 0.6 and (kind == own.argmax() or not best_only)
        if is_candidate and all(overlap(corners[box], other) <= 0.3 for other in rivals):
            kept.append((box, kind))
    found = non_max_suppression(
        (corners if box_format == "corners" else raw)[None],
        scores[None],
        max_detections=80,
        score_threshold=0.6,
        iou_threshold=0.3,
        box_format=box_format,
        anchors=anchors if "offsets" in box_format else None,
        variances=(0.1, 0.6),
        background=True,
        best_class_only=best_only,
        across_classes=across,
    )
    count, (indices, classes) = len(kept), torch.tensor(kept).T
    assert found.count.tolist() == [count] and 3 < count < 80
    wanted = corners[indices], scores[indices, classes + 1], classes, indices
    torch.testing.assert_close([x[0, :count] for x in found[:4]], list(wanted))
    assert not any(x[0, count:].any() for x in found[:4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(1, 4, 6)}, "the boxes have the shape"),
        ({"max_detections": 0}, "max_detections is 0"),
        ({"max_detections": 10**5}, "limits are 16,384"),
        ({"iou_threshold": 45}, "45 for overlaps"),
        ({"anchors": torch.zeros(6, 4)}, "'corners', with anchors"),
        ({"anchors": torch.zeros(5, 4), "box_format": "offsets"}, "anchors have the shape"),
        ({"background": True}, "the boxes have the shape"),
    ],
)
def test_wrong_arguments(change, message):
    given = {"boxes": torch.zeros(1, 6, 4), "scores": torch.zeros(1, 6)}
    with pytest.raises(SmidgenError, match=message):
        non_max_suppression(**given | {"max_detections": 3, "score_threshold": 0.5} | change)


class Detector(nn.Module):
    """It finds the bright cells of a grid, and has a keypoint for each."""

    def __init__(self, threshold=0.6):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.threshold = nn.Conv2d(1, 8, 4, 4), threshold
        self.head.weight.data[4:6] = torch.tensor([0.4, -0.4]).reshape(2, 1, 1, 1)
        centers = torch.cartesian_prod(*[torch.arange(4) / 4 + 0.125] * 2)
        self.register_buffer("anchors", torch.cat([centers, torch.full((16, 2), 0.3)], 1))

    def forward(self, image):
        cells = self.head(image).flatten(2).transpose(1, 2)
        found = non_max_suppression(
            cells[..., :4],
            cells[..., 4:6].sigmoid(),
            max_detections=6,
            score_threshold=self.threshold,
            box_format="offsets",
            anchors=self.anchors,
            variances=(0.1, 0.2),
        )
        return found, cells[..., 6:].take_along_dim(found.indices[..., None], 1)


def images(count):
    generator = torch.Generator().manual_seed(count)
    cells = torch.randn(count, 1, 4, 4, generator=generator)
    cells = (cells * (cells.abs() > 1.3) / 3).repeat_interleave(4, 2).repeat_interleave(4, 3)
    return cells + 0.02 * torch.randn(cells.shape, generator=generator)


@pytest.mark.needs("qemu-system-arm", "arm-none-eabi-gcc", "ethosu.vela")
def test_a_detector_decodes_its_codes_on_the_core():
    model, x = Detector().eval(), images(32)
    options = {"calibration": x, "precision": "int8", "check": False}
    core = cortex_m.compile(model, (x[:1],), target="cortex-m0plus", **options)
    ((node, _),) = core.graph.ops(ops.NonMaxSuppression)
    assert [type_of(x).dtype for x in node.args] == [torch.int8, torch.int8, torch.int16]
    (found, _), (wanted, _) = core.run(x, on="qemu"), model(x)
    assert torch.equal(found.count, wanted.count) and found.count.sum() > 50
    torch.testing.assert_close(found.boxes.sum(1), wanted.boxes.sum(1), atol=0.02, rtol=0)
    with pytest.raises(SmidgenError, match="allow_cpu"):
        arm.compile(model, (x[:1],), target="ethos-u55-128", **options)
    npu = arm.compile(model, (x[:1],), target="ethos-u55-128", allow_cpu=True, **options)
    torch.testing.assert_close(npu.run(x[:4], on="npu")[0].boxes, found.boxes[:4], atol=0, rtol=0)


def test_a_saved_program_compiles(tmp_path, capfd):
    program = torch.export.export(Detector().eval(), (images(1),))
    torch.export.save(program, tmp_path / "model.pt2")
    options = "-t", "cortex-m4", "--precision", "float32", "--no-measure", "-o", tmp_path / "out"
    Command(capfd)("compile", tmp_path / "model.pt2", *options)
    assert load(tmp_path / "out").run(images(3))[0].count.sum() > 3
    assert "top:" not in Command(capfd)("run", tmp_path / "out").out  # its scores are no classes


def detector_inputs(seed, classes=4):
    random = np.random.default_rng(seed)
    return [random.normal(size=(1, 40, 4)).astype("f4"), random.random((1, 40, classes), "f4")]


def run(build, inputs):
    return [y.numpy() for y in build.run(*map(torch.from_numpy, inputs), on="host")]


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "uint8"])
@pytest.mark.parametrize(
    "options",
    [{}, {"nms_score_threshold": 0.97}, {"use_regular_nms": True, "detections_per_class": 2}],
    ids=["fast", "few", "regular"],
)
def test_tflite_gives_litert_s_boxes(options, quantized):
    content = tflite_detector(quantized=quantized, **options)
    build = cortex_m.compile(loaded(content), **({} if quantized else {"precision": "float32"}))
    for inputs in map(detector_inputs, range(4)):
        found, wanted = run(build, inputs), run_in_litert(content, inputs)
        count = int(wanted[3][0])
        assert found[3] == count
        assert_close([found[2][:, :count]], [wanted[2][:, :count]])
        if quantized and "use_regular_nms" in options:  # LiteRT orders equal scores by class
            count = int((wanted[2] > wanted[2][0, count - 1]).sum())
            order = np.lexsort((found[1][0], -found[2][0]))
            found = [x[:, order] for x in found[:2]]
        assert_close([x[:, :count] for x in found[:2]], [x[:, :count] for x in wanted[:2]])


BEHIND = {
    "nothing": ("", "selected"),
    "torchvision": (
        """column = Gather<axis = 1>(selected, at2) all = Squeeze(column, one)
        keep = Slice(all, zero, three, zero) kept = Gather<axis = 1>(boxes, keep)""",
        "kept",
    ),
    "coordinates": (
        """pair = Gather<axis = 1>(selected, at02) kept = GatherND(boxes, pair)
        score = GatherND(by_class, selected) wide = Unsqueeze(score, one)
        label = Gather<axis = 1>(selected, one) real = Cast<to = 1>(label)
        rows = Concat<axis = 1>(kept, wide, real)""",
        "rows",
    ),
    "pytorch's indexing": (
        """box = Gather<axis = 1>(selected, third) flat = Flatten<axis = 2>(boxes)
        rows = Gather(flat, box) length = Shape(box) width = Shape<start = 2>(boxes)
        shape = Concat<axis = 0>(length, width) kept = Reshape(rows, shape)""",
        "kept",
    ),
    "arithmetic": (
        """image = Gather<axis = 1>(selected, first) box = Gather<axis = 1>(selected, third)
        start = Mul(image, forty) place = Add(start, box)
        flat = Flatten<axis = 2>(boxes) kept = Gather(flat, place)""",
        "kept",
    ),
}


@pytest.mark.parametrize("behind", BEHIND)
def test_onnx_gives_the_runtimes_rows_and_their_count(behind):
    file = onnx_detector(*BEHIND[behind])
    build = cortex_m.compile(loaded(file), precision="float32")
    ((node, _),) = build.graph.ops(ops.NonMaxSuppression)
    assert len(node.args) == 3, "it has the anchors, and decodes only the boxes that pass"
    for seed, scale in enumerate((1.0, 0.72, 0.1)):  # many, few and no boxes
        offsets, scores = detector_inputs(seed)
        (found, count), (wanted,) = (
            run(build, [offsets, scores * scale]),
            run_in_onnxruntime(file, [offsets, scores * scale]),
        )
        axis = int(behind == "torchvision")
        assert count == wanted.shape[axis]
        assert_close([found.take(range(count[0]), axis)], [wanted])


@pytest.mark.parametrize(
    "layers",
    [
        "y = Shape(selected)",
        "y = Concat<axis = 0>(selected, selected)",
        "y = Gather(selected, first)",
        "y = Slice(selected, one, three, zero)",
        "real = Cast<to = 1>(selected) y = ReduceMax(real, zero)",
        "back = Neg(one) far = Mul(back, forty) y = Slice(selected, back, far, zero, back)",
        "length = Shape<end = 1>(selected) y = Mul(selected, length)",
        "top = Slice(selected, zero, three, zero) y = Gather(top, first)",
    ],
)
def test_onnx_layers_that_depend_on_the_count_are_refused(layers):
    with pytest.raises(SmidgenError, match="how many boxes are kept"):
        loaded(onnx_detector(layers, "y"))


def test_an_onnx_model_that_returns_the_length_of_its_list_gets_the_count():
    file, (offsets, scores) = onnx_detector("y = Shape<end = 1>(selected)", "y"), detector_inputs(1)
    inputs = [offsets, scores * 0.72]
    found = run(cortex_m.compile(loaded(file), precision="float32"), inputs)
    assert found[0] == run_in_onnxruntime(file, inputs)[0] < 20


class Suppressing(nn.Module):
    def forward(self, boxes, scores):
        options = {"max_detections": 4, "score_threshold": 0.1, "box_format": "offsets"}
        return non_max_suppression(boxes, scores, anchors=torch.ones(300, 4), **options).count


@pytest.mark.needs("qemu-system-arm", "arm-none-eabi-gcc")
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4"])
def test_a_frame_full_of_candidates_keeps_to_the_worst_case(target):
    """The scores rise, and all boxes are the same, so all but one are dropped."""
    inputs = torch.full((1, 300, 4), 0.3), torch.linspace(0.2, 0.9, 300)[None]
    options = {"target": target, "precision": "float32", "constant_time": True}
    build = cortex_m.compile(Suppressing().eval(), inputs, **options)
    report, instructions = build.report, build.measure([build.graph.encode(inputs)]).instructions
    assert 5 * report.cycles < instructions < report.worst_cycles / 1.3
    assert "also with constant_time" in str(report.notes)


class ClassesApart(Detector):
    """As torchvision's `batched_nms` and YOLO's exporters keep the classes apart."""

    def forward(self, image):
        cells = self.head(image).flatten(2).transpose(1, 2)
        centers = self.anchors[:, :2] + 0.03 * cells[..., :2]
        boxes, scores = torch.cat([centers - 0.2, centers + 0.2], 2), cells[..., 4:6].sigmoid()
        apart = boxes + scores.argmax(2, keepdim=True).float() * 4096
        options = {"max_detections": 6, "score_threshold": 0.6, "iou_threshold": 0.1}
        return non_max_suppression(apart, scores.amax(2), **options).count


@pytest.mark.parametrize("in_core_aten", [False, True])
def test_boxes_that_are_moved_apart_by_class_stay_in_float(in_core_aten):
    model, x = ClassesApart().eval(), images(32)
    given = torch.export.export(model, (x[:1],)).run_decompositions() if in_core_aten else model
    build = cortex_m.compile(given, (x[:1],), calibration=x, precision="int8", check=False)
    assert (build.run(x) == model(x)).float().mean() > 0.9


class OwnDecoding(Detector):
    """It decodes all boxes itself, and then does `more` to them."""

    def __init__(self, more):
        super().__init__()
        self.more = more

    def forward(self, image):
        cells = self.head(image).flatten(2).transpose(1, 2)
        offsets = cells[..., :4]
        center = self.anchors[:, :2] + offsets[..., :2] * 0.1 * self.anchors[:, 2:]
        half = (offsets[..., 2:] / 5).exp() * self.anchors[:, 2:] / 2
        boxes = self.more(torch.cat([center - half, center + half], 2))
        scores = cells[..., 4:6].sigmoid()
        return non_max_suppression(boxes, scores, max_detections=6, score_threshold=0.6)


@pytest.mark.parametrize(
    ("more", "is_lazy"),
    [(lambda x: x * 96, True), (lambda x: x.clamp(-50, 50), False), (lambda x: x * x, False)],
)
def test_a_model_s_own_decoding_moves_into_the_op_if_it_is_the_same(more, is_lazy):
    model, x = OwnDecoding(more).eval(), images(8)
    build = cortex_m.compile(model, (x[:1],), calibration=x, precision="float32")
    ((node, _),) = build.graph.ops(ops.NonMaxSuppression)
    assert len(node.args) == 2 + is_lazy
    torch.testing.assert_close(tuple(build.run(x)), tuple(model(x)), atol=1e-4, rtol=1e-5)


def test_the_check_matches_boxes_whatever_their_order():
    """Most scores are 1 within int8, so their order is the anchors' and not the model's."""
    model, x = Detector().eval(), images(64) * 3
    build = cortex_m.compile(model, (x[:1],), calibration=x)
    assert not torch.equal(build.run(x)[0].indices, model(x)[0].indices)
    accuracy = build.report.accuracy
    assert not accuracy.poor and accuracy.outputs[0].agreement == 1
    assert not (accuracy.widening and accuracy.widening.layers)


@pytest.mark.parametrize("boxes", [20, 100])
def test_a_tenth_of_the_boxes_may_differ(boxes):
    assert _margin_db(boxes, boxes // 10) == 0 > _margin_db(boxes, boxes // 10 + 1)


def test_the_check_sees_lost_and_misplaced_boxes():
    model, x = Detector().eval(), images(64)
    options = {"validation": x, "precision": "int8"}
    with pytest.warns(AccuracyWarning, match="boxes (of class . )?differ"):
        cortex_m.compile(model, (x[:1],), calibration=x.clamp(min=-0.03), **options)
    model.head.bias.data[6] = 2000  # it shares a quantization with the offsets and the scores
    with pytest.warns(AccuracyWarning):
        cortex_m.compile(model, (x[:1],), calibration=x, **options)
    build = cortex_m.compile(model, (x[:1],), calibration=x)
    assert (build.run(x)[0].count == model(x)[0].count).float().mean() > 0.95


def test_samples_without_a_detection_do_not_blind_the_build():
    model, x = Detector(threshold=0.8).eval(), images(64)
    assert not model(x / 20)[0].count.any()
    build = cortex_m.compile(model, (x[:1],), calibration=x / 20)
    assert torch.equal(build.run(x)[0].count, model(x)[0].count)
    with pytest.raises(AccuracyError, match="no sample has a detection"):
        cortex_m.compile(model, (x[:1],), calibration=x / 20, ram_budget=900)
