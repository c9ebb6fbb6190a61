"""Runs on a "board": the monitor on QEMU, reached through a real pseudo-terminal."""

import functools
import json

import pytest
import serial
import torch
from torch import nn

from smidgen import cortex_m
from smidgen.cli import main
from smidgen.errors import SmidgenError
from smidgen.firmware.board.link import Connection
from smidgen_testing.board import Board, link_firmware
from smidgen_testing.firmware import CROSS_TOOLS

pytestmark = pytest.mark.needs(*CROSS_TOOLS)

KINDS = {
    "plain": {},
    "stream": {"stream_axis": 2, "target": "cortex-m0plus"},
    "rows": {"input_by_rows": True, "optimize": "ram"},
}
IN_BANKS = {"target": "stm32f407", "ram_budget": {"ccm": 160, "sram": 400}, "weights_in_ram": 500}
SIGNALS = torch.randn(32, 4, 12, generator=torch.Generator().manual_seed(0))


@functools.cache
def compiled(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 2, 3)).eval()
    options = {"target": "cortex-m4", "precision": "int8", "channels_last": True}
    options |= IN_BANKS if kind == "banks" else KINDS[kind]
    return cortex_m.compile(model, (SIGNALS[:1],), calibration=SIGNALS, monitor=True, **options)


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    @functools.cache
    def link(kind, counter="read_counter()"):
        return link_firmware(tmp_path_factory.mktemp(kind), compiled(kind), counter)

    return link


def run(kind, **place):
    if kind == "stream":
        return compiled(kind).run_stream(torch.stack(SIGNALS[:1].split(1, 2)), **place)
    return compiled(kind).run(SIGNALS[:2], **place)


def assert_right(kind, board):
    assert torch.equal(run(kind, on="board", port=board.port), run(kind))


@pytest.mark.parametrize("kind", [*KINDS, "banks"])
def test_cycles_and_stack_are_those_that_qemu_counts(kind, firmware):
    build = compiled(kind)
    with Board(firmware(kind)) as board:
        report = build.measure(on="board", port=board.port)
    counted = build.measure(profile=True)
    instructions = report.measured_cycles / Board.TICKS_PER_INSTRUCTION
    # QEMU's figure includes copying the rows in, which the monitor leaves out.
    copying = 5 * SIGNALS[0].numel() if kind == "rows" else 0
    assert instructions == pytest.approx(counted.instructions - copying, rel=0.03, abs=60)
    assert report.measured_stack_bytes == pytest.approx(counted.stack_bytes, abs=32)
    for timed, layer in zip(report.layers, counted.layers, strict=True):
        instructions = timed.measured_cycles / Board.TICKS_PER_INSTRUCTION
        assert instructions == pytest.approx(layer.instructions, rel=0.1, abs=60)
    assert f"{report.measured_cycles:,} cycles" in str(report)


@pytest.mark.parametrize("kind", KINDS)
def test_lost_and_damaged_bytes_in_both_directions_change_nothing(kind, firmware):
    def faulty(lost, damaged):
        def wire(number, byte):
            if number in damaged:
                return bytes([byte[0] ^ 0x10])
            return b"" if number in lost else byte

        return wire

    with Board(firmware(kind), faulty({75}, {230}), faulty({150}, {100, 230})) as board:
        assert_right(kind, board)


@pytest.mark.parametrize("kind", KINDS)
def test_work_is_done_again_after_a_reset(kind, firmware):
    def reset_once(number, byte):
        if number == 220:
            board.restart()
        return byte

    with Board(firmware(kind), reset_once) as board:
        assert_right(kind, board)
    assert "The board restarted" in compiled(kind).report.notes[0]


def test_a_board_that_keeps_resetting_is_given_up(firmware):
    def reset_often(number, byte):
        if number % 130 == 0:
            board.restart()
        return byte

    with Board(firmware("stream"), reset_often) as board:  # noqa: SIM117
        with pytest.raises(SmidgenError, match="restarted 3 times"):
            run("stream", on="board", port=board.port)


@pytest.mark.parametrize("kind", KINDS)
def test_a_counter_may_wrap_at_32_bits(kind, firmware):
    # It advances by 1,000 at each reading. Each stretch between rows takes two readings, and the
    # measured run follows one such run and one for the stack, which takes a single reading.
    stretches = 1 + (compiled(kind).interface.input_rows or 0)
    wraps_in_the_run = f"1000u * (++readings - {2 * stretches + 2}) - 500u"
    with Board(firmware(kind, wraps_in_the_run)) as board:
        report = compiled(kind).measure(on="board", port=board.port)
    assert report.measured_cycles == 1000 * stretches


