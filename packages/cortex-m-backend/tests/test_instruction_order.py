"""The scheduler and the allocator keep what code computes, whatever order they choose."""

import random

import pytest

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    Assembler,
    AssemblerError,
    Thumb2Assembler,
)  # fmt: skip
from smidgen.cortex_m.assembler.opcodes import LOADS, STORES
from smidgen.cortex_m.assembler.pipelines import M4, M7, PIPELINES, M0Plus


def body(asm):
    """The instructions of a finished routine, without its frame."""
    code = [each for block in asm.finish().flow.blocks for each in block.instructions]
    return [each for each in code if each.mnemonic not in ("push", "pop", "bx")]


def stored_expressions(code):
    """Runs code on symbols: each result is a number for its opcode and all that it read."""
    state, stores = {}, []
    for instruction in code:
        op = instruction.effects
        read = [
            state.get(key, key)
            for key in (*op.sources, *op.address, op.opcode.reads)
            if key is not None
        ]
        offset = instruction.operands[-1].offset if op.address else None
        result = hash((op.name, offset, *read))
        if op.kind in STORES:
            stores.append(result)
        state |= dict.fromkeys(op.results, result)
        if op.opcode.sets:
            state[op.opcode.sets] = result
        if op.steps_base:
            state[op.address[0]] = hash((state.get(op.address[0]), offset))
    return stores


def random_code(asm, seed, registers):
    """Never holds more values than there are registers."""
    pick, live = random.Random(seed), []
    for _ in range(80):
        if len(live) < 2 or (len(live) < registers and pick.random() < 0.5):
            address = R0.post(4) if pick.random() < 0.3 else R0[4 * pick.randrange(8)]
            live.append(asm.fetch(address, "x"))
            continue
        a, b = pick.sample(live, 2)
        if pick.random() < 0.3:
            asm.str_(a, R1.post(4))
            live.remove(a)
            continue
        result = pick.choice((b, None))
        if result is None:  # it takes the place of an operand
            live.remove(a)
            live.append(result := asm.value("y"))
        asm.emit(pick.choice(("mul", "usub8", "sel", "ands", "adc", "eor")), result, a, b)
    for value in live:
        asm.str_(value, R1.post(4))


@pytest.mark.parametrize("core", PIPELINES.values())
def test_code_that_fits_its_registers_as_written_computes_the_same(core):
    for seed in range(12):
        pool = [R2, R3, R4, R5, R6, R7][: 2 + seed % 5]
        written, scheduled = (Thumb2Assembler("f", pipeline=core) for _ in range(2))
        random_code(written, seed, len(pool))
        with scheduled.scheduled(pool):
            random_code(scheduled, seed, len(pool))
        assert stored_expressions(body(scheduled)) == stored_expressions(written._lines)


def products(core, **options):
    asm = Thumb2Assembler("f", pipeline=core)
    with asm.scheduled([R4, R5, R6, R7], **options):
        for index in range(4):
            asm.mla(R2, asm.fetch(R0[4 * index], "x"), asm.fetch(R1[4 * index], "weight"), R2)
    return body(asm)


def test_the_m4_gets_its_loads_in_bursts_and_the_m7_beside_the_multiplies():
    def pattern(code):
        return "".join("L" if each.effects.kind in LOADS else "m" for each in code)

    assert pattern(products(M4)) == "LLLLmmLLLLmm"
    assert "mLm" in pattern(products(M7))


def test_loads_from_flash_stay_together():
    bases = [each.effects.address for each in products(M4, constants=[R1])[:4]]
    assert bases[0] == bases[1]


def test_a_word_of_the_frame_is_loaded_after_it_is_stored():
    asm = Thumb2Assembler("f", pipeline=M4)
    word = asm.local()
    with asm.scheduled([R4, R5]):
        asm.ldr(R2, R0[0])
        asm.str_(R2, word)
        asm.str_(asm.fetch(word, "x"), R1[0])
    assert [each.mnemonic for each in body(asm)][1:-1] == ["ldr", "str", "ldr", "str"]


def test_armv6m_computes_with_values_in_low_registers():
    asm = Assembler("f", pipeline=M0Plus)
    with asm.scheduled([R2, R3]):
        x, factor = asm.fetch(R0[0], "x"), asm.value("factor")
        asm.constant(factor, 0x12345)
        asm.muls(x, factor, x)
        asm.str_(x, R1[0])
    assert all(each.size == 2 for each in body(asm))


def test_running_out_of_registers_is_an_error():
    asm = Thumb2Assembler("f", pipeline=M4)
    with pytest.raises(AssemblerError, match="no register is free"), asm.scheduled([R2, R3]):
        asm.mla(R0, *(asm.fetch(R1[4 * index], "x") for index in range(3)))


def test_a_value_cannot_cross_a_label():
    asm = Thumb2Assembler("f", pipeline=M4)

    def load_before_the_loop():
        x = asm.fetch(R0[0], "x")
        with asm.loop(R3, 2):
            asm.str_(x, R1.post(4))

    with pytest.raises(AssemblerError, match="has not been set"), asm.scheduled([R2]):
        load_before_the_loop()


def test_an_opcode_that_is_not_declared_is_an_error():
    with pytest.raises(AssemblerError, match="`nonsense` is not declared"):
        Thumb2Assembler("f").emit("nonsense", R0, R1)


@pytest.mark.parametrize(("offset", "first"), [(4, "str"), (8, "ldr")])
def test_a_load_passes_a_store_unless_their_addresses_are_alike(offset, first):
    asm = Thumb2Assembler("reload", "", M4)
    with asm.scheduled([R4]):
        asm.ldr(R3, R1[0])
        asm.str_(R2, R0[4])
        asm.add(R3, R3, asm.fetch(R0[offset], "word"))
    assert next(each.mnemonic for each in body(asm) if R0.key in each.effects.address) == first
