"""Operators on lists of tensors, which optimizers use. Taken tensor by tensor, they fuse as any others do."""

from collections.abc import Callable
from typing import Any

import torch

from hcq.interop.torch import _private
from hcq.interop.torch._operators.registry import REDIRECTS, redirects

_OTHER_NAMES: dict[str, Callable[..., Any]] = {
    "maximum": torch.Tensor.clamp_min,  # these take numbers too
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.Tensor.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": torch.linalg.vector_norm,
    "pow": torch.pow,  # whose base may be a number
}


def _apply_to_each(name: str, function: Callable[..., Any], single: Callable[..., Any]) -> None:
    @redirects(function)
    def call(*operands: Any, **keywords: Any) -> Any:
        if name.startswith("addc") and (len(operands) > 3 or "scalars" in keywords):
            factors = operands[3] if len(operands) > 3 else keywords.pop("scalars")
            operands, keywords["value"] = operands[:3], factors.unbind() if torch.is_tensor(factors) else factors
        counts = {len(each) for each in (*operands, *keywords.values()) if isinstance(each, list | tuple)}
        if len(counts) != 1 or 0 in counts:
            return function(*operands, **keywords)  # which says what is wrong
        results = []
        for index in range(counts.pop()):
            named = {key: _item(each, index) for key, each in keywords.items()}
            results.append(REDIRECTS.get(single, single)(*(_item(each, index) for each in operands), **named))
        return operands[0] if name.endswith("_") else tuple(results)


def _item(operand: Any, index: int) -> Any:
    return operand[index] if isinstance(operand, list | tuple) else operand


for _name, _function in _private.list_functions().items():
    if _single := _OTHER_NAMES.get(_name) or getattr(torch.Tensor, _name, None):
        _apply_to_each(_name, _function, _single)
