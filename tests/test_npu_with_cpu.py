"""An Ethos-U and Cortex-M kernels in one function, on QEMU with a stand-in for the NPU's driver."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from smidgen import arm
from smidgen.arm.ethos_u.repair import repaired
from smidgen.arm.tosa.lowering import lower
from smidgen.artifacts import load
from smidgen.errors import SmidgenError, StaleBuildWarning, UnsupportedError
from smidgen.ir import Origin, Quant, ops, origin_of
from smidgen.quantizer import get_symmetric_a16w8_quantization_config, import_model
from smidgen_testing.board import Board, link_firmware
from smidgen_testing.firmware import CROSS_TOOLS, run_main
from smidgen_testing.graphs import Lambda
from smidgen_testing.npu import run_firmware, stand_in_driver
from smidgen_testing.typed_ops import Maker, random_buffers

pytestmark = pytest.mark.needs("ethosu.vela", *CROSS_TOOLS)


class Detour(nn.Module):
    """`skip` stays in the arena while the CPU runs `middle`, and `early` until the end."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 16, 3, padding=1)
        self.side = nn.Conv2d(4, 3, 3, stride=2)
        self.middle = nn.Conv2d(16, 16, 3, padding=1)
        self.last = nn.Conv2d(16, 5, 1)

    def forward(self, x, unused):
        skip, early = self.first(x).relu(), self.side(x)
        return self.last(self.middle(skip) + skip), early


class Gram(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(8, 8), nn.Linear(6, 3)

    def forward(self, x):
        y = self.project(x)
        return self.head(y @ y.transpose(1, 2))


def keeping_on_cpu(spec, layer):
    def check(node):
        return "the test says so" if origin_of(node).layer == layer else True

    return arm.EthosUPartitioner(spec, additional_checks=[check])


def compile_and_run(model, data, spec, **options):
    build = arm.compile(
        model.eval(),
        data[0],
        calibration=data,
        target=spec,
        name="net",
        allow_cpu=True,
        **{"precision": "int8"} | options,
    )
    samples = [build.graph.encode(sample) for sample in data]
    found = run_firmware(build, samples, spec.cpu)
    torch.testing.assert_close(found, build.execute(samples), rtol=0, atol=0)
    return build, samples


def test_a_layer_on_the_cpu_between_two_command_streams(tmp_path):
    spec = arm.EthosUCompileSpec("ethos-u65-256", memory_mode="Dedicated_Sram_384KB")
    data = [(torch.randn(1, 4, 12, 12), torch.randn(5)) for _ in range(3)]
    partitioner = keeping_on_cpu(spec, "middle")
    build, samples = compile_and_run(
        Detour(), data, spec, partitioner=partitioner, channels_last=True, self_test=True
    )
    report = build.report
    assert report.details["partitions"] == 2
    (on_cpu,) = [layer for layer in report.layers if layer.placement == "cpu"]
    assert (on_cpu.layer, on_cpu.reason) == ("middle", "the test says so") and on_cpu.kernel
    assert {"first", "side", "last"} <= {x.layer for x in report.layers if x.placement == "npu"}
    assert max(buffer.offset + buffer.size for buffer in report.buffers) <= report.arena_bytes
    assert report.arena_bytes == build.interface.arena_bytes

    on_host = run_firmware(build, samples, sanitize=True)
    torch.testing.assert_close(on_host, build.execute(samples), rtol=0, atol=0)

    harness = "#include <stdlib.h>\n#define harness_fail(text) abort()\n"
    main = """#include "net.h"
        NET_ARENA_ALIGNED static uint8_t arena[NET_ARENA_BYTES];
        int main(void) {
            const net_layer *layer = net_first_difference(arena);
            printf("%s", layer ? layer->name : "none");
            return 0;
        }"""
    with stand_in_driver() as driver:
        files = {**build.files, **driver, "harness.h": harness}
        assert run_main(tmp_path, files, main, "-DNET_TRACE") == "none"
        assert run_main(tmp_path, files, main, "-DNET_TRACE", "-DFAILING_NPU") in ("first", "side")


def test_what_a_u55_cannot_run_goes_to_the_core_in_the_spec():
    spec = arm.EthosUCompileSpec("ethos-u55-128", cpu="cortex-m33")
    quantizer = arm.EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_a16w8_quantization_config())
    data = [(torch.randn(1, 6, 8),) for _ in range(2)]
    build, _ = compile_and_run(Gram(), data, spec, quantizer=quantizer)
    assert [operator.operator for operator in build.report.cpu_operators] == ["matmul"]
    assert b"was compiled for cortex-m33" in build.files["net.c"]


