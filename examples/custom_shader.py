"""A custom op as a Vulkan compute shader in a VGF, between two ordinary layers.

Run it with `python examples/custom_shader.py`. It needs `smidgen-arm-backend[vgf]` and a Vulkan
driver; docs/vgf.md says how to get one that needs no GPU.
"""

import math

import torch
from torch import Tensor, nn

from smidgen import arm
from smidgen.ir import TypedGraph, ops
from smidgen.passes import FoldConstantsPass, TypedPass


@torch.library.custom_op("example::to_polar", mutates_args=())
def to_polar(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The length and the angle of each vector `(x, y)`. TOSA has no arctangent."""
    return torch.hypot(x, y), torch.atan2(y, x)


@to_polar.register_fake
def _(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


THREADS = 64
SHADER = f"""#version 450
layout(local_size_x = {THREADS}) in;
layout(set = 0, binding = 0) readonly buffer X {{ float x[]; }};
layout(set = 0, binding = 1) readonly buffer Y {{ float y[]; }};
layout(set = 0, binding = 2) writeonly buffer Radius {{ float radius[]; }};
layout(set = 0, binding = 3) writeonly buffer Angle {{ float angle[]; }};

void main() {{
    uint i = gl_GlobalInvocationID.x;
    if (i < x.length()) {{
        radius[i] = length(vec2(x[i], y[i]));
        angle[i] = atan(y[i], x[i]);
    }}
}}
"""


class ToPolarShader(TypedPass):
    """Gives each `to_polar` its shader, with one thread per element."""

    def rewrite(self, graph: TypedGraph) -> bool:
        modified = False
        for node, op in graph.ops(ops.Custom):
            if op.overload == torch.ops.example.to_polar.default:
                workgroups = [math.ceil(op.inputs[0].numel / THREADS)]
                node.target = arm.ComputeShader.of(op, SHADER, workgroups)
                modified = True
        return modified


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gradients = nn.Conv2d(1, 2, 3, padding=1)
        self.head = nn.Conv2d(2, 3, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, y = self.gradients(image).chunk(2, dim=1)
        return self.head(torch.cat(to_polar(x, y), dim=1))


def compile_model(model: nn.Module, *inputs: Tensor) -> arm.ArmBuild:
    partitioner = arm.VgfPartitioner(arm.VgfCompileSpec())
    partitioner.register_custom_partition_op(to_polar)
    with arm.register_pass_insertions_before(FoldConstantsPass, [ToPolarShader]):
        return arm.compile(model, inputs, partitioner=partitioner)  # no calibration: floats


def main() -> None:
    torch.manual_seed(0)
    model, image = Model().eval(), torch.randn(1, 1, 15, 15)
    build = compile_model(model, image)
    with torch.no_grad():
        error = (build.run(image, on="vgf") - model(image)).abs().max()
    print(f"Largest difference between Vulkan and PyTorch: {error:.2g}")


if __name__ == "__main__":
    main()
