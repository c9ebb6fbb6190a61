"""Writes kernels' calls as C statements, and collects what those refer to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.kernels.c_library import Definition, definitions_for
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    CFunction,
    Data,
    Field,
    Input,
    Kernel,
    Output,
    Scratch,
    Struct,
)
from smidgen.firmware import c_bytes, c_identifier
from smidgen.firmware.sources import float_literal

_WIDTH = 96
_INDENT = "    "
_LONGEST_STEM = 40
_PER_LINE = {1: 20, 2: 10, 4: 6, 8: 6}
"""How many of an array's elements go on a line, by their bytes."""


@dataclass(frozen=True)
class Pointer:
    """`offset` bytes into an arena or into `data`, plus a stride per turn of some loops.

    Attributes:
        arena: The C variable that points to the arena, or to one of its banks.
    """

    offset: int = 0
    data: Data | None = None
    strides: tuple[tuple[str, int], ...] = ()
    arena: str = "ram"

    def plus(self, offset: int, stride: int = 0, counter: str | None = None) -> Pointer:
        strides = (*self.strides, (counter, stride)) if stride and counter else self.strides
        return Pointer(self.offset + offset, self.data, strides, self.arena)

    @property
    def terms(self) -> str:
        """What is added to its base, in C."""
        terms = f" + {self.offset}" if self.offset else ""
        for counter, stride in self.strides:
            terms += f" {'-' if stride < 0 else '+'} {abs(stride)} * {counter}"
        return terms

    @property
    def arena_offset(self) -> str:
        return self.terms.removeprefix(" + ") or "0"


@dataclass(frozen=True)
class Operands:
    """Where one run of a kernel finds its buffers."""

    inputs: Sequence[Pointer]
    outputs: Sequence[Pointer]
    scratch: Pointer = Pointer()

    def locate(self, argument: Input | Output | Scratch | Data, counter: str | None) -> Pointer:
        """The argument's address in the loop that has `counter`."""
        match argument:
            case Input():
                base = self.inputs[argument.index]
            case Output():
                base = self.outputs[argument.index]
            case Scratch():
                base = self.scratch
            case Data():
                base = Pointer(data=argument)
        return base.plus(argument.offset, argument.stride, counter)


