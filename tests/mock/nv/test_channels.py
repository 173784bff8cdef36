"""The mock NVIDIA channel and its copy engine: right streams work, and each omission is caught."""

import struct

import pytest

import hcq
from hcq.mock import RaceError, RuleError
from tests.mock.nv.client import (
    COMPUTE,
    COPY,
    ENTRIES,
    HOST,
    Client,
    acquire,
    copy,
    copy_release,
    high_low,
    method,
    release,
    semaphore,
    view,
    words,
)

ASYNC_COPY_ENGINE = 0xB
PIPELINED = 0x181


@pytest.fixture
def card():
    return Client().gpus[0]


@pytest.mark.parametrize("own", [True, False])
def test_the_ring_wraps(own):
    gpu = Client(own=own).gpus[0]
    channel, signal = gpu.channel(), gpu.host()
    for value in range(1, 3 * ENTRIES):
        channel.run(release(signal, value))
        assert words(signal)[0] == value


@pytest.mark.parametrize(("arch", "get"), [("sm_90", 2), ("sm_120", 0)])
def test_blackwell_reports_no_read_pointer(arch, get):
    gpu = Client(arch).gpus[0]
    channel = gpu.channel()
    channel.run(release(gpu.host(), 1))
    assert words(channel.ring + 512 + 0x88)[0] == get


def test_work_without_a_doorbell_never_runs(card):
    channel, signal = card.channel(), card.host()
    card.client.machine.run()
    channel.submit(release(signal, 1), ring=False)
    with pytest.raises(hcq.WaitTimeoutError, match="doorbell"):
        card.system.idle(lambda: words(signal)[0] == 1)


def test_a_token_is_more_than_the_channels_number():
    gpu = Client("sm_120").gpus[0]
    channel = gpu.channel()
    channel.ring_doorbell(channel.token & 0xFFFF)
    with pytest.raises(RuleError, match="token of no channel"):
        gpu.client.machine.run()


def test_polling_finds_both_channels_behind_one_doorbell():
    gpu = Client(own=False).gpus[0]
    first, second, signal = gpu.channel(), gpu.channel(ASYNC_COPY_ENGINE), gpu.host()
    first.submit(release(signal, 1))
    second.run(acquire(signal, 1), release(signal, 2))
    assert words(signal)[0] == 2


@pytest.mark.parametrize("reached_the_wait", [False, True])
def test_words_behind_a_wait_may_not_be_patched(card, reached_the_wait):
    channel, signal = card.channel(), card.host()
    address = channel.submit(acquire(signal, 1), release(signal + 16, 5))
    card.client.machine.run() if reached_the_wait else card.host()
    words(address, 12)[9] = 6
    words(signal)[0] = 1
    with pytest.raises(RuleError, match="changed after it was submitted"):
        card.client.machine.run()


def test_a_full_ring_may_not_be_overwritten(card):
    channel, signal = card.channel(), card.host()
    channel.run(acquire(signal, 1))
    for count in range(ENTRIES + 1):
        channel.run([0] * (1 + count))
    words(signal)[0] = 1
    with pytest.raises(RuleError, match="overwritten before the GPU had reached it"):
        card.client.machine.run()


def test_every_kind_of_header_sets_the_same_registers(card):
    channel, signal = card.channel(), card.host()
    high, low = high_low(signal)
    repeated, immediate, once = [0x6002_0017, 4, low], [0x8000_0018 | high << 16], [0xA003_0019, 7, 1, 9]
    channel.run(repeated, immediate, [0], once, method(HOST, 0x6C, 0x0100_0001), [0xE000_0000], release(signal, 99))
    assert words(signal, 2).tolist() == [7, 9]


def test_a_methods_data_may_go_on_in_the_next_entry(card):
    channel, signal = card.channel(), card.host()
    command = release(signal, 3)
    channel.submit(command[:2])
    channel.run(command[2:])
    assert words(signal)[0] == 3


