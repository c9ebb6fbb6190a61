"""The permutes that remain in whole networks, from the importer through the layout passes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from smidgen.passes import layout_passes
from smidgen.quantizer import import_model
from smidgen_testing.graphs import Lambda, operators, rewritten

IMAGE, SIGNAL = (1, 4, 4, 4), (1, 4, 4)


def squeeze_excite(m, x):
    y = m.a(x)
    gate = m.fc(y.mean((2, 3))).sigmoid()
    return m.b(y * gate[:, :, None, None]) + x


def neck(m, x):
    first, second = m.a(x).chunk(2, 1)
    coarse = F.interpolate(F.max_pool2d(second, 2), scale_factor=2)
    return m.b(F.pad(torch.cat([F.silu(first), coarse], 1), (1, 0, 0, 1)))


def tokens(m, x):
    y = m.fc(F.layer_norm(m.a(x).flatten(2).transpose(1, 2), (4,)))
    return m.b(y.transpose(1, 2).relu().reshape(x.shape))


def two_branches(m, x):
    return m.head(torch.cat([m.a(x).flatten(1).relu(), m.b(x).flatten(1)], 1))


NETWORKS = {
    "squeeze-excite": (squeeze_excite, IMAGE, 0),
    "neck": (neck, IMAGE, 0),
    "tokens": (tokens, IMAGE, 0),
    "flatten": (two_branches, IMAGE, 0),
    "decoder": (lambda m, x: m.a(m.wide(x).relu().view(IMAGE)), (1, 4), 0),
    "temporal": (lambda m, x: m.c(F.pad(m.c(x).relu() + x, (2, 0))).amax(2), SIGNAL, 0),
    "channel softmax": (lambda m, x: m.b(m.a(x).softmax(1)), IMAGE, 0),
    "one group": (lambda m, x: m.b(F.group_norm(m.a(x), 1)), IMAGE, 0),
    "two groups": (lambda m, x: m.b(F.group_norm(m.a(x), 2)), IMAGE, 2),
    "pixel shuffle": (lambda m, x: F.pixel_shuffle(m.a(x), 2).relu(), IMAGE, 1),
    "channel shuffle": (
        lambda m, x: m.b(m.a(x).view(1, 2, 2, 4, 4).transpose(1, 2).reshape(IMAGE)),
        IMAGE,
        0,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_with_channels_last_only_necessary_permutes_remain(name):
    function, shape, left = NETWORKS[name]
    model = Lambda(
        function,
        a=nn.Conv2d(4, 4, 3, padding=1),
        b=nn.Conv2d(4, 4, 1),
        c=nn.Conv1d(4, 4, 3, padding=1),
        fc=nn.Linear(4, 4),
        wide=nn.Linear(4, 64),
        head=nn.Linear(128, 3),
    )
    x = torch.randn(shape)
    graph = import_model(model, (x,), calibration=[x], channels_last=True).graph
    result = rewritten(graph, *layout_passes())
    assert operators(result)["Permute"] == left, str(result)
