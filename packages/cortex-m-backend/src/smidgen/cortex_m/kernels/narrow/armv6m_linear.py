"""One row times four-bit weights on Armv6-M, with two products from each multiply.

A word holds eight channels' weights for one input, each with 8 added. A shift and a mask leave one
in each halfword, and the products of a span of 32 inputs fit those halfwords. The lowest pair needs
no mask: it is what the other three leave of the whole word's products.

The row is first staged as words. After each span comes what to add to its halfwords, which takes
the offsets off and makes them positive.

    r0  staged row    r1  weights    r2-r7  operands and the mask    r8-r11  sums
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.cortex_m.assembler import (
    R2,
    R3,
    R4,
    R5,
    R6,
    R8,
    R9,
    SP,
    Assembler,
    Mem,
    Reg,
    Routine,
    registers,
)
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    clamp,
    rescale_by_settings,
    rescale_counts,
    settings_words,
)
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output, Scratch
from smidgen.cortex_m.kernels.narrow.tiles import OFFSET, TILE, tile_calls, two_to_a_byte
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.weights import Channels

_ROW, _WEIGHTS = Reg(0, "row"), Reg(1, "weights")
_INPUTS, _WORDS = (Reg(2, "input"), Reg(3, "input")), (Reg(4, "codes"), Reg(5, "codes"))
_PRODUCT, _MASK, _TURNS = Reg(6, "product"), Reg(7, "mask"), Reg(12, "turns left")
_SUMS = registers("two sums", 8, 9, 10, 11)

_LONGEST_SPAN = 32
_LIFT = 127 * 8 * _LONGEST_SPAN
"""No sum of a span is lower than minus this, and none plus this passes 16 bits."""

_ARGUMENTS = "tiles", "inputs", "spans", "zero_point", "lowest", "highest"


def armv6m_linear(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    depth, width = layer.inputs[0].numel, layer.output.dtype.itemsize
    spans = ceil_div(depth, _LONGEST_SPAN)
    span = round_up(ceil_div(depth, spans), 4)
    record = Record(weights=Codes(4 * spans * span), rescales=Words(2 * TILE))

    def fields(picks: Tensor) -> dict[str, Tensor]:
        codes = F.pad(channels.values.flatten(1), (0, spans * span - depth))[picks].mT + OFFSET
        rescales = torch.stack([channels.bias - spans * _LIFT, settings_words(channels)], 1)
        return {
            "weights": two_to_a_byte(codes[..., ::2], codes[..., 1::2]),
            "rescales": rescales[picks],
        }

    def call_for(weights: Data, output: Output, tiles: int) -> Call:
        numbers = tiles, depth, spans, channels.zero_point, *channels.limits
        counts = {"tiles": tiles, "spans": spans, "padding": 1 - depth / (spans * span)}
        return Call(
            _routine(span, width),
            (Input(), weights, Scratch(), output, *numbers),
            counts=counts | rescale_counts(channels.rescales),
            names=_ARGUMENTS,
        )

    calls = tuple(tile_calls(len(channels), width, record, fields, call_for))
    leads = (0,) if len(calls) == 1 else ()
    yield Kernel("armv6m linear, 4-bit", calls, 4 * spans * (span + 1), leads)


def _argument(asm: Assembler, name: str) -> Mem:
    return asm.argument(4 + _ARGUMENTS.index(name))


@lru_cache(maxsize=64)
def _routine(span: int, width: int) -> Routine:
    """`(input, weights, scratch, output)`, and then `_ARGUMENTS`."""
    asm = Assembler("linear", f"A row times four-bit weights, in spans of {span} inputs.")
    totals = asm.local(4 * TILE)
    staged, output, spans_left = asm.local(), asm.local(), asm.local()
    asm.str_(R2, staged)
    asm.str_(R3, output)
    _stage_row(asm, span, spans_left)
    with asm.loop(_argument(asm, "tiles"), spare=R2, turns="tiles"):
        asm.ldr(_ROW, staged)
        asm.constant(_MASK, 0x000F000F)
        asm.movs(R2, 0)
        for channel in range(TILE):
            asm.str_(R2, totals + 4 * channel)
        asm.ldr(R2, _argument(asm, "spans"))
        asm.str_(R2, spans_left)
        with asm.loop(spans_left, spare=R2, turns="spans"):
            _sum_span(asm, span)
            _add_to_totals(asm, totals)
        _store(asm, width, output)
    return asm.finish()


def _stage_row(asm: Assembler, span: int, spans_left: Mem) -> None:
    """From r0 to r2, with zeros after the row's end."""
    target, end, value, total = Reg(2, "staged"), Reg(3, "end"), Reg(4, "input"), R5
    asm.ldr(end, _argument(asm, "inputs"))
    asm.adds(end, end, _ROW)
    asm.ldr(value, _argument(asm, "spans"))
    asm.str_(value, spans_left)
    with asm.loop(spans_left, spare=value, turns="spans"):
        asm.constant(total, _LIFT // OFFSET)
        with asm.loop(Reg(6, "inputs left"), span):
            asm.movs(value, 0)
            asm.cmp(_ROW, end)
            with asm.skip_if("eq", taken="padding"):
                asm.ldrsb(value, _ROW[value])
                asm.adds(_ROW, _ROW, 1)
            asm.subs(total, total, value)
            asm.stm(target.updated, [value])
        asm.constant(value, in_each_lane(OFFSET, 2))
        asm.muls(total, total, value)
        asm.stm(target.updated, [total])


def _sum_span(asm: Assembler, span: int) -> None:
    asm.movs(_PRODUCT, 0)
    for total in _SUMS:
        asm.mov(total, _PRODUCT)
    unroll = 4 if span % 8 else 8
    with asm.loop(_TURNS, span // unroll, spare=_PRODUCT):
        for _ in range(unroll // len(_INPUTS)):
            asm.ldm(_ROW.updated, _INPUTS)
            asm.ldm(_WEIGHTS.updated, _WORDS)
            for value, word in zip(_INPUTS, _WORDS, strict=True):
                for pair, total in enumerate(_SUMS[1:], 1):
                    asm.lsrs(_PRODUCT, word, 4 * pair)
                    asm.emit("ands", _PRODUCT, _PRODUCT, _MASK)
                    asm.muls(_PRODUCT, _PRODUCT, value)
                    asm.add(total, total, _PRODUCT)
                asm.muls(word, word, value)
                asm.add(_SUMS[0], _SUMS[0], word)


def _add_to_totals(asm: Assembler, totals: Mem) -> None:
    lift, lowest, sums, half, total = Reg(2, "lift"), R3, R4, R5, R6
    asm.ldm(_ROW.updated, [lift])
    asm.mov(lowest, _SUMS[0])
    for pair in reversed(range(len(_SUMS))):
        if pair:
            asm.mov(sums, _SUMS[pair])
            asm.lsls(half, sums, 4 * pair)
            asm.subs(lowest, lowest, half)
        asm.adds(sums, sums if pair else lowest, lift)
        asm.uxth(half, sums)
        asm.lsrs(sums, sums, 16)
        for channel, part in ((pair, half), (pair + len(_SUMS), sums)):
            asm.ldr(total, totals + 4 * channel)
            asm.adds(total, total, part)
            asm.str_(total, totals + 4 * channel)


def _store(asm: Assembler, width: int, output: Mem) -> None:
    """The totals are the first words of the frame."""
    totals, value, settings, target = Reg(0, "totals"), Reg(2, "sum"), R3, Reg(7, "output")
    asm.mov(totals, SP)
    asm.ldr(target, output)
    asm.ldr(R6, _argument(asm, "zero_point"))
    for limit, name in ((R8, "lowest"), (R9, "highest")):
        asm.ldr(R4, _argument(asm, name))
        asm.mov(limit, R4)
    with asm.loop(_TURNS, TILE, spare=R4):
        asm.ldm(_WEIGHTS.updated, [value, settings])
        asm.ldm(totals.updated, [R4])
        asm.adds(value, value, R4)
        rescale_by_settings(asm, value, settings, R6, (R4, R5))
        clamp(asm, value, R8, R9)
        store_code(asm, value, target[0], width)
        asm.adds(target, target, width)
    asm.str_(target, output)
