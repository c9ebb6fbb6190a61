"""The device's end: random builds of a typed graph. Each adds what it covered to `seen`."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from smidgen import arm, cortex_m
from smidgen.arm.ethos_u import copies
from smidgen.arm.placement import PricedPartitioning
from smidgen.arm.tosa.lowering import elementwise, folding, interleaving, movement, pooling, resize
from smidgen.cortex_m.chips import SHIPPED
from smidgen.cortex_m.kernels import narrow
from smidgen.cortex_m.schedule.rams import STACK_RESERVE
from smidgen.errors import BudgetError
from smidgen.ir.tolerance import has_floats
from smidgen.passes import fewer_elements, projections, slices

CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55") * 2 + (
    "cortex-m3", "cortex-m3", "cortex-m7", "cortex-m7", "cortex-m33", "cortex-m4+nofp",
)  # fmt: skip
NPUS = tuple(target for target in arm.TARGETS if target.startswith("ethos-u"))
_NPU_FAULTS = ("Vela compiles it wrongly", "cannot be checked")

_UNKNOWN_BYTES_OF_C = 600
"""The size of a kernel in C is the compiler's choice, as the manual says."""

KERNELS = (
    "Winograd", "dsp convolution in blocks", "dsp pointwise in blocks", "channels at a time",
    "dsp direct depthwise", "dsp vector", "dsp dot product", "dsp prelu",
    "dsp small", " parts", "4-bit", "at a time, 4-bit", "linear, 4-bit",
)  # fmt: skip
"""Parts of the names of kernels that only some shapes get."""

NPU_FORMS = (
    (copies, "_repeats"), (elementwise, "_add_to_padded"), (folding, "_dilated_line"),
    (folding, "_with_strides_merged"), (folding, "_with_zeros_between"),
    (movement, "_by_one_hot_weights"), (pooling, "_is_quicker_by_axes"),
    (pooling, "_sum_evens_and_odds"), (pooling, "_sum_in_two_steps"),
    (pooling, "_first_of_two_pools"), (pooling, "_with_rows_to_sum"), (resize, "_by_phases"),
    (movement, "interleaved"), (interleaving, "_computed_alone"), (slices, "_merged"),
    (fewer_elements, "_can_pass"), (fewer_elements, "_repeated_axes"), (projections, "_without"),
)  # fmt: skip
"""Functions of the lowering and the passes that only some layers reach."""


@contextmanager
def four_bits_for_small_layers(r):
    """Random layers have too few weights to be stored in four bits, or in slices."""
    slices = r.choice([(1 << 20, 1 << 20), (1 << 20, 64), (256, 64)])
    with (
        mock.patch.object(narrow, "FEWEST_NARROW_WEIGHTS", 1),
        mock.patch.object(narrow.unpacking, "_SLICE_BYTES", slices),
    ):
        yield