@pytest.mark.parametrize(
    ("counter", "cause"),
    [("read_counter() & 0xFFF", "steps back"), ("-read_counter()", "steps back"), (None, "still")],
)
def test_a_useless_counter_gives_results_but_no_figure(counter, cause, firmware):
    with Board(firmware("plain", counter)) as board:
        assert_right("plain", board)
    report = compiled("plain").report
    assert report.measured_cycles is None and cause in report.notes[0]


def test_a_session_that_was_broken_off_in_mid_run_does_not_block_the_next(firmware):
    def cut(number, byte):
        return b"" if broken and number > 150 else byte

    build, broken = compiled("rows"), True
    with Board(firmware("rows"), cut) as board:
        with pytest.raises(SmidgenError, match="has not answered"):
            build.execute([build.zero_sample()], Connection(board.port, patience=1.5))
        broken = False
        assert_right("rows", board)


def test_the_firmware_of_another_build_is_refused(firmware):
    with Board(firmware("plain")) as board, pytest.raises(SmidgenError, match="another build"):
        compiled("plain", seed=1).run(SIGNALS[:1], on="board", port=board.port)


def test_wrong_results_on_the_board_are_an_error(firmware, tmp_path):
    build = compiled("plain")
    source = build.files["model.c"].replace(
        b"MODEL_AFTER_LAYER(1);", b"memset(arena, 7, MODEL_ARENA_BYTES);"
    )
    assert source != build.files["model.c"]
    with Board(link_firmware(tmp_path, build, support={"model.c": source})) as board:  # noqa: SIM117
        with pytest.raises(SmidgenError, match="differ from the reference"):
            run("plain", on="board", port=board.port)


def test_ports_that_are_missing_busy_or_without_a_monitor(firmware, tmp_path):
    with pytest.raises(SmidgenError, match="does not exist"):
        run("plain", on="board", port=tmp_path / "ttyACM9")
    with Board(firmware("plain"), to_board=lambda *_: b"", to_pc=lambda *_: b"x") as board:
        with serial.Serial(board.port, exclusive=True), pytest.raises(SmidgenError, match="in use"):
            run("plain", on="board", port=board.port)
        with pytest.raises(SmidgenError, match="no monitor answers"):
            compiled("plain").execute(
                [compiled("plain").zero_sample()], Connection(board.port, patience=0.5)
            )


def test_the_command_gives_top_1_and_each_layer(tmp_path, capfd):
    model, x = nn.Linear(8, 3).eval(), torch.randn(6, 8)
    options = {"target": "cortex-m4", "precision": "int8", "check": False}
    build = cortex_m.compile(model, (x[:1],), calibration=x, monitor=True, **options)
    build.save(tmp_path / "out")
    rows = [
        [*row.tolist(), int(label)] for row, label in zip(x, build.run(x).argmax(1), strict=True)
    ]
    (tmp_path / "x.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    with Board(link_firmware(tmp_path, build)) as board:
        command = ["run", f"{tmp_path}/out", "-i", f"{tmp_path}/x.csv", "--port", board.port]
        assert main([*command, "--on", "board"]) == 0
        text = capfd.readouterr().out
        assert main([*command, "--json"]) == 0
    assert "Bit-exact" in text and "100.0%" in text and "Estimated  Measured" in text
    document = json.loads(capfd.readouterr().out)
    assert document["measured_cycles"] > 0 and document["layers"][0]["measured_cycles"] > 0


def test_a_build_without_a_monitor_says_how_to_get_one():
    build = cortex_m.compile(nn.ReLU(), (torch.ones(1, 4),), precision="float32")
    with pytest.raises(SmidgenError, match="monitor=True"):
        build.run(torch.ones(1, 4), on="board", port="unused")


def test_a_model_may_have_the_monitors_name():
    options = {"precision": "int8", "channels_last": True, "target": "cortex-m4", **KINDS["rows"]}
    model, example = nn.Conv1d(4, 2, 3).eval(), (SIGNALS[:1],)
    build = cortex_m.compile(
        model, example, calibration=SIGNALS, name="monitor", monitor=True, **options
    )
    assert torch.equal(build.run(SIGNALS[:1], on="qemu"), build.run(SIGNALS[:1]))
