"""The Ethos-U85.

Beyond what a U55 does, it keeps accumulators from one operation to the next, chains elementwise
operations through internal buffers, transposes as it writes, and gathers by DMA.
"""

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
from smidgen.arm.ethos_u.interpreter.hardware import TABLE_BYTES, Hardware
from smidgen.arm.ethos_u.interpreter.kernels import Window
from smidgen.arm.ethos_u.interpreter.memory import Memory, Values
from smidgen.arm.ethos_u.interpreter.npu import COMMON_BITS, Npu
from smidgen.arm.ethos_u.interpreter.registers import U85_REGISTERS
from smidgen.arm.ethos_u.interpreter.weight_order import U85WeightOrder
from smidgen.arm.ethos_u.interpreter.weights import WeightDecoder, channel_records

_ROUNDINGS = {0: Rounding.DOUBLE, 1: Rounding.NATURAL, 5: Rounding.DOWN}
_MICRO_BLOCK_POSITIONS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}
_TRANSPOSITIONS = {0: "HWC", 1: "WHC", 2: "HCW", 3: "WCH", 6: "CHW", 7: "CWH"}
_SCALAR = 8
_HAS_ROWS_BIT = 9

INDEXED_BIT = 11
"""The bit of `DMA0_SRC_REGION` that makes a DMA gather by indices."""


class _PoolMode(IntEnum):
    MAX = 0
    REDUCE_SUM = 2
    SUM = 3
    NONE = 4
    ARGMAX_X = 6
    ARGMAX_Y = 7


class _Storage(IntEnum):
    TILES = 0
    CHAINED = 2
    NONE = 3


class _Start(IntEnum):
    """What the accumulators hold when an operation begins."""

    ZERO = 0
    KEPT = 1
    IFM2 = 2


class _Table(IntEnum):
    NONE = 0
    INT8 = 4
    INT16 = 8
    INT16_TO_INT32 = 9


