"""Asks the kernel families for a layer's candidates, and prices them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import zip_longest
from typing import NamedTuple

from torch.fx import Node

from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.cost.flash import flash_use
from smidgen.cortex_m.cost.memory import fetching_of
from smidgen.cortex_m.kernels import armv6m, dsp, fpu, helium, narrow, portable, winograd
from smidgen.cortex_m.kernels.constants_in_ram import resident, staged
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Declined,
    Input,
    Kernel,
    Layer,
    Offer,
    Output,
    Scratch,
    SelfCompiling,
)
from smidgen.cortex_m.kernels.zeros import ZERO_SHARE_KEY
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import Target
from smidgen.firmware.cores import Isa
from smidgen.ir import (
    Op,
    Origin,
    Quant,
    TensorType,
    TypedGraph,
    UnsupportedError,
    blaming,
    operands,
    ops,
    origin_of,
    type_of,
    types_of,
)

CANDIDATES_KEY = "smidgen_candidates"
"""Where in its `meta` a node keeps its `Candidates`."""

RAM_FOR_CONSTANTS_KEY = "smidgen_ram_for_constants"
"""Where in its `meta` a node keeps its `Layer.ram_for_constants`."""

_NEARLY_EQUAL = 1.05
"""On a bare core, a kernel gives way to one so much slower that a typical chip runs faster."""

_TUNED: dict[Isa, Callable[[Layer], Iterable[Offer]]] = {
    Isa.HELIUM: helium.candidates,
    Isa.DSP: dsp.candidates,
    Isa.ARMV6M: armv6m.candidates,
}
"""The integer families."""

_ACROSS_CORES: tuple[Callable[[Layer], Iterable[Offer]], ...] = fpu.candidates, winograd.candidates
"""Kernels for cores of several families. They count among those of the core's own."""


class Families(IntEnum):
    """Which families to ask. Lower ones are slower, but can need less RAM or flash."""

    BEST = 0  # the first that has a kernel for the layer
    WITH_PORTABLE = 1
    ALL = 2


class Priced(NamedTuple):
    """A kernel with the cycles of one run. On a chip they include the waits, from cold caches."""

    kernel: Kernel
    cycles: float


def priced(kernel: Kernel, target: Target) -> Priced:
    waits = fetching_of(kernel, target, target.chip.flash).waits() if target.chip else 0
    return Priced(kernel, work_of(kernel, target).cycles + waits)


