"""State that one graph changes in a way that another would miss. Such a pair is refused, whichever comes first."""

import weakref
from collections.abc import Sequence

import torch

from hcq.errors import UsageError
from hcq.interop.torch._recorder import Input
from hcq.interop.torch._tracing import Traced

_ByStorage = weakref.WeakKeyDictionary[torch.UntypedStorage, str]


class Sharing:
    def __init__(self, ranks: int) -> None:
        self._read = [weakref.WeakSet[torch.UntypedStorage]() for _ in range(ranks)]
        self._outdated = [_ByStorage() for _ in range(ranks)]  # with the reason

    def admit(self, by_rank: Sequence[Sequence[Traced]]) -> None:
        """Takes a new graph's traces, of the first rank or of all."""
        used = [{_storage(each) for traced in traces for each in _state(traced)} for traces in by_rank]
        used += [set() for _ in self._read[len(by_rank) :]]
        read, outdated = [each.copy() for each in self._read], [each.copy() for each in self._outdated]
        for rank, traced in ((rank, traced) for rank, traces in enumerate(by_rank) for traced in traces):
            for path, tensor in traced.replaced.items():
                for each in outdated:
                    each[tensor.untyped_storage()] = _replaced(path)
            for state in _state(traced):
                if _is_read(state):
                    read[rank].add(_storage(state))
                for other, storages in enumerate(used):
                    if state.is_written and _storage(state) not in storages:
                        outdated[other][_storage(state)] = _written_elsewhere(state.name, rank, other)
        for storages_read, reasons in zip(read, outdated, strict=True):
            if problem := next((reason for storage, reason in reasons.items() if storage in storages_read), None):
                raise UsageError(f"{problem}; then capture both with a new Bridge")
        self._read, self._outdated = read, outdated


def _replaced(path: str) -> str:
    remedy = "call zero_grad(set_to_none=False)" if path.endswith(".grad") else "keep its shape, and change it in place"
    return f"one function replaces {path}, and another's graph would go on reading the old tensor; {remedy}"


def _written_elsewhere(name: str, rank: int, other: int) -> str:
    return (
        f"one function writes {name} on rank {rank}, and another reads the copy on rank {other}; "
        "give capture a list with a function for each GPU, so that each writes the copy that it reads"
    )


def _state(traced: Traced) -> list[Input]:
    return [each for each in traced.inputs if each.real is not None and not each.is_literal]


def _storage(state: Input) -> torch.UntypedStorage:
    assert state.real is not None
    return state.real.untyped_storage()


def _is_read(state: Input) -> bool:
    """Not if the function begins by overwriting all of it."""
    first = min(state.node.users, default=None)
    return first is not None and not (first.target is torch.ops.aten.copy_.default and first.args[0] is state.node)
