"""Graphs whose launches read their QMDs and banks from a copy in VRAM."""

import pytest

import hcq
import hcq.nv.gpu  # it takes the size of the mirror before a test makes that smaller
from hcq.api.decode import decode
from hcq.graph.encode import Builder
from hcq.graph.passes.plan import Plan
from hcq.nv import mirror
from hcq.nv.chips import CHIPS
from hcq.nv.launch import MOST_LAUNCH_BYTES
from tests.graph.kernels import mix, read, words
from tests.nv.conftest import IMAGE, MIRROR

LAUNCH_BYTES = 1280


def chain(launch, count):
    def record(encoder):
        encoder.expect(count)
        for _ in range(count):
            encoder.barrier()
            encoder.launch(launch())

    return record


def transfers(image):
    moves = [packet.fields for packet in image.packets() if "nbytes" in packet.fields]
    return [(move["src"] - IMAGE, move["dest"], move["nbytes"]) for move in moves]


def test_launches_start_after_the_copy_and_point_only_into_it(encode, launch):
    image = encode("compute", chain(launch, 4))
    assert image.words[:16] == [
        *(0x2004_8100, *divmod(IMAGE, 1 << 32), *divmod(MIRROR, 1 << 32)),
        *(0x2001_8106, len(image.data)),
        *(0x2001_80C0, 0x200_0186),  # LAUNCH_DMA: linear, ordered, flushed for this GPU
        0x8000_001E,  # WFI
        0x8000_20A6,  # INVALIDATE_SKED_CACHES
        0x9010_25A6,  # INVALIDATE_SHADER_CACHES_NO_WFI: data and constants
        *(0x2001_20AD, MIRROR >> 8, 0x2001_20B0, 10),
    ]
    for offset in range(0, 3 * LAUNCH_BYTES, LAUNCH_BYTES):
        assert image.bits(479, 448, offset) << 8 == MIRROR + offset + LAUNCH_BYTES  # the successor
        assert image.bits(1586, 1536, offset) << 6 == MIRROR + offset + 512  # bank 0
        assert image.bits(63, 0, offset + 512 + 0x198) == MIRROR + offset + 512 + 0x210  # the parameters' own address


@pytest.mark.parametrize(("count", "options"), [(3, {}), (4, {"mirror": 0})])
def test_few_launches_and_the_option_do_without_it(encode, launch, count, options):
    assert encode("compute", chain(launch, count), **options).words[:2] == [0x2001_20AD, IMAGE >> 8]


def test_a_long_chain_fills_it_again_and_never_past_its_end(encode, launch, monkeypatch):
    monkeypatch.setattr(mirror, "MIRROR_BYTES", MOST_LAUNCH_BYTES + 2 * LAUNCH_BYTES)
    image = encode("compute", chain(launch, 7))
    found = transfers(image)
    last = 512 + 0x230  # a launch without the padding behind it
    lengths = [2 * LAUNCH_BYTES + last, 2 * LAUNCH_BYTES + last, last]
    assert found == [(3 * LAUNCH_BYTES * turn, MIRROR, length) for turn, length in enumerate(lengths)]
    assert image.words[16:22] == [0x2005_0017, 0x40, 0x10, 3, 0, 0x10_0001]  # three have ended before the second copy
    assert image.words[29:34] == image.words[7:12]
    sent = [packet.fields for packet in image.packets() if "qmd" in packet.fields]
    assert [1 + len(fields.get("chained", ())) for fields in sent] == [3, 3, 1]


def test_each_gpu_copies_only_its_own_launches():
    def step(*ys):
        for _ in range(10):
            for y in ys:
                mix[1, 1](y, y, 1, 1)

    with hcq.open("mock:sm_90*3") as gpus:
        graph = hcq.capture(step, *(words(gpu, 1) for gpu in gpus))
        executable = Builder(graph._runtime, Plan(graph._trace)).build()
        image = executable.snapshot()
        for section in executable.sections[1:]:
            packets = decode(image[section.start : section.stop], "nv", "sm_90")
            (nbytes,) = [packet.fields["nbytes"] for packet in packets if "nbytes" in packet.fields]
            assert 9 * LAUNCH_BYTES < nbytes <= 10 * LAUNCH_BYTES


@pytest.mark.parametrize("arch", CHIPS)
def test_two_gpus_refill_their_own(arch, monkeypatch):
    monkeypatch.setattr(mirror, "MIRROR_BYTES", MOST_LAUNCH_BYTES + 3 * LAUNCH_BYTES)

    def step(first, second, blocks):
        for index in range(9):
            mix[blocks if index == 4 else 1, 1](first, first, 1, 1)
            mix[1, 1](second, second, 2, 1)
        hcq.copy(second[1:], first)

    with hcq.open(f"mock:{arch}*2") as (one, other):
        graph = hcq.capture(step, words(one, 1), words(other, 1, 0), 1)
        for blocks in (1, 0, 1):
            graph(words(one, 1), second := words(other, 1, 0), blocks)
            assert read(second) == [5**9, 4 ** (8 + blocks)]