class U85(Npu):
    register_names = U85_REGISTERS
    known_bits = COMMON_BITS | {
        "IFM_PRECISION": 0b1100_0000_0100_1101,
        "IFM2_PRECISION": 0b1100_0000_0100_1101,
        "OFM_PRECISION": 0b1111_1111_0100_0111,
        "IFM_BROADCAST": 0b1111,
        "IFM2_BROADCAST": 0b1111,
        "ACC_FORMAT": 0b111_0111_0001,
        "ACTIVATION": 0b1_0000_1111_1111,
        "WEIGHT_FORMAT": 0b1_0001,
        "DMA0_SRC_REGION": 0b1010_0000_0111,
        "DMA0_DST_REGION": 0b1_0000_0111,
    }

    def __init__(self, hardware: Hardware, memory: Memory, decoder: WeightDecoder | None) -> None:
        super().__init__(hardware, memory, decoder)
        self._accumulators: Values | None = None
        self._chain_buffers: dict[int, Values] = {}

    @property
    def is_in_chain(self) -> bool:
        return bool(self._chain_buffers)

    def convolve(self, depthwise: bool, mode: int) -> None:
        require_known(mode in ((0,) if depthwise else (0, 1)), f"the convolution mode {mode}")
        window = Window.of(self.registers)
        if mode:
            self._accumulate(self._matrix_product(window))
            return
        micro_block = self.registers.bits("ACC_FORMAT", 8, 3)
        require_known(micro_block in _MICRO_BLOCK_POSITIONS, f"the micro-block {micro_block}")
        fast, sparse = (bool(self.registers.bits("WEIGHT_FORMAT", at)) for at in (0, 4))
        order = U85WeightOrder(
            **self.order_fields(window, depthwise),
            micro_block=self.hardware.macs // (8 * _MICRO_BLOCK_POSITIONS[micro_block]),
            macs=self.hardware.macs,
            sparse=sparse,
            interleaved=fast,
        )
        streams = self.streams("WEIGHT", 1 if fast else order.streams)
        self._accumulate(self.weighted_sums(window, order, streams, fast))

    def _matrix_product(self, window: Window) -> Values:
        """A convolution whose weights are `IFM2`, which has a column for each output channel."""
        height, _, channels = self.output_shape
        require_known(window.is_pointwise and height == 1, "computed weights for several rows")
        x = self.read_under(window, mixes_channels=True)
        weights = self.read("IFM2", (1, channels, x.shape[3]), pointwise=False)
        return (x.astype(np.float64) @ weights.astype(np.float64).swapaxes(2, 3)).astype(np.int64)

    def pool(self, mode: int) -> None:
        require_known(mode in tuple(_PoolMode), f"the pooling mode {mode}")
        if mode == _PoolMode.NONE:
            self._accumulate(np.zeros((1, *self.output_shape), np.int64))
            return
        window = Window.of(self.registers)
        x = self.read_under(window, mixes_channels=mode == _PoolMode.REDUCE_SUM)
        if mode == _PoolMode.REDUCE_SUM:
            self._accumulate(self.sum_over_channels(window, x))
        elif mode == _PoolMode.SUM:
            self._accumulate(window.add_up(x))
        elif mode == _PoolMode.MAX:
            self._accumulate(window.largest(x), np.maximum)
        else:
            self._accumulate(self._argmax(window, x, mode))

    def _argmax(self, window: Window, x: Values, mode: int) -> Values:
        """The first largest tap's index, above 16 bits that hold its value."""
        across = window.rows if mode == _PoolMode.ARGMAX_X else window.columns
        is_plain = across.taps == 1 and not window.is_padded and self._start_mode == _Start.ZERO
        require_known(is_plain, "an argmax over more than one line")
        only_index = self._scale("OFM_SCALE")
        require_known((only_index.multiplier, only_index.shift) == (1, 16), "an argmax's value")
        indices: Values = np.stack([seen for _, _, seen in window.taps(x)]).argmax(0)
        return indices.astype(np.int64) << 16

    @property
    def _start_mode(self) -> int:
        return self.registers.bits("ACC_FORMAT", 4, 2)

    def _accumulate(self, result: Values, combine: np.ufunc = np.add) -> None:
        """Bring a result into the accumulators. Scale and store those, unless they are to stay."""
        registers, start = self.registers, self._start_mode
        require_known(start in tuple(_Start), f"the accumulators' source {start}")
        if start == _Start.IFM2:
            result = combine(result, self.read("IFM2", self.output_shape, pointwise=True))
        elif start == _Start.KEPT:
            kept = self._accumulators
            block = [registers.size(f"OFM_BLK_{axis}") for axis in ("HEIGHT", "WIDTH", "DEPTH")]
            require(np.less_equal(self.output_shape, block).all(), "it keeps more than one block")
            require(kept is not None and kept.shape[1:] == self.output_shape, "it keeps no sums")
            assert kept is not None
            result = combine(result, kept)
        is_wide = registers.bits("ACC_FORMAT", 0)
        self._accumulators = wrap(result, 48 if is_wide else 32)
        if registers.bits("ACC_FORMAT", 6):
            self.forget_sources()
            return
        scale = self._scale("OFM_SCALE")
        if not self.has_global_scale:
            (data,) = self.streams("SCALE", 1)
            bias, multiplier, shift = channel_records(data, result.shape[3], 6 if is_wide else 4)
            scale = replace(scale, multiplier=multiplier, shift=shift, bias=bias)
        self._finish(scale(self._accumulators))

    def elementwise(self, mode: int) -> None:
        function = Elementwise.of(mode)
        require_known(self.has_global_scale, "arithmetic without a scale")
        names = ("IFM",) if function.is_unary else ("IFM", "IFM2")
        operands = [self._operand(name) for name in names]
        has_words = self.dtype("IFM").itemsize == 4
        scales = [self._scale(f"{name}_SCALE") for name in names]
        if not all(scale.is_unit for scale in scales):
            can_scale = function is not Elementwise.MUL and not has_words
            require_known(can_scale, "scaled operands of a product, or with 32 bits")
            operands = [wrap(scale(x), 32) for scale, x in zip(scales, operands, strict=True)]
        scale = self._scale("OFM_SCALE")
        if function is Elementwise.MUL and has_words:
            scale = replace(scale, multiplier=1)
        elif function in (Elementwise.SHL, Elementwise.SHR):
            require_known(scale.is_unit, "a shift with a scale")
        result = scale(function([*map(self.checked_values, operands)], scale.rounding))
        self._finish(np.broadcast_to(result, (len(result), *self.output_shape)))

    def _operand(self, name: str) -> Values:
        storage, broadcast = self._storage(name), self.registers[f"{name}_BROADCAST"]
        require_known(broadcast <= _SCALAR, f"the broadcast mode {broadcast}")
        if broadcast == _SCALAR:
            scalar = self.registers.integer("OP_SCALAR", 32) - self.zero_point(name)
            return np.full((1, 1, 1, 1), scalar, np.int64)
        if storage == _Storage.TILES:
            return self.read(name, self.broadcast_shape(name), pointwise=True)
        chained = self._chain_buffers.get(self.registers[f"{name}_REGION"])
        require(storage == _Storage.CHAINED and chained is not None, f"it has no {name}")
        assert chained is not None
        require(chained.shape[1:] == self.output_shape, "its chain changes its shape")
        return chained - self.zero_point(name)

    def _storage(self, name: str) -> int:
        storage = self.registers.bits(f"{name}_PRECISION", 14, 2)
        require_known(storage in tuple(_Storage), f"the storage mode {storage}")
        return storage

    def _scale(self, register: str) -> Scale:
        bits = self.registers.bits
        mode = bits(register, 45, 3)
        require_known(mode in _ROUNDINGS, f"the rounding mode {mode}")
        first_shift = 31 - bits(register, 38, 5)
        return Scale(bits(register, 0, 31), bits(register, 32, 6), _ROUNDINGS[mode], 0, first_shift)

    def _finish(self, scaled: Values) -> None:
        """Add the zero point, clip, look up, and store or pass on."""
        registers, codes = self.registers, scaled + self.zero_point("OFM")
        if not registers.bits("ACTIVATION", 12):
            low, high = self.code("ACTIVATION_MIN", "OFM"), self.code("ACTIVATION_MAX", "OFM")
            # An output of 32 bits may be clipped to as much as 65535.
            codes = clip(codes, low, high if high >= low else high + 65536)
        codes = self._looked_up(codes)
        storage = self._storage("OFM")
        if storage == _Storage.CHAINED:
            wrapped = codes.astype(self.dtype("OFM"))
            self._chain_buffers[registers["OFM_REGION"]] = wrapped.astype(np.int64)
            return
        require_known(storage == _Storage.TILES, "an output that is stored nowhere")
        self._chain_buffers.clear()
        reversal = registers.bits("OFM_PRECISION", 9, 2)
        order = registers.bits("OFM_PRECISION", 11, 3)
        require_known(order in _TRANSPOSITIONS and not (order and reversal), f"the order {order}")
        moved = np.flip(codes, reversal) if reversal else codes
        axes = ["NHWC".index(axis) for axis in _TRANSPOSITIONS[order]]
        self.write(moved.transpose(0, *axes), in_order=not (order or reversal))

    def _looked_up(self, codes: Values) -> Values:
        kind = self.registers.bits("ACTIVATION", 0, 5)
        index = self.registers.bits("ACTIVATION", 5, 3)
        require_known(kind in tuple(_Table), f"the activation {kind}")
        if kind == _Table.NONE:
            return codes
        if kind == _Table.INT8:
            return look_up_int8(self.table(256 * index, 256), clip(codes, -128, 127))
        table = self.table(TABLE_BYTES * index, TABLE_BYTES)
        entries = look_up_int16(table, clip(codes, -32768, 32767))
        return entries if kind == _Table.INT16_TO_INT32 else without_fraction(entries)

    def copy(self) -> None:
        """A DMA, which may gather rows by 32-bit indices."""
        registers, memory = self.registers, self.memory
        has_rows = registers.bits("DMA0_SRC_REGION", _HAS_ROWS_BIT)
        if not registers.bits("DMA0_SRC_REGION", INDEXED_BIT):
            require_known(not has_rows, "a DMA of rows without indices")
            super().copy()
            return
        length, count = registers["DMA0_LEN"], registers["DMA0_SIZE0"] if has_rows else 1
        rows = memory.view(
            self.dma_region("SRC"),
            registers["DMA0_SRC"],
            (registers["DMA0_IDX_MAX"] + 1, length),
            (registers["DMA0_SRC_STRIDE0"], 1),
        )
        indices = memory.view(
            registers["DMA0_IDX_REGION"], registers["DMA0_IDX"], (count,), (4,), "<i4"
        )
        indices = self.checked_values(indices)
        require(0 <= indices.min() <= indices.max() < rows.shape[1], "it gathers past the last row")
        strides = registers["DMA0_DST_STRIDE0"] if has_rows else length, 1
        destination = memory.view(
            self.dma_region("DST"), registers["DMA0_DST"], (count, length), strides
        )
        memory.store(destination, np.take_along_axis(rows, indices[:, :, None], 1))