def for_cortex_m(graph, r, seen, tight=False, samples=(), by_rows=False):
    """A build for a random core or chip, often under a budget down to the least."""
    core = r.choice([*SHIPPED] if r.random() < 0.25 else CORES)
    in_ram = r.choice([0, 0, 300, 5000]) if core in SHIPPED else 0
    optimized = cortex_m.CortexMPassManager(core).transform(graph.copy())

    def compiled(**options):
        options |= {"samples": samples, "weights_in_ram": in_ram, "input_by_rows": by_rows}
        return cortex_m.compile_graph(optimized, target=core, **options)

    build, kind = compiled(), r.choice(["ram"] * (8 if tight else 2) + ["flash", None, None, None])
    if kind:
        figure = "arena_bytes" if kind == "ram" else "estimated_flash_bytes"
        least = getattr(compiled(optimize="ram" if kind == "ram" else "size").report, figure)
        default = getattr(build.report, figure)
        budget = r.choice([least, r.randint(least, max(least, default))])
        build = compiled(**{f"{kind}_budget": budget})
        assert getattr(build.report, figure) <= budget, f"the {kind} budget is exceeded"
    if kind == "ram" and r.random() < 0.5:
        build = _in_banks(compiled, build.report.arena_bytes, r) or build
    assert (build.report.ram_weight_bytes or 0) <= in_ram, "too many weights are in RAM"
    assert build.report.estimated_stack_bytes <= STACK_RESERVE, "a chip keeps too little stack"
    layers = build.report.layers
    facts = {
        f"ran on {core}": True,
        f"had a {kind} budget": kind,
        "had a group of layers that run row by row": any(x.group is not None for x in layers),
        "had a line buffer that slides": build.report.details.get("line buffers that slide"),
        "had an arena move": any(layer.operator == "Move" for layer in layers),
        "took a time that depends on the data": build.report.worst_cycles,
        "took their input by rows": by_rows,
        "had several banks": build.report.banks,
        "had weights in RAM": build.report.ram_weight_bytes,
        "staged weights in scratch": any("weights staged" in layer.kernel for layer in layers),
        "had float layers": has_floats(graph),
    }
    facts |= {f"had a kernel '{name}'": any(name in x.kernel for x in layers) for name in KERNELS}
    seen.update(fact for fact, holds in facts.items() if holds)
    return build


def require_estimates_to_hold(report):
    """After a run on QEMU. A flash budget is only kept if the estimate is never too low."""
    in_c = {layer.kernel for layer in report.layers if layer.kernel.startswith("portable")}
    flash = report.estimated_flash_bytes + _UNKNOWN_BYTES_OF_C * len(in_c)
    stack = report.estimated_stack_bytes
    assert report.flash_bytes <= flash, f"{report.flash_bytes} bytes of flash, and not {flash}"
    assert report.stack_bytes <= stack, f"{report.stack_bytes} bytes of stack, and not {stack}"


def _in_banks(compiled, arena_bytes, r):
    """A build in two or three banks that are each smaller than the arena, if they hold it."""
    sizes = [64 + round(arena_bytes * r.uniform(0.3, 0.95)) for _ in range(r.choice([2, 2, 3]))]
    try:
        build = compiled(ram_budget={f"bank{index}": size for index, size in enumerate(sizes)})
    except BudgetError:
        return None
    pairs = zip(build.report.banks, sizes, strict=True)
    assert all(bank.size <= size for bank, size in pairs), "a bank's budget is exceeded"
    return build


def for_arm(graph, r, seen):
    """A build for a random Ethos-U or for TOSA, and the places where it is to run."""
    target = "tosa-int" if r.random() < 0.12 and not has_floats(graph) else r.choice(NPUS)
    # Placement by cost would take many of these small models off the NPU, so it gets only some.
    by_cost = r.random() < 0.25
    with ExitStack() as patches:
        for module, name in NPU_FORMS:
            patches.enter_context(mock.patch.object(module, name, _noting(module, name, seen)))
        if not by_cost:
            patches.enter_context(
                mock.patch.object(PricedPartitioning, "faster", return_value=None)
            )
        build = arm.compile_graph(graph.copy(), target=target, allow_cpu=True)
    reasons = [each.reason for each in build.report.cpu_operators]
    # With allow_cpu a layer whose stream is wrong goes to the CPU, which would hide the fault.
    for text in (*build.report.notes, *reasons):
        assert not any(fault in text for fault in _NPU_FAULTS), f"{target}: {text}"
    facts = {
        f"ran on {target}": True,
        "had layers placed by cost": any("with the same flash" in text for text in reasons),
        "had a delay line slid beside an NPU": any(
            stage.stream and stage.stream.slides for stage in build.stages
        ),
    }
    seen.update(fact for fact, holds in facts.items() if holds)
    return build, "npu" if target in NPUS else "tosa"


def _noting(module, name, seen):
    """The module's function, which now notes in `seen` that it gave a result."""
    function = getattr(module, name)

    def noted(*arguments):
        if result := function(*arguments):
            seen.add(f"reached {module.__name__.rpartition('.')[2]}.{name}")
        return result

    return noted
