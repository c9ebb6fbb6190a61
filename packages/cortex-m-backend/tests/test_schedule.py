"""The search: presets, budgets, refusals, and the cycles that it reports."""

import random
import re
from functools import cache
from itertools import pairwise

import pytest
import torch

from smidgen.artifacts.options import Options
from smidgen.cortex_m import CortexMPassManager, compile_graph
from smidgen.cortex_m.arena import ordered_program
from smidgen.cortex_m.cost.flash import flash_use, interface_flash
from smidgen.cortex_m.kernels.kernel import Unpacked
from smidgen.cortex_m.kernels.portable.accumulating import fill_kernel
from smidgen.cortex_m.passes import FuseResidualAddPass
from smidgen.cortex_m.schedule import find_schedule
from smidgen.cortex_m.schedule.balance import Balance
from smidgen.cortex_m.schedule.segments import Option
from smidgen.cortex_m.targets import TARGETS
from smidgen.errors import BudgetError
from smidgen.firmware.interface import StateBlock
from smidgen.ir import ops
from smidgen_testing.firmware import CROSS_TOOLS
from smidgen_testing.typed_ops import Maker

CORES = ["cortex-m0plus", "cortex-m4", "cortex-m55"]
SAME, NONE = (1, 1, 1, 1), (0, 0, 0, 0)


@cache
def network(seed):
    """A stem and a few residual blocks of random widths."""
    torch.manual_seed(seed)
    pick, m = random.Random(seed).choice, Maker(torch.int8)
    width = pick([8, 12, 16])
    x = m.conv(m.x(1, pick([16, 22]), 12, 4), width, (3, 3), (1, 1), SAME)
    for _ in range(2):
        wide = m.conv(x, width * pick([2, 3]), (1, 1), (1, 1), NONE)
        x = m.add(ops.Add(quant=m.quant()), x, m.conv(wide, width, (3, 3), (1, 1), SAME))
    return m.finish([m.conv(x, 8, (3, 3), (2, 2), SAME)])


def report(graph, target, **options):
    return compile_graph(graph, target=target, **options).report


