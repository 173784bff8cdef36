"""A recording's short cuts give the words and sites of its general path."""

import pytest

from hcq.amd import pm4, sdma
from hcq.encoding.image import Recording, Section, SlotTable
from hcq.encoding.layout import SemaphorePacket
from hcq.nv import copy, methods

PACKETS = {
    f"{module.__name__}.{name}": value
    for module in (pm4, sdma, methods, copy)
    for name, value in vars(module).items()
    if isinstance(value, SemaphorePacket)
}


def recorded(record):
    out = Recording(Section(SlotTable()), piece_words=16)
    for offset, value in ((0, 1), (64, 0x12345678), (4096, 0xFFFFFFFF), (128, 0)):
        record(out, out.data.address(offset), value)
    return out.content, out.sites, out.cuts


@pytest.mark.parametrize("packet", PACKETS.values(), ids=PACKETS)
def test_the_semaphore_of_a_graphs_edge(packet):
    def by_fields(out, *operands):
        out.packet(packet.layout, **dict(zip(packet.fields, operands, strict=True)))

    assert recorded(lambda out, *operands: out.semaphore(packet, *operands)) == recorded(by_fields)


def test_a_stream_is_cut_between_packets_and_as_late_as_it_can_be():
    out = Recording(Section(SlotTable()), piece_words=8)
    for nwords in (3, 5, 1, 20, 4, 4, 1):
        out.raw([0] * nwords)
    assert out.cuts == [0, 8, 9, 29, 37]
