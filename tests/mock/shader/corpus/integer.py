"""Integer arithmetic of every width, and bit operations."""

import numpy as np

from tests.mock.shader.corpus.family import Family, each, signed

family = Family("""
template <class T> __device__ T divisor(T value) { return value == 0 || value == (T)-1 ? 3 : value; }
template <class T> __device__ T larger(T a, T b) { return a > b ? a : b; }
template <class T> __device__ T smaller(T a, T b) { return a < b ? a : b; }
typedef unsigned long long Wide;  // wraps where a signed type's overflow would be undefined
""")


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def remainder(a, b):
    return a - quotient(a, b) * b


def arithmetic(dtype):
    bits = np.iinfo(dtype).bits

    def divisor(b):
        return 3 if b in (0, -1, 2**bits - 1) else b

    return {
        "(Wide)a + b": lambda a, b, c: a + b,
        "(Wide)a - b + c": lambda a, b, c: a - b + c,
        "(Wide)a - b - c": lambda a, b, c: a - b - c,
        "-(Wide)a": lambda a, b, c: -a,
        "(Wide)a * b + c": lambda a, b, c: a * b + c,
        "c - (Wide)a * b": lambda a, b, c: c - a * b,
        "(Wide)a * 8 + b": lambda a, b, c: a * 8 + b,
        "b - (Wide)a * 16": lambda a, b, c: b - a * 16,
        "a / divisor(b)": each(lambda a, b, c: quotient(a, divisor(b))),
        "a % divisor(c)": each(lambda a, b, c: remainder(a, divisor(c))),
        "a / 7": each(lambda a, b, c: quotient(a, 7)),
        "a % 100": each(lambda a, b, c: remainder(a, 100)),
        "a / 16": each(lambda a, b, c: quotient(a, 16)),
        f"(Wide)a << (b & {bits - 1})": lambda a, b, c: a << (b & bits - 1),
        f"a >> (b & {bits - 1})": lambda a, b, c: a >> (b & bits - 1),
        "(Wide)(a >> 3) + b": lambda a, b, c: (a >> 3) + b,
        "(a & b) | ~c": lambda a, b, c: a & b | ~c,
        "a < b": lambda a, b, c: a < b,
        "(a == b && b >= c) || a > 5": lambda a, b, c: (a == b) & (b >= c) | (a > 5),
        "(a <= c) != (b != c)": lambda a, b, c: (a <= c) != (b != c),
        "smaller(a, b)": lambda a, b, c: np.minimum(a, b),
        "larger(larger(a, b), c)": lambda a, b, c: np.maximum(np.maximum(a, b), c),
        "smaller((T)((Wide)a + b), c)": lambda a, b, c: np.minimum(a + b, c),
        "larger(smaller(a, b), (T)0)": lambda a, b, c: np.maximum(np.minimum(a, b), 0),
        "a > b ? (Wide)a - b : (Wide)b - a": lambda a, b, c: np.where(a > b, a - b, b - a),
    }


for integer in (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64):
    family.table(f"{integer.__name__}_arithmetic", integer, integer, arithmetic(integer))


def reverse(value, bits):
    return int(f"{value:0{bits}b}"[::-1], 2)


def permute(a, b, selector):
    return sum(((b << 32 | a) >> 8 * (selector >> 4 * place & 7) & 255) << 8 * place for place in range(4))


family.table(
    "bits_32",
    np.uint32,
    np.uint32,
    {
        "__popc(a)": each(lambda a, b, c: a.bit_count()),
        "__popc(~a)": each(lambda a, b, c: 32 - a.bit_count()),
        "__clz(a)": each(lambda a, b, c: 32 - a.bit_length()),
        "__ffs(a)": each(lambda a, b, c: (a & -a).bit_length()),
        "__brev(a)": each(lambda a, b, c: reverse(a, 32)),
        "__byte_perm(a, b, c & 0x7777)": each(permute),
        "__funnelshift_l(a, b, c)": each(lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        "__funnelshift_r(a, b, c)": each(lambda a, b, c: (b << 32 | a) >> c % 32),
        "a << 7 | a >> 25": lambda a, b, c: a << 7 | a >> 25,
        "(a >> (b & 31)) & ((1u << (c & 31)) - 1)": each(lambda a, b, c: a >> b % 32 & (1 << c % 32) - 1),
        "(int)(a << 9) >> 20": each(lambda a, b, c: signed(a >> 11, 12)),
        "(int8_t)(a >> 8) * (int16_t)(b >> 16)": each(lambda a, b, c: signed(a >> 8, 8) * signed(b >> 16, 16)),
        "__umulhi(a, b) + c": each(lambda a, b, c: (a * b >> 32) + c),
        "__mulhi(a, b)": each(lambda a, b, c: signed(a, 32) * signed(b, 32) >> 32),
        "__mul24(a, b)": each(lambda a, b, c: signed(a, 24) * signed(b, 24)),
        "abs((int)a >> 1)": each(lambda a, b, c: abs(signed(a, 32) >> 1)),
        "(a & 1 ? b : 3) + (a & 2 ? c : 5) + (a & 4 ? b * c : 7) + (a & 8 ? b ^ c : 9)": each(
            lambda a, b, c: (
                (b if a & 1 else 3) + (c if a & 2 else 5) + (b * c if a & 4 else 7) + (b ^ c if a & 8 else 9)
            )
        ),
    },
)

family.table(
    "bits_64",
    np.uint64,
    np.uint64,
    {
        "__popcll(a)": each(lambda a, b, c: a.bit_count()),
        "__clzll(a)": each(lambda a, b, c: 64 - a.bit_length()),
        "__ffsll(a)": each(lambda a, b, c: (a & -a).bit_length()),
        "__brevll(a)": each(lambda a, b, c: reverse(a, 64)),
        "a << 45 | a >> 19": lambda a, b, c: a << 45 | a >> 19,
        "__umul64hi(a, b)": each(lambda a, b, c: a * b >> 64),
        "__mul64hi(a, b)": each(lambda a, b, c: signed(a, 64) * signed(b, 64) >> 64),
        "(Wide)(uint32_t)a * (uint32_t)b + c": each(lambda a, b, c: a % 2**32 * (b % 2**32) + c),
        "c - (long long)(int)a * (int)b": each(lambda a, b, c: c - signed(a, 32) * signed(b, 32)),
        "c + (long long)(int)a * 4": each(lambda a, b, c: c + signed(a, 32) * 4),
        "c + (a + b < a)": each(lambda a, b, c: c + (a + b >> 64)),
    },
)


def with_constant(constant, dtype):
    """Constants around 32 bits, where an immediate's sign decides the upper word."""
    text, value = f"(T){constant % 2**64}ull", np.uint64(constant % 2**64).astype(dtype)
    return {
        f"(Wide)a + {text}": lambda a, b, c: a + value,
        f"(Wide)a * {text} + b": lambda a, b, c: a * value + b,
        f"(a >> 31) < {text}": lambda a, b, c: a >> 31 < value,
        f"b < c ? a : {text}": lambda a, b, c: np.where(b < c, a, value),
        f"smaller(a >> 31, {text})": lambda a, b, c: np.minimum(a >> 31, value),
    }


for integer in (np.int64, np.uint64):
    edges = (-1, -(2**31), -(2**31) - 1, -(2**32), 2**31, 2**32 - 1, 2**32)
    columns = {text: reference for edge in edges for text, reference in with_constant(edge, integer).items()}
    family.table(f"{integer.__name__}_constants", integer, integer, columns)
