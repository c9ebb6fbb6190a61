"""BatchNorms into the layers before them."""

from __future__ import annotations

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten.batch_norm import fold_batch_norms


class FoldBatchNormPass(PassBase):
    """Folds each eval-mode BatchNorm of a float ATen graph into its producer's parameters.

    The producer must have no other user, and its channels must be the normalized axis. It gets
    new parameters, so a layer that shares the old ones is not affected.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, fold_batch_norms(graph_module))
