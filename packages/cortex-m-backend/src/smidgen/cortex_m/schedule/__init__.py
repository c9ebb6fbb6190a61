"""The one search that chooses kernels, fusions and row groups, under both budgets.

- `segments` lists the ways to run each stretch of the model's steps, with what each way costs.
- `groups` adds the stretches that can run row by row.
- `levels` finds the cheapest sequence of segments that stays under a cap on RAM.
- `balance` trades cycles for flash among the kernels of such a sequence.
- `pool` makes `drafts` of those, for each cap and each price of flash.
- `search` places the most promising drafts in an arena, and keeps the best that fits.
"""

from smidgen.cortex_m.schedule.search import Schedule, find_schedule

__all__ = ["Schedule", "find_schedule"]
