"""Keeps a TOSA program clear of three faults of the ML SDK 0.11 that give wrong results silently.

- If one value is several outputs, the emulation layer writes only the last of them.
- It does not write an output that is a constant of zeros.
- The converter drops a shader's unused result, and the later results then take its binding.

Each is avoided by a copy that the converter cannot optimize away. Other programs are unchanged.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from smidgen.arm.tosa.program import DType, Program, Variable, constant
from smidgen.arm.tosa.views import concat, crop


def avoid_sdk_faults(p: Program) -> None:
    """Edit the program's outputs in place. Their values stay the same."""
    live = p.live()
    read = {*p.outputs, *(variable for step in live for variable in step.inputs)}
    for result in (each for step in live for each in step.outputs if each not in read):
        p.outputs[0] = _copy(p, p.outputs[0], _element(p, result, p.outputs[0].dtype))

    varying = _varying(p)
    for index, output in enumerate(p.outputs):
        if output not in varying and p.inputs:
            p.outputs[index] = _copy(p, output, _element(p, p.inputs[0], output.dtype))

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


def _element(p: Program, x: Variable, dtype: DType) -> Variable:
    first = crop(p, p.reshape(x, [x.numel]), {0: range(1)})
    return first if first.dtype is dtype else p.emit("CAST", [first], first.shape, dtype)


def _varying(p: Program) -> set[Variable]:
    """The tensors that the converter does not find to be constant."""
    varying = set(p.inputs)
    for step in p.live():
        one_candidate = step.operator == "ARGMAX" and step.inputs[0].numel == step.outputs[0].numel
        if varying.intersection(step.inputs) and not one_candidate:
            varying.update(step.outputs)
    return varying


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
