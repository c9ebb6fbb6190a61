"""Four-bit weights, chosen by the flash budget, through both backends' `compile`."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from msgspec import structs
from torch import nn

from smidgen import arm, cortex_m
from smidgen.artifacts import Report
from smidgen.errors import BudgetError
from smidgen.ir import ops
from smidgen.quantizer import Quantizer, get_symmetric_quantization_config
from smidgen_testing.builds import Command
from smidgen_testing.model_files import loaded
from smidgen_testing.models import Model, snr_db
from smidgen_testing.tflite_files import options, run_in_litert, written

pytestmark = pytest.mark.filterwarnings("error::smidgen.artifacts.accuracy.AccuracyWarning")
on_qemu = pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm")

WIDTH = 96
INT4 = 17


@cache
def signals():
    """Rows with an offset that vary mostly along a few directions, as real features do."""
    random = torch.Generator().manual_seed(0)
    mixing = torch.randn(8, WIDTH, generator=random)
    rows = torch.randn(192, 8, generator=random) @ mixing + 1
    return rows + 0.05 * torch.randn(192, WIDTH, generator=random)


@cache
def branches():
    """Two layers of one size, of which `quiet` hardly counts in the result."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("loud", "quiet")}
    return Model(lambda m, x: m.loud(x) + 0.1 * m.quiet(x), **layers).eval()


def compiled(model=None, backend=cortex_m, **given):
    given = {"target": "cortex-m4", "calibration": [signals()[:128]]} | given
    return backend.compile(model or branches(), (signals()[:1],), **given)


@cache
def default():
    return compiled()


def short_by(nbytes):
    return default().report.estimated_flash_bytes - nbytes


def bits(build):
    return {layer.layer: layer.weight_bits for layer in build.report.layers if layer.weight_bits}


def unseen_db(build):
    with torch.no_grad():
        return snr_db(branches()(signals()[128:]), build.run(signals()[128:]))


def figure(text, before):
    return int(re.search(rf"{before}(-?[\d,]*\d)", text)[1].replace(",", ""))


def test_a_build_that_fits_does_not_change():
    build = compiled(flash_budget=short_by(0))
    assert build.files == default().files
    assert build.report.narrowing is None and build.report.flash_shortage is None


@on_qemu
def test_the_layer_that_loses_least_is_narrowed():
    build, sample = compiled(flash_budget=short_by(2500)), signals()[-1:]
    assert bits(build) == {"loud": 8, "quiet": 4}
    assert unseen_db(build) > unseen_db(default()) - 2
    assert torch.equal(build.run(sample, on="qemu"), build.run(sample))
    assert build.measure().flash_bytes <= short_by(2500)
    assert build.report.cycles < 1.2 * default().report.cycles


def test_rounding_beats_the_nearest_codes_on_unseen_samples():
    build = compiled(flash_budget=short_by(7500))
    narrow = get_symmetric_quantization_config(weight_qmin=-7, weight_qmax=7)
    nearest = compiled(quantizer=Quantizer().set_global(narrow), refine=False, min_snr_db=0)
    assert bits(build) == bits(nearest) == {"loud": 4, "quiet": 4}
    assert unseen_db(build) > unseen_db(nearest) + 6
    assert nearest.report.constant_bytes < 0.6 * default().report.constant_bytes


def test_the_report_has_the_layers_and_a_curve():
    report = compiled(flash_budget=short_by(2500)).report
    curve = report.narrowing.curve
    assert [point.layers for point in curve] == [2, 1, 0]
    assert curve[0].snr_db < curve[-1].snr_db
    assert [x.flash_bytes for x in curve if x.is_built] == [report.estimated_flash_bytes]
    assert Report.from_json(report.to_json()) == report
    assert "Gave 'quiet' four-bit weights" in str(report)
    assert 'id="flash-curve"' in report.to_html()


