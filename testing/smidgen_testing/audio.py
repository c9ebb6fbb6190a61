"""An audio front end in plain PyTorch, with the operators that torchaudio's transforms use."""

import math

import torch
from torch import nn


def mel_bank(bins, bands, rate=16000):
    """`[bins, bands]` triangles that are evenly spaced on the HTK mel scale."""
    mels = torch.linspace(0, 2595 * math.log10(1 + rate / 2 / 700), bands + 2)
    corners, hertz = 700 * (10 ** (mels / 2595) - 1), torch.linspace(0, rate / 2, bins)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    return torch.minimum(rising, falling).clamp(min=0)


def dct_matrix(bands, coefficients):
    angles = (torch.arange(bands)[:, None] + 0.5) * torch.arange(coefficients) * (math.pi / bands)
    return angles.cos() * math.sqrt(2 / bands)


class LogMel(nn.Module):
    """Decibels `[batch, bands, frames]` from int16 PCM, or from floats of full scale 1."""

    def __init__(self, length=512, hop=160, bands=40, center=False):
        super().__init__()
        self.length, self.hop, self.center = length, hop, center
        self.register_buffer("window", torch.hann_window(length))
        self.register_buffer("bank", mel_bank(length // 2 + 1, bands))

    def forward(self, samples):
        signal = samples if samples.is_floating_point() else samples.float() / 32768
        spectrum = torch.stft(
            signal,
            self.length,
            self.hop,
            window=self.window,
            center=self.center,
            return_complex=True,
        )
        energies = (spectrum.abs().pow(2.0).transpose(1, 2) @ self.bank).transpose(1, 2)
        return 10 * energies.clamp(min=1e-10).log10()
