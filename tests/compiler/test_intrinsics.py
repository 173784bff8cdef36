"""The intrinsics that hcq writes out for AMD give the bits that NVIDIA's own do."""

from itertools import product

import numpy as np
import pytest

import hcq
from tests.mock.shader.corpus.family import awkward

ROWS = 1024
SOURCE = """
#include <cuda_fp8.h>
__global__ void evaluate({type} *out, const {type} *x) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  {type} a = x[i], b = x[{rows} + i], c = x[2 * {rows} + i];
  {statements}
}}
"""

ORDERS = ["".join(parts) for parts in product(("cmp", "set"), ("lt", "le", "gt", "ge"))]
WITH_SIGNS = [name + sign for name in ("min", "max", "absdiff", "avg", "sad", *ORDERS) for sign in "su"]
PACKED = [*WITH_SIGNS, "add", "addss", "addus", "sub", "subss", "subus", "haddu", "cmpeq", "cmpne", "seteq", "setne"]
INTEGER = [
    *(f"__v{name}{parts}(a, b)" for name in PACKED for parts in "24"),
    *(f"__v{name}{parts}(a)" for name in ("abs", "absss", "neg", "negss") for parts in "24"),
    *(f"__dp2a_{half}({cast}(a), {cast}(b), {cast}(c))" for half in ("lo", "hi") for cast in ("int", "unsigned")),
    *(
        f"__vi{form.format(pick)}_{kind}(a, b, c)"
        for form, pick, kind in product(("{}3", "add{}"), ("min", "max"), ("s32", "u32", "s32_relu"))
    ),
    "__fns(a, b % 32, int(c % 19) - 9)",
]


def directed(letter):
    forms = ("add_{}(a, b)", "sub_{}(a, b)", "mul_{}(a, b)", "div_{}(a, b)", "rcp_{}(a)", "sqrt_{}(a)")
    return [f"__{letter}{form.format(mode)}" for form in forms for mode in ("rz", "ru", "rd")]


FLOAT = [
    *directed("f"),
    *(f"__fmaf_{mode}(a, b, c)" for mode in ("rz", "ru", "rd")),
    *(f"float(__nv_fp8_{form}(a))" for form in ("e4m3", "e5m2")),
    *(
        f"__half(__nv_cvt_fp8_to_halfraw(__nv_cvt_float_to_fp8(a * b, __NV_NOSAT, {form}), {form}))"
        for form in ("__NV_E4M3", "__NV_E5M2")
    ),
]


@pytest.mark.parametrize(
    ("name", "dtype", "expressions"),
    [("unsigned", np.uint32, INTEGER), ("float", np.float32, FLOAT), ("double", np.float64, directed("d"))],
    ids=["packed integers", "floats", "doubles"],
)
def test_both_vendors_agree(name, dtype, expressions):
    statements = "\n".join(f"out[{column * ROWS} + i] = {text};" for column, text in enumerate(expressions))
    kernel = hcq.Kernel(SOURCE.format(type=name, rows=ROWS, statements=statements), "evaluate")
    x = awkward(np.random.default_rng(1), np.dtype(dtype), 3 * ROWS)
    with hcq.open("mock:gfx1100,sm_80") as gpus:
        outputs = [gpu.empty((len(expressions), ROWS), dtype) for gpu in gpus]
        for gpu, out in zip(gpus, outputs, strict=True):
            kernel[ROWS // 64, 64](out, gpu.array(x))
        amd, nvidia = (out.numpy() for out in outputs)
    same = ((amd == nvidia) & (np.signbit(amd) == np.signbit(nvidia))) | (np.isnan(amd) & np.isnan(nvidia))
    assert not [
        f"{expressions[column]} of {x[row::ROWS]} is {amd[column, row]}, not {nvidia[column, row]}"
        for column, row in enumerate(same.argmin(1))
        if not same[column, row]
    ]
