"""PM4 and SDMA packets, written as numbers: what they do, and what is caught when a stream lacks something."""

import struct

import pytest

from hcq.errors import WaitTimeoutError
from hcq.mock import RaceError, RuleError
from tests.mock.amd.client import (
    GTT,
    INVALIDATE,
    PM4,
    SDMA,
    VRAM,
    WRITABLE,
    WRITE_BACK,
    Client,
    copy,
    fence,
    fill,
    halves,
    indirect_buffer,
    packet3,
    poll,
    release_mem,
    set_word,
    view,
    wait_reg_mem,
    word,
)


def hand_over(client, without=None, as_hcq=True):
    """One copy queue fills VRAM, and another reads it. Returns the first word that the second saw."""
    data, result, signals = client.allocate(flags=VRAM | WRITABLE), client.allocate(), client.allocate()
    producer = {"fill": fill(data, 7, 64), "write-back": WRITE_BACK, "signal": fence(signals, 1)}
    consumer = {"wait": poll(signals, 1), "invalidation": INVALIDATE, "copy": copy(result, data + 16, 64)}
    rings = [client.ring(SDMA, as_hcq=as_hcq) for _ in range(2)]
    rings[0].submit(*(packet for name, packet in consumer.items() if name != without), fence(signals + 64, 1))
    rings[1].submit(*(packet for name, packet in producer.items() if name != without), doorbell=without != "doorbell")
    client.wait(signals + 64, 1)
    client.machine.run()
    return word(result)


@pytest.mark.parametrize("schedule", ["lazy", "random", "thread"])
@pytest.mark.parametrize("as_hcq", [True, False])
def test_a_correct_stream_passes(schedule, as_hcq):
    assert hand_over(Client(schedule=schedule), as_hcq=as_hcq) == 7


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("without", "error", "message"),
    [
        (
            "wait",
            RaceError,
            r"(?=.*COPY_LINEAR)(?=.*CONSTANT_FILL)(?=.*queue 0)(?=.*queue 1).* the 48 bytes from 0x\w+010 ",
        ),
        ("write-back", RuleError, "missing cache maintenance"),
        ("invalidation", RuleError, "missing cache maintenance"),
        ("signal", WaitTimeoutError, r"copy queue 0 waits for the signal at 0x\w+ to be >= 1, but it is 0"),
        ("doorbell", WaitTimeoutError, "copy queue 1 has work, but its doorbell was not rung"),
    ],
)
def test_whatever_is_dropped_from_it_is_caught(without, error, message, seed):
    with pytest.raises(error, match=f"{message}.*seed {seed}"):
        hand_over(Client(seed=seed), without)


def test_hcqs_caution_about_caches_does_not_bind_other_clients_but_ordering_does():
    assert hand_over(Client(), without="invalidation", as_hcq=False) == 7
    with pytest.raises(RaceError):
        hand_over(Client(), without="wait", as_hcq=False)


@pytest.mark.parametrize("fenced", [True, False])
def test_copies_of_one_queue_overlap_unless_a_fence_parts_them(fenced):
    client = Client()
    data = client.allocate()
    between = [fence(data + 1024, 0)] if fenced else []
    client.ring(SDMA).submit(fill(data, 3, 16), *between, copy(data + 16, data, 16), fill(data + 32, 4, 4))
    if fenced:
        client.machine.run()
        assert view(data, 40).cast("I").tolist() == [3] * 8 + [4, 0]
    else:
        with pytest.raises(RaceError, match="a barrier"):
            client.machine.run()


def test_waiting_for_an_earlier_value_does_not_order_later_work_even_if_that_has_run():
    client = Client()
    data, signals = client.allocate(), client.allocate()
    producer, consumer, gate = client.ring(SDMA), client.ring(SDMA), signals + 64
    consumer.submit(poll(signals, 1), *[fence(gate, 0)] * 200, fill(data, 2, 4))
    producer.submit(fence(signals, 1), fill(data, 1, 4), fence(signals, 2))
    with pytest.raises(RaceError):
        client.machine.run()


def test_the_host_can_order_two_queues():
    client = Client()
    data, signals = client.allocate(), client.allocate()
    first, second, third = (client.ring(SDMA) for _ in range(3))
    second.submit(poll(signals + 64, 1), fill(data, 2, 4), fence(signals, 2))
    first.submit(fill(data, 1, 4), fence(signals, 1))
    client.wait(signals, 1)
    set_word(signals + 64, 1)
    client.wait(signals, 2)
    third.submit(fill(data, 3, 4))
    client.machine.run()
    assert word(data) == 3


def test_a_lazy_machine_runs_only_as_far_as_the_host_waits():
    client = Client()
    signal = client.allocate()
    client.ring(PM4).submit(*(release_mem(signal, value) for value in range(1, 10)))
    client.allocate()
    assert word(signal) == 0
    client.wait(signal, 4)
    assert word(signal) == 4
    client.system.poll()
    assert word(signal) == 9


def interleaving(seed, schedule):
    client = Client(seed=seed, schedule=schedule)
    signal = client.allocate()
    rings = [client.ring(SDMA) for _ in range(3)]
    for index, ring in enumerate(rings):
        ring.submit(*(fence(signal, 100 * index + step) for step in range(1, 100)))
    seen = []
    while len(seen) < 99:
        client.system.idle(lambda: [word(signal)] != (seen[-1:] or [0]))
        seen.append(word(signal))
    return seen


