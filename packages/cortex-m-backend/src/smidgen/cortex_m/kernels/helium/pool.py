"""Max and average pools of any window, pixel by pixel. `small_pools` is faster where it applies.

Lanes are channels: a vector of them at a time goes over the window's taps. A window that is one
stretch of a single channel, as in a mean over the last axis, is reduced across lanes instead.

    r0       the tap                r8 r9     the window's row and column
    r1       the output             r10 r11   its rows and columns inside the input
    r2       the window             r12       the rows left
    r3       a row of taps          q0 q1     the result; for sums, of even and odd channels
    r4       the channels left      q2 q3     taps
    r6 r7    zero point, start      q4        the multiplier
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from smidgen.cortex_m.assembler import Q1, Q2, Q3, R0, R5, R12, Mem, QReg, Reg, Routine
from smidgen.cortex_m.kernels.access import add_to
from smidgen.cortex_m.kernels.geometry import Axis, Geometry
from smidgen.cortex_m.kernels.helium.clipping import clip
from smidgen.cortex_m.kernels.helium.isa import (
    OVERREAD,
    VECTOR_BYTES,
    Access,
    HeliumAssembler,
    unaligned_share,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.helium.small_pools import small_average_pool, small_max_pool
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Offer, Output, Work
from smidgen.ir import Quant, ops

_TAP, _OUTPUT, _WINDOW = Reg(0, "tap"), Reg(1, "output"), Reg(2, "window")
_ROW = Reg(3, "row of taps")
_CHANNELS = Reg(4, "channels")
_TOTAL = Reg(4, "total")
_SPARE = R5
_ZERO_POINT, _START = Reg(6, "zero point"), Reg(7, "starting sum")
_Y, _X = Reg(8, "row"), Reg(9, "column")
_ROWS, _COLUMNS, _ROWS_LEFT = Reg(10, "rows"), Reg(11, "columns"), R12
_RESULT, _ODD, _LOADED, _MULTIPLIER = QReg(0, "result"), Q1, (Q2, Q3), QReg(4, "multiplier")

_UNROLLED_TAPS, _TAPS_IN_A_TURN = 8, 4
"""The longest row of taps without a loop, and what a longer one's loop takes at a time."""

_SHORT_SUM = 256
"""So many int8 codes sum within 16 bits."""


def max_pool(layer: Layer, op: ops.MaxPool2d) -> Iterator[Offer]:
    (x,) = layer.inputs
    yield from small_max_pool(layer)
    yield from _kernels(layer, _Maximum(x.q))


def average_pool(layer: Layer, op: ops.AvgPool2d) -> Iterator[Offer]:
    (x,) = layer.inputs
    taps = op.window.kernel[0] * op.window.kernel[1]
    rescaler = TensorRescaler(op.rescale(x), op.q.zero_point, _MULTIPLIER, _ZERO_POINT)
    narrowing = Narrowing(op.q.dtype.itemsize, op.limits, rescaler.is_short(taps * x.q.span))
    lane = 2 if x.dtype.itemsize == 1 and taps <= _SHORT_SUM else 4
    yield from small_average_pool(layer, op)
    yield from _kernels(layer, _Average(x.q, lane, rescaler, narrowing))


def _kernels(layer: Layer, reduction: _Maximum | _Average) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer).column_as_row()
    for compact in False, True:
        pool = _PoolWriter(geometry, reduction, compact)
        yield Kernel(
            f"helium {reduction.name.replace('_', ' ')}",
            (Call(pool.routine(), (Input(), Output()), work=Work(cycles=pool.unaligned_accesses)),),
            leads=(geometry.channelwise_lead(),),
            overread=OVERREAD,
        )


@dataclass(frozen=True)
class _Maximum:
    source: Quant
    name = "max_pool"

    @property
    def lane(self) -> int:
        return self.source.dtype.itemsize

    def prepare(self, asm: HeliumAssembler) -> None:
        asm.constant(_START, self.source.limits[0])

    def start_window(self, asm: HeliumAssembler) -> None:
        pass

    def start(self, asm: HeliumAssembler) -> None:
        asm.lanewise("vdup.", self.lane, _RESULT, _START)

    def take(self, asm: HeliumAssembler, tap: QReg) -> None:
        asm.lanewise("vmax.s", self.lane, _RESULT, _RESULT, tap)

    def start_across(self, asm: HeliumAssembler, total: Reg) -> None:
        asm.mov(total, _START)

    def take_across(self, asm: HeliumAssembler, total: Reg, taps: QReg) -> None:
        asm.lanewise("vmaxv.s", self.source.dtype.itemsize, total, taps)

    def finish(self, asm: HeliumAssembler) -> None:
        pass


