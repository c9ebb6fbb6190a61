"""Keeps a TOSA program clear of the faults of Vela 5.2.0, which give wrong results silently.

Each arises where Vela merges two operators. It has one read a slice in place, write into its part
of a concatenation or take in a rescale, and later rewrites that operator as if it had not. So each
workaround names pairs of operators that must not meet, and a copy goes between them:

    SLICE -> MATMUL        becomes        SLICE -> copy -> MATMUL

The copy is a CONCAT of one tensor, which Vela keeps. `equal_weights` avoids one more fault, and
`repair` mends others in Vela's output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from smidgen.arm.ethos_u.fusion import BINARY, CONVOLUTIONS, Fusion, is_unit_rescale, is_wide
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.arm.tosa.program import DType, Instruction, Program, Variable
from smidgen.arm.tosa.views import copy

_REDUCTIONS = ("REDUCE_SUM", "REDUCE_MAX", "ARGMAX")
_WRITTEN_IN_PARTS = ("CONCAT", "PAD", "TILE")

_INPUT = Instruction("INPUT", (), (), (), 0)


@dataclass(frozen=True)
class Meeting:
    """`reader` takes `value` from `writer`. Each includes the rescales that are fused into it.

    Attributes:
        source: What gives the value: `writer`, or a rescale that is fused into it.
        earlier: The operators that give `writer` its operands.
    """

    value: Variable
    is_output: bool
    source: Instruction
    earlier: tuple[str, ...]
    writer: Instruction
    reader: Instruction
    spec: EthosUCompileSpec

    def is_between(self, writers: Collection[str], readers: Collection[str]) -> bool:
        return self.writer.operator in writers and self.reader.operator in readers


def table_after_transpose(m: Meeting) -> bool:
    """Fused, they leave no room for the table on the NPUs that keep none aside for it."""
    if m.spec.macs > 64 or m.value.dtype is not DType.INT8:
        return False
    transposes = m.writer.operator == "TRANSPOSE" or _multiplies_channels(m.writer)
    return transposes and m.reader.operator == "TABLE"


def transposed_table_in_part(m: Meeting) -> bool:
    """A table is fused into the transpose before it, which then writes to the wrong places."""
    return "TRANSPOSE" in m.earlier and m.is_between(["TABLE"], _WRITTEN_IN_PARTS)


def table_between_tables(m: Meeting) -> bool:
    """A U85 chains the layers on both sides of a sum or a product, which then share one table."""
    is_u85 = m.spec.family == "ethos-u85"
    return is_u85 and "TABLE" in m.earlier and m.is_between(BINARY, ["TABLE"])


def rescale_of_parts(m: Meeting) -> bool:
    """Each part gets a rescale of its own, which loses the part's place."""
    return m.is_between(_WRITTEN_IN_PARTS, ["RESCALE"])


def product_of_slice(m: Meeting) -> bool:
    """Every batch reads the first batch's left matrix."""
    return m.is_between(["SLICE"], ["MATMUL"])


def reduction_in_place(m: Meeting) -> bool:
    """A reduction is reshaped as if it read and wrote whole tensors."""
    reads_part = m.is_between(["SLICE"], _REDUCTIONS)
    return reads_part or m.is_between([*_REDUCTIONS, "MATMUL"], _WRITTEN_IN_PARTS)


def lone_element_in_part(m: Meeting) -> bool:
    """On a U85, arithmetic on one element cannot both read a slice and write a part in place."""
    is_lone = m.spec.family == "ethos-u85" and math.prod(m.value.shape) == 1
    return is_lone and "SLICE" in m.earlier and m.is_between(BINARY, _WRITTEN_IN_PARTS)


def maximum_of_column(m: Meeting) -> bool:
    """A column that was reshaped to a row is read as a column again, but allocated as the row."""
    is_column = m.value.viewed is not None and m.value.viewed.shape[-1] == 1
    return is_column and m.reader.operator in ("REDUCE_MAX", "ARGMAX")


def wide_rescale_in_place(m: Meeting) -> bool:
    """A rescale from or to 32 bits becomes a product of whole tensors."""
    if m.is_between(["SLICE"], ["RESCALE"]):
        return is_wide(m.value) or is_wide(m.reader.outputs[0])
    if m.is_between(["RESCALE"], _WRITTEN_IN_PARTS):
        return is_wide(m.value) or is_wide(m.writer.inputs[0])
    return False


def slice_of_narrowed_sums(m: Meeting) -> bool:
    """An elementwise reader of the slice takes in the rescale, and loses the slice's place."""
    narrows = m.is_between(["RESCALE"], ["SLICE"]) and is_wide(m.writer.inputs[0])
    return narrows and not is_wide(m.value)


