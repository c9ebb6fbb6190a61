"""Cuts each channel's weights into spans whose sums provably fit 16 bits.

A paired convolution multiplies a weight by `low + (high << 16)`, two int8 codes at once. Over a
span the products sum to `low sum + (high sum << 16)`, and both sums can be read back exactly as
long as neither can pass 32,767 in magnitude. That depends only on the weights: the worst input is
127 or -128 at each tap, according to the weight's sign.

The kernel reads the weights in order, with a control byte after the first weight of
every other span. The byte is twice an index into `CONTROLS`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

LONGEST = 10
"""The longest span for which one byte can still describe two."""

_LANE_LIMIT = 2**15 - 1
_LENGTHS = range(1, LONGEST + 1)


class Control(NamedTuple):
    """What follows: two spans, one span, or the channel's last span."""

    kind: Literal["two", "one", "last"]
    lengths: tuple[int, ...]


CONTROLS = (
    *(Control("two", lengths) for lengths in product(_LENGTHS, repeat=2)),
    *(Control("one", (length,)) for length in _LENGTHS),
    *(Control("last", (length,)) for length in _LENGTHS),
)
_BYTES = {control: 2 * index for index, control in enumerate(CONTROLS)}


def cut_spans(weights: NDArray[np.int8]) -> list[list[int]]:
    """For each row of weights, the lengths of the fewest spans that are safe for every input."""
    taps = weights.T.astype(np.int32)
    # Per tap and channel: how far it can raise a sum, lower it, and lengthen the span.
    rises, falls = np.maximum(127 * taps, -128 * taps), np.maximum(128 * taps, -127 * taps)
    costs = np.stack([rises, falls, np.ones_like(taps)], 1)
    limits = np.array([_LANE_LIMIT, _LANE_LIMIT, LONGEST])[:, None]
    starts = np.ones((len(taps) + 1, len(weights)), bool)
    spent = costs[0]
    for tap in range(1, len(taps)):
        spent = spent + costs[tap]
        starts[tap] = (spent > limits).any(0)
        spent = np.where(starts[tap], costs[tap], spent)
    return [np.diff(np.flatnonzero(channel)).tolist() for channel in starts.T]


def controls_of(spans: Sequence[Sequence[int]]) -> list[Control]:
    """The control bytes of all channels, in order."""
    controls = []
    for *lengths, last in spans:
        groups = (tuple(lengths[i : i + 2]) for i in range(0, len(lengths), 2))
        controls += [Control("two" if len(group) == 2 else "one", group) for group in groups]
        controls.append(Control("last", (last,)))
    return controls


def pack_weights(weights: NDArray[np.int8], controls: Sequence[Control]) -> bytes:
    """The weights of all channels with their control bytes."""
    starts = np.cumsum([0, *(sum(control.lengths) for control in controls[:-1])])
    codes = [_BYTES[control] for control in controls]
    return np.insert(weights.reshape(-1).view(np.uint8), starts + 1, codes).tobytes()
