"""Keeps a TOSA program clear of two faults of the ML SDK 0.11 that give wrong results silently.

- If one value is several outputs, the emulation layer writes only the last of them.
- The converter drops a shader's unused result, and the later results then take its binding.

Both are avoided by a copy that the converter cannot optimize away. Other programs are unchanged.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from smidgen.arm.tosa.program import Program, Variable, constant
from smidgen.arm.tosa.views import concat, crop


def avoid_sdk_faults(p: Program) -> None:
    """Edit the program's outputs in place. Their values stay the same."""
    live = p.live()
    read = {*p.outputs, *(variable for step in live for variable in step.inputs)}
    for result in (each for step in live for each in step.outputs if each not in read):
        element = crop(p, p.reshape(result, [result.numel]), {0: range(1)})
        if element.dtype is not p.outputs[0].dtype:
            element = p.emit("CAST", [element], element.shape, p.outputs[0].dtype)
        p.outputs[0] = _copy(p, p.outputs[0], element)

    numbers = _value_numbers(p)
    seen: Counter[object] = Counter()
    for index, output in enumerate(p.outputs):
        key = numbers[output], output.shape
        if seen[key]:
            p.outputs[index] = _copy(p, output, constant(np.zeros(seen[key]), output.dtype))
        seen[key] += 1


def _copy(p: Program, x: Variable, extra: Variable) -> Variable:
    """`x`, by appending `extra` and cutting it off again under another shape."""
    joined = concat(p, [p.reshape(x, [x.numel]), extra], 0)
    return p.reshape(crop(p, p.reshape(joined, [1, joined.numel]), {1: range(x.numel)}), x.shape)


def _value_numbers(p: Program) -> dict[Variable, int]:
    """Equal numbers for the tensors that the converter finds to have the same elements."""
    known: dict[object, int] = {}
    numbers: dict[Variable, int] = {}

    def number(key: object) -> int:
        return known.setdefault(key, len(known))

    for step in p.live():
        for x in step.inputs:
            if x not in numbers:
                numbers[x] = number(x if x.data is None else (x.dtype, hash(x.data.tobytes())))
        operands = tuple(numbers[x] for x in step.inputs)
        for index, result in enumerate(step.outputs):
            key = step.operator, operands, repr(step.attributes), index, result.shape, result.dtype
            numbers[result] = (
                operands[0] if step.operator in ("IDENTITY", "RESHAPE") else number(key)
            )
    return numbers
