"""The child process of `runner`: builds the Vulkan pipelines once, and runs every sample.

It works in a folder with `model.vgf`, `template.json` and `inputs.npz`, and writes each output's
bytes to `outputs.npz`. It imports neither torch nor Smidgen, so that it starts quickly.
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(count: int) -> None:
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

    with np.load("inputs.npz") as arrays:
        given = [arrays[key] for key in arrays.files]
    inputs, outputs = [], []
    for binding in command["bindings"]:
        kind, resource = ports[binding["resource_ref"]]
        handle = getattr(scenario, f"get_{kind}_id")(resource["uid"])
        if resource["uid"].startswith("input"):
            # The converter drops unused inputs, but binds each of the others at its own index.
            data = given[binding["id"]].reshape(count, *resource.get("dims", [-1]))
            inputs.append((handle, data.view(np.int8) if data.dtype == np.uint8 else data))
        else:
            outputs.append(handle)
    results = []
    for index in range(count):
        for handle, data in inputs:
            scenario.upload(handle, data[index])
        scenario.run()
        results.append([scenario.download(handle).ravel().view(np.uint8) for handle in outputs])
    np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
