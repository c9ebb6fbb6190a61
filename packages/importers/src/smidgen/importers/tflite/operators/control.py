"""Branches and loops, which are unrolled."""

from __future__ import annotations

from torch import Tensor

from smidgen.importers.network import Network
from smidgen.importers.recorder import known
from smidgen.importers.refusals import require_few_steps
from smidgen.importers.shared.control import choose
from smidgen.importers.table import Table
from smidgen.importers.walk import Place

table = Table()


@table.add("IF")
def _if(condition: Tensor, *inputs: Tensor, then: Network, at: Place) -> tuple[Tensor, ...]:
    otherwise = at.layer.attributes["else"]
    if at.layer.assigns:  # a select would not undo what the other branch writes
        known(condition, "branch, which writes to a variable")
    return choose(condition, lambda: at.run(then, inputs), lambda: at.run(otherwise, inputs))


@table.add("WHILE")
def _while(*values: Tensor, cond: Network, body: Network, at: Place) -> tuple[Tensor, ...]:
    rounds = 0
    while bool(known(at.run(cond, values)[0], "number of rounds")):
        rounds += 1
        require_few_steps(rounds)
        values = at.run(body, values)
    return values
