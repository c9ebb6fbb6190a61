"""The one search that chooses kernels, fusions and row groups, under both budgets.

- `segments` lists the ways to run each stretch of the model's steps, with what each way costs.
- `levels` finds the cheapest sequence of segments that stays under a cap on RAM.
- `balance` trades cycles for flash among the kernels of such a sequence.
- `search` tries caps and prices, places the most promising drafts in an arena, and keeps the best.
"""

from smidgen.cortex_m.schedule.search import Schedule, find_schedule

__all__ = ["Schedule", "find_schedule"]
