"""Signals: words of host memory that the host and every GPU can set and wait for."""

from typing import TYPE_CHECKING

from hcq.api import work
from hcq.api.scalars import check_integer
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.executable import SIGNAL_BYTES
from hcq.runtime.monitor import check_timeout
from hcq.runtime.runtime import Runtime

if TYPE_CHECKING:
    from hcq.api.device import Device

CLOCK_OFFSET = 16  # one more than the index of the GPU whose clock the timestamp is on
TIMESTAMP_OFFSET = 32


def check_value(value: object, runtime: Runtime) -> int:
    return check_integer(value, 0, runtime.max_signal_value, "a signal's value")


class Signal(core.Span):
    """Get one from `Device.signal`."""

    __slots__ = ("__weakref__", "_allocation", "_device", "_words")

    def __init__(self, device: "Device", value: int) -> None:
        value = check_value(value, device._runtime)
        self._device = device
        self._allocation = device._runtime.allocate(device._agent, SIGNAL_BYTES, host=True, own=True)
        super().__init__(self._allocation, self._allocation.address, SIGNAL_BYTES, None)
        self._words = core.view(self._allocation.address, SIGNAL_BYTES).cast("I")
        self._words[CLOCK_OFFSET // 4] = 0
        self._words[0] = value

    def __repr__(self) -> str:
        return f"<Signal at {self.address:#x}>"

    @property
    def address(self) -> int:
        """Of the 32-bit value, for raw packets."""
        return self._allocation.address

    @property
    def value(self) -> int:
        work.refuse_in_capture("reading a signal")
        self._device._runtime.monitor.poll()
        value = self._words[0]
        core.fence()  # what was written before the signal is read after it
        self._device._runtime.monitor.read_consoles()  # work signals its end even if an assertion has failed
        return value

    @value.setter
    def value(self, value: int) -> None:
        work.refuse_in_capture("setting a signal")
        self._device._runtime.monitor.check()
        self._device._runtime.monitor.forget_stall()
        core.fence()
        self._words[0] = check_value(value, self._device._runtime)

    @property
    def timestamp_ns(self) -> int:
        """When a queue last ran `timestamp` on this signal, on the clock of `time.monotonic_ns`; 0 if none has."""
        work.refuse_in_capture("reading a signal")
        runtime = self._device._runtime
        runtime.monitor.poll()
        clock = self._words[CLOCK_OFFSET // 4]
        return runtime.agents[clock - 1].gpu.read_timestamp(self.address + TIMESTAMP_OFFSET) if clock else 0

    def wait(self, value: int, timeout: float | None = None) -> None:
        """Until the signal is at least `value`."""
        work.refuse_in_capture("waiting")
        runtime = self._device._runtime
        runtime.monitor.wait_for_signal(self.address, check_value(value, runtime), check_timeout(timeout))


def check_signal(value: object, runtime: object) -> Signal:
    if not isinstance(value, Signal):
        raise UsageError(f"expected a signal from device.signal(), not {type(value).__name__}")
    if value._device._runtime is not runtime:
        raise UsageError("this signal belongs to the devices of another hcq.open()")
    return value
