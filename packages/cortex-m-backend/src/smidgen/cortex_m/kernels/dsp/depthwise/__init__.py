"""Depthwise convolutions of any geometry, in three forms.

- `planar` widens one channel at a time into scratch, and multiplies two taps at once. It takes
  every layer, and is the fastest where each input lies in many windows.
- `direct` keeps a channel's weights in registers and reads the input where it is. It wins on small
  windows with a stride, on bands of few rows, and on 1-D and 1x1 layers.
- `by_words` takes four channels at a time down the taps, for layers with very few pixels.
"""

from __future__ import annotations

from collections.abc import Iterator

from smidgen.cortex_m.kernels.dsp.depthwise.by_words import by_words
from smidgen.cortex_m.kernels.dsp.depthwise.direct import direct
from smidgen.cortex_m.kernels.dsp.depthwise.planar import planar
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import OVERFLOW, Offer
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target


def depthwise(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Offer]:
    scaling = Scaling.of_channels(channels, geometry.output_width)
    if scaling is None:
        yield OVERFLOW
        return
    without_scratch = [*direct(geometry, channels, scaling, target)]
    yield from without_scratch
    # On an image of one row, the direct form cannot overlap its input.
    low_bands = not without_scratch or geometry.column_as_row().rows.single
    yield from by_words(geometry.row_as_column(), channels, scaling, target)
    yield from planar(geometry.row_as_column(), channels, scaling, target, low_bands=low_bands)
