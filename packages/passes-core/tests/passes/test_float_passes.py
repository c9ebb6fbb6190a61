"""The passes on float ATen graphs, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from smidgen.passes import ClampHardswishPass, FoldBatchNormPass, FoldConstantsPass
from smidgen_testing.graphs import Lambda, operators


def norm(kind, channels, **options):
    layer = kind(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        if tensor is not None:
            tensor.data.uniform_(0.5, 2)
    return layer


def after(step, model, shape, core=False):
    x = 3 * torch.randn(shape)
    expected = model(x.clone())
    program = torch.export.export(model, (x,))
    module = (program.run_decompositions() if core else program).module()
    step(module)
    assert not step(module).modified
    torch.testing.assert_close(module(x.clone()), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x.clone()), expected)
    return operators(module)


def norms(counts):
    return sum(count for name, count in counts.items() if "batch_norm" in name)


@pytest.mark.parametrize(
    ("layer", "shape", "left"),
    [
        (lambda: nn.Conv2d(4, 4, 3, groups=2, bias=False), (1, 4, 4, 4), 0),
        (lambda: nn.Conv1d(4, 4, 3, padding="same"), (1, 4, 4), 0),
        (lambda: nn.ConvTranspose2d(6, 4, 2, 2, groups=2), (1, 6, 2, 2), 0),
        (lambda: nn.Linear(4, 4, bias=False), (4, 4), 0),
        (lambda: nn.Linear(4, 4), (4, 4, 4), 1),  # these two normalize another axis
        (lambda: nn.Conv1d(4, 4, 1), (4, 4), 1),
    ],
)
def test_batch_norm_folds_where_it_normalizes_the_channels(layer, shape, left):
    model = nn.Sequential(layer(), norm(nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d, 4))
    assert norms(after(FoldBatchNormPass(), model.eval(), shape)) == left


def test_batch_norms_in_a_row_fold_in_core_aten():
    layers = [norm(nn.BatchNorm2d, 4, affine=affine) for affine in (False, True)]
    model = nn.Sequential(nn.ConvTranspose2d(4, 4, 2), *layers).eval()
    assert after(FoldBatchNormPass(), model, (1, 4, 2, 2), core=True) == {"convolution": 1}


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda m, x: m.bn(y := m.conv(x)) + y, 1),
        (lambda m, x: m.conv(m.bn(m.conv(x))), 0),
        (lambda m, x: m.batch(m.conv(x)), 1),
    ],
)
def test_other_users_and_batch_statistics_are_not_disturbed(function, left):
    batch = norm(nn.BatchNorm2d, 2, track_running_stats=False)
    model = Lambda(function, conv=nn.Conv2d(2, 2, 1), bn=norm(nn.BatchNorm2d, 2), batch=batch)
    assert norms(after(FoldBatchNormPass(), model, (1, 2, 4, 4))) == left


def test_batch_norm_in_training_stays():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    assert norms(after(FoldBatchNormPass(), model, (2, 2, 4, 4))) == 1


def through_a_view(_, x):
    y = x + 1
    F.hardswish(y[:4], inplace=True)
    return y


@pytest.mark.parametrize(
    ("function", "clamps"),
    [
        (lambda _, x: F.hardswish(x), 1),
        (lambda _, x: F.hardswish(x + x, inplace=True), 1),
        (lambda m, x: F.hardswish(y := m.linear(x)) + y, 1),
        (lambda _, x: F.hardswish(x.clamp(min=-5)), 2),
        (lambda _, x: F.hardswish(x.relu()), 0),
        (through_a_view, 1),
    ],
)
def test_hardswish_gets_one_clamp(function, clamps):
    counts = after(ClampHardswishPass(), Lambda(function, linear=nn.Linear(8, 8)), (64, 8))
    assert counts["clamp"] + counts["clamp_"] == clamps


def test_constants_fold():
    def function(m, x):
        first, second = m.c.t().chunk(2)
        return x @ (first * torch.arange(4)).exp_() + second[0]

    counts = after(FoldConstantsPass(), Lambda(function, c=torch.rand(4, 6)), (2, 3))
    assert counts == {"matmul": 1, "add": 1}


def test_random_numbers_and_state_are_no_constants():
    for function in (lambda m, x: x + torch.rand(3), lambda m, x: x + m.c.add_(1) * 2):
        module = torch.export.export(Lambda(function, c=torch.zeros(3)), (torch.zeros(3),)).module()
        assert not FoldConstantsPass()(module).modified
