"""A small typed assembler for the kernels that are generated per shape.

```python
source, target, count, byte = Reg(0, "source"), Reg(1, "target"), Reg(2, "count"), R3
asm = Assembler("copy")
with asm.loop(count, 10):
    asm.ldrb(byte, source[0])
    asm.strb(byte, target[0])
    asm.adds(source, source, 1)
    asm.adds(target, target, 1)
routine = asm.finish()
text = routine.render("kws_copy")
```

`Assembler` speaks Armv6-M, which every Cortex-M runs; `Thumb2Assembler` adds Armv7-M, and an
extension adds its own `Opcode`s in a subclass. `finish` writes the prologue and the epilogue from
the registers that the body names, so a kernel cannot break the calling convention. The text
assembles with GCC and with clang.

Every opcode is declared in `opcodes`, with what it reads and writes and its timing class. Code
inside `asm.scheduled` is ordered for a core's model in `pipelines`, and may name any number of
`asm.value`s, which get their registers afterwards.

Loops know their trip counts and other branches say how often they are taken, so `Routine.flow`
knows how often each instruction runs, and `cost` can price a call without running it.
"""

from smidgen.cortex_m.assembler.errors import AssemblerError
from smidgen.cortex_m.assembler.operands import (
    LR,
    PC,
    Q0,
    Q1,
    Q2,
    Q3,
    Q4,
    Q5,
    Q6,
    Q7,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    R10,
    R11,
    R12,
    SP,
    Condition,
    Label,
    Mem,
    Operand,
    QReg,
    Reg,
    Shifted,
    SReg,
    registers,
)
from smidgen.cortex_m.assembler.program import Count, Opcode
from smidgen.cortex_m.assembler.routine import Routine
from smidgen.cortex_m.assembler.thumb import Assembler
from smidgen.cortex_m.assembler.thumb2 import Thumb2Assembler

__all__ = [
    "LR", "PC", "Q0", "Q1", "Q2", "Q3", "Q4", "Q5", "Q6", "Q7",
    "R0", "R1", "R2", "R3", "R4", "R5", "R6", "R7", "R8", "R9", "R10", "R11", "R12", "SP",
    "Assembler", "AssemblerError", "Condition", "Count", "Label", "Mem", "Opcode", "Operand",
    "QReg", "Reg", "Routine", "SReg", "Shifted", "Thumb2Assembler", "registers",
]  # fmt: skip
