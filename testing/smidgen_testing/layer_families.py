"""Small layers at and around the tile sizes of all kernel families, for `check_layers`.

Each function takes a `LayerFactory` and gives one case. `cases` draws many.
"""

import torch

from smidgen.ir import Quant, TensorType, ops
from smidgen_testing.layers import Case, LayerFactory

NARROW = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17)
WIDE = (*NARROW, 20, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65)
WIDEST = (*WIDE, 96, 127, 128, 129, 144, 255, 256, 257, 300)
KERNELS = (3, 3, 3, 3, 1, 2, 4, 5, 7, (1, 3), (3, 1), (1, 5), (1, 9), (7, 1), (10, 4), (2, 3))


def _image(make, depth, largest=9):
    pick = make.random
    return pick.choice((1, 1, 1, 2)), pick.randint(1, largest), pick.randint(1, largest), depth


def _windowed(make, depth, kernels=KERNELS, *, dilated=True, wide_padding=True):
    """An input shape and a window that fits it, as arguments of the factory."""
    pick = make.random
    kernel = pick.choice(kernels)
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    stride = pick.choice(((1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (1, 2), (2, 1), (3, 3)))
    dilation = pick.choice([(1, 1)] * 5 + [(2, 2), (1, 3), (2, 1)] * dilated)
    batch, *extents, _ = _image(make, depth, 7 if depth > 32 else 13)
    if 1 in kernel and pick.random() < 0.5:  # a long 1-D signal
        extents = [1 if k == 1 else pick.randint(14, 40) for k in kernel]
    style, padding = pick.choice(("same", "same", "none", "any")), []
    for axis in (0, 1):
        reach = (kernel[axis] - 1) * dilation[axis]
        most = reach + 1 if wide_padding else kernel[axis] // 2
        sides = {
            "same": (min(most, reach // 2), min(most, reach - reach // 2)),
            "none": (0, 0),
            "any": (pick.randint(0, most), pick.randint(0, most)),
        }[style]
        if extents[axis] + sum(sides) <= reach:
            extents[axis] = reach + 1 - sum(sides) + pick.randint(0, 5)
        padding += sides
    arguments = {"kernel": kernel, "stride": stride, "padding": tuple(padding)}
    return (batch, *extents, depth), arguments | ({"dilation": dilation} if dilated else {})


def pointwise(make):
    pick = make.random
    shape = _image(make, pick.choice(WIDEST), 6)
    return make.conv(shape, pick.choice(WIDE), stride=pick.choice((1, 1, 1, 2)))


def convolution(make):
    shape, window = _windowed(make, make.random.choice(WIDE))
    return make.conv(shape, make.random.choice(NARROW), **window)


def first_layer(make):
    shape, window = _windowed(make, make.random.choice((1, 3)))
    return make.conv(shape, make.random.choice(WIDE[:17]), **window)


def grouped(make):
    pick = make.random
    groups = pick.randint(2, 4)
    shape, window = _windowed(make, groups * pick.choice(NARROW))
    return make.conv(shape, groups * pick.choice(NARROW), groups=groups, **window)


def depthwise(make):
    depth = make.random.choice(WIDEST[1:-4])
    shape, window = _windowed(make, depth)
    multiplier = make.random.choice((1, 1, 1, 2, 3)) if depth < 20 else 1
    return make.depthwise(shape, multiplier=multiplier, **window)


def residual(make):
    pick = make.random
    shape, window = _windowed(make, pick.choice(WIDE[:17]), (1, 1, 3, 3, (1, 5)))
    return make.residual_conv(shape, pick.choice(WIDE[:17]), **window)


def linear(make):
    pick = make.random
    rows = pick.choice((1, 1, 1, 1, 2, 3, 4, 5, 9))
    return make.linear((rows, pick.choice((*WIDEST, 640, 1100))), pick.choice(WIDE))


def matmul(make):
    pick = make.random
    return make.matmul(pick.randint(1, 2), *(pick.choice(sizes) for sizes in (NARROW, WIDE, WIDE)))


def arithmetic(make):
    pick = make.random
    full = _image(make, pick.choice(WIDEST), 4)
    shapes = [full, full]
    for side in pick.choice(((), (), (0,), (1,), (1,), (0, 1))):
        shapes[side] = tuple(size if pick.random() < 0.5 else 1 for size in full)
    if pick.random() < 0.15:
        x = make.tensor(shapes[0])
        return Case(ops.Extremum(pick.random() < 0.5), (x, x.with_shape(shapes[1])))
    return pick.choice((make.add, make.add, make.mul))(*shapes, constant=pick.random() < 0.2)


def unary(make):
    pick = make.random
    shape = pick.randint(1, 3), pick.choice(WIDEST)
    if make.dtype == torch.int8 and pick.random() < 0.15:
        zero_point = pick.choice((0, 128, 255))
        camera = TensorType.of(shape, Quant(0.1, zero_point, torch.uint8))
        return Case(ops.Requantize(quant=Quant(0.1, zero_point - 128)), (camera,))
    return pick.choice((make.requantize, make.clamp, make.table))(shape)


def pool(make):
    pick = make.random
    kind, depth = pick.choice(("max", "max", "average", "average", "mean")), pick.choice(WIDE)
    if kind == "mean":
        return make.avg_pool(_image(make, depth, 24))
    kernels = 2, 2, 3, 3, 5, (1, 2), (1, 4), (3, 1), (2, 11)
    shape, window = _windowed(make, depth, kernels, dilated=kind == "max", wide_padding=False)
    return (make.max_pool if kind == "max" else make.avg_pool)(shape, **window)


def softmax(make):
    return make.softmax((make.random.randint(1, 3), make.random.choice(WIDEST)))


FAMILIES = {
    family.__name__: family
    for family in (
        pointwise, convolution, first_layer, grouped, depthwise, residual, linear, matmul,
        arithmetic, unary, pool, softmax,
    )
}  # fmt: skip

WIDTHS = (torch.int16, torch.int16), (torch.int8, torch.int16), (torch.int16, torch.int8)
"""The input and output types other than int8 to int8."""


def cases(family, count, seed=0, *, wide=False):
    """Ordinary and extreme layers in turn; with `wide`, of each of `WIDTHS`."""
    drawn = []
    for index in range(count):
        dtype, output = WIDTHS[index // 2 % len(WIDTHS)] if wide else (torch.int8, torch.int8)
        if family == "residual":  # the addition takes one width
            output = dtype
        extreme = index % 2 == 1
        make = LayerFactory(1000 * seed + index, extreme=extreme, dtype=dtype, output_dtype=output)
        drawn.append(FAMILIES[family](make))
    return drawn
