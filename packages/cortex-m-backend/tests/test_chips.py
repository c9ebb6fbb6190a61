"""Chips: their files, their waits, weights in RAM, and arenas in several banks."""

import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

from smidgen import artifacts, cortex_m
from smidgen.artifacts.backends import backend_for
from smidgen.artifacts.options import Options
from smidgen.cortex_m import compile_graph
from smidgen.cortex_m.arena import ordered_program
from smidgen.cortex_m.arena.checker import PlanError, check_plan
from smidgen.cortex_m.chips import SHIPPED, Flash, read_chip
from smidgen.cortex_m.cost.memory import Fetching, Footprint
from smidgen.cortex_m.schedule import find_schedule
from smidgen.cortex_m.targets import TARGETS, find_target
from smidgen.errors import BudgetError, SmidgenError
from smidgen.ir import ops, type_of
from smidgen_testing.firmware import CROSS_TOOLS, run_main
from smidgen_testing.models import of
from smidgen_testing.typed_ops import Maker, random_buffers

BOARD = """\
core = "cortex-m4"
fpu = false
clock_mhz = 100

[flash]
size = "256K"
wait_cycles = 40
line_bytes = 16
code_cache = "4K"
data_cache = 1024

[ram.tcm]
size = "8K"

[ram.sram]
size = 0x10000
wait_cycles = 4
line_bytes = 16
data_cache = 1024
"""
SAME, NONE = (1, 1, 1, 1), (0, 0, 0, 0)


@pytest.fixture
def board(tmp_path):
    (tmp_path / "my board.toml").write_text(BOARD)
    return tmp_path / "my board.toml"


@cache
def network():
    m = Maker(torch.int8)
    x = m.conv(m.x(1, 20, 16, 4), 16, (1, 1), (1, 1), NONE)
    wide = m.conv(x, 32, (1, 1), (1, 1), NONE)
    narrow = m.conv(m.conv(wide, 32, (3, 3), (1, 1), SAME, groups=32), 16, (1, 1), (1, 1), NONE)
    return m.finish([m.conv(m.add(ops.Add(quant=m.quant()), x, narrow), 8, (2, 2), (2, 2), NONE)])


@cache
def dense(*widths):
    m = Maker(torch.int8)
    x = m.x(1, widths[0])
    for width in widths[1:]:
        x = m.linear(x, width)
    return m.finish([x])


def assert_same_bits(build, *places):
    samples = random_buffers(build.graph, 2)
    for on in places:
        for found, sample in zip(build.execute(samples, on), samples, strict=True):
            assert torch.equal(found[0], build.graph.execute(sample)[0]), on


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_chip_says_where_its_figures_come_from(name):
    chip = find_target(name).chip
    assert chip.name == name and chip.source and chip.flash.wait_cycles


def test_a_file_is_read_as_windows_saves_it_too(board):
    chip = read_chip(board)
    assert (chip.core, chip.flash.size) == ("cortex-m4+nofp", 262_144)
    assert [(ram.name, ram.size) for ram in chip.ram] == [("tcm", 8192), ("sram", 65_536)]
    board.write_text(BOARD, encoding="utf-8-sig", newline="\r\n")
    assert read_chip(board) == chip


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wait_cycles = 40", "wait_cycle = 40", r"(?s)no key flash.wait_cycle.*mean wait_cycles"),
        ("wait_cycles = 40", "wait_cycles = -1", "flash.wait_cycles is -1"),
        ("clock_mhz = 100", "clock_mhz = nan", "clock_mhz is nan"),
        ("clock_mhz = 100", "", "clock_mhz is missing"),
        ('"8K"', '"8 pages"', "ram.tcm.size: '8 pages' is no size"),
        ('"8K"', "8K", "not TOML.*line 13"),
        ("cortex-m4", "cortex-m44", r"(?s)core: .*mean 'cortex-m4'"),
        ('m4"\nfpu = false', 'm3"\nfpu = true', "fpu is True, which a cortex-m3 cannot have"),
        ("ram.tcm", 'ram."t */"', "cannot be a name in C"),
        ("code_cache", "shared_cache", "shared_cache stands beside other caches"),
    ],
)
def test_a_wrong_file_is_refused_with_the_key_and_the_cause(board, old, new, message):
    board.write_text(BOARD.replace(old, new))
    with pytest.raises(SmidgenError, match=message):
        backend_for(str(board))


