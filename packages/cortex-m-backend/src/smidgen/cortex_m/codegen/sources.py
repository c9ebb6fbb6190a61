"""A plan as the files of a build."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from torch.fx import Node

from smidgen.cortex_m.arena import Place, Plan, Step, View
from smidgen.cortex_m.arena.lowering import keeps_history
from smidgen.cortex_m.arena.rows.group import GroupStep, RowGroup
from smidgen.cortex_m.codegen.groups import group_statements
from smidgen.cortex_m.codegen.writer import Operands, Pointer, SourceWriter
from smidgen.cortex_m.kernels.kernel import Data
from smidgen.firmware import Interface, c_comment, render_sources
from smidgen.firmware.interface import Bank, bank_at
from smidgen.ir import Op, origin_of, types_of
from smidgen.ir.ops.scan import turns_of

_LARGEST_LOCAL_ARRAY = 256 << 10
"""Well inside the stack of any thread on a PC."""


@dataclass(frozen=True)
class Listed:
    """A step as the report and the trace list it.

    Attributes:
        address: Of its result in the arena.
        runs: How often it runs, which is more than once in a loop.
        time: The index of the step, or of the outermost loop around it, in the program.
        stage: If the step is a row group, which of its layers this is.
    """

    step: Step
    address: int
    runs: int
    time: int
    stage: int | None = None

    @property
    def group(self) -> RowGroup | None:
        return self.step.group if isinstance(self.step, GroupStep) else None

    @property
    def node(self) -> Node:
        if self.group and self.stage is not None:
            return self.group.chain.stages[self.stage].rowwise.step.node
        return self.step.node


def listed_steps(plan: Plan) -> list[Listed]:
    """The steps that leave a layer's result, with a loop's body before the loop."""

    def walk(inner: Plan, step: Step, base: int, runs: int, time: int) -> Iterator[Listed]:
        if step.body and step.scratch:
            start, turns = base + inner.addresses[step.scratch], turns_of(step.node)
            for each in step.body.program.steps:
                yield from walk(step.body, each, start, runs * turns, time)
        if isinstance(step, GroupStep):
            for number, stage in enumerate(step.group.chain.stages):
                if stage.rowwise.layer:  # the trace gives each band's own address
                    yield Listed(step, 0, runs, time, number)
        elif _is_listed(step):
            yield Listed(step, base + inner.address(step.outputs[0]), runs, time)

    steps = enumerate(plan.program.steps)
    return [each for time, step in steps for each in walk(plan, step, 0, 1, time)]


def _is_listed(step: Step) -> bool:
    return keeps_history(step.node) if step.body else isinstance(step.node.target, Op)


def write_sources(
    interface: Interface, plan: Plan, pc_plan: Plan | None, notes: str
) -> dict[str, bytes]:
    """The files for `plan`. If that needs assembly, `pc_plan` is what a PC runs in its place."""
    writer = SourceWriter(interface.name, interface.plain_c)
    body = _run_in_arena(writer, interface, plan)
    on_pc = None
    if pc_plan:
        portable = SourceWriter(interface.name)
        portable_body = _run_beside_arena(portable, interface, pc_plan, plan)
        on_pc = portable.definitions(), portable_body
    return render_sources(
        interface,
        writer.prototypes(),
        body,
        assembly=writer.assembly(),
        notes=notes,
        kernels=writer.kernels(),
        weights=writer.constants(),
        on_pc=on_pc,
    )


def _run_in_arena(writer: SourceWriter, interface: Interface, plan: Plan) -> str:
    lines = _Body(writer, lambda index: [interface.after_layer(index)], interface.banks).steps(plan)
    opening = ["uint8_t *const ram = (uint8_t *)arena;"] if lines else []
    if interface.banks:
        names = [bank.name for bank in interface.banks]
        opening = [f"uint8_t *const ram_{name} = (uint8_t *)arena->{name};" for name in names]
        opening.append(
            f"{', '.join(f'(void)ram_{name}' for name in names)}; /* one may be empty */"
        )
    return _function_body(interface, opening, lines)


def _run_beside_arena(writer: SourceWriter, interface: Interface, plan: Plan, device: Plan) -> str:
    """The portable kernels may need more memory than the arena has, so they get their own."""
    addresses = [each.address for each in listed_steps(plan)]

    def show(index: int) -> list[str]:
        point = interface.layers[index]
        copy = (
            f"memcpy({interface.pointer(point.offset)}, ram + {addresses[index]}, {point.nbytes});"
        )
        return [f"if (tracing) {copy}", interface.after_layer(index)]

    storage = "static " if plan.size > _LARGEST_LOCAL_ARRAY else ""
    opening = [
        f"#ifdef {interface.macro('TRACE')}",
        "const int tracing = 1;",
        "#else",
        "const int tracing = 0;",
        "#endif",
        "(void)tracing; /* a row group shows its bands where they are */",
        "/* These kernels overlap their tensors differently, so they work beside the arena. */",
        f"{storage}uint8_t ram[{plan.size}] __attribute__((aligned({plan.alignment})));",
    ]

    def pairs(ports: Sequence[View], views: Sequence[View]) -> Iterator[tuple[str, str, int]]:
        for port, view in zip(ports, views, strict=True):
            yield interface.pointer(device.address(port)), f"ram + {plan.address(view)}", view.size

    taken = pairs(device.program.live_at_start, plan.program.live_at_start)
    given = pairs(device.program.live_at_end, plan.program.live_at_end)
    lines = [f"memcpy({own}, {port}, {size});" for port, own, size in taken]
    lines += [*_Body(writer, show).steps(plan), ""]
    lines += [f"memcpy({port}, {own}, {size});" for port, own, size in given]
    return _function_body(interface, opening, lines)


def _function_body(interface: Interface, opening: list[str], lines: list[str]) -> str:
    if interface.fallible:
        return "\n".join([*opening, "int status = 0;", *lines, "", "return status;"])
    return "\n".join([*opening, *lines])


class _Body:
    """Writes steps in order, and `after(index)` behind each one that is listed."""

    def __init__(
        self, writer: SourceWriter, after: Callable[[int], list[str]], banks: Sequence[Bank] = ()
    ) -> None:
        self.banks = banks
        self.writer = writer
        self.after = after
        self.indices = count()

    def steps(self, plan: Plan, loop: Operands | None = None, counter: str = "") -> list[str]:
        """The lines of a plan, which is the body of `loop` if there is one."""
        start = Pointer(arena=f"ram_{self.banks[0].name}") if self.banks else Pointer()
        arena = loop.scratch if loop else start

        def locate(place: Place) -> Pointer:
            if isinstance(place, View) and self.banks and not loop:
                bank = bank_at(self.banks, plan.address(place))
                return Pointer(plan.address(place) - bank.offset, arena=f"ram_{bank.name}")
            if isinstance(place, View):
                return arena.plus(plan.address(place))
            if isinstance(place, Data):
                return Pointer(place.offset, place)
            assert loop is not None
            return loop.locate(place, counter)

        lines = []
        for step in plan.program.steps:
            scratch = locate(View.of(step.scratch)) if step.scratch else arena
            inputs, outputs = ([*map(locate, places)] for places in (step.inputs, step.outputs))
            lines += self._step(step, Operands(inputs, outputs, scratch))
        return lines

    def _step(self, step: Step, operands: Operands) -> list[str]:
        def loop_body(counter: str) -> list[str]:
            return [*self.steps(step.body, operands, counter)[1:], ""] if step.body else []

        layer = origin_of(step.node).layer
        shape = "x".join(map(str, types_of(step.node)[0].shape))
        lines = ["", f"/* {c_comment(layer)}: {c_comment(step.kernel.name)}, giving {shape} */"]
        if isinstance(step, GroupStep):
            stages = step.group.chain.stages
            indices = [next(self.indices) if each.rowwise.layer else None for each in stages]
            return lines + group_statements(self.writer, step.group, operands, indices)
        lines += self.writer.statements(step.kernel, operands, layer, loop_body)
        return lines + (self.after(next(self.indices)) if _is_listed(step) else [])
