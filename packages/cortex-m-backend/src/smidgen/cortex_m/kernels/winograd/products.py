"""Sums a group's transformed inputs times two channels' weights, at each of the 36 positions.

The sums of a position go right behind its weights, since no register is left for a third pointer.

    r0  inputs    r1  weights and sums
"""

from __future__ import annotations

from smidgen.cortex_m.assembler import Mem, Reg
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.outer_products import (
    LEAD_IN,
    OperandAddresses,
    OuterProducts,
    split_steps,
)
from smidgen.cortex_m.kernels.timing import loop_bytes
from smidgen.cortex_m.kernels.winograd.plan import PAIR, POSITIONS, Frame, WinogradPlan

_INPUTS, _WEIGHTS = Reg(0, "inputs"), Reg(1, "weights")

_OTHER_BYTES, _WORD_BYTES = 100, 56
"""About the code of the loop beside its products, and that for one word of a whole group."""


def multiply_group(asm: DspAssembler, plan: WinogradPlan, frame: Frame) -> None:
    products, end = OuterProducts(asm, plan.target, plan.group), asm.local()
    spare, sums = products.spare[0], [total for pair in products.sums for total in pair]
    most = (loop_bytes(plan.target) - _OTHER_BYTES) // _WORD_BYTES
    head, size, turns = split_steps(plan.words, most if plan.dsp else most // 2)
    asm.comment("multiply the group's inputs by the weights")
    asm.ldr(_WEIGHTS, frame.scratch)
    asm.ldr(_INPUTS, frame.group)
    asm.add_constant(_WEIGHTS, _WEIGHTS, -LEAD_IN)
    asm.add_constant(_INPUTS, _INPUTS, plan.address_bytes - LEAD_IN)
    asm.add_constant(spare, _WEIGHTS, POSITIONS * plan.position_bytes)
    asm.str_(spare, end)

    def moves(words: int) -> dict[Reg, int]:
        return {_WEIGHTS: 4 * PAIR * words, _INPUTS: 4 * plan.group * words}

    top = asm.place("position")
    products.emit(_steps(plan, head), moves(head), "zero")
    if turns:
        with asm.loop(products.counter or asm.local(), turns, spare=spare):
            products.emit(_steps(plan, size), moves(size))
    asm.ldr(spare, end)
    if asm.dual_issue:
        for index, pair in enumerate(products.sums):
            asm.strd(pair[0], pair[1], _WEIGHTS[LEAD_IN + 4 * PAIR * index])
        asm.add_constant(_WEIGHTS, _WEIGHTS, 4 * len(sums))
    else:
        for index, total in enumerate(sums[:-1]):
            asm.str_(total, _WEIGHTS[LEAD_IN + 4 * index])
        asm.str_(sums[-1], Mem(_WEIGHTS, 4 * len(sums), "pre"))
    asm.cmp(_WEIGHTS, spare)
    asm.branch(top, "ne", turns=POSITIONS)


def _steps(plan: WinogradPlan, words: int) -> list[OperandAddresses]:
    """Without the DSP extension, each half of a word is a step."""
    steps = []
    for word in range(words):
        for half in range(1 if plan.dsp else 2):
            weights = LEAD_IN + 4 * (PAIR * word + half)
            inputs = LEAD_IN + 4 * plan.group * word + 2 * half
            held = _WEIGHTS[weights], _WEIGHTS[weights + (4 if plan.dsp else 2)]
            steps.append(
                OperandAddresses(held, [_INPUTS[inputs + 4 * tile] for tile in range(plan.group)])
            )
    return steps