class SourceWriter:
    """The code of one model. Equal constants and equal routines get one symbol.

    The statements need `uint8_t *const ram`, which points to the arena, or one for each bank. With
    `plain_c`, the code has none of GCC's attributes.
    """

    def __init__(self, name: str, plain_c: bool = False) -> None:
        self.name, self._plain_c = name, plain_c
        self._stem = ""
        self._overread = 0
        self._depth = 0
        self._taken: Counter[str] = Counter()
        self._arrays: dict[tuple[bytes, str, bool], _Array] = {}
        self._structs: dict[tuple[str, str], str] = {}
        self._routines: dict[Routine, str] = {}
        self._calls: dict[Routine, list[Call]] = {}
        self._functions: dict[CFunction, None] = {}

    def statements(
        self,
        kernel: Kernel,
        operands: Operands,
        layer: str = "",
        loop_body: Callable[[str], list[str]] | None = None,
    ) -> list[str]:
        """The lines that run a kernel.

        Args:
            layer: What to name its constants after.
            loop_body: Given the counter of the kernel's loop, the lines that open each turn.
        """
        lines = []
        for item in kernel.calls if loop_body else kernel.without_single_turns:
            if isinstance(item, Call):
                lines += self._call(item, kernel, operands, layer, None)
                continue
            counter = f"turn{self._depth or ''}"
            self._depth += 1
            inner = loop_body(counter) if loop_body else []
            self._depth -= 1
            for call in item.calls:
                inner += self._call(call, kernel, operands, layer, counter)
            lines.append(f"for (int32_t {counter} = 0; {counter} < {item.count}; {counter}++) {{")
            lines += [*(line and _INDENT + line for line in inner), "}"]
        return lines

    def definitions(self) -> str:
        """All that the statements need at file scope."""
        return "\n\n".join(filter(None, (self.kernels(), self.prototypes(), self.constants())))

    def kernels(self) -> str:
        """The C functions that the statements call, with what those need."""
        called = {function.name for function in self._functions}
        return "\n\n".join(
            each.comment + self._code(each, each.function in called)
            for each in definitions_for(self._functions)
        )

    def _code(self, definition: Definition, is_kernel: bool) -> str:
        """Kernels are not inlined, or each one's frame would stay on the stack under the others."""
        function, code, section = definition.function, definition.code, f"{self.name.upper()}_CODE"
        if is_kernel and self._plain_c:
            # C99 cannot forbid inlining, but compilers leave a large external function alone.
            renaming = f"#define {function} {self.name}_kernel_{function}"
            return f"{renaming}\n{code.removeprefix('static ')}"
        if is_kernel:
            return f"{section} __attribute__((noinline))\n{code}"
        return f"{section} {code}" if function and not self._plain_c else code

    def prototypes(self) -> str:
        """Those of the routines in assembly."""
        lines = [
            line
            for routine, calls in self._calls.items()
            for line in _prototype(self._routines[routine], calls)
        ]
        return "\n".join([f"/* In {self.name}_kernels.S. */", *lines]) if lines else ""

    def constants(self) -> str:
        """The arrays, and the structs, whose types come with `kernels`."""
        macro = self.name.upper()
        blocks = [array.definition(macro, self._plain_c) for array in self._arrays.values()]
        blocks += [
            f"static const {type_name} {symbol} = {{\n{fields}\n}};"
            for (type_name, fields), symbol in self._structs.items()
        ]
        return "\n\n".join(blocks)

    def assembly(self) -> str:
        """The routines that the statements call."""
        return "\n\n".join(
            routine.render(symbol, f"{self.name.upper()}_CODE({symbol})")
            for routine, symbol in self._routines.items()
        )

    def _call(
        self, call: Call, kernel: Kernel, operands: Operands, layer: str, counter: str | None
    ) -> list[str]:
        self._stem = c_identifier(layer)[-_LONGEST_STEM:].strip("_") or "layer"
        self._overread = kernel.overread
        arguments = [self._argument(each, operands, counter) for each in call.arguments]
        opening = f"{self._function(call)}("
        if call.without_fpu:
            return self._by_fpu(_wrapped(opening, arguments, ");"), *call.without_fpu, arguments)
        if not call.checked:
            return _wrapped(opening, arguments, ");")
        return [
            *_wrapped(f"status = {opening}", arguments, ");"),
            "if (status != 0) return status;",
        ]

    def _by_fpu(
        self, tuned: list[str], function: CFunction, params: Struct, arguments: list[str]
    ) -> list[str]:
        """A C `if` rather than the preprocessor's: nothing is unused, yet one side is dropped."""
        self._functions[function] = None
        soft = _wrapped(f"{function.name}(", [f"&{self._struct(params)}", *arguments], ");")
        return [
            f"if ({self.name.upper()}_USES_FPU) {{",
            *(_INDENT + line for line in tuned),
            "} else {",
            *(_INDENT + line for line in soft),
            "}",
        ]

    def _function(self, call: Call) -> str:
        function = call.function
        if isinstance(function, CFunction):
            self._functions[function] = None
            return function.name
        if function not in self._routines:
            self._routines[function] = self._symbol(f"kernel_{function.name}")
        self._calls.setdefault(function, []).append(call)
        return self._routines[function]

    def _argument(self, argument: Argument, operands: Operands, counter: str | None) -> str:
        if isinstance(argument, int):
            return _integer(argument)
        if isinstance(argument, Struct):
            return f"&{self._struct(argument)}"
        return self._pointer(operands.locate(argument, counter))

    def _pointer(self, pointer: Pointer) -> str:
        terms = pointer.terms
        if pointer.data is None:
            return f"{pointer.arena}{terms}"
        cast = "(const uint8_t *)" if terms and pointer.data.element != "uint8_t" else ""
        return f"{cast}{self._array(pointer.data)}{terms}"

    def _array(self, data: Data) -> str:
        key = bytes(data.content), data.element, data.in_ram
        known = self._arrays.get(key) or _Array(self._symbol(self._stem, data.label), data)
        alignment = max(known.data.alignment, data.alignment)
        padding = max(known.padding, self._overread)
        self._arrays[key] = _Array(known.symbol, replace(data, alignment=alignment), padding)
        return f"{known.symbol}.values" if self._plain_c else known.symbol

    def _struct(self, struct: Struct) -> str:
        fields = "\n".join(self._members(struct, _INDENT))
        key = struct.type_name, fields
        if key not in self._structs:
            self._structs[key] = self._symbol(self._stem, "args")
        return self._structs[key]

    def _members(self, struct: Struct, indent: str) -> Iterator[str]:
        for name, value in struct.fields:
            line = f"{indent}.{name} = {self._field(value)},"
            if isinstance(value, Struct) and len(line) > _WIDTH:
                yield f"{indent}.{name} = {{"
                yield from self._members(value, indent + _INDENT)
                yield f"{indent}}},"
            else:
                yield line

    def _field(self, value: Field | float) -> str:
        if value is None:
            return "NULL"
        if isinstance(value, int):
            return _integer(value)
        if isinstance(value, float):
            return float_literal(value)
        if isinstance(value, Data):
            address = self._pointer(Pointer(value.offset, value))
            return f"(const void *)({address})" if value.offset else address
        if isinstance(value, Struct):
            return f"{{{', '.join(f'.{name} = {self._field(x)}' for name, x in value.fields)}}}"
        return f"{{{', '.join(map(self._field, value))}}}"

    def _symbol(self, *words: str) -> str:
        symbol = stem = "_".join(filter(None, (self.name, *map(c_identifier, words))))
        while self._taken[symbol]:
            self._taken[stem] += 1
            symbol = f"{stem}_{self._taken[stem]}"
        self._taken[symbol] = 1
        return symbol


