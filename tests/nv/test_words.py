"""Exact words, worked out from NVIDIA's clc56f.h, clc6b5.h and clc6c0.h.

A header is `1 << 29 | count << 16 | subchannel << 13 | method >> 2`; with 4 for the 1, the count is the data.
"""

import numpy as np
import pytest

import hcq
from hcq.nv import compute, copy

ADDRESS = 0xAB_1234_5660
SOURCE, DEST = 0x1111_2222_3333, 0x4444_5555_6666
GIB = 1 << 30


@pytest.mark.parametrize("engine", ["compute", "copy"])
def test_wait_is_an_unsigned_32_bit_acquire_that_gives_way(encode, engine):
    words = encode(engine, lambda e: e.wait(ADDRESS, 0xFFFF_FFFF)).words
    assert words == [0x2005_0017, 0x1234_5660, 0xAB, 0xFFFF_FFFF, 0, 0x0000_1002]


def test_compute_signal_and_timestamp_wait_for_idle(encode):
    assert encode("compute", lambda e: e.signal(ADDRESS, 7)).words == [0x2005_0017, 0x1234_5660, 0xAB, 7, 0, 0x10_0001]
    assert encode("compute", lambda e: e.timestamp(ADDRESS)).words == [0x2005_0017, 0x1234_5660, 0xAB, 0, 0, 0x210_0001]


def test_copy_signal_and_timestamp_flush_first(encode):
    assert encode("copy", lambda e: e.finish(ADDRESS, 7)).words == [0x2003_8090, 0xAB, 0x1234_5660, 7, 0x2001_80C0, 0xC]
    assert encode("copy", lambda e: e.timestamp(ADDRESS)).words[3:] == [0, 0x2001_80C0, 0x14]


def test_memory_barrier_waits_then_issues_a_system_barrier(encode):
    host = [0x8000_001E, 0x2004_000A, 0, 0, 0, 0x2800_0000]
    assert encode("copy", lambda e: e.memory_barrier()).words == host
    assert encode("compute", lambda e: e.memory_barrier()).words == [*host, 0x9011_25A6]


@pytest.mark.parametrize(
    ("arch", "compute_class", "copy_class"),
    [
        ("sm_80", 0xC6C0, 0xC6B5),
        ("sm_86", 0xC7C0, 0xC7B5),
        ("sm_89", 0xC9C0, 0xC7B5),
        ("sm_90", 0xCBC0, 0xC8B5),
        ("sm_100", 0xCDC0, 0xC9B5),
        ("sm_120", 0xCEC0, 0xCAB5),
    ],
)
def test_a_channel_is_set_up_with_its_class_and_windows(context, arch, compute_class, copy_class):
    assert copy.set_up(context(arch).chip) == [0x2001_8000, copy_class]
    assert compute.set_up(context(arch)) == [
        *(0x2001_8000, copy_class),
        *(0x2001_2000, compute_class),
        *(0x2002_20A8, 0x7294, 0),  # SET_SHADER_SHARED_MEMORY_WINDOW
        *(0x2002_21EC, 0x7293, 0),  # SET_SHADER_LOCAL_MEMORY_WINDOW
    ]


def test_a_submission_starts_idle_and_with_fresh_caches(encode):
    assert encode("compute", lambda e: e.begin()).words == [
        0x8000_2044,  # WAIT_FOR_IDLE
        0x8000_20A6,  # INVALIDATE_SKED_CACHES
        0x9011_25A6,  # INVALIDATE_SHADER_CACHES_NO_WFI: code, data and constants
    ]


@pytest.mark.parametrize(("local_count", "count"), [("unlimited", 0xFF), ("tpcs", 66)])
def test_a_submission_points_at_local_memory(encode, local_count, count):
    image = encode("compute", lambda e: e.begin(), local_memory=(0x2345_6780_0000, 0x64_0000), local_count=local_count)
    assert image.words[1:8] == [0x2002_21E4, 0x2345, 0x6780_0000, 0x2003_20B9, 0, 0x64_0000, count]


def test_local_memory_is_sized_as_libcuda_sizes_its_default_stack(context, launch):
    assert context("sm_90").local_bytes(launch(scratch=1024).code) == 450 << 20
    assert context("sm_90").local_bytes(launch(scratch=0).code) == 0


def test_a_lone_copy_is_three_methods(encode):
    assert encode("copy", lambda e: e.copy(DEST, SOURCE, 1000, 1000)).words == [
        *(0x2004_8100, 0x1111, 0x2222_3333, 0x4444, 0x5555_6666),
        *(0x2001_8106, 1000),
        *(0x2001_80C0, 0x182),
    ]


