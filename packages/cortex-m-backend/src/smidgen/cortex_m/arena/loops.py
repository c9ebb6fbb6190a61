"""A `Scan` as a real loop around one copy of its body.

The body is planned by itself, and its arena is the loop's scratch. It reads its step of the
sequence and its states where they lie. The states live in the loop's results:

    results[1:] = inputs[1:]
    for each step:
        the body
        results[1:] = the body's outputs
        results[0][step] = the body's first output
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from smidgen.cortex_m.arena.lowering import keeps_history
from smidgen.cortex_m.arena.program import Plan
from smidgen.cortex_m.kernels import portable
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Loop, Output, Scratch
from smidgen.ir import op_of, operands, ops, type_of, types_of


def body_inputs(node: Node) -> list[Input | Output]:
    """Where the body finds its inputs, among the loop's operands."""
    states = (Output(index=index) for index in range(1, len(types_of(node))))
    return [Input(0, *_walk(node, type_of(operands(node)[0]).nbytes)), *states]


def loop_kernel(node: Node, body: Plan) -> Kernel:
    """All but the body, which goes at the start of the kernel's one `Loop`."""
    history = types_of(node)[0]
    start, carry = [], []
    for index, state in enumerate(body.program.outputs, 1):
        start.append(_copy(Input(index), Output(index=index), state.size))
        carry.append(_copy(Scratch(body.address(state)), Output(index=index), state.size))
    if keeps_history(node):
        record = Output(*_walk(node, history.nbytes))
        carry.append(_copy(Output(index=1), record, body.program.outputs[0].size))
    return Kernel(
        f"loop of {history.shape[0]} steps",
        (*start, Loop(history.shape[0], tuple(carry))),
        scratch_bytes=body.size,
        overread=max((step.kernel.overread for step in body.program.steps), default=0),
        alignment=body.alignment,
    )


def _walk(node: Node, nbytes: int) -> tuple[int, int]:
    """The offset of the first step in a sequence of `nbytes`, and the stride to the next."""
    scan = op_of(node, ops.Scan)
    assert scan is not None
    stride = nbytes // types_of(node)[0].shape[0]
    return (nbytes - stride, -stride) if scan.reverse else (0, stride)


def _copy(source: Input | Output | Scratch, destination: Output, nbytes: int) -> Call:
    (call,) = portable.copy(nbytes).calls
    assert isinstance(call, Call)
    bound: dict[object, Input | Output | Scratch] = {Input(): source, Output(): destination}
    return replace(call, arguments=tuple(bound.get(each, each) for each in call.arguments))