def rescale_of_clipped_codes(m: Meeting) -> bool:
    """Fused into an operator without a scale, a rescale clips after scaling instead of before."""
    if m.reader.operator != "RESCALE" or is_wide(m.value) or _input_zero_point(m.reader):
        return False
    if is_unit_rescale(m.reader):
        # Widening a sum's result in place would also undo the fusion of its operands' rescales.
        narrows = not is_wide(m.reader.outputs[0])
        return m.source.operator == "RESCALE" and (narrows or m.writer.operator in BINARY)
    return is_unit_rescale(m.source) or m.source.operator in ("MAX_POOL2D", "REDUCE_MAX")


def reshaped_rescale(m: Meeting) -> bool:
    """Each elementwise reader gets a rescale of its own, which is written in the wrong shape."""
    return m.value.viewed is not None and m.is_between(["RESCALE"], [*BINARY, "SLICE"])


def convolution_of_widened_codes(m: Meeting) -> bool:
    """Vela gives an int16 convolution the int8 codes, and crashes on its bias."""
    is_pair = m.is_between(["RESCALE"], CONVOLUTIONS) and is_unit_rescale(m.writer)
    return is_pair and (m.writer.inputs[0].dtype, m.value.dtype) == (DType.INT8, DType.INT16)


def split_window_on_slice(m: Meeting) -> bool:
    """A batch, a long dilation or channels are split as in the tensor that was sliced."""
    if not m.is_between(["SLICE"], [*CONVOLUTIONS, "MAX_POOL2D"]):
        return False
    dilations = m.reader.attributes[2] if m.reader.operator in CONVOLUTIONS else [1]
    is_dilated = max(dilations) > m.spec.limits.dilation
    return m.value.shape[0] > 1 or is_dilated or _multiplies_channels(m.reader)


def multiplied_channels_in_part(m: Meeting) -> bool:
    """The last transpose of such a depthwise convolution writes a whole tensor."""
    return _multiplies_channels(m.writer) and m.reader.operator in _WRITTEN_IN_PARTS


def two_sided_broadcast(m: Meeting) -> bool:
    """For a U55 or U65 one operand is expanded first, under any shape that its tensor ever had."""
    if m.reader.operator not in BINARY or m.spec.family == "ethos-u85":
        return False
    return m.reader.outputs[0].shape not in (x.shape for x in m.reader.inputs[:2])


def transpose_of_output(m: Meeting) -> bool:
    """A reshape is moved past the transpose, and the output that it gave is lost."""
    return m.is_output and m.value.viewed is not None and m.reader.operator == "TRANSPOSE"


def _multiplies_channels(step: Instruction) -> bool:
    """Vela makes this one convolution for each result of a channel, and a transpose."""
    return step.operator == "DEPTHWISE_CONV2D" and step.inputs[1].shape[3] > 1


def _input_zero_point(rescale: Instruction) -> int:
    zero_point = rescale.inputs[3].data
    assert zero_point is not None
    return int(zero_point[0])


WORKAROUNDS: list[Callable[[Meeting], bool]] = [
    table_after_transpose,
    transposed_table_in_part,
    table_between_tables,
    rescale_of_parts,
    product_of_slice,
    reduction_in_place,
    lone_element_in_part,
    maximum_of_column,
    wide_rescale_in_place,
    slice_of_narrowed_sums,
    rescale_of_clipped_codes,
    reshaped_rescale,
    convolution_of_widened_codes,
    split_window_on_slice,
    multiplied_channels_in_part,
    two_sided_broadcast,
    transpose_of_output,
]


def avoid_vela_faults(program: Program, spec: EthosUCompileSpec) -> Program:
    """The same program with a copy between any two operators that a workaround keeps apart."""
    fusion, p = Fusion(program), program.with_same_ports()
    copies: dict[Variable, Variable] = {}

    def apart(x: Variable, reader: Instruction) -> Variable:
        source = fusion.producer(x) or _INPUT
        writer = fusion.host(source)
        earlier = tuple(each.operator for each in fusion.hosts_before(writer))
        meeting = Meeting(x, x in p.outputs, source, earlier, writer, fusion.host(reader), spec)
        if x.data is not None or meeting.writer is meeting.reader:
            return x
        if not any(applies(meeting) for applies in WORKAROUNDS):
            return x
        if x not in copies:
            copies[x] = copy(p, x)
        return copies[x]

    for step in program.live():
        p.owner = step.owner
        inputs = [apart(x, step) for x in step.inputs]
        p.emit_into(step.operator, inputs, step.outputs, *step.attributes)
    return p
