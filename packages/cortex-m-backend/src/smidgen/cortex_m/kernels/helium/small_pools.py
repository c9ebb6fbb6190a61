"""Pools whose windows are small and have no padding, with `channel_lanes`."""

from __future__ import annotations

from collections.abc import Iterator

from smidgen.cortex_m.assembler import QReg, Reg
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.channel_lanes import SPARE, ChannelLanes, by_channels
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.ir import ops

_MULTIPLIER, _ZERO_POINT, _START = QReg(0, "multiplier"), Reg(6, "zero point"), Reg(7, "start")

_MOST_TAPS = 16
_HALFWORD_SHIFT = 15


def small_max_pool(layer: Layer) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer)
    if not geometry.padded and geometry.taps <= _MOST_TAPS:
        yield from by_channels(geometry, _Maximum(layer))


def small_average_pool(layer: Layer, op: ops.AvgPool2d) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer)
    if not geometry.padded and geometry.taps <= _MOST_TAPS:
        yield from by_channels(geometry, _Average(layer, op, geometry))


def _reduced(asm: HeliumAssembler, mnemonic: str, lane: int, taps: Iterator[QReg]) -> QReg:
    result = next(taps)
    for tap in taps:
        asm.lanewise(mnemonic, lane, result, result, tap)
    return result


class _Maximum(ChannelLanes):
    name, vectors = "max_pool", 0

    def __init__(self, layer: Layer) -> None:
        self.lane = layer.output.dtype.itemsize
        self.narrowing = Narrowing(self.lane, layer.output.q.limits)

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        return _reduced(asm, "vmax.s", self.lane, taps)


class _Average(ChannelLanes):
    """Bytes are summed as halfwords, and stay so if the rescale is a whole number of 2**-15."""

    name, vectors = "average_pool", 1

    def __init__(self, layer: Layer, op: ops.AvgPool2d, geometry: Geometry) -> None:
        (x,), rescale = layer.inputs, op.rescale(layer.inputs[0])
        self._rescaler = TensorRescaler(rescale, op.q.zero_point, _MULTIPLIER, _ZERO_POINT)
        self._start = -geometry.taps * x.q.zero_point
        factor, rest = divmod(rescale.multiplier << _HALFWORD_SHIFT, 1 << rescale.shift)
        in_bytes = geometry.input_width == geometry.output_width == 1
        self._halfword_factor = factor if in_bytes and not rest and factor < 2**15 else 0
        self.lane = 2 if geometry.input_width == 1 else 4
        short = self._rescaler.is_short(geometry.taps * x.q.span)
        self.narrowing = Narrowing(
            geometry.output_width, op.limits, short or self._halfword_factor > 0
        )

    def prepare(self, asm: HeliumAssembler) -> None:
        asm.constant(_START, self._start)
        if self._halfword_factor:
            asm.broadcast(_MULTIPLIER, 2, self._halfword_factor, SPARE)
            asm.constant(_ZERO_POINT, self._rescaler.zero_point)
        else:
            self._rescaler.prepare(asm)

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        total = _reduced(asm, "vadd.i", self.lane, taps)
        asm.lanewise("vadd.i", self.lane, total, total, _START)
        if self._halfword_factor:
            asm.emit("vqrdmlash.s16", total, _MULTIPLIER, _ZERO_POINT)
            self.narrowing.saturate(asm, total)
            return total
        halves = [total]
        if self.lane == 2:
            halves.append(asm.vector("odd channels"))
            asm.vmovlt_s16(halves[1], total)
            asm.vmovlb_s16(total, total)
        for half in halves:
            self._rescaler.apply(asm, half)
            self.narrowing.saturate(asm, half)
        if self.lane == 2:
            asm.vmovnt_i32(*halves)
        return total