@dataclass(frozen=True)
class _Average:
    source: Quant
    lane: int
    rescaler: TensorRescaler
    narrowing: Narrowing
    name = "average_pool"

    def prepare(self, asm: HeliumAssembler) -> None:
        self.rescaler.prepare(asm)

    def start_window(self, asm: HeliumAssembler) -> None:
        """The zero point counts once for each tap inside the input."""
        asm.constant(_START, -self.source.zero_point)
        asm.mul(_START, _START, _ROWS)
        asm.mul(_START, _START, _COLUMNS)

    def start(self, asm: HeliumAssembler) -> None:
        asm.vmov_i8(_RESULT, 0)

    def take(self, asm: HeliumAssembler, tap: QReg) -> None:
        asm.lanewise("vadd.i", self.lane, _RESULT, _RESULT, tap)

    def start_across(self, asm: HeliumAssembler, total: Reg) -> None:
        asm.constant(total, 0)

    def take_across(self, asm: HeliumAssembler, total: Reg, taps: QReg) -> None:
        asm.lanewise("vaddva.s", self.source.dtype.itemsize, total, taps)

    def finish(self, asm: HeliumAssembler) -> None:
        halves = [_RESULT, _ODD][: 4 // self.lane]
        if self.lane == 2:
            asm.vmovlt_s16(_ODD, _RESULT)
            asm.vmovlb_s16(_RESULT, _RESULT)
        with asm.scheduled():
            for half in halves:
                asm.vadd_i32(half, half, _START)
                self.rescaler.apply(asm, half)
                self.narrowing.saturate(asm, half)
        if self.lane == 2:
            asm.vmovnt_i32(_RESULT, _ODD)
        self.narrowing.clamp(asm, [_RESULT], _ODD, _SPARE)


@dataclass(frozen=True)
class _PoolWriter:
    geometry: Geometry
    reduction: _Maximum | _Average
    compact: bool

    @property
    def _across_lanes(self) -> bool:
        columns = self.geometry.columns
        return self.geometry.depth == 1 and columns.dilation == 1 and columns.kernel > 4

    @property
    def unaligned_accesses(self) -> float:
        geometry, rows, columns = self.geometry, self.geometry.rows, self.geometry.columns
        if self._across_lanes:
            width = geometry.input_width
            steps = columns.stride * width, geometry.input_row_bytes
            per_row = vectors_for(round(columns.mean_taps), width) * unaligned_share(*steps)
        else:
            per_row = columns.mean_taps * unaligned_share(geometry.input_pixel_bytes)
        stores = unaligned_share(geometry.depth * geometry.output_width)
        vectors = geometry.pixels * vectors_for(geometry.depth, self.reduction.lane)
        return vectors * (rows.mean_taps * per_row + stores)

    def routine(self) -> Routine:
        geometry, rows, columns = self.geometry, self.geometry.rows, self.geometry.columns
        asm = HeliumAssembler(
            self.reduction.name,
            f"(input, output): {geometry.window_text} windows, {geometry.depth} channels.",
        )
        image = asm.local()
        asm.str_(R0, image)
        self.reduction.prepare(asm)
        if not geometry.padded:
            asm.constant(_ROWS, rows.kernel)
            asm.constant(_COLUMNS, columns.kernel)
            self.reduction.start_window(asm)
        with asm.loop(asm.local(), geometry.batch, spare=_SPARE):
            with _positions(asm, rows, _Y), _positions(asm, columns, _X):
                self._locate(asm, image)
                self._pixel(asm)
            if geometry.batch > 1:
                add_to(asm, image, geometry.input_image_bytes, _WINDOW)
        return asm.finish()

    def _locate(self, asm: HeliumAssembler, image: Mem) -> None:
        """Point `_WINDOW` at the first tap inside the input, and count the taps that are."""
        geometry = self.geometry
        axes = (
            (geometry.rows, _Y, _ROWS, geometry.input_row_bytes),
            (geometry.columns, _X, _COLUMNS, geometry.input_pixel_bytes),
        )
        asm.ldr(_WINDOW, image)
        for axis, position, _, step in axes:
            if axis.size > 1 or axis.before:
                asm.add_product(_WINDOW, _WINDOW, position, step, _SPARE)
        if geometry.padded:
            empty, located = asm.label("empty"), asm.label("located")
            for axis, position, count, step in axes:
                clip(asm, axis, position, _TAP, count, _SPARE, empty)
                if axis.before:
                    asm.add_product(_WINDOW, _WINDOW, _TAP, step * axis.dilation, _SPARE)
            asm.place(located)
            self.reduction.start_window(asm)
            with asm.subroutine(empty, returns=False):
                asm.constant(_ROWS, 0)
                asm.branch(located)

    def _pixel(self, asm: HeliumAssembler) -> None:
        geometry, lane = self.geometry, self.reduction.lane
        lanes = VECTOR_BYTES // lane
        vectors, rest = divmod(geometry.depth, lanes)
        if vectors:
            with asm.loop(_CHANNELS, vectors):
                self._vector(asm, lanes)
                asm.adds(_WINDOW, _WINDOW, lanes * geometry.input_width)
        if rest:
            self._vector(asm, rest)

    def _vector(self, asm: HeliumAssembler, channels: int) -> None:
        """One vector of an output pixel's channels."""
        geometry, reduction = self.geometry, self.reduction
        if self._across_lanes:
            self._reduce_across(asm)
        else:
            reduction.start(asm)
            self._reduce(asm)
        reduction.finish(asm)
        partial = channels * reduction.lane < VECTOR_BYTES
        if partial:
            asm.enable_lanes(reduction.lane, channels, _SPARE)
        with asm.predicated(partial):
            access = Access(geometry.output_width, reduction.lane)
            asm.store_next(access, _RESULT, _OUTPUT, channels * geometry.output_width)

    @contextmanager
    def _rows(self, asm: HeliumAssembler) -> Iterator[None]:
        """Run the block with `_TAP` at the start of each row of taps."""
        geometry, done = self.geometry, asm.label("reduced")
        if geometry.padded:
            asm.cmp(_ROWS, 0)
            reached = (1 - geometry.rows.empty_share) * (1 - geometry.columns.empty_share)
            asm.branch(done, "eq", taken=1 - reached)
        asm.mov(_ROW, _WINDOW)
        asm.mov(_ROWS_LEFT, _ROWS)
        with asm.loop(_ROWS_LEFT, turns=geometry.rows.mean_taps):
            asm.mov(_TAP, _ROW)
            yield
            asm.add_constant(_ROW, _ROW, geometry.rows.dilation * geometry.input_row_bytes)
        asm.place(done)

    def _reduce(self, asm: HeliumAssembler) -> None:
        geometry, columns = self.geometry, self.geometry.columns
        access = Access(geometry.input_width, self.reduction.lane)
        tap_step = columns.dilation * geometry.input_pixel_bytes

        def take(steps: Sequence[int]) -> None:
            for index, step in enumerate(steps):
                asm.load_next(access, _LOADED[index % 2], _TAP, step)
                self.reduction.take(asm, _LOADED[index % 2])

        with self._rows(asm):
            if columns.padded or self.compact:
                with asm.hardware_loop(_COLUMNS, columns.mean_taps):
                    take([tap_step])
            else:
                unroll = columns.kernel if columns.kernel <= _UNROLLED_TAPS else _TAPS_IN_A_TURN
                for count in asm.unrolled(columns.kernel, unroll):
                    take([tap_step] * count)

    def _reduce_across(self, asm: HeliumAssembler) -> None:
        width = self.geometry.input_width
        vectors = vectors_for(round(self.geometry.columns.mean_taps), width)
        self.reduction.start_across(asm, _TOTAL)
        with self._rows(asm), asm.element_loop(width, _COLUMNS, vectors):
            asm.load_next(Access(width), _LOADED[0], _TAP, VECTOR_BYTES)
            self.reduction.take_across(asm, _TOTAL, _LOADED[0])
        asm.lanewise("vdup.", self.reduction.lane, _RESULT, _TOTAL)


@contextmanager
def _positions(asm: HeliumAssembler, axis: Axis, position: Reg) -> Iterator[None]:
    """Run the block with `position` at the start of each window along an axis."""
    asm.constant(position, axis.position(0))
    again = asm.place(position.role)
    yield
    if axis.size > 1:
        asm.add_constant(position, position, axis.stride)
        asm.compare(position, axis.position(axis.size), _SPARE)
        asm.branch(again, "ne", turns=axis.size)
