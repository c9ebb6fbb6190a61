"""The child process of `runner`: builds the Vulkan pipelines once, and runs every sample.

It works as `smidgen.arm.child_runner` describes, in a folder with `model.vgf` and `template.json`.
It imports neither torch nor Smidgen, so that it starts quickly.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what the libraries print is no answer
    description = json.loads(Path("template.json").read_text(encoding="utf-8"))
    (command,) = (entry["dispatch_graph"] for entry in description["commands"])
    # The VGF holds its shaders, and the data comes from memory instead of files.
    command.pop("shader_substitutions", None)
    description["resources"] = [
        entry for entry in description["resources"] if "shader" not in entry
    ]
    ports: dict[str, tuple[str, dict[str, Any]]] = {}
    for entry in description["resources"]:
        ((kind, resource),) = entry.items()
        if kind != "graph":
            resource.pop("src", None)
            resource.pop("dst", None)
            ports[resource["uid"]] = kind, resource
    Path("scenario.json").write_text(json.dumps(description), encoding="utf-8")
    scenario = importlib.import_module("scenario_runner_py").load_scenario("scenario.json")

    inputs, outputs = [], []
    for binding in command["bindings"]:
        kind, resource = ports[binding["resource_ref"]]
        handle = getattr(scenario, f"get_{kind}_id")(resource["uid"])
        if resource["uid"].startswith("input"):
            # The converter drops unused inputs, but binds each of the others at its own index.
            inputs.append((handle, binding["id"], resource.get("dims", [-1])))
        else:
            outputs.append(handle)
    for call, line in enumerate(sys.stdin):
        with np.load("inputs.npz") as arrays:
            given = [arrays[key] for key in arrays.files]
        results = []
        for index in range(int(line)):
            for handle, position, shape in inputs:
                scenario.upload(handle, given[position][index].reshape(shape))
            scenario.run()
            results.append([scenario.download(handle).ravel().view(np.uint8) for handle in outputs])
            if call == index == 0:
                _check_written(scenario, outputs)
        np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))
        answers.write(b"\n")


def _check_written(scenario: Any, outputs: list[Any]) -> None:
    """Spoil the outputs and run again: the emulation layer is known to skip some silently."""
    first = [scenario.download(handle) for handle in outputs]
    for handle, data in zip(outputs, first, strict=True):
        scenario.upload(handle, (~data.view(np.uint8)).view(data.dtype))
    scenario.run()
    for index, (handle, data) in enumerate(zip(outputs, first, strict=True)):
        if (scenario.download(handle).view(np.uint8) == ~data.view(np.uint8)).all():
            raise RuntimeError(f"nothing writes output {index}")


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:
        sys.exit(str(error))
