import struct

import numpy as np
import pytest

from hcq.encoding.structs import I32, U8, U16, U64, Array, BitField, Register, Struct
from hcq.errors import UsageError

POINT = Struct("point", 8, x=(0, I32), y=(4, U16))
PATH = Struct("path", 40, address=(0, U64), start=(8, POINT), rest=(16, Array(POINT, 2)), label=(32, Array(U8, 8)))
PACKET = Register(
    "PACKET", 0x6C, MODE=BitField(2, 0, WAIT=0, SIGNAL=5), VALID=BitField(8, 8, 4), COUNT=BitField(47, 36)
)


def test_a_record_has_the_bytes_of_its_c_struct():
    path = PATH(address=np.uint64(1 << 63), start=POINT(x=-2), rest=[{"y": 7}], label=b"hcq")
    assert path.raw == struct.pack("<Q" + "iH2x" * 3 + "8s", 1 << 63, -2, 0, 0, 7, 0, 0, b"hcq")
    assert (path.start.x, [point.y for point in path.rest], path.label) == (-2, [7, 0], b"hcq\0\0\0\0\0")


def test_a_view_writes_through_nested_structs_and_arrays():
    memory = bytearray(48)
    PATH.view(memory, 8).rest[1].x = -1
    assert memory == bytes(32) + b"\xff" * 4 + bytes(12)


@pytest.mark.parametrize("offset", [-1, 1])
def test_a_view_must_lie_inside_its_memory(offset):
    with pytest.raises(UsageError, match="path takes 40 bytes"):
        PATH.view(bytearray(40), offset)


def test_a_misspelt_field_raises():
    with pytest.raises(AttributeError, match="point has no field 'z'; it has x, y"):
        POINT(z=1)
    with pytest.raises(AttributeError, match="no field 'z'"):
        _ = POINT().z


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("address", -1),
        ("address", 1 << 64),
        ("address", 1.0),
        ("start", {"x": 1 << 31}),
        ("start", PATH()),
        ("rest", [{"y": 1}, {"y": 1 << 16}]),
        ("label", b"123456789"),
    ],
)
def test_a_value_that_does_not_fit_raises_and_changes_nothing(field, value):
    path = PATH()
    with pytest.raises(UsageError, match="holds"):
        setattr(path, field, value)
    assert not any(path.raw)


def test_an_index_past_an_array_raises():
    with pytest.raises(IndexError, match=r"path\.rest has 2 elements"):
        PATH().rest[2] = {"x": 1}


def test_a_layout_packs_numbers_and_names_across_dwords():
    packed = PACKET.encode(MODE="SIGNAL", COUNT=np.uint32(0xABC))
    assert packed == 0xABC0_0000_0005
    assert PACKET.decode(packed) == {"MODE": 5, "VALID": 0, "COUNT": 0xABC}
    assert (PACKET.dwords, PACKET["COUNT"].word, PACKET["COUNT"].shift, PACKET["COUNT"].mask) == (2, 1, 4, 0xFFF)
    assert [PACKET["MODE"].describe(value) for value in (5, 6)] == ["SIGNAL", "0x6"]


def test_only_an_indexed_field_has_copies():
    assert PACKET["VALID"][3].encode(1) == 1 << 20
    with pytest.raises(IndexError):
        PACKET["MODE"][1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"MODE": 8}, "PACKET.MODE: 0x8 does not fit in bits 2:0"),
        ({"MODE": -1}, "does not fit"),
        ({"MODE": "SIGNL"}, "they have WAIT, SIGNAL"),
        ({"MOOD": 0}, "PACKET has no field 'MOOD'"),
    ],
)
def test_a_layout_refuses_what_it_cannot_hold(values, message):
    with pytest.raises(UsageError, match=message):
        PACKET.encode(**values)
