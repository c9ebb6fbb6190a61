"""The report of a build, and its stored form `report.json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from smidgen.artifacts import documents
from smidgen.artifacts.accuracy import Accuracy, Narrowing
from smidgen.artifacts.page import render_page
from smidgen.artifacts.summary import format_summary
from smidgen.errors import FlashShortage

if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import Node

    from smidgen.ir import Port, TensorType, TypedGraph

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class PortReport:
    """An input or output buffer, in which `real = (code - zero_point) * scale`.

    Attributes:
        name: The argument's name, or the output's place in the result.
        shape: The shape as stored on the device.
        dtype: The element type as stored, such as `int8`.
        scale: None for floats and indices.
        zero_point: None for floats and indices.
        bytes: The buffer's size.
        torch_shape: The shape in PyTorch.
        order: The buffer is `tensor.permute(order)`; None if it keeps PyTorch's axis order.
        stream_axis: The axis in PyTorch along which a run takes or gives a stream's next frames.
        delay: For such an output, how many frames come before that of the sequence's start.
        camera: For an input that is the bytes of a frame, their format.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int | None
    bytes: int
    torch_shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    stream_axis: int | None = None
    delay: int = 0
    camera: str = ""

    @classmethod
    def of(cls, port: Port, stored: TensorType) -> PortReport:
        """Describe a port of a typed graph."""
        from smidgen.ir.types import dtype_name  # noqa: PLC0415 (it imports torch)

        return cls(
            name=port.name,
            shape=stored.shape,
            dtype=dtype_name(stored.dtype),
            scale=stored.quant.scale if stored.quant else None,
            zero_point=stored.quant.zero_point if stored.quant else None,
            bytes=stored.nbytes,
            torch_shape=port.shape,
            order=port.order,
            stream_axis=port.stream_axis,
            delay=port.delay,
            camera=port.camera.format if port.camera else "",
        )


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One step of the compiled model. A layer of the user's model may take several.

    Attributes:
        layer: The user's module name.
        operator: The typed graph's operator.
        shape: The result's shape as stored.
        macs: Multiply-accumulates in one run.
        bytes: The result's size.
        constant_bytes: The size of its weights and tables in flash, where that is known.
        weight_bits: The bits that each of its weights needs: 4, 8 or 32; None if it has none.
        kernel: The kernel that runs it on a CPU.
        placement: Where it runs, in a build with partitions.
        reason: Why it has that kernel or placement.
        instructions: Instructions counted on QEMU, once profiled.
        cycles: An estimate: on a CPU as for `Report.cycles`, and on an NPU Vela's.
        measured_cycles: What it took on a board, once it has run on one.
        group: The number of the group in which it runs row by row, if it does.
    """

    layer: str
    operator: str
    shape: tuple[int, ...] = ()
    macs: int = 0
    bytes: int = 0
    constant_bytes: int | None = None
    weight_bits: int | None = None
    kernel: str = ""
    placement: str = ""
    reason: str = ""
    instructions: int | None = None
    cycles: int | None = None
    measured_cycles: int | None = None
    group: int | None = None

    @classmethod
    def of(cls, node: Node, **facts: Any) -> LayerReport:
        """Describe a node of a typed graph. `facts` add to or replace what the node tells."""
        from smidgen.ir import Op, operands, ops, origin_of, types_of  # noqa: PLC0415 (torch)

        assert isinstance(node.target, Op)
        results = types_of(node)
        main = getattr(node.target, "conv", node.target)  # a backend may have fused an addition in
        known: dict[str, Any] = {
            "layer": origin_of(node).layer,
            "operator": node.target.__name__,
            "shape": results[0].shape,
            "macs": node.target.macs(*(types_of(operand)[0] for operand in operands(node))),
            "bytes": sum(result.nbytes for result in results),
            "weight_bits": main.weights.format.bits if isinstance(main, ops.Weighted) else None,
        }
        return cls(**known | facts)


@dataclass(frozen=True, kw_only=True)
class BufferReport:
    """One rectangle in the map of the arena.

    Attributes:
        name: The layer or port that it belongs to.
        offset: Its first byte in the arena.
        size: Its size in bytes.
        first_step: The index in `Report.layers` at which it comes to life.
        last_step: The last index at which it is live.
        kind: `input`, `output`, `state`, `tensor` or `scratch`.
    """

    name: str
    offset: int
    size: int
    first_step: int
    last_step: int
    kind: str = "tensor"


@dataclass(frozen=True, kw_only=True)
class BankReport:
    """The part of the arena in one RAM.

    Attributes:
        name: Its name in `ram_budget`.
        offset: Its first byte, where the offsets of `Report.buffers` count through all banks.
        size: Its size in bytes.
        memory: The chip's RAM that it was priced in.
    """

    name: str
    offset: int
    size: int
    memory: str | None = None


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """About what a build takes if its `ram_budget` is `arena_bytes`."""

    arena_bytes: int
    cycles: int


@dataclass(frozen=True, kw_only=True)
class CpuOperator:
    """An operator that the partitioner left on the CPU, with the user's source line."""

    layer: str
    operator: str
    reason: str
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a build needs and how well it agrees with the float model. `str()` is a summary.

    A figure is None where the target has none or it has not been measured.

    Attributes:
        name: The prefix of the build's files and C symbols.
        target: The target's name.
        inputs: The input buffers.
        outputs: The output buffers.
        arena_bytes: The RAM that one run needs, apart from the stack.
        banks: If the arena is spread over several RAMs, its part in each.
        ram_weight_bytes: The constants in initialized RAM, which come on top of the arena.
        state_bytes: The part of the arena that must survive between runs.
        constant_bytes: Weights, tables and command streams, known without a compiler.
        flash_bytes: Code and constants as compiled for the target.
        stack_bytes: The deepest stack of a run on QEMU.
        estimated_flash_bytes: What the compiler expects of `flash_bytes` without running any tool.
        estimated_stack_bytes: The same for `stack_bytes`.
        instructions: The instructions of a run on QEMU. They are not cycles.
        estimated_instructions: What the compiler expects of `instructions`.
        cycles: The estimated cycles of a run on a Cortex-M. For a chip they include its waits; a
            bare core has none.
        wait_cycles: For a chip, the part of `cycles` in which the core waits for memory.
        worst_cycles: If the time depends on the data, the estimate for the slowest input.
            `cycles` is then the mean over calibration samples.
        measured_cycles: What a run took on a board, for the first sample that was sent to it.
        measured_stack_bytes: The stack that this run used, with any interrupts.
        clock_mhz: The clock at which cycles are given as milliseconds.
        trade_offs: RAM against cycles, from the least RAM that was looked at to the default's.
        npu_cycles: Vela's estimate for one run.
        cpu_operators: What the Arm backend did not delegate.
        layers: The steps of a run, in order.
        buffers: The map of the arena.
        accuracy: The self-check against the float model.
        flash_shortage: What it would need, if the limit on flash costs it over 10 % more cycles.
        narrowing: The layers that got four-bit weights to fit the flash; None if none did.
        notes: What else the user should know, such as channels that were removed.
        details: Further figures and settings of the target, by name.
    """

    name: str
    target: str
    inputs: tuple[PortReport, ...] = ()
    outputs: tuple[PortReport, ...] = ()
    arena_bytes: int | None = None
    constant_bytes: int | None = None
    flash_bytes: int | None = None
    stack_bytes: int | None = None
    estimated_flash_bytes: int | None = None
    estimated_stack_bytes: int | None = None
    instructions: int | None = None
    estimated_instructions: int | None = None
    cycles: int | None = None
    wait_cycles: int | None = None
    worst_cycles: int | None = None
    measured_cycles: int | None = None
    measured_stack_bytes: int | None = None
    clock_mhz: float | None = None
    trade_offs: tuple[TradeOff, ...] = ()
    banks: tuple[BankReport, ...] = ()
    ram_weight_bytes: int | None = None
    state_bytes: int | None = None
    npu_cycles: int | None = None
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    layers: tuple[LayerReport, ...] = ()
    buffers: tuple[BufferReport, ...] = ()
    accuracy: Accuracy = field(default_factory=Accuracy)
    flash_shortage: FlashShortage | None = None
    narrowing: Narrowing | None = None
    notes: tuple[str, ...] = ()
    details: dict[str, str | int | float] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: TypedGraph, notes: Iterable[str] = (), **facts: Any) -> Report:
        """A report with a typed graph's ports and notes, further `notes`, and the other fields."""
        from smidgen.ir import type_of  # noqa: PLC0415 (it imports torch)
        from smidgen.ir.state import visible_inputs, visible_outputs  # noqa: PLC0415

        ports = graph.signature
        inputs = map(PortReport.of, ports.inputs, map(type_of, graph.inputs))
        outputs = map(PortReport.of, ports.outputs, map(type_of, graph.outputs))
        known: dict[str, Any] = {
            "inputs": tuple(visible_inputs(ports, inputs)),
            "outputs": tuple(visible_outputs(ports, outputs)),
            "notes": (*notes, *graph.notes),
        }
        return cls(**known | facts)

    @property
    def macs(self) -> int:
        """The multiply-accumulates of one run."""
        return sum(layer.macs for layer in self.layers)

    @property
    def total_cycles(self) -> int:
        """The estimated cycles of the CPU and the NPU together; 0 if there is no estimate."""
        return (self.cycles or 0) + (self.npu_cycles or 0)

    @property
    def expected_flash_bytes(self) -> int | None:
        """The flash as far as it is known without a compiler: the estimate, or the constants."""
        return self.estimated_flash_bytes or self.constant_bytes

    @property
    def milliseconds(self) -> float | None:
        """The estimated time of a run at `clock_mhz`: of the CPU's cycles and the NPU's."""
        if self.clock_mhz is None or (self.cycles is None and self.npu_cycles is None):
            return None
        return self.total_cycles / (1000 * self.clock_mhz)

    def to_json(self) -> str:
        """The text of `report.json`."""
        return documents.encode(self, FORMAT_VERSION).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read the text of a `report.json` of this or an earlier release."""
        return documents.decode(text, cls, FORMAT_VERSION, "report.json")

    def to_html(self) -> str:
        """The text of `report.html`, a page that needs no other file and no network."""
        return render_page(self)

    def __str__(self) -> str:
        return format_summary(self)
