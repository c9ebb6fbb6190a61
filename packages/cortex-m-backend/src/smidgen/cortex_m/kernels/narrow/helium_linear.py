"""One row times four-bit weights on Helium, at the speed of eight-bit ones.

A byte holds two channels' weights for one input: `16 * high + (low + 8)`. One dot product takes the
bytes as they are and another their upper four bits, so the difference is the low channel's sum,
plus eight times the sum of the inputs.

    r0 r2 r4 r6      sums of whole bytes     r1  input    r3  chunks left    r5  weights
    r8 r10 r12 lr    sums of the upper bits  r7  output   r9  zero point     r11 tiles left
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache

import torch.nn.functional as F
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R2, R3, QReg, Reg, Routine
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    VECTOR_BYTES,
    WORDS,
    HeliumAssembler,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.tile import NEXT_WEIGHTS, OUTPUT, SUMS, ZERO_POINT, multiply
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.narrow.tiles import OFFSET, TILE, tile_calls, two_to_a_byte
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

_INPUT, _CHUNKS, _TILES = Reg(1, "input"), Reg(3, "chunks left"), Reg(11, "tiles left")
_VALUES = QReg(0, "input"), QReg(6, "input")
_BYTES, _UPPER = (QReg(1, "weights"), QReg(2, "weights")), QReg(3, "upper bits")
_MASK, _EXCESS = QReg(4, "mask"), QReg(5, "excess")

_CHUNKS_IN_A_TURN = 8


def helium_linear(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    depth, width = layer.inputs[0].numel, layer.output.dtype.itemsize
    rescaler, padding = ChannelRescaler.of(channels, width), -depth % VECTOR_BYTES
    record = Record(
        weights=Codes(QUAD * (depth + padding)), parameters=Words(TILE * rescaler.vectors)
    )

    def fields(picks: Tensor) -> dict[str, Tensor]:
        low, high = channels.values.flatten(1)[picks].split(QUAD, 1)
        rows = F.pad(two_to_a_byte(low + OFFSET, high), (0, padding))
        return {
            "weights": rows.unflatten(2, (-1, VECTOR_BYTES)).transpose(1, 2),
            "parameters": rescaler.parameters(channels.pick(picks.flatten())),
        }

    def call_for(weights: Data, output: Output, tiles: int) -> Call:
        arguments = Input(), output, weights, tiles, channels.zero_point
        names = "tiles", "zero_point"
        return Call(_routine(depth, rescaler), arguments, counts={"tiles": tiles}, names=names)

    calls = tuple(tile_calls(len(channels), width, record, fields, call_for))
    yield Kernel("helium linear, 4-bit", calls, overread=padding)


@lru_cache(maxsize=256)
def _routine(depth: int, rescaler: ChannelRescaler) -> Routine:
    """`(input, output, weights, tiles, zero point)`."""
    asm = HeliumAssembler("linear", f"{depth} inputs times four-bit weights, eight channels a tile")
    chunks = vectors_for(depth)
    asm.mov(OUTPUT, R1)
    asm.mov(_INPUT, R0)
    asm.mov(NEXT_WEIGHTS, R2)
    asm.mov(_TILES, R3)
    asm.ldr(ZERO_POINT, asm.argument(4))
    asm.vmov_i8(_MASK, 0xF0)
    _sum_inputs(asm, depth)
    with asm.loop(_TILES, turns="tiles"):
        turns, rest = divmod(chunks - 1, _CHUNKS_IN_A_TURN)
        _multiply(asm, rest + 1, first=True)
        if turns:
            with asm.loop(_CHUNKS, turns):
                _multiply(asm, _CHUNKS_IN_A_TURN, first=False)
        asm.add_constant(_INPUT, _INPUT, -chunks * VECTOR_BYTES)
        _store(asm, rescaler)
    return asm.finish()


def _sum_inputs(asm: HeliumAssembler, depth: int) -> None:
    """Leaves in `_EXCESS` what the offset of the low codes adds to their sums."""
    total, count = Reg(2, "sum"), Reg(3, "inputs")
    asm.constant(total, 0)
    asm.constant(count, depth)
    with asm.element_loop(1, count, vectors_for(depth)):
        asm.load_next(BYTES, _VALUES[0], R0, VECTOR_BYTES)
        asm.emit("vaddva.s8", total, _VALUES[0])
    asm.lsls(total, total, OFFSET.bit_length() - 1)
    asm.lanewise("vdup.", 4, _EXCESS, total)


def _multiply(asm: HeliumAssembler, chunks: int, *, first: bool) -> None:
    """Loads and masks alternate with the dot products, which they then overlap."""
    asm.load_next(WORDS, _VALUES[0], _INPUT, VECTOR_BYTES)
    asm.load_next(WORDS, _BYTES[0], NEXT_WEIGHTS, VECTOR_BYTES)
    for chunk, lane in itertools.product(range(chunks), range(QUAD)):
        values, weights = _VALUES[chunk % 2], _BYTES[lane % 2]
        is_last, fresh = chunk == chunks - 1, first and not chunk
        multiply(asm, 1, SUMS[0][lane], values, weights, first=fresh)
        asm.emit("vand", _UPPER, weights, _MASK)
        if lane == QUAD - 1 and not is_last:
            asm.load_next(WORDS, _VALUES[1 - chunk % 2], _INPUT, VECTOR_BYTES)
        multiply(asm, 1, SUMS[1][lane], values, _UPPER, first=fresh)
        if lane < QUAD - 1 or not is_last:
            asm.load_next(WORDS, _BYTES[1 - lane % 2], NEXT_WEIGHTS, VECTOR_BYTES)


def _store(asm: HeliumAssembler, rescaler: ChannelRescaler) -> None:
    (low, high), narrowing = _BYTES, rescaler.narrowing
    asm.comment("separate the sums, rescale and store")
    with asm.scheduled(pointers=[NEXT_WEIGHTS, OUTPUT]):
        asm.pack(low, SUMS[0])
        asm.pack(high, SUMS[1])
        asm.vsub_i32(low, low, _EXCESS)
        asm.vsub_i32(low, low, high)
        asm.lanewise("vshr.s", 4, high, high, 4)
        for sums, parameter in zip((low, high), _VALUES, strict=True):
            rescaler.apply(asm, [sums], _parameters(asm, parameter), ZERO_POINT)
            narrowing.clamp(asm, [sums], parameter, R0)
            asm.store(narrowing.access, sums, OUTPUT.post(QUAD * narrowing.width))


def _parameters(asm: HeliumAssembler, vector: QReg) -> Iterator[QReg]:
    while True:
        asm.load(WORDS, vector, NEXT_WEIGHTS.post(VECTOR_BYTES))
        yield vector
