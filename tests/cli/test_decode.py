import io
import struct
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hcq
from hcq.cli import dumps, main

# A DISPATCH_DIRECT whose grid spells "#//*" and "| <>", and the header of a NOP with its one word.
WORDS = [0xC0031502, 0x2A2F2F23, 0x3E3C207C, 0x00000001, 0x00008045, 0xC0001000, 0x00000000]
BYTES = struct.pack("<7I", *WORDS)
DUMPS = {
    "binary": BYTES,
    "words": "c0031502 2a2f2f23 3e3c207c 00000001 00008045 c0001000 00000000",
    "upper case": "0XC0031502,0X2A2F2F23,0X3E3C207C,0X1,0X8045,0XC0001000,0,",
    "from Windows": "\ufeffC0031502\r\n2A2F2F23\r\n\r\n3E3C207C\r\n00000001\r\n00008045\r\nC0001000\r\n00000000",
    "a spreadsheet": '"c0031502";"2a2f2f23";"3e3c207c"\n;;\n"00000001";"00008045";"c0001000";"00000000"\n',
    "Python": "['0xc0031502', '0x2a2f2f23', '0x3e3c207c', '0x1', '0x8045', '0xc0001000', '0x0']",
    "C": """static const uint32_t ring[] = {  // face 00000002
        0xc0031502u, /* add 1,
        then 2 */ 0x2a2f2f23U, 0x3e3c207c, 1, /**/ 0x8045,  # dead beef
        0xc0001000, 0};""",
    "a title": "The ring after the hang:\n\nc0031502 2a2f2f23 3e3c207c 00000001 00008045 c0001000 00000000",
    "byte offsets": "0x0ff0: c0031502 2a2f2f23 3e3c207c 00000001\n0x1000: 00008045 c0001000 00000000",
    "word indices": "[ 8] 0xc0031502 0x2a2f2f23\n[10] 0x3e3c207c 0x1\n[12] 0x8045 0xc0001000\n[14] 0x0",
    "bare offsets": "00000000 c0031502 2a2f2f23 3e3c207c 00000001\n00000010 00008045 c0001000 00000000",
    "bare indices": "0 c0031502 2a2f2f23 3e3c207c 00000001\n4 00008045 c0001000 00000000",
    "colours": " ".join(f"\x1b[1;32m{word:08x}\x1b[0m" for word in WORDS),
    "bytes": BYTES.hex(" "),
    "escaped bytes": "".join(f"\\x{byte:02x}" for byte in BYTES),
    "xxd": """$ xxd ring
00000000: 0215 03c0 232f 2f2a 7c20 3c3e 0100 0000  ....#//*| <>....
00000010: 4580 0000 0010 00c0 0000 0000            E...........""",
    "xxd -e": """00000000: c0031502 2a2f2f23 3e3c207c 00000001  ....#//*| <>....
00000010: 00008045 c0001000 00000000           E...........""",
    "xxd -g4": """00000000: 021503c0 232f2f2a 7c203c3e 01000000  ....#//*| <>....
00000010: 45800000 001000c0 00000000           E...........""",
    "xxd -p": f"{BYTES[:26].hex()}\n{BYTES[26:].hex()}\n",
    "hexdump": """0000000 1502 c003 2f23 2a2f 207c 3e3c 0001 0000
0000010 8045 0000 1000 c000 0000 0000
000001c""",
    "hexdump -C": """00000000  02 15 03 c0 23 2f 2f 2a  7c 20 3c 3e 01 00 00 00  |....#//*| <>....|
00000010  45 80 00 00 00 10 00 c0  00 00 00 00              |E...........|
0000001c""",
    "od -t x4z": """0000000 c0031502 2a2f2f23 3e3c207c 00000001  >....#//*| <>....<
0000020 00008045 c0001000 00000000           >E...........<
0000034""",
    "gdb": """(gdb) x/7wx ring
0x7ffff7a00000 <gpu::ring<int>>:\t0xc0031502\t0x2a2f2f23\t0x3e3c207c\t0x00000001
0x7ffff7a00010 <gpu::ring<int>+16>:\t0x00008045\t0xc0001000\t0x00000000
(gdb) """,
}


def read(text, form=None):
    return dumps.read(text if isinstance(text, bytes) else text.encode(), form)[0]


