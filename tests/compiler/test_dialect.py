"""One source gives the same results on both vendors."""

import ml_dtypes
import numpy as np
import pytest

import hcq

INTEGERS = {
    "char": np.int8, "unsigned char": np.uint8, "short": np.int16, "unsigned short": np.uint16, "int": np.int32,
    "unsigned": np.uint32, "long": np.int64, "unsigned long": np.uint64, "long long": np.int64,
    "unsigned long long": np.uint64,
}  # fmt: skip
LANES = np.arange(32)


@pytest.fixture
def run(arch):
    """Evaluates each expression of `x` in a block of 32 threads, and returns one row for each."""
    with hcq.open(f"mock:{arch}") as (gpu,):

        def evaluate(expressions, x_type, x, out_type, dtype, before=""):
            rows = "".join(f"  out[{32 * row} + i] = {text};\n" for row, text in enumerate(expressions))
            source = (
                f"{before}\n__global__ void k({out_type} *out, const {x_type} *in) {{\n"
                f"  int i = threadIdx.x;\n  {x_type} x = in[i];\n{rows}}}"
            )
            out = gpu.zeros((len(expressions), 32), dtype)
            hcq.Kernel(source, "k")[1, 32](out, gpu.array(np.resize(x, 32)))
            return out.numpy()

        yield evaluate


def check(run, cases, *arguments, **options):
    for (expression, expected), row in zip(cases.items(), run(list(cases), *arguments, **options), strict=True):
        np.testing.assert_array_equal(row, np.resize(np.asarray(expected).astype(row.dtype), 32), err_msg=expression)


