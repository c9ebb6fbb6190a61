"""A loop over the regions of an axis, within each of which the same taps fall inside the input.

Padding is never read or multiplied. What differs between regions comes from a table in flash, so
one copy of the code serves them all, and what does not differ is a constant in the code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from smidgen.cortex_m.assembler import LR, Mem, Reg, Thumb2Assembler

SPARE = Reg(7, "spare")


@dataclass(frozen=True)
class PerRegion:
    """A number for each region. If they differ, `slot` holds the current region's."""

    values: tuple[int, ...]
    slot: Mem | None

    @property
    def current(self) -> int | Mem:
        return self.slot or self.values[0]

    def mean(self, weights: PerRegion) -> float:
        """Its mean over all runs, if each region runs `weights` times."""
        return fmean(self.values, weights.values)

    def add_to(self, asm: Thumb2Assembler, targets: Sequence[Reg], factor: int = 1) -> None:
        """Add `factor` times the current number to registers. It uses lr and `SPARE`."""
        if self.slot is None:
            for target in targets:
                asm.add_constant(target, target, self.values[0] * factor)
            return
        asm.ldr(SPARE, self.slot)
        if factor.bit_count() > 1:
            asm.constant(LR, factor)
        for target in targets:
            if factor.bit_count() > 1:
                asm.mla(target, SPARE, LR, target)
            else:
                asm.add(target, target, SPARE.lsl(factor.bit_length() - 1) if factor > 1 else SPARE)

    @contextmanager
    def repeat(self, asm: Thumb2Assembler) -> Iterator[None]:
        """Run the block so many times, which may be none in some regions. It counts in `slot`."""
        if self.slot is None:
            with asm.loop(asm.local(), self.values[0], spare=SPARE):
                yield
            return
        runs, done = [value for value in self.values if value], asm.label("done")
        if 0 in self.values:
            asm.ldr(SPARE, self.slot)
            asm.cmp(SPARE, 0)
            asm.branch(done, "eq", taken=1 - len(runs) / len(self.values))
        with asm.loop(self.slot, spare=SPARE, turns=fmean(runs)):
            yield
        asm.place(done)


class RegionTable:
    """The numbers of one axis. Declare them all with `column`, and then `loop`."""

    def __init__(self, asm: Thumb2Assembler, regions: int) -> None:
        self._asm, self._regions = asm, regions
        self._varying: list[PerRegion] = []

    def column(self, values: Sequence[int]) -> PerRegion:
        number = PerRegion(tuple(values), self._asm.local() if len(set(values)) > 1 else None)
        if number.slot:
            self._varying.append(number)
        return number

    @property
    def words(self) -> list[int]:
        """The table, region by region."""
        return [each.values[region] for region in range(self._regions) for each in self._varying]

    @contextmanager
    def loop(self, table: Mem, first_word: int) -> Iterator[None]:
        """Run the block once for each region. `table` holds the address of the words."""
        asm = self._asm
        if self._regions == 1:
            yield
            return
        next_entry = asm.local()
        asm.ldr(SPARE, table)
        asm.add_constant(SPARE, SPARE, 4 * first_word)
        asm.str_(SPARE, next_entry)
        with asm.loop(asm.local(), self._regions, spare=SPARE):
            asm.ldr(SPARE, next_entry)
            for number in self._varying:
                assert number.slot
                asm.ldr(LR, SPARE.post(4))
                asm.str_(LR, number.slot)
            asm.str_(SPARE, next_entry)
            yield
