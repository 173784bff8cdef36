import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcq.errors import UsageError
from hcq.nv.chips import CHIPS
from hcq.nv.decode import decode

seeded = settings(derandomize=True, max_examples=100, deadline=None)
archs = st.sampled_from(list(CHIPS))
addresses = st.integers(0, 2**46).map(lambda address: address & ~7)
signal_addresses = st.integers(0, 2**40 - 1).map(lambda address: address & ~31)
words = st.integers(0, 2**32 - 1)


def names(stream, arch="sm_90"):
    return [packet.name for packet in decode(stream, "nv", arch)]


def test_each_method_is_a_packet_and_the_launch_gathers_them():
    stream = [0x2004_8100, 1, 0x1000, 2, 0x2000, 0x2001_8106, 64, 0x2001_80C0, 0x182]
    packets = decode(stream, "nv", "sm_80")
    assert [(packet.name, packet.words) for packet in packets] == [
        ("OFFSET_IN_UPPER", (0x2004_8100, 1)),
        ("OFFSET_IN_LOWER", (0x1000,)),
        ("OFFSET_OUT_UPPER", (2,)),
        ("OFFSET_OUT_LOWER", (0x2000,)),
        ("LINE_LENGTH_IN", (0x2001_8106, 64)),
        ("LAUNCH_DMA", (0x2001_80C0, 0x182)),
    ]
    expected = {"DATA_TRANSFER_TYPE": "NON_PIPELINED", "src": 0x1_0000_1000, "dest": 0x2_0000_2000, "nbytes": 64}
    assert expected.items() <= packets[-1].fields.items()


def test_what_the_stream_did_not_set_is_none():
    fields = decode([0x2001_80C0, 0x182], "nv", "sm_90")[0].fields
    assert (fields["src"], fields["dest"], fields["nbytes"]) == (None, None, None)


def test_a_copy_of_lines_with_a_wide_semaphore():
    stream = [0x2002_8106, 100, 7, 0x2004_8090, 1, 0x20, 5, 6, 0x2001_80C0, 0x0800_038E]
    fields = decode(stream, "nv", "sm_90")[-1].fields
    assert (fields["nbytes"], fields["address"], fields["payload"]) == (700, 0x1_0000_0020, 0x6_0000_0005)


def test_every_kind_of_header():
    assert names([0x6002_0002, 1, 2]) == ["NOP", "NOP"]  # the same method again
    assert names([0xA003_0017, 1, 2, 3]) == ["SEM_ADDR_LO", "SEM_ADDR_HI", "SEM_ADDR_HI"]  # one step only
    assert names([0x8000_001E]) == ["WFI"]
    assert names([0x0008_005C, 1, 2]) == ["SEM_ADDR_LO", "SEM_ADDR_HI"]  # the old format
    assert names([0, 0x0001_0010, 0xE000_0000, 0xC000_0000]) == ["NOP", "SET_SUB_DEV_MASK", "END_PB_SEGMENT", "UNKNOWN"]


def test_a_subchannel_follows_the_class_bound_to_it():
    assert names([0x2001_4000, 0xC8B5, 0x2001_40C0, 0]) == ["SET_OBJECT", "LAUNCH_DMA"]
    assert names([0x2001_2000, 0xCB97, 0x8000_2044]) == ["SET_OBJECT", "UNKNOWN"]  # a graphics class


def test_unknown_and_cut_off_packets_are_shown_as_such():
    assert decode([0x2001_83FF, 9, 0x2005_0017, 1, 2], "nv", "sm_90") == [
        ("UNKNOWN", {"subchannel": 4, "method": 0xFFC, "data": 9}, (0x2001_83FF, 9)),
        ("TRUNCATED", {"packet": "SEM_ADDR_LO", "missing_words": 3}, (0x2005_0017, 1, 2)),
    ]


def test_methods_that_only_libcuda_emits():
    stream = [0x2001_20C4, 0x900, 0xA003_2045, 0, 1, 2, 0xA003_2E06, 1, 2, 3, 0x2004_26C0, 1, 0x20, 5, 0x1000_0000]
    packets = decode(stream, "nv", "sm_90")
    assert [packet.name for packet in packets][:5] == [
        "SET_SPA_VERSION",
        "LOAD_MME_INSTRUCTION_RAM_POINTER",
        "LOAD_MME_INSTRUCTION_RAM",
        "CALL_MME_MACRO",
        "CALL_MME_DATA",
    ]
    assert packets[3].fields["index"] == 3
    assert {"address": 0x1_0000_0020, "payload": 5}.items() <= packets[-1].fields.items()


