"""The state of open GPUs in words: error notifiers, pointers, and the latest packets of each ring."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from hcq.api.decode import decode, format_packets
from hcq.cli.selftest.recorder import Recorder
from hcq.encoding.layout import Packet
from hcq.hal.backend import DirectRing, FifoRing
from hcq.native import core
from hcq.nv import decode as nv
from hcq.nv.gpu import NvGpu
from hcq.runtime.channel import Channel
from hcq.runtime.runtime import Runtime

LAST_ENTRIES = 12
LAST_PACKETS = 100
MOST_WORDS = 512  # of a buffer that a ring points to
MOST_QMDS = 4  # for each entry, which may start a long chain
ADDRESS_MASK = (1 << 40) - 4  # of a GPFIFO entry


def describe(runtime: Runtime, memory: Recorder) -> Iterator[str]:
    for unit in runtime.units:
        if isinstance(unit.gpu, NvGpu):
            for engine, notifier in unit.gpu.notifiers():
                yield f"error notifier of a {engine} channel of {unit}: {notifier!r}"
        yield f"fault of {unit}: {unit.gpu.fault()}"
    for channel in runtime.channels:
        layout, ring = channel.layout, channel.ring
        yield f"{channel.name}: {runtime.context.completed(ring.index)} of {ring.submitted} finished, in {layout}"
        if isinstance(layout, FifoRing):
            yield from _fifo(channel, layout, memory)
        elif isinstance(layout, DirectRing):
            yield from _direct(channel, layout, memory)


def _fifo(channel: Channel, layout: FifoRing, memory: Recorder) -> Iterator[str]:
    put = core.view(layout.write_pointer, 4).cast("I")[0]
    entries = core.view(layout.entries, 8 * layout.nentries).cast("Q")
    yield f"GPPut {put}"
    for index in range(max(put - LAST_ENTRIES, 0), min(put, layout.nentries)):
        entry = entries[index]
        address, nwords = entry & ADDRESS_MASK, entry >> layout.length_shift & layout.call_words
        yield f"entry {index} = {entry:#018x}: {nwords} words at {address:#x}"
        words = _words(memory, address, nwords)
        qmds: dict[int, bytes] = {}

        def read(address: int, nbytes: int, qmds: dict[int, bytes] = qmds) -> bytes | None:
            content = memory.peek(address, nbytes) if len(qmds) < MOST_QMDS else None
            return content and qmds.setdefault(address, content)

        yield from _show(nv.decode(words, "nv", channel.gpu.arch, read))
        for place, content in qmds.items():
            yield f"QMD at {place:#x}:"
            yield from _rows(array("I", content))


def _direct(channel: Channel, layout: DirectRing, memory: Recorder) -> Iterator[str]:
    written, read = (core.view(address, 8).cast("Q")[0] for address in (layout.write_pointer, layout.read_pointer))
    yield f"write pointer {written:#x}, read pointer {read:#x}"
    # No packet crosses the end of a ring, so one begins at its start.
    nwords = ((written >> layout.pointer_shift) - 1) % layout.nwords + 1 if written else 0
    engine = "pm4" if channel.engine == "compute" else "sdma"
    packets = decode(bytes(core.view(layout.words, 4 * nwords)), engine, channel.gpu.arch)[-LAST_PACKETS:]
    yield from _show(packets)
    calls: list[dict[str, Any]] = [packet.fields for packet in packets if packet.name == "INDIRECT_BUFFER"]
    for call in calls[-1:]:
        yield f"indirect buffer at {call['addr']:#x}:"
        yield from _show(decode(_words(memory, call["addr"], call["ib_size"]), engine, channel.gpu.arch))


def _words(memory: Recorder, address: int, nwords: int) -> list[int]:
    return array("I", memory.peek(address, 4 * min(nwords, MOST_WORDS)) or b"").tolist()


def _show(packets: Sequence[Packet]) -> Iterator[str]:
    yield from _rows(list(itertools.chain.from_iterable(packet.words for packet in packets)))
    if packets:
        yield format_packets(packets)


def _rows(words: Sequence[int]) -> Iterator[str]:
    """As `hcq decode` reads them."""
    for start in range(0, len(words), 8):
        yield f"  {4 * start:04x}: {' '.join(f'{word:08x}' for word in words[start : start + 8])}"