@dataclass(frozen=True)
class _Array:
    """A constant, with `padding` bytes of zeros for kernels that read past its end."""

    symbol: str
    data: Data
    padding: int = 0

    def definition(self, macro: str, plain_c: bool) -> str:
        element, content = self.data.element, bytes(self.data.content)
        dtype = np.dtype(element.removesuffix("_t").replace("float", "float32")).newbyteorder("<")
        content = content or bytes(dtype.itemsize)
        count = ceil_div(len(content) + self.padding, dtype.itemsize)
        if element == "uint8_t":
            lines = c_bytes(content)
        else:
            numbers, width = np.frombuffer(content, dtype).tolist(), _PER_LINE[dtype.itemsize]
            spell: Callable[..., str] = float_literal if element == "float" else _number
            lines = "\n".join(
                f"{_INDENT}{','.join(map(spell, numbers[start : start + width]))},"
                for start in range(0, len(numbers), width)
            )
        if plain_c:  # The word aligns the values.
            members = f"{element} values[{count}]; uint32_t word;"
            return f"static const union {{ {members} }} {self.symbol} = {{{{\n{lines}\n}}}};"
        const, section = ("", "RAM_WEIGHTS") if self.data.in_ram else ("const ", "WEIGHTS")
        attributes = f"{macro}_{section} __attribute__((aligned({self.data.alignment})))"
        return f"static {const}{element} {self.symbol}[{count}]\n{attributes} = {{\n{lines}\n}};"


def _prototype(symbol: str, calls: Sequence[Call]) -> list[str]:
    opening = f"{'int' if calls[0].checked else 'void'} {symbol}("
    return _wrapped(opening, _parameters(calls) or ["void"], ");")


def _parameters(calls: Sequence[Call]) -> list[str]:
    """A routine's parameters, named after what its first call passes.

    One call may have its weights staged in scratch and another in flash, which is `const`.
    """
    names, declarations = iter(calls[0].names), []
    for passed in zip(*(call.arguments for call in calls), strict=True):
        constant = (each for each in passed if isinstance(each, Data | Input))
        declarations.append(_parameter(next(constant, passed[0]), names))
    repeats, seen = Counter(declarations), Counter[str]()
    for index, declaration in enumerate(declarations):
        if repeats[declaration] > 1:
            declarations[index] += f"_{seen[declaration]}"
            seen[declaration] += 1
    return declarations


def _parameter(argument: Argument, integer_names: Iterator[str]) -> str:
    match argument:
        case Input():
            return "const void *input"
        case Output():
            return "void *output"
        case Scratch():
            return "void *scratch"
        case Data():
            return f"const void *{argument.label}"
        case Struct():
            return "const void *arguments"
    return f"int32_t {next(integer_names, 'count')}"


def _number(value: int) -> str:
    """C has no literal for the lowest value of a type."""
    return f"({value + 1} - 1)" if value in (-(2**31), -(2**63)) else str(value)


def _integer(value: int) -> str:
    return f"{value:#x}u" if 2**31 <= value < 2**32 else _number(int(value))


def _wrapped(opening: str, items: Sequence[str], closing: str) -> list[str]:
    """A call or a prototype, broken between its items."""
    lines = [opening]
    for index, item in enumerate(items):
        text = item + ("," if index + 1 < len(items) else "")
        if index and len(lines[-1]) + len(text) >= _WIDTH - len(closing):
            lines.append(_INDENT + text)
        else:
            lines[-1] += f" {text}" if index else text
    lines[-1] += closing
    return lines