def test_the_npus_memory_lies_over_the_tensors_that_enter_and_leave_it():
    spec = arm.EthosUCompileSpec("ethos-u55-128")
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Sigmoid())
    data = [(torch.randn(1, 16, 16, 16),)]
    build, _ = compile_and_run(
        model, data, spec, partitioner=keeping_on_cpu(spec, "1"), channels_last=True
    )
    npu_memory = max(buffer.size for buffer in build.report.buffers)
    assert npu_memory >= 4096 and build.report.arena_bytes <= npu_memory + 32


def test_without_the_cortex_m_backend_the_report_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "smidgen.cortex_m", None)
    spec, x = arm.EthosUCompileSpec("ethos-u55-128"), torch.randn(1, 4)
    options = {"calibration": [x], "partitioner": keeping_on_cpu(spec, "0"), "allow_cpu": True}
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    build = arm.compile(model, (x,), **options)
    assert not build.files and build.report.arena_bytes is None
    assert "install smidgen-arm-backend[cortex-m]" in build.report.notes[-1]
    with pytest.raises(UnsupportedError, match="not installed"):
        arm.compile(model, (x,), self_test=True, **options)


def test_an_operator_that_neither_can_run_is_named_in_the_report():
    class Sorting(nn.Module):
        def forward(self, x):
            return x.sort().values

    x = torch.randn(1, 4)
    build = arm.compile(
        Sorting().eval(),
        (x,),
        calibration=[x],
        target="ethos-u55-128",
        allow_cpu=True,
        precision="int8",
    )
    assert build.interface is None and not any(name.endswith(".c") for name in build.files)
    assert "This build has no C" in build.report.notes[-1] and "sort" in build.report.notes[-1]


def float_ends():
    """A float layer at each end of an integer one."""
    m = Maker(torch.float32)
    m.b.origin = Origin("first")
    x = m.add(ops.Quantize(Quant(0.03, 4)), m.linear(m.x(1, 6), 5))
    m.b.origin = Origin("middle")
    x = m.linear(x, 4, quant=Quant(0.05, -3))
    m.b.origin = Origin("last")
    return m.finish([m.linear(m.add(ops.Dequantize(), x), 2)])


def test_float_layers_run_on_the_cpu_if_that_is_allowed():
    spec, graph = arm.EthosUCompileSpec("ethos-u55-128"), float_ends()
    with pytest.raises(UnsupportedError, match=r"(?s)'first'.*works on floats.*allow_cpu"):
        arm.compile_graph(graph, target=spec)
    build = arm.compile_graph(graph, target=spec, allow_cpu=True)
    places = {layer.layer: layer.placement for layer in build.report.layers}
    assert places == {"first": "cpu", "middle": "npu", "last": "cpu"}
    samples = random_buffers(graph, 2)
    expected = build.execute(samples)
    torch.testing.assert_close(build.execute(samples, "npu"), expected, rtol=0, atol=0)
    torch.testing.assert_close(run_firmware(build, samples, spec.cpu), expected)


def test_an_index_outside_its_embedding_is_a_status_beside_the_cpu_too():
    spec, tokens = arm.EthosUCompileSpec("ethos-u55-128"), torch.tensor([[0, 4, 2]])
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 3))
    build, _ = compile_and_run(model, [(tokens,)], spec, partitioner=keeping_on_cpu(spec, "1"))
    with pytest.raises(SmidgenError, match="net_run returned -1"):
        run_firmware(build, [[tokens.int() + 1]], flags=["-O0"])


def test_the_streams_of_a_build_that_the_first_release_saved(tmp_path):
    """It is `Detour`, whose first output has the addition that Vela got wrong then."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / "1-ethos-u65-hybrid.zip", tmp_path)
    with pytest.warns(StaleBuildWarning, match="may give wrong results.*Compile the model again"):
        build = load(tmp_path)
    assert "version 0.1" in build.report.notes[-1]
    samples = random_buffers(build.graph, 1)
    (wrong, early), expected = build.execute(samples, "npu")[0], build.execute(samples)[0]
    assert torch.equal(early, expected[1]) and not torch.equal(wrong, expected[0])

    def mended(stage):
        stream = build._streams.get(stage.stem)
        return replace(stage, stream=stream and repaired(stream))

    renewed = replace(build, stages=tuple(map(mended, build.stages)))
    torch.testing.assert_close(renewed.execute(samples, "npu")[0], expected, rtol=0, atol=0)


class SmallLstm(nn.Module):
    """The NPU fetches the cell's weights at every step, and the CPU's cache keeps them."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(32, 32, 5, padding=2)
        self.lstm = nn.LSTM(32, 12, batch_first=True)

    def forward(self, x):
        return self.lstm(self.conv(x).relu().transpose(1, 2))[0][:, -1]


