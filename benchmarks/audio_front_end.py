"""Measures 40 log-mel bands from one 512-sample frame of PCM, against PyTorch.

    python -m benchmarks.audio_front_end SPEECH.wav

The frames are spread over a 16 kHz recording, which is also played 20, 40 and 60 dB quieter.
"""

from __future__ import annotations

import argparse
import wave
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.tables import print_table
from smidgen import cortex_m
from smidgen_testing.audio import LogMel

CORES = "cortex-m0plus", "cortex-m4+nofp", "cortex-m4", "cortex-m7", "cortex-m55"
LENGTH, FRAMES_PER_LEVEL = 512, 50
LEVELS_DB = 0, -20, -40, -60


def frames_of(recording: Path) -> Tensor:
    """int16 frames at every level, where 0 dB is the recording's peak at full scale."""
    with wave.open(str(recording)) as file:
        pcm = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
    speech = pcm.double() * 32767 / pcm.double().abs().max()
    frames = speech.unfold(0, LENGTH, len(speech) // FRAMES_PER_LEVEL)
    return torch.cat([(frames * 10 ** (level / 20)).round().short() for level in LEVELS_DB])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a mono WAV file of 16-bit samples")
    frames, model = frames_of(parser.parse_args(arguments).speech), LogMel(LENGTH)
    rows = []
    for core in CORES:
        build = cortex_m.compile(model, (frames[:1],), target=core, precision="float32")
        errors = (build.run(frames, on="qemu") - model(frames)).abs()
        report = build.measure([build.graph.encode([frames[FRAMES_PER_LEVEL // 2][None]])])
        figures = report.instructions, report.cycles, report.flash_bytes, report.arena_bytes
        rows.append((core, f"{errors.mean():.1e}", f"{errors.max():.1e}", *figures))
    header = "Mean error, dB", "Largest, dB", "Instructions", "Estimated cycles", "Flash", "Arena"
    print_table("40 log-mel bands from 512 samples", ("Core", *header), rows)


if __name__ == "__main__":
    main()
