"""The one search that chooses kernels, fusions and row groups, under both budgets.

- `segments` lists the ways to run each stretch of the model's steps, with what each way costs.
- `groups` adds the stretches that can run row by row.
- `levels` finds the cheapest sequence of segments that stays under a cap on RAM.
- `balance` trades cycles for flash among the kernels of such a sequence.
- `choices` has a choice of all kernels, before and after it is placed in an arena.
- `front` is the Pareto front of cycles, RAM and flash, which is worked out where it is asked for.
- `search` turns a preset and the budgets into questions to the front.
- `waits`, `rams` and `resident_weights` bring in a chip's memories.
- `totals` and `worst_case` say what a plan costs, and `refusals` why a budget cannot be met.
"""

from smidgen.cortex_m.schedule.search import Schedule, find_schedule

__all__ = ["Schedule", "find_schedule"]
