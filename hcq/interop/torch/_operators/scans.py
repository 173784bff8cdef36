"""Running sums of long rows, as top-p sampling takes of a vocabulary. Inductor would give a whole row to one block."""

from typing import Any

import torch

from hcq.interop.torch._operators.registry import decomposes

_PART = 1024
_LONG = 8 * _PART


@decomposes(torch.ops.aten.cumsum.default)
def _cumsum(tensor: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if not tensor.dim() or type(length := tensor.shape[dim]) is not int or length < _LONG or tensor.is_complex():
        return NotImplemented
    dtype = dtype or (tensor.dtype if tensor.is_floating_point() else torch.int64)
    wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
    rows = torch.nn.functional.pad(tensor.to(dtype).to(wide).transpose(dim, -1), (0, -length % _PART))
    parts = rows.unflatten(-1, (-1, _PART)).cumsum(-1)
    before = torch.nn.functional.pad(parts[..., :-1, -1].cumsum(-1), (1, 0))
    return (parts + before.unsqueeze(-1)).flatten(-2)[..., :length].transpose(dim, -1).to(dtype).contiguous()
