"""A layer's packed weights, as one declared record that gives their size, offsets and bytes.

```python
record = Record(bias=Words(4), taps=Codes(4 * 9), multiplier=Words(4))
asm.ldr(multiplier, weights[record.offset("multiplier", lane)])
weights = record.data(quads, lambda: {"bias": ..., "taps": ..., "multiplier": ...})
```

The code and the constants then cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.kernel import Data, Unpacked
from smidgen.cortex_m.kernels.weights import wrap32

_WORD = 4


def in_each_lane(code: int, width: int) -> int:
    """A word that holds `code` in each lane of `width` bytes."""
    mask = (1 << 8 * width) - 1
    return (code & mask) * (0xFFFFFFFF // mask)


@dataclass(frozen=True)
class Words:
    """Numbers of `width` bytes each. Their higher bits are dropped."""

    count: int
    width: int = _WORD

    @property
    def nbytes(self) -> int:
        return self.width * self.count

    def offset(self, index: int) -> int:
        return self.width * index

    def pack(self, rows: Tensor) -> Tensor:
        low_byte_first = rows.long()[..., None] >> 8 * torch.arange(self.width)
        return low_byte_first.to(torch.int8).flatten(-2)


@dataclass(frozen=True)
class Codes:
    """Weights of a byte each, with zeros after them up to a multiple of `span`."""

    count: int
    span: int = _WORD

    @property
    def nbytes(self) -> int:
        return round_up(self.count, self.span)

    def offset(self, index: int) -> int:
        return index

    def pack(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.pad(rows, (0, self.nbytes - self.count)).to(torch.int8)


@dataclass(frozen=True, init=False)
class Record:
    """Named fields, one after another. A layer's weights are a number of such records."""

    fields: tuple[tuple[str, Words | Codes], ...]

    def __init__(self, **fields: Words | Codes) -> None:
        object.__setattr__(self, "fields", tuple(fields.items()))

    @cached_property
    def _starts(self) -> dict[str, int]:
        starts = accumulate((field.nbytes for _, field in self.fields), initial=0)
        return {name: start for (name, _), start in zip(self.fields, starts, strict=False)}

    @cached_property
    def nbytes(self) -> int:
        return sum(field.nbytes for _, field in self.fields)

    def offset(self, name: str, index: int = 0) -> int:
        """The bytes from the record's start to an element of a field."""
        return self._starts[name] + dict(self.fields)[name].offset(index)

    def pack(self, **contents: Tensor) -> Tensor:
        """The bytes of some records, as int8. Each field is given with a row for each record."""
        rows = (field.pack(contents[name].reshape(-1, field.count)) for name, field in self.fields)
        return torch.cat(list(rows), 1).flatten()

    def data(
        self, count: int, contents: Callable[[], Mapping[str, Tensor]], header: Sequence[int] = ()
    ) -> Data:
        """So many records, after the words of `header`.

        `contents` is called only if their kernel is chosen.
        """
        words = Words(len(header))

        def pack() -> Tensor:
            return torch.cat([words.pack(torch.tensor(header)), self.pack(**contents())])

        return Data(Unpacked(words.nbytes + count * self.nbytes, pack), "weights")


def parameter_words(numbers: Iterable[int]) -> Data:
    """A routine's parameters, as words in flash, modulo `2**32`."""
    return Data.of(wrap32(torch.tensor([*numbers])), "parameters")
