"""Models that are compiled on whole sequences and run a few frames at a time."""

import pytest
import torch
from torch import nn

from smidgen import cortex_m
from smidgen.errors import SmidgenError
from smidgen_testing.models import Model, of, trained

SIGNALS = torch.randn(4, 1, 3, 49, generator=torch.Generator().manual_seed(0))


def both(model, step=1, signals=SIGNALS, axis=2):
    """The build for whole sequences, and the one that streams."""
    arguments = trained(model), (signals[0],)
    options = {"calibration": signals, "target": "cortex-m4", "check": False}
    whole = cortex_m.compile(*arguments, **options)
    return whole, cortex_m.compile(*arguments, **options, stream_axis=axis, stream_step=step)


def in_steps(signal, step, axis=2):
    return torch.stack(signal.narrow(axis, 0, signal.shape[axis] // step * step).split(step, axis))


def recurrent(rnn, then=lambda y: y.mT):
    return Model(lambda m, x: then(m.rnn(x.mT)[0]), rnn=rnn)


def along_frequency():
    def forward(m, x):
        return m.rnn(x.permute(1, 2, 0))[0].permute(2, 0, 1).flatten(0, 1)[None]

    return Model(forward, rnn=nn.GRU(1, 2, bidirectional=True))


SEQUENCES = {
    "causal": (
        lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(3, 4, 3, 1, 0, 2)),
        1,
        0,
    ),
    "padded twice": (
        lambda: nn.Sequential(nn.Conv1d(3, 4, 5, 1, 2), nn.Conv1d(4, 2, 3, 1, 1)),
        3,
        3,
    ),
    "strided": (lambda: nn.Sequential(nn.Conv1d(3, 4, 4, 2), nn.MaxPool1d(3, 2, 1)), 4, 1),
    "transposed": (lambda: nn.ConvTranspose1d(3, 2, 4, 2, 1), 1, 2),
    "late recurrence": (
        lambda: nn.Sequential(nn.Conv1d(3, 4, 3, 1, 1), recurrent(nn.LSTM(4, 5, batch_first=True))),
        2,
        2,
    ),
    "recurrence within a frame": (along_frequency, 2, 0),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_has_the_same_bits_after_the_stated_delay(name):
    make, step, delay = SEQUENCES[name]
    whole, stream = both(make(), step)
    assert stream.report.outputs[0].delay == delay
    assert f"#define MODEL_OUTPUT_0_DELAY {delay}\n" in stream.files["model.h"].decode()
    found = torch.cat([*stream.run_stream(in_steps(SIGNALS[1], step), on="host")], 2)[..., delay:]
    expected = whole.run(SIGNALS[1])
    assert found.shape[2] >= expected.shape[2] - 4
    assert torch.equal(found, expected[..., : found.shape[2]])


def attention(x):
    return nn.functional.scaled_dot_product_attention(x.mT, x.mT, x.mT).mean(1)


HEADS = {
    "flatten": lambda: nn.Sequential(nn.Flatten(), nn.Linear(4 * 23, 5)),
    "mean": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.AdaptiveAvgPool1d(1)),
    "last frame": lambda: of(lambda x: x[..., -1]),
    "attention": lambda: of(attention),
    "both ways": lambda: recurrent(nn.GRU(4, 2, batch_first=True, bidirectional=True), torch.sum),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_sees_the_latest_window(name):
    whole, stream = both(nn.Sequential(nn.Conv1d(3, 4, 4, 2), nn.ReLU(), HEADS[name]()), 2)
    signal = torch.cat([*SIGNALS[:2]], 2)[..., :60]
    found = stream.run_stream(in_steps(signal, 2))
    for run in range(24, 30):
        assert torch.equal(found[run], whole.run(signal[..., 2 * run + 2 - 49 : 2 * run + 2]))
    convolution = next(layer for layer in stream.report.layers if layer.macs)
    assert convolution.macs == 4 * 3 * 4


@pytest.mark.parametrize(
    ("model", "step", "axis", "message"),
    [
        (recurrent(nn.GRU(3, 2, batch_first=True, bidirectional=True)), 1, 2, "'rnn'.*backwards"),
        (nn.Sequential(nn.Conv1d(3, 2, 3, 2), nn.AvgPool1d(3)), 4, 2, "(?s)'1'.*stream_step=6"),
        (nn.ReLU(), 1, 3, "has no axis 3"),
        (nn.ReLU(), 1, 0, "too few frames"),
    ],
)
def test_what_cannot_stream_is_refused_by_layer(model, step, axis, message):
    with pytest.raises(SmidgenError, match=message):
        both(model, step, axis=axis)
