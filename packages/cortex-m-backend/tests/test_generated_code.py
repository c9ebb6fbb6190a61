"""The generated folder as a firmware build, or a PC, meets it."""

import os
import re
import subprocess
import sys

import pytest
import torch

from smidgen.cortex_m import compile_graph
from smidgen.cortex_m.kernels.c_library import definitions_for
from smidgen.cortex_m.kernels.kernel import CFunction
from smidgen.firmware import run_on_qemu
from smidgen.firmware.cores import CORES
from smidgen.firmware.runners.host import build_for_host
from smidgen.firmware.runners.workspace import Sources
from smidgen.ir import Origin, Quant, ops
from smidgen_testing.firmware import CROSS_TOOLS, STRICT, shell, write_files
from smidgen_testing.typed_ops import Maker, random_buffers

needs_gcc = pytest.mark.needs("arm-none-eabi-gcc")
needs_clang = pytest.mark.needs("clang-19")


def network():
    m = Maker(torch.int8)
    x = m.x(1, 6, 6, 8)
    for name in ("a-b", "a_b", "层", "x*/y"):
        m.b.origin = Origin(name)
        x = m.add(ops.Add(quant=m.quant()), x, m.conv(x, 8, (3, 3), (1, 1), (1, 1, 1, 1)))
    scores = m.linear(m.add(ops.Reshape((1, 288)), x), 5)
    return m.finish([m.add(ops.Softmax(quant=Quant.covering(0, 1)), scores)])


def compiled(target="cortex-m4", name="net", **options):
    graph = network()
    sample = random_buffers(graph, 1)[0]
    return compile_graph(graph, target=target, name=name, self_test=sample, **options)


def cross_compile(folder, build, core, *flags, check=True):
    write_files(folder, build.files)
    sources = [name for name in build.files if name.endswith((".c", ".S"))]
    command = "arm-none-eabi-gcc", *CORES[core].flags, *STRICT, "-O2", *flags, "-c", *sources
    return shell(*command, cwd=folder, check=check)


def digest():
    builds = compiled("cortex-m55"), compiled("cortex-m0plus"), compiled(optimize="size")
    return repr([(build.files, build.report.to_json()) for build in builds])


def test_the_files_are_the_same_in_another_process():
    script = f"import runpy; print(ascii(runpy.run_path({__file__!r})['digest']()))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == ascii(digest())


@pytest.mark.needs(*CROSS_TOOLS, "clang-14", "clang-19")
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize(
    ("compiler", "level"), [("gcc", "-O0"), ("clang-14", "-O2"), ("clang-19", "-Os")]
)
def test_it_builds_without_warnings_and_is_exact(target, compiler, level):
    build = compiled(target)
    samples = random_buffers(build.graph, 1)
    run = run_on_qemu(
        build.files, build.interface, target, samples, compiler=compiler, optimization=level
    )
    assert torch.equal(run.outputs[0][0], build.graph.execute(samples[0])[0])


_MAIN = """
#include "first.h"
#include "second.h"
FIRST_ARENA_ALIGNED static uint8_t one[FIRST_ARENA_BYTES];
SECOND_ARENA_ALIGNED static uint8_t two[SECOND_ARENA_BYTES];
int main(void) { return first_self_test(one) || second_self_test(two); }
"""


@pytest.mark.parametrize("compiler", ["cc", pytest.param("clang-19", marks=needs_clang)])
def test_two_models_build_on_a_pc_and_pass_their_self_tests(tmp_path, compiler):
    files = compiled("cortex-m55", "first").files | compiled("cortex-m0", "second").files
    write_files(tmp_path, files | {"main.c": _MAIN.encode()})
    sources = [name for name in files if name.endswith((".c", ".S"))]
    built = shell(compiler, "-std=c99", *STRICT, *sources, "main.c", "-o", "main", cwd=tmp_path)
    assert not built
    shell("./main", cwd=tmp_path)


@needs_gcc
def test_two_models_link_and_need_only_memory_functions(tmp_path):
    for name in ("first", "second"):
        cross_compile(tmp_path, compiled(name=name), "cortex-m4")
    shell("arm-none-eabi-ld", "-r", *tmp_path.glob("*.o"), "-o", "both", cwd=tmp_path)
    symbols = shell("arm-none-eabi-nm", "both", cwd=tmp_path)
    kinds = [line.split()[-2:] for line in symbols.splitlines()]
    assert {name for kind, name in kinds if kind == "U"} <= {"memcpy", "memmove", "memset"}
    assert not [name for kind, name in kinds if kind in "bBdDC"]
    assert all(name.startswith(("first_", "second_")) for kind, name in kinds if kind in "TR")


