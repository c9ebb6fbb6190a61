"""One row times a matrix, with four channels from three `smlad` as `quads` explains.

Each weight is used once, so the weights are multiplied as they come from flash. Of a quad's three
words, two are stored and the middle one is made from them. The first is stored as
`(w0 + 128) + 256 w1`, whose bytes need no borrow, and the row's sum times 128 is taken off again.
On a Cortex-M4, two inputs by eight channels cost 17 cycles.

A row so long that its sums could pass 24 bits is taken in parts, whose sums are added in the frame.

    r0  widened row    r1  weights    r2-r6  operands    r7-r12  sums    lr  a mask
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from torch import Tensor

from smidgen.cortex_m.assembler import LR, R2, R3, R4, Mem, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import add_to
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, widening_order
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import has_fitting_signs
from smidgen.cortex_m.kernels.dsp.quads import HIGH_BYTES, QUAD, Quads, middle_word
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Output, Scratch
from smidgen.cortex_m.kernels.outer_products import split_steps
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.timing import loop_bytes
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_ROW, _WEIGHTS, _MASK = Reg(0, "row"), Reg(1, "weights"), LR.named("high bytes")
_POOL = registers("", 2, 3, 4, 5, 6)
_SUMS = registers("sum", 7, 8, 9), registers("sum", 10, 11, 12)
_GROUP = QUAD * len(_SUMS)

_LEAST_CHANNELS = 2 * _GROUP
"""With fewer, widening the row costs more than the multiplies save."""

_STEP_BYTES, _OTHER_BYTES = 60, 270
"""About the code of a step, and the other code of a group of channels."""

_WIDENED_IN_A_TURN = 4

_WORDS_IN_A_PART = 64
"""So many words of inputs keep any sum within 24 bits, even with weights of up to 255."""


def vector(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Kernel]:
    """The kernel for a layer whose one window is its whole input of int8."""
    words = ceil_div(geometry.input_image_bytes, 4)
    quads = Quads.of(channels, 2 * words, geometry.output_width)
    if quads is None or geometry.input_width > 1 or len(channels) < _LEAST_CHANNELS:
        return
    parts = 0
    if not quads.chained:
        if not has_fitting_signs(channels):
            return
        parts = ceil_div(words, _WORDS_IN_A_PART)
        words = round_up(words, parts)
        quads = replace(quads, chained=True, steps=2 * words)
    groups = Tiling(len(channels), _GROUP)

    def contents() -> dict[str, Tensor]:
        picks = groups.members().view(-1, QUAD)
        order = widening_order(4 * words)
        order = order.where(order < geometry.input_image_bytes, -1)
        fields = quads.fields(channels, picks, order, unsigned_first=True)
        weights = fields["weights"]
        return fields | {"weights": weights.unflatten(0, (-1, len(_SUMS))).transpose(1, 2)}

    addend = quads.scaling.addend(channels.zero_point, 0 if parts else quads.extra_bits)
    weights = _record(quads, parts).data(groups.tiles, contents, [addend])
    routine = _routine(quads, len(channels), parts, target)
    call = Call(routine, (Input(), weights, Scratch(), Output()))
    name = kernel_name(f"vector, in {parts} parts" if parts else "vector")
    overread = 4 * words - geometry.input_image_bytes
    yield Kernel(name, (call,), 8 * words, leads=(0,), overread=overread)


def _record(quads: Quads, parts: int) -> Record:
    """Of a group of channels. Each step has two words for each quad."""
    first = {"biases": Words(_GROUP)} if parts else {"starts": Words(len(_SUMS) * quads.width)}
    return Record(**first, weights=Codes(2 * _GROUP * quads.steps), multipliers=Words(_GROUP))


@lru_cache(maxsize=256)
def _routine(quads: Quads, channels: int, parts: int, target: Target) -> Routine:
    """`(input, weights, scratch, output)`. Without `parts`, the sums stay in registers."""
    asm = DspAssembler("vector", f"{2 * quads.steps} inputs to {channels} channels", target)
    widened, output, addend, excess, saved = (asm.local() for _ in range(5))
    channels_left, width = Reg(2, "channels left"), quads.scaling.width
    most = (loop_bytes(target) - _OTHER_BYTES) // _STEP_BYTES
    head, size, turns = split_steps(quads.steps // max(parts, 1), most)

    def multiply() -> None:
        _multiply(asm, head)
        if turns:
            with asm.loop(asm.local(), turns, spare=R2):
                _multiply(asm, size)

    asm.strd(R2, R3, widened)
    asm.ldr(R4, _WEIGHTS.post(4))
    asm.str_(R4, addend)
    _widen_row(asm, quads.steps // 2, excess)
    asm.constant(_MASK, HIGH_BYTES)
    with asm.covering(
        channels_left, channels, _GROUP, lambda count: add_to(asm, output, -count * width, R3)
    ):
        asm.str_(channels_left, saved)
        asm.comment("multiply, starting from the biases")
        asm.ldr(_ROW, widened)
        asm.ldr(R3, excess)
        if parts:
            totals = _sum_in_parts(asm, quads, parts, multiply)
        else:
            asm.read(_WEIGHTS, [total for sums in _SUMS for total in sums])
            for front, *_ in _SUMS:
                asm.sub(front, front, R3)
            multiply()
            totals = None
        _store(asm, quads, totals, output, addend)
        asm.ldr(channels_left, saved)
    return asm.finish()


def _widen_row(asm: DspAssembler, words: int, excess: Mem) -> None:
    """From r0 to r2. Leaves in `excess` what the 128 in the first weights adds to their sums."""
    target, total, factors = Reg(2, "widened"), Reg(11, "excess"), Reg(12, "128 twice")

    def widen(count: int) -> None:
        with asm.scheduled(registers("", 3, 4, 5, 6, 7, 8)):
            for index in range(count):
                for odd, pair in enumerate(asm.widened(asm.fetch(_ROW[4 * index], "inputs"))):
                    asm.smlad(total, pair, factors, total)
                    asm.str_(pair, target[8 * index + 4 * odd])
            asm.add_constant(_ROW, _ROW, 4 * count)
            asm.add_constant(target, target, 8 * count)

    asm.comment("widen the row, and sum it")
    asm.constant(total, 0)
    asm.constant(factors, in_each_lane(128, 2))
    asm.repeat(words, _WIDENED_IN_A_TURN, LR.named("words left"), widen)
    asm.str_(total, excess)


def _multiply(asm: DspAssembler, steps: int) -> None:
    with asm.scheduled(_POOL, constants=[_WEIGHTS]):
        for step in range(steps):
            inputs = asm.fetch(_ROW[4 * step], "inputs")
            first = 2 * _GROUP * step
            words = [asm.fetch(_WEIGHTS[first + at], "weights") for at in range(0, 2 * _GROUP, 4)]
            for (front, middle, back), low, high in zip(
                _SUMS, words[::2], words[1::2], strict=True
            ):
                asm.smlad(front, inputs, low, front)
                asm.smlad(back, inputs, high, back)
                asm.smlad(middle, inputs, middle_word(asm, low, high, _MASK), middle)
        asm.add_constant(_ROW, _ROW, 4 * steps)
        asm.add_constant(_WEIGHTS, _WEIGHTS, 2 * _GROUP * steps)


def _sum_in_parts(asm: DspAssembler, quads: Quads, parts: int, multiply: Callable[[], None]) -> Mem:
    """Returns where the frame has the group's accumulators. The row's excess is in r3."""
    totals, biases = asm.local(4 * _GROUP), registers("bias", *range(4, 4 + _GROUP))
    asm.read(_WEIGHTS, biases)
    for channel, bias in enumerate(biases):
        if channel % QUAD == 0:
            asm.sub(bias, bias, R3)
        asm.str_(bias, totals + 4 * channel)
    with asm.loop(asm.local(), parts, spare=R2):
        for total in chain(*_SUMS):
            asm.constant(total, 0)
        multiply()
        asm.comment("separate the part's sums, and add them to the others")
        with asm.scheduled(_POOL):
            for channel, part in enumerate(chain(*quads.separated(asm, _SUMS))):
                total = asm.fetch(totals + 4 * channel, "accumulator")
                asm.add(total, total, part.asr(quads.extra_bits))
                asm.str_(total, totals + 4 * channel)
    return totals


def _store(asm: DspAssembler, quads: Quads, totals: Mem | None, output: Mem, addend: Mem) -> None:
    """Rescale the accumulators in the frame, or without `totals` the sums in registers."""
    scaling, extra_bits = quads.scaling, 0 if totals else quads.extra_bits
    asm.comment("rescale and store")
    with asm.scheduled(_POOL, constants=[_WEIGHTS]):
        asm.ldr(_ROW, output)
        rounding = asm.fetch(addend, "addend")
        sums = [] if totals else [*chain(*quads.separated(asm, _SUMS))]
        for channel in range(_GROUP):
            total = asm.fetch(totals + 4 * channel, "accumulator") if totals else sums[channel]
            multiplier = asm.fetch(_WEIGHTS[4 * channel], "multiplier")
            scaling.apply(asm, total, multiplier, rounding, extra_bits)
            scaling.store(asm, total, _ROW[channel * scaling.width])
        asm.add_constant(_ROW, _ROW, _GROUP * scaling.width)
        asm.str_(_ROW, output)
        asm.add_constant(_WEIGHTS, _WEIGHTS, 4 * _GROUP)
