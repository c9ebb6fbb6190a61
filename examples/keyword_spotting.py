"""Train a keyword spotter on synthetic speech, and find its word in a long recording on a Cortex-M.

The model is compiled as it was trained, on windows of PCM and with its front end. The build takes
40 ms of new sound a run. Run it with `python examples/keyword_spotting.py`; it needs espeak-ng.
"""

import io
import random
import subprocess

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smidgen import cortex_m

RATE = 16_000
FRAME, HOP, BANDS = 400, 320, 24
WINDOW = FRAME + 42 * HOP  # 0.87 seconds
STEP = 2 * HOP
KEYWORD = "marvin"
OTHER_WORDS = ("margin", "morning", "seven", "window", "happy", "garden", "stop", "number")
VOICES = ("en-us", "en-gb", "en-us+f2", "en-gb+m3", "en-us+m5", "en-gb+f4")


class LogMel(nn.Module):
    """From 16-bit PCM to the logarithms of mel bands, as `[batch, band, frame]`."""

    def __init__(self) -> None:
        super().__init__()
        mels = torch.linspace(100, 2800, BANDS + 2)
        edges = 700 * (10 ** (mels / 2595) - 1)
        hertz = torch.linspace(0, RATE / 2, FRAME // 2 + 1)[:, None]
        rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
        falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
        self.register_buffer("bank", torch.minimum(rising, falling).clamp(min=0))
        self.register_buffer("taper", torch.hann_window(FRAME))

    def forward(self, pcm: Tensor) -> Tensor:
        sound = pcm.float() / 32768
        spectrum = torch.stft(
            sound, FRAME, HOP, window=self.taper, center=False, return_complex=True
        )
        return ((spectrum.abs() ** 2).mT @ self.bank + 1e-3).log().mT


def classifier() -> nn.Module:
    """It does not pad along time, so the stream gives the bits of the windowed model."""
    return nn.Sequential(
        nn.Conv1d(BANDS, 24, 3, stride=2), nn.BatchNorm1d(24), nn.ReLU(),
        nn.Conv1d(24, 24, 3, dilation=2), nn.BatchNorm1d(24), nn.ReLU(),
        nn.Conv1d(24, 24, 3, dilation=3), nn.BatchNorm1d(24), nn.ReLU(),
        nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(24, 2),
    )  # fmt: skip


def spoken(word: str) -> Tensor:
    """The word in a random voice, at a random speed and pitch."""
    voice = (
        "-v",
        random.choice(VOICES),
        f"-s{random.randint(150, 200)}",
        f"-p{random.randint(30, 70)}",
    )
    wav = subprocess.run(
        ["espeak-ng", "--stdout", "-z", *voice, word], capture_output=True, check=True
    )
    sound, rate = soundfile.read(io.BytesIO(wav.stdout), dtype="float32")
    resampled = F.interpolate(
        torch.tensor(sound)[None, None], scale_factor=RATE / rate, mode="linear"
    )
    return resampled.flatten()[:WINDOW]


def recorded(sound: Tensor) -> Tensor:
    """As a microphone gives it, with some noise."""
    noisy = sound + 0.003 * torch.randn_like(sound)
    return (noisy * 32767).clamp(-32768, 32767).to(torch.int16)


def training_windows() -> tuple[Tensor, Tensor]:
    """Words at random places. A word that the window cuts in half is not the keyword."""
    windows, labels = [], []
    for word in [KEYWORD] * 30 + [*OTHER_WORDS] * 8:
        sound = spoken(word)
        around = F.pad(sound, (WINDOW, WINDOW))
        whole = [random.randint(len(sound), WINDOW) for _ in range(6)]
        cut = [
            random.randint(0, len(sound) // 2),
            WINDOW + random.randint(len(sound) // 2, len(sound)),
        ]
        for start in whole + cut:
            windows.append(recorded(around[start : start + WINDOW] * random.uniform(0.2, 1)))
            labels.append(word == KEYWORD and start in whole)
    return torch.stack(windows), torch.tensor(labels).long()


def trained_model(windows: Tensor, labels: Tensor) -> nn.Module:
    front_end, network = LogMel(), classifier()
    features = front_end(windows)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    for _ in range(15):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(network(features[batch]), labels[batch]).backward()
            optimizer.step()
    return nn.Sequential(front_end, network).eval()


def long_recording() -> tuple[Tensor, list[float]]:
    """Newly spoken words with pauses between them, and the seconds at which each keyword ends."""
    words = [KEYWORD] * 3 + [*OTHER_WORDS]
    random.shuffle(words)
    sound, ends = torch.zeros(RATE), []
    for word in words:
        sound = torch.cat([sound, spoken(word) * 0.6])
        ends += [len(sound) / RATE] * (word == KEYWORD)
        sound = F.pad(sound, (0, RATE))
    return recorded(sound[: len(sound) // STEP * STEP]), ends


def detections(scores: Tensor) -> list[float]:
    """The seconds at which the keyword has led for four steps, at most one a second."""
    leading = (scores.softmax(-1)[:, 0, 1] > 0.9).unfold(0, 4, 1).all(1)
    times: list[float] = []
    for step in leading.nonzero().flatten().tolist():
        time = (step + 4) * STEP / RATE
        if time > WINDOW / RATE and not (times and time < times[-1] + 1):
            times.append(time)
    return times


def main() -> tuple[list[float], list[float]]:
    random.seed(0)
    torch.manual_seed(0)
    windows, labels = training_windows()
    model = trained_model(windows, labels)
    build = cortex_m.compile(
        model,
        (windows[:1],),
        calibration=windows[::12],
        target="cortex-m4",
        name="kws",
        stream_axis=1,
        stream_step=STEP,
        clock_mhz=80,
    )
    recording, said = long_recording()
    found = detections(build.run_stream(recording.view(-1, 1, STEP), on="qemu"))
    print(build.report, end="\n\n")
    print(f"In {len(recording) / RATE:.0f} seconds of sound, '{KEYWORD}'")
    print(f"  ends at:             {', '.join(f'{time:.1f} s' for time in said)}")
    print(f"  is found on QEMU at: {', '.join(f'{time:.1f} s' for time in found)}")
    return said, found


if __name__ == "__main__":
    main()
