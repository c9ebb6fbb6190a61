"""The built-in passes of the Arm backend's two pipelines. Each can anchor an insertion."""

from __future__ import annotations

from torch.fx.passes.infra.pass_base import PassBase

from smidgen import passes


def annotation_pipeline() -> list[PassBase]:
    """For the float ATen graph. All backends share it, so that all quantize alike."""
    return passes.annotation_passes()


def lowering_pipeline() -> list[PassBase]:
    """For the typed graph. Rewrites that depend on an NPU's limits belong to the TOSA lowering."""
    return [
        passes.FoldConstantsPass(),
        *passes.layout_passes(),
        passes.FoldPadIntoConvPass(),
        passes.DecomposeHardswishPass(),
        passes.ActivationFusionPass(),
        passes.QuantizedClampActivationPass(),
        passes.DecomposeMeanPass(),
        passes.SimplifyLayoutPass(),
        passes.RemoveConstantChannelsPass(),
    ]
