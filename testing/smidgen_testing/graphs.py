"""Support for the tests of passes: small exported models, and graphs built by hand."""

import math
from collections import Counter

import torch
from torch import nn

from smidgen.aten.toolkit import operator_name
from smidgen.ir import Op, Quant, ops, type_of, verify
from smidgen.ir.ops.permute import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, permute

SIGNED = Quant(0.05, 3)


class Lambda(nn.Module):
    """A module whose forward is `function(self, *inputs)`; tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def operators(graph_module):
    """How often each ATen operator, or each class of typed op, occurs."""
    return Counter(
        type(node.target).__name__ if isinstance(node.target, Op) else operator_name(node)
        for node in graph_module.graph.nodes
        if node.op == "call_function"
    )


def conv(b, x, channels, kernel=(1, 1), *, padding=0, groups=1, quant=SIGNED, edit=None, **options):
    """A random NHWC convolution. `edit(weight, bias)` may change its float parameters."""
    source = type_of(x)
    shape = (channels, *kernel, source.shape[3] // groups)
    weight, bias = torch.randn(shape) / math.sqrt(math.prod(shape[1:])), torch.randn(channels) / 4
    if edit:
        edit(weight, bias)
    window = ops.Window(kernel, padding=(padding,) * 4)
    weights = ops.Weights.of(weight, bias, source.quant)
    return b.add(ops.Conv2d(weights, window, groups, quant=quant, **options), x)


def imported_conv(b, x, *args, **options):
    """`conv` on an NCHW value, between permutes as the importer leaves it."""
    result = conv(b, permute(b, x, TO_CHANNELS_LAST), *args, **options)
    return permute(b, result, TO_CHANNELS_FIRST)


def linear(b, x, features, *, quant=SIGNED, edit=None, **options):
    source = type_of(x)
    weight = torch.randn(features, source.shape[-1]) / math.sqrt(source.shape[-1])
    bias = torch.randn(features) / 4
    if edit:
        edit(weight, bias)
    return b.add(ops.Linear(ops.Weights.of(weight, bias, source.quant), quant=quant, **options), x)


def random_buffers(graph, extreme=False):
    """Input buffers that cover every code, or only the lowest and the highest."""
    buffers = []
    for stored in map(type_of, graph.inputs):
        if stored.quant is None:
            buffers.append(torch.randn(stored.shape))
            continue
        low, high = stored.q.limits
        codes = torch.randint(low, high + 1, stored.shape)
        buffers.append((torch.where(codes < 0, low, high) if extreme else codes).to(stored.dtype))
    return buffers


def rewritten(graph, *passes):
    """A copy of a typed graph after the passes, checked to be valid and to give the same bits."""
    result = graph.copy()
    for step in passes:
        result = step(result).graph_module
        verify(result)
    for extreme in (False, True):
        buffers = random_buffers(graph, extreme)
        torch.testing.assert_close(result.execute(buffers), graph.execute(buffers))
    return result
