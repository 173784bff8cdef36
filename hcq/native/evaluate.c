/* One step of the program that derives slots from others. The arithmetic is Python's; what it cannot match, it refuses. */
#include "core.h"
#include <math.h>

#define OPS(X)                                                                                                \
    X(input) X(constant) X(add) X(sub) X(mul) X(floordiv) X(mod) X(truediv) X(pow) X(lshift) X(rshift) X(and) \
    X(or) X(xor) X(min) X(max) X(less) X(where) X(bounded) X(require) X(float_add) X(float_sub) X(float_mul)  \
    X(float_truediv) X(float_floordiv) X(float_mod) X(float_pow) X(float_abs) X(to_float) X(to_integer)       \
    X(to_float32) X(to_float16) X(to_bfloat16) X(round_float32) X(round_float16) X(round_bfloat16)            \
    X(float_less) X(float_at_most) X(identity)

#define AS_OP(name) OP_##name,
#define AS_NAME(name) #name,
enum { OPS(AS_OP) OP_COUNT };

int op_by_name(PyObject *name) {
    static const char *names[] = {OPS(AS_NAME)};
    for (int op = 0; op < OP_COUNT; op++)
        if (PyUnicode_CompareWithASCIIString(name, names[op]) == 0) return op;
    PyErr_Format(PyExc_ValueError, "unknown operation %R", name);
    return -1;
}

bool op_is_constant(int op) { return op == OP_constant; }

static bool multiply(Value left, Value right, Value *result) {
    if (left != (int64_t)left || right != (int64_t)right) {
        /* Not __builtin_mul_overflow: for 128 bits clang needs a runtime library that may not be linked. */
        unsigned __int128 a = left < 0 ? -(unsigned __int128)left : (unsigned __int128)left;
        unsigned __int128 b = right < 0 ? -(unsigned __int128)right : (unsigned __int128)right;
        if (a && b > (~(unsigned __int128)0 >> 1) / a) return false;
    }
    *result = left * right;
    return true;
}

static bool power(Value base, Value exponent, Value *result) {
    if (exponent < 0) return false; /* Python would give a float */
    for (*result = 1; exponent; exponent >>= 1) {
        if (exponent & 1 && !multiply(*result, base, result)) return false;
        if (exponent > 1 && !multiply(base, base, &base)) return false;
    }
    return true;
}

static bool divide(Value left, Value right, Value *quotient, Value *remainder) {
    if (right == 0) return false;
    if (right == -1) {
        *remainder = 0;
        return !__builtin_sub_overflow((Value)0, left, quotient);
    }
    *quotient = left / right;
    *remainder = left - *quotient * right;
    if (*remainder && (*remainder < 0) != (right < 0)) {
        *quotient -= 1;
        *remainder += right;
    }
    return true;
}

/* The quotient with two bits to spare and a sticky one, so that converting it is the only rounding. */
static double true_divide(Value left, Value right) {
    const Value exact = (Value)1 << 53;
    if (left == 0 || (-exact <= left && left <= exact && -exact <= right && right <= exact))
        return (double)left / (double)right;
    unsigned __int128 a = left < 0 ? -(unsigned __int128)left : (unsigned __int128)left;
    unsigned __int128 b = right < 0 ? -(unsigned __int128)right : (unsigned __int128)right;
    unsigned __int128 quotient = a / b, remainder = a % b;
    int scale = 0;
    for (; quotient >> 56 == 0; scale--) {
        remainder <<= 1;
        quotient = quotient << 1 | (remainder >= b);
        if (remainder >= b) remainder -= b;
    }
    double magnitude = ldexp((double)(quotient | (remainder != 0)), scale);
    return (left < 0) != (right < 0) ? -magnitude : magnitude;
}

static double float_divide(double left, double right, bool want_quotient) {
    double remainder = fmod(left, right), quotient = (left - remainder) / right;
    if (remainder != 0 && (remainder < 0) != (right < 0)) {
        remainder += right;
        quotient -= 1;
    }
    if (!want_quotient) return remainder != 0 ? remainder : copysign(0, right);
    if (quotient == 0) return copysign(0, left / right);
    return quotient - floor(quotient) > 0.5 ? floor(quotient) + 1 : floor(quotient);
}

