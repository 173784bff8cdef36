"""The SASS decoder against NVIDIA's own disassembler, on all that the corpus compiles to."""

import re
import subprocess
from functools import cache
from importlib import metadata

import pytest

import hcq
from hcq.mock.shader.builder import Builder
from hcq.mock.shader.faults import UnsupportedError
from hcq.mock.shader.sass.instruction import instruction_set
from hcq.mock.shader.sass.target import OPCODES, SassTarget
from tests.mock.shader.corpus.family import families
from tests.mock.shader.rows import rows_of
from tests.mock.shader.test_corpus import QUICK, SLOW

pytestmark = pytest.mark.slow
CHIPS = 80, 86, 89, 90, 100, 103, 120, 121
# The others would have to compile the whole corpus for this alone.
with_the_corpus = pytest.mark.parametrize(
    "sm", [pytest.param(sm, marks=[] if f"sm_{sm}" in QUICK + SLOW else [pytest.mark.exhaustive]) for sm in CHIPS]
)

LISTING = re.compile(r"/\*(\w{4,})\*/\s+(.*?)\s*;\s*/\* 0x(\w{16}) \*/\s*/\* 0x(\w{16})")
REGISTER = re.compile(r"\b(?:U?[RP]|(?<!\.)B)\d+\b")
REUSE_BITS = 0xF << 122
RESERVED = re.compile(r"INVALID|\?\?")
DESCRIPTOR = re.compile(r"desc\[\w+\]")

# What may change in the text without changing the result.
HINTS = re.compile(
    r"\.(EF|EL|LU|EU|NA|LTC\d+B|CONSTANT|STRONG|MMIO|PRIVATE|CTA|SM|GPU|SYS|VC|BYPASS|SPIN|MMA|DEFER_BLOCKING"
    r"|RELIABLE|RECONVERGENT|BROADCAST|TRYWAIT|SYNCS|E[FL]L2)\b|desc\[\w+\]|\|(?=U?RZ)|(?<=RZ)\|"
)
VARIANTS = re.compile(r"^@\S+\s+|\.((EQ|NE|[LG][TE])U?|AND|OR|XOR|R[MPZ]|FTZ)\b")
WITHOUT_EFFECT = ("NOP", "MEMBAR", "ERRBAR", "CGAERRBAR", "CCTL", "DEPBAR", "FENCE", "PREEXIT", "ACQBULK")
WITHOUT_EFFECT += ("UBLKPF", "UTMAPF", "UTMACCTL", "PMTRIG")

# Bits that show in the text but, in some samples, cannot change the result. A twin in the uniform unit is alike.
IDLE_BITS = [
    (
        "STG STS STL ST ATOM ATOMG ATOMS RED REDG STGR REDGR REDUX IMAD",
        [73],
    ),  # a sign that the operation has no use for
    ("IADD IADD3 IMAD LEA", [74]),  # .X without a carry
    ("IMAD", range(32, 64)),  # a factor of zero
    ("SHF SGXT", [*range(37, 64), 73, 74, 75]),  # the limit of a count that is within it
    ("LEA", [75]),  # a sign's upper word shifted by 0 or 1
    ("LOP3", [80, 87, 88, 89, 90]),  # the inputs of a predicate that is not kept
    ("PLOP3", [*range(16, 24), 67]),
    ("VOTE VOTEU", [72, 73]),
    ("P2R R2P P2UR R2UP", [39]),  # PT's place in the mask
    ("BAR", [75]),  # .POPC and .OR both give the count and whether it is zero
    ("SYNCS", [84]),  # expecting no bytes, or as many as RZ
    ("R2UR", [84]),  # .OR into PT
    ("BSSY NANOSLEEP", range(32, 64)),  # an address for debuggers, and a time
    ("S2R S2UR CS2R CS2UR QSPC", [73]),  # one clock for all, and clusters of one block
]


