"""`cache[:, position] = value`, where the position is a tensor with no dimensions. torch would read its value."""

from typing import Any

import torch

from hcq.interop.torch._operators.registry import redirects

_theirs = torch.Tensor.__setitem__


@redirects(_theirs)
def _assign(target: torch.Tensor, key: Any, value: Any) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    advanced = [each for each in parts if isinstance(each, torch.Tensor | list | tuple | bool)]
    if advanced and all(map(_is_position, advanced)):
        key = tuple(each.long().reshape(1) if _is_position(each) else each for each in parts)
        if isinstance(value, torch.Tensor):
            # The two selections differ only in an axis of length 1.
            shape = target[tuple(0 if _is_position(each) else each for each in parts)].shape
            while value.dim() > len(shape) and value.shape[0] == 1:
                value = value[0]
            value = value.to(target.dtype).expand(shape).reshape(target[key].shape)
    _theirs(target, key, value)


def _is_position(part: Any) -> bool:
    is_scalar = isinstance(part, torch.Tensor) and not part.dim()
    return is_scalar and part.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
