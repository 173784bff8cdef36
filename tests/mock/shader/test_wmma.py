"""AMD's WMMA against numpy, with the layouts that AMD's Matrix Instruction Calculator prints."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hcq
from tests.mock.shader.matrices import draw, packed, rounded, unpacked, width

pytestmark = pytest.mark.parametrize("hcq_spec", ["mock:gfx1100", "mock:gfx1201"])

BOTH, RDNA3, RDNA4 = (3, 4), (3,), (4,)
SPELLINGS = {"s32": "i32", "e4m3": "fp8", "e5m2": "bf8", "s8": "iu8", "u8": "iu8", "s4": "iu4", "u4": "iu4"}
UPPER, UNTOUCHED = "op_sel:[0,0,1]", 0x1234


class Wmma(NamedTuple):
    c: str
    a: str
    b: str
    modifiers: str = ""
    generations: tuple = BOTH
    k: int = 16
    constant: float | None = None  # in place of C

    def text(self, d, a, b, c):
        result, *factors = (SPELLINGS.get(kind, kind) for kind in self[:3])
        types = "_".join(factors) if self.a[0] == "e" else factors[0]
        addend = c if self.constant is None else self.constant
        return f"v_wmma_{result}_16x16x{self.k}_{types} {d}, {a}, {b}, {addend} {self.modifiers}"

    def words(self, generation):
        """Of a factor, and of the result."""
        return (
            (self.k * width(self.a) // 32, 8) if generation == 3 else (self.k * width(self.a) // 64, width(self.c) // 4)
        )

    def bits(self, name):
        _, found, rest = self.modifiers.partition(f"{name}:[")
        return [int(bit) for bit in rest[:5].split(",")] if found else [0, 0, 0]


WMMAS = [
    *(Wmma(c, a, a) for a in ("f16", "bf16") for c in ("f32", a)),
    *(Wmma(a, a, a, UPPER, RDNA3) for a in ("f16", "bf16")),
    *(Wmma(c, a, a, constant=-2.0) for c, a in (("f32", "f16"), ("f16", "f16"), ("bf16", "bf16"))),
    Wmma("f32", "f16", "f16", "neg_lo:[1,0,1] neg_hi:[0,1,0]"),
    Wmma("f32", "bf16", "bf16", "neg_lo:[0,1,0] neg_hi:[0,1,1]"),
    Wmma("f16", "f16", "f16", "neg_lo:[1,0,1] neg_hi:[1,0,1]"),
    Wmma("s32", "u8", "u8", constant=-3),
    *(Wmma("s32", f"s{bits}", f"u{bits}", "neg_lo:[1,0,0]") for bits in (8, 4)),
    *(Wmma("s32", f"u{bits}", f"s{bits}", "neg_lo:[0,1,0] clamp") for bits in (8, 4)),
    Wmma("s32", "s4", "s4", "neg_lo:[1,1,0]", RDNA4, k=32),
    *(Wmma("f32", a, b, generations=RDNA4) for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2")),
]


@cache
def source(generation):
    text = "template <int N> using Words = unsigned __attribute__((ext_vector_type(N)));"
    for number, wmma in enumerate(WMMAS):
        factor, result = (f"Words<{count}>" if count > 1 else "unsigned" for count in wmma.words(generation))
        if generation in wmma.generations:
            text += f"""
            extern "C" __global__ void wmma_{number}(void *d, void *a, void *b, void *c, unsigned lanes) {{
              int i = threadIdx.x;
              asm volatile("s_mov_b32 exec_lo, %4\\n{wmma.text("%0", "%1", "%2", "%3")}\\ns_mov_b32 exec_lo, -1"
                  : "+&v"((({result} *)d)[i])
                  : "v"((({factor} *)a)[i]), "v"((({factor} *)b)[i]), "v"((({result} *)c)[i]), "s"(lanes));
            }}"""
    return text


def factor_words(matrix, kind, generation):
    if generation == 3:
        return packed(np.vstack([matrix, matrix]), kind)
    k = np.arange(matrix.shape[1])
    upper = k // 4 % 2 == 1 if width(kind) == 16 else k >= len(k) // 2
    return packed(np.vstack([matrix[:, ~upper], matrix[:, upper]]), kind)


def sums_fragment(matrix, generation):
    return np.vstack([matrix[0::2].T, matrix[1::2].T] if generation == 3 else [matrix[:8].T, matrix[8:].T])


def launch(gpu, wmma, a, b, c, lanes=2**32 - 1):
    d = gpu.array(np.full(c.shape, UNTOUCHED * 0x10001, np.uint32))
    kernel = hcq.Kernel(source(generation_of(gpu)), f"wmma_{WMMAS.index(wmma)}")
    kernel[1, 32](d, gpu.array(a), gpu.array(b), gpu.array(c), lanes)
    return d.numpy()


def generation_of(gpu):
    return 3 if gpu.arch.startswith("gfx11") else 4


def with_modifiers(wmma, a, b, c):
    if wmma.c == "s32":
        return a, b, c
    low, high = wmma.bits("neg_lo"), wmma.bits("neg_hi")
    a, b = (x * np.tile([1 - 2 * low[index], 1 - 2 * high[index]], 8) for index, x in enumerate((a, b)))
    return a, b, (abs(c) if high[2] else c) * (1 - 2 * low[2])


@pytest.mark.parametrize("lanes", [2**32 - 1, 0x00F0_0001], ids=["whole", "exec_is_ignored"])
def test_wmma_in_every_type_and_with_every_modifier(gpu, lanes):
    rng, generation = np.random.default_rng(0), generation_of(gpu)
    for wmma in (wmma for wmma in WMMAS if generation in wmma.generations):
        a, b, c = draw(rng, wmma.a, (16, wmma.k)), draw(rng, wmma.b, (16, wmma.k)), draw(rng, wmma.c, (16, 16))
        addend, halved = sums_fragment(c, generation), generation == 3 and width(wmma.c) == 16
        upper = int(UPPER in wmma.modifiers)
        if halved:
            addend = np.stack([addend, addend + 1][:: 1 - 2 * upper], axis=2).reshape(32, 16)
        factors = factor_words(a, wmma.a, generation), factor_words(b, wmma.b, generation)
        d = launch(gpu, wmma, *factors, packed(addend, wmma.c), lanes)
        if halved:
            assert (d.view(np.uint16)[:, 1 - upper :: 2] == UNTOUCHED).all(), wmma
            d = d.view(np.uint16)[:, upper::2]
        a, b, c = with_modifiers(wmma, a, b, c if wmma.constant is None else wmma.constant)
        expected = rounded(a @ b.T + c, wmma.c, "clamp" in wmma.modifiers)
        assert_array_equal(unpacked(d, wmma.c), sums_fragment(expected, generation), str(wmma))


@pytest.mark.parametrize("changed", [0, 1], ids=["a", "b"])
def test_only_rdna3_needs_both_halves_of_the_wave_to_hold_the_same_factors(hcq_spec, changed):
    def multiply():
        with hcq.open(hcq_spec) as (gpu,):
            factors = np.zeros((2, 32, WMMAS[0].words(generation_of(gpu))[0]), np.uint32)
            factors[changed, 21, -1] = 1
            return launch(gpu, WMMAS[0], *factors, np.zeros((32, 8), np.uint32))

    if hcq_spec == "mock:gfx1100":
        with pytest.raises(hcq.Error, match=r"no copy of lanes 0 to 15.*thread 21"):
            multiply()
    else:
        assert not multiply().any()
