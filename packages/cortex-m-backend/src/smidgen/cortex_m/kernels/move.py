"""The kernels that move a tensor, or some rows of one, within the arena.

It is not `memmove`, since C libraries copy byte by byte when the destination overlaps from above,
which is the direction that the planner moves in.
"""

from __future__ import annotations

from functools import cache

from smidgen.cortex_m.assembler import R3, R4, R5, R6, R7, Assembler, Reg, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Output

_BLOCK = (R4, R5, R6, R7)
_BLOCK_BYTES = 4 * len(_BLOCK)
_UNROLL = 4


def move_kernel(nbytes: int) -> Kernel:
    """Moves whole words, which the planner reserves, between addresses that may overlap."""
    words = ceil_div(nbytes, 4)
    counts = {"blocks": words // len(_BLOCK), "words": words % len(_BLOCK)}
    return Kernel(
        "move", (Call(_routine(), (Input(), Output(), 4 * words), counts=counts, names=("bytes",)),)
    )


def copy_kernel(nbytes: int) -> Kernel:
    """Copies whole words to a place that is lower, or apart."""
    blocks, rest = divmod(nbytes, _UNROLL * _BLOCK_BYTES)
    counts = {"blocks": blocks, "words": rest // 4}
    call = Call(_copy_routine(), (Input(), Output(), nbytes), counts=counts, names=("bytes",))
    return Kernel("copy", (call,))


@cache
def _copy_routine() -> Routine:
    source, target, left = Reg(0, "source"), Reg(1, "target"), Reg(2, "bytes left")
    asm = Assembler("copy", "Copies words, from the first to the last.")
    for name, registers, unroll in (("blocks", _BLOCK, _UNROLL), ("words", (R3,), 1)):
        nbytes, test = 4 * len(registers) * unroll, asm.label(f"{name}_left")
        asm.branch(test)
        top = asm.place(name)
        for _ in range(unroll):
            asm.ldm(source.updated, registers)
            asm.stm(target.updated, registers)
        asm.place(test)
        asm.subs(left, left, nbytes)
        asm.branch(top, "ge", times=name)
        asm.adds(left, left, nbytes)
    return asm.finish()


@cache
def _routine() -> Routine:
    source, target, left = Reg(0, "source"), Reg(1, "target"), Reg(2, "bytes left")
    word = Reg(3, "word")
    asm = Assembler("move", "Moves words, from whichever end keeps the source intact.")
    blocks, words, downwards, done = map(asm.label, ("blocks", "words", "downwards", "done"))
    asm.cmp(target, source)
    asm.branch(downwards, "ls", taken=0)

    asm.comment("Upwards: blocks from the end, and then the words that are left at the start.")
    asm.branch(blocks)
    block = asm.place("block")
    asm.adds(word, source, left)
    asm.ldm(word.updated, _BLOCK)
    asm.adds(word, target, left)
    asm.stm(word.updated, _BLOCK)
    asm.place(blocks)
    asm.subs(left, left, _BLOCK_BYTES)
    asm.branch(block, "ge", times="blocks")
    asm.adds(left, left, _BLOCK_BYTES)
    asm.branch(words)
    one_word = asm.place("word")
    asm.ldr(word, source[left])
    asm.str_(word, target[left])
    asm.place(words)
    asm.subs(left, left, 4)
    asm.branch(one_word, "ge", times="words")
    asm.branch(done)

    asm.place(downwards)
    asm.ldm(source.updated, [word])
    asm.stm(target.updated, [word])
    asm.subs(left, left, 4)
    asm.branch(downwards, "gt", taken=0)
    asm.place(done)
    return asm.finish()
