from __future__ import annotations

from smidgen.ir import TypedGraph
from smidgen.passes.base import TypedPass


class RemoveConstantChannelsPass(TypedPass):
    def __init__(self, multiple: int = 1) -> None:
        self.multiple = multiple

    def rewrite(self, graph: TypedGraph) -> bool:
        return False
