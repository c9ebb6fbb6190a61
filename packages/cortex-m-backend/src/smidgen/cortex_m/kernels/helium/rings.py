"""Copies frames out of a delay line's ring, whose layout `portable.rings` describes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from smidgen.cortex_m.assembler import Q0, Reg, Routine
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    VECTOR_BYTES,
    HeliumAssembler,
    unaligned_share,
    vectors_for,
)
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output, Work
from smidgen.cortex_m.kernels.portable.rings import RingRead
from smidgen.ir import ops

_ROW, _NEW_ROW = Reg(0, "ring's row"), Reg(1, "new row")
_OUTPUT, _SHAPE = Reg(2, "output"), Reg(3, "shape")
_PIECE = Reg(4, "next piece")
_ROOM = Reg(5, "bytes before the row's end")
_LEFT = Reg(6, "bytes left")
_FROM = Reg(7, "source")
_ROWS, _PIECES = Reg(8, "rows"), Reg(9, "pieces")
_ROW_BYTES, _OLDEST, _TO = Reg(10, "row's bytes"), Reg(11, "oldest byte"), Reg(12, "target")

_FIELDS = "rows", "row_bytes", "new_bytes", "oldest_at", "pieces"
"""The words of the shape. Each piece's start and size follow them."""


def read(layer: Layer, op: ops.Delay) -> Iterator[Kernel]:
    ring = RingRead.of(layer, op)
    fields = [ring.rows, ring.row_bytes, ring.new_bytes, ring.oldest_at, len(ring.pieces)]
    shape = Data.of(torch.cat([torch.tensor(fields), ring.pieces.flatten()]).int(), "shape")
    starts, sizes = ring.pieces.T.tolist()
    # Each piece from the ring is priced as if it went round the end, and so took two copies.
    wraps = sum(start < ring.row_bytes for start in starts)
    copies, vectors = len(sizes) + wraps, sum(map(vectors_for, sizes))
    counts = {
        "rows": ring.rows,
        "pieces": len(sizes),
        "new pieces": 1 - wraps / len(sizes),
        "copies of a piece": copies / len(sizes),
        "vectors": (vectors + wraps) / copies,
    }
    unaligned = unaligned_share(ring.row_bytes, ring.new_bytes, *starts, *sizes)
    call = Call(
        _routine(),
        (Input(), Input(len(layer.inputs) - 1), Output(), shape),
        counts=counts,
        work=Work(cycles=2 * ring.rows * vectors * unaligned),
    )
    yield Kernel("helium ring read", (call,))


@cache
def _routine() -> Routine:
    asm = HeliumAssembler("read_ring", "(ring, new frames, output, shape): copies frames out.")
    field = {name: _SHAPE[4 * index] for index, name in enumerate(_FIELDS)}
    asm.ldr(_OLDEST, field["oldest_at"])
    asm.ldr(_OLDEST, _ROW[_OLDEST])
    asm.ldr(_ROW_BYTES, field["row_bytes"])
    asm.ldr(_ROWS, field["rows"])
    with asm.loop(_ROWS, turns="rows"):
        asm.add_constant(_PIECE, _SHAPE, 4 * len(_FIELDS))
        asm.ldr(_PIECES, field["pieces"])
        with asm.loop(_PIECES, turns="pieces"):
            _locate_piece(asm)
            _copy_piece(asm)
        asm.ldr(_FROM, field["new_bytes"])
        asm.add(_ROW, _ROW, _ROW_BYTES)
        asm.add(_NEW_ROW, _NEW_ROW, _FROM)
    return asm.finish()


def _locate_piece(asm: HeliumAssembler) -> None:
    new, located = asm.label("new_frames"), asm.label("located")
    asm.ldr(_FROM, _PIECE.post(4))
    asm.ldr(_LEFT, _PIECE.post(4))
    asm.subs(_FROM, _FROM, _ROW_BYTES)
    asm.branch(new, "ge", taken="new pieces")
    asm.adds(_FROM, _FROM, _OLDEST)
    asm.when("lt", "add", _FROM, _FROM, _ROW_BYTES)
    asm.sub(_ROOM, _ROW_BYTES, _FROM)
    asm.add(_FROM, _FROM, _ROW)
    asm.branch(located)
    asm.place(new)
    asm.add(_FROM, _FROM, _NEW_ROW)
    asm.mov(_ROOM, _LEFT)
    asm.place(located)


def _copy_piece(asm: HeliumAssembler) -> None:
    """Up to the row's end, and then any rest from its start."""
    asm.cmp(_ROOM, _LEFT)
    asm.when("gt", "mov", _ROOM, _LEFT)
    copy = asm.place("copy")
    asm.mov(_TO, _OUTPUT)
    asm.add(_OUTPUT, _OUTPUT, _ROOM)
    with asm.element_loop(1, _ROOM, "vectors"):
        asm.load(BYTES, Q0, _FROM.post(VECTOR_BYTES))
        asm.store(BYTES, Q0, _TO.post(VECTOR_BYTES))
    asm.mov(_FROM, _ROW)
    asm.subs(_LEFT, _LEFT, _ROOM)
    asm.mov(_ROOM, _LEFT)
    asm.branch(copy, "ne", turns="copies of a piece")
