"""QMDs, with the bit positions of NVIDIA's clc6c0qmd.h, clcbc0qmd.h and clcdc0qmd.h, and the order of launches."""

import struct
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcq.compiler.binary import ParameterLayout
from hcq.nv.chips import CHIPS
from hcq.nv.loader import Bank
from hcq.nv.qmd import LAYOUTS

IMAGE, MODULE, PROGRESS = 0x12_3456_0000, 0x3456_789A_0000, 0x10_0000_0040
GRID, BLOCK = (70000, 3, 5), (64, 4, 2)
KERNEL = {"static_shared": 100, "scratch": 1024, "banks": {3: Bank(0x800, 48)}}
# 1024 reserved, 100 static and 20000 dynamic, rounded up to 256. Registers allow three blocks, which need 64 KiB.
SHARED = 21248

# Every bit that is set in the QMD of the launch above, as (high, low): value.
QMDS = {
    "sm_80": {
        (583, 580): 3,
        (133, 128): 0x3F,
        (134, 134): 1,
        (378, 378): 1,
        (382, 382): 1,
        (1663, 1656): 0x80,
        (191, 186): 0b101111,
        (369, 368): 1,
        (415, 384): 70000,
        (431, 416): 3,
        (463, 448): 5,
        (607, 592): 64,
        (623, 608): 4,
        (639, 624): 2,
        (656, 648): 40,
        (767, 763): 3,
        (1584, 1536): MODULE + 0x100,
        (561, 544): SHARED,
        (567, 562): 9,
        (662, 657): 17,
        (574, 569): 42,
        (1623, 1600): 0x640,
        (647, 640): 0b1001,
        (1072, 1024): IMAGE + 256,
        (1074, 1074): 1,
        (1087, 1075): 0x180 >> 4,
        (1264, 1216): MODULE + 0x800,
        (1266, 1266): 1,
        (1279, 1267): 3,
    },
    "sm_90": {
        (583, 580): 4,
        (25, 23): 2,
        (21, 16): 0x3F,
        (568, 568): 1,
        (569, 569): 1,
        (543, 536): 0x90,
        (607, 602): 0b101111,
        (1137, 1136): 1,
        (1055, 1024): 70000,
        (1071, 1056): 3,
        (1103, 1088): 5,
        (1167, 1152): 64,
        (1183, 1168): 4,
        (1199, 1184): 2,
        (1208, 1200): 40,
        (1215, 1211): 3,
        (1272, 1216): MODULE + 0x100,
        (601, 584): SHARED,
        (613, 608): 9,
        (625, 620): 17,
        (619, 614): 58,
        (567, 544): 0x640,
        (447, 416): 0x9009,
        (1586, 1536): IMAGE + 512 >> 6,
        (1599, 1587): 0x230 >> 4,
        (1778, 1728): MODULE + 0x800 >> 6,
        (1791, 1779): 3,
    },
    "sm_120": {
        (471, 468): 5,
        (153, 151): 2,
        (149, 144): 0x3F,
        (456, 456): 1,
        (457, 457): 1,
        (455, 448): 0xA4,
        (477, 472): 0b101111,
        (625, 624): 1,
        (1279, 1248): 70000,
        (1295, 1280): 3,
        (1327, 1312): 5,
        (1103, 1088): 64,
        (1119, 1104): 4,
        (1127, 1120): 2,
        (1136, 1128): 40,
        (1141, 1137): 3,
        (1076, 1024): MODULE + 0x100 >> 4,
        (1162, 1152): SHARED >> 7,
        (1168, 1163): 9,
        (1180, 1175): 17,
        (1174, 1169): 26,
        (1215, 1200): 0x640 >> 4,
        (1887, 1856): 0x9009,
        (1394, 1344): IMAGE + 512 >> 6,
        (1407, 1395): 0x3A0 >> 4,
        (1586, 1536): MODULE + 0x800 >> 6,
        (1599, 1587): 3,
    },
}
# What a link adds: the successor's address, then enable, action and prefetch; and a one-word release of the count.
LINKS = {
    "sm_80": {(511, 480): IMAGE + 768 >> 8, (516, 512): 0b10011, (823, 823): 1, (831, 830): 1}
    | {(807, 768): PROGRESS, (863, 832): 1},
    "sm_90": {(479, 448): IMAGE + 1280 >> 8, (372, 368): 0b10011, (320, 320): 1, (322, 321): 1}
    | {(696, 640): PROGRESS, (735, 704): 1},
    "sm_120": {(415, 384): IMAGE + 1536 >> 8, (340, 336): 0b10011, (288, 288): 1, (290, 289): 1}
    | {(536, 480): PROGRESS, (575, 544): 1},
}


