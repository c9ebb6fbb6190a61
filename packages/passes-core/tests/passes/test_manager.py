"""The pass manager verifies, blames and dumps."""

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.ir import (
    Builder,
    PassError,
    SmidgenError,
    TensorType,
    TypedGraph,
    UnsupportedError,
    ops,
)
from smidgen.passes import (
    ActivationFusionPass,
    DecomposeHardswishPass,
    DecomposeMeanPass,
    FuseCascadedTransposeOrPermuteOps,
    PassManager,
)
from smidgen_testing.graphs import SIGNED, linear, operators, rewritten


def typed():
    b = Builder()
    x = linear(b, b.input("x", TensorType.of((1, 4), SIGNED)), 3)
    return b.finish(b.add(ops.Hardswish(SIGNED), b.add(ops.Clamp(0.0, quant=SIGNED), x)))


def exported():
    return torch.export.export(
        nn.Sequential(nn.Linear(4, 3), nn.Hardswish()), (torch.randn(1, 4),)
    ).module()


class Edit(PassBase):
    def __init__(self, edit):
        self.edit = edit

    def call(self, graph_module):
        return self.edit(graph_module) or PassResult(graph_module, True)


def last(graph_module):
    return graph_module.graph.output_node().all_input_nodes[0]


def retarget(target):
    return lambda graph_module: setattr(last(graph_module), "target", target)


@pytest.mark.parametrize(
    ("graph", "edit", "message"),
    [
        (typed, retarget(ops.Reshape((3,))), "left a broken graph: it computes"),
        (typed, retarget(torch.ops.aten.relu.default), "not a typed op"),
        (typed, lambda _: 1 / 0, "failed: ZeroDivisionError"),
        (typed, lambda _: PassResult(exported(), True), "given a TypedGraph and returned"),
        (exported, retarget(torch.ops.aten.t.default), r"output 0 has shape \(3, 1\)"),
        (exported, retarget(torch.ops.aten.mm.default), "cannot run on its inputs"),
        (
            exported,
            lambda gm: last(gm).args[0].prepend(last(gm)),
            "used before it has been defined",
        ),
    ],
)
def test_a_faulty_pass_is_named(graph, edit, message):
    with pytest.raises(PassError, match=f"pass Edit .*{message}"):
        PassManager([Edit(lambda _: None), Edit(edit)])(graph())


def test_a_refusal_is_no_fault_of_the_pass():
    def refuse(_):
        raise UnsupportedError("too large")

    with pytest.raises(UnsupportedError, match=r"^too large$"):
        PassManager([Edit(refuse)])(typed())


def test_changed_graphs_are_dumped_and_numbered_across_managers(tmp_path):
    folder = tmp_path / "new" / "passes"
    graph = typed()
    assert PassManager([DecomposeMeanPass(), ActivationFusionPass()], dump_dir=folder)(
        graph
    ).modified
    PassManager([DecomposeHardswishPass()], dump_dir=folder)(graph)
    files = sorted(folder.iterdir())
    assert [f.name for f in files] == [
        "001-ActivationFusionPass.txt",
        "002-DecomposeHardswishPass.txt",
    ]
    assert files[1].read_text() == f"{graph}\n"
    with pytest.raises(SmidgenError, match="cannot write"):
        PassManager([ActivationFusionPass()], dump_dir=files[0])(typed())


def test_a_typed_pass_imports_an_exported_graph():
    graph = PassManager([DecomposeHardswishPass()])(exported()).graph_module
    assert isinstance(graph, TypedGraph) and operators(graph) == {"Linear": 1, "Table": 1}


def test_a_typed_pass_enters_loops_without_changing_other_copies():
    step, body, b = TensorType.of((1, 4), SIGNED), Builder(), Builder()
    total = body.add(ops.Add(quant=SIGNED), body.input("x", step), body.input("h", step))
    scan = ops.Scan(body.finish(body.add(ops.Clamp(0.0, quant=SIGNED), total)))
    results = b.add(scan, b.input("xs", step.with_shape((5, 4))), b.input("h", step))
    graph = rewritten(b.finish(b.add(ops.Item(0), results)), ActivationFusionPass())
    assert operators(graph.ops(ops.Scan)[0][1].body) == {"Add": 1}
    assert operators(scan.body) == {"Add": 1, "Clamp": 1}


def test_rewrites_that_undo_each_other_end():
    class Restless(FuseCascadedTransposeOrPermuteOps):
        def sweep(self, dialect):
            return True

    module = torch.export.export(torch.nn.ReLU(), (torch.zeros(2),)).module()
    with pytest.raises(PassError, match=r"Restless.*never end"):
        PassManager([Restless()])(module)