def test_an_inline_qmd_is_decoded(encode, launch):
    qmd = array("I", encode("compute", lambda e: e.launch(launch((7, 8, 9)))).data[:384])
    packets = decode([0x2062_20C6, 0x4000_0000, 0x0123_4567, *qmd], "nv", "sm_90")
    assert [packet.name for packet in packets][1:] == ["SET_INLINE_QMD_ADDRESS_B", "LOAD_INLINE_QMD_DATA"]
    assert (packets[2].fields["qmd_address"], packets[2].fields["qmd"]["grid"]) == (0x1_2345_6700, (7, 8, 9))


def test_a_qmd_that_the_stream_uploads_is_decoded_at_its_launch(encode, launch):
    qmd = array("I", encode("compute", lambda e: e.launch(launch((7, 8, 9)))).data[:384])
    stream = [0x2002_2062, 0x1, 0x2345_6700, 0x6060_206D, *qmd, 0x2001_20AD, 0x0123_4567, 0x2001_20B0, 3]
    assert decode(stream, "nv", "sm_90")[-1].fields["qmd"]["grid"] == (7, 8, 9)


def test_a_chain_that_loops_ends():
    looping = (1 << 368 | 0x10 << 448).to_bytes(384, "little")
    fields = decode([0x2001_20AD, 0x10, 0x2001_20B0, 3], "nv", "sm_90", lambda address, nbytes: looping)[-1].fields
    assert fields["chained"] == [{"qmd_address": 0x1000}]


def test_an_unknown_architecture_is_refused_naming_the_known_ones():
    with pytest.raises(UsageError, match=r"'sm_70'.*sm_80, sm_86"):
        decode([], "nv", "sm_70")


@seeded
@given(arch=archs, dest=addresses, src=addresses, nbytes=st.integers(1, 2**31))
def test_decoding_inverts_a_copy(encode, arch, dest, src, nbytes):
    image = encode("copy", lambda e, *slots: e.copy(*slots, 2**31), dest, src, nbytes, arch=arch)
    assert image == encode("copy", lambda e: e.copy(dest, src, nbytes, nbytes), arch=arch)
    assert {"dest": dest, "src": src, "nbytes": nbytes}.items() <= image.packets()[-1].fields.items()


@seeded
@given(dest=addresses, bits=st.integers(0, 2**64 - 1), size=st.sampled_from([1, 2, 4, 8]), count=st.integers(1, 2**28))
def test_decoding_inverts_a_fill(encode, dest, bits, size, count):
    pattern, nbytes = bits % (1 << 8 * size), count * size
    image = encode("copy", lambda e, to, value, length: e.fill(to, value, size, length, 2**31), dest, pattern, nbytes)
    assert image == encode("copy", lambda e: e.fill(dest, pattern, size, nbytes, nbytes))
    expected = {"dest": dest, "pattern": pattern, "itemsize": size, "nbytes": nbytes}
    assert expected.items() <= image.packets()[-1].fields.items()


@seeded
@given(
    engine=st.sampled_from(["compute", "copy"]),
    verb=st.sampled_from(["wait", "signal", "finish"]),
    address=signal_addresses,
    value=words,
)
def test_decoding_inverts_a_semaphore(encode, engine, verb, address, value):
    image = encode(engine, lambda e, *slots: getattr(e, verb)(*slots), address, value)
    *_, last = (packet for packet in image.packets() if packet.name != "WFI")
    assert {"address": address, "payload": value}.items() <= last.fields.items()


# Random words are nearly always headers of thousands of words, so most of these are short runs of real methods.
headers = st.builds(
    lambda operation, count, subchannel, method: operation << 29 | count << 16 | subchannel << 13 | method >> 2,
    st.sampled_from([1, 1, 3, 4, 5]),
    st.integers(0, 8),
    st.sampled_from([0, 1, 4]),
    st.sampled_from([0, 0x10, 0x5C, 0x188, 0x1B0, 0x240, 0x2B4, 0x300, 0x318, 0x400, 0x418, 0x700, 0x1B00, 0x3FFC]),
)


@settings(seeded, max_examples=300)
@given(arch=archs, stream=st.lists(headers | words, max_size=60))
def test_any_words_decode_and_each_belongs_to_one_packet(arch, stream):
    def read(address, nbytes):
        return random.Random(address).randbytes(nbytes) if address % 3 else None

    packets = decode(stream, "nv", arch, read)
    assert [word for packet in packets for word in packet.words] == stream
    assert all(packet.words for packet in packets)