@pytest.mark.parametrize(
    ("operation", "payload", "holds", "passes"),
    [
        (0, 5, 6, 5),
        (2, 1 << 31, 5, (1 << 32) - 1),
        (3, (1 << 32) - 1, (1 << 32) - 2, 1),
        (4, 0b0110, 0b1001, 0b0100),
        (5, (1 << 32) - 2, 1, 2),
        (0x0100_0002, 1 << 32, (1 << 32) - 1, 1 << 32),
    ],
)
def test_each_acquire_holds_until_its_condition_is_met(card, operation, payload, holds, passes):
    channel, signal = card.channel(), card.host()
    cell = view(signal, 8).cast("Q")
    cell[0] = holds
    channel.run(semaphore(signal, payload, operation), release(signal + 16, 1))
    assert words(signal + 16)[0] == 0
    cell[0] = passes
    card.client.machine.run()
    assert words(signal + 16)[0] == 1


@pytest.mark.parametrize(
    ("operation", "after"),
    [(0x0000_0001, "05000000" + "ff" * 4), (0x0100_0001, "0500000006000000"), (0x0200_0001, "0500000000000000")],
)
def test_a_release_writes_as_many_bytes_as_it_says(card, operation, after):
    channel, signal = card.channel(), card.host()
    view(signal, 16)[:] = b"\xff" * 16
    channel.run(semaphore(signal, 6 << 32 | 5, operation))
    assert view(signal, 8).hex() == after
    assert (view(signal + 8, 8) == b"\xff" * 8) == (operation != 0x0200_0001)


@pytest.mark.parametrize(
    ("reduction", "expected"), [(0x0000_0006, 0xFFFF_FFFE), (0x8000_0006, 3), (0x2800_0006, 1), (0x3000_0006, 0)]
)
def test_a_reduction_combines_the_payload_with_the_value(card, reduction, expected):
    channel, signal = card.channel(), card.host()
    words(signal)[0] = 0xFFFF_FFFE
    channel.run(semaphore(signal, 3, reduction))
    assert words(signal)[0] == expected


@pytest.mark.parametrize(("arch", "xid"), [("sm_80", 31), ("sm_90", None)])
def test_a_host_semaphore_has_forty_address_bits_before_hopper(arch, xid):
    client = Client(arch)
    gpu, alias = client.gpus[0], 1 << 41
    channel, signal = gpu.channel(), gpu.host()
    client.handles[alias] = client.handles[signal]
    client.uvm("CREATE_EXTERNAL_RANGE", base=alias, length=4096)
    gpu.map(alias)
    channel.run(release(alias, 1))
    assert (channel.xid, words(signal)[0]) == (xid, 0 if xid else 1)


@pytest.mark.parametrize(
    ("command", "xid", "reason"),
    [
        ([0xC000_0000], 32, "not a method header"),
        (method(5, 0x100, 0), 32, "traps to software"),
        (method(HOST, 0x4, 0), 32, "has no method 0x4"),
        (semaphore(0x1008, 0, 0x0200_0001), 32, "aligned to 16"),
        (semaphore(0x1004, 0, 0x0100_0002), 32, "aligned to 8"),
        (method(COPY, 0, 0xC6B5), 32, "names class C6B5"),
        (method(COMPUTE, 0, 0xC6C0), 13, "names class C6C0"),
        (method(COMPUTE, 0x3FFC, 0), 69, "has no method 0x3ffc"),
        (method(0, 0x110, 0), 69, "subchannel 0"),
        (method(COPY, 0x300, 0x1182), 39, "physical addresses"),
    ],
)
def test_a_malformed_stream_kills_the_channel_with_its_xid(card, command, xid, reason):
    channel, signal = card.channel(), card.host()
    with pytest.raises(RuleError, match=f"{reason}.*Xid {xid}"):
        channel.run(command, release(signal, 1))
    channel.run(release(signal, 2))
    assert (channel.xid, words(signal)[0]) == (xid, 0)


