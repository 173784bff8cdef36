"""The decoders of NVIDIA's matrix instructions against nvdisasm, on what the tests compile to and on near misses."""

import re

import pytest

import hcq
from hcq.mock.shader import matrix
from hcq.mock.shader.faults import UnsupportedError
from hcq.mock.shader.native import ffi
from hcq.mock.shader.sass.target import SassTarget
from tests.mock.shader import test_mma, test_wgmma
from tests.mock.shader.rows import rows_of
from tests.mock.shader.test_sass_nvdisasm import (
    LISTING,
    REGISTER,
    RESERVED,
    REUSE_BITS,
    Recorder,
    disassemble,
    mnemonic,
    nvdisasm,
)

pytestmark = pytest.mark.slow

MATRIX = re.compile(r"MMA|LDSM|STSM|MOVM|WARPGROUP.DEPBAR")
SHAPE = re.compile(r"\.(?:(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+))\b")
TYPES = {"F16": matrix.F16, "BF16": matrix.BF16, "TF32": matrix.TF32, "F32": matrix.F32, "S8": matrix.I8}
TYPES |= {"S4": matrix.I4} | {name: vars(matrix)[name] for name in ("U8", "U4", "E4M3", "E5M2", "E3M2", "E2M3", "E2M1")}


def samples(sm, folder):
    """One word of each variant."""
    found = {}
    for source in [test_mma.source(sm), *([test_wgmma.source()] if sm == 90 else [])]:
        (folder / "matrix.cubin").write_bytes(hcq.compile(source, f"sm_{sm}"))
        for _, text, low, high in LISTING.findall(nvdisasm("-c", folder / "matrix.cubin").stdout):
            if MATRIX.search(text) and ".SP" not in text:
                found[low[-3:], text.split()[0]] = int(high + low, 16) & ~REUSE_BITS
    return list(found.values())


def lower(word, sm):
    out = Recorder()
    name = SassTarget(f"sm_{sm}", 256).begin(out).decode(word.to_bytes(16, "little"), 0).name
    return name, out, out.take_instruction()


def elements_named(text):
    """Of A, B and C."""
    named = [TYPES[word] for word in re.search(r"\w+MMA\S*", text)[0].split(".") if word in TYPES]
    match mnemonic(text)[0]:
        case "D":
            return [matrix.F64] * 3
        case "B":
            return [matrix.BIT, matrix.BIT, matrix.I32]
        case "I":
            return [*named, matrix.SATURATING_I32 if ".SAT" in text else matrix.I32]
        case "Q":
            return [*named[1:], named[0]]
    return [named[1] if named[1:] else matrix.F16] * 2 + named[:1]


def check(word, text, sm):
    name, out, ops = lower(word, sm)
    assert name == mnemonic(text), text
    for op in (op for op in ops if op.name == "matrix_product"):
        product, (m, n, k) = ffi.cast("Product *", op.immediate), map(int, filter(None, SHAPE.search(text).groups()))
        assert (product.m, product.n, product.k) == (min(m, 16), n, k), text
        described = [(part.format, part.values) for part in (product.a, product.b, product.c)]
        assert described == [(element.format, matrix._values(element)) for element in elements_named(text)], text
    used = {out.names.get(row) for op in ops for row in rows_of(out, op)}
    # A descriptor's name is that of four registers, of which a product with A in registers reads the last two.
    printed = re.sub(r"(?<=gdesc\[UR)\d+", lambda number: str(int(number[0]) + 2), text)
    assert set(REGISTER.findall(printed)) <= used, text
    return ops, out.ranges, out.names, out.constants


@pytest.mark.parametrize("sm", [80, 89, 90, 120])
def test_shapes_types_and_registers_agree_and_no_bit_is_overlooked(sm, tmp_path):
    words = samples(sm, tmp_path)
    pairs = [(word, word ^ 1 << bit) for word in words for bit in range(9, 105)]
    listing = disassemble(sorted({word for pair in pairs for word in pair}), sm, tmp_path / "code")
    originals = {word: check(word, listing[word][0], sm) for word in words}
    compared = 0
    for word, flipped in pairs:
        if flipped not in listing or RESERVED.search(text := listing[flipped][0]) or not MATRIX.search(text):
            continue
        try:
            lowered = check(flipped, text, sm)
        except UnsupportedError:
            continue
        assert lowered != originals[word] or text == listing[word][0], text
        compared += 1
    assert compared > 1000
