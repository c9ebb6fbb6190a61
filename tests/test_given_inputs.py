"""What a user hands over is taken for what it is, or refused."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
import soundfile
import torch
from torch import nn

from smidgen import cortex_m, importers
from smidgen.errors import SmidgenError
from smidgen_testing.builds import Command
from smidgen_testing.models import Model, eager

QUANTIZED = """<ir_version: 8, opset_import: ["" : 17]>
g (int8[1,3] x) => (float[1,3] y) <float s = {0.5}, int8 z = {10}> {
    a = DequantizeLinear(x, s, z)  b = Relu(a)
    c = QuantizeLinear(b, s, z)  y = DequantizeLinear(c, s, z) }"""


def test_an_int8_array_for_a_files_int8_input_is_its_codes(tmp_path, capfd):
    onnx.save(onnx.parser.parse_model(QUANTIZED), tmp_path / "m.onnx")
    build = cortex_m.compile(importers.load(tmp_path / "m.onnx"), target="cortex-m4")
    codes, real = np.int8([[-20, 10, 31]]), [[0, 0, 10.5]]
    assert build.run(codes).tolist() == real == build.run(torch.tensor([[-15, 0, 10.5]])).tolist()

    build.save(tmp_path / "out")
    np.save(tmp_path / "x.npy", codes)
    Command(capfd)("run", f"{tmp_path}/out", "-i", f"{tmp_path}/x.npy", "-o", f"{tmp_path}/y.npy")
    assert np.load(tmp_path / "y.npy").tolist() == real


def test_a_test_of_indices_does_not_widen_their_range():
    model = Model(lambda m, i: m.table[i] * (i != 0)[..., None], table=torch.randn(10, 4)).eval()
    tokens = torch.tensor([[0, 9, -10]])
    build = cortex_m.compile(model, (tokens,), precision="float32")
    torch.testing.assert_close(build.run(tokens), eager(model, (tokens,)))
    assert "from 0 to 9." in build.files["model.h"].decode()
    with pytest.raises(SmidgenError, match="outside -10 to 9"):
        build.run(tokens + 1)


def test_the_columns_of_an_input_may_index_tables_of_several_sizes():
    """Both the self-test and the look at whether rows interact make up inputs."""
    layers = {"few": nn.Embedding(3, 4), "many": nn.Embedding(100, 4), "head": nn.Linear(4, 2)}
    model = Model(lambda m, i: m.head(m.few(i[:, 0]) + m.many(i[:, 1])), **layers).eval()
    tokens = torch.tensor([[2, 99], [0, 5], [1, 40]])
    build = cortex_m.compile(model, (0 * tokens[:2],), precision="float32", self_test=True)
    torch.testing.assert_close(build.run(tokens), eager(model, (tokens,)))


def test_the_self_test_of_a_stream_keeps_each_index_inside_its_table():
    layers = {"few": nn.Embedding(3, 4), "many": nn.Embedding(100, 4)}
    model = Model(lambda m, i, h: (h + m.few(i[:, 0]), m.many(i[:, 1])), **layers).eval()
    tokens, options = torch.tensor([[2, 99]]), {"precision": "float32", "self_test": True}
    build = cortex_m.compile(
        model, (tokens, torch.zeros(1, 4)), calibration=tokens, state={1: 1}, **options
    )
    assert max(memoryview(build.interface.self_test.inputs[0]).cast("i")) < 3


def test_calibration_and_validation_need_one_sample_rate(tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, 1600)
    soundfile.write(tmp_path / "a.wav", noise, 16_000)
    soundfile.write(tmp_path / "b.wav", noise, 44_100)
    sounds = {"calibration": tmp_path / "a.wav", "validation": tmp_path / "b.wav"}
    with pytest.raises(SmidgenError, match=r"a.wav' at 16,000 Hz and in .*b.wav' at 44,100 Hz"):
        cortex_m.compile(nn.Linear(16, 2).eval(), (torch.zeros(1, 16),), **sounds)


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("member", ["sample_inputs/model.pt", "constants/opaque_obj_0"])
def test_a_pickled_object_in_a_pt2_file_is_not_loaded(tmp_path, monkeypatch, capfd, member):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1, 2),)), "clean.pt2")
    torch.save(MakesAFile(), saved := io.BytesIO())
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("model.pt2", "w") as changed:
        files = {name: clean.read(name) for name in clean.namelist()}
        content = saved.getvalue() if member.endswith(".pt") else pickle.dumps(MakesAFile())
        for name, data in (files | {f"clean/data/{member}": content}).items():
            changed.writestr(name, data)
    assert "pickled object" in Command(capfd).refusal("compile", "model.pt2", "-t", "cortex-m4")
    assert not (tmp_path / "ran").exists()


def test_a_save_keeps_each_edit_beside_the_new_file(tmp_path):
    build = cortex_m.compile(nn.ReLU(), (torch.ones(1, 2),), precision="float32", name="net")
    build.save(tmp_path)
    for edit in (b"/* first */", b"/* second */"):
        (tmp_path / "net.h").write_bytes(edit)
        build.save(tmp_path)
    build.save(tmp_path)
    kept = {path.name: path.read_bytes() for path in tmp_path.glob("*.edited")}
    assert kept == {"net.h.edited": b"/* first */", "net.h.2.edited": b"/* second */"}
    assert (tmp_path / "net.h").read_bytes() == build.files["net.h"]
