"""Random networks over time, each of which must stream to the bits of its whole sequence."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from smidgen_testing.models import Model, of, trained

CHANNELS = (1, 2, 3, 4, 8, 9, 16)
LONGEST_RECURRENCE = 300
"""The reference of a whole sequence takes its steps in Python."""
BLOCKS = {}


def block(make):
    """`make(r, channels)` gives a layer for `[1, channels, time]`, and the stride that it has."""
    BLOCKS[make.__name__] = make
    return make


def _conv(r, channels, outputs=None, **geometry):
    depthwise = r.random() < 0.3
    outputs = outputs or (channels if depthwise else r.choice(CHANNELS))
    return nn.Conv1d(
        channels, outputs, groups=math.gcd(channels, outputs) if depthwise else 1, **geometry
    )


@block
def convolution(r, channels):
    kernel, dilation, stride = r.randint(1, 5), r.choice([1, 1, 2, 5]), r.choice([1, 1, 1, 2, 3])
    padding = r.choice([0, 0, 1, dilation * (kernel - 1) // 2, dilation * (kernel - 1)])
    conv = _conv(r, channels, kernel_size=kernel, stride=stride, padding=padding, dilation=dilation)
    return nn.Sequential(
        conv, nn.BatchNorm1d(conv.out_channels), r.choice([nn.ReLU, nn.Tanh])()
    ), stride


@block
def causal_residual(r, channels):
    kernel, dilation, crops = r.randint(2, 3), r.choice([1, 2, 4, 16]), r.random() < 0.5
    past = dilation * (kernel - 1)
    conv = _conv(r, channels, channels, kernel_size=kernel, dilation=dilation, padding=past * crops)

    def forward(m, x):
        return x + (m.conv(x)[..., :-past] if crops else m.conv(F.pad(x, (past, 0)))).relu()

    return Model(forward, conv=conv), 1


@block
def centred_branches(r, channels):
    short, long = (_conv(r, channels, channels, kernel_size=k, padding=k // 2) for k in (3, 7))
    join = r.choice([torch.add, torch.mul, torch.maximum, lambda a, b: torch.cat([a, b], 1)])
    return Model(lambda m, x: join(m.short(x).sigmoid(), m.long(x)), short=short, long=long), 1


@block
def transposed(r, channels):
    stride = r.randint(1, 3)
    kernel = stride + r.randint(0, 3)
    outputs, padding = r.choice(CHANNELS), r.randint(0, (kernel - 1) // 2)
    return nn.ConvTranspose1d(channels, outputs, kernel, stride, padding), 1


@block
def pool(r, channels):
    kernel, stride = r.randint(2, 4), r.randint(1, 2)
    return r.choice([nn.MaxPool1d, nn.AvgPool1d])(kernel, stride, r.randint(0, 1)), stride


@block
def recurrent(r, channels):
    rnn = r.choice([nn.LSTM, nn.GRU])(channels, r.choice(CHANNELS), batch_first=True)
    return Model(lambda m, x: m.rnn(x.mT)[0].mT, rnn=rnn), 1


@block
def frame_by_frame(r, channels):
    tail = r.choice([nn.GELU(), nn.LayerNorm(8), nn.Softmax(-1), nn.GLU()])
    layers = nn.Sequential(nn.Linear(channels, 8), tail)
    return Model(lambda m, x: m.layers(x.mT).mT, layers=layers), 1


@block
def planes(r, channels):
    """A 2-D layer, with time as either of its axes."""
    conv, turned = nn.Conv2d(1, 2, (3, r.randint(1, 3)), padding=1), r.random() < 0.5

    def forward(m, x):
        return (m.conv(x[:, None].mT).mT if turned else m.conv(x[:, None])).flatten(1, 2)

    return Model(forward, conv=conv), 1


@block
def moves(r, channels):
    value = r.choice([0.0, -0.5])
    return r.choice([
        (of(lambda x: x[..., 3:]), 1),
        (of(lambda x: x[..., 1::2]), 2),
        (of(lambda x: F.pad(x, (2, 1), value=value)), 1),
        (of(lambda x: torch.cat([torch.zeros(1, channels, 3), x], 2)), 1),
        (of(lambda x: x[..., 1:] - x[..., :-1]), 1),
        (of(lambda x: x.unfold(2, 3, 2).permute(0, 1, 3, 2).flatten(1, 2)), 2),
        (nn.Upsample(scale_factor=2), 1),
    ])  # fmt: skip


def temporal_network(seed):
    """A model, a signal of shape `[1, channels, time]`, and a step that its strides divide."""
    r = random.Random(f"temporal {seed}")
    torch.manual_seed(seed)
    signal = torch.randn(1, r.choice(CHANNELS), r.choice([200, 500, 3000]) + r.randrange(50))
    x, layers, step = signal, [], r.choice([1, 1, 2, 3])
    for name in r.choices(list(BLOCKS), [3, 2, 1, 1, 1, 1, 1, 1, 2], k=r.randint(1, 6)):
        layer, stride = BLOCKS[name](r, x.shape[1])
        if name == "recurrent" and x.shape[2] > LONGEST_RECURRENCE:
            continue
        with torch.no_grad():
            y = trained(layer)(x) if x.shape[2] > 50 else None
        if y is not None and y.numel() < 100_000 and step * stride <= 12:
            x, step = y, step * stride
            layers.append(layer)
    return nn.Sequential(*layers, nn.Hardtanh(-4, 4)).eval(), signal, step
