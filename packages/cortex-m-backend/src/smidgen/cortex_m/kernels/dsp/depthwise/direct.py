"""Depthwise convolutions with small windows, straight from the input and without scratch.

Each row of outputs is computed one channel at a time, with that channel's weights in registers.
An input is loaded once for a block of neighbouring outputs, and added to each sum that needs it.

A row whose windows reach into the padding above or below runs the same code. Its windows are moved
inside the image, and it has weights of its own: moved the other way, with zeros in the gap, and
with the padding's share in the bias.

    r0  input    r1  output    from r2 up  inputs and sums    from lr down  weights and constants
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby, islice, product, repeat

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R2, R3, Mem, Reg, Routine
from smidgen.cortex_m.kernels.access import MAX_OFFSET, MovingPointer
from smidgen.cortex_m.kernels.counts import ceil_div, largest_divisor
from smidgen.cortex_m.kernels.dsp.instructions import FREE_REGISTERS, DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Loop, Output
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.timing import loop_bytes
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_INPUT, _OUTPUT = Reg(0, "input"), Reg(1, "output")

_RESCALE_REGISTERS, _RESCALE_INSTRUCTIONS = 2, 3
_MOST_INDEXED_ROWS = 3
_LEAST_OUTPUTS = 3
"""In a row. With fewer, loading the weights costs more than the other forms do."""

_MOST_ROW_KINDS = 3
"""The top row, the bottom row and those between. Each kind has a copy of the weights."""

_CHANNEL_BYTES = 144
"""About the code of a channel beside its outputs, whose instructions take four bytes each."""

_POINTWISE_ROW = 256
"""The most pixels of a 1x1 layer that count as a row. Longer ones would outgrow a data cache."""


@dataclass(frozen=True)
class _Direct:
    """All that the routine depends on. Only the columns of `geometry` may have padding."""

    geometry: Geometry
    scaling: Scaling
    target: Target

    @property
    def indexed(self) -> bool:
        """Whether rows lie beyond a load's offset, so that a register holds their distance."""
        rows, columns = self.geometry.rows, self.geometry.columns
        block = min(self._most_outputs * columns.stride + columns.reach, columns.extent)
        last_row = (rows.reach - 1) * self.geometry.input_row_bytes
        farthest = last_row + block * self.geometry.input_pixel_bytes
        return 1 < rows.kernel <= _MOST_INDEXED_ROWS and farthest > MAX_OFFSET

    @property
    def _most_outputs(self) -> int:
        """That are written out."""
        columns = self.geometry.columns
        loads = self.geometry.rows.kernel * min(columns.stride, columns.kernel)
        instructions = (loop_bytes(self.target) - _CHANNEL_BYTES) // 4
        return instructions // (self.geometry.taps + loads + _RESCALE_INSTRUCTIONS)

    @property
    def weight_registers(self) -> int:
        return ceil_div(self.geometry.taps, 2)

    @property
    def spare_registers(self) -> int:
        """An output that is finished leaves its register to one that starts in the same column."""
        columns = self.geometry.columns
        stride = columns.stride if columns.dilation == 1 else 1
        sums = max(1, ceil_div(columns.kernel - 1, stride))
        pinned = self.weight_registers + _RESCALE_REGISTERS + self.indexed
        return len(FREE_REGISTERS) - pinned - sums - len(self.row_groups) - self._packs_first_row

    @property
    def _packs_first_row(self) -> bool:
        """The first row is loaded last, so packing it takes one register more."""
        return len(self.row_groups[-1]) > 1

    @cached_property
    def row_groups(self) -> list[range]:
        """The window's rows that are multiplied together, from the last up.

        Packing two rows into a word pays if three windows use it.
        """
        rows = self.geometry.rows.kernel
        size = 2 if self.geometry.columns.kernel > 2 * self.geometry.columns.stride else 1
        return [range(max(0, stop - size), stop) for stop in range(rows, 0, -size)]

    @cached_property
    def taps(self) -> list[tuple[int, int]]:
        """The row and column of each halfword of the weights' registers. Pairs come first."""
        places = product(self.row_groups, range(self.geometry.columns.kernel))
        return [(row, column) for rows, column in places for row in rows]

    @property
    def record(self) -> Record:
        """Of a channel."""
        weights = Codes(4 * ceil_div(self.geometry.taps, 4))
        return Record(bias=Words(1), multiplier=Words(1), weights=weights)

    def split(self) -> tuple[int, int, int] | None:
        """The outputs before a loop, those of a turn, and the turns. No turn has any padding."""
        columns, most = self.geometry.columns, self._most_outputs
        if columns.size <= most:
            return columns.size, 0, 0
        head = ceil_div(columns.before, columns.stride)
        for size in sorted(range(1, most + 1), key=lambda size: columns.whole_windows // size):
            turns = columns.whole_windows // size
            if columns.size - size * (turns - 1) <= most:  # all but the repeats is written out
                return head, size, turns
        return None


def direct(
    geometry: Geometry, channels: Channels, scaling: Scaling, target: Target
) -> Iterator[Kernel]:
    """The kernel, if a channel's weights and sums fit the registers."""
    geometry = geometry.flattened(_pointwise_row(geometry.pixels))
    rows, columns = geometry.rows, geometry.columns
    unpadded = replace(rows, extent=rows.reach, size=1, before=0)
    plan = _Direct(replace(geometry, batch=1, rows=unpadded), scaling, target)
    movable = not rows.padded or (rows.dilation == 1 and rows.extent >= rows.kernel)
    plain = geometry.channels == geometry.depth and columns.size >= _LEAST_OUTPUTS
    if not (plain and movable and plan.spare_registers >= 0 and plan.split()):
        return
    tops = [min(max(rows.position(row), 0), rows.extent - rows.reach) for row in range(rows.size)]
    kinds = groupby(range(rows.size), key=lambda row: tops[row] - rows.position(row))
    calls = []
    for moved, alike in kinds:
        first, *others = alike
        arguments = (
            Input(0, tops[first] * geometry.input_row_bytes, geometry.input_image_bytes),
            Output(first * geometry.output_row_bytes, geometry.output_image_bytes),
            _packed_weights(plan, channels, moved),
            1 + len(others),
        )
        calls.append((arguments, {"rows": 1 + len(others)}))
    if len(calls) > _MOST_ROW_KINDS:
        return
    yield Kernel(
        kernel_name("direct depthwise"),
        (Loop(geometry.batch, tuple(Call(_routine(plan), a, counts=c) for a, c in calls)),),
        leads=(_lead(geometry, tops),),
        in_place=geometry.pointwise and geometry.input_width == geometry.output_width,
    )


def _pointwise_row(pixels: int) -> int:
    """The longest row that divides the pixels, unless that is very short."""
    longest = largest_divisor(pixels, _POINTWISE_ROW)
    return longest if longest**2 >= _POINTWISE_ROW else pixels


def _lead(geometry: Geometry, tops: Sequence[int]) -> int:
    """Within a row of outputs, reads and writes come in any order."""
    reads = torch.tensor(tops) * geometry.input_row_bytes
    written = torch.arange(1, len(tops) + 1) * geometry.output_row_bytes
    return geometry.lead_by_image(reads, written, buffered=False)


def _packed_weights(plan: _Direct, channels: Channels, moved: int) -> Data:
    """For windows that were moved down by so many rows."""

    def contents() -> dict[str, Tensor]:
        height = plan.geometry.rows.kernel
        values = channels.values.reshape(len(channels), height, -1)
        sources = torch.arange(height) + moved
        kept = values[:, sources % height] * ((sources >= 0) & (sources < height))[:, None]
        in_padding = channels.sums - kept.sum((1, 2))
        rows, columns = torch.tensor(plan.taps).T
        halves = torch.nn.functional.pad(kept[:, rows, columns], (0, -len(rows) % 4))
        return {
            "bias": channels.bias + channels.input_zero_point * in_padding,
            "multiplier": plan.scaling.multipliers(channels),
            "weights": halves.unflatten(1, (-1, 2, 2)).mT,  # as `sxtb16` takes them
        }

    header = plan.scaling.addend(channels.zero_point), channels.input_zero_point
    return plan.record.data(len(channels), contents, header)


@lru_cache(maxsize=256)
def _routine(plan: _Direct) -> Routine:
    """`(input, output, weights, rows)`."""
    return _Writer(plan).routine()


class _Writer:
    """Shares out the registers, and emits the loops over rows, channels and blocks."""

    def __init__(self, plan: _Direct) -> None:
        geometry = plan.geometry
        summary = (
            f"{geometry.window_text} depthwise convolution of {geometry.depth} "
            f"channels, in rows of {geometry.columns.size} outputs"
        )
        self._plan, self._geometry = plan, geometry
        self._asm = asm = DspAssembler("depthwise", summary, plan.target)
        free = list(FREE_REGISTERS)
        self._weights = [free.pop().named("weights") for _ in range(plan.weight_registers)]
        self._multiplier, self._addend = free.pop().named("multiplier"), free.pop().named("addend")
        self._row_step = free.pop().named("row step") if plan.indexed else None
        self._bias: Reg | Mem = free.pop().named("bias") if plan.spare_registers else asm.local()
        roomy = plan.spare_registers > 2
        self._counter: Reg | Mem = free.pop().named("blocks left") if roomy else asm.local()
        self._pool, self._padding = free, asm.local()

    def routine(self) -> Routine:
        asm, geometry = self._asm, self._geometry
        first_record, record, end, rows_left = (asm.local() for _ in range(4))
        asm.str_(R3, rows_left)
        asm.ldr(self._addend, R2.post(4))
        asm.ldr(R3, R2.post(4))
        asm.str_(R3, self._padding)
        asm.str_(R2, first_record)
        asm.add_constant(R3, R2, geometry.depth * self._plan.record.nbytes)
        asm.str_(R3, end)
        asm.add_constant(_INPUT, _INPUT, -geometry.columns.before * geometry.input_pixel_bytes)
        if self._row_step:
            asm.constant(self._row_step, geometry.rows.dilation * geometry.input_row_bytes)
        with asm.loop(rows_left, spare=R2, turns="rows"):
            asm.ldr(R2, first_record)
            top = asm.place("channels")
            self._load_channel()
            asm.str_(R2, record)
            self._row()
            asm.ldr(R2, record)
            asm.ldr(R3, end)
            asm.cmp(R2, R3)
            asm.branch(top, "ne", turns=geometry.depth)
            row_step = geometry.rows.stride * geometry.input_row_bytes
            asm.add_constant(_INPUT, _INPUT, row_step - geometry.input_pixel_bytes)
            rest_of_row = geometry.output_row_bytes - geometry.output_pixel_bytes
            asm.add_constant(_OUTPUT, _OUTPUT, rest_of_row)
        return asm.finish()

    def _load_channel(self) -> None:
        """From the record at r2, which moves on to the next."""
        asm, record = self._asm, self._plan.record
        asm.comment("load the channel's weights")
        bias = self._bias if isinstance(self._bias, Reg) else R3
        with asm.scheduled(constants=[R2]):
            asm.ldr(self._multiplier, R2[record.offset("multiplier")])
            for index, word in enumerate(self._weights[::2]):
                asm.ldr(word, R2[record.offset("weights", 4 * index)])
            asm.ldr(bias, R2.post(record.nbytes))
            for index in reversed(range(len(self._weights))):
                word = self._weights[index - index % 2]
                asm.sxtb16(self._weights[index], word.ror(8 * (index % 2)))
            asm.move(self._bias, bias)

    def _row(self) -> None:
        """One channel of a row of outputs. Both pointers end up at the next channel."""
        geometry, split = self._geometry, self._plan.split()
        assert split is not None
        head, size, turns = split
        done = head + size * turns if turns else 0
        if turns:
            self._block(range(head), head)
            with self._asm.loop(self._counter, turns, spare=R2):
                self._block(range(head, head + size), size)
        self._block(range(done, geometry.columns.size), -done, channels=1)

    def _block(self, outputs: range, step: int, channels: int = 0) -> None:
        """Compute these outputs, and move on by `step` outputs and so many channels."""
        asm, geometry, columns = self._asm, self._geometry, self._geometry.columns
        source, target = MovingPointer(asm, _INPUT), MovingPointer(asm, _OUTPUT)
        users: dict[int, list[tuple[int, int]]] = {}
        for output, tap in product(outputs, range(columns.kernel)):
            users.setdefault(columns.position(output, tap), []).append((output, tap))
        order = sorted(users, key=lambda column: (column % columns.dilation, column))
        inside = [column for column in order if 0 <= column < columns.extent]
        first = columns.position(outputs.start)
        offsets = deque((column - first) * geometry.input_pixel_bytes for column in inside)
        offsets.append(
            step * columns.stride * geometry.input_pixel_bytes + channels * geometry.input_width
        )
        sums: dict[int, Reg] = {}
        with asm.scheduled(self._pool):
            for column in order:
                if column in inside:
                    addresses = self._column(source, offsets.popleft(), offsets[0])
                else:
                    addresses = repeat(self._padding)
                words = [self._load(addresses, len(rows)) for rows in self._plan.row_groups]
                for output, tap in users[column]:
                    for rows, word in zip(self._plan.row_groups, words, strict=True):
                        self._multiply(sums, output, word, rows, tap)
                    if tap == columns.kernel - 1:
                        address = target.at((output - outputs.start) * geometry.output_pixel_bytes)
                        self._plan.scaling.apply(asm, sums[output], self._multiplier, self._addend)
                        self._plan.scaling.store(asm, sums[output], address)
            source.move_to(offsets[0])
            target.move_to(step * geometry.output_pixel_bytes + channels * geometry.output_width)

    def _column(self, source: MovingPointer, offset: int, next_offset: int) -> Iterator[Mem]:
        """The address of each row of the window, from the last up."""
        geometry = self._geometry
        if self._row_step:
            source.move_to(offset)
            for row in range(geometry.rows.kernel - 1, 0, -1):
                yield _INPUT[self._row_step.lsl(row - 1)]
            yield source.at(offset, then=next_offset)
            return
        for row in reversed(range(geometry.rows.kernel)):
            yield source.at(offset + row * geometry.rows.dilation * geometry.input_row_bytes)

    def _load(self, addresses: Iterator[Mem], rows: int) -> Reg:
        """A word with the next one or two inputs. The later one goes into the low halfword."""
        asm, codes = self._asm, []
        for address in islice(addresses, rows):
            codes.append(asm.value("inputs"))
            asm.load_code(codes[-1], address, self._geometry.input_width)
        if rows > 1:
            asm.pkhbt(codes[1], codes[1], codes[0].lsl(16))
        return codes[-1]

    def _multiply(
        self, sums: dict[int, Reg], output: int, inputs: Reg, rows: range, tap: int
    ) -> None:
        asm, start = self._asm, sums.get(output, self._bias)
        if output not in sums:
            sums[output] = asm.value("sum")
        if isinstance(start, Mem):
            asm.ldr(sums[output], start)
            start = sums[output]
        word, half = divmod(self._plan.taps.index((rows.start, tap)), 2)
        halves = (0, half) if len(rows) == 1 else None
        asm.multiply_halves(sums[output], inputs, self._weights[word], start, halves)
