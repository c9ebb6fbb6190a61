import subprocess

import pytest

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R8,
    R9,
    Assembler,
    AssemblerError,
    Thumb2Assembler,
)

COMPILERS = {"arm-none-eabi-gcc": [], "clang-19": ["--target=arm-none-eabi"]}


def sample(kind, filler):
    """A routine with high registers, a frame, literals, and a loop of a chosen length."""
    asm = kind("sample", "Exercises the layout.")
    rare = asm.label("rare")
    slot = asm.local(600)
    asm.ldr(R4.named("fifth"), asm.argument(4))
    with asm.loop(R9, 1000, spare=R3), asm.loop(slot, 3, spare=R3):
        for i in range(filler):
            asm.constant(R2, 0x12345 + i % 40)
            asm.add_constant(R0, R0, 70001 - 997 * i, R2)
            asm.ldrb(R2, R1[i % 32])
        asm.cmp(R2, 0)
        with asm.skip_if("eq"):
            asm.mov(R8, R2)
        asm.branch(rare, "mi")
        back = asm.place("back")
    with asm.subroutine(rare, returns=False):
        asm.ldm(R1.updated, [R2, R3])
        asm.branch(back)
    return asm.finish()


@pytest.mark.needs("arm-none-eabi-objcopy", *COMPILERS)
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("kind", "cpu"),
    [(Assembler, "cortex-m0plus"), (Assembler, "cortex-m4"), (Thumb2Assembler, "cortex-m4")],
)
def test_text_assembles_to_the_estimated_size(tmp_path, compiler, kind, cpu):
    routines = [sample(kind, filler) for filler in (1, 29, 31, 150, 400)]
    functions = [r.render(f"f{i}", f".section .text.f{i}") for i, r in enumerate(routines)]
    (tmp_path / "a.S").write_text("\n".join([".syntax unified", ".thumb", *functions, ""]))
    command = [compiler, *COMPILERS[compiler], f"-mcpu={cpu}", "-Werror", "-c", "a.S"]
    subprocess.run(command, cwd=tmp_path, check=True)
    dumps = [f"--dump-section=.text.f{i}=f{i}" for i in range(len(routines))]
    subprocess.run(["arm-none-eabi-objcopy", *dumps, "a.o"], cwd=tmp_path, check=True)
    for i, routine in enumerate(routines):
        assert routine.size == pytest.approx((tmp_path / f"f{i}").stat().st_size, rel=0.01, abs=4)


def test_the_frame_saves_what_the_body_names():
    asm = Thumb2Assembler("f")
    asm.local(6)
    asm.ldr(R9, asm.argument(5))
    routine = asm.finish()
    assert routine.stack == 16
    assert [line.split(maxsplit=1) for line in routine.text.splitlines()] == [
        ["push", "{r9, lr}"],
        ["sub", "sp, sp, #8"],
        ["ldr", "r9, [sp, #20]"],
        ["add", "sp, sp, #8"],
        ["pop", "{r9, pc}"],
    ]


def test_equal_code_is_an_equal_routine():
    assert len({sample(Assembler, 2), sample(Assembler, 2), sample(Assembler, 3)}) == 2


def test_armv6m_refuses_a_wide_instruction():
    asm = Assembler("f")
    asm.ldrb(R0, R1[32])
    with pytest.raises(AssemblerError, match="Armv6-M has no"):
        asm.finish()


def test_a_far_branch_does_not_overwrite_a_live_link_register():
    asm = Assembler("f")
    asm.mov(LR, R0)
    with asm.loop(R1, 2):
        for _ in range(1100):
            asm.adds(R0, R0, 1)
    with pytest.raises(AssemblerError, match="uses lr"):
        asm.finish()
