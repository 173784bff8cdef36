"""Launch kernels and replay graphs on AMD and NVIDIA GPUs, without their runtimes."""

from hcq.buffer import Buffer
from hcq.compiler import compile
from hcq.packets import decode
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
from hcq.kernel import Kernel
from hcq.layout import Packet
from hcq.opening import open
from hcq.queue import ComputeQueue, CopyQueue
from hcq.signal import Signal
from hcq.transfer import copy, fill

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
    "Kernel",
    "OutOfMemoryError",
    "Packet",
    "Signal",
    "UsageError",
    "WaitTimeoutError",
    "compile",
    "copy",
    "decode",
    "fill",
    "open",
]
