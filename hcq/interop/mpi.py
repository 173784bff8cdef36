"""Allreduce across processes and machines, over the caller's MPI communicator. It needs the extra `mpi`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.staging import as_bytes, host_bytes, wait_for
from hcq.api.view import View
from hcq.collectives import algorithms
from hcq.collectives.checks import check_op, check_ranks
from hcq.collectives.eager import issue
from hcq.collectives.pipeline import Workspace
from hcq.collectives.reduction import Reduction
from hcq.errors import Error, UsageError

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["allreduce"]

_CHUNK_ELEMENTS = 4 << 20  # bounds the host memory, and keeps MPI's counts within an int

# As in reduce.cu. Numpy's own minimum and maximum choose between 0.0 and -0.0 by the processor.
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),
}

_Result = TypeVar("_Result")


def allreduce(buffers: Iterable[Buffer], comm: "MPI.Intracomm", op: str = "sum") -> None:
    """Reduce in place over the GPUs of all processes of `comm`, each of which gives one buffer for each of its own.

    Every process must call it. It waits for earlier work on the buffers and for the other processes. If it fails in
    one process before the exchange, it fails in all.
    """
    from mpi4py import MPI

    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise UsageError(f"comm must be an intracommunicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
    inputs, op = _in_every_process(comm, partial(_check, buffers, op))
    size, dtype = inputs[0].size, inputs[0].dtype
    calls = comm.allgather((f"the {op} of {size:,} elements of {dtype}", len(inputs)))
    for rank, (call, _) in enumerate(calls):
        if call != calls[0][0]:
            raise UsageError(f"the processes disagree: MPI rank 0 asks for {calls[0][0]}, and rank {rank} for {call}")
    gpus = sum(count for _, count in calls)

    for start in range(0, size, _CHUNK_ELEMENTS):
        chunks = [buffer.reshape(-1)[start : start + _CHUNK_ELEMENTS] for buffer in inputs]
        subtotal, result = _in_every_process(comm, partial(_reduce_locally, chunks, op))
        _exchange(comm, _as_array(subtotal), _as_array(result), op, gpus)
        _in_every_process(comm, partial(issue, _hand_out, result.device, chunks, result))


def _check(buffers: Iterable[Buffer], op: str) -> tuple[list[Buffer], str]:
    work.refuse_in_capture("an allreduce over MPI")
    inputs = check_ranks(buffers, "buffers")
    return inputs, check_op(op, inputs[0].dtype)


def _in_every_process(comm: "MPI.Intracomm", action: Callable[[], _Result]) -> _Result:
    """A process that failed alone would leave the others waiting for it in the next exchange."""
    try:
        result = action()
    except Exception as error:
        comm.allgather((isinstance(error, UsageError), str(error)))
        raise
    for rank, failure in enumerate(comm.allgather(None)):
        if failure is not None:
            is_usage, message = failure
            raise (UsageError if is_usage else Error)(f"the allreduce failed in MPI rank {rank}: {message}")
    return result


def _reduce_locally(chunks: Sequence[Buffer], op: str) -> tuple[Buffer, Buffer]:
    """Returns this process's subtotal, not yet rounded to 16 bits, and room for the result. Both are pinned."""
    device, size, dtype = chunks[0].device, chunks[0].size, chunks[0].dtype
    subtotal = device.empty(size, np.float32 if dtype.name in ("float16", "bfloat16") else dtype, host=True)
    issue(_reduce_to_host, device, subtotal, chunks, op)
    wait_for(subtotal._view)
    return subtotal, device.empty(size, dtype, host=True)


def _reduce_to_host(workspace: Workspace, subtotal: View, chunks: Sequence[View], op: str) -> None:
    dtype = chunks[0].dtype
    algorithms.direct(workspace, Reduction(dtype, op, widens=subtotal.dtype != dtype), [subtotal], chunks)


def _hand_out(workspace: Workspace, chunks: Sequence[View], result: View) -> None:
    algorithms.spread(workspace, [(result, chunks)], result.nbytes)


def _exchange(comm: "MPI.Intracomm", subtotal: npt.NDArray[Any], result: npt.NDArray[Any], op: str, gpus: int) -> None:
    """Each process reduces one slice, in rank order. MPI's own reductions choose their order by the message's size."""
    lengths = np.diff(np.arange(comm.size + 1) * len(subtotal) // comm.size)
    received = np.empty((comm.size, lengths[comm.rank]), subtotal.dtype)
    comm.Alltoallv([as_bytes(subtotal), (lengths * subtotal.itemsize).tolist()], as_bytes(received))
    with np.errstate(all="ignore"):
        total, *others = received
        for other in others:
            total = _COMBINE[op](total, other)
        if op == "mean":
            total /= gpus
        if total.dtype.kind == "f":
            total[np.isnan(total)] = np.nan
        rounded = total.astype(result.dtype)
    comm.Allgatherv(as_bytes(rounded), [as_bytes(result), (lengths * result.itemsize).tolist()])


def _as_array(buffer: Buffer) -> npt.NDArray[Any]:
    return host_bytes(buffer._view).view(buffer.dtype)