def packed(fields, arch):
    assert all(value >> high - low + 1 == 0 for (high, low), value in fields.items())
    return sum(value << low for (_, low), value in fields.items()).to_bytes(256 if arch == "sm_80" else 512, "little")


@pytest.mark.parametrize("arch", QMDS)
def test_qmd_has_exactly_the_documented_bits(encode, launch, arch):
    image = encode("compute", lambda e: e.launch(launch(GRID, BLOCK, 20000, arch, **KERNEL)), arch=arch)
    assert image.data.startswith(packed(QMDS[arch], arch))


@pytest.mark.parametrize("arch", QMDS)
def test_a_dependent_launch_is_scheduled_by_the_qmd_before_it(encode, launch, arch):
    def record(encoder):
        encoder.launch(launch(GRID, BLOCK, 20000, arch, **KERNEL))
        encoder.barrier()
        encoder.launch(launch(arch=arch))

    image = encode("compute", record, arch=arch)
    assert image.data.startswith(packed(QMDS[arch] | LINKS[arch], arch))
    assert image.words == [0x2001_20AD, IMAGE >> 8, 0x2001_20B0, 10, 0x2005_0017, 0x40, 0x10, 0, 0, 0x10_0001]


@pytest.mark.parametrize(
    ("arch", "bank", "base", "block", "grid", "stack", "local_window", "dynamic", "own", "constants"),
    [
        ("sm_80", 256, 0x160, 0x0, 0xC, 0x28, 0x20, 0x2C, (0x40, 0), 0x50),
        ("sm_90", 512, 0x210, 0x0, 0xC, 0x28, 0x20, 0x2C, (0x198, 0x210), 0xD0),
        ("sm_120", 512, 0x380, 0x360, 0x370, 0x37C, 0x2F8, 0x2AC, (0x348, 0x380), 0x120),
    ],
)
def test_bank_0_holds_what_compiled_code_reads(
    encode, launch, arch, bank, base, block, grid, stack, local_window, dynamic, own, constants
):
    dispatch = launch(GRID, BLOCK, 20000, arch, parameters=(ParameterLayout(0, 8), ParameterLayout(12, 2)), **KERNEL)
    content = encode("compute", lambda e: e.launch(dispatch, (MODULE, -2)), arch=arch).data[bank:]
    assert struct.unpack_from("<QIhH", content, base) == (MODULE, 0, -2, 0)
    assert struct.unpack_from("<3I", content, block) == BLOCK
    assert struct.unpack_from("<3I", content, grid) == GRID
    assert struct.unpack_from("<I", content, stack) == (0xFFFDC0,)
    assert struct.unpack_from("<Q", content, local_window) == (0x7293_0000_0000,)
    assert struct.unpack_from("<I", content, dynamic) == (20000,)
    assert struct.unpack_from("<Q", content, own[0]) == (IMAGE + bank + own[1],)
    assert struct.unpack_from("<Q", content, constants) == (MODULE + 0x800,)


def carveouts(image):
    """In KiB, for one block and for a full SM."""
    descriptor = LAYOUTS[CHIPS[image.arch].qmd_version].unpack(array("I", image.data[:256]))
    return tuple(4 * (descriptor[f"{name}_SM_CONFIG_SHARED_MEM_SIZE"] - 1) for name in ("MIN", "TARGET"))


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "kib"),
    [
        ("sm_90", 1, 32, 0, (32, 32)),  # as libcuda's on an H100
        ("sm_90", 1024, 32, 15 << 10, (32, 32)),
        ("sm_90", 1024, 32, (15 << 10) + 1, (32, 64)),
        ("sm_90", 256, 32, 16 << 10, (32, 164)),
        ("sm_90", 256, 40, 16 << 10, (32, 132)),  # registers for 6 blocks
        ("sm_90", 256, 255, 16 << 10, (32, 32)),
        ("sm_90", 65, 32, 2 << 10, (32, 64)),  # 21 blocks of 3 warps
        ("sm_90", 32, 32, 120 << 10, (132, 132)),  # no carve-out holds two
        ("sm_90", 1024, 32, 227 << 10, (228, 228)),
        ("sm_80", 32, 32, 1 << 10, (32, 64)),
        ("sm_86", 32, 32, 1 << 10, (32, 32)),  # 16 blocks
        ("sm_89", 32, 32, 1536, (32, 64)),  # 24 blocks
        ("sm_100", 32, 32, 1536, (32, 100)),
        ("sm_120", 32, 32, 1536, (32, 64)),
    ],
)
def test_shared_memory_fits_a_full_sm_and_no_more(encode, launch, patched, arch, threads, registers, shared, kib):
    def record(encoder, threads=threads, shared=shared):
        encoder.launch(launch(block=(threads, 1, 1), shared=shared, arch=arch, registers=registers))

    assert carveouts(encode("compute", record, *(threads, shared) if patched else (), arch=arch)) == kib