@pytest.mark.parametrize("schedule", ["lazy", "random"])
def test_the_seed_decides_how_queues_interleave(schedule):
    assert interleaving(1, schedule) == interleaving(1, schedule) != interleaving(2, schedule)


def test_commands_changed_while_they_are_pending_are_caught():
    client = Client()
    commands, signals = client.allocate(), client.allocate()
    struct.pack_into("<8I", view(commands, 32), 0, *release_mem(signals, 1))
    client.ring(PM4).submit(wait_reg_mem(signals + 64, 1), indirect_buffer(commands, 8))
    client.machine.run()
    set_word(commands + 20, 2)
    set_word(signals + 64, 1)
    with pytest.raises(RuleError, match="changed after they were submitted"):
        client.wait(signals, 1)


def test_a_ring_that_is_overrun_is_caught():
    client = Client()
    ring, signal = client.ring(SDMA), client.allocate()
    for value in range(257):
        ring.submit(fence(signal, value))
    with pytest.raises(RuleError, match="overruns"):
        client.machine.run()


@pytest.mark.parametrize("as_hcq", [True, False])
def test_only_other_clients_may_wrap_a_packet_around_the_ring(as_hcq):
    client = Client()
    ring, signal = client.ring(PM4, as_hcq=as_hcq), client.allocate()
    ring.submit([0xFFFF1000] * 1020)
    client.machine.run()
    ring.submit(release_mem(signal, 5))
    if as_hcq:
        with pytest.raises(RuleError, match="crosses the end"):
            client.machine.run()
    else:
        client.machine.run()
        assert (word(signal), word(ring.created.read_pointer_address)) == (5, 4)


def test_commands_must_be_in_executable_memory():
    client = Client()
    event = client.call("CREATE_EVENT", event_type=8).event_id
    client.ring(PM4).submit(indirect_buffer(client.allocate(flags=GTT | WRITABLE), 1))
    assert client.wait_event(event, 10_000).memory_exception_data.failure.NoExecute


@pytest.mark.parametrize(
    ("kind", "packet", "message"),
    [
        (PM4, lambda address: (0x12345678,), "type 3"),
        (PM4, lambda address: packet3(0x2D, 0, 0), "DRAW_INDEX_AUTO"),
        (PM4, lambda address: packet3(0x15, 1, 1, 1), "cannot have 4 dwords"),
        (PM4, lambda address: release_mem(address, 1)[:5], "only 5 follow"),
        (PM4, lambda address: release_mem(address + 2, 1), "aligned to 4"),
        (PM4, lambda address: packet3(0x3F, *halves(address), 8), "VALID"),
        (PM4, lambda address: packet3(0x76, 0x100, 0), "compute registers"),
        (PM4, lambda address: packet3(0x15, 1, 1, 1, 0x8005), "COMPUTE_NUM_THREAD_X, which was never set"),
        (PM4, lambda address: packet3(0x15, 1, 1, 1, 0x5), "wave32"),
        (SDMA, lambda address: (4, *halves(address), 8, 0, 0), "no indirect buffers"),
        (SDMA, lambda address: (0x11, 0, 0, 0, 0), "GCR_REQ"),
        (SDMA, lambda address: (0x20D, *halves(address + 8)), "aligned to 32"),
        (SDMA, lambda address: fill(address + 1, 0, 4), "aligned to 4"),
        (SDMA, lambda address: copy(address + 1, address, 4), "overlapping"),
        (SDMA, lambda address: copy(address, address + 64, 2**32), "30 bits"),
    ],
)
def test_a_bad_packet_is_refused_by_name_at_every_wait(kind, packet, message):
    client = Client()
    signal = client.allocate()
    client.ring(kind).submit(packet(signal))
    for _ in range(2):
        with pytest.raises(RuleError, match=message):
            client.wait(signal, 9)


def test_packets_that_only_other_clients_send():
    client = Client()
    data = client.allocate()
    drain = packet3(0x46, 0x407)
    client.ring(PM4).submit(
        packet3(0x37, 0x100500, *halves(data), 1, 2, 3),  # WRITE_DATA
        drain,
        packet3(0x40, 0x110202, *halves(data), *halves(data + 16)),  # COPY_DATA of 64 bits
        packet3(0x50, 0x40300000, 9, 0, *halves(data + 24), 8),  # DMA_DATA from a pattern
        packet3(0x93, 0x13, *halves(data + 32), 5, 1, 0xFFFFFFFF, 0xFFFFFFFF, 4),  # WAIT_REG_MEM64 for 2^32 + 5
        release_mem(data + 40, 1),
    )
    set_word(data + 32, 0xFFFFFFFF)
    client.ring(SDMA).submit((0x5E00000A, *halves(data + 32), 6, 0, 0, 0, 0), (2, *halves(data + 44), 1, 7, 8))
    client.machine.run()
    assert view(data, 52).cast("I").tolist() == [1, 2, 3, 0, 1, 2, 9, 9, 5, 1, 1, 7, 8]
