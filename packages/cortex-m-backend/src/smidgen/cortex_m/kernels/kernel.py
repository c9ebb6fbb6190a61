"""The contract between the compiler and the kernel families.

A family is a function `candidates(layer)` that yields `Offer`s: each kernel that could be the best
for some balance of cycles, RAM and flash, or else why it has none. It does not choose. The search
prices the candidates from their code, and packs the weights of the winner alone.

A `Kernel` is a list of calls with symbolic arguments; the compiler places the buffers, writes each
distinct routine and constant once, and turns the calls into the body of `<name>_run`.

A family needs to know nothing of layers that run row by row. It is then asked for an ordinary
layer that is a few rows high and has no padding above or below, and that one kernel runs each band.

What a kernel may assume:

- Inputs, output and scratch start on a multiple of `Kernel.alignment`, and are dense.
- Scratch overlaps nothing else and holds garbage.
- Two inputs may be the same buffer. An input may be in flash, so inputs are never written.

What it must keep to:

- It writes only the exact bytes of its output and its scratch.
- It reads only its inputs, output, scratch and data, and `Kernel.overread` bytes after each.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from smidgen.cortex_m.targets import Target
from smidgen.ir import Op, TensorType
from smidgen.ir.types import dtype_name

if TYPE_CHECKING:
    from smidgen.cortex_m.assembler import Routine

_F = TypeVar("_F")


@dataclass(frozen=True)
class Layer:
    """One node, as a kernel family sees it.

    Attributes:
        zero_share: The share of its first input that samples showed to be at the zero point.
            With None, no kernel may skip zeros.
        ram_for_constants: A kernel whose constants fit these bytes keeps them in initialized RAM.
            Families need not care.
    """

    op: Op
    inputs: tuple[TensorType, ...]
    output: TensorType
    target: Target
    zero_share: float | None = None
    ram_for_constants: int = 0

    @property
    def gives_signed_codes(self) -> bool:
        """Whether it turns codes into int8 or int16 ones. Few tuned kernels can give uint8."""
        quantized = all(x.quant for x in (*self.inputs, self.output))
        return quantized and self.output.dtype in (torch.int8, torch.int16)


@dataclass(frozen=True)
class Input:
    """The address of an input plus `offset` bytes, and `stride` more per turn of a `Loop`."""

    index: int = 0
    offset: int = 0
    stride: int = 0


@dataclass(frozen=True)
class Output:
    """The address of the output, with `offset` and `stride` as for `Input`.

    `index` is for an op with several results.
    """

    offset: int = 0
    stride: int = 0
    index: int = 0


@dataclass(frozen=True)
class Scratch:
    """The address of the kernel's scratch, with `offset` and `stride` as for `Input`."""

    offset: int = 0
    stride: int = 0


@dataclass(frozen=True, eq=False)
class Unpacked:
    """Bytes whose number is known, and that are worked out only if their kernel is chosen."""

    nbytes: int
    pack: Callable[[], bytes | Tensor]

    def __len__(self) -> int:
        return self.nbytes

    def __bytes__(self) -> bytes:
        return self._packed

    @cached_property
    def _packed(self) -> bytes:
        packed = self.pack()
        content = packed if isinstance(packed, bytes) else _little_endian(packed)
        assert len(content) == self.nbytes, f"{len(content)} bytes packed, not {self.nbytes}"
        return content


def _little_endian(tensor: Tensor) -> bytes:
    array = tensor.contiguous().numpy()
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


@dataclass(frozen=True)
class Data:
    """The address of a constant in flash, with `offset` and `stride` as for `Input`.

    Attributes:
        content: Its bytes, little-endian. Equal contents are stored once.
        label: A C identifier that says what it is, such as `weights`.
        element: The C type of its elements.
        in_ram: The compiler has moved it to initialized RAM.
    """

    content: bytes | Unpacked = field(repr=False)
    label: str = "data"
    alignment: int = 4
    element: str = "uint8_t"
    offset: int = 0
    stride: int = 0
    in_ram: bool = False

    @classmethod
    def of(cls, tensor: Tensor, label: str = "data", alignment: int = 4) -> Data:
        """An array of a tensor's elements in row-major order."""
        element = "float" if tensor.is_floating_point() else f"{dtype_name(tensor.dtype)}_t"
        return cls(_little_endian(tensor), label, max(alignment, tensor.element_size()), element)


@dataclass(frozen=True, init=False)
class Struct:
    """The address of a constant C struct, for a `CFunction` whose source defines `type_name`.

    A field is a number, a `Data` (a pointer to its element type), None (a null pointer), a sequence
    (an array) or a nested `Struct` (held by value). Fields that are left out are zero.
    """

    type_name: str
    fields: tuple[tuple[str, Field], ...]

    def __init__(self, type_name: str, fields: Mapping[str, Field]) -> None:
        frozen = tuple((name, _frozen(value)) for name, value in fields.items())
        object.__setattr__(self, "type_name", type_name)
        object.__setattr__(self, "fields", frozen)


Field: TypeAlias = "int | float | Data | Struct | Sequence[Field] | None"
Argument: TypeAlias = Input | Output | Scratch | Data | Struct | int


def _frozen(value: Field) -> Field:
    return tuple(map(_frozen, value)) if isinstance(value, Sequence) else value


@dataclass(frozen=True)
class CFunction:
    """A `static` function in a C99 file. Pointers reach it as `void *` or `const void *`.

    The compiler follows the file's `#include "..."` lines and copies only the top-level
    definitions that the function needs.
    """

    name: str
    source: Path


