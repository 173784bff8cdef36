"""The process group that a function finds while it is traced for one rank. It talks to nobody."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from hcq.errors import UsageError
from hcq.interop.torch import _private

NAME = "hcq"
FOREIGN = (
    "the function uses a process group that is not the bridge's. Leave out `group`, or take dist.group.WORLD within "
    "the function; a default group that exists already must have one process, or be a fake one with a rank for each GPU"
)


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"hcq does not capture {what}; it has all_reduce, all_gather, reduce_scatter, broadcast, "
            "all_to_all_single and barrier, over all the GPUs of the bridge"
        )

    return refuse


class _Done:
    """What `async_op` gives. A graph orders its work by the data, so there is nothing to wait for."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class StandIn(dist.ProcessGroup):  # type: ignore[misc]
    """It writes each collective as a functional one, which is recorded like any other operator."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._rank, self._size = rank, size
        self.is_used = False

    def rank(self) -> int:
        self.is_used |= not _private.is_logging()
        return self._rank

    def size(self) -> int:
        self.is_used = True
        return self._size

    @property
    def group_name(self) -> str:
        self.is_used = True
        return NAME

    def allreduce(self, tensors: Sequence[torch.Tensor], options: Any) -> _Done:
        (tensor,) = tensors
        return _store(tensor, _private.collectives.all_reduce(tensor.data, _op(options), self.group_name))

    def broadcast(self, tensors: Sequence[torch.Tensor], options: Any) -> _Done:
        (tensor,) = tensors
        return _store(tensor, _private.collectives.broadcast(tensor.data, options.rootRank, self.group_name))

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, _options: Any) -> _Done:
        return _store(output, self._gathered(tensor).flatten())

    def allgather(self, lists: Sequence[Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor], _: Any) -> _Done:
        for output, block in zip(self._one_each(*lists), self._gathered(*tensors), strict=True):
            _store(output, block)
        return _Done()

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, options: Any) -> _Done:
        scatter = _private.collectives.reduce_scatter_tensor
        return _store(output, scatter(tensor.data.flatten(), _op(options), self._size, self.group_name))

    def reduce_scatter(self, outputs: Sequence[torch.Tensor], lists: Sequence[Any], options: Any) -> _Done:
        return self.reduce_scatter_single(outputs[0], torch.stack([*self._one_each(*lists)]), options)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, received: list[int], sent: list[int], _options: Any
    ) -> _Done:
        even = [tensor.size(0) // self._size] * self._size
        exchange = _private.collectives.all_to_all_single
        return _store(output, exchange(tensor.data, received or even, sent or even, self.group_name))

    def barrier(self, opts: Any = None) -> _Done:
        """Ranks share data through collectives alone, and those wait for what they need."""
        self.is_used = True
        return _Done()

    send = recv = recv_anysource = _refused("send and recv")
    reduce, scatter, alltoall = _refused("reduce"), _refused("scatter"), _refused("all_to_all of lists")
    gather = gather_single = _refused("gather")
    allreduce_coalesced = allgather_coalesced = _refused("coalesced collectives")
    all_gather_single_coalesced = reduce_scatter_single_coalesced = allreduce_coalesced
    new_group = split_group = _refused("subgroups")

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        """With a new first axis for the ranks."""
        return _private.collectives.all_gather_into_tensor(tensor.data[None], self._size, self.group_name)

    def _one_each(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if len(tensors) != self._size:
            raise UsageError(f"a collective's list has {len(tensors)} tensors, but there are {self._size} ranks")
        return tensors


def _op(options: Any) -> str:
    return str(options.reduceOp.op.name).lower()


def _store(output: torch.Tensor, value: torch.Tensor) -> _Done:
    """Unseen by autograd, as a real group's writes are."""
    if output.dtype != value.dtype or output.numel() != value.numel():
        raise UsageError(
            f"a collective gives {value.numel()} elements of {value.dtype}, "
            f"but its output has {output.numel()} of {output.dtype}"
        )
    output.data.copy_(value.reshape(output.shape))
    return _Done()


@contextlib.contextmanager
def standing_in(rank: int, size: int, *, is_expected: bool) -> Iterator[StandIn]:
    """A group of the caller's that means other ranks than the bridge's stays in place, and its collectives are refused.

    Where there is none, and none `is_expected`, the function finds none, as in an eager call.
    """
    group = StandIn(rank, size)
    if dist.is_initialized():
        is_expected = dist.get_world_size() == 1 or (dist.get_backend(), dist.get_world_size()) == ("fake", size)
    with _private.default_group(group, NAME, size) if is_expected else contextlib.nullcontext():
        yield group
