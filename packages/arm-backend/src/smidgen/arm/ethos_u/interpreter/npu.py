"""What all Ethos-U NPUs do alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from smidgen.arm.ethos_u.interpreter.commands import Command
from smidgen.arm.ethos_u.interpreter.errors import StreamError, require, require_known
from smidgen.arm.ethos_u.interpreter.hardware import TABLE_BYTES, Hardware
from smidgen.arm.ethos_u.interpreter.hazards import Accesses, Started
from smidgen.arm.ethos_u.interpreter.kernels import Window
from smidgen.arm.ethos_u.interpreter.memory import INTERNAL, FeatureMap, Memory, Values, Volume
from smidgen.arm.ethos_u.interpreter.registers import Operation, Registers
from smidgen.arm.ethos_u.interpreter.weight_order import Traversal, WeightOrder
from smidgen.arm.ethos_u.interpreter.weights import WeightDecoder

COMMON_BITS = {
    "IFM_UPSCALE": 0,
    "KERNEL_STRIDE": 0b10_0101_1111,
    **{f"IFM_PAD_{side}": 127 for side in ("TOP", "LEFT")},
    **{f"IFM_PAD_{side}": 255 for side in ("BOTTOM", "RIGHT")},
}

_OPERATIONS = frozenset(Operation)


class Npu(ABC):
    """One run of a command stream, one operation after another.

    Without a `decoder` the run is a trace. That is quick and uses the right addresses, but its
    values mean nothing.
    """

    register_names: ClassVar[Mapping[int, str]]
    known_bits: ClassVar[Mapping[str, int]]

    def __init__(self, hardware: Hardware, memory: Memory, decoder: WeightDecoder | None) -> None:
        self.hardware, self.memory, self.decoder = hardware, memory, decoder
        self.registers = Registers(self.register_names, self.known_bits)
        # What was read for the next output, and whether each element only serves its own position.
        self._sources: list[tuple[FeatureMap, bool]] = []

    def run(self, commands: Iterable[Command]) -> Iterator[Started]:
        """Carry out the commands, and yield each operation once it is done."""
        for index, command in enumerate(commands):
            try:
                if command.code == Operation.STOP:
                    return
                if command.code in _OPERATIONS:
                    self.memory.accesses = Accesses()
                    started = Started(index, command, self.memory.accesses, self.is_in_chain)
                    self._start(Operation(command.code), command.value)
                    yield started
                else:
                    self.registers.set(command)
            except StreamError as error:
                raise type(error)(f"{error.cause} (command {index:,} of the stream)") from None
        raise StreamError("the command stream has no end")

    def _start(self, operation: Operation, mode: int) -> None:
        match operation:
            case Operation.CONV | Operation.DEPTHWISE:
                self.convolve(operation is Operation.DEPTHWISE, mode)
            case Operation.POOL:
                self.pool(mode)
            case Operation.ELEMENTWISE:
                self.elementwise(mode)
            case Operation.DMA_START:
                self.copy()

    @property
    def is_in_chain(self) -> bool:
        """Whether the last kernel passed its result on to the next, without storing it."""
        return False

    @abstractmethod
    def convolve(self, depthwise: bool, mode: int) -> None: ...

    @abstractmethod
    def pool(self, mode: int) -> None: ...

    @abstractmethod
    def elementwise(self, mode: int) -> None: ...

    def copy(self) -> None:
        """A DMA of consecutive bytes."""
        registers, length = self.registers, self.registers["DMA0_LEN"]
        source = self.dma_region("SRC"), registers["DMA0_SRC"]
        destination = self.memory.view(self.dma_region("DST"), registers["DMA0_DST"], (length,))
        if self.dma_region("DST") == INTERNAL:
            table = np.frombuffer(self.memory.constant(*source, length), np.uint8)
            self.memory.store(destination, table)
        else:
            self.memory.store(destination, self.memory.view(*source, (length,)))

    def dma_region(self, end: str) -> int:
        name = f"DMA0_{end}_REGION"
        return INTERNAL if self.registers.bits(name, 8) else self.registers.bits(name, 0, 3)

    @property
    def output_shape(self) -> Volume:
        size = self.registers.size
        return size("OFM_HEIGHT"), size("OFM_WIDTH"), size("OFM_DEPTH")

    @property
    def has_global_scale(self) -> bool:
        """Whether `OFM_SCALE` serves all channels, in the place of a record for each."""
        return bool(self.registers.bits("OFM_PRECISION", 8))

    def dtype(self, name: str) -> np.dtype[Any]:
        """The elements' type in `IFM`, `IFM2` or `OFM`."""
        kind = "i" if self.registers.bits(f"{name}_PRECISION", 0) else "u"
        size = 1 << self.registers.bits(f"{name}_PRECISION", 1 if name == "OFM" else 2, 2)
        return np.dtype(f"<{kind}{size}")

    def code(self, register: str, name: str) -> int:
        """A register of 16 bits, which has a sign if the elements of `name` have one."""
        return self.registers.integer(register, 16, self.dtype(name).kind == "i")

    def zero_point(self, name: str) -> int:
        zero_point = self.code(f"{name}_ZERO_POINT", name)
        require_known(not zero_point or self.dtype(name).itemsize < 4, "a zero point for 32 bits")
        return zero_point

    def read(self, name: str, shape: Volume, pointwise: bool) -> Values:
        """`IFM` or `IFM2` from memory, less its zero point."""
        source = FeatureMap.at(self.memory, self.registers, name, shape, self.dtype(name))
        self._sources.append((source, pointwise))
        return source.read() - self.zero_point(name)

    def read_under(self, window: Window, mixes_channels: bool) -> Values:
        """The `IFM` of a convolution or a pool."""
        depth = self.registers.size("IFM_DEPTH" if mixes_channels else "OFM_DEPTH")
        shape = window.rows.inputs, window.columns.inputs, depth
        return self.read("IFM", shape, window.is_pointwise and not mixes_channels)

    def broadcast_shape(self, name: str) -> Volume:
        """The shape of an elementwise operation's `IFM` or `IFM2`."""
        height, width, depth = (
            1 if self.registers.bits(f"{name}_BROADCAST", axis) else extent
            for axis, extent in enumerate(self.output_shape)
        )
        return height, width, depth

    def write(self, values: Values, in_order: bool = True) -> None:
        """Store the `OFM`. The NPU does so block by block, so it must not lie over its input."""
        _, height, width, depth = values.shape
        shape = height, width, depth
        output = FeatureMap.at(self.memory, self.registers, "OFM", shape, self.dtype("OFM"))
        for source, pointwise in self._sources:
            if output.overlaps(source):
                in_place = pointwise and in_order and output.coincides(source)
                require(in_place, "it writes over input that it may still need")
        self.forget_sources()
        output.write(self.memory, values)

    def forget_sources(self) -> None:
        """The NPU is done with all that it has read."""
        self._sources.clear()

    def table(self, index: int, length: int) -> bytes:
        start = self.hardware.internal_bytes - TABLE_BYTES
        return self.memory.constant(INTERNAL, start + index, length)

    def streams(self, kind: str, count: int) -> tuple[bytes, ...]:
        """The bytes of `WEIGHT` or `SCALE`, for each of the first `count` decoders."""
        registers, names = self.registers, [f"{kind}{index or ''}" for index in range(count)]
        require(all(registers[f"{name}_BASE"] % 16 == 0 for name in names), "weights are unaligned")
        return tuple(
            self.memory.constant(
                registers[f"{kind}_REGION"], registers[f"{name}_BASE"], registers[f"{name}_LENGTH"]
            )
            for name in names
        )

    def order_fields(self, window: Window, depthwise: bool) -> dict[str, Any]:
        """The fields of the `WeightOrder` that all NPUs find alike."""
        kernel_first = self.registers.bits("KERNEL_STRIDE", 2)
        dense = Traversal.KERNEL_FIRST if kernel_first else Traversal.DEPTH_FIRST
        return {
            "traversal": Traversal.DEPTHWISE if depthwise else dense,
            "taps": (window.rows.taps, window.columns.taps),
            "dilations": (window.rows.dilation, window.columns.dilation),
            "strides": (window.rows.stride, window.columns.stride),
            "inputs": 1 if depthwise else self.registers.size("IFM_DEPTH"),
            "outputs": self.registers.size("OFM_DEPTH"),
            "block": self.registers.size("OFM_BLK_DEPTH"),
            "streams": self.hardware.weight_streams,
            "wide": self.dtype("IFM").itemsize == 2,
        }

    def sum_over_channels(self, window: Window, x: Values) -> Values:
        require(self.output_shape[2] == 1, "a sum over the channels has several")
        sums: Values = window.add_up(x).sum(3, keepdims=True)
        return sums

    def weighted_sums(
        self, window: Window, order: WeightOrder, streams: tuple[bytes, ...], fast: bool = False
    ) -> Values:
        require(self.dtype("IFM").itemsize < 4, "it convolves an input of 32 bits")
        depthwise = order.traversal is Traversal.DEPTHWISE
        x = self.read_under(window, mixes_channels=not depthwise)
        if self.decoder is None:
            return np.zeros((len(x), *self.output_shape), np.int64)
        weights = self.decoder.weights(order, streams, fast)
        return window.convolve_depthwise(x, weights) if depthwise else window.convolve(x, weights)

    def checked_values(self, values: NDArray[Any]) -> NDArray[Any]:
        """Indices and shifts must be in range. A trace computes nonsense, so it takes zeros."""
        return np.zeros_like(values) if self.decoder is None else values
