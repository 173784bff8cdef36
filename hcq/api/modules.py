"""The modules that one GPU has loaded, and whose variables each of them holds."""

import threading
import weakref
from functools import cached_property, partial
from typing import TYPE_CHECKING

from hcq.api.program import Variant
from hcq.api.staging import upload_internal
from hcq.api.view import BYTE, View
from hcq.compiler.binary import Module
from hcq.errors import UsageError
from hcq.hal.system import PAGE
from hcq.runtime.allocator import Allocation
from hcq.runtime.buffered_printf import BufferedPrintf
from hcq.runtime.console import Console

if TYPE_CHECKING:
    from hcq.api.device import Device


class Modules:
    def __init__(self, device: "Device") -> None:
        self.binaries: weakref.WeakKeyDictionary[Allocation, bytes] = weakref.WeakKeyDictionary()  # of every module
        self._device = device
        self._shared: weakref.WeakValueDictionary[object, Allocation] = weakref.WeakValueDictionary()
        self._first_sources: dict[bytes, str] = {}  # of the binaries that have variables
        self._of_source: dict[str, weakref.WeakSet[Allocation]] = {}  # a template's instance may have its own
        self._reached: dict[str, Allocation] = {}  # by source: the module whose variables the host has asked for
        self._kept: set[Allocation] = set()  # their variables may have changed, so they outlive their kernels
        self._preparing = threading.RLock()

    def load(self, variant: Variant, source: str | None) -> Allocation:
        """Once for each binary, so that its kernels share their variables; but another source gets its own."""
        binary, module = variant.binary, variant.module
        key: object = binary
        if source and module.has_data and self._first_sources.setdefault(binary, source) != source:
            key = binary, source
        if source in self._reached and self._reached[source] is not self._shared.get(key):
            raise _second_copy(variant)
        memory = self.share(key, binary, module)
        if module.has_state:
            self._kept.add(memory)
        if source and module.has_data:
            self._of_source.setdefault(source, weakref.WeakSet()).add(memory)
        return memory

    def share(self, key: object, binary: bytes, module: Module) -> Allocation:
        """The one copy for all that give this key."""
        if (memory := self._shared.get(key)) is None:
            image = self.allocate(binary, module)
            upload_internal(image, self.relocated(module, image))
            memory = self._shared.setdefault(key, image.allocation)
        return memory

    def allocate(self, binary: bytes, module: Module) -> View:
        """Room for a module's image."""
        memory = self._device._runtime.allocate(self._device._agent, module.nbytes + PAGE)
        self.binaries[memory] = binary
        return image_in(self._device, memory, module)

    def relocated(self, module: Module, image: View) -> bytes:
        """What a fresh upload of the module puts there. What it needs for printing is made at first use."""
        with self._preparing:
            if module.printf_formats:
                self._buffered_printf.formats.update(module.printf_formats)
            return module.image(image.address, self._console.state.address if module.uses_console else 0)

    def reach(self, memory: Allocation, variant: Variant, source: str | None) -> View:
        """The image of a loaded module, whose variables the host may write from now on."""
        if source:
            if len(self._of_source[source]) > 1:
                raise _second_copy(variant)
            self._reached[source] = memory
        self._kept.add(memory)
        return image_in(self._device, memory, variant.module)

    @cached_property
    def _console(self) -> Console:
        runtime, agent = self._device._runtime, self._device._agent
        console = Console(partial(runtime.allocate, agent))
        self._upload(console.state, console.first_state())
        runtime.monitor.consoles[agent.gpu] = console
        return console

    @cached_property
    def _buffered_printf(self) -> BufferedPrintf:
        runtime, agent = self._device._runtime, self._device._agent
        printf = BufferedPrintf(runtime, agent, self._console)
        self._upload(printf.buffer, printf.first_header())
        agent.gpu.use_printf_buffer(printf.buffer.address)
        runtime.monitor.after_waits.append(printf.forward)
        return printf

    def _upload(self, memory: Allocation, content: bytes) -> None:
        upload_internal(View(self._device, memory, (len(content),), BYTE), content)


def image_in(device: "Device", memory: Allocation, module: Module) -> View:
    return View(device, memory, (module.nbytes,), BYTE, -memory.address % PAGE)


def _second_copy(variant: Variant) -> UsageError:
    return UsageError(
        f"{variant.name} and another kernel of its source would each have their own copy of the variables that "
        "kernel.variable reaches, since a template's instance is compiled apart; instantiate each that you use in "
        "the source, as in `template __global__ void sum<float>(its parameter types);`"
    )