/* Round to the nearest 16-bit float with that many fraction bits, ties to even. */
static uint16_t narrow(double number, int fraction_bits) {
    int lowest = 2 - (1 << (14 - fraction_bits)), exponent;
    uint32_t sign = signbit(number) ? 0x8000 : 0, infinity = 0x7fff >> fraction_bits << fraction_bits;
    if (isnan(number)) return sign | infinity | 1 << (fraction_bits - 1);
    if (isinf(number)) return sign | infinity;
    frexp(number, &exponent);
    exponent = number == 0 || exponent - 1 < lowest ? lowest : exponent - 1;
    uint32_t significand = (uint32_t)nearbyint(ldexp(fabs(number), fraction_bits - exponent));
    uint32_t bits = ((uint32_t)(exponent - lowest) << fraction_bits) + significand;
    return sign | (bits < infinity ? bits : infinity);
}

static double widen(uint16_t bits, int fraction_bits) {
    int bias = (1 << (14 - fraction_bits)) - 1, exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double magnitude = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
                       : exponent               ? ldexp(fraction | 1 << fraction_bits, exponent - bias - fraction_bits)
                                                : ldexp(fraction, 1 - bias - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint32_t float32_bits(double number) {
    float single = (float)number;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return bits;
}

bool evaluate(const Step *step, const Value *values, Value *result) {
    if (step->op == OP_input || step->op == OP_constant) return true;
    Value a = values[step->operands[0]], b = values[step->operands[1]], c = values[step->operands[2]], unused;
    double x = value_as_double(a), y = value_as_double(b);
    switch (step->op) {
    case OP_bounded: *result = a; return b <= a && a <= c;
    case OP_require: *result = a; return a != 0;
    case OP_add: return !__builtin_add_overflow(a, b, result);
    case OP_sub: return !__builtin_sub_overflow(a, b, result);
    case OP_mul: return multiply(a, b, result);
    case OP_pow: return power(a, b, result);
    case OP_floordiv: return divide(a, b, result, &unused);
    case OP_mod: return divide(a, b, &unused, result);
    case OP_truediv: *result = b ? value_of_double(true_divide(a, b)) : 0; return b != 0;
    case OP_lshift: return b >= 0 && (a == 0 || b < 127) && multiply(a, a ? (Value)1 << b : 0, result);
    case OP_rshift: *result = a >> (b < 0 || b > 127 ? 127 : b); return b >= 0;
    case OP_and: *result = a & b; return true;
    case OP_or: *result = a | b; return true;
    case OP_xor: *result = a ^ b; return true;
    case OP_min: *result = a < b ? a : b; return true;
    case OP_max: *result = a > b ? a : b; return true;
    case OP_less: *result = a < b; return true;
    case OP_where: *result = a ? b : c; return true;
    case OP_float_add: *result = value_of_double(x + y); return true;
    case OP_float_sub: *result = value_of_double(x - y); return true;
    case OP_float_mul: *result = value_of_double(x * y); return true;
    case OP_float_truediv: *result = value_of_double(x / y); return y != 0;
    case OP_float_floordiv: *result = value_of_double(float_divide(x, y, true)); return y != 0;
    case OP_float_mod: *result = value_of_double(float_divide(x, y, false)); return y != 0;
    case OP_float_less: *result = x < y; return true;
    case OP_float_at_most: *result = x <= y; return true;
    case OP_float_abs: *result = value_of_double(fabs(x)); return true;
    case OP_float_pow:
        *result = value_of_double(pow(x, y));
        return isfinite(value_as_double(*result)) || !isfinite(x) || !isfinite(y);
    case OP_to_float: *result = value_of_double((double)a); return true;
    case OP_to_integer:
        if (!(fabs(x) < 0x1p127) || x != floor(x)) return false;
        *result = (Value)x;
        return true;
    case OP_to_float32: *result = float32_bits(x); return true;
    case OP_to_float16: *result = narrow(x, 10); return true;
    case OP_to_bfloat16: *result = narrow(x, 7); return true;
    case OP_round_float32: *result = value_of_double((float)x); return true;
    case OP_round_float16: *result = value_of_double(widen(narrow(x, 10), 10)); return true;
    case OP_round_bfloat16: *result = value_of_double(widen(narrow(x, 7), 7)); return true;
    case OP_identity: *result = a; return true;
    default: return false;
    }
}
