"""Convolutions, pools, matrix products and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.importers.recorder import integers, is_known
from smidgen.importers.refusals import damaged, unsupported
from smidgen.importers.shared import arithmetic, windows
from smidgen.importers.shared.windows import Window
from smidgen.importers.table import Table

table = Table()

Sizes = Sequence[int] | None


def _window(
    x: Tensor, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> Window:
    window = Window.of(kernel, strides, dilations)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return window.same(x.shape[2:], odd_before=auto_pad == "SAME_LOWER")
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise damaged(f"a layer's auto_pad is '{auto_pad}'")
    if not pads or auto_pad == "VALID":
        return window
    return replace(window, padding=list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)))


@table.add("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    return windows.convolve(x, weight, bias, window, group)


@table.add("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    count, padding, sizes = len(window.kernel), [], []
    for axis, full in enumerate(windows.transposed_sizes(x, window)):
        full += output_padding[axis] if output_padding else 0
        before, after = window.padding[axis]
        size = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            strided = x.shape[2 + axis] * window.stride[axis]
            size = output_shape[axis - count] if output_shape else strided
            before = (max(full - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        padding.append((before, 0))
        sizes.append(size)
    window = replace(window, padding=padding)
    return windows.convolve_transposed(x, weight, bias, window, group, sizes)


@table.add("MaxPool", keeps_codes=True)
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return windows.max_pool(x, window, ceil=bool(ceil_mode))


@table.add("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = bool(count_include_pad)
    return windows.average_pool(x, window, ceil=bool(ceil_mode), count_padding=counted)


@table.add("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return arithmetic.reduce(torch.mean, x, range(2, x.dim()), keep=True)


@table.add("GlobalMaxPool", keeps_codes=True)
def _global_max_pool(x: Tensor) -> Tensor:
    return arithmetic.reduce(torch.amax, x, range(2, x.dim()), keep=True)


table.add_binary(MatMul=arithmetic.matmul)
table.add("Einsum")(lambda *operands, equation: torch.einsum(equation, *operands))


@table.add("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.transpose(-1, -2) if transA else a, b.transpose(-1, -2) if transB else b
    if alpha != 1 and is_known(b):
        result = arithmetic.matmul(a, b * alpha)
    else:
        result = arithmetic.matmul(a, b) * alpha if alpha != 1 else arithmetic.matmul(a, b)
    return result if c is None else result + (c if beta == 1 else c * beta)


@table.add("Col2Im")
def _col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _window(x, integers(block_shape, "block"), strides, dilations, pads, "NOTSET")
    if len(window.kernel) != 2 or not window.is_symmetric:
        raise unsupported("it is not over two axes that are padded alike on both sides")
    size, kernel = integers(image_shape, "image's size"), window.kernel
    result: Tensor = torch.ops.aten.col2im(
        x, size, kernel, window.dilation, window.before, window.stride
    )
    return result


@table.add("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    is_causal: int = 0,
    kv_num_heads: int = 1,
    q_num_heads: int = 1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Tensor:
    if cache or softcap:
        raise unsupported("it has a cache of keys, or a softcap")
    joined_heads = query.dim() == 3
    if joined_heads:
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)
            for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if mask is not None and mask.shape[-1] not in (1, key.shape[2]):
        raise unsupported("its mask is shorter than its keys")
    if is_causal and mask is not None:
        earlier = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        hidden = torch.where(earlier, 0.0, -math.inf)
        mask = mask & earlier if mask.dtype == torch.bool else mask + hidden
    causal = bool(is_causal) and mask is None
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)
    return result.transpose(1, 2).flatten(2) if joined_heads else result
