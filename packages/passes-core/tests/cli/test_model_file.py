import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from smidgen.cli import model_file
from smidgen.ir import SmidgenError

MODEL = nn.Linear(64, 2).eval()


def load(path):
    return model_file.find_loader(path, {})()


def written(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.fixture(scope="module")
def pt2():
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(MODEL, (torch.ones(3, 64),), dynamic_shapes=shapes)
    return written(lambda file: torch.export.save(program, file))


def without_program(data):
    def copy(file):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
            for name in old.namelist():
                new.writestr(name, b"{" if name.endswith("model.json") else old.read(name))

    return written(copy)


def torchscript(file):
    """The members of such an archive, since torch 2.16 can no longer write one."""
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl", "version"):
            archive.writestr(f"model/{name}", b"")


KINDS = {
    "state dict or": lambda _: written(lambda file: torch.save(MODEL.state_dict(), file)),
    "another pickle": lambda _: written(
        lambda file: torch.save(MODEL.state_dict(), file, _use_new_zipfile_serialization=False)
    ),
    "safetensors": lambda _: safetensors.torch.save(MODEL.state_dict()),
    "TorchScript": lambda _: written(torchscript),
    "ONNX(?s:.*)install smidgen-importers": lambda _: b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0",
    "TFLite(?s:.*)install smidgen-importers": lambda _: b"\x1c\0\0\0TFL3" + bytes(40),
    "ExecuTorch": lambda _: b"\x1c\0\0\0ET12" + bytes(40),
    "NumPy archive": lambda _: written(lambda file: np.savez(file, np.ones(2))),
    "Git LFS": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "not an exported program": lambda _: b"import torch\n",
    "is empty": lambda _: b"",
    "truncated": lambda good: good[: len(good) // 2],
    "damaged": lambda good: good.replace(MODEL.weight.detach().numpy().tobytes(), bytes(512)),
    "cannot load": without_program,
}


@pytest.mark.parametrize("words", KINDS)
def test_other_kinds_of_file_are_named_by_their_content(tmp_path, pt2, words, monkeypatch):
    monkeypatch.setattr(model_file, "entry_points", lambda group: [])
    path = tmp_path / "model.pt2"
    path.write_bytes(KINDS[words](pt2))
    with pytest.raises(SmidgenError, match=words) as refusal:
        load(path)
    assert refusal.value.remedy


def test_any_name_will_do(tmp_path, pt2):
    path = tmp_path / "мой 模型.pt"
    path.write_bytes(pt2)
    assert torch.equal(load(path).module()(torch.ones(3, 64)), MODEL(torch.ones(3, 64)))


def test_a_wrong_byte_in_the_archives_index_is_no_traceback(tmp_path, pt2):
    refused = 0
    for at in range(len(pt2) - 200, len(pt2)):
        (tmp_path / "model.pt2").write_bytes(pt2[:at] + bytes([pt2[at] ^ 0x81]) + pt2[at + 1 :])
        try:
            model_file.find_loader(tmp_path / "model.pt2", {})
        except SmidgenError:
            refused += 1
    assert refused > 50


def test_the_size_limit_is_checked_before_anything_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.pt2", "w") as archive:
        archive.writestr("big/archive_format", "pt2")
        archive.infolist()[0].file_size = 3 << 30
    with pytest.raises(SmidgenError, match="the limit is 2,147,483,648"):
        load(tmp_path / "big.pt2")