class Candidates:
    """The kernels that could run one layer. Each family is asked once, and only if need be."""

    def __init__(self, layer: Layer, origin: Origin | None = None) -> None:
        self.layer = layer
        self._origin = origin
        self._kernels: dict[Isa, list[Priced]] = {}
        self._reasons: list[str] = []
        tuned = not isinstance(layer.op, SelfCompiling)
        self._families = [isa for isa in _TUNED if tuned and isa <= layer.target.isa]

    def of_family(self, family: Isa) -> list[Priced]:
        """Weights that fit a narrow format are stored so, if the family has a kernel for that."""
        if family is Isa.PORTABLE and not narrow.has_narrow_weights(self.layer.op):
            return [self.portable]
        if family not in self._kernels:
            with blaming(self._origin):
                offers = _offers(family, self.layer)
            self._reasons += [each.reason for each in offers if isinstance(each, Declined)]
            ordinary, target = _kernels_among(offers), self.layer.target
            narrowed = _with_narrow_weights(self.layer, family, ordinary)
            found = [priced(self._housed(kernel), target) for kernel in narrowed]
            if target.wide_weights or not found:
                found += [self.portable] if family is Isa.PORTABLE else self._for_memories(ordinary)
            self._kernels[family] = found
        return self._kernels[family]

    @cached_property
    def portable_kernel(self) -> Kernel:
        """The kernel in C, with no constant in RAM. A PC runs it as it is."""
        with blaming(self._origin):
            return portable_kernel(self.layer)

    @cached_property
    def portable(self) -> Priced:
        return priced(self._housed(self.portable_kernel), self.layer.target)

    @cached_property
    def best_family(self) -> Isa:
        return next(filter(self.of_family, self._families), Isa.PORTABLE)

    @property
    def fastest(self) -> Priced:
        return min(self.of_family(self.best_family), key=lambda each: each.cycles)

    def within(self, asked: Families) -> list[Priced]:
        families = [self.best_family]
        if asked >= Families.ALL:
            families += self._families
        if asked >= Families.WITH_PORTABLE:
            families.append(Isa.PORTABLE)
        return [each for family in dict.fromkeys(families) for each in self.of_family(family)]

    @property
    def why_portable(self) -> str:
        """For the report, if the layer runs in C."""
        if not self._families:
            return ""
        if self.best_family is not Isa.PORTABLE:
            return "the tuned kernels need more flash or RAM"
        return "no tuned kernel" + (f": {self._reasons[0]}" if self._reasons else " has this op")

    def _for_memories(self, kernels: Iterable[Kernel]) -> list[Priced]:
        """The forms of a family's kernels that are worth choosing among, for the target's flash."""
        target = self.layer.target
        found = [priced(self._housed(kernel), target) for kernel in kernels]
        if target.chip is None:
            return _kind_to_flash(found, target)
        for each in [*found]:
            copying = staged(each.kernel)
            if copying and (other := priced(copying, target)).cycles < each.cycles:
                found.append(other)
        return found

    def _housed(self, kernel: Kernel) -> Kernel:
        """With its constants in RAM, if the layer has room for them there."""
        if not self.layer.ram_for_constants:
            return kernel
        pieces = flash_use(resident(kernel), self.layer.target).pieces
        fits = sum(piece.size for piece in pieces if piece.in_ram) <= self.layer.ram_for_constants
        return resident(kernel) if fits else kernel


def _offers(family: Isa, layer: Layer) -> list[Offer]:
    if family is Isa.PORTABLE:
        return [portable_kernel(layer)]
    shared = _ACROSS_CORES if family is layer.target.isa else ()
    return [offer for candidates in (*shared, _TUNED[family]) for offer in candidates(layer)]


def _with_narrow_weights(layer: Layer, family: Isa, ordinary: list[Kernel]) -> list[Kernel]:
    stored = narrow.stored_format(layer.op)
    if stored is None:
        return []
    unpacking = narrow.Unpacking(
        layer,
        stored,
        kernels_for=lambda part: _kernels_among(_offers(family, part)),
        copying=lambda copy: Candidates(copy).fastest.kernel,
    )
    return [*narrow.direct_kernels(layer, stored, family)] or [*unpacking.kernels(ordinary)]


def _kernels_among(offers: Iterable[Offer]) -> list[Kernel]:
    return [*dict.fromkeys(each for each in offers if isinstance(each, Kernel))]


def _kind_to_flash(found: list[Priced], target: Target) -> list[Priced]:
    """Without those that are a little faster than another only while nothing waits."""
    flash = target.typical_chip.flash

    @cache
    def on_a_chip(index: int) -> float:
        return found[index].cycles + fetching_of(found[index].kernel, target, flash).waits()

    def gives_way(index: int) -> bool:
        kernel, cycles = found[index]
        return any(
            cycles < other.cycles <= _NEARLY_EQUAL * cycles
            and _needs_no_more_ram(other.kernel, kernel)
            and _NEARLY_EQUAL * on_a_chip(rival) < on_a_chip(index)
            for rival, other in enumerate(found)
        )

    return [each for index, each in enumerate(found) if not gives_way(index)]


def _needs_no_more_ram(kernel: Kernel, than: Kernel) -> bool:
    pairs = zip_longest(kernel.leads, than.leads)
    overlaps = all(theirs is None or (own is not None and own <= theirs) for own, theirs in pairs)
    return (
        overlaps and kernel.in_place >= than.in_place and kernel.scratch_bytes <= than.scratch_bytes
    )


