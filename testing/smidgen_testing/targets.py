"""Comparing builds of one model bit for bit."""

import torch
from torch.utils import _pytree as pytree


def assert_same_bits(samples, *runs):
    """Each `(build, on)` gives what the first build's reference gives."""
    flat = [pytree.tree_leaves(sample) for sample in samples]

    def results(build, on):
        buffers = build.execute([build.graph.encode(sample) for sample in flat], on)
        return [build.graph.decode(outputs) for outputs in buffers]

    first = runs[0][0]
    expected = results(first, "reference")
    for build, on in runs:
        different = {
            port.name
            for wanted, found in zip(expected, results(build, on), strict=True)
            for port, a, b in zip(first.graph.signature.outputs, wanted, found, strict=True)
            if not torch.equal(a, b)
        }
        assert not different, f"{sorted(different)} differ for {build.report.target} on {on}"
