"""`target="c"`: C99 that any compiler builds, for any processor."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from smidgen import cortex_m
from smidgen_testing.firmware import CROSS_TOOLS, STRICT, shell, write_files

MAIN = """#include "net.h"
static net_aligned_arena arena;
int main(void) { return net_self_test(&arena); }
"""
MAIN_WITH_BANKS = """#include "net.h"
static net_aligned_arena_fast fast;
static net_aligned_arena_slow slow;
static const net_arenas arenas = {&fast, &slow};
int main(void) { return net_self_test(&arenas); }
"""
EXTENSION = re.compile(rb"__attribute|asm(__)?\b|__builtin|#pragma")
SIGNALS = torch.randn(32, 3, 40, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(3, 8, 3), nn.Conv1d(8, 8, 3, groups=8)
        self.norm, self.last = nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.second(self.first(x).relu()).tanh()
        return self.last(self.norm(x.amax(2))).softmax(1)


BUILDS = {
    "int8": {"precision": "int8", "monitor": True},
    "int16 stream": {"precision": "int16", "stream_axis": 2},
    "float": {"precision": "float32"},
    "banks": {"precision": "int8", "ram_budget": {"fast": 200, "slow": 1000}},
    "by rows": {
        "precision": "int8",
        "optimize": "ram",
        "channels_last": True,
        "input_by_rows": True,
    },
}


@functools.cache
def compiled(kind, target="c"):
    torch.manual_seed(0)
    options = {"target": target, "name": "net", "self_test": True, "check": False, **BUILDS[kind]}
    return cortex_m.compile(Network().eval(), (SIGNALS[:1],), calibration=SIGNALS, **options)


@pytest.mark.parametrize("kind", BUILDS)
def test_the_sources_have_no_assembly_and_no_extension(kind):
    files = compiled(kind).files
    code = b"".join(data for name, data in files.items() if name.endswith(".c"))
    assert not EXTENSION.search(code)
    assert not any(name.endswith(".S") for name in files)


@pytest.mark.parametrize("kind", BUILDS)
@pytest.mark.parametrize(
    ("compiler", "emulator"),
    [
        pytest.param(["cc"], [], marks=pytest.mark.needs("cc")),
        pytest.param(["clang-14"], [], marks=pytest.mark.needs("clang-14")),
        pytest.param(
            ["riscv64-linux-gnu-gcc", "-static"],
            ["qemu-riscv64"],
            marks=pytest.mark.needs("riscv64-linux-gnu-gcc", "qemu-riscv64"),
        ),
    ],
    ids=["gcc", "clang", "risc-v"],
)
def test_the_self_test_passes_in_pedantic_c99(tmp_path, kind, compiler, emulator):
    main = MAIN_WITH_BANKS if kind == "banks" else MAIN
    write_files(tmp_path, compiled(kind).files | {"main.c": main})
    flags = "-std=c99", "-pedantic", "-O2", *STRICT
    shell(*compiler, *flags, "main.c", "net.c", "-o", "main", cwd=tmp_path)
    shell(*emulator, tmp_path / "main", cwd=tmp_path)


@pytest.mark.needs(*CROSS_TOOLS)
def test_it_gives_a_cores_bits_with_a_small_stack():
    build = compiled("int8")
    assert torch.equal(build.run(SIGNALS, on="qemu"), compiled("int8", "cortex-m4").run(SIGNALS))
    assert build.report.stack_bytes < 512 and build.report.cycles is None


@pytest.mark.needs("arm-none-eabi-gcc")
def test_a_big_endian_processor_is_refused(tmp_path):
    write_files(tmp_path, compiled("int8").files)
    command = "arm-none-eabi-gcc", "-mbig-endian", "-c", "net.c"
    assert "little-endian" in shell(*command, cwd=tmp_path, check=False)


def test_no_kernel_in_c_uses_an_extension():
    sources = [*(Path(cortex_m.__file__).parent / "kernels").rglob("*.[ch]")]
    assert sources and not [each.name for each in sources if EXTENSION.search(each.read_bytes())]