def test_both_ways_out_of_a_refusal_work():
    strict = {"min_snr_db": default().report.accuracy.outputs[0].worst_db - 0.5}
    with pytest.raises(BudgetError, match=r"1 layer in four bits.*cycles\n.*2 layers") as caught:
        compiled(flash_budget=short_by(7500), **strict)
    least, bound = (figure(caught.value.remedy, x) for x in ("budget to ", "min_snr_db="))
    assert compiled(flash_budget=least, **strict).report.estimated_flash_bytes <= least
    assert least < short_by(2500)
    assert compiled(flash_budget=short_by(7500), min_snr_db=bound).report.narrowing


def test_a_refusal_also_names_the_bound_that_keeps_the_speed():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))).eval()
    images = torch.randn(32, 32, 8, 8)

    def report(**given):
        given |= {"calibration": [images], "target": "cortex-m4"}
        return cortex_m.compile(model, (images[:1],), **given).report

    budget = report().estimated_flash_bytes - 8000
    with pytest.raises(BudgetError) as caught:
        report(flash_budget=budget, min_snr_db=30)
    slow, fast = (
        report(flash_budget=budget, min_snr_db=figure(caught.value.remedy, f"{way} min_snr_db="))
        for way in ("that result with", "the faster one with")
    )
    assert len(fast.narrowing.layers) > len(slow.narrowing.layers)
    assert fast.cycles < slow.cycles


def test_a_budget_below_any_build_gives_the_least():
    with pytest.raises(BudgetError, match="no build is smaller") as caught:
        compiled(flash_budget=1000)
    least = figure(caught.value.remedy, "budget to ")
    assert least < 0.6 * short_by(0)
    assert compiled(flash_budget=least).report.estimated_flash_bytes <= least


def test_a_metric_can_forbid_it():
    bound = compiled(metric=snr_db, min_metric=0).report.accuracy.metric - 2
    with pytest.raises(BudgetError, match="min_metric below"):
        compiled(flash_budget=short_by(7500), metric=snr_db, min_metric=bound)