def test_the_command_finds_a_chip_without_torch(board):
    code = (
        "import sys; from smidgen.artifacts.backends import backend_for;"
        "backend_for('rp2040'); backend_for(sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, board], check=True)


def simulated_misses(flash, nbytes, passes):
    """Of a loop over contiguous bytes, in a cache that starts full of other lines."""
    draw, ways = random.Random(0).randrange, flash.ways
    sets = [[None] * ways for _ in range(flash.data_cache // flash.line_bytes // ways)]
    misses = 0
    for line in [*range(nbytes // flash.line_bytes)] * passes:
        held = sets[line % len(sets)]
        misses += line not in held
        if flash.eviction == "lru":
            held.remove(line if line in held else held[0])
            held.append(line)
        elif line not in held:
            held[draw(ways)] = line
    return misses


@pytest.mark.parametrize(("eviction", "ways"), [("lru", 2), ("random", 2), ("random", 4)])
@pytest.mark.parametrize("load", [0.25, 0.75, 1.25, 2, 6])
def test_the_misses_of_a_loop_are_those_of_a_simulated_cache(eviction, ways, load):
    cache = {"line_bytes": 32, "data_cache": 16_384, "ways": ways, "eviction": eviction}
    flash, nbytes = Flash(name="flash", size=1, wait_cycles=1, **cache), int(16_384 * load)
    estimate = Fetching(flash, Footprint(0, nbytes), 0).waits(runs=20)
    assert estimate == pytest.approx(simulated_misses(flash, nbytes, 20), rel=0.15)


def test_a_layer_that_reads_its_weights_once_waits_for_each_line_once():
    report = compile_graph(dense(512, 256), target="imxrt1062").report
    lines = report.constant_bytes / 32
    assert report.wait_cycles == pytest.approx(lines * 289, rel=0.05)
    assert report.layers[0].cycles == pytest.approx(report.cycles, abs=1)
    assert report.milliseconds == report.cycles / 600_000
    assert re.search(r"9\d% of it waiting for memory", str(report))
    assert compile_graph(dense(512, 256), target="cortex-m7").report.wait_cycles is None


@pytest.mark.needs(*CROSS_TOOLS)
def test_weights_that_outgrow_the_cache_still_cross_it_about_once(board):
    m = Maker(torch.int8)
    graph = m.finish([m.conv(m.x(1, 16, 16, 64), 64, (1, 1), (1, 1), NONE)])
    build = compile_graph(graph, target=board, ram_budget={"tcm": 8192, "sram": 40_000})
    flash_once = build.report.estimated_flash_bytes / 16 * 40
    ram_once = (2 * 16_384 + 8192) / 16 * 4
    assert build.report.wait_cycles < 1.5 * flash_once + ram_once
    assert_same_bits(build, "qemu")


@pytest.mark.needs(*CROSS_TOOLS)
@pytest.mark.parametrize("target", ["rp2040", "stm32u575", "ra8d1"])
def test_a_recurrent_layer_reads_its_weights_once_where_ram_allows(target):
    cell = Maker(torch.int8)
    x, state = cell.x(1, 100), cell.x(1, 100)
    mixed = cell.add(ops.Add(quant=cell.quant()), x, cell.linear(cell.linear(state, 101), 100))
    body = cell.finish([cell.add(ops.Requantize(quant=type_of(state).quant), mixed)])
    m = Maker(torch.int8)
    sequence = m.input(type_of(x).with_shape((40, 100)))
    graph = m.finish([m.add(ops.Item(0), m.add(ops.Scan(body), sequence, m.input(type_of(state))))])
    build = compile_graph(graph, target=target, ram_budget=32_000)
    flash = find_target(target).chip.flash
    once = build.report.estimated_flash_bytes / flash.line_bytes * flash.wait_cycles
    tight = compile_graph(graph, target=target, ram_budget=12_000).report
    assert build.report.wait_cycles < 1.5 * once < tight.wait_cycles / 4
    assert_same_bits(build, "qemu", "host")


def test_a_chips_sizes_stand_in_for_budgets(board):
    build = compile_graph(network(), target=board)
    assert build.report.target == "my board"
    assert b"/* priced in the chip's sram */" in build.files["model.h"]
    board.write_text(BOARD.replace("0x10000", "9000"))
    assert compile_graph(network(), target=board).report.arena_bytes <= 9000
    board.write_text(BOARD.replace("0x10000", "1500").replace('"8K"', '"2K"'))
    with pytest.raises(BudgetError, match="the largest RAM of the my board has 1,500"):
        compile_graph(network(), target=board)
    assert compile_graph(network(), target=board, ram_budget=30_000).report.arena_bytes > 9000
    with pytest.raises(BudgetError, match="bytes of flash.*the stm32g0b1 has 524,288"):
        compile_graph(dense(1024, 640), target="stm32g0b1")
    with pytest.raises(SmidgenError, match="for dtcm is 200,000, but the stm32h743 has 131,072"):
        compile_graph(network(), target="stm32h743", ram_budget={"dtcm": 200_000})


@pytest.mark.needs(*CROSS_TOOLS)
def test_weights_in_ram_keep_to_their_budget_and_save_the_waits():
    graph = dense(256, 256, 128, 64)
    none, some, every = (
        compile_graph(graph, target="rp2040", weights_in_ram=nbytes)
        for nbytes in (0, 50_000, 120_000)
    )
    assert 40_000 < some.report.ram_weight_bytes <= 50_000
    assert none.report.wait_cycles > 1.4 * some.report.wait_cycles > 100 * every.report.wait_cycles
    assert_same_bits(some, "qemu", "host")
    assert some.report.flash_bytes == pytest.approx(some.report.estimated_flash_bytes, rel=0.02)


def test_a_pc_keeps_no_weights_in_ram():
    """Its kernels' constants could fit the budget where the device's do not."""
    build = compile_graph(dense(64, 64), target="rp2040", weights_in_ram=10_000)
    assert b"RAM_WEIGHTS" in build.files["model_weights.c"]
    assert b"RAM_WEIGHTS" not in build.files["model_pc.c"]


def test_the_graph_of_a_build_does_not_remember_its_weights_in_ram():
    first = compile_graph(dense(256, 256, 64), target="rp2040", weights_in_ram=100_000)
    assert first.report.ram_weight_bytes > 0
    assert compile_graph(first.graph, target="rp2040").report.ram_weight_bytes is None


def test_weights_in_ram_leave_a_named_bank_its_budget():
    def ram_of_weights(**options):
        build = compile_graph(dense(256, 256), target="stm32h743", weights_in_ram=80_000, **options)
        return build.report.details["weights in RAM priced in"]

    assert ram_of_weights() == ram_of_weights(ram_budget={"dtcm": 20_000}) == "dtcm"
    assert ram_of_weights(ram_budget={"dtcm": 120_000}) != "dtcm"


@pytest.mark.needs(*CROSS_TOOLS)
@pytest.mark.parametrize(
    ("target", "fast", "slow"),
    [("cortex-m4", 6000, 16_000), ("cortex-m55", 3000, 4000), ("stm32h743", 90_000, 64)],
)
def test_an_arena_in_banks_gives_the_same_bits(tmp_path, target, fast, slow):
    (sample,) = random_buffers(network(), 1)
    options = {"ram_budget": {"dtcm": fast, "sram": slow}, "self_test": sample, "name": "net"}
    build = compile_graph(network(), target=target, **options)
    first, second = build.report.banks
    assert first.size <= fast and second.size <= slow
    assert first.size + second.size == build.report.arena_bytes
    assert any(layer.group for layer in build.report.layers) == (fast == 3000)
    build.save(tmp_path / "saved")
    assert "dtcm: " in build.report.to_html()
    assert_same_bits(artifacts.load(tmp_path / "saved"), "qemu", "host")
    main = """
    #include "net.h"
    NET_ARENA_ALIGNED static uint8_t a[NET_ARENA_DTCM_BYTES], b[NET_ARENA_SRAM_BYTES];
    int main(void) {
        const net_arenas arenas = {.dtcm = a, .sram = b};
        printf("%d %d", net_self_test(&arenas), net_first_difference(&arenas) != NULL);
    }
    """
    assert run_main(tmp_path, build.files, main, "-DNET_TRACE") == "0 0"


def test_a_bank_that_is_no_ram_of_the_chip_is_noted_or_refused():
    def notes(**banks):
        return compile_graph(dense(8, 8), target="stm32h743", ram_budget=banks).report.notes

    assert not notes(DTCM=1000, sram=1000)
    (note,) = notes(dtcm=1000, sdram=8 << 20)
    assert "no RAM named 'sdram'" in note
    with pytest.raises(SmidgenError, match="did you mean dtcm"):
        notes(dtmc=900_000)


def test_the_busiest_buffers_lie_in_the_fastest_bank():
    report = compile_graph(
        network(), target="cortex-m4", ram_budget={"a": 5000, "b": 40_000}
    ).report
    small_scratch = [x for x in report.buffers if x.kind == "scratch" and x.size < 4000]
    assert small_scratch and all(x.offset < report.banks[0].size for x in small_scratch)


@pytest.mark.needs(*CROSS_TOOLS)
def test_state_takes_the_first_bank_that_holds_it():
    def summed(x, line):
        line = torch.cat([line[:, 1:], x], 1)
        return line[:, ::50].sum(1), line

    steps = torch.randn(120, 1, 1, 4, generator=torch.Generator().manual_seed(0))
    build = cortex_m.compile(
        of(summed),
        (steps[0], torch.zeros(1, 100, 4)),
        calibration=steps,
        state={1: 1},
        precision="int8",
        target="cortex-m4",
        ram_budget={"small": 128, "large": 1000},
        self_test=True,
    )
    assert build.interface.state[0].offset == build.interface.banks[1].offset
    for on in ("qemu", "host"):
        assert torch.equal(build.run_stream(steps, on=on), build.run_stream(steps))


def test_banks_that_are_too_small_are_refused_and_one_bank_is_one_arena():
    with pytest.raises(BudgetError, match=r"in one piece.* banks of 1,000 \+ 1,200"):
        compile_graph(network(), target="cortex-m4", ram_budget={"a": 1000, "b": 1200})
    build = compile_graph(network(), target="stm32h743", ram_budget={"sram": 30_000})
    assert b"void model_run(void *arena);" in build.files["model.h"]
    assert build.interface.arena_memory == "sram"
    for banks in ({"a b": 100}, {"int": 100}, {"a": 100, "A": 100}, {"a": 0}, {"a": "1K"}, {}):
        with pytest.raises(SmidgenError, match="RAM b"):
            compile_graph(network(), target="cortex-m4", ram_budget=banks)


def test_the_checker_rejects_a_buffer_across_two_banks():
    target, options = TARGETS["cortex-m0"], Options(ram_banks={"a": 9000, "b": 16_000})
    plan = find_schedule(ordered_program(network(), target), {}, target, options).plan
    first, second = plan.bank_sizes
    with pytest.raises(PlanError, match="the arena"):
        check_plan(replace(plan, bank_sizes=(first - 64, second + 64)))
