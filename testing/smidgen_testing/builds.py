"""Small builds and reports that need no backend, and the command run in this process."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from smidgen.artifacts import (
    Accuracy,
    BufferReport,
    Build,
    LayerAccuracy,
    LayerReport,
    OutputAccuracy,
    Report,
)
from smidgen.cli import main
from smidgen.ir import Builder, Op, Origin, Quant, TensorType, ops


def small_graph(batch=1):
    """A linear layer from 6 to 3 features, and a ReLU."""
    b = Builder(origin=Origin("head.0", "linear", "model.py:3"))
    x = b.input("x", TensorType.of((batch, 6), Quant(0.05, 3)))
    weights = ops.Weights.of(torch.linspace(-1, 1, 18).reshape(3, 6), torch.ones(3), Quant(0.05, 3))
    y = b.add(ops.Linear(weights, quant=Quant(0.1, -5)), x)
    return b.finish(b.add(ops.Clamp(0.0, quant=Quant(0.1, -5)), y))


def build_of(graph, name="net", files=None, kind=Build, **fields):
    layers = tuple(LayerReport.of(node) for node, _ in graph.ops(Op))
    report = Report.of(graph, name=name, target="toy", arena_bytes=12, layers=layers)
    files = {f"{name}.c": b"int x;\n", f"{name}.h": b"/* h */\n"} if files is None else files
    return kind(name=name, graph=graph, report=report, files=files, **fields)


def rich_report(names=("stem", "block.10", "block.9"), snr=35.0):
    """Three layers with every figure, of which the second is costliest."""
    costs = (900, 10_000, 80)
    return Report.of(
        small_graph(),
        name="net",
        target="cortex-m4",
        arena_bytes=4000,
        stack_bytes=96,
        flash_bytes=12_345,
        instructions=sum(costs),
        layers=tuple(
            LayerReport(layer=name, operator="Conv2d", macs=5, kernel="conv", instructions=cost)
            for name, cost in zip(names, costs, strict=True)
        ),
        buffers=(
            BufferReport(name="x", offset=0, size=1000, first_step=-1, last_step=0, kind="input"),
            BufferReport(name=names[0], offset=1000, size=3000, first_step=0, last_step=1),
        ),
        accuracy=Accuracy(
            8,
            (OutputAccuracy("output", snr, 1.0),),
            tuple(LayerAccuracy(name, snr) for name in names),
            culprits=(names[1],) if snr < 20 else (),
            advice="try this:\n  quantizer.set_module_name(...)" if snr < 20 else "",
        ),
    )


def contents(folder):
    """Every file and folder below `folder`, for comparing."""
    paths = sorted(Path(folder).rglob("*"))
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths
    }


@dataclass
class Command:
    """Runs `smidgen` in this process. It takes pytest's `capfd`."""

    capture: object

    def __call__(self, *arguments, status=0):
        self.capture.readouterr()
        found = main([str(argument) for argument in arguments])
        printed = self.capture.readouterr()
        assert found == status, printed
        return printed

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def refusal(self, *arguments):
        """The one message of a run that must exit with 2 and give a remedy."""
        printed = self(*arguments, status=2)
        assert printed.out == ""
        assert printed.err.startswith("Error: ") and "Traceback" not in printed.err
        assert "remedy: " in printed.err
        return printed.err
