import html
import json
import os
import re
import subprocess
from dataclasses import replace

import pytest

from smidgen.artifacts import Report
from smidgen_testing.builds import rich_report

MARKUP = '<img src=x onerror="document.title=1">'


def test_the_summary_has_the_figures_and_the_costliest_layer_first():
    text = str(rich_report())
    for part in ("net for cortex-m4", "4,096 bytes", "12,345 bytes", "10,980", "35.0 dB"):
        assert part in text
    assert text.index("block.10") < text.index("stem") < text.index("block.9")
    assert "WARNING" not in text


def test_the_summary_of_a_large_model_fits_one_screen():
    report = rich_report(("a" * 300, "b\x1b[2J\nc", "d"))
    large = replace(
        report, layers=report.layers * 400, outputs=report.outputs * 90, notes=("note",) * 30
    )
    lines = str(large).splitlines()
    assert len(lines) <= 20
    assert all(len(line) <= 100 and line.isprintable() for line in lines)


def test_poor_accuracy_ends_the_summary_with_the_layer_and_the_advice():
    warning = str(rich_report(snr=4.0)).split("\n\n")[-1]
    assert warning.startswith("WARNING")
    assert "block.10" in warning and warning.endswith("quantizer.set_module_name(...)")


def test_estimates_show_until_there_are_measurements():
    report = replace(rich_report(), estimated_flash_bytes=12_000, estimated_stack_bytes=120)
    assert "about" not in str(report)
    text = str(replace(report, flash_bytes=None, stack_bytes=None))
    assert "about 12,000 bytes" in text and "the stack adds about 120" in text


def test_a_report_without_figures_can_be_shown():
    report = Report(name="net", target="tosa-fp")
    assert "not checked" in str(report) and "not checked" in report.to_html()


PROBE = """<script>
const names = () => [...layers.tBodies[0].rows].map((row) => row.cells[1].textContent);
const sortBy = (label) => {
  [...layers.querySelectorAll("th button")].find((each) => each.textContent == label).click();
  return names();
};
const within = (box) => {
  const [a, b] = [box, arena].map((each) => each.getBoundingClientRect());
  const edges = [(a.left - b.left) / b.width, a.width / b.width];
  return [...edges, (b.bottom - a.bottom) / b.height, a.height / b.height];
};
document.body.textContent = JSON.stringify({
  orders: [names(), sortBy("Instructions"), sortBy("Instructions"), sortBy("Layer")],
  boxes: [...arena.querySelectorAll(".box")].map(within),
  bars: error.querySelectorAll(".bar.poor").length,
  culprit: layers.querySelector(".culprit code").textContent,
  foreign: document.querySelectorAll("[src], [href]").length,
});
</script>"""


@pytest.mark.needs("chromium")
def test_the_page_works_in_a_browser(tmp_path):
    page = tmp_path / "report.html"
    page.write_text(rich_report((MARKUP, "block.10", "block.9"), snr=4.0).to_html() + PROBE)
    command = [
        "chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
        "--disable-background-networking", "--disable-component-update", "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0),
        "--dump-dom", page.as_uri(),
    ]  # fmt: skip
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert seen["orders"] == [
        [MARKUP, "block.10", "block.9"],
        ["block.10", MARKUP, "block.9"],
        ["block.9", MARKUP, "block.10"],
        [MARKUP, "block.9", "block.10"],
    ]
    assert seen["boxes"][0] == pytest.approx([0, 1 / 3, 0, 0.25], abs=0.01)
    assert seen["boxes"][1] == pytest.approx([0, 2 / 3, 0.25, 0.75], abs=0.01)
    assert (seen["bars"], seen["culprit"], seen["foreign"]) == (3, "block.10", 0)


def test_an_output_does_not_get_the_figure_of_a_state_before_it():
    report = rich_report()
    result = replace(report.accuracy.outputs[0], name=report.outputs[0].name)
    state = replace(result, name="next_state", snr_db=77.7)
    accuracy = replace(report.accuracy, outputs=(state, result))
    ports = replace(report, accuracy=accuracy).to_html().split('id="ports"')[1].split("</table>")[0]
    assert "35.0 dB" in ports and "77.7" not in ports
