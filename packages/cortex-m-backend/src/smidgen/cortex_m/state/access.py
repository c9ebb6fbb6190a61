"""The ops that read and write the state's area, which is their first input.

Their references are those of the first run, which is the one that a trace checks.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    CFunction,
    Data,
    Input,
    Kernel,
    Layer,
    Output,
    SelfCompiling,
    Struct,
    Work,
)
from smidgen.firmware import Untraceable
from smidgen.ir import BOOLEAN, TensorType, Value
from smidgen.ir.types import Shape

_SOURCE = Path(__file__).with_name("state.c")
_WORD = 4
_MOST_OVERREAD = 15
"""Each kernel claims it, since a buffer that is overread may move into the area's place."""

_PER_COPY = Work(cycles=45, instructions=33)
_PER_BYTE = Work(cycles=0.85, instructions=0.55)
"""Of a call of newlib's `memcpy` with the code around it, on a Cortex-M4."""


@dataclass(frozen=True)
class Ring:
    """A delay line at `offset` in the area: its rows, and then a word with their oldest byte."""

    offset: int
    rows: int
    line: TensorType
    source: TensorType

    @staticmethod
    def extra_bytes(nbytes: int) -> int:
        return -nbytes % _WORD + _WORD

    @property
    def row_length(self) -> int:
        return self.line.numel // self.rows

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """What each of its C functions starts with."""
        oldest = self.line.nbytes + self.extra_bytes(self.line.nbytes) - _WORD
        fields = {
            "rows": self.rows,
            "row_bytes": self.line.nbytes // self.rows,
            "new_bytes": self.source.nbytes // self.rows,
        }
        return Struct("ring_params", fields), Input(0, self.offset), Input(0, self.offset + oldest)


def _kernel(name: str, function: str, copies: int, nbytes: int, *arguments: Argument) -> Kernel:
    work = _PER_COPY * copies + _PER_BYTE * nbytes
    call = Call(CFunction(function, _SOURCE), arguments, work=work)
    return Kernel(name, (call,), overread=_MOST_OVERREAD)


@dataclass(frozen=True, eq=False)
class LoadState(SelfCompiling):
    """A copy of the state at `offset`."""

    offset: int
    kind: TensorType
    initial: Tensor

    def infer(self, area: TensorType) -> TensorType:
        return self.kind

    def compute(self, area: Value) -> Tensor:
        return self.initial

    def kernel(self, layer: Layer) -> Kernel:
        size = self.kind.nbytes
        return _kernel("state load", "copy_state", 1, size, Input(0, self.offset), Output(), size)


@dataclass(frozen=True, eq=False)
class _Write(SelfCompiling, Untraceable):
    """Its result means nothing, and its inputs after the second are only waited for."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType.of((1,), BOOLEAN)

    def compute(self, *inputs: Value) -> Tensor:
        return torch.zeros(1, dtype=torch.int8)


@dataclass(frozen=True, eq=False)
class StoreState(_Write):
    """Makes its second input the state at `offset`."""

    offset: int

    def kernel(self, layer: Layer) -> Kernel:
        size = layer.inputs[1].nbytes
        return _kernel("state store", "copy_state", 1, size, Input(1), Input(0, self.offset), size)


@dataclass(frozen=True, eq=False)
class AdvanceRing(_Write):
    """Writes its second input over the ring's oldest frames."""

    ring: Ring

    def kernel(self, layer: Layer) -> Kernel:
        ring = self.ring
        copies, size = 2 * ring.rows, ring.source.nbytes
        return _kernel("ring advance", "advance_ring", copies, size, *ring.arguments, Input(1))


@dataclass(frozen=True, eq=False)
class ReadRing(SelfCompiling):
    """Of each of the ring's rows, followed by that of the second input if there is one, `picks`."""

    ring: Ring
    picks: Tensor
    shape: Shape
    initial: Tensor

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.ring.line.with_shape(self.shape)

    def compute(self, area: Value, *newest: Value) -> Tensor:
        parts = [x.reshape(self.ring.rows, -1) for x in (self.initial, *(x.data for x in newest))]
        return torch.cat(parts, 1)[:, self.picks].reshape(self.shape)

    def kernel(self, layer: Layer) -> Kernel:
        ring, picks = self.ring, self.picks
        apart = (picks[1:] != picks[:-1] + 1) | (picks[1:] == ring.row_length)
        firsts = torch.cat([torch.tensor([0]), apart.nonzero().flatten() + 1])
        lengths = firsts.diff(append=torch.tensor([len(picks)]))
        pieces = torch.stack([picks[firsts], lengths], 1) * ring.line.dtype.itemsize
        newest = Input(len(layer.inputs) - 1)
        arguments = *ring.arguments, newest, Output(), Data.of(pieces.int(), "pieces"), len(pieces)
        copies = ring.rows * (len(pieces) + 1)
        return _kernel("ring read", "read_ring", copies, layer.output.nbytes, *arguments)
