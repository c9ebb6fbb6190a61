"""The Arm backend's two pipelines."""

from __future__ import annotations

import os

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase

from smidgen import passes
from smidgen.arm.specs import CompileSpec, spec_for
from smidgen.ir import TypedGraph
from smidgen.ir.importing import import_graph


class ArmPassManager:
    """The pipeline before annotation and the one for lowering.

    Args:
        compile_spec: The target.
        remove_constant_channels: Whether to remove channels that are constant for every input.
        dump_dir: A folder that gets the graph's text after each pass that changed it.
    """

    def __init__(
        self,
        compile_spec: CompileSpec | str,
        *,
        remove_constant_channels: bool = True,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.compile_spec = spec_for(compile_spec)
        self.remove_constant_channels = remove_constant_channels
        self.dump_dir = dump_dir

    def transform_for_annotation_pipeline(self, graph_module: GraphModule) -> GraphModule:
        """Prepare a float ATen graph for the quantizer, in place."""
        manager = passes.PassManager(passes.annotation_passes(), dump_dir=self.dump_dir)
        return manager(graph_module).graph_module

    def transform_to_backend_pipeline(self, graph_module: GraphModule) -> TypedGraph:
        """Optimize a graph for lowering. A typed graph is edited in place."""
        manager = passes.PassManager(self._lowering_passes(), dump_dir=self.dump_dir)
        return import_graph(manager(import_graph(graph_module)).graph_module)

    def _lowering_passes(self) -> list[PassBase]:
        return [
            passes.FoldConstantsPass(),
            passes.ActivationFusionPass(),
            *passes.layout_passes(),
            passes.FoldPadIntoConvPass(),
            passes.DecomposeMeanPass(),
            passes.DecomposeHardswishPass(),
            passes.QuantizedClampActivationPass(),
            *([passes.RemoveConstantChannelsPass()] if self.remove_constant_channels else []),
        ]