def test_layers_are_placed_by_cost_and_the_report_says_why():
    torch.manual_seed(0)
    spec, data = arm.EthosUCompileSpec("ethos-u55-128"), [(torch.randn(1, 32, 40),)]
    model, options = SmallLstm().eval(), {"precision": "int8", "channels_last": True}
    plain = arm.compile(model, data[0], calibration=data, target=spec, **options).report
    report = compile_and_run(model, data, spec, **options)[0].report
    total = report.cycles + report.npu_cycles
    assert total < plain.npu_cycles and report.details["cpu_wait_cycles"] > 48 * 12
    (conv,) = (layer for layer in report.layers if layer.operator == "Conv2d")
    projection, *loop = (layer.placement for layer in report.layers if layer.layer == "lstm")
    assert conv.placement == "npu" and "the CPU would take" in conv.reason
    assert projection == "npu" and set(loop) == {"cpu"}
    assert any("with the same flash" in each.reason for each in report.cpu_operators)
    (note,) = (note for note in plain.notes if "allow_cpu=True" in note)
    promised = int(re.search(r"about ([\d,]+) cycles", note)[1].replace(",", ""))
    assert "'lstm'" in note and 0.75 < promised / total < 1.25


def test_a_model_that_is_wholly_on_the_cpu_keeps_the_npus_interface(tmp_path):
    model, x = Lambda(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(2, 4)), torch.randn(30, 1, 2)
    options = {"target": "ethos-u55-128", "precision": "int8", "check": False, "allow_cpu": True}
    build = arm.compile(model.eval(), (x,), calibration=[x], name="net", **options)
    assert {layer.placement for layer in build.report.layers} == {"cpu"}
    main = """#include "net.h"
        NET_ARENA_ALIGNED static uint8_t arena[NET_ARENA_BYTES + NET_FAST_SCRATCH_BYTES];
        int main(void) { printf("%d", net_run(arena) == NET_ERROR_NPU); return 0; }"""
    assert run_main(tmp_path, build.files, main) == "0"


def test_a_float_model_without_layers_stays_on_the_cpu():
    model, x = Lambda(lambda m, x: x), torch.randn(1, 4)
    options = {"target": "ethos-u55-128", "precision": "float32", "allow_cpu": True}
    build = arm.compile(model.eval(), (x,), calibration=[x], **options)
    assert torch.equal(build.run(x, on="npu"), x)


def test_a_note_about_the_model_is_given_once():
    model, x = nn.Linear(4, 4).eval(), torch.rand(32, 4)
    options = {"target": "ethos-u55-128", "input_dtype": "uint8", "input_range": (0, 1)}
    notes = arm.compile(model, (x[:1],), calibration=x, **options).report.notes
    assert sum("bytes 0 to 255" in note for note in notes) == 1


def test_an_lstm_needs_one_table_on_the_npu():
    model, x = Lambda(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(2, 4)), torch.randn(3, 1, 2)
    graph = import_model(model.eval(), (x,), calibration=[x], precision="int8", check=False).graph
    program = lower(graph, arm.EthosUCompileSpec("ethos-u55-128").limits)
    tables = [step.inputs[1].data.tobytes() for step in program.live() if step.operator == "TABLE"]
    assert len(tables) == 3 * len(x) and len(set(tables)) == 1


@pytest.mark.parametrize("on_cpu", [None, "2"])
def test_a_board_runs_a_stream_through_the_monitor(on_cpu, tmp_path):
    spec, signals = arm.EthosUCompileSpec("ethos-u55-128", cpu="cortex-m4"), torch.randn(8, 4, 6)
    build = arm.compile(
        nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 2, 3)).eval(),
        (signals[:1],),
        calibration=signals,
        partitioner=keeping_on_cpu(spec, on_cpu),
        allow_cpu=bool(on_cpu),
        stream_axis=2,
        monitor=True,
    )
    build.save(tmp_path / "build")
    build, frames = load(tmp_path / "build"), torch.stack(signals[:1].split(1, 2))
    with stand_in_driver() as driver:
        harness = {"harness.h": "#define harness_fail(text) __builtin_trap()\n"}
        with Board(link_firmware(tmp_path, build, support=driver | harness)) as board:
            found = build.run_stream(frames, on="board", port=board.port)
    assert torch.equal(found, build.run_stream(frames))
