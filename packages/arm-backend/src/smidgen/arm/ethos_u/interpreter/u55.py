"""The Ethos-U55 and U65, which have the same commands."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum

import numpy as np

from smidgen.arm.ethos_u.interpreter.arithmetic import (
    Elementwise,
    Rounding,
    Scale,
    clip,
    look_up_int8,
    look_up_int16,
    without_fraction,
    wrap,
)
from smidgen.arm.ethos_u.interpreter.errors import require, require_known
from smidgen.arm.ethos_u.interpreter.hardware import TABLE_BYTES
from smidgen.arm.ethos_u.interpreter.kernels import Window
from smidgen.arm.ethos_u.interpreter.memory import INTERNAL, Values
from smidgen.arm.ethos_u.interpreter.npu import COMMON_BITS, Npu
from smidgen.arm.ethos_u.interpreter.registers import U55_REGISTERS
from smidgen.arm.ethos_u.interpreter.weight_order import U55WeightOrder
from smidgen.arm.ethos_u.interpreter.weights import channel_records

SCALE_MODE_BIT = 8
"""Where `IFM_PRECISION` has its `ScaleMode`."""

REVERSED_BIT = 6
"""The bit of `IFM2_BROADCAST` that makes `IFM2` operand A, and `IFM` operand B."""

_ROUNDINGS = {0: Rounding.DOUBLE, 2: Rounding.NATURAL}
_ACCUMULATOR_BITS = {0: 32, 1: 40}
_CLIP_TO_OUTPUT, _CLIP_TO_INT16 = 0, 5
_FIRST_TABLE = 16
_BANK_BYTES = 1024


class ScaleMode(IntEnum):
    """How an addition or a subtraction scales its operands, A and B."""

    BOTH = 0
    """By the 16-bit multipliers in `OPA_SCALE` and `OPB_SCALE`."""
    ONLY_A = 1
    """A by `OPA_SCALE` with its shift, after both were shifted left. `OPB_SCALE` is ignored."""
    ONLY_B = 2
    """Likewise B, also by `OPA_SCALE`."""


class _PoolMode(IntEnum):
    MAX = 0
    AVERAGE = 1
    REDUCE_SUM = 2


class U55(Npu):
    register_names = U55_REGISTERS
    known_bits = COMMON_BITS | {
        "IFM_PRECISION": 0b1100_0011_0100_1101,
        "IFM2_PRECISION": 0b0100_1101,
        "OFM_PRECISION": 0b1100_0001_0100_0111,
        "IFM2_BROADCAST": 0b1100_0111,
        "ACC_FORMAT": 1,
        "ACTIVATION": 0b0111_0000_0001_1111,
        "DMA0_SRC_REGION": 0b111,
        "DMA0_DST_REGION": 0b1_0000_0111,
    }

    def convolve(self, depthwise: bool, mode: int) -> None:
        require_known(not mode, f"the convolution mode {mode}")
        window, channels = Window.of(self.registers), self.output_shape[2]
        cores = self.hardware.weight_streams
        require_known(cores == 1 + self.registers.get("PARALLEL_MODE", 0), "idle cores")
        micro_block = 4 if self.hardware.macs == 32 else 8
        order = U55WeightOrder(**self.order_fields(window, depthwise), micro_block=micro_block)
        busy = min(cores, channels)
        sums = self._accumulated(self.weighted_sums(window, order, self.streams("WEIGHT", busy)))

        require_known(not self.has_global_scale, "a convolution with one scale")
        records = np.empty((3, channels), np.int64)
        for core, data in enumerate(self.streams("SCALE", busy)):
            records[:, core::cores] = channel_records(data, len(range(core, channels, cores)), 5)
        bias, multiplier, shift = records
        self._finish(Scale(multiplier, shift, self._rounding("OFM"), bias)(sums))

    def pool(self, mode: int) -> None:
        require_known(mode in tuple(_PoolMode), f"the pooling mode {mode}")
        require_known(self.has_global_scale, "a pool with a scale for each channel")
        window, scale = Window.of(self.registers), self._scale("OFM_SCALE", "OFM")
        x = self.read_under(window, mixes_channels=mode == _PoolMode.REDUCE_SUM)
        if mode == _PoolMode.REDUCE_SUM:
            self._finish(scale(self._accumulated(self.sum_over_channels(window, x))))
            return
        require(self.dtype("IFM").itemsize < 4, "it pools an input of 32 bits")
        require(self.dtype("OFM").itemsize < 4, "it pools to an output of 32 bits")
        if mode == _PoolMode.MAX:
            require_known(scale.is_unit, "a max pool with a scale")
            self._finish(window.largest(x))
        else:
            require_known(not window.is_padded, "an average pool with padding")
            self._finish(scale(self._accumulated(window.add_up(x))))

    def elementwise(self, mode: int) -> None:
        function = Elementwise.of(mode)
        operands = [self.read("IFM", self.output_shape, pointwise=True)]
        if not function.is_unary:
            require(self.dtype("IFM").itemsize == self.dtype("IFM2").itemsize, "its inputs differ")
            operands.insert(0 if self._is_reversed else 1, self._second_operand())
        has_words = 4 in (self.dtype("IFM").itemsize, self.dtype("OFM").itemsize)
        if function in (Elementwise.ADD, Elementwise.SUB):
            operands = self._scaled(operands[0], operands[1], has_words)
        result = function([*map(self.checked_values, operands)], self._rounding("OFM"))
        if function in (Elementwise.ADD, Elementwise.SUB, Elementwise.MUL, Elementwise.ABS):
            require_known(self.has_global_scale, "arithmetic without a scale")
            scale = self._scale("OFM_SCALE", "OFM")
            result = (replace(scale, multiplier=1) if has_words else scale)(result)
        self._finish(result)

    def _second_operand(self) -> Values:
        if self.registers.bits("IFM2_BROADCAST", 7):
            scalar = self.code("IFM2_SCALAR", "IFM2") - self.zero_point("IFM2")
            return np.full((1, 1, 1, 1), scalar, np.int64)
        return self.read("IFM2", self.broadcast_shape("IFM2"), pointwise=True)

    def _scaled(self, a: Values, b: Values, has_words: bool) -> list[Values]:
        mode = self.registers.bits("IFM_PRECISION", SCALE_MODE_BIT, 2)
        require_known(mode in tuple(ScaleMode), f"the scale mode {mode}")
        if mode == ScaleMode.BOTH:
            of_a, of_b = (self.registers.bits(f"OP{each}_SCALE", 0, 16) for each in "AB")
            require_known(not has_words or of_a == of_b == 1, "scaled operands with 32 bits")
            # Whether the multipliers swap with the operands cannot be told from Vela's source.
            require_known(not self._is_reversed or of_a == of_b, "scales of reversed operands")
            return [a * of_a, b * of_b]
        require_known(not has_words, "scaled operands with 32 bits")
        headroom = 20 if self.dtype("IFM").itemsize == 1 else 15
        # The shift in the register is what remains after that to the left.
        scale = replace(self._scale("OPA_SCALE", "IFM"), first_shift=31 - headroom)
        if mode == ScaleMode.ONLY_A:
            return [scale(a), b << (headroom - 1)]
        return [a << (headroom - 1), scale(b)]

    @property
    def _is_reversed(self) -> bool:
        return bool(self.registers.bits("IFM2_BROADCAST", REVERSED_BIT))

    def _rounding(self, name: str) -> Rounding:
        mode = self.registers.bits(f"{name}_PRECISION", 14, 2)
        require_known(mode in _ROUNDINGS, f"the rounding mode {mode}")
        return _ROUNDINGS[mode]

    def _scale(self, register: str, name: str) -> Scale:
        bits = self.registers.bits
        return Scale(bits(register, 0, 32), bits(register, 32, 6), self._rounding(name))

    def _accumulated(self, sums: Values) -> Values:
        return wrap(sums, _ACCUMULATOR_BITS[self.registers["ACC_FORMAT"]])

    def _finish(self, scaled: Values) -> None:
        """Add the zero point, clip, look up and store."""
        dtype, clipping = self.dtype("OFM"), self.registers.bits("ACTIVATION", 12, 3)
        require_known(dtype.itemsize <= 4, "an output of 64 bits")
        require_known(clipping in (_CLIP_TO_OUTPUT, _CLIP_TO_INT16), f"the clip range {clipping}")
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if dtype.itemsize < 4 or clipping == _CLIP_TO_INT16:
            low = max(low, self.code("ACTIVATION_MIN", "OFM"))
            high = min(high, self.code("ACTIVATION_MAX", "OFM"))
        self.write(self._activated(clip(scaled + self.zero_point("OFM"), low, high)))

    def _activated(self, codes: Values) -> Values:
        function, dtype = self.registers.bits("ACTIVATION", 0, 5), self.dtype("OFM")
        tables_at = self.hardware.internal_bytes - TABLE_BYTES
        # The smallest NPUs keep no memory for tables alone.
        if self.hardware.macs <= 64 and not function:
            self.memory.store(self.memory.view(INTERNAL, tables_at, (TABLE_BYTES,)), 0x5A)
        if not function:
            return codes
        slot = function - _FIRST_TABLE
        require_known(0 <= slot < 8, f"the activation {function}")
        require_known(dtype.kind == "i" and dtype.itemsize < 4, f"a table that gives {dtype}")
        require(
            self.registers["IFM_IB_END"] * _BANK_BYTES <= tables_at, "its input covers its table"
        )
        if dtype.itemsize == 1:
            return look_up_int8(self.table(256 * slot, 256), codes)
        return without_fraction(look_up_int16(self.table(256 * slot, TABLE_BYTES), codes))
