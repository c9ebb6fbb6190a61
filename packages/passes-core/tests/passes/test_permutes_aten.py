"""The three permute passes on exported ATen graphs, against eager PyTorch."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from smidgen.passes import FuseCascadedTransposeOrPermuteOps as Fuse
from smidgen.passes import PassManager
from smidgen.passes import PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView as Postpone
from smidgen.passes import RemovePermutesAroundElementwiseOps as Remove
from smidgen_testing.graphs import Lambda, operators

aten, Q = torch.ops.aten, torch.ops.quantized_decomposed


def L(x):
    return x.permute(0, 2, 3, 1)


def U(x):
    return x.permute(0, 3, 1, 2)


def permutes(module):
    return sum(n for name, n in operators(module).items() if "permute" in name or "transp" in name)


def assert_values_are_right(module, *inputs):
    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if isinstance(result, torch.Tensor) and node.op != "output":
                assert (node.meta["val"].shape, node.meta["val"].dtype) == (
                    result.shape,
                    result.dtype,
                )
            return result

    Checker(module).run(*inputs, enable_io_processing=False)


def optimized(function, shape, *passes, core=False, **parts):
    model, x = Lambda(function, **parts), torch.randn(shape)
    program = torch.export.export(model, (x,))
    module = (program.run_decompositions() if core else program).module(check_guards=False)
    for step in passes or (Fuse(), Postpone(), Remove(), Fuse()):
        assert step(module).graph_module is module
        assert not step(module).modified
    module.graph.lint()
    untouched = x.clone()
    torch.testing.assert_close(module(x), model(untouched.clone()))
    assert torch.equal(x, untouched)
    assert_values_are_right(module, x)
    return module


def residual(_, x):
    y = L(x)
    return U(torch.relu(y * 2 + y.sigmoid()) + y)


def in_place(_, x):
    y = aten.permute_copy(x, (0, 2, 3, 1))
    y += 1
    return U(F.silu(y.relu_(), inplace=True))


def split(_, x):
    first, second = L(x).chunk(2, -1)
    return U(torch.cat([second, first.tanh()], 1))


REGIONS = {
    "lower rank": (lambda m, x: U(L(x) * m.c), (1, 4, 3, 5), (4,)),
    "equal sizes": (lambda m, x: U(L(x) + m.c), (1, 4, 4, 4), (4, 4, 4)),
    "mean": (lambda _, x: U(L(x) - L(x).mean((1, 2), keepdim=True)), (1, 4, 4, 4), ()),
    "every axis": (lambda _, x: U(L(x).mean(dim=None, keepdim=True)), (1, 4, 3, 5), ()),
    "cat": (lambda _, x: U(torch.cat([L(x), L(x).relu()], dim=-1)), (1, 4, 3, 5), ()),
    "pad": (lambda _, x: U(F.pad(L(x), (1, 2, 0, 3), value=0.5)), (1, 4, 3, 5), ()),
    "slice": (lambda _, x: U(L(x)[:, :, 1::2, :-1]), (1, 4, 3, 5), ()),
    "no keepdim": (lambda _, x: L(x).mean(1).permute(0, 2, 1), (1, 4, 3, 5), ()),
    "to a vector": (lambda _, x: L(x).amax((1, 2)), (3, 3, 3, 3), ()),
    "select": (lambda _, x: L(x)[:, 1].transpose(1, 2), (3, 3, 3, 3), ()),
    "softmax": (lambda _, x: U(L(x).softmax(-1).flip(1)), (3, 3, 3, 3), ()),
    "max": (lambda _, x: U(L(x).max(2, keepdim=True).values), (3, 3, 3, 3), ()),
    "where": (lambda m, x: U(torch.where(L(x) > 0, L(x), m.c)), (3, 3, 3, 3), (3, 1)),
    "cast": (lambda _, x: U(L(x).to(torch.float64).contiguous()), (3, 3, 3, 3), ()),
    "repeat": (lambda _, x: U(L(x).repeat(1, 2, 1, 3)), (3, 3, 3, 3), ()),
    "residual": (residual, (1, 4, 3, 5), ()),
    "unit axes only": (residual, (1, 1, 3, 5), ()),
    "in place": (in_place, (1, 4, 3, 5), ()),
    "split": (split, (1, 4, 3, 5), ()),
    "merged axes": (lambda _, x: L(x).flatten(1, 2).relu().transpose(1, 2), (2, 3, 3, 3), ()),
}


@pytest.mark.parametrize("case", REGIONS)
def test_permutes_around_a_region_go(case):
    function, shape, constant = REGIONS[case]
    assert permutes(optimized(function, shape, Remove(), c=torch.randn(constant))) == 0


@pytest.mark.parametrize("case", ["lower rank", "pad", "split", "merged axes"])
def test_a_core_aten_graph_stays_one(case):
    function, shape, constant = REGIONS[case]
    module = optimized(function, shape, core=True, c=torch.randn(constant))
    assert permutes(module) == 0
    assert all(
        torch.Tag.core in getattr(n.target, "tags", [torch.Tag.core]) for n in module.graph.nodes
    )


def test_negative_axes_and_sizes_are_normalised():
    module = optimized(lambda _, x: x.permute(0, 2, 1, -1).view(2, 3, 3), (2, 3, 3, 1), Postpone())
    assert list(operators(module).items()) == [("view", 1), ("permute", 1)]


def test_copy_spellings_are_kept():
    def function(_, x):
        x = aten.view_copy(aten.transpose_copy(x, 0, 1), (1, 12, 3, 8))
        return aten.permute_copy(x, (0, 1, 3, 2))

    assert operators(optimized(function, (3, 12, 8))) == {"view_copy": 1, "permute_copy": 1}


def test_each_user_is_fused_by_itself():
    def function(_, x):
        p = x.permute(0, 2, 1)
        return p.permute(0, 2, 1), p.permute(1, 0, 2), p

    module = optimized(function, (2, 3, 4), Fuse())
    first, second, third = module.graph.output_node().args[0]
    assert first.op == "placeholder" and second.args[0] is third.args[0] is first


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda _, x: x.transpose(1, 2).mT.swapaxes(0, 1).movedim(0, -1), 1),
        (lambda _, x: x.transpose(1, 2).unsqueeze(1).transpose(2, 3), 0),
        (lambda _, x: x.permute(1, 2, 0).contiguous().view(16, 4).t(), 0),
        (lambda _, x: x.transpose(1, 2).reshape(4, 2, 2, 4).permute(1, 0, 3, 2), 1),
    ],
)
def test_chains_become_one_permute_or_none(function, left):
    assert permutes(optimized(function, (4, 4, 4), Fuse())) == left


def test_shapes_without_common_factors_keep_both_permutes():
    module = optimized(lambda _, x: x.permute(1, 0).reshape(4, 6).permute(1, 0), (4, 6))
    assert permutes(module) == 2


def test_a_per_channel_axis_is_remapped():
    def function(m, x):
        limits = (1, -128, 127, torch.int8)
        codes = Q.quantize_per_channel(L(x), m.scales, m.zeros, *limits)
        return U(Q.dequantize_per_channel(codes, m.scales, m.zeros, *limits))

    parts = {"scales": torch.tensor([0.5, 0.1, 0.02]), "zeros": torch.tensor([0, 5, -9])}
    assert permutes(optimized(function, (1, 3, 3, 3), Remove(), **parts)) == 0


def test_a_quantized_constant_is_permuted_at_compile_time():
    def function(m, x):
        return U(L(x) + Q.dequantize_per_tensor(m.c, 0.1, 2, -128, 127, torch.int8))

    codes = torch.randint(-128, 128, (4, 4, 4), dtype=torch.int8)
    assert permutes(optimized(function, (1, 4, 4, 4), Remove(), c=codes)) == 0


def test_nodes_without_values_get_them():
    def function(_, x):
        limits = (0.1, 2, -128, 127, torch.int8)
        return U(Q.dequantize_per_tensor(Q.quantize_per_tensor(L(x), *limits), *limits))

    x = torch.randn(1, 4, 3, 5)
    module = torch.export.export(Lambda(function), (x,)).module(check_guards=False)
    for node in module.graph.nodes:
        if "quantize" in node.name:  # as PT2E's conversion leaves them
            del node.meta["val"]
    assert permutes(Remove()(module).graph_module) == 0
    torch.testing.assert_close(module(x), function(None, x))
    assert_values_are_right(module, x)


def test_outputs_keep_their_layout_and_names_decide_nothing():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("c", torch.randn(5, 4))

        def forward(self, x, b_x):
            inner = (L(x) + L(b_x)) * self.c
            return U(inner.relu()), inner

    model, inputs = Model(), (torch.randn(1, 4, 3, 5), torch.randn(1, 4, 3, 5))
    module = torch.export.export(model, inputs).graph_module  # here the buffer is an input too
    assert Remove()(module).modified
    assert permutes(module) == 2
    others = (torch.randn(1, 4, 3, 5), torch.randn(1, 4, 3, 5))
    torch.testing.assert_close(module(model.c, *others), model(*others))
    assert_values_are_right(module, model.c, *others)


def test_a_change_of_rank_is_no_no_op():
    optimized(lambda _, x: x.expand(1, 3, 4), (3, 4))
    optimized(lambda _, x: x.t().expand(1, 4, 3).transpose(1, 2), (3, 4))
    optimized(lambda _, x: x.t().expand(2, 4, 3).transpose(1, 2), (3, 4))


def test_a_view_still_finds_its_strides():
    def function(_, x):
        return L(x).contiguous().permute(0, 3, 1, 2).permute(0, 2, 3, 1).view(-1)

    assert permutes(optimized(function, (2, 3, 4, 5), Fuse())) == 1


def test_a_rewrite_that_would_move_more_bytes_is_not_made():
    module = optimized(lambda _, x: F.pad(L(x), (0, 8)).relu(), (1, 4, 3, 5), Remove())
    assert next(iter(operators(module))) == "permute"


def test_a_write_that_is_seen_through_a_view_stops_the_passes():
    def function(_, x):
        y = x + 1
        z = U(L(y).relu_())
        return y, z

    assert permutes(optimized(function, (1, 4, 3, 5))) == 2


def test_an_index_into_the_flattened_tensor_keeps_its_layout():
    assert permutes(optimized(lambda _, x: L(x).argmax(), (2, 3, 4, 5))) == 1


def test_extra_permutable_ops():
    @torch.library.custom_op("layout_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    packet = torch.ops.layout_tests.twice
    for extra, left in ((None, 2), ({packet.default}, 0), ([packet], 0)):
        assert permutes(optimized(lambda _, x: U(twice(L(x))), (1, 4, 3, 5), Remove(extra))) == left


def test_dynamic_sizes():
    model = Lambda(lambda m, x: U((L(x) * m.c).relu()).mean(2), c=torch.randn(4))
    dims = {"inputs": ({0: torch.export.Dim("n"), 2: torch.export.Dim("h")},)}
    module = torch.export.export(model, (torch.randn(2, 4, 3, 5),), dynamic_shapes=dims).module()
    PassManager([Fuse(), Postpone(), Remove()])(module)
    assert permutes(module) == 0
    x = torch.randn(5, 4, 7, 5)
    torch.testing.assert_close(pytree.tree_leaves(module(x)), [model(x)])
