"""Sound files, in the encodings that recorders write."""

import wave

import numpy as np
import pytest
import soundfile
import torch

from smidgen.ir import Port, SmidgenError
from smidgen.samples import find_samples, read_samples

PCM = np.random.default_rng(0).integers(-30_000, 30_000, (200, 2)).astype(np.int16)
MONO = PCM[:, 0] / 32768


def read(path, shape=(1, 100), dtype=torch.float32):
    return read_samples(find_samples(path), [Port("sound", shape, dtype)])


def joined(stored):
    return torch.cat([x for (x,) in stored.samples]).flatten()


def save(path, sound=MONO, rate=16_000, **options):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, sound, rate, **options)
    return path


@pytest.mark.parametrize(
    ("subtype", "container", "error"),
    [
        ("PCM_16", "WAV", 0), ("PCM_24", "WAV", 0), ("PCM_24", "WAVEX", 0), ("PCM_32", "WAV", 0),
        ("FLOAT", "WAV", 0), ("DOUBLE", "WAV", 0), ("PCM_16", "RF64", 0),
        ("PCM_U8", "WAV", 1 / 128), ("ULAW", "WAV", 1 / 32),
    ],
)  # fmt: skip
def test_every_encoding_gives_the_same_sound(tmp_path, subtype, container, error):
    path = save(tmp_path / "a.WAV", subtype=subtype, format=container)
    np.testing.assert_allclose(joined(read(path)), MONO, atol=error + 1e-7)
    np.testing.assert_allclose(joined(read(path, dtype=torch.int16)), PCM[:, 0], atol=error * 32768)


def test_stereo_goes_along_either_axis(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(PCM.tobytes())
    assert np.array_equal(read(tmp_path, (1, 2, 100), torch.int16).samples[1][0][0], PCM[100:].T)
    assert np.array_equal(read(tmp_path, (1, 100, 2), torch.int16).samples[1][0][0], PCM[100:])


def test_silence_fills_a_short_end_and_folders_are_classes(tmp_path):
    save(tmp_path / "no/a.wav", MONO[:30])
    save(tmp_path / "yes/a.wav")
    stored = read(tmp_path)
    np.testing.assert_array_equal(joined(stored), [*MONO[:30], *[0] * 70, *MONO])
    assert stored.labels(2).tolist() == [0, 1, 1]
    assert "16,000 Hz, and gave 3 samples; silence fills the end of 1 file" in stored.notes[0]


REFUSED = {
    r"sample rate differs: .*b\.wav' has 44,100": lambda to: save(to / "b.wav", rate=44_100),
    r"channel count differs: .*b\.wav' has 2": lambda to: save(to / "b.wav", PCM),
    r"b\.wav' cannot be read": lambda to: (to / "b.wav").write_bytes(b"RIFF"),
    "2 channels, which does not fit": lambda to: save(to / "a.wav", PCM),
    "NaN": lambda to: save(to / "b.wav", MONO * np.nan, subtype="FLOAT"),
    "has no samples": lambda to: save(to / "a.wav", MONO[:0]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals_name_the_file(tmp_path, words):
    save(tmp_path / "a.wav")
    REFUSED[words](tmp_path)
    with pytest.raises(SmidgenError, match=words) as refusal:
        read(tmp_path)
    assert refusal.value.remedy
