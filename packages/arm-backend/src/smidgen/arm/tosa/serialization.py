"""Writing a `Program` as a TOSA 1.0 file."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np
from tosa_tools import tosa_serializer as ts

from smidgen.arm.tosa.arithmetic import UNIT, rescale, widen
from smidgen.arm.tosa.program import DType, Instruction, Program, Variable
from smidgen.arm.tosa.views import concat


def serialize(program: Program, *, strict: bool = True) -> bytes:
    """The flatbuffer. Equal constants are stored once, and a program always gives the same bytes.

    Args:
        strict: `tosa-opt` takes no int16 CONCAT for TOSA 1.0, so concatenate in int32 instead.
            Vela does take it, and needs half the memory for it.
    """
    steps = _with_wide_concats(program) if strict else program.live()
    file = _File()
    for index, variable in enumerate(program.inputs):
        file.block.addInput(file.declare(variable, f"input_{index}"))
    for count, step in enumerate(steps):
        inputs = [file.name_of(variable) for variable in step.inputs]
        outputs = [
            file.declare(variable, result_name(step, count, index))
            for index, variable in enumerate(step.outputs)
        ]
        file.add(step.operator, inputs, outputs, *step.attributes)
    for variable in program.outputs:
        file.block.addOutput(file.name_of(variable))
    return bytes(file.serializer.serialize())


def _is_int16_concat(step: Instruction) -> bool:
    return step.operator == "CONCAT" and step.outputs[0].dtype is DType.INT16


def _with_wide_concats(program: Program) -> list[Instruction]:
    p = Program(program.limits)
    for step in program.live():
        if _is_int16_concat(step):
            p.owner = step.owner
            joined = concat(p, [widen(p, part) for part in step.inputs], *step.attributes)
            rescale(p, joined, UNIT, DType.INT16)
            p.instructions[-1] = replace(p.instructions[-1], outputs=step.outputs)
        else:
            p.instructions.append(step)
    return p.instructions


def result_name(step: Instruction, count: int, index: int = 0) -> str:
    """The name in the file of a result of the instruction that has `count` before it."""
    return f"node{step.owner}_{step.operator.lower()}_{count}_{index}"


class _File:
    def __init__(self) -> None:
        self.serializer = ts.TosaSerializer(
            targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
        )
        self.block = self.serializer.currRegion.currBasicBlock
        self._names: dict[Variable, str] = {}
        self._constants: dict[object, str] = {}

    def declare(self, variable: Variable, name: str) -> str:
        self.block.addTensor(name, variable.shape, getattr(ts.DType, variable.dtype.name))
        self._names[variable] = name
        return name

    def add(self, operator: str, inputs: list[str], outputs: list[str], *values: object) -> None:
        code, attributes = getattr(ts.Op, operator), ts.TosaSerializerAttribute()
        attributes.setAttribute(code, *values)
        self.block.addOperator(code, inputs, outputs, attributes)

    def name_of(self, variable: Variable) -> str:
        if variable.data is None:
            return self._names[variable]
        key = variable.dtype, variable.shape, hashlib.sha256(variable.data.data).digest()
        if key not in self._constants:
            name = self._constants[key] = f"constant_{len(self._constants)}"
            if variable.dtype is DType.SHAPE:
                self.block.addShape(name, variable.numel, variable.data)
                self.add("CONST_SHAPE", [], [name])
            else:
                dtype = getattr(ts.DType, variable.dtype.name)
                self.block.addTensor(name, variable.shape, dtype, np.ravel(variable.data))
                self.add("CONST", [], [name])
        return self._constants[key]
