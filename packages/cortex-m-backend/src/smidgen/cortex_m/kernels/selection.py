"""Which kernel runs a layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

from torch.fx import Node

from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.kernels import armv6m, dsp, helium, portable
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    Input,
    Kernel,
    Layer,
    Offer,
    Optimize,
    Output,
    Scratch,
    SelfCompiling,
    Thrift,
)
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import Isa, Target
from smidgen.ir import Op, UnsupportedError, op_of, operands, ops, type_of, types_of

KERNEL_KEY = "smidgen_kernel"
"""Where in `node.meta` a converted graph keeps each node's `Kernel`."""

KERNEL_FREE = (ops.Constant, ops.Item, ops.Relabel, ops.Reshape, ops.Scan)
"""The ops that the planner lowers by itself."""

_TUNED = {Isa.HELIUM: helium, Isa.DSP: dsp, Isa.ARMV6M: armv6m}


def offers(family: ModuleType, layer: Layer) -> list[Offer]:
    """A family's offers, also if it still has the interface that chooses by itself."""
    if hasattr(family, "candidates"):
        return [*family.candidates(layer)]
    roomy = replace(layer, optimize="speed", spare_bytes=1 << 16)
    variants = [replace(layer, optimize="speed"), replace(layer, optimize="size")]
    if family is armv6m and isinstance(layer.op, ops.Weighted):
        variants += [roomy, replace(roomy, thrift=Thrift.RESCALES)]
    return [*dict.fromkeys(filter(None, map(family.select, variants)))]


def _select(family: ModuleType, layer: Layer) -> Kernel | None:
    if not hasattr(family, "candidates"):
        kernel: Kernel | None = family.select(layer)
        return kernel and kernel.packed()
    kernels = [offer for offer in family.candidates(layer) if isinstance(offer, Kernel)]
    if not kernels:
        return None
    if layer.optimize == "size":
        return kernels[-1].packed()
    return min(kernels, key=lambda kernel: work_of(kernel, layer.target).cycles).packed()


def layer_of(node: Node, target: Target, optimize: Optimize) -> Layer:
    assert isinstance(node.target, Op)
    sources = operands(node)
    constants = (op_of(source, ops.Constant) for source in sources)
    data = tuple(constant.data if constant else None for constant in constants)
    inputs = tuple(map(type_of, sources))
    return Layer(node.target, inputs, types_of(node)[0], target, optimize, data)


def tuned_kernels(layer: Layer) -> Iterator[tuple[Isa, Kernel]]:
    """What the families that the core can run have to offer, fastest first."""
    if not isinstance(layer.op, SelfCompiling):
        for isa, family in _TUNED.items():
            if isa <= layer.target.isa and (kernel := _select(family, layer)):
                yield isa, kernel


def best_family(layer: Layer) -> Isa:
    """The family that `select_kernel` would take the kernel from."""
    return next((isa for isa, _ in tuned_kernels(layer)), Isa.PORTABLE)


def select_kernel(layer: Layer) -> Kernel:
    """The fastest kernel for the layer's target."""
    return next((kernel for _, kernel in tuned_kernels(layer)), None) or portable_kernel(layer)


def portable_kernel(layer: Layer) -> Kernel:
    """The kernel in C. A layer without one is refused."""
    if isinstance(layer.op, SelfCompiling):
        return layer.op.kernel(layer)
    if isinstance(layer.op, ResidualConv):
        return _convolve_then_add(layer, layer.op)
    if kernel := _select(portable, layer):
        return kernel
    if isinstance(layer.op, ops.Custom):
        raise UnsupportedError(
            f"Cortex-M has no kernel for the custom op {layer.op.overload}",
            "let it be decomposed into PyTorch's own operators, or rewrite it in a pass",
        )
    floating = any(x.dtype.is_floating_point for x in (*layer.inputs, layer.output))
    raise UnsupportedError(
        f"Cortex-M has no {layer.op.__name__} kernel from "
        f"{', '.join(map(str, layer.inputs))} to {layer.output}",
        "quantize this layer, since the generated C has no floating point"
        if floating
        else "write the layer with the operators in the manual's table",
    )


def _convolve_then_add(layer: Layer, op: ResidualConv) -> Kernel:
    """The two portable kernels, with the convolution's result at the start of the scratch."""
    x, residual = layer.inputs
    convolved = op.conv.infer(x)
    pair = (convolved, residual) if op.conv_first else (residual, convolved)
    conv = portable_kernel(Layer(op.conv, (x,), convolved, layer.target, constants=(None,)))
    add = portable_kernel(Layer(op.add, pair, layer.output, layer.target, constants=(None, None)))
    held = -(-convolved.nbytes // 4) * 4

    def rebind(argument: Argument, kernel: Kernel) -> Argument:
        match argument:
            case Scratch(offset, stride):
                return Scratch(held + offset, stride)
            case Output(offset, stride) if kernel is conv:
                return Scratch(offset, stride)
            case Input(index, offset, stride) if kernel is add:
                from_conv = (index == 0) == op.conv_first
                return Scratch(offset, stride) if from_conv else Input(1, offset, stride)
        return argument

    def rebound(call: Call, kernel: Kernel) -> Call:
        return replace(call, arguments=tuple(rebind(each, kernel) for each in call.arguments))

    calls = tuple(
        rebound(item, kernel)
        if isinstance(item, Call)
        else replace(item, calls=tuple(rebound(call, kernel) for call in item.calls))
        for kernel in (conv, add)
        for item in kernel.calls
    )
    return Kernel(f"{conv.name} + add", calls, held + max(conv.scratch_bytes, add.scratch_bytes))
