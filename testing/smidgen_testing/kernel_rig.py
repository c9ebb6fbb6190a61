"""Runs the kernels of many layers in one program, and compares them with the reference.

Each layer runs with its buffers apart, and again with its output over each input as far as the
kernel's lead allows. Buffers are no better aligned than the kernel asks for. The whole arena goes
in and comes back, with noise between the buffers, so a stray write shows wherever it lands.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.assembler.program import Odds
from smidgen.cortex_m.codegen.writer import Operands, Pointer, SourceWriter
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.kernels.kernel import Data, Kernel, Layer
from smidgen.cortex_m.selection import Candidates, portable_kernel
from smidgen.cortex_m.targets import TARGETS
from smidgen.firmware import (
    Buffer,
    Interface,
    TracePoint,
    render_sources,
    run_on_host,
    run_on_qemu,
)
from smidgen.ir import Builder
from smidgen.ir.tolerance import expect
from smidgen_testing.layers import Case

_GUARD = 32
_NAME = "rig"


@dataclass(frozen=True)
class Result:
    """A layer's kernel and, when profiled, its instructions."""

    case: Case
    kernel: Kernel
    instructions: int | None = None


@dataclass(frozen=True)
class _Placement:
    """One run of a kernel. An input in flash has no offset."""

    index: int
    label: str
    inputs: tuple[int | None, ...]
    output: int
    scratch: int


def select_kernel(layer):
    """The fastest kernel for a layer by itself."""
    return Candidates(layer).fastest.kernel.packed()


def check_layers(cases, target, *, select=None, profile=False, **options):
    """Assert that every case's kernel gives the reference's result, and return the `Result`s.

    Args:
        target: A core, or "host" for the portable C under AddressSanitizer and UBSan.
        select: A function from a `Layer` to its `Kernel` or to its offers, such as a family's
            `candidates`, instead of the compiler's choice. Every kernel that it gives is run.
        profile: Count instructions instead of trying overlaps.
        options: For the runner, such as `compiler="clang"` or `interrupts=True`.
    """
    host = target == "host"
    select = select or (portable_kernel if host else select_kernel)
    core = TARGETS["cortex-m4" if host else target]
    results = []
    for case in cases:
        offered = select(Layer(case.op, case.inputs, case.output, core))
        for offer in offered if isinstance(offered, Iterable) else [offered]:
            if isinstance(offer, Kernel):
                results.append(Result(case, offer.packed()))
    assert results, "no case has a kernel"

    program = _Program(results, overlaps=not profile)
    files, interface = program.sources(target)
    trials = [program.trial(seed) for seed in range(1 if profile else 2)]
    samples = [[before] for before, _ in trials]
    if host:
        run = run_on_host(files, interface, samples, sanitize=True, **options)
    else:
        run = run_on_qemu(files, interface, target, samples, profile=profile, **options)
    for (before, expected), (after,) in zip(trials, run.outputs, strict=True):
        faults = program.faults(before, after, expected)
        assert not faults, "\n".join([f"{len(faults)} faults on {target}:", *faults[:10]])
    if not profile:
        return results
    counted = zip(results, run.layer_instructions, strict=True)
    return [replace(result, instructions=count) for result, count in counted]


def _unstated_loops(kernel):
    """The labels of the conditional backward branches that do not say how often they turn."""
    for call in kernel.flat_calls:
        edges = call.function.flow.edges(call.counts) if isinstance(call.function, Routine) else ()
        for edge in edges:
            if edge.taken and edge.target and edge.target.address <= edge.source.address:
                yield from (label.name for label, odds in edge.source.last.odds if odds == Odds())


def check_estimates(cases, target, select, tolerance=0.03, slack=40):
    """Assert that the instructions that each kernel is priced at are those that QEMU counts.

    Args:
        slack: Instructions by which any kernel may be off, for the C that calls it.
    """

    def off(layers):
        for result in check_layers(layers, target, select=select, profile=True):
            counted = result.instructions
            estimated = round(work_of(result.kernel, TARGETS[target]).instructions)
            unstated = [*_unstated_loops(result.kernel)]
            if unstated or abs(estimated - counted) > tolerance * counted + slack:
                fault = f"{result.kernel.name}: {estimated} for {counted}: {result.case}"
                loops = f"\n    loops without a count: {unstated}" if unstated else ""
                yield result.case, fault + loops

    # In a large program, QEMU has counted one call of a routine 75 instructions above the next,
    # depending on where it lay. So a case fails only if it is off in a smaller program too.
    suspects = list({id(case): case for case, _ in off(cases)}.values())
    faults = [fault for _, fault in off(suspects)] if suspects else []
    assert not faults, "\n".join([f"{len(faults)} estimates are off on {target}:", *faults[:30]])


