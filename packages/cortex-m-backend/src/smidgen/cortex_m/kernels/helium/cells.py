"""Depthwise convolutions with small windows: one channel at a time, with its weights in registers.

The input is staged in cells: a word with four pixels of one channel. A gather of four cells is a
patch of 16 pixels, which holds the windows of up to four outputs. For a 3x3 window:

    a b | e f        one patch, in four cells of 2x2 pixels. Four `vmladav`, each with the taps
    c d | g h        in other lanes and zeros around them, give the outputs whose windows start
    ----+----        at a, b, c and d. These make a cell too, which takes the place of one that
    i j | m n        is no longer needed.
    k l | o p

`CellStaging` moves a band of rows into cells, 16 channels at a time, and the outputs back.

    r0 r2 r4 r6 r8   sums              r7    this channel's first cell     q0-q3   weights
    r1               the next output   r11   its record                    q4      cells' addresses
    r3 r5 r12        bias, rescale     r9    the output's zero point       q5      a patch
    r10              the rows left                                         q6 q7   results
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import lcm

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R2, Mem, QReg, Reg, Routine, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.cell_staging import CellStaging
from smidgen.cortex_m.kernels.helium.isa import BYTES, OVERREAD, WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.patches import CELL_PITCH, GROUP, Patches, patch_layouts
from smidgen.cortex_m.kernels.helium.pipelining import pipelined
from smidgen.cortex_m.kernels.helium.rescaling import ChannelRescaler
from smidgen.cortex_m.kernels.helium.tile import staging_calls
from smidgen.cortex_m.kernels.kernel import Kernel
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

_SUMS = registers("sum", 0, 2, 4, 6, 8)
_OUTPUT, _PLANE = Reg(1, "output cell"), Reg(7, "channel's cells")
_RECORD, _ROWS = Reg(11, "weights"), Reg(10, "rows of cells")
_BIAS, _MULTIPLIER, _SHIFT = Reg(3, "bias"), Reg(5, "multiplier"), Reg(12, "shift")
_ZERO_POINT = Reg(9, "output zero point")
_WEIGHTS = tuple(QReg(number, "weights") for number in (0, 1, 2, 3))
_ADDRESSES, _PATCH = QReg(4, "addresses"), QReg(5, "patch")
_RESULTS = QReg(6, "result"), QReg(7, "result")

_BAND_BYTES = 12_000, 4_000
"""The scratch of each form. Each channel of a band starts afresh, which costs about 30 cycles."""

_SHORT_ROW = 6
"""Rows of up to so many tiles are written out, so that the loop runs on from one to the next."""

_UNSIGNED_ZERO_POINT = -128
"""With this, as after a ReLU, a result saturated to 0..255 is its code with the top bit flipped."""


def by_cells(geometry: Geometry, channels: Channels) -> Iterator[Kernel]:
    plain = geometry.input_width == geometry.output_width == 1
    if not plain or geometry.channels != geometry.depth:
        return
    unsigned = channels.zero_point == _UNSIGNED_ZERO_POINT
    rescaler = ChannelRescaler.of(replace(channels, zero_point=0) if unsigned else channels, 1)
    patches = min(patch_layouts(geometry.row_as_column()), key=Patches.cycles, default=None)
    if patches is None or rescaler.scales_up:
        return
    for band in dict.fromkeys(map(patches.band_within, _BAND_BYTES)):
        yield _kernel(
            _Cells(CellStaging(patches, band, unsigned, rescaler.narrowing), rescaler), channels
        )


def _kernel(code: _Cells, channels: Channels) -> Kernel:
    staging, geometry = code.staging, code.staging.patches.geometry
    weights = code.record.data(len(channels), lambda: code.contents(channels))
    return Kernel(
        "helium depthwise by cells",
        staging_calls(_routine(code), geometry, weights, channels, staging.unaligned_accesses),
        staging.nbytes,
        (staging.lead,),
        OVERREAD,
        in_place=staging.in_place,
    )


@lru_cache
def _routine(code: _Cells) -> Routine:
    geometry = code.staging.patches.geometry
    asm = HeliumAssembler(
        "depthwise",
        "(image, output, weights, scratch, input zero point, output zero point): "
        f"{geometry.window_text} windows on {geometry.depth} channels.",
    )
    weights, offsets, end = asm.local(), asm.local(16), asm.local()
    asm.str_(R2, weights)
    frame = code.staging.prepare(asm, zero_point=asm.argument(4))
    asm.ldr(_ZERO_POINT, asm.argument(5))
    code.keep_offsets(asm, offsets)
    with code.staging.bands(asm, frame):
        asm.ldr(_RECORD, weights)
        with code.staging.groups(asm, frame) as channels_left:
            asm.ldr(_PLANE, frame.scratch)
            asm.ldr(R0, channels_left)
            asm.cmp(R0, GROUP)
            asm.when("gt", "mov", R0, GROUP)
            asm.add(R0, _PLANE, R0.lsl(2))
            asm.str_(R0, end)
            again = asm.place("channel")
            code.channel(asm, offsets)
            asm.ldr(R0, end)
            asm.adds(_PLANE, _PLANE, 4)
            asm.cmp(_PLANE, R0)
            asm.branch(again, "ne", turns=geometry.depth / ceil_div(geometry.depth, GROUP))
    return asm.finish()


@dataclass(frozen=True)
class _Cells:
    """The sums of one channel of a band."""

    staging: CellStaging
    rescaler: ChannelRescaler

    @property
    def _patches(self) -> Patches:
        return self.staging.patches

    @cached_property
    def record(self) -> Record:
        rescale = Words(self.rescaler.vectors - 1)
        return Record(bias=Words(1), rescale=rescale, taps=Codes(len(self._patches.taps)))

    def contents(self, channels: Channels) -> dict[str, Tensor]:
        places = torch.tensor(self._patches.taps)
        return {
            "bias": channels.bias,
            "rescale": torch.tensor([*map(self.rescaler.words, channels.rescales)]),
            "taps": channels.values.flatten(1)[:, places] * (places >= 0),
        }

    def keep_offsets(self, asm: HeliumAssembler, offsets: Mem) -> None:
        """Of the first patch's cells, less the step that a gather takes before it loads."""
        for lane, cell in enumerate(self._patches.first_cells):
            asm.constant(R0, cell * CELL_PITCH - self._patches.step(0, 0))
            asm.str_(R0, offsets + 4 * lane)

    def channel(self, asm: HeliumAssembler, offsets: Mem) -> None:
        patches, record = self._patches, self.record
        stages = self._gather, self._multiply, self._rescale, self._store
        steps = [lambda tile, stage=stage: stage(asm, tile) for stage in stages]
        rows, per_row = self.staging.band, patches.tiles_per_row
        asm.comment("sum one channel, a cell of outputs at a time")
        with asm.scheduled():
            asm.load(WORDS, _ADDRESSES, offsets)
            asm.vadd_i32(_ADDRESSES, _ADDRESSES, _PLANE)
            asm.ldrd(_BIAS, _MULTIPLIER, _RECORD[record.offset("bias")])
            if self.rescaler.two_steps:
                asm.ldr(_SHIFT, _RECORD[record.offset("rescale", 1)])
            for vector, start in zip(_WEIGHTS, patches.weight_starts, strict=False):
                asm.load(BYTES, vector, _RECORD[record.offset("taps", start)])
            asm.add_constant(_RECORD, _RECORD, record.nbytes)
            asm.mov(_OUTPUT, _PLANE)
            if per_row <= _SHORT_ROW:
                pipelined(steps, rows * per_row, [lcm(per_row, 2)], asm.hardware_loop)
            else:
                with asm.loop(_ROWS, rows):
                    pipelined(steps, per_row, [2, 4], asm.hardware_loop)

    @staticmethod
    def _sums(tile: int) -> tuple[Reg, ...]:
        """The first takes turns in two registers, so a tile can start before the last has left."""
        return _SUMS[4 * (tile % 2)], *_SUMS[1:4]

    def _patch(self, index: int) -> QReg:
        """The registers that no weights need hold further patches."""
        registers = _PATCH, *_WEIGHTS[len(self._patches.weight_starts) :]
        return registers[index % len(registers)]

    def _gather(self, asm: HeliumAssembler, tile: int, index: int = 0) -> None:
        asm.gather_next(self._patch(index), _ADDRESSES, self._patches.step(tile, index))

    def _multiply(self, asm: HeliumAssembler, tile: int) -> None:
        gathered = 0
        for total, (patch, weights) in zip(self._sums(tile), self._patches.products, strict=True):
            if patch > gathered:
                self._gather(asm, tile, gathered := patch)
            asm.emit("vmladav.s8", total, self._patch(patch), _WEIGHTS[weights])

    def _rescale(self, asm: HeliumAssembler, tile: int) -> None:
        result, (first, second, third, fourth) = _RESULTS[tile % 2], self._sums(tile)
        asm.pack(result, (first, third, second, fourth))  # the order of `OUTPUT_LANES`
        asm.vadd_i32(result, result, _BIAS)
        if self.rescaler.two_steps:
            asm.vqdmulh_s32(result, result, _MULTIPLIER)
            asm.emit("vrshl.s32", result, _SHIFT)
        else:
            asm.emit("vqrdmulh.s32", result, result, _MULTIPLIER)
        if not self.staging.unsigned:
            asm.vadd_i32(result, result, _ZERO_POINT)
        if not self.rescaler.narrowing.short:
            asm.vqmovnb_s32(result, result)
        asm.emit("vqmovunb.s16" if self.staging.unsigned else "vqmovnb.s16", result, result)

    def _store(self, asm: HeliumAssembler, tile: int) -> None:
        asm.store(Access(1, 4), _RESULTS[tile % 2], _OUTPUT.post(CELL_PITCH))
