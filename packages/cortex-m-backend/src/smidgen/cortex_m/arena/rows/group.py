"""A chain with a kernel for each of its layers, as one step of a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from smidgen.cortex_m.arena.lowering import with_kernel
from smidgen.cortex_m.arena.program import WORD, Step
from smidgen.cortex_m.arena.rows.actions import COPIES, FILLS, Repeat, Verb
from smidgen.cortex_m.arena.rows.chain import Chain
from smidgen.cortex_m.kernels import portable
from smidgen.cortex_m.kernels.kernel import Call, DueTest, Kernel, Loop
from smidgen.cortex_m.kernels.move import copy_kernel
from smidgen.cortex_m.kernels.portable.accumulating import fill_kernel

NO_KERNEL = Kernel("fetch", ())
"""That of the stage which fetches the input: the user's callback does its work."""


@dataclass(frozen=True, eq=False)
class RowGroup:
    """Layers that run row by row.

    Attributes:
        repeats: What its loop does, in the order of one turn.
        kernels: For each stage, the kernel of a band.
        in_c: Whether its copies are in C too.
    """

    chain: Chain
    repeats: list[Repeat]
    kernels: tuple[Kernel, ...]
    in_c: bool = False

    @cached_property
    def turns(self) -> int:
        return max(each.turns[-1] for each in self.repeats) + 1

    @property
    def sliding_buffers(self) -> int:
        return len({each.action.stage for each in self.repeats if each.action.verb is Verb.SLIDE})

    def portable(self) -> RowGroup:
        """The same group for a PC."""
        kernels = (
            each.rowwise.portable(each.band).packed() if each.rowwise.layer else NO_KERNEL
            for each in self.chain.stages
        )
        return replace(self, kernels=tuple(kernels), in_c=True)

    def kernel_for(self, repeat: Repeat) -> Kernel:
        """What carries out an action. Its output is the last spot, and its inputs the others."""
        action = repeat.action
        if action.verb in FILLS:
            return fill_kernel(action.nbytes, action.element)
        if action.verb in COPIES:
            numbers = action.nbytes, *repeat.strides, *(spot.offset for spot in action.spots)
            in_words = not self.in_c and all(number % WORD == 0 for number in numbers)
            return copy_kernel(action.nbytes) if in_words else portable.copy(action.nbytes)
        return self.kernels[action.stage] if action.verb is Verb.RUN else NO_KERNEL

    def summary(self, stage: int) -> Kernel:
        """All the calls of one stage, each as often as it is made. Good for costs, not for code."""
        loops = []
        for repeat in self.repeats:
            if repeat.action.stage == stage and repeat.action.verb is not Verb.SHOW:
                times = len(repeat.turns)
                for item in self.kernel_for(repeat).calls:
                    inner = Loop(1, (item,)) if isinstance(item, Call) else item
                    loops.append(replace(inner, count=inner.count * times))
        tests = [DueTest(self.turns)] * len(loops)
        return replace(self.kernels[stage], calls=(*loops, *tests))

    def step(self) -> GroupStep:
        summaries = [*map(self.summary, range(len(self.kernels)))]
        calls = tuple(item for each in summaries for item in each.calls)
        kernel = replace(outline(self.chain, self.kernels), calls=calls)
        step = outlined_step(self.chain, kernel)
        return GroupStep(step.node, kernel, step.inputs, step.outputs, step.scratch, group=self)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupStep(Step):
    """A group in a program. `node` is its last layer, and `kernel` sums them all up."""

    group: RowGroup


def outline(chain: Chain, kernels: Sequence[Kernel]) -> Kernel:
    """What a group asks of the arena."""
    pairs = zip(chain.stages, kernels, strict=True)
    return Kernel(
        f"{len(kernels)} layers row by row",
        (),
        max(chain.workspaces[stage].kernel + kernel.scratch_bytes for stage, kernel in pairs),
        chain.leads,
        max(kernel.overread for kernel in kernels),
    )


def outlined_step(chain: Chain, kernel: Kernel) -> Step:
    node = chain.stages[-1].rowwise.step.node
    return with_kernel(Step(node, kernel, chain.inputs, chain.outputs), kernel)
