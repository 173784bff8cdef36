"""Factors that torch wants as Python numbers, and that its optimizers give as tensors. It would read their values."""

from collections.abc import Callable
from typing import Any

import torch

from hcq.interop.torch._operators.registry import redirects


def _multiply_instead(function: Callable[..., Any], keyword: str) -> None:
    @redirects(function)
    def call(tensor: Any, /, *operands: Any, **keywords: Any) -> Any:
        if operands and isinstance(keywords.get(keyword), torch.Tensor):
            operands = operands[0] * keywords.pop(keyword), *operands[1:]
        return function(tensor, *operands, **keywords)


for _name, _keyword in {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.items():
    for _owner, _suffix in ((torch, ""), (torch.Tensor, ""), (torch.Tensor, "_")):
        _multiply_instead(getattr(_owner, _name + _suffix), _keyword)