def test_warp_intrinsics(run):
    x = (LANES * 7 % 5).astype(np.int32)
    cases = {
        "__shfl_sync(~0u, x, 11, 8)": x[LANES // 8 * 8 + 3],
        "__shfl_up_sync(~0u, x, 3, 16)": x[np.where(LANES % 16 < 3, LANES, LANES - 3)],
        "__shfl_down_sync(~0u, double(x), 5)": x[np.where(LANES > 26, LANES, LANES + 5)],
        "__shfl_xor_sync(~0u, x, 8, 8)": x[LANES & ~8],
        "__ballot_sync(~0u, x == 2)": sum(1 << LANES[x == 2]),
        "__any_sync(~0u, x == 4) + 2 * __all_sync(~0u, x < 4)": 1,
        "__match_any_sync(~0u, x)": [sum(1 << LANES[x == value]) for value in x],
        "__reduce_add_sync(i < 16 ? 0xffff : 0xffff0000, x)": np.repeat([x[:16].sum(), x[16:].sum()], 16),
        "__reduce_min_sync(~0u, -x)": -4,
        "__syncthreads_count(x)": np.count_nonzero(x),
    }
    check(run, cases, "int", x, "long", np.int64)


def test_bit_intrinsics(run):
    x = [0, 1, 0x80000000, 0xFFFFFFFF, 0x12345678, 0xF0F0]
    cases = {
        "__popc(x)": [value.bit_count() for value in x],
        "__clz(x)": [32 - value.bit_length() for value in x],
        "__ffs(x)": [(value & -value).bit_length() for value in x],
        "__brev(x)": [int(f"{value:032b}"[::-1], 2) for value in x],
        "__umulhi(x, x)": [value * value >> 32 for value in x],
        "__byte_perm(x, 0xaabbccdd, 0x7410)": [value & 0xFFFF | 0xAADD0000 for value in x],
        "__funnelshift_l(x, 1, 36)": [16 | value >> 28 for value in x],
        "__dp4a(x, 0x01010101u, 5u)": [5 + sum(value.to_bytes(4)) for value in x],
        "min(x, -2)": [min(value, 0xFFFFFFFE) for value in x],
    }
    check(run, cases, "unsigned", np.uint32(x), "long", np.int64)


def test_atomics(run):
    before = """
    #define AFTER(T, start, call) \\
      [&] { __shared__ T cell; cell = start; __syncthreads(); call; __syncthreads(); return cell; }()
    """
    cases = {
        "AFTER(float, 0.5, atomicAdd(&cell, x))": 496.5,
        "AFTER(double, 0.5, atomicAdd_system(&cell, x))": 496.5,
        "AFTER(unsigned long long, 1, atomicAdd(&cell, 1ull << 33))": 2**38 + 1,
        "AFTER(int, 0, atomicSub(&cell, x))": -496,
        "AFTER(int, 9, atomicMin(&cell, -x))": -31,
        "AFTER(unsigned, 0, atomicMax_system(&cell, x))": 31,
        "AFTER(unsigned, 0, atomicOr_block(&cell, 1u << x))": 2**32 - 1,
        "AFTER(unsigned, 0, atomicInc(&cell, 9))": 2,
        "AFTER(unsigned, 0, atomicDec(&cell, 9))": 8,
        "AFTER(int, 31, atomicCAS(&cell, x, 77))": 77,
    }
    check(run, cases, "int", LANES.astype(np.int32), "double", np.float64, before=before)


def test_subnormals_are_kept_and_division_and_roots_are_correctly_rounded(run):
    x = np.exp2(np.random.default_rng(0).uniform(-149, -110, 32)).astype(np.float32)
    cases = {"x / 3": x / np.float32(3), "1e-30f / x": np.float32(1e-30) / x, "sqrtf(x)": np.sqrt(x), "x + x": x + x}
    check(run, cases, "float", x, "float", np.float32)


def test_conversions_round_as_named_and_saturate(run):
    x = np.float32([0.5, 1.5, -2.5, 2.7, 3e9, -3e9, 16777216])
    wide, least, most = x.astype(np.float64), -(2**31), 2**31 - 1
    cases = {
        "__float2int_rn(x)": np.rint(wide).clip(least, most),
        "__float2int_rd(x)": np.floor(wide).clip(least, most),
        "__float2uint_ru(x)": np.ceil(wide).clip(0),
        "__float2ll_rz(x)": np.trunc(wide),
        "__int2float_ru(16777217 + 0 * i)": 16777218,
        "__uint2float_rz(~0u - i)": 2**32 - 256,
        "__double2float_rd(x - 1e-9 * fabs(x))": np.nextafter(x, -np.inf),
    }
    check(run, cases, "float", x, "double", np.float64)


@pytest.mark.parametrize(("name", "header"), [("half", "cuda_fp16.h"), ("nv_bfloat16", "cuda_bf16.h")])
def test_narrow_floats_convert_to_and_from_every_integer_type(run, name, header):
    cases = {f"({type}){name}(({type})x) + ({type})({name}(x) / {name}(2))": LANES + LANES // 2 for type in INTEGERS}
    cases[f"(unsigned char){name}(x * 100) + (unsigned){name}(-x)"] = np.minimum(LANES * 100, 255)
    check(run, cases, "int", LANES.astype(np.int32), "long", np.int64, before=f"#include <{header}>")


@pytest.mark.parametrize(("name", "dtype"), [("half", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_narrow_arithmetic_rounds_once(run, name, dtype):
    x = np.random.default_rng(0).uniform(1, 1.9, 32).astype(dtype)
    wide, step = x.astype(np.float64), float(ml_dtypes.finfo(dtype).eps)
    cases = {
        "x * x": (wide * wide).astype(dtype),
        "x / T(3)": (wide / 3).astype(dtype),
        "__hfma(x, x, -x)": (wide * wide - wide).astype(dtype),
        "hsqrt(x)": np.sqrt(wide).astype(dtype),
        "x < T(1.5) ? x : __hmax(-x, T(0))": np.where(wide < 1.5, wide, 0),
        f"__high2{name}(__hadd2(make_{name}2(x, x), __floats2{name}2_rn(0, 7)))": (wide + 7).astype(dtype),
        f"__double2{name}(float(x) + {step / 2 + 2**-40})": wide + step,
        f"__float2{name}_rz(float(x) + {step * 0.75}f)": wide,
        f"__float2{name}_ru(float(x) + {step * 0.25}f)": wide + step,
        "__shfl_xor_sync(~0u, x, 1)": wide[LANES ^ 1],
    }
    before = f"#include <cuda_bf16.h>\ntypedef __nv_{name} T;"
    check(run, cases, "T", x, "float", np.float32, before=before)


def test_standard_headers_and_layouts(run):
    headers = "stdint.h cstdint math.h cmath float.h limits.h limits type_traits algorithm cuda_runtime.h assert.h"
    before = (
        "".join(f"#include <{name}>\n" for name in headers.split()) + "constexpr int twice(int n) { return 2 * n; }"
    )
    cases = {
        "UINT64_MAX >> 33": 2**31 - 1,
        "std::numeric_limits<int16_t>::min() + std::is_signed_v<uint8_t>": -32768,
        "FLT_MAX": np.finfo(np.float32).max,
        "-INFINITY": -np.inf,
        "M_PI": np.pi,
        "std::max(std::floor(x / 2.0), sqrt(4))": np.maximum(LANES // 2, 2),
        "(assert(x < 32), twice(x))": 2 * LANES,
        "100 * sizeof(float3) + alignof(float3) + alignof(short4) + alignof(double2)": 1228,
        "dim3(blockDim).x + make_int2(1, x).y + uint3(gridDim).z": 33 + LANES,
    }
    check(run, cases, "int", LANES.astype(np.int32), "double", np.float64, before=before)


def test_a_load_into_half_of_an_amd_register_is_not_lost():
    source = """
    typedef _Float16 Pair __attribute__((ext_vector_type(2)));
    __global__ void k(Pair *__restrict__ out, const _Float16 *__restrict__ x) {
      Pair pair = x[8] <= _Float16(0) ? _Float16(3.25) : x[0];
      pair.y = x[5];
      *out = __builtin_elementwise_abs(pair);
    }"""
    with hcq.open("mock:gfx1100") as (gpu,):
        out = gpu.zeros(2, np.float16)
        hcq.Kernel(source, "k")[1, 1](out, gpu.array(np.arange(-7, 2, dtype=np.float16)))
        assert out.numpy().tolist() == [7, 2]