@pytest.mark.parametrize(
    ("itemsize", "pattern", "remap"),
    [
        (1, 0xA5, [0xA5, 0, 0x4]),
        (2, 0xBEEF, [0xBEEF, 0, 0x1_0004]),
        (4, 0xDEAD_BEEF, [0xDEAD_BEEF, 0, 0x3_0004]),
        (8, 0xF123_4567_89AB_CDEF, [0x89AB_CDEF, 0xF123_4567, 0x103_0054]),
    ],
)
def test_a_fill_counts_elements(encode, itemsize, pattern, remap):
    assert encode("copy", lambda e: e.fill(0x4444_5555_6668, pattern, itemsize, 800, 800)).words == [
        *(0x2003_81C0, *remap),
        *(0x2002_8102, 0x4444, 0x5555_6668),
        *(0x2001_8106, 800 // itemsize),
        *(0x2001_80C0, 0x582),
    ]


@pytest.mark.parametrize(
    ("nbytes", "lengths"),
    [(0, []), (2 * GIB, [2 * GIB]), (2 * GIB + 1, [2 * GIB, 1]), (5 * GIB, [2 * GIB, 2 * GIB, GIB])],
)
def test_long_copies_are_split_and_empty_pieces_move_nothing(encode, nbytes, lengths):
    expected = [(SOURCE + 2 * GIB * index, DEST + 2 * GIB * index, length) for index, length in enumerate(lengths)]
    constant = encode("copy", lambda e: e.copy(DEST, SOURCE, nbytes, 5 * GIB))
    symbolic = encode("copy", lambda e, *slots: e.copy(*slots, 5 * GIB), DEST, SOURCE, nbytes)
    for image in (constant, symbolic):
        moves = [packet.fields for packet in image.packets() if "nbytes" in packet.fields]
        assert [(move["src"], move["dest"], move["nbytes"]) for move in moves] == expected
    assert symbolic.words[8::9][len(lengths) :] == [0] * (3 - len(lengths))


def test_only_the_copy_after_a_barrier_waits_for_earlier_ones(encode):
    def record(encoder, maybe_nothing):
        for length in (8, 8, None, 8, 8, None, maybe_nothing, 8):
            encoder.barrier() if length is None else encoder.copy(DEST, SOURCE, length, 8)

    assert encode("copy", record, 0).words[8::9] == [0x182, 0x181, 0x182, 0x181, 0, 0x182]


@pytest.mark.parametrize(("action", "grid", "sent"), [(3, 5, 3), (10, 5, 10), (3, 0, 0)])
def test_a_launch_sends_its_qmd_unless_its_grid_is_empty(encode, launch, action, grid, sent):
    image = encode("compute", lambda e, x, z: e.launch(launch((x, 1, z))), 2, grid, launch_action=action)
    assert image.words == [0x2001_20AD, 0x1234_5600, 0x2001_20B0, sent]


@pytest.mark.parametrize("engine", ["compute", "copy"])
def test_raw_words_stand_alone_but_wait_behind_a_barrier(encode, launch, engine):
    def record(encoder):
        encoder.launch(launch()) if engine == "compute" else encoder.copy(DEST, SOURCE, 8, 8)
        encoder.barrier()
        encoder.raw([0x2001_0002, 9])

    assert encode(engine, lambda e: (e.barrier(), e.raw([0x2001_0002, 9]))).words == [0x2001_0002, 9]
    assert encode(engine, record).words[-3:] == [0x8000_001E, 0x2001_0002, 9]


def test_an_nvc6b5_copy_before_and_after_update_copy():
    def words(dest, src, nbytes):
        offsets = (*divmod(src.address, 1 << 32), *divmod(dest.address, 1 << 32))
        return [0x2004_8100, *offsets, 0x2001_8106, nbytes, 0x2001_80C0, 0x182]

    with hcq.open("mock:sm_80") as (gpu,):
        first, second = gpu.array(np.full(100, 1, np.uint8)), gpu.array(np.full(100, 2, np.uint8), host=True)
        dest, other = gpu.zeros(100), gpu.zeros(100)
        queue = gpu.copy_queue().copy(dest, first)
        assert queue.words().tolist() == words(dest, first, 100)
        queue.submit().update_copy(0, dest=other, src=second, nbytes=60)
        assert queue.words().tolist() == words(other, second, 60)
        queue.submit()
        assert dest.numpy().tolist() == [1] * 100
        assert other.numpy().tolist() == [2] * 60 + [0] * 40


def test_the_host_lets_a_copy_engines_signal_land_before_it_waits(encode):
    """Otherwise a queue that has lowered a signal could pass its own next wait on the old value."""

    def names(record):
        packets = encode("copy", record).packets()
        return [packet.name for packet in packets if packet.name in ("LAUNCH_DMA", "WFI", "SEM_EXECUTE")]

    assert names(lambda e: (e.signal(ADDRESS, 0), e.wait(ADDRESS, 1))) == ["LAUNCH_DMA", "WFI", "SEM_EXECUTE"]
    assert names(lambda e: e.signal(ADDRESS, 0)) == ["LAUNCH_DMA", "WFI"]  # the next submission may wait
    assert names(lambda e: e.finish(ADDRESS, 1)) == ["LAUNCH_DMA"]
    assert names(lambda e: e.signal(e.out.data.address(0), 1)) == ["LAUNCH_DMA"]
