"""The permute passes on random graphs with fan-out, in both dialects."""

import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from smidgen.ir import Builder, TensorType, ops, type_of
from smidgen.ir.ops.slice import narrow
from smidgen.passes import FuseCascadedTransposeOrPermuteOps as Fuse
from smidgen.passes import PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView as Postpone
from smidgen.passes import RemovePermutesAroundElementwiseOps as Remove
from smidgen.passes import SimplifyLayoutPass
from smidgen.passes.layout.axes import is_free
from smidgen.passes.layout.dialect import source_of
from smidgen.passes.layout.exported import AtenDialect
from smidgen.passes.layout.typed import TypedDialect
from smidgen_testing.graphs import SIGNED, conv, linear, rewritten

SHAPES = [(2, 2, 2, 2), (1, 4, 4, 4), (2, 1, 3, 4), (3, 3, 3), (1, 4, 1, 6), (6, 4)]
KINDS = ["permute"] * 5 + ["reshape", "reshape", "unary", "binary", "binary", "constant"]
KINDS += ["cat", "pad", "slice", "reduce", "rows", "rows"]


def another_shape(rng, shape):
    sizes, axis = list(shape), rng.randrange(len(shape))
    choice = rng.choice(["merge", "split", "unit", "reverse"] if len(shape) < 5 else ["merge"])
    if choice == "merge":
        sizes[axis : axis + 2] = [math.prod(sizes[axis : axis + 2])]
    elif choice == "split" and sizes[axis] % 2 == 0:
        sizes[axis : axis + 1] = rng.sample([2, sizes[axis] // 2], 2)
    elif choice == "reverse":
        sizes.reverse()
    else:
        sizes.insert(axis, 1)
    return tuple(sizes)


def grow(rng, first, shape_of, add):
    """Add random nodes to `first`, mostly onto recent values, and return some as outputs."""
    values = [first]
    for _ in range(rng.randint(3, 16)):
        x = rng.choice(values[-rng.choice([1, 1, 3, 20]) :])
        shape, kind = tuple(shape_of(x)), rng.choice(KINDS)
        alike = [y for y in values if len(shape_of(y)) == len(shape)]
        fits = [
            y for y in alike if all(m in (1, n) for m, n in zip(shape_of(y), shape, strict=True))
        ]
        y = rng.choice(fits if kind == "binary" else [y for y in alike if shape_of(y) == shape])
        values.append(add(kind, x, y, shape, rng.randrange(len(shape))))
    return [values[-1], *rng.sample(values, rng.randint(0, 2))]


def typed_graph(rng):
    b = Builder()

    def add(kind, x, y, shape, axis):
        rank = len(shape)
        codes = torch.randint(-128, 128, [rng.choice([1, n]) for n in shape], dtype=torch.int8)
        return {
            "permute": lambda: b.add(ops.Permute(tuple(rng.sample(range(rank), rank))), x),
            "reshape": lambda: b.add(ops.Reshape(another_shape(rng, shape)), x),
            "unary": lambda: b.add(ops.Table((ops.Step("silu"),), SIGNED), x),
            "binary": lambda: b.add(ops.Add(-0.5, quant=SIGNED), x, y),
            "constant": lambda: b.add(ops.Add(quant=SIGNED), x, b.add(ops.Constant(codes, SIGNED))),
            "cat": lambda: b.add(ops.Concat(axis), x, y),
            "pad": lambda: b.add(ops.Pad(tuple((int(i == axis), 0) for i in range(rank)), 1.0), x),
            "slice": lambda: narrow(b, x, {axis: range(0, shape[axis], 2)}),
            "reduce": lambda: b.add(ops.Mean((axis,), quant=SIGNED), x),
            "rows": lambda: (
                (conv if rank == 4 else linear)(b, x, shape[-1])
                if axis
                else b.add(ops.Normalize(1e-5, quant=SIGNED), x)
            ),
        }[kind]()

    first = b.input("x", TensorType.of(rng.choice(SHAPES), SIGNED))
    return b.finish(*grow(rng, first, lambda node: type_of(node).shape, add))


def aten_graph(rng, example):
    def add(kind, x, y, shape, axis):
        rank, negative = len(shape), axis - len(shape)
        constant_shape = [rng.choice([1, n]) for n in shape[axis:]]
        return {
            "permute": lambda: x.permute(rng.sample(range(rank), rank)),
            "reshape": lambda: x.reshape(another_shape(rng, shape)),
            "unary": lambda: rng.choice([torch.tanh, torch.clone, torch.Tensor.contiguous])(x),
            "binary": lambda: x - (y.sum(0) if rng.random() < 0.3 else y),
            "constant": lambda: (
                x * torch.tensor(constants[: math.prod(constant_shape)]).view(constant_shape)
            ),
            "cat": lambda: torch.cat([x, y], negative),
            "pad": lambda: F.pad(x, (0, 0) * axis + (1, 0)),
            "slice": lambda: x.split(2, negative)[-1],
            "reduce": lambda: x.mean(negative, keepdim=rank == 1 or rng.random() < 0.5),
            "rows": lambda: x.tril() if rank > 1 else x.cumsum(0),
        }[kind]()

    constants = torch.randn(4096).tolist()
    traced = make_fx(lambda x: grow(rng, x, lambda value: value.shape, add))(example)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def bytes_moved(dialect):
    moves = [(node, dialect.shape(source_of(node))) for node in dialect.permutes()]
    return sum(dialect.nbytes(n) for n, shape in moves if not is_free(shape, dialect.order(n)))


ORDERS = st.permutations([Fuse, Postpone, Remove])


@settings(max_examples=100)
@given(st.randoms(use_true_random=True), ORDERS)
def test_typed_graphs_keep_their_bits_and_get_no_dearer(rng, passes):
    graph = typed_graph(rng)
    for kind in (*passes, SimplifyLayoutPass):
        before, graph = bytes_moved(TypedDialect(graph)), rewritten(graph, kind())
        assert bytes_moved(TypedDialect(graph)) <= before
        assert not kind()(graph).modified


@given(st.randoms(use_true_random=True), ORDERS)
def test_aten_graphs_keep_their_results_and_get_no_dearer(rng, passes):
    x = torch.randn(rng.choice(SHAPES))
    module = aten_graph(rng, x)
    expected = module(x)
    for kind in passes:
        before = bytes_moved(AtenDialect(module))
        kind()(module)
        module.graph.lint()
        torch.testing.assert_close(module(x), expected, rtol=1e-4, atol=1e-4)
        assert bytes_moved(AtenDialect(module)) <= before
        assert not kind()(module).modified
    outputs = module.graph.output_node().args[0]
    assert [node.meta["val"].shape for node in outputs] == [value.shape for value in expected]
