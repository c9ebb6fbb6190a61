"""Our BatchNorm fold in the place of torchao's.

`prepare_pt2e` folds before it calls any quantizer, and does so even where the layer's result or
its weights have another user: `y = conv(x); bn(y) + y` comes out wrong without a word. No hook
runs early enough, so its two folding functions are replaced.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from smidgen.aten.batch_norm import fold_batch_norms

_ENTRY_POINTS = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
_FOLDS = ("_fuse_conv_bn_", "_fuse_linear_bn_")


def make_torchao_folding_safe() -> None:
    """For the rest of the process, since a user may hand a quantizer to `prepare_pt2e` any time."""
    for name in _FOLDS:
        setattr(_ENTRY_POINTS, name, fold_batch_norms)


@contextmanager
def folding_safely() -> Iterator[None]:
    """For one call of `prepare_pt2e` that we make ourselves."""
    before = {name: getattr(_ENTRY_POINTS, name) for name in _FOLDS}
    make_torchao_folding_safe()
    try:
        yield
    finally:
        vars(_ENTRY_POINTS).update(before)