def nvdisasm(*arguments):
    program = next(file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    return subprocess.run([program, "-hex", *arguments], capture_output=True, text=True, check=False)


def disassemble(words, sm, path):
    """The text and the offset of each word that is a valid instruction."""
    while True:
        path.write_bytes(b"".join(word.to_bytes(16, "little") for word in words))
        result = nvdisasm("-b", f"SM{sm}", path)
        invalid = {int(offset, 16) // 16 for offset in re.findall(r"at address 0x(\w+)", result.stderr)}
        if not invalid:
            break
        words = [word for index, word in enumerate(words) if index not in invalid]
    assert result.returncode == 0, result.stderr
    lines = [(int(offset, 16), text) for offset, text, _, _ in LISTING.findall(result.stdout)]
    return {words[offset // 16]: (text, offset) for offset, text in lines}


@cache
def compiled_words(sm, folder):
    words = set()
    for family in families().values():
        if family.builds_for(f"sm_{sm}"):
            (folder / "corpus.cubin").write_bytes(hcq.compile(family.source, f"sm_{sm}"))
            listing = LISTING.findall(nvdisasm("-c", folder / "corpus.cubin").stdout)
            words |= {int(high + low, 16) & ~REUSE_BITS for _, _, low, high in listing}
    return sorted(words)


@pytest.fixture
def words(sm, tmp_path_factory):
    return compiled_words(sm, tmp_path_factory.getbasetemp())


class Recorder(Builder):
    def __init__(self):
        super().__init__()
        self.names = {}

    def register(self, name):
        row = super().register(name)
        self.names[row.index] = name
        return row


def lower(word, sm, offset=0):
    """The mnemonic, the registers that the micro-ops use, and the micro-ops."""
    out = Recorder()
    name = SassTarget(f"sm_{sm}", 256).begin(out).decode(word.to_bytes(16, "little"), offset).name
    ops = out.take_instruction()
    used = {out.names.get(row) for op in ops for row in rows_of(out, op)}
    return name, set(filter(REGISTER.fullmatch, filter(None, used))), (ops, out.names, (out.constants, out.ranges))


def mnemonic(text):
    return re.match(r"(?:@\S+\s+)?(\w+)", text)[1]


@pytest.mark.parametrize("sm", CHIPS)
def test_every_declared_opcode_exists_under_its_name(sm, tmp_path):
    declared = {
        code: opcode.name for (generation, code), opcode in OPCODES.items() if generation == instruction_set(sm)
    }
    # Many opcodes are invalid with all modifiers zero: they need a size, a kind or the bit for uniform registers.
    sizes = [result << 75 | source << 84 for result, source in ((0, 0), (1, 2), (2, 2), (3, 2), (3, 3), (2, 1))]
    modifiers = [
        *sizes,
        1 << 87,
        0b1010 << 87,
        0b1011 << 87,
        1 << 70 | 3 << 75 | 1 << 83,
        1 << 76,
        6 << 72,
        7 << 77 | 1 << 83,
    ]
    frame = 7 << 12 | 0xFC0 << 104  # no guard and no scoreboards
    words = [frame | code | bits | uniform << 91 for code in declared for bits in modifiers for uniform in (0, 1)]
    found = {(word & 0xFFF, mnemonic(text)) for word, (text, _) in disassemble(words, sm, tmp_path / "code").items()}
    assert set(declared.items()) - found == set()


@with_the_corpus
def test_names_registers_and_branch_targets_agree(sm, words, tmp_path):
    listing = disassemble(words, sm, tmp_path / "code")
    assert len(listing) == len(words) > 3000
    for word, (text, offset) in listing.items():
        name, used, (ops, _, _) = lower(word, sm, offset)
        assert name == mnemonic(text), text
        if name in WITHOUT_EFFECT:
            continue
        printed = set(REGISTER.findall(DESCRIPTOR.sub("", text)))
        width = 7 if name.startswith("UTMA") else 4  # two addresses and five coordinates
        vectors = {
            re.sub(r"\d+", lambda n, step=step: str(int(n[0]) + step), r) for r in printed for step in range(width)
        }
        assert printed <= used, text
        assert used <= vectors or name in ("P2R", "R2P", "UP2UR", "UR2UP"), text
        if name == "BRA":
            assert ops[-1].immediate == int(text.split()[-1], 16), text


@with_the_corpus
def test_every_bit_that_changes_the_text_changes_the_micro_ops_or_is_refused(sm, words, tmp_path):
    listing = disassemble(words, sm, tmp_path / "code")
    samples = {(word & 0xFFF, VARIANTS.sub("", text).split()[0]): word for word, (text, _) in listing.items()}
    pairs = [(word, word ^ 1 << bit) for word in samples.values() for bit in range(9, 105)]
    listing = disassemble(sorted({word for pair in pairs for word in pair}), sm, tmp_path / "code")

    def meaning(word):
        text, offset = listing[word]
        if re.search(r"BRA|BSSY|CALL|RET|LEPC|COLLECTIVE", text):
            text = re.sub(r"-?0x\w+$", lambda target: hex(int(target[0], 16) - offset), text)
        return " ".join(HINTS.sub("", text).split())

    overlooked, originals = [], {word: lower(word, sm)[2] for word in samples.values()}
    for word, flipped in pairs:
        if (
            flipped not in listing
            or RESERVED.search(listing[flipped][0])
            or mnemonic(listing[word][0]) in WITHOUT_EFFECT
            or "SYNCS.CCTL.IVALL" in listing[word][0]
        ):
            continue
        try:
            name, _, ops = lower(flipped, sm)
        except UnsupportedError:
            continue
        assert name == mnemonic(listing[flipped][0])
        bit = (word ^ flipped).bit_length() - 1
        idle = any(name.removeprefix("U") in names.split() and bit in bits for names, bits in IDLE_BITS)
        if not idle and ops == originals[word] and meaning(word) != meaning(flipped):
            overlooked.append((bit, meaning(word), meaning(flipped)))
    assert not overlooked
