"""Runs passes in order, and checks the graph after each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten.values import Snapshot
from smidgen.errors import GraphError, PassError, SmidgenError
from smidgen.ir import TypedGraph, verify


class PassManager:
    """Runs `passes` on an ATen or a typed graph, which they edit in place.

    The graph is verified after every pass. A pass that fails or breaks it is named in a
    `PassError`; a pass's own refusal of a layer is raised as it is.

    Args:
        passes: Any `torch.fx` passes.
        dump_dir: A folder that gets the graph's text after each pass that changed it. The files'
            numbers go on from those already there.
    """

    def __init__(
        self, passes: Iterable[PassBase], *, dump_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self.passes = list(passes)
        self.dump_dir = None if dump_dir is None else Path(dump_dir)

    def __call__(self, graph_module: GraphModule) -> PassResult:
        if isinstance(graph_module, TypedGraph):
            verify(graph_module)  # or the first pass would take the blame
        modified = False
        text = _text(graph_module) if self.dump_dir else ""
        for step in self.passes:
            graph_module, changed = _run(step, graph_module)
            modified |= changed
            if self.dump_dir and text != (text := _text(graph_module)):
                _dump(self.dump_dir, _name(step), text)
        return PassResult(graph_module, modified)


def _run(step: PassBase, source: GraphModule) -> tuple[GraphModule, bool]:
    before = None if isinstance(source, TypedGraph) else Snapshot(source)
    with _blaming(step, "failed", GraphError):
        result = step(source)
        graph, modified = (source, True) if result is None else result
    with _blaming(step, "left a broken graph", SmidgenError):
        if isinstance(graph, TypedGraph):
            verify(graph)
        elif before is not None and isinstance(graph, GraphModule):
            before.verify(graph)
        else:
            raise GraphError(
                f"it was given a {type(source).__name__} and returned a {type(graph).__name__}",
                "edit the graph in place and return PassResult(graph_module, modified)",
            )
    return graph, bool(modified)


@contextmanager
def _blaming(step: PassBase, verb: str, faults: type[SmidgenError]) -> Iterator[None]:
    """Turn `faults`, and errors that are not ours, into a `PassError`."""
    try:
        yield
    except faults as error:
        cause = f"pass {_name(step)} {verb}: {error.cause}"
        raise PassError(cause, error.remedy or "fix or remove the pass", error.origin) from error
    except SmidgenError:
        raise
    except Exception as error:
        cause = f"pass {_name(step)} {verb}: {type(error).__name__}: {error}"
        raise PassError(cause, "fix or remove the pass") from error


def _name(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _text(graph_module: GraphModule) -> str:
    if isinstance(graph_module, TypedGraph):
        return str(graph_module)
    return str(graph_module.print_readable(print_output=False))


def _dump(folder: Path, name: str, text: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [re.match(r"(\d+)-", path.name) for path in folder.glob("*.txt")]
        number = max((int(match[1]) for match in taken if match), default=0) + 1
        stem = re.sub(r"\W", "_", name)
        (folder / f"{number:03}-{stem}.txt").write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise SmidgenError(
            f"cannot write the passes' graphs to {folder}: {error.strerror}",
            "choose a folder that can be written to",
        ) from error