@pytest.fixture
def decode(capsys, tmp_path):
    def run(content, *words):
        (path := tmp_path / "ring dump").write_bytes(content)
        return main(["decode", str(path), *words]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("style", DUMPS)
def test_every_style_gives_the_same_words(style):
    assert read(DUMPS[style]) == WORDS


def test_wide_numbers_are_little_endian():
    assert read("0x1000:\t0x2a2f2f23c0031502\t0x000000013e3c207c") == WORDS[:4]


def test_a_star_stands_for_repeated_lines():
    assert read("00000000  01 00 00 00  |....|\n*\n00000010  02 00 00 00  |....|\n00000014") == [1, 1, 1, 1, 2]


def test_a_first_column_of_data_is_not_taken_for_offsets():
    assert read("00000001 00000003 00000000 00001000\n00000005 00002000 00000000 00000001")[::4] == [1, 5]


@pytest.mark.parametrize(
    ("text", "form", "words"),
    [
        ("0215 03c0", "bytes", [0xC0031502]),
        ("1502 c003", "numbers", [0xC0031502]),
        ("1 10 ff", "numbers", [1, 16, 255]),
    ],
)
def test_the_format_settles_what_the_dump_leaves_open(text, form, words):
    with pytest.raises(hcq.UsageError, match="--format"):
        read(text)
    assert read(text, form) == words


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no words"),
        ("# nothing\n", "no words"),
        (BYTES[:-1], "27 bytes"),
        ("02 15 03", "3 bytes"),
        ("c0031502\nc0o31502", "line 2 holds 'c0o31502', which is not hex"),
        ("c0031502 00000002 0000003", "line 1 holds '0000003', which may be decimal or cut short"),
        ("0xc0031502, 16, 1", "line 1 holds '16', which may be decimal"),
        ("[3221427458, 2, 3]", "'3221427458', which has more than 8 digits"),
        ("ring: c0031502 00000002", "line 1 holds 'ring:'"),
        ("00: c0031502 00000002\n08: 00000003 00000001\n18: 00008045", "line 3 has the offset 18"),
        ("00: c0031502\n00000002", "line 2 has no offset"),
        ("00000000: c0031502 00000002  ........", "may be bytes in memory order or one number"),
        ("0000000 0001 0000\n*\n0000020", "octal, decimal or hex"),
        ("00000000  01 00 00 00  |....|\n*", "no offset after it"),
        ("00000000  01 00 00 00  |....|\n*\nfffffff0", "over the limit of 2 MiB"),
        (bytes(dumps.MAX_BYTES + 4), "over the limit of 2 MiB"),
        ("0\n" * (dumps.MAX_LINES + 1), "200,000 lines"),
        ("c0031502".encode("utf-16"), "UTF-16"),
        ("c0031502\0 00000002\r\n", "control characters"),
        ("0xc0031502,,0x3", "line 1 has an empty place"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_damaged_or_ambiguous_dump_is_refused_with_its_cause(text, cause):
    with pytest.raises(hcq.UsageError, match=cause):
        read(text)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(
        st.sampled_from([*"01af:*\n \n|[]#<>", "0x", "00000000", "10", "  ", "/*", "0000020", "\\x"]), max_size=30
    ),
    st.sampled_from([None, "bytes", "numbers"]),
)
def test_any_text_gives_words_or_a_usage_error(pieces, form):
    try:
        words = read("".join(pieces), form)
    except hcq.UsageError:
        return
    assert words and all(0 <= word < 2**32 for word in words)


def test_the_command_shows_unknown_and_cut_off_packets(decode):
    code, out, err = decode(b"c0031502 00000002 00000003 00000001 00008045 c000fe00 00000000 c0031502 00000002")
    assert code == 0
    assert [line.split()[:2] for line in out.splitlines()] == [
        ["0", "DISPATCH_DIRECT"],
        ["5", "UNKNOWN"],
        ["7", "TRUNCATED"],
    ]
    assert err == "Decoding as --engine pm4 --arch gfx1100\n"


@pytest.mark.parametrize(
    ("arch", "engine", "name"), [("gfx1100", "sdma", "COPY_LINEAR"), ("sm_90", "nv", "LAUNCH_DMA")]
)
def test_the_engine_of_a_recording_is_found(decode, arch, engine, name):
    with hcq.open(f"mock:{arch}") as (gpu,):
        words = gpu.copy_queue().wait(gpu.signal(), 1).copy(gpu.empty(64), gpu.empty(64)).words()
    code, out, err = decode(words.tobytes())
    assert (code, name in out, f"--engine {engine}" in err) == (0, True, True)


def test_an_engine_that_cannot_be_told_is_asked_for(decode):
    code, _, err = decode(bytes(8))
    assert code == 2 and "--engine" in err
    assert decode(bytes(8), "--engine", "SDMA")[1].split()[1] == "NOP"


def test_a_dash_reads_standard_input(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"0x20012000, 0xcbc0")))
    assert main(["decode", "-", "--arch", "SM_90"]) == 0
    assert "SET_OBJECT NVCLASS=0xcbc0" in capsys.readouterr().out


def test_an_endless_file_is_refused(capsys):
    assert main(["decode", "/dev/zero"]) == 2
    assert "limit" in capsys.readouterr().err
