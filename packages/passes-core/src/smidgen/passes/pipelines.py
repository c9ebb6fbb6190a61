"""The runs of passes that both backends share."""

from __future__ import annotations

from torch.fx.passes.infra.pass_base import PassBase

from smidgen.passes.batch_norm import FoldBatchNormPass
from smidgen.passes.hardswish import ClampHardswishPass
from smidgen.passes.layout.cascade import FuseCascadedTransposeOrPermuteOps
from smidgen.passes.layout.postpone import PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView
from smidgen.passes.layout.regions import RemovePermutesAroundElementwiseOps
from smidgen.passes.layout.simplify import SimplifyLayoutPass


def annotation_passes() -> list[PassBase]:
    """The passes for a float ATen graph, before it is annotated for quantization."""
    return [FoldBatchNormPass(), ClampHardswishPass()]


def layout_passes() -> list[PassBase]:
    """The passes that remove a typed graph's permutes."""
    return [
        FuseCascadedTransposeOrPermuteOps(),
        PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView(),
        RemovePermutesAroundElementwiseOps(),
        SimplifyLayoutPass(),
    ]