def test_all_layers_are_tried_although_fewer_fail():
    """A count of right answers does not fall steadily either."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
    model = Model(lambda m, x: sum(layer(x) for layer in m.layers), layers=layers).eval()
    judged = {"metric": snr_db, "min_metric": 0, "validation": [signals()[128:]]}
    wide = compiled(model, **judged).report
    narrow = compiled(model, flash_budget=wide.estimated_flash_bytes - 19_000, **judged).report
    assert len(narrow.narrowing.layers) == 5

    def only_the_ends(expected, found):
        return -min(abs(snr_db(expected, found) - x.accuracy.metric) for x in (wide, narrow))

    judged |= {"metric": only_the_ends, "min_metric": -0.01}
    build = compiled(model, flash_budget=wide.estimated_flash_bytes - 10_000, **judged)
    assert len(build.report.narrowing.layers) == 5


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"precision": "int8"}, "leave the precision to Smidgen"),
        ({"calibration": [signals()[:4]]}, "tens of real samples"),
    ],
)
def test_a_refusal_says_what_would_allow_narrowing(given, advice):
    with pytest.raises(BudgetError, match=advice):
        compiled(flash_budget=short_by(7500), **given)


def test_a_layer_that_the_user_names_keeps_its_weights():
    quantizer = Quantizer().set_module_name("quiet", get_symmetric_quantization_config())
    assert bits(compiled(flash_budget=short_by(2500), quantizer=quantizer))["quiet"] == 8


def test_a_chip_is_a_budget():
    shipped = cortex_m.chips.shipped_chip("stm32l4r5")
    chip = structs.replace(shipped, flash=structs.replace(shipped.flash, size=short_by(2500)))
    target = replace(cortex_m.targets.TARGETS[chip.core], chip=chip)
    assert bits(compiled(target=target))["quiet"] == 4


@on_qemu
def test_a_recurrent_layer():
    torch.manual_seed(0)
    model = Model(lambda m, x: m.lstm(x.view(1, 6, 16))[0], lstm=nn.LSTM(16, 48, batch_first=True))
    whole = compiled(model.eval(), target="cortex-m55", min_snr_db=10).report.estimated_flash_bytes
    build = compiled(model, target="cortex-m55", min_snr_db=10, flash_budget=whole - 4500)
    sample = signals()[-1:]
    assert build.report.narrowing and build.report.estimated_flash_bytes <= whole - 4500
    assert torch.equal(build.run(sample, on="qemu"), build.run(sample))


@pytest.mark.needs("ethosu.vela")
def test_an_npu_gets_smaller_and_faster():
    before = compiled(backend=arm, target="ethos-u55-128").report
    budget = int(0.7 * before.constant_bytes)
    build = compiled(backend=arm, target="ethos-u55-128", flash_budget=budget)
    assert build.report.constant_bytes <= budget
    assert build.report.npu_cycles < 0.8 * before.npu_cycles
    assert unseen_db(build) > 20


def dense_file(codes, dtype="int8", data=None):
    def build(file):
        x = file.input(1, WIDTH, dtype="int8", quant=(0.1, 0))
        scale = 0.1 / np.abs(codes).max()
        weights = file.tensor(codes.shape, dtype, (scale, 0), data=data or codes.tobytes())
        result = {"dtype": "int8", "quant": (0.06, 0), "shape": (1, len(codes))}
        return file.op(
            "FULLY_CONNECTED", x, weights, -1, options=options("FullyConnected"), **result
        )

    return written(build)


@pytest.mark.parametrize("kind", ["calibration", "validation"])
def test_a_quantized_file_is_judged_against_its_own_build(kind):
    model = loaded(dense_file(np.random.default_rng(0).integers(-127, 128, (96, WIDTH), np.int8)))
    own = cortex_m.compile(model, target="cortex-m4")
    given = {"target": "cortex-m4", "flash_budget": own.report.estimated_flash_bytes - 3000}
    with pytest.raises(BudgetError, match="tens of real samples"):
        cortex_m.compile(model, **given)
    build = cortex_m.compile(model, **given, **{kind: [signals()[:128]]})
    found = snr_db(own.run(signals()[128:]), build.run(signals()[128:]))
    assert build.report.accuracy.outputs[0].snr_db == pytest.approx(found, abs=2)
    assert found > 20 and "Against int8" in str(build.report)


def test_compare_names_the_int8_build_as_such_a_files_standard(tmp_path, capfd):
    file = dense_file(np.random.default_rng(0).integers(-127, 128, (96, WIDTH), np.int8))
    own = cortex_m.compile(loaded(file), target="cortex-m4")
    (tmp_path / "dense.tflite").write_bytes(file)
    best, second = own.run(signals()).topk(2).values.unbind(1)
    rows = signals()[best - second > 0.2]  # near ties would fall either way
    np.savez(tmp_path / "held.npz", x=rows, labels=own.run(rows).argmax(1))
    budget = "--flash-budget", own.report.estimated_flash_bytes - 3000
    samples = "--validation", tmp_path / "held.npz"
    printed = Command(capfd)(
        "compare", tmp_path / "dense.tflite", "-t", "cortex-m4", *budget, *samples
    )
    assert "(int8 100.0%)" in printed.out


@on_qemu
def test_a_file_with_int4_weights_keeps_its_codes_in_four_bits():
    codes = np.random.default_rng(0).integers(-8, 8, (96, WIDTH), np.int8)
    nibbles = codes.view(np.uint8) & 15
    content = dense_file(codes, INT4, (nibbles[:, ::2] | nibbles[:, 1::2] << 4).tobytes())
    build = cortex_m.compile(loaded(content), target="cortex-m0plus")
    ((_, layer),) = build.graph.ops(ops.Linear)
    assert layer.weights.values.tolist() == codes.tolist()
    assert build.report.constant_bytes < 0.6 * codes.size
    sample = signals()[:1].mul(10).round() / 10
    (wanted,) = run_in_litert(content, [sample.numpy()])
    assert np.abs(build.run(sample, on="qemu").numpy() - wanted).max() < 0.061  # one step
