"""Removing constant and unread channels never changes a bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from smidgen.ir import Builder, Origin, Quant, TensorType, ops, type_of
from smidgen.passes import RemoveConstantChannelsPass
from smidgen.passes.intervals import channel_intervals
from smidgen_testing.graphs import SIGNED, conv, linear, random_buffers, rewritten

RELU = (SIGNED.zero_point, 127)


def constant(channels, value):
    """Tiny weights, as a BatchNorm with a gain near zero leaves them."""

    def edit(weight, bias):
        weight[channels] *= 1e-6
        bias[channels] = value

    return edit


def start():
    b = Builder(origin=Origin("features"))
    return b, b.input("x", TensorType.of((1, 5, 5, 3), SIGNED))


def widths(graph):
    return [type_of(node).shape[-1] for node, _ in graph.ops(ops.Weighted)]


def test_a_constant_goes_through_channelwise_ops_into_the_next_bias():
    b, x = start()
    x = conv(b, conv(b, x, 8, edit=constant([1, 2, 6], 0.7)), 16, (3, 3), groups=8)
    x = b.add(ops.Table((ops.Step("silu"),), SIGNED), x)
    x = b.add(ops.MaxPool2d(ops.Window((2, 2))), x)
    result = rewritten(
        b.finish(linear(b, b.add(ops.Reshape((1, 64)), x), 4)), RemoveConstantChannelsPass()
    )
    assert widths(result) == [5, 10, 4]
    assert (
        "Removed 9 of 28 channels" in result.notes[0] and "6 of 16 in 'features'" in result.notes[0]
    )


@pytest.mark.parametrize(("value", "left"), [(-1.0, 6), (0.7, 8)])
def test_only_a_zero_goes_before_a_padded_convolution(value, left):
    b, x = start()
    x = conv(b, x, 8, edit=constant([0, 3], value), bounds=RELU)
    graph = b.finish(conv(b, x, 4, (3, 3), padding=1))
    assert widths(rewritten(graph, RemoveConstantChannelsPass())) == [left, 4]


def test_channels_that_only_dead_channels_read_go_too():
    b, x = start()
    x = conv(b, conv(b, x, 8), 8, (3, 3), padding=1, groups=8, edit=constant([4, 5], 0.3))
    assert widths(rewritten(b.finish(conv(b, x, 4)), RemoveConstantChannelsPass())) == [6, 6, 4]


@pytest.mark.parametrize(("dead", "left"), [(3, 16), (5, 12), (16, 4)])
def test_a_multiple_is_kept(dead, left):
    b, x = start()
    graph = b.finish(conv(b, conv(b, x, 16, edit=constant(slice(dead), 0.5)), 3))
    result = rewritten(graph, RemoveConstantChannelsPass(multiple=4))
    assert widths(result) == [left, 3]
    assert bool(result.notes) == (left < 16)


def test_a_residual_keeps_what_either_branch_needs():
    b, x = start()
    first, second = (
        conv(b, x, 8, edit=constant([0, 1], 1.0)),
        conv(b, x, 8, edit=constant([1, 2], -1.0)),
    )
    graph = b.finish(conv(b, b.add(ops.Add(quant=SIGNED), first, second), 4))
    assert widths(rewritten(graph, RemoveConstantChannelsPass())) == [7, 7, 4]


def test_outputs_keep_their_channels():
    b, x = start()
    x = conv(b, x, 8, edit=constant([0, 1], 1.0))
    assert not RemoveConstantChannelsPass()(b.finish(x, conv(b, x, 4))).modified


def random_network(rng):
    wide = rng.random() < 0.2
    b = Builder()

    def quant():
        return Quant(2e-4, 0, torch.int16) if wide else Quant(0.05, rng.choice([-128, 0, 3]))

    def sparse(weight, bias):
        for channel in range(len(weight)):
            if rng.random() < 0.4:
                constant(channel, rng.choice([-2.0, 0.0, 0.6]))(weight, bias)
        if weight.shape[-1] > 1:
            weight[..., rng.randrange(weight.shape[-1])] = 0

    def layer(x, channels, groups=1):
        q, size = quant(), rng.choice([1, 3])
        bounds = rng.choice([None, (q.zero_point, q.limits[1])])
        options = {"groups": groups, "quant": q, "edit": sparse, "bounds": bounds}
        return conv(b, x, channels, (size, size), padding=size // 2, **options)

    def step(x):
        stored = type_of(x)
        channels, window = stored.shape[-1], ops.Window((3, 3), padding=(1, 1, 1, 1))
        other = rng.choice([y for y in values if type_of(y).shape[-1] in (1, channels)])
        joined = b.add(ops.Requantize(quant=stored.quant), rng.choice(values))
        codes = ops.Constant(stored.q.quantize(torch.randn(1, 1, 1, channels)), stored.quant)
        choices = [
            lambda: layer(x, rng.choice([1, 4, 6])),
            lambda: layer(x, 4),
            lambda: layer(x, channels * rng.choice([1, 1, 2]), channels),
            lambda: layer(x, 4, 2 - channels % 2),
            lambda: b.add(ops.Add(rng.choice([1.0, -1.0]), quant=quant()), x, other),
            lambda: b.add(ops.Mul(quant=quant()), x, rng.choice([other, b.add(codes)])),
            lambda: b.add(ops.Mul(quant=quant()), x, b.add(ops.Mean((1, 2), quant=quant()), other)),
            lambda: b.add(ops.Concat(3), x, joined),
            lambda: b.add(ops.Hardswish(quant()), x),
            lambda: b.add(ops.AvgPool2d(window, 9, quant=quant()), x),
            lambda: b.add(ops.MaxPool2d(window), x),
            lambda: b.add(ops.Permute((0, 2, 1, 3)), x),
        ]
        return rng.choice(choices)()

    values = [layer(b.input("x", TensorType.of((1, 4, 4, 2), quant())), 4)]
    for _ in range(rng.randint(1, 8)):
        values.append(step(rng.choice(values[-2:])))
    flat = b.add(ops.Reshape((1, type_of(values[-1]).numel)), values[-1])
    return b.finish(linear(b, flat, 6, quant=quant()), layer(rng.choice(values), 4))


@given(st.randoms(use_true_random=True), st.sampled_from([1, 1, 2, 4]))
def test_random_networks_keep_their_bits_and_stay_inside_their_intervals(rng, multiple):
    graph = random_network(rng)
    intervals = channel_intervals(graph)

    def inside(node, value):
        assert ((value.data >= intervals[node].low) & (value.data <= intervals[node].high)).all()

    graph.execute(random_buffers(graph, extreme=True), inside)
    rewritten(graph, RemoveConstantChannelsPass(multiple))