@dataclass(frozen=True)
class Work:
    """What running something takes, without wait states.

    Attributes:
        constant_bytes: How many it loads from its `Data`, each as often as it is loaded.
        constant_loads: The reads of the bus that this takes, of a word at most or of a vector.
    """

    cycles: float = 0.0
    instructions: float = 0.0
    constant_bytes: float = 0.0
    constant_loads: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(
            self.cycles + other.cycles,
            self.instructions + other.instructions,
            self.constant_bytes + other.constant_bytes,
            self.constant_loads + other.constant_loads,
        )

    def __mul__(self, runs: float) -> Work:
        return Work(
            self.cycles * runs,
            self.instructions * runs,
            self.constant_bytes * runs,
            self.constant_loads * runs,
        )


@dataclass(frozen=True)
class Call:
    """One call under the standard calling convention, with any number of arguments.

    Attributes:
        checked: The function returns an int, and a negative one ends the run with that status.
        counts: For a routine, this call's values of the counts that its loops and branches name.
        worst_counts: If `counts` hold for the samples only, those of the input that takes longest.
        work: For a C function, whose code is not known, what this call takes on the target. For a
            routine, the stalls that its code does not show, such as those of unaligned loads.
        worst_work: If a C function's `work` is for typical inputs only, the most for any.
        names: What its integer arguments are, in order, for a routine's prototype.
        without_fpu: For a routine that needs the FPU, the C function that stands in for it in a
            build with soft floats, and the parameters which that takes ahead of `arguments`.
    """

    function: Routine | CFunction
    arguments: tuple[Argument, ...]
    checked: bool = False
    counts: Mapping[str, float] = field(default_factory=dict, compare=False)
    work: Work = field(default=Work(), compare=False)
    names: tuple[str, ...] = ()
    without_fpu: tuple[CFunction, Struct] | None = None
    worst_counts: Mapping[str, float] | None = field(default=None, compare=False)
    worst_work: Work | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Loop:
    """`calls` repeated `count` times, as over a batch or over groups. Addresses move by strides."""

    count: int
    calls: tuple[Call, ...]


@dataclass(frozen=True)
class DueTest(Loop):
    """A row group's test, in each of `count` turns, of whether a call is due. It is only priced."""

    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """How one layer runs.

    Attributes:
        name: What the report shows, such as `helium pointwise`.
        leads: Per input, how far ahead the output must start to overlap it: the two may share
            bytes if `output <= input - lead`. 0 allows running in place; None, or no entry,
            forbids any overlap. The lead covers all of the kernel's calls.
        overread: How many bytes, at most 15, it may read past the end of a buffer or a `Data`.
        alignment: Of its inputs, outputs and scratch in the arena; at most 32.
        in_place: Whatever `leads` says, the output may start exactly where the first input does.
        block_bytes: How many bytes of its constants it goes over repeatedly before it moves on to
            the next ones. If they fit a chip's cache, each is fetched once. None means all.
    """

    name: str
    calls: tuple[Call | Loop, ...]
    scratch_bytes: int = 0
    leads: tuple[int | None, ...] = ()
    overread: int = 0
    alignment: int = 4
    in_place: bool = False
    block_bytes: int | None = None

    @property
    def family(self) -> str:
        """The first word of its name, such as `helium` or `portable`."""
        return self.name.split()[0]

    @property
    def without_single_turns(self) -> list[Call | Loop]:
        """Its calls and loops, with each loop that runs once replaced by its calls."""
        items: list[Call | Loop] = []
        for item in self.calls:
            items += item.calls if isinstance(item, Loop) and item.count == 1 else [item]
        return items

    @property
    def flat_calls(self) -> list[Call]:
        """Its calls, with those in loops."""
        groups = (item.calls if isinstance(item, Loop) else [item] for item in self.calls)
        return [call for group in groups for call in group]

    def with_calls(self, change: Callable[[Call], Call]) -> Kernel:
        """The kernel with `change` applied to every call."""
        calls = (
            change(item)
            if isinstance(item, Call)
            else replace(item, calls=tuple(map(change, item.calls)))
            for item in self.calls
        )
        return replace(self, calls=tuple(calls))

    def with_arguments(self, change: Callable[[Argument], Argument]) -> Kernel:
        """The kernel with `change` applied to every argument of every call."""
        return self.with_calls(
            lambda call: replace(call, arguments=tuple(map(change, call.arguments)))
        )

    def with_data(self, change: Callable[[Data], Data]) -> Kernel:
        """The kernel with `change` applied to every constant array, in structs too."""
        return self.with_arguments(lambda argument: _with_data(argument, change))

    def packed(self) -> Kernel:
        """The kernel with the bytes of all of its constants worked out."""
        return self.with_data(lambda data: replace(data, content=bytes(data.content)))


def _with_data(value: _F, change: Callable[[Data], Data]) -> _F:
    changed: Any = value
    if isinstance(value, Data):
        changed = change(value)
    elif isinstance(value, Struct):
        fields = {name: _with_data(each, change) for name, each in value.fields}
        changed = Struct(value.type_name, fields)
    elif isinstance(value, tuple):
        changed = tuple(_with_data(each, change) for each in value)
    return cast(_F, changed)


@dataclass(frozen=True)
class Declined:
    """Why a family has no kernel for a layer. The report shows it if the layer falls to C.

    Attributes:
        reason: A clause in the user's terms, such as `its sums could overflow 32 bits`.
    """

    reason: str


OVERFLOW = Declined("its sums could overflow 32 bits")

Offer: TypeAlias = Kernel | Declined


@dataclass(frozen=True, eq=False)
class SelfCompiling(Op):
    """An op that brings its own kernel, such as a partition that an NPU runs.

    It is planned into the arena like any other. With several results, `Layer.output` is the first.
    """

    def kernel(self, layer: Layer) -> Kernel:
        """The kernel for every core, and for a PC."""
        raise NotImplementedError