def test_an_entry_without_words_is_a_control_entry(card):
    channel = card.channel()
    channel.submit_entry(0x7F_0000_0000)
    with pytest.raises(RuleError, match="control entry"):
        card.client.machine.run()


def test_an_unmapped_pushbuffer_faults_in_its_turn(card):
    channel, signal = card.channel(), card.host()
    channel.submit(release(signal, 1))
    channel.submit_entry(0x5000 | 1 << 42)
    card.client.machine.run()
    assert (words(signal)[0], channel.xid) == (1, 31)


def test_a_fault_spares_other_groups(card):
    faulty, healthy, signal = card.channel(), card.channel(ASYNC_COPY_ENGINE), card.host()
    faulty.run(copy(signal, 0x5000, 4))
    healthy.run(copy_release(signal, 1))
    assert (faulty.xid, healthy.xid, words(signal)[0]) == (31, None, 1)


def test_a_write_through_a_read_only_mapping_faults(card):
    channel, memory = card.channel(), card.host()
    card.map(memory, kind=3)
    channel.run(copy(memory, card.host(), 4))
    assert channel.xid == 31


def test_a_copy_of_lines_skips_what_lies_between_them(card):
    channel, source, dest = card.channel(ASYNC_COPY_ENGINE), card.host(), card.host()
    view(source, 12)[:] = b"abcdefghijkl"
    channel.run(method(COPY, 0x400, *high_low(source), *high_low(dest), 4, 3, 2, 3), method(COPY, 0x300, 0x382))
    assert view(dest, 10) == b"ab\0ef\0ij\0\0"


@pytest.mark.parametrize(
    ("components", "element"), [(0x4, b"a"), (0x10004, b"ab"), (0x30004, b"abcd"), (0x0103_0054, b"abcdefgh")]
)
def test_a_fill_counts_elements(card, components, element):
    channel, dest = card.channel(ASYNC_COPY_ENGINE), card.host()
    channel.run(method(COPY, 0x700, *struct.unpack("II", b"abcdefgh"), components), copy(dest, 0, 3, 0x582))
    assert view(dest, 32) == (3 * element).ljust(32, b"\0")


def test_the_a100s_copy_engine_has_no_64_bit_semaphores():
    def signal_on(arch):
        gpu = Client(arch).gpus[0]
        signal = gpu.host()
        gpu.channel().run(method(COPY, 0x24C, 2), copy_release(signal, 1, 0x0800_000C))
        return words(signal, 2).tolist()

    assert signal_on("sm_86") == [1, 2]
    with pytest.raises(RuleError, match="C6B5 has no method 0x24c"):
        signal_on("sm_80")


def test_a_pipelined_copy_races_with_the_one_before_it(card):
    channel, (first, second, third) = card.channel(ASYNC_COPY_ENGINE), (card.vram() for _ in range(3))
    channel.run(copy(second, first, 64), copy(third, second, 64), copy(third + 64, first, 64, PIPELINED))
    with pytest.raises(RaceError, match="put a barrier"):
        channel.run(copy(second, first, 64), copy(third, second, 64, PIPELINED))


@pytest.mark.parametrize("left_out", [None, "the acquire", "the wait for idle"])
def test_a_copy_on_another_channel_needs_a_release_that_waits_and_an_acquire(card, left_out):
    producer, consumer = card.channel(ASYNC_COPY_ENGINE), card.channel(ASYNC_COPY_ENGINE + 1)
    source, middle, dest, signal = (card.host() for _ in range(4))
    view(source, 4)[:] = b"data"
    producer.submit(copy(middle, source, 4), semaphore(signal, 1, 1 if left_out == "the wait for idle" else 0x10_0001))
    commands = [] if left_out == "the acquire" else acquire(signal, 1), copy(dest, middle, 4)
    if left_out:
        with pytest.raises(RaceError, match="a signal and a wait"):
            consumer.run(*commands)
    else:
        consumer.run(*commands)
        assert view(dest, 4) == b"data"
