"""The whole layers that torch runs as single operators in inference, which torch.compile's graphs may hold."""

import math
from typing import Any

import torch
from torch.nn import functional

from hcq.interop.torch._operators.attention import attend, softmax
from hcq.interop.torch._operators.products_layout import axis_order, in_order
from hcq.interop.torch._operators.registry import decomposes

aten = torch.ops.aten
_PADDING_MASK = 1  # a `mask_type`, for one row of keys for each sequence


@decomposes(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whatever is not zero in this mask hides a key, and a row that sees none gives NaN."""
    projections = map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    query, key, value = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in projections)
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0

    def or_nan(rows: torch.Tensor) -> torch.Tensor:
        return rows if seen is None else rows.where(seen.any(-1, keepdim=True), math.nan)

    out = or_nan(attend(query, key, value, seen, False, None, [0, 2, 1, 3])[0])
    out = functional.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return out, out.new_empty(0)
    weights = or_nan(softmax(query, key, seen, False, None)[0])
    return out, (weights.mean(1) if average_attn_weights else weights).to(out.dtype)


@decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(source: torch.Tensor, *arguments: Any) -> torch.Tensor:
    use_gelu, norm_first, eps = arguments[6:9]
    first_norm, second_norm, up, down = (arguments[start : start + 2] for start in range(9, 17, 2))
    mask, mask_type = (*arguments[17:], None, None)[:2]
    of_attention: list[Any] = [*arguments[:6], mask, False, False, mask_type]
    order = axis_order(torch.empty_like(source))

    def self_attention(x: torch.Tensor) -> torch.Tensor:
        return _multi_head_attention(x, x, x, *of_attention)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        return functional.linear((functional.gelu if use_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for block, (weight, bias) in ((self_attention, first_norm), (feed_forward, second_norm)):
        if norm_first:
            source = source + block(functional.layer_norm(source, source.shape[-1:], weight, bias, eps))
        else:
            source = functional.layer_norm(source + block(source), source.shape[-1:], weight, bias, eps)
    return in_order(source, order)
