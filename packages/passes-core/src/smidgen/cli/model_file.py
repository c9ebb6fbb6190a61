"""The model's file: telling a `.pt2` from what else people have, and loading it."""

from __future__ import annotations

import importlib
import re
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from smidgen.errors import SmidgenError

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from smidgen.ir import Port

MAX_MODEL_BYTES = 2 << 30
"""Unpacked. That is 500 million float parameters."""

_EXPORT = 'torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")'
_FROM_WEIGHTS = f"load it into your nn.Module, then run {_EXPORT}"
_FROM_SOURCE = f"start from the PyTorch nn.Module, and run {_EXPORT}"
_COPY_AGAIN = "copy or export the file again"
_STATE_DICT = "a state dict or another pickle from torch.save()"

_BY_FIRST_BYTES = (
    (rb"PK", "truncated: its archive has no end", _COPY_AGAIN),
    (rb"....TFL3", "a TFLite model", _FROM_SOURCE),
    (rb"....ET\d\d", "an ExecuTorch program", _FROM_SOURCE),
    (rb'........\{"', "a state dict in safetensors", _FROM_WEIGHTS),
    (rb"\x08.[\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _FROM_SOURCE),
    (rb"\x80[\x02-\x05]", _STATE_DICT, _FROM_WEIGHTS),
    (rb"\x89HDF", "a Keras or HDF5 file", _FROM_SOURCE),
    (rb"\x93NUMPY", "a NumPy array", "give the model first, and samples with --calibration"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file with `git lfs pull`"),
    (rb"\Z", "empty", _COPY_AGAIN),
)
_BY_MEMBER = (
    (r".*/constants\.pkl", "a TorchScript model", _FROM_SOURCE),
    (r".*/data\.pkl", _STATE_DICT, _FROM_WEIGHTS),
    (r".*\.npy", "a NumPy archive", "give the model first, and samples with --calibration"),
    (r"model\.weights\.h5", "a Keras model", _FROM_SOURCE),
)
_PT2_MEMBER = r".*/archive_format|serialized_exported_program\.json"


def check_model(path: Path) -> None:
    """Refuse anything but a whole `.pt2` within the size limit. It runs nothing from the file."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise SmidgenError(f"the model '{path}' {cause}", f"write one with {_EXPORT}")
    with path.open("rb") as file:
        head = file.read(64)
    if not (head.startswith(b"PK") and zipfile.is_zipfile(path)):
        raise _wrong_kind(path, [row for row in _BY_FIRST_BYTES if re.match(row[0], head, re.S)])
    try:
        with zipfile.ZipFile(path) as archive:
            _check_archive(path, archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        raise SmidgenError(f"the model '{path}' is damaged: {error}", _COPY_AGAIN) from error


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in archive.namelist())

    if not has(_PT2_MEMBER):
        raise _wrong_kind(path, [row for row in _BY_MEMBER if has(row[0])])
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_MODEL_BYTES:
        raise SmidgenError(
            f"the model '{path}' holds {size:,} bytes, and the limit is {MAX_MODEL_BYTES:,}",
            "use a smaller model, or export it with a smaller example input",
        )
    # PyTorch does not verify checksums, and would load damaged weights without a word.
    for member in archive.infolist():
        if member.CRC:
            with archive.open(member) as content:
                while content.read(1 << 20):
                    pass


def _wrong_kind(path: Path, matches: list[tuple[object, str, str]]) -> SmidgenError:
    _, kind, remedy = matches[0] if matches else (None, "not an exported program", _FROM_SOURCE)
    return SmidgenError(f"the model '{path}' is {kind}; Smidgen needs a whole .pt2 file", remedy)


def load_model(path: Path) -> ExportedProgram:
    """Load a file that `check_model` has accepted."""
    import torch  # noqa: PLC0415 (slow to import)

    # A model that PT2E has converted calls the quantized_decomposed ops, which this registers.
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # what a bad archive raises is not documented
        raise SmidgenError(
            f"PyTorch {torch.__version__} cannot load '{path}': {_first_cause(error)}",
            "export it again with this PyTorch (--verbose shows its own messages); compile a "
            "model with custom ops from Python, where they are defined",
        ) from error


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def input_ports(program: ExportedProgram) -> list[Port]:
    """The model's tensor inputs. A dynamic size is the example input's."""
    import torch  # noqa: PLC0415 (slow to import)

    from smidgen.ir import Port  # noqa: PLC0415

    names = set(program.graph_signature.user_inputs)
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    traced = {
        name: value
        for name, value in values.items()
        if name in names and isinstance(value, torch.Tensor)
    }
    leaves = torch.utils._pytree.tree_leaves(program.example_inputs)
    examples = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    ports = []
    for index, (name, value) in enumerate(traced.items()):
        static = all(isinstance(size, int) for size in value.shape)
        shape = value.shape if static or not examples else examples[index].shape
        ports.append(Port(name, tuple(map(int, shape)), value.dtype))
    return ports
