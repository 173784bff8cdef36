"""Launch kernels and replay graphs on AMD and NVIDIA GPUs, without their runtimes."""

import importlib
from typing import TYPE_CHECKING

from hcq.buffer import Buffer
from hcq.collectives import allgather, allreduce, alltoall, broadcast, reduce_scatter
from hcq.compiler import compile
from hcq.device import Device, Devices
from hcq.errors import (
    CompileError,
    DeviceFaultError,
    DriverError,
    Error,
    OutOfMemoryError,
    UsageError,
    WaitTimeoutError,
)
from hcq.graph.executor import Graph, capture
from hcq.graph.jit import jit
from hcq.graph.profile import profile
from hcq.graph.storage.load import load
from hcq.kernel import Kernel
from hcq.layout import Packet
from hcq.opening import open
from hcq.packets import decode
from hcq.queue import ComputeQueue, CopyQueue
from hcq.signal import Signal
from hcq.transfer import copy, fill

if TYPE_CHECKING:
    from hcq import mock as mock
else:

    def __getattr__(name: str) -> object:
        """`hcq.mock` works without an import of its own, yet costs nothing until it is used."""
        if name == "mock":
            return importlib.import_module("hcq.mock")
        raise AttributeError(f"module 'hcq' has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "CompileError",
    "ComputeQueue",
    "CopyQueue",
    "Device",
    "DeviceFaultError",
    "Devices",
    "DriverError",
    "Error",
    "Graph",
    "Kernel",
    "OutOfMemoryError",
    "Packet",
    "Signal",
    "UsageError",
    "WaitTimeoutError",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "capture",
    "compile",
    "copy",
    "decode",
    "fill",
    "jit",
    "load",
    "open",
    "profile",
    "reduce_scatter",
]
