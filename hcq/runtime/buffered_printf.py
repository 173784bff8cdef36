"""printf in binaries from clang's `-mprintf-kind=buffered`, which know nothing of the console's ring.

They append to a buffer with atomics, so it is in VRAM; and they never mark a message as complete, so it is fetched
when the GPU is idle.
"""

import struct
import threading
from collections.abc import Iterator

from hcq.native import core
from hcq.runtime.console import Console
from hcq.runtime.executable import Executable, Linker
from hcq.runtime.printf import Arguments, render
from hcq.runtime.runtime import Agent, Runtime

_HEADER = struct.Struct("<II")  # the bytes in use after it, and those of the whole buffer
_CONTROL = struct.Struct("<I")  # starts a message: its size from bit 2
_HAS_HASH = 2  # of its format, in place of the text


class BufferedPrintf:
    """Its owner uploads `first_header()` to `buffer`."""

    def __init__(self, runtime: Runtime, agent: Agent, console: Console) -> None:
        self.buffer = runtime.allocate(agent, console.nbytes)
        self.formats: dict[int, bytes] = {}  # by hash
        self._copy = runtime.allocate(agent, console.nbytes, host=True, own=True)
        self._runtime = runtime
        self._agent = agent
        self._console = console
        self._fetch = self._link_fetch()
        self._fetched_after = agent.compute.submitted
        self._lock = threading.RLock()

    def first_header(self) -> bytes:
        return _HEADER.pack(0, self.buffer.nbytes)

    def forward(self) -> None:
        """Does nothing while work is pending, which might be waiting for the host."""
        agent, completed = self._agent, self._runtime.context.completed
        with self._lock:
            is_busy = any(completed(ring.index) < ring.submitted for ring in (agent.compute, agent.copy))
            if is_busy or agent.domain.pending() or self._fetched_after == agent.compute.submitted:
                return
            self._fetched_after = agent.compute.submitted
            self._fetch.call()
            self._runtime.monitor.wait_for_domain(self._copy.domain, "the output of device printf")
            content = core.view(self._copy.address, self._copy.nbytes)
            messages = content[_HEADER.size :][: _HEADER.unpack_from(content)[0]]
            self._console.print(self._render(messages))
            if len(messages) > len(content) * 15 // 16:  # nothing counts the messages that did not fit
                self._console.report_dropped("an unknown number of messages")

    def _render(self, messages: memoryview) -> Iterator[bytes]:
        while len(messages) >= _CONTROL.size:
            (control,) = _CONTROL.unpack_from(messages)
            size = max(control >> 2, _CONTROL.size)
            arguments, messages = Arguments(bytes(messages[_CONTROL.size : size])), messages[size:]
            if control & _HAS_HASH:
                yield from render(self.formats.get(int.from_bytes(arguments.word(), "little"), b""), arguments)
            else:
                yield from render(arguments.text(), arguments)

    def _link_fetch(self) -> Executable:
        """One submission copies and empties the buffer, so that no launch comes between."""
        linker = Linker(self._runtime, "fetching the output of device printf")
        commands, nbytes = linker.add_commands(self._agent.copy), self.buffer.nbytes
        with linker.binder():
            commands.copy.copy(self._copy.address, self.buffer.address, nbytes, nbytes)
            commands.copy.barrier()
            commands.copy.fill(self.buffer.address, 0, 4, 4, 4)
        for domain in (self._agent.domain, self._copy.domain):
            linker.touch(domain, commands.bit)
        return linker.link(core.ORDERED)
