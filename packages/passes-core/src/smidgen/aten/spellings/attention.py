"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from smidgen.aten.registry import decomposes
from smidgen.aten.spellings.softmax import masked_softmax


@decomposes("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Tensor:
    _, causal, scale, grouped = options
    if grouped:
        repeats = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
    scores = torch.matmul(query, key.transpose(-2, -1))
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        keep = mask.reshape((1,) * (scores.dim() - mask.dim()) + mask.shape)
        return torch.matmul(masked_softmax(scores, keep, -1), value)
    if mask is None:
        return torch.matmul(torch.softmax(scores, -1), value)
    return torch.matmul(torch.ops.aten._safe_softmax(scores + mask, -1), value)