@needs_gcc
def test_the_wrong_core_names_the_right_target(tmp_path):
    result = cross_compile(tmp_path, compiled("cortex-m55"), "cortex-m4", check=False)
    assert re.search(r"#error.*--target cortex-m4", result)


@pytest.mark.needs("arm-none-eabi-gcc", "clang-19")
@pytest.mark.parametrize(
    ("compiler", "flag", "cause"),
    [
        ("arm-none-eabi-gcc", "-mno-unaligned-access", "unaligned access"),
        ("arm-none-eabi-gcc", "-fpic", "r9"),
        ("clang-19", "-frwpi", "r9"),
        ("clang-19", "-mbranch-protection=bti", "BTI"),
    ],
)
def test_flags_that_the_kernels_contradict_stop_the_build(tmp_path, compiler, flag, cause):
    write_files(tmp_path, compiled("cortex-m55").files | {"string.h": b""})
    target = ["--target=arm-none-eabi"] if "clang" in compiler else []
    command = compiler, *target, *CORES["cortex-m55"].flags, flag, "-I.", "-E", "-oout", "net.c"
    assert re.search(f"error.*{cause}", shell(*command, cwd=tmp_path, check=False))
    shell(*command, "-DNET_ANY_FLAGS", cwd=tmp_path)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("target", ["cortex-m4", "c"])
def test_a_kernel_that_moves_words_sees_the_floats_of_the_one_before(target):
    """GCC drops a call whose stores, to judge by their type, nothing reads."""
    maker = Maker(torch.int8)
    floats = maker.add(
        ops.Dequantize(), maker.add(ops.Softmax(quant=Quant(1 / 255, -128)), maker.x(1, 1))
    )
    graph = maker.finish([maker.add(ops.Gather(0), floats, maker.add(ops.ArgMax(0), floats))])
    (found,) = compile_graph(graph, target=target).execute(random_buffers(graph, 1), "host")
    assert found[0].item() == 1


def test_the_file_with_the_run_function_can_be_read():
    files = compile_graph(network(), target="cortex-m4", name="net").files
    source = files["net.c"].decode()
    assert source.count("\n") < 250 and len(source) < len(files["net_weights.c"])
    assert re.search(r"void net_kernel_\w+\(const void \*input, void \*output", source)


@needs_gcc
def test_a_makefile_that_lists_only_the_source_and_the_assembly_links(tmp_path):
    write_files(tmp_path, compiled().files)
    command = "arm-none-eabi-gcc", *CORES["cortex-m4"].flags, "-nostdlib", "-r", "-o", "net.o"
    shell(*command, "net.c", "net_kernels.S", cwd=tmp_path)
    assert "net_" not in shell("arm-none-eabi-nm", "-u", "net.o", cwd=tmp_path)


@pytest.mark.needs("x86_64-w64-mingw32-gcc")
def test_the_model_and_the_host_harness_build_for_windows():
    build = compiled()
    sources = Sources.of(build.files, build.interface, ["host.c"], {})
    program = build_for_host(sources, ("x86_64-w64-mingw32-gcc", "-std=c99", "-O2", *STRICT))
    assert program.startswith(b"MZ")


@needs_gcc
def test_weights_and_kernels_go_into_the_users_sections(tmp_path):
    build = compiled()
    sections = '-DNET_WEIGHTS_SECTION=".qspi"', '-DNET_CODE_SECTION=".itcm"'
    cross_compile(tmp_path, build, "cortex-m4", *sections)
    table = shell("arm-none-eabi-objdump", "-t", *tmp_path.glob("*.o"), cwd=tmp_path)
    homes = {name: section for section, name in re.findall(r"[FO] (\S+)\s+\w+ (\S+)", table)}
    code = {homes[name] for name in homes if re.match(r"net_(run|kernel_)", name)}
    assert code == {".itcm"}
    assert {homes[name] for name in homes if name.endswith("_weights")} == {".qspi"}


def test_only_the_definitions_that_are_used_are_copied(tmp_path):
    (tmp_path / "shared.h").write_text(
        "#ifndef SHARED_H\n#define SHARED_H\n\n#define STEP 2\n\n"
        "typedef struct {\n    int a;\n\n    int b;\n} pair;\n\n"
        "static inline int unused(void) { return 0; }\n\n#endif\n"
    )
    (tmp_path / "kernel.c").write_text(
        '/* About the file. */\n#include <driver.h>\n#include "shared.h"\n\n'
        "/* Not unused(). */\nstatic int used(const pair *p)\n{\n    return p->a * STEP;\n}\n\n"
        "static int other(void) { return unused(); }\n"
    )
    found = definitions_for([CFunction("used", tmp_path / "kernel.c")])
    assert [sorted(each.names) for each in found] == [[], ["STEP"], ["pair"], ["used"]]
    assert found[0].code == "#include <driver.h>"
