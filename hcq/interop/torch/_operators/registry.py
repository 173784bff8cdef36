"""Three ways to take an operator out of Inductor's hands."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

REDIRECTS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def redirects(*functions: Any) -> Callable[[_Function], _Function]:
    """In place of public functions of torch while a function is traced, above autograd."""
    return lambda ours: REDIRECTS.update(dict.fromkeys(functions, ours)) or ours


def decomposes(*operators: Any) -> Callable[[_Function], _Function]:
    """Writes overloads of ATen's operators with others, which Inductor fuses. It may return `NotImplemented`."""
    return lambda ours: DECOMPOSITIONS.update(dict.fromkeys(operators, ours)) or ours


def implements(name: str) -> Callable[[_Function], _Function]:
    """Issues the work of an operator that Inductor calls. It gets the GPU's `Resident`, and hcq's `Tensor`s."""
    return lambda ours: IMPLEMENTATIONS.update({name: ours}) or ours


def operator(schema: str, result_like: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes an implementation a new operator, for decompositions to call. Its arguments may have any strides.

    `result_like` takes fake tensors, and returns empty ones with the strides that the implementation gives.
    """

    def define(implementation: Callable[..., Any]) -> Any:
        name = implementation.__name__
        torch.library.define(f"hcq::{name}", schema, tags=(torch.Tag.flexible_layout,))
        torch.library.register_fake(f"hcq::{name}", result_like)
        implements(f"hcq.{name}.default")(implementation)
        return getattr(torch.ops.hcq, name).default

    return define
