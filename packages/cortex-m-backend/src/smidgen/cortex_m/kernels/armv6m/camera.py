"""Scales the rows of a camera's frame, with a pixel's taps unrolled.

Weights sum to 256, so a word holds two sums of bytes, and one product adds to both. As in
`portable/c/camera.c`, `outer` has a pixel's first and third component, and `middle` its second.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R3, R5, Assembler, Reg, Thumb2Assembler
from smidgen.cortex_m.kernels.armv6m.access import assembler_for
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Declined,
    Input,
    Kernel,
    Layer,
    Offer,
    Output,
)
from smidgen.cortex_m.kernels.portable.camera import columns_lead
from smidgen.ir import ops
from smidgen.ir.camera import WEIGHT_BITS
from smidgen.ir.ops.camera import COLOR_BITS

SOURCE, MASK, SCHEDULE = Reg(0, "pixels"), Reg(1, "mask"), Reg(2, "schedule")
PIXEL, WEIGHT, SPARE = Reg(3, "pixel"), Reg(4, "weight"), R5
OUTER, MIDDLE = Reg(6, "outer"), Reg(7, "middle")
ROW, TARGET, END = Reg(8, "row"), Reg(9, "output"), Reg(10, "end of the output")
FIRST, LAST = Reg(11, "start of the schedule"), Reg(12, "end of the schedule")

_LONGEST_REACH = 31
"""The bytes of the frame that one pixel may read, which is what `ldrb` reaches on Armv6-M."""

_RED_AND_BLUE, _EVEN_BYTES = 0x001F001F, 0x00FF00FF


def scale_columns(layer: Layer, op: ops.ScaleColumns) -> Iterator[Offer]:
    (frame,), colors = layer.inputs, op.colors.tolist()
    _, rows, width, pixel_bytes = frame.shape
    kind = "brightness" if len(colors[0]) == 2 else op.format
    schedule = _in_pairs(op, width) if kind == "yuyv" else _in_pixels(op, pixel_bytes)
    taps = schedule.shape[1] - 1
    if op.weights.shape[1] * pixel_bytes > _LONGEST_REACH:
        yield Declined("it shrinks the frame too much")
        return
    asm = assembler_for(
        layer.target, f"scale_{kind}", "Arguments: frame, output, schedule, bytes of the output."
    )
    asm.mov(ROW, R0)
    asm.mov(TARGET, R1)
    asm.adds(R3, R3, R1)
    asm.mov(END, R3)
    asm.mov(FIRST, SCHEDULE)
    asm.add_constant(R3, SCHEDULE, schedule.nbytes)
    asm.mov(LAST, R3)
    asm.constant(MASK, _EVEN_BYTES if kind == "yuyv" else _RED_AND_BLUE)
    next_row = asm.place("row")
    asm.mov(SCHEDULE, FIRST)
    next_pixel = asm.place("pixel")
    (asm.ldr if kind == "yuyv" else asm.ldrh)(SOURCE, SCHEDULE[0])
    asm.add(SOURCE, SOURCE, ROW)
    if kind == "brightness":
        components = _sum_brightness(asm, taps, pixel_bytes)
    elif kind == "rgb888":
        components = _sum_rgb888(asm, taps)
    elif kind == "yuyv":
        components = _sum_yuyv(asm, taps)
    else:
        components = _sum_rgb565(asm, taps, swapped=kind == "rgb565be")
    asm.mov(SOURCE, TARGET)
    for channel, color in enumerate(colors):
        asm.strb(_mix(asm, components, color, saturates=kind == "yuyv"), SOURCE[channel])
    asm.adds(SOURCE, SOURCE, len(colors))
    asm.mov(TARGET, SOURCE)
    asm.adds(SCHEDULE, SCHEDULE, schedule[0].nbytes)
    asm.cmp(SCHEDULE, LAST)
    asm.branch(next_pixel, "ne", turns=len(schedule))
    asm.constant(SPARE, width * pixel_bytes)
    asm.add(ROW, ROW, SPARE)
    asm.cmp(SOURCE, END)
    asm.branch(next_row, "ne", turns="rows")
    arguments = Input(), Output(), Data.of(schedule, "schedule"), layer.output.nbytes
    counts = {"rows": frame.shape[0] * rows}
    scale = Call(asm.finish(), arguments, counts=counts, names=("bytes",))
    yield Kernel(f"armv6m {op.format} columns", (scale,), leads=(columns_lead(layer),))


def _in_pixels(op: ops.ScaleColumns, pixel_bytes: int) -> Tensor:
    """For each column, the byte at which it starts to read, and its weights."""
    return torch.cat([op.starts[:, None] * pixel_bytes, op.weights], 1).to(torch.uint16)


def _in_pairs(op: ops.ScaleColumns, width: int) -> Tensor:
    """Likewise from the start of a pair of pixels, with a pair's two weights in a word."""
    taps = op.weights.shape[1]
    pairs = (taps + int((op.starts % 2).max()) + 1) // 2
    starts = (op.starts // 2).clamp(max=width // 2 - pairs) * 2
    places = (op.starts - starts)[:, None] + torch.arange(taps)
    weights = op.weights.new_zeros(len(starts), 2 * pairs).scatter(1, places, op.weights)
    return torch.cat([starts[:, None] * 2, weights[:, ::2] << 16 | weights[:, 1::2]], 1).int()


def _add_product(asm: Assembler, total: Reg, x: Reg, *, first: bool) -> None:
    """`total += x * WEIGHT`. It may change `x`."""
    if isinstance(asm, Thumb2Assembler):
        if first:
            asm.mul(total, x, WEIGHT)
        else:
            asm.mla(total, x, WEIGHT, total)
    elif first:
        asm.movs(total, x)
        asm.muls(total, total, WEIGHT)
    else:
        asm.muls(x, x, WEIGHT)
        asm.adds(total, total, x)


def _halves(asm: Assembler) -> tuple[Reg, Reg]:
    asm.lsrs(PIXEL, OUTER, 16)
    asm.uxth(OUTER, OUTER)
    return PIXEL, OUTER


def _sum_brightness(asm: Assembler, taps: int, pixel_bytes: int) -> list[Reg]:
    for tap in range(taps):
        asm.ldrb(PIXEL, SOURCE[tap * pixel_bytes])
        _load_weight(asm, tap)
        _add_product(asm, MIDDLE, PIXEL, first=not tap)
    return [MIDDLE]


def _load_weight(asm: Assembler, tap: int) -> None:
    asm.ldrh(WEIGHT, SCHEDULE[2 + 2 * tap])


def _sum_rgb888(asm: Assembler, taps: int) -> list[Reg]:
    """The mask's register holds green."""
    for tap in range(taps):
        for component, register in enumerate((SPARE, MASK, PIXEL)):
            asm.ldrb(register, SOURCE[3 * tap + component])
        _load_weight(asm, tap)
        _join(asm, PIXEL, SPARE, 16)
        _add_product(asm, OUTER, SPARE, first=not tap)
        _add_product(asm, MIDDLE, MASK, first=not tap)
    red, blue = _halves(asm)
    return [red, MIDDLE, blue]


def _sum_rgb565(asm: Assembler, taps: int, *, swapped: bool) -> list[Reg]:
    """`middle` sums whole pixels, of which green is what red and blue leave."""
    for tap in range(taps):
        asm.ldrh(PIXEL, SOURCE[2 * tap])
        _load_weight(asm, tap)
        if swapped:
            asm.emit("rev16", PIXEL, PIXEL)
        _join(asm, PIXEL, PIXEL, 5)
        asm.emit("ands", SPARE, SPARE, MASK)
        _add_product(asm, OUTER, SPARE, first=not tap)
        _add_product(asm, MIDDLE, PIXEL, first=not tap)
    red, blue = _halves(asm)
    asm.lsls(SPARE, red, 11)
    asm.subs(MIDDLE, MIDDLE, SPARE)
    asm.subs(MIDDLE, MIDDLE, blue)
    asm.lsrs(MIDDLE, MIDDLE, 5)
    return [red, MIDDLE, blue]


def _join(asm: Assembler, low: Reg, high: Reg, shift: int) -> None:
    """`SPARE = low | high << shift`."""
    if asm.wide:
        asm.emit("orr", SPARE, low, high.lsl(shift))
    else:
        asm.lsls(SPARE, high, shift)
        asm.emit("orrs", SPARE, SPARE, low)


def _sum_yuyv(asm: Assembler, pairs: int) -> list[Reg]:
    """Two Ys times their crossed weights give their sum in the upper half of `middle`."""
    for pair in range(pairs):
        asm.ldr(PIXEL, SOURCE[4 * pair])
        asm.ldr(WEIGHT, SCHEDULE[4 + 4 * pair])
        asm.lsrs(SPARE, PIXEL, 8)
        asm.emit("ands", PIXEL, PIXEL, MASK)
        _add_product(asm, MIDDLE, PIXEL, first=not pair)
        asm.lsls(PIXEL, WEIGHT, 16)
        asm.adds(WEIGHT, WEIGHT, PIXEL)
        asm.lsrs(WEIGHT, WEIGHT, 16)
        asm.emit("ands", SPARE, SPARE, MASK)
        _add_product(asm, OUTER, SPARE, first=not pair)
    v, u = _halves(asm)
    asm.lsrs(MIDDLE, MIDDLE, 16)
    return [MIDDLE, u, v]


def _mix(asm: Assembler, components: list[Reg], color: list[int], *, saturates: bool) -> Reg:
    """One channel's byte, from the sums of a pixel's components."""
    *factors, offset = color
    terms = [(x, factor) for x, factor in zip(components, factors, strict=True) if factor]
    if [factor for _, factor in terms] == [1 << COLOR_BITS]:
        asm.movs(SPARE, 1 << (WEIGHT_BITS - 1))
        asm.adds(SPARE, SPARE, terms[0][0])
        asm.lsrs(SPARE, SPARE, WEIGHT_BITS)
        return SPARE
    bits = WEIGHT_BITS + COLOR_BITS
    asm.constant(SPARE, (offset << WEIGHT_BITS) + (1 << (bits - 1)))
    for component, factor in terms:
        asm.constant(WEIGHT, factor)
        if isinstance(asm, Thumb2Assembler):
            asm.mla(SPARE, component, WEIGHT, SPARE)
        else:
            asm.muls(WEIGHT, WEIGHT, component)
            asm.adds(SPARE, SPARE, WEIGHT)
    asm.asrs(SPARE, SPARE, bits)
    if saturates and isinstance(asm, Thumb2Assembler):
        asm.usat(SPARE, 8, SPARE)
    elif saturates:
        asm.lsrs(WEIGHT, SPARE, 8)
        with asm.skip_if("eq", typically=1):
            asm.emit("mvns", SPARE, SPARE)
            asm.asrs(SPARE, SPARE, 31)  # all ones if it was too high, and else 0
    return SPARE
