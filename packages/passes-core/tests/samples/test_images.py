"""Folders of images, as cameras and data sets leave them."""

import numpy as np
import pytest
import torch
from PIL import Image

from smidgen.ir import Port, SmidgenError
from smidgen.samples import find_samples, read_samples

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def read(path, shape=(1, 3, 4, 6), input_range=(0, 255), dtype=torch.float32):
    return read_samples(find_samples(path), [Port("x", shape, dtype)], input_range)


def save(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def on_its_side(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return save(path / "a.png", np.rot90(PIXELS).copy(), exif=exif)


def with_litter(path):
    (path / "._a.png").write_bytes(b"\0\5\26\7")
    (path / "Thumbs.db").write_bytes(b"")
    return save(path / "a.PNG").parent


@pytest.mark.parametrize(
    "write",
    [
        lambda to: save(to / "a.png"),
        lambda to: save(to / "really a png.jpg", format="PNG"),
        lambda to: save(to / "a.png", np.dstack([PIXELS, GREY])),
        lambda to: save(to / "a.png", Image.fromarray(PIXELS).quantize()),
        on_its_side,
        with_litter,
    ],
)
def test_the_same_picture_gives_the_same_sample(tmp_path, write):
    stored = read(write(tmp_path))
    [(found,)] = stored.samples
    assert np.array_equal(found, PIXELS.transpose(2, 0, 1)[None]) and not stored.notes


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)])
@pytest.mark.parametrize("shape", [(1, 1, 4, 6), (1, 4, 6, 1), (1, 4, 6)])
def test_grey_images_of_any_depth(tmp_path, pixels, shape):
    [(found,)] = read(save(tmp_path / "a.png", pixels), shape).samples
    assert np.array_equal(found, GREY.reshape(shape))


def test_the_range_may_be_imagenets(tmp_path):
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    ends = -mean / deviation, (1 - mean) / deviation
    [(found,)] = read(save(tmp_path / "a.png"), (1, 4, 6, 3), ends).samples
    np.testing.assert_allclose(found[0], (PIXELS / 255 - mean) / deviation, atol=1e-6)


def test_another_size_is_scaled_and_cropped_with_a_note(tmp_path):
    wide = np.zeros((40, 100, 3), np.uint8)
    wide[:, 10:90] = 200
    stored = read(save(tmp_path / "a.jpg", wide, quality=100).parent)
    np.testing.assert_allclose(stored.samples[0][0], 200, atol=2)
    assert "centre-cropped to 6x4 pixels: 1 of 1 image" in stored.notes[0]


def test_folders_are_classes(tmp_path):
    for name in ("pets/dog/1", "pets/cat/2", "pets/cat/10", "digits/7/a", "digits/12/a"):
        save(tmp_path / f"{name}.png")
    pets, digits = read(tmp_path / "pets", (2, 3, 4, 6)), read(tmp_path / "digits")
    assert [len(x) for (x,) in pets.samples] == [2, 1]
    assert pets.labels(2).tolist() == [0, 0, 1] and "'dog' is 1" in pets.notes[0]
    assert pets.labels(3) is None  # which class is missing?
    assert digits.labels(20).tolist() == [7, 12] and digits.labels(10) is None


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-40])
    return path


REFUSED = {
    "nothing says what values": lambda file: read(file, input_range=None),
    "a.png' cannot be read": lambda file: read(cut_short(file)),
    "is no grey or RGB image": lambda file: read(file, (1, 5, 4, 6)),
    "channels first or last": lambda file: read(file, (1, 3, 3, 3)),
    "has 2 channels": lambda file: read(file, input_range=([0, 0], [1, 1])),
    "cannot hold 0 to 255": lambda file: read(file, dtype=torch.int8),
    "cannot hold -1 to 1": lambda file: read(file, input_range=(-1, 1), dtype=torch.uint8),
    "the limit is 4,294,967,296": lambda file: read(file, (1, 3, 40_000, 40_000)),
    "pixels": lambda file: read(save(file, Image.new("1", (10_000, 10_000)))),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals_name_the_cause(tmp_path, words):
    with pytest.raises(SmidgenError, match=words) as refusal:
        REFUSED[words](save(tmp_path / "a.png"))
    assert refusal.value.remedy