def _bytes_of(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


class _Program:
    def __init__(self, results, *, overlaps):
        self.results = results
        self.size = _GUARD
        self.placements, self.ends = [], []
        for index, result in enumerate(results):
            self._place(index, "apart")
            for shared, lead in _overlaps(result) if overlaps else ():
                self._place(index, f"{lead} bytes ahead of input {shared}", shared, lead)

    def _reserve(self, nbytes, alignment):
        start = -(-self.size // (2 * alignment)) * 2 * alignment + alignment
        self.size = start + nbytes + _GUARD
        return start

    def _place(self, index, label, shared=None, lead=0):
        case, kernel = self.results[index].case, self.results[index].kernel
        reach = 0 if shared is None else lead + case.inputs[shared].nbytes
        output = self._reserve(max(case.output.nbytes, reach), kernel.alignment)
        inputs = []
        for position, x in enumerate(case.inputs):
            if _constant(case, position) is not None:
                inputs.append(None)
            elif position == shared:
                inputs.append(output + lead)
            else:
                inputs.append(self._reserve(x.nbytes, kernel.alignment))
        scratch = self._reserve(kernel.scratch_bytes, kernel.alignment)
        self.placements.append(_Placement(index, label, tuple(inputs), output, scratch))
        self.ends.append(self.size)

    def _buffers(self, placement):
        """The offset and size of the output, the scratch and the inputs in the arena."""
        result = self.results[placement.index]
        inputs = zip(placement.inputs, result.case.inputs, strict=True)
        return [
            (placement.output, result.case.output.nbytes),
            (placement.scratch, result.kernel.scratch_bytes),
            *((offset, x.nbytes) for offset, x in inputs if offset is not None),
        ]

    def sources(self, target):
        host = target == "host"
        arena = Buffer("arena", 0, (self.size,), "uint8", 1.0)
        points = tuple(TracePoint(f"case {p.index}", p.output, 1) for p in self.placements)
        core = None if host else target
        interface = Interface(_NAME, target, (arena,), (arena,), self.size, 32, points, core)
        types = [x for each in self.results for x in (*each.case.inputs, each.case.output)]
        interface = replace(interface, floats=any(x.is_float for x in types))
        writer, lines = SourceWriter(_NAME), ["uint8_t *const ram = arena;"]
        if host:  # the sanitizer then sees each kernel's buffers as allocations of their own
            lines.append(f"__asan_poison_memory_region(ram, {self.size});")
        for step, placement in enumerate(self.placements):
            case, kernel = self.results[placement.index].case, self.results[placement.index].kernel
            for offset, nbytes in self._buffers(placement) if host else ():
                readable = nbytes + kernel.overread
                lines.append(f"__asan_unpoison_memory_region(ram + {offset}, {readable});")
            inputs = [
                Pointer(data=Data.of(_constant(case, i))) if offset is None else Pointer(offset)
                for i, offset in enumerate(placement.inputs)
            ]
            operands = Operands(inputs, [Pointer(placement.output)], Pointer(placement.scratch))
            lines += writer.statements(kernel, operands, f"case{placement.index}")
            lines.append(interface.after_layer(step))
        if host:
            lines.append(f"__asan_unpoison_memory_region(ram, {self.size});")
        definitions = "#include <sanitizer/asan_interface.h>\n" * host + writer.definitions()
        files = render_sources(interface, definitions, "\n".join(lines), assembly=writer.assembly())
        return files, interface

    def trial(self, seed):
        """An arena with every case's inputs in place, and what every case must give."""
        generator = torch.Generator().manual_seed(seed)
        arena = torch.randint(256, (self.size,), generator=generator, dtype=torch.uint8)
        samples = [result.case.sample(seed) for result in self.results]
        for placement in self.placements:
            for offset, buffer in zip(placement.inputs, samples[placement.index], strict=True):
                if offset is not None:
                    arena[offset : offset + buffer.nbytes] = _bytes_of(buffer)
        pairs = zip(self.results, samples, strict=True)
        return arena, [_expectation(result.case, sample) for result, sample in pairs]

    def faults(self, before, after, expected):
        """A line for each run with a wrong output, or with a write outside of it."""
        faults, changed = [], before != after
        for placement, start, end in zip(self.placements, [0, *self.ends], self.ends, strict=False):
            result, expectation = self.results[placement.index], expected[placement.index]
            wanted = expectation.outputs[0].flatten()
            where = (
                f"case {placement.index}, {result.kernel.name}, {placement.label}: {result.case}"
            )
            got = after[placement.output : placement.output + wanted.nbytes].view(wanted.dtype)
            (wrong,) = expectation.differences([got])
            if wrong:
                gaps = (got.double() - wanted.double()).abs()
                first = (gaps > expectation.tolerances[0]) | (got.isnan() != wanted.isnan())
                first = first.nonzero().flatten()[:6]
                faults.append(
                    f"{where}\n    {wrong} of {len(wanted)} are wrong: at {first.tolist()} "
                    f"{got[first].tolist()} should be {wanted[first].tolist()}"
                )
            for offset, nbytes in self._buffers(placement)[:2]:
                changed[offset : offset + nbytes] = False
            if len(stray := changed[start:end].nonzero().flatten() + start):
                faults.append(f"{where}\n    it wrote to {stray[:6].tolist()} in {placement}")
        return faults


def _expectation(case, sample):
    b = Builder()
    inputs = [b.input(f"x{index}", x) for index, x in enumerate(case.inputs)]
    return expect(b.finish(b.add(case.op, *inputs)), sample)


def _constant(case, position):
    return case.constants[position] if case.constants else None


def _overlaps(result):
    """Each input that the output may share bytes with, at the least lead and at the next."""
    case, kernel = result.case, result.kernel
    if getattr(kernel, "in_place", False):
        yield 0, 0
    for position, lead in enumerate(kernel.leads):
        if lead is not None and _constant(case, position) is None:
            least = -(-lead // kernel.alignment) * kernel.alignment
            for each in (least, least + kernel.alignment):
                if each < case.output.nbytes:
                    yield position, each
