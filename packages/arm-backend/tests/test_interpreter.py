"""The interpreter reads every format of weights, and stops where it cannot know the result."""

import math
from dataclasses import replace

import pytest
import torch

from smidgen import arm
from smidgen.arm import npu_compiler
from smidgen.arm.ethos_u.interpreter import StreamError, UnknownModeError, stream_runner, u55, u85
from smidgen.arm.ethos_u.interpreter.commands import Command, Payload
from smidgen.arm.ethos_u.interpreter.registers import U55_REGISTERS, U85_REGISTERS, Operation
from smidgen.artifacts import load
from smidgen.errors import StaleBuildWarning
from smidgen.ir import Quant, UnsupportedError, ops, type_of
from smidgen_testing.typed_ops import Maker, random_buffers

pytestmark = pytest.mark.needs("ethosu.vela")


def values_of(build, register):
    payload = Payload.parse(build.stages[0].stream.commands)
    return {value for code, value in payload.commands if U85_REGISTERS.get(code) == register}


def weight_formats(dtype):
    """Layers that a U85 stores plain, sparse and by palettes, with several blocks on each axis."""
    m, outputs = Maker(dtype), []
    patterns = (
        lambda w: w,
        lambda w: w * torch.tensor([1, 0, 0, 1]).repeat(w.shape[3] // 4),
        lambda w: w.sign() * w.std(),
        lambda w: (w / w.std()).clamp(-2, 2).round() * w.std(),
    )
    for pattern in patterns:
        for size, depth, channels, kernel in ((1, 136, 150, 1), (9, 12, 24, 3), (5, 72, 40, 3)):
            x, shape = m.x(1, size, size, depth), (channels, kernel, kernel, depth)
            real = pattern(torch.randn(shape, generator=m.random) / math.sqrt(math.prod(shape[1:])))
            weights = ops.Weights.of(real, torch.zeros(channels), type_of(x).quant)
            window = ops.Window((kernel, kernel), (2, 1))
            outputs.append(m.add(ops.Conv2d(weights, window, 1, quant=m.quant(6)), x))
    outputs.append(m.conv(m.x(1, 12, 12, 40), 40, (11, 9), (1, 2), groups=40))
    return m.finish(outputs)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("ethos-u55-32", torch.int16),
        ("ethos-u65-512", torch.int8),
        ("ethos-u85-128", torch.int16),
        ("ethos-u85-512", torch.int8),
        ("ethos-u85-2048", torch.int16),
    ],
)
def test_every_order_and_format_of_weights(target, dtype):
    spec = arm.EthosUCompileSpec(target, memory_mode="Sram_Only")
    build = arm.compile_graph(weight_formats(dtype), target=spec, check=False)
    samples = random_buffers(build.graph, 2)
    torch.testing.assert_close(
        build.execute(samples, "npu"), build.execute(samples), rtol=0, atol=0
    )
    if target == "ethos-u85-512":
        assert {0, 1} < values_of(build, "WEIGHT_FORMAT")


def small_network():
    m = Maker(torch.int8)
    x = m.conv(m.x(1, 6, 6, 3), 8, (3, 3))
    return m.finish([m.add(ops.Table((ops.Step("tanh"),), m.quant(1)), x)])


@pytest.fixture(scope="module")
def build():
    return arm.compile_graph(small_network(), target="ethos-u55-128")


def run(build, **changes):
    stream, graph = replace(build.stages[0].stream, **changes), build.graph
    with stream_runner(stream, [*map(type_of, graph.outputs)]) as runner:
        return runner(random_buffers(graph, 2))


def edited(build, edit):
    payload = Payload.parse(build.stages[0].stream.commands)
    return replace(payload, commands=tuple(edit(payload.commands))).to_bytes()