def test_an_option_gives_every_launch_the_most_shared_memory(encode, launch):
    assert carveouts(encode("compute", lambda e: e.launch(launch()), carveout="max")) == (228, 228)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    arch=st.sampled_from(list(QMDS)),
    grid=st.tuples(st.integers(1, 2**31 - 1), st.integers(1, 65535), st.integers(1, 65535)),
    block=st.tuples(st.integers(1, 64), st.integers(1, 4), st.integers(1, 4)),
    shared=st.integers(0, 99 << 10),
    symbolic=st.lists(st.booleans(), min_size=7, max_size=7),
)
def test_a_patched_launch_equals_one_recorded_afresh(encode, launch, arch, grid, block, shared, symbolic):
    values = (*grid, *block, shared)

    def record(encoder, *slots):
        sizes = [slot if chosen else value for slot, value, chosen in zip(slots, values, symbolic, strict=True)]
        encoder.launch(launch(tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], arch))

    fresh = encode("compute", lambda e: e.launch(launch(grid, block, shared, arch)), arch=arch)
    assert encode("compute", record, *values, arch=arch) == fresh
    described = fresh.packets()[-1].fields["qmd"]
    assert (described["grid"], described["block"], described["program"]) == (grid, block, MODULE + 0x100)
    assert 0 <= described["shared_bytes"] - 1024 - shared < 256


def guarantees(packets):
    """For each launch, known by its grid's width: the launches and waits that are over before it, and the progress."""
    started, over, progress, found = set(), set(), 0, {}
    for name, fields, _ in packets:
        if name == "SEM_EXECUTE" and fields["OPERATION"] == "RELEASE":
            over |= started
            progress = fields["payload"] if fields["address"] == PROGRESS else progress
        elif name == "SEM_EXECUTE":
            over.add(fields["payload"])
        elif "qmd" in fields:
            before = set(over)
            for qmd in (fields["qmd"], *fields.get("chained", ())):
                step = qmd["grid"][0]
                assert step not in found
                found[step] = (set(before), progress)
                before.add(step)
                started.add(step)
                progress = qmd.get("RELEASE_SEMAPHORE0_PAYLOAD_LOWER", progress)
    return found, progress


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    steps=st.lists(st.sampled_from(["launch"] * 3 + ["barrier"] * 3 + ["symbolic", "wait", "signal"]), max_size=14),
    chain=st.sampled_from([0, 1, 1]),
)
def test_every_launch_runs_once_and_after_all_that_it_must(encode, launch, steps, chain):
    def record(encoder, zero):
        for number, step in enumerate(steps, 1):
            if step in ("launch", "symbolic"):
                encoder.launch(launch((number if step == "launch" else zero + number, 1, 1)))
            elif step == "barrier":
                encoder.barrier()
            else:
                getattr(encoder, step)(0x1000, number)

    packets = encode("compute", record, 0, chain=chain).packets()
    found, final_progress = guarantees(packets)
    launches, required, earliest = [], set(), 0
    for number, step in enumerate(steps, 1):
        if step in ("launch", "symbolic"):
            assert found.pop(number) == (required, earliest)
            launches.append(number)
        elif step == "wait":
            required = required | {number}
        else:
            required, earliest = required | set(launches), len(launches)
    assert (found, final_progress) == ({}, 0)
    assert chain or not any("chained" in packet.fields for packet in packets)


def test_a_long_chain_is_one_launch_in_the_pushbuffer(encode, launch):
    def record(encoder):
        for width in range(1, 101):
            encoder.launch(launch((width, 1, 1)))
            encoder.barrier()

    (sent,) = [packet.fields for packet in encode("compute", record).packets() if "qmd" in packet.fields]
    assert [qmd["grid"][0] for qmd in sent["chained"]] == list(range(2, 101))
