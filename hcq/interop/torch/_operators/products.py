"""Matrix products."""

from typing import Any

import torch

from hcq.interop.torch._operators.registry import decomposes

aten = torch.ops.aten


@decomposes(aten.mm.default, aten.bmm.default)
def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(left.dtype, torch.float32) if left.is_floating_point() else left.dtype
    return (left.to(wide).unsqueeze(-1) * right.to(wide).unsqueeze(-3)).sum(-2).to(left.dtype)


@decomposes(aten.addmm.default)
def _product_and_sum(
    addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    product = alpha * _product(left, right)
    return product + beta * addend if beta else product