def setting(register, value):
    def edit(commands):
        assert register in (U55_REGISTERS.get(each.code) for each in commands)
        for each in commands:
            if U55_REGISTERS.get(each.code) != register:
                yield each
            elif value is not None:
                yield Command(each.code, value)

    return edit


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda commands: [Command(0x1FF, 0), *commands], UnknownModeError, "the command 0x1ff"),
        (setting("IFM_UPSCALE", 1), UnknownModeError, "IFM_UPSCALE = 0x1"),
        (setting("ACTIVATION", 3), UnknownModeError, "the activation 3"),
        (setting("IFM_ZERO_POINT", None), StreamError, "IFM_ZERO_POINT, which nothing has set"),
        (setting("OFM_BASE0", 1 << 20), StreamError, "bytes 1,048,576 to .* of region 1"),
        (setting("OFM_REGION", 0), StreamError, "writes to the constants"),
        (setting("IFM_REGION", 5), StreamError, "region 5"),
        (setting("DMA0_DST", 24 * 1024), StreamError, "of the internal memory"),
        (setting("WEIGHT_LENGTH", 32), StreamError, "weights cannot be decoded"),
        (setting("OFM_DEPTH_M1", 15), StreamError, "too few weights"),
        (lambda commands: [c for c in commands if c.code != Operation.STOP], StreamError, "no end"),
    ],
)
def test_it_stops_at_what_it_does_not_know(build, edit, error, message):
    with pytest.raises(StreamError, match=message) as stop:
        run(build, commands=edited(build, edit))
    assert type(stop.value) is error


def test_an_output_over_the_input_of_a_convolution_is_a_fault(build):
    edit = setting("OFM_BASE0", build.stages[0].stream.input_offsets[0])
    with pytest.raises(StreamError, match="writes over input"):
        run(build, commands=edited(build, edit), scratch_bytes=4096)


@pytest.mark.parametrize("length", [0, 3, 16, -4])
def test_a_payload_that_is_cut_short(build, length):
    with pytest.raises(StreamError, match=r"COP1|its length"):
        run(build, commands=build.stages[0].stream.commands[:length])


def test_the_weights_come_from_the_stream(build):
    weights = build.stages[0].stream.weights
    table = bytes(
        build.graph.ops(ops.Table)[0][1].entries(type_of(build.graph.outputs[0].args[0])).numpy()
    )
    (output,), _ = run(build, weights=weights.replace(table, b"\7" * 256))
    assert (output == 7).all()


@pytest.mark.parametrize(
    ("npu", "target"), [(u55.U55, "ethos-u55-128"), (u85.U85, "ethos-u85-256")]
)
def test_a_stream_that_cannot_be_executed_is_refused(monkeypatch, npu, target):
    monkeypatch.setattr(npu, "known_bits", npu.known_bits | {"ACTIVATION": 0})
    with pytest.raises(UnsupportedError, match=r"'table'.*cannot be checked"):
        arm.compile_graph(small_network(), target=target)


def test_a_kernel_must_wait_for_its_table(build):
    def without_waits(commands):
        return (each for each in commands if each.code != Operation.DMA_WAIT)

    with pytest.raises(StreamError, match="a kernel starts while a DMA may still"):
        run(build, commands=edited(build, without_waits))


def chosen_head():
    """The gather's table is still being computed when its one index is known."""
    m = Maker(torch.int8)
    x = m.x(1, 64)
    index = m.add(ops.Reshape((1, 1)), m.add(ops.ArgMax(1), m.linear(x, 3)))
    heads = m.add(ops.Concat(0), *(m.linear(x, 64, quant=Quant(0.05)) for _ in range(3)))
    return m.finish([m.add(ops.Add(quant=m.quant()), x, m.add(ops.Gather(0), heads, index))])


def test_the_waits_around_a_gather_are_mended(monkeypatch, tmp_path):
    arm.compile_graph(chosen_head(), target="ethos-u85-256").save(tmp_path / "mended")
    assert not load(tmp_path / "mended").report.notes
    monkeypatch.setattr(npu_compiler, "repaired", lambda stream: stream)
    with pytest.raises(UnsupportedError, match="a DMA starts while a kernel may still"):
        arm.compile_graph(chosen_head(), target="ethos-u85-256")
    with pytest.warns(StaleBuildWarning, match="lacks waits"):
        arm.compile_graph(chosen_head(), target="ethos-u85-256", check=False)


@pytest.mark.parametrize("can_be_traced", [True, False])
def test_an_unchecked_gather_gets_its_waits_too(monkeypatch, can_be_traced):
    with monkeypatch.context() as patch:
        if not can_be_traced:
            patch.setitem(u85.U85.known_bits, "OFM_PRECISION", 0)
        build = arm.compile_graph(chosen_head(), target="ethos-u85-256", check=False)
    samples = random_buffers(build.graph, 2)
    torch.testing.assert_close(
        build.execute(samples, "npu"), build.execute(samples), rtol=0, atol=0
    )
