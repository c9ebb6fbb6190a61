"""A custom activation on an Ethos-U: keep the op whole, quantize it, and rewrite it to a table.

Run it with `python examples/custom_activation.py`. It needs `smidgen-arm-backend[ethos-u]`.
"""

import torch
from torch import Tensor, nn

from smidgen import arm
from smidgen.ir import Builder, TypedGraph, operands, ops, replace_node, type_of
from smidgen.ir.ops.table import table
from smidgen.passes import FoldConstantsPass, TypedPass
from smidgen.quantizer import get_symmetric_quantization_config


@torch.library.custom_op("example::soft_clip", mutates_args=())
def soft_clip(x: Tensor, limit: float) -> Tensor:
    """Like `x` near zero, and never beyond `limit`."""
    return limit * torch.tanh(x / limit)


@soft_clip.register_fake
def _(x: Tensor, limit: float) -> Tensor:
    return torch.empty_like(x)


class SoftClipToTable(TypedPass):
    """Replaces each `soft_clip` by one lookup table, which every Ethos-U has."""

    def rewrite(self, graph: TypedGraph) -> bool:
        modified = False
        for node, op in graph.ops(ops.Custom):
            if op.overload == torch.ops.example.soft_clip.default:
                limit = op.argument("limit")
                steps = [
                    ops.Step("affine", (1 / limit, 0.0)),
                    ops.Step("tanh"),
                    ops.Step("affine", (limit, 0.0)),
                ]
                with Builder.before(node) as b:
                    result = table(b, operands(node)[0], steps, type_of(node).quant)
                replace_node(node, result)
                modified = True
        return modified


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.second = nn.Conv2d(8, 4, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(soft_clip(self.first(x), 0.75))


def compile_model(model: nn.Module, samples: Tensor, target: str = "ethos-u55-128") -> arm.ArmBuild:
    spec = arm.EthosUCompileSpec(target)
    partitioner = arm.EthosUPartitioner(spec)
    partitioner.register_custom_partition_op(soft_clip)
    quantizer = arm.EthosUQuantizer(spec)
    quantizer.set_custom_op(soft_clip, get_symmetric_quantization_config())
    # First in the lowering pipeline, so that the permute passes see an elementwise table.
    with arm.register_pass_insertions_before(FoldConstantsPass, [SoftClipToTable]):
        return arm.compile(
            model,
            (samples[:1],),
            calibration=[samples],
            quantizer=quantizer,
            partitioner=partitioner,
            channels_last=True,
        )


def main() -> None:
    torch.manual_seed(0)
    model, samples = Model().eval(), torch.randn(32, 3, 16, 16)
    build = compile_model(model, samples)
    print(build.report)
    with torch.no_grad():
        error = (build.run(samples[:1], on="tosa") - model(samples[:1])).abs().max()
    print(f"Largest difference between the TOSA reference model and PyTorch: {error:.4f}")


if __name__ == "__main__":
    main()