def least(graph, target, **budgets):
    with pytest.raises(BudgetError) as refusal:
        report(graph, target, **budgets)
    return int(re.search(r"at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize(("seed", "target"), list(enumerate(CORES)))
@pytest.mark.parametrize(
    ("budget", "figure"), [("ram_budget", "arena_bytes"), ("flash_budget", "estimated_flash_bytes")]
)
def test_a_looser_budget_is_never_slower_and_none_is_exceeded(seed, target, budget, figure):
    graph = CortexMPassManager(target).transform(network(seed).copy())
    default, lowest = report(graph, target), least(graph, target, **{budget: 1})
    assert least(graph, target, **{budget: lowest - 1}) == lowest
    usual, draw = getattr(default, figure), random.Random(seed).randint
    limits = sorted([lowest, usual, 2 * usual, *(draw(lowest, usual) for _ in range(3))])
    reports = {limit: report(graph, target, **{budget: limit}) for limit in limits}
    assert all(getattr(each, figure) <= limit for limit, each in reports.items())
    assert all(tight.cycles >= loose.cycles for tight, loose in pairwise(reports.values()))
    assert reports[lowest].cycles > default.cycles >= reports[usual].cycles


def test_two_budgets_hold_at_once_and_a_refusal_keeps_to_the_other():
    graph = CortexMPassManager("cortex-m4").transform(network(3).copy())
    small = report(graph, "cortex-m4", optimize="size")
    flash = small.estimated_flash_bytes + 400
    lowest = least(graph, "cortex-m4", ram_budget=1, flash_budget=flash)
    reports = [
        report(graph, "cortex-m4", ram_budget=ram, flash_budget=flash)
        for ram in (lowest, small.arena_bytes, 2 * small.arena_bytes)
    ]
    assert reports[0].arena_bytes <= lowest
    assert all(each.estimated_flash_bytes <= flash for each in reports)
    assert reports[0].cycles >= reports[1].cycles >= reports[2].cycles


@pytest.mark.parametrize("target", CORES)
def test_each_preset_wins_by_its_own_measure(target):
    speed, size, ram = (report(network(0), target, optimize=x) for x in ("speed", "size", "ram"))
    assert speed.cycles < min(size.cycles, ram.cycles)
    assert size.estimated_flash_bytes < speed.estimated_flash_bytes
    assert size.estimated_flash_bytes <= 1.02 * least(network(0), target, flash_budget=1)
    assert ram.arena_bytes == least(network(0), target, ram_budget=1)
    assert ram.arena_bytes <= min(speed.arena_bytes, size.arena_bytes)


def test_the_least_ram_is_not_held_to_the_order_that_suits_the_fastest_kernels():
    m, target = Maker(torch.int8), TARGETS["cortex-m4"]
    x = m.conv(m.x(1, 32, 32, 3), 16, (3, 3), (1, 1), SAME)
    branch = m.conv(m.conv(x, 32, (3, 3), (2, 2), (0, 1, 0, 1)), 32, (3, 3), (1, 1), SAME)
    graph = m.finish([m.add(ops.Add(quant=m.quant()), branch, m.conv(x, 32, (1, 1), (2, 2), NONE))])
    one_order = find_schedule(ordered_program(graph, target), {}, target, Options(optimize="ram"))
    lowest = report(graph, target, optimize="ram").arena_bytes
    assert report(graph, target, ram_budget=lowest).arena_bytes == lowest < one_order.plan.size


def test_only_the_chosen_kernels_are_packed(monkeypatch):
    packed, pack = set(), Unpacked.__bytes__
    monkeypatch.setattr(Unpacked, "__bytes__", lambda self: packed.add(self) or pack(self))
    report(network(0), "cortex-m55", optimize="speed")
    assert len(packed) == len(network(0).ops(ops.Conv2d))


def residual_block():
    m = Maker(torch.int8)
    x = m.x(1, 16, 16, 16)
    return m.finish([m.add(ops.Add(quant=m.quant()), x, m.conv(x, 16, (3, 3), (1, 1), SAME))])


def test_compile_graph_keeps_the_choices_of_the_pass_manager():
    def operators(manager):
        layers = report(manager.transform(residual_block()), "cortex-m4", optimize="ram").layers
        return [layer.operator for layer in layers]

    manager = CortexMPassManager("cortex-m4")
    assert operators(manager) == ["ResidualConv"]
    manager.passes = [each for each in manager.passes if not isinstance(each, FuseResidualAddPass)]
    assert operators(manager) == ["Conv2d", "Add"]

    small = CortexMPassManager("cortex-m4", optimize="size").transform(network(0).copy())
    kept, asked = report(small, "cortex-m4"), report(small, "cortex-m4", optimize="speed")
    assert kept.details["optimize"] == "size"
    assert kept.estimated_flash_bytes < asked.estimated_flash_bytes


@pytest.mark.needs(*CROSS_TOOLS)
@pytest.mark.parametrize("target", [*CORES, "cortex-m3", "cortex-m7"])
def test_the_estimate_counts_the_instructions_that_qemu_does(target):
    build = compile_graph(network(1), target=target, clock_mhz=80)
    sample = build.graph.encode([torch.randn(build.report.inputs[0].shape)])
    measured = build.measure([sample])
    assert measured.estimated_instructions == pytest.approx(measured.instructions, rel=0.03)
    assert sum(layer.cycles for layer in measured.layers) == pytest.approx(measured.cycles, abs=20)
    assert measured.milliseconds == measured.cycles / 80_000
    assert re.search(r"(?s)without wait states.* ms .*Costliest layers +Cycles", str(measured))


def test_a_layer_in_portable_c_says_why():
    m = Maker(torch.int8)
    (layer,) = report(m.finish([m.add(ops.ArgMax(1), m.x(1, 10))]), "cortex-m4").layers
    assert (layer.kernel, layer.reason) == ("portable argmax", "no tuned kernel has this op")
    assert layer.cycles > 10


def test_a_library_function_that_the_reset_and_a_layer_both_call_counts_once():
    reset = interface_flash([StateBlock("line", 0, bytes(8))])
    kernel = fill_kernel(8, b"\0")
    fill = flash_use(kernel, TARGETS["cortex-m4"])
    (shared,) = reset.pieces & fill.pieces
    balance = Balance([(Option(kernel, cycles=1, flash=fill, ram=0),)], reset)
    assert balance.flash == reset.total + fill.total - shared.size
