"""`compile`, its options and its report, and the passes one by one."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from smidgen import cortex_m
from smidgen.artifacts import load
from smidgen.aten import import_graph
from smidgen.cortex_m import CortexMPassManager, CortexMQuantizer, compile_graph, passes
from smidgen.cortex_m.backend import BACKEND
from smidgen.cortex_m.chips import SHIPPED
from smidgen.cortex_m.passes.residual import take_fusions
from smidgen.cortex_m.targets import TARGETS
from smidgen.ir import Composite, SmidgenError, ops
from smidgen_testing.firmware import CROSS_TOOLS
from smidgen_testing.typed_ops import Maker

needs_qemu = pytest.mark.needs(*CROSS_TOOLS)
_RANDOM = torch.Generator().manual_seed(0)
SAMPLES = torch.randn(8, 1, 3, 12, 12, generator=_RANDOM) / 4
SAMPLES += torch.randn(8, 1, 3, 1, 1, generator=_RANDOM)  # or the means would hardly differ


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.wide = nn.Conv2d(8, 48, 1)
        self.narrow = nn.Conv2d(48, 8, 1)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.narrow(nn.functional.hardswish(self.wide(x)))
        return self.head((x.relu() + x).mean((2, 3)))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def build(model):
    return cortex_m.compile(
        model,
        (SAMPLES[0],),
        calibration=SAMPLES,
        target="cortex-m4",
        self_test=True,
        precision="int8",
    )


@pytest.fixture(scope="module")
def converted(model):
    """The model after plain PT2E."""
    prepared = prepare_pt2e(torch.export.export(model, (SAMPLES[0],)).module(), CortexMQuantizer())
    for sample in SAMPLES:
        prepared(sample)
    return convert_pt2e(prepared)


def test_the_c_agrees_with_the_reference_and_with_float(model, build):
    batch = SAMPLES[:, 0]
    assert torch.equal(build.run(batch, on="host"), build.run(batch))
    assert torch.allclose(build.run(batch), model(batch), atol=0.02)
    assert not build.report.accuracy.poor
    assert build.report.accuracy.samples


def test_a_converted_graph_needs_no_calibration(converted):
    build = cortex_m.compile(converted, (SAMPLES[0],), target="cortex-m55", self_test=True)
    assert torch.allclose(build.run(SAMPLES[1]), converted(SAMPLES[1]), atol=0.02)
    assert b"model_self_test" in build.files["model.h"]


def test_the_report_has_the_users_layers_and_a_map_of_the_arena(build):
    report = build.report
    weighted = {layer.layer: layer.macs for layer in report.layers if layer.macs}
    assert weighted == {"stem": 144 * 27 * 8, "wide": 144 * 384, "narrow": 144 * 384, "head": 32}
    assert all(layer.kernel for layer in report.layers)
    assert {"input", "output", "tensor"} <= {buffer.kind for buffer in report.buffers}
    assert 0 <= report.arena_bytes - max(each.offset + each.size for each in report.buffers) < 20
    assert all(0 <= b.first_step <= b.last_step < len(report.layers) for b in report.buffers)


@needs_qemu
def test_a_loaded_build_runs_and_is_profiled(build, tmp_path):
    build.save(tmp_path)
    loaded = load(tmp_path)
    assert torch.equal(loaded.run(SAMPLES[0], on="qemu"), build.run(SAMPLES[0]))
    report = loaded.measure(profile=True)
    counts = [layer.instructions for layer in report.layers]
    assert min(counts) > 0
    assert sum(counts) == pytest.approx(report.instructions, rel=0.001)


@needs_qemu
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_size_is_smaller_and_the_estimates_are_close(build, target):
    flash = {}
    for optimize in ("speed", "size"):
        each = compile_graph(build.graph, target=target, optimize=optimize)
        assert torch.equal(each.run(SAMPLES[0], on="qemu"), build.run(SAMPLES[0]))
        flash[optimize] = each.report.flash_bytes
        # Only the size of C kernels is guessed, and the guess should err high.
        assert -64 <= each.report.estimated_flash_bytes - flash[optimize] <= 1024
        assert each.report.estimated_stack_bytes >= each.report.stack_bytes
    assert flash["size"] < flash["speed"]


@needs_qemu
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4+nofp"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_the_estimate_counts_soft_floats_that_only_a_macro_uses(target, dtype):
    maker = Maker(dtype)
    x, product = maker.x(1, 8), ops.Mul(quant=None)
    result = maker.add(ops.Dequantize(), x) if dtype == torch.int8 else maker.add(product, x, x)
    report = compile_graph(maker.finish([result]), target=target).measure()
    assert report.flash_bytes <= report.estimated_flash_bytes


@pytest.mark.parametrize(("width", "as_fast"), [(16, False), (512, True)])
def test_size_takes_a_much_faster_kernel_only_if_it_costs_little(width, as_fast):
    maker = Maker(torch.int8)
    graph = maker.finish([maker.conv(maker.x(1, 6, 6, width), width, (1, 1), (1, 1), (0, 0, 0, 0))])
    small, fast = (
        compile_graph(graph, target="cortex-m4", optimize=mode).report for mode in ("size", "speed")
    )
    assert (small.cycles < 1.2 * fast.cycles) == as_fast
    assert small.estimated_flash_bytes <= fast.estimated_flash_bytes


def test_a_ram_budget_names_the_layers_at_the_peak(build):
    fits = compile_graph(build.graph, target="cortex-m4", ram_budget=build.report.arena_bytes)
    assert fits.report.arena_bytes <= build.report.arena_bytes
    with pytest.raises(
        SmidgenError, match=r"(?s)RAM budget is 900.*layer .* needs .* from"
    ) as error:
        compile_graph(build.graph, target="cortex-m4", ram_budget=900)
    assert "layer 'head'" not in str(error.value)


def test_a_flash_budget_names_the_largest_layers(build):
    with pytest.raises(SmidgenError, match=r"(?s)budget is 1,000.*layer 'wide'.*raise the"):
        compile_graph(build.graph, target="cortex-m4", flash_budget=1000)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"target": "cortex-m44"}, "did you mean 'cortex-m4'"),
        ({"optimize": "fast"}, "'speed' or 'size'"),
        ({"ram_budget": 0}, "positive number of bytes"),
        ({"flash_budget": "64K"}, "positive number of bytes"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_read(option, message):
    with pytest.raises(SmidgenError, match=message):
        cortex_m.compile(None, **option)


def test_the_entry_point_offers_every_target():
    assert set(BACKEND.targets) == {*TARGETS, *SHIPPED, "c"}
    assert BACKEND.build_type() is cortex_m.CortexMBuild


def test_each_named_pass_is_in_a_default_pipeline():
    manager = CortexMPassManager()
    used = {type(each).__name__ for each in (*manager.annotation_passes, *manager.passes)}
    assert set(passes.__all__) <= used


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("ActivationFusionPass", None),
        ("QuantizedClampActivationPass", ops.Clamp),
        ("DecomposeHardswishPass", ops.Hardswish),
        ("DecomposeMeanPass", ops.Mean),
        ("ConvertToCortexMPass", (ops.Clamp, ops.Hardswish, ops.Mean)),
    ],
)
def test_each_pass_works_alone_and_changes_no_bit(converted, name, removed):
    graph, modified = getattr(passes, name)()(copy.deepcopy(converted))
    assert modified
    assert torch.equal(graph(SAMPLES[0]), import_graph(copy.deepcopy(converted))(SAMPLES[0]))
    assert not (removed and graph.ops(removed))
    assert not getattr(passes, name)()(graph).modified


def test_the_manager_leaves_only_ops_that_have_kernels(converted, tmp_path):
    graph = CortexMPassManager("cortex-m4", dump_dir=tmp_path).transform(copy.deepcopy(converted))
    assert not graph.ops(Composite)
    assert any("DecomposeMeanPass" in path.name for path in tmp_path.iterdir())


@pytest.mark.parametrize(("shared", "fused"), [(False, 1), (True, 0)])
def test_a_residual_is_fused_only_into_a_convolution_that_nothing_else_reads(shared, fused):
    m = Maker(torch.int8)
    x = m.x(1, 6, 6, 16)
    y = m.conv(x, 16, (3, 3), (1, 1), (1, 1, 1, 1))
    graph = m.finish([m.add(ops.Add(-1.0, quant=m.quant()), x, y), *([y] * shared)])
    sample = torch.randn(1, 6, 6, 16)
    expected = graph.execute(graph.encode([sample]))
    passes.FuseResidualAddPass("cortex-m4")(graph)
    fusions = take_fusions(graph)
    assert len(fusions) == fused
    for add, node in fusions.items():
        add.replace_all_uses_with(node)
    assert all(map(torch.equal, graph.execute(graph.encode([sample])), expected))