def layer_of(node: Node, target: Target) -> Layer:
    assert isinstance(node.target, Op)
    inputs = tuple(map(type_of, operands(node)))
    zero_share, ram = node.meta.get(ZERO_SHARE_KEY), node.meta.get(RAM_FOR_CONSTANTS_KEY, 0)
    return Layer(node.target, inputs, types_of(node)[0], target, zero_share, ram)


def candidates_of(node: Node, target: Target) -> Candidates:
    """A node's candidates. It keeps them for as long as its layer stays the same."""
    layer = layer_of(node, target)
    known: Candidates | None = node.meta.get(CANDIDATES_KEY)
    if known is None or known.layer != layer:
        known = node.meta[CANDIDATES_KEY] = Candidates(layer, origin_of(node))
    return known


def forget_kernels(graph: TypedGraph) -> bool:
    """Drop what a graph's nodes know of kernels, and say whether there was any."""
    knew = any(CANDIDATES_KEY in node.meta for node in graph.graph.nodes)
    for node in graph.graph.nodes:
        for key in (CANDIDATES_KEY, ZERO_SHARE_KEY, RAM_FOR_CONSTANTS_KEY):
            node.meta.pop(key, None)
    return knew


@lru_cache
def fastest_copy(nbytes: int, target: Target, misalignment: int = 0) -> Kernel:
    """One call that copies to a place apart, from a source so many bytes past a whole word."""
    source, result = (
        TensorType.of((size,), Quant(1.0)) for size in (misalignment + nbytes, nbytes)
    )
    layer = Layer(ops.Slice((misalignment,), (nbytes,), (1,)), (source,), result, target)
    kernel = Candidates(layer).fastest.kernel
    kernel = kernel.with_arguments(lambda each: Input() if isinstance(each, Input) else each)
    return replace(kernel, name=kernel.name.replace("slice", "copy"), leads=())


def portable_kernel(layer: Layer) -> Kernel:
    """The kernel in C. A layer without one is refused."""
    if isinstance(layer.op, SelfCompiling):
        return layer.op.kernel(layer)
    if isinstance(layer.op, ResidualConv):
        return _convolve_then_add(layer, layer.op)
    for offer in portable.candidates(layer):
        if isinstance(offer, Kernel):
            return offer
    if isinstance(layer.op, ops.Custom):
        raise UnsupportedError(
            f"Cortex-M has no kernel for the custom op {layer.op.overload}",
            "let it be decomposed into PyTorch's own operators, or rewrite it in a pass",
        )
    raise UnsupportedError(
        f"Cortex-M has no {layer.op.__name__} kernel from "
        f"{', '.join(map(str, layer.inputs))} to {layer.output}",
        "write the layer with the operators in the manual's table",
    )


def _convolve_then_add(layer: Layer, op: ResidualConv) -> Kernel:
    """The two portable kernels, with the convolution's result at the start of the scratch."""
    x, residual = layer.inputs
    convolved = op.conv.infer(x)
    pair = op.addends(convolved, residual)
    conv = portable_kernel(Layer(op.conv, (x,), convolved, layer.target))
    add = portable_kernel(Layer(op.add, pair, layer.output, layer.target))
    held = round_up(convolved.nbytes, 4)

    def rebind(argument: Argument, kernel: Kernel) -> Argument:
        match argument:
            case Scratch(offset, stride):
                return Scratch(held + offset, stride)
            case Output(offset, stride) if kernel is conv:
                return Scratch(offset, stride)
            case Input(index, offset, stride) if kernel is add:
                from_conv = index == op.conv_operand
                return Scratch(offset, stride) if from_conv else Input(1, offset, stride)
        return argument

    calls = (
        *conv.with_arguments(lambda each: rebind(each, conv)).calls,
        *add.with_arguments(lambda each: rebind(each, add)).calls,
    )
    return Kernel(f"{conv.name} + add", calls, held + max(conv.scratch_bytes, add.scratch_bytes))
