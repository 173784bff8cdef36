import random
import struct

import pytest

from hcq.runtime.printf import MAX_FIELD, Arguments, render


def rendered(template, *values):
    def encode(value):
        if isinstance(value, bytes):
            return value + bytes(8 - len(value) % 8)
        return struct.pack("<d", value) if isinstance(value, float) else struct.pack("<Q", value % 2**64)

    return b"".join(render(template.encode(), Arguments(b"".join(map(encode, values))))).decode()


@pytest.mark.parametrize(
    ("template", "values", "expected"),
    [
        ("%d %i %u", (-1, 2**32 + 5, -1), "-1 5 4294967295"),
        ("%hhd %hu %ld %llx %zu", (200, -1, -(2**40), -1, 2**40), f"-56 65535 {-(2**40)} {'f' * 16} {2**40}"),
        ("%+d|% d|%-4d|%04d|%.0d|%06.3d", (1, 2, 3, -4, 0, 5), "+1| 2|3   |-004||   005"),
        ("%#o %#x %#X %#x", (8, 255, 255, 0), "010 0xff 0XFF 0"),
        ("%*d|%*d|%.*f|%*.*f", (3, 1, -3, 2, -1, 0.5, 6, 1, 2.25), "  1|2  |0.500000|   2.2"),
        ("%e %G %#.0f %lf %05f", (1e10, 1e-10, 3.0, 0.1, float("inf")), "1.000000e+10 1E-10 3. 0.100000   inf"),
        ("%a %.1A", (0.75, -255.0), "0x1.8p-1 -0X2.0P+7"),
        ("%s|%5s|%-5s|%.2s|%s", (b"12345678", b"ab", b"ab", b"abc", b""), "12345678|   ab|ab   |ab|"),
        ("%c%3c%c", (65, 256 + 66, 0), "A  B\0"),
        ("%p %p", (0x1234, 0), "0x1234 (nil)"),
        ("100%% %d%", (1,), "100% 1%"),
        ("%n %y %1$d %5.3.2d %d", (0, 0, 7), "%n %y %1$d %5.3.2d 7"),
        ("%d %s|%f", (), "0 |0.000000"),
    ],
)
def test_conversions_follow_c(template, values, expected):
    assert rendered(template, *values) == expected


def test_fields_are_bounded():
    assert len(rendered("%" + "9" * 5000 + "d", 1)) == len(rendered("%*s", -(2**31), b"")) == MAX_FIELD
    assert len(rendered("%.*f", 2**31 - 1, 1e308)) == 309 + 1 + MAX_FIELD
    assert rendered("%.99999s", b"x" * 9999) == "x" * 9999


def test_any_format_with_any_arguments_gives_bounded_text():
    generator = random.Random(0)
    for _ in range(3000):
        template = bytes(generator.choices(b"%%%%*.$-+ #0019hlLzdxsfgacpn\xff", k=generator.randrange(20)))
        pieces = render(template, Arguments(generator.randbytes(generator.randrange(40))))
        assert all(len(piece) <= MAX_FIELD + 311 for piece in pieces)
