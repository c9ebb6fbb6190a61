"""A two-layer model with its C written out, for tests of `smidgen.firmware` without a backend."""

import subprocess
from dataclasses import replace

import torch

from smidgen.firmware import Buffer, Interface, render_sources
from smidgen.ir import Builder, Origin, Quant, TensorType
from smidgen.ir.ops import Clamp

CROSS_TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")
STRICT = ("-Wall", "-Wextra", "-Werror")
SAMPLES = [
    [torch.tensor([[-128, -7, 0, 3, 49, 51, 100, 127]], dtype=torch.int8).roll(turn)]
    for turn in range(3)
]
EXPECTED = [[x.clamp(0, 50)] for (x,) in SAMPLES]

_DEFINITIONS = """
static const int8_t bounds[] TOY_WEIGHTS = {0, 127, -128, 50};

TOY_CODE __attribute__((noinline)) static void clamp(const int8_t *x, int8_t *y, const int8_t *to)
{
    for (int i = 0; i < 8; i++) y[i] = x[i] < to[0] ? to[0] : x[i] > to[1] ? to[1] : x[i];
}
"""
_BODY = """
int8_t *memory = (int8_t *)arena;
const int8_t *volatile to = bounds;
clamp(memory, memory + 8, to);
TOY_AFTER_LAYER(0);
clamp(memory + 8, memory + 16, to + 2);
TOY_AFTER_LAYER(1);
"""
_RETURN = """
TOY_CODE(toy_routine)
    .global toy_routine
    .type toy_routine, %function
    .thumb_func
toy_routine:
{}
    bx lr
"""


def toy_model(layers=("floor", "ceiling"), assembly=None, statements="", **fields):
    """The files and the interface of `x.clamp(0, 50)` in two layers.

    `statements` and then the instructions `assembly` run after them.
    """
    builder, quant = Builder(), Quant(1.0)
    x = builder.input("x", TensorType.of((1, 8), quant))
    builder.origin = Origin(layers[0])
    floor = builder.add(Clamp(0.0, 127.0, quant=quant), x)
    builder.origin = Origin(layers[1])
    ceiling = builder.add(Clamp(-128.0, 50.0, quant=quant), floor)
    interface = Interface.describe(
        builder.finish(ceiling),
        name="toy",
        target="a test",
        arena_bytes=24,
        inputs=[0],
        outputs=[16],
        layers=[(floor, 8), (ceiling, 16)],
        self_test=SAMPLES[0],
    )
    interface = replace(interface, **fields)
    definitions, body = _DEFINITIONS, _BODY + statements
    if assembly is None:
        return render_sources(interface, definitions, body), interface
    definitions += "void toy_routine(void *arena);"
    body += "toy_routine(arena);"
    return render_sources(
        interface, definitions, body, assembly=_RETURN.format(assembly)
    ), interface


def copying_model(name, *buffers):
    """The files and the interface of a model whose outputs are its inputs."""
    arena_bytes = max(buffer.offset + buffer.nbytes for buffer in buffers)
    interface = Interface(name, "a test", buffers, buffers, arena_bytes)
    return render_sources(interface, "", ""), interface


def byte_model(name):
    return copying_model(name, Buffer("x", 0, (4,), scale=0.5))


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def shell(*command, cwd, check=True):
    """What a command prints. With `check` it must succeed, and without it must fail."""
    done = subprocess.run(
        [str(word) for word in command], cwd=cwd, capture_output=True, timeout=300, check=False
    )
    printed = (done.stdout + done.stderr).decode(errors="replace")
    assert (done.returncode == 0) == check, printed
    return printed


def run_main(folder, files, main, *flags):
    """What a C `main` prints when it is built on the host with a model's files."""
    write_files(folder, {**files, "main.c": "#include <stdio.h>\n" + main})
    sources = sorted(path.name for path in folder.glob("*.c"))
    shell("cc", "-std=c99", "-pedantic", *STRICT, *flags, *sources, "-o", "main", cwd=folder)
    return shell(folder / "main", cwd=folder)
