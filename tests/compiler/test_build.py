import pytest

from hcq.api import compiler
from hcq.compiler.source import MAX_SOURCE_LENGTH
from hcq.errors import CompileError, UsageError
from hcq.hal.vendor import architectures

SOURCE = """
#include <cuda_bf16.h>
#include <cstdint>
#define REAL double
typedef const float *Input;
enum class Mode : unsigned char { fast, exact };
enum Side { left = -1, right };
struct Box { int count; float corner[3]; };

extern "C" __global__ void typed(float *__restrict__ out, Input in, const float **rows, REAL real, Mode mode, Side side,
                                 Box box, bool flag, size_t size, int16_t small, half h, nv_bfloat16 b, float4 v) {}
__global__ void nothing() {}
static __global__ void internal(int *p) { *p = 1; }
__global__ void tanh(float *p) { *p = tanh(*p); }
namespace outer::inner { __global__ void nested(const void *) {} }
namespace a { __global__ void twin(int) {} }
namespace b { __global__ void twin(float) {} }
__global__ void overloaded(int) {}
__global__ void overloaded(float) {}
template <class T, int N = 2> __global__ void scale(T *p, T by) { *p *= by * N; }
template __global__ void scale<int>(int *, int);
"""
TRIVIAL = "__global__ void k(int *p) { *p = 1; }"


def types(name, arch, source=SOURCE):
    return [str(parameter) for parameter in compiler.build(source, name, arch).types]


def test_types_come_from_the_compiler(arch):
    assert types("typed", arch) == [
        "pointer", "const pointer", "pointer", "float64", "uint8", "int32",
        "struct of 16 bytes", "bool", "uint64", "int16", "float16", "bfloat16", "struct of 16 bytes",
    ]  # fmt: skip
    built = compiler.build(SOURCE, "typed", arch)
    parameters = compiler.parse(built.binary).kernel(built.symbol).parameters
    assert [parameter.size for parameter in parameters] == [parameter.size for parameter in built.types]
    assert [parameter.offset for parameter in parameters] == [0, 8, 16, 24, 32, 36, 40, 56, 64, 72, 74, 76, 80]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nothing", []),
        ("internal", ["pointer"]),
        ("tanh", ["pointer"]),
        (" nested ", ["const pointer"]),
        ("inner::nested", ["const pointer"]),
        ("::outer::inner::nested", ["const pointer"]),
        ("a::twin", ["int32"]),
        ("b::twin", ["float32"]),
        ("_ZN1b4twinEf", ["float32"]),
        ("scale<int>", ["pointer", "int32"]),
    ],
)
def test_kernels_of_one_source_share_its_binary(arch, name, expected):
    assert types(name, arch) == expected
    assert compiler.build(SOURCE, name, arch).binary == compiler.compile(SOURCE, arch)


def test_a_name_with_arguments_instantiates_the_template(arch):
    built = compiler.build(SOURCE, "scale<double, 3>", arch)
    assert built.symbol == "_Z5scaleIdLi3EEvPT_S0_"
    assert built.symbol in compiler.parse(built.binary).symbols
    assert types("scale<double, 3>", arch) == ["pointer", "float64"]
    with pytest.raises(CompileError, match=r"(?s)cannot instantiate scale<flaot>.*flaot"):
        compiler.build(SOURCE, "scale<flaot>", arch)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", r"no kernel is named 'absent'.*internal.*typed.*`absent<float>`"),
        ("twin", r"a::twin.*b::twin"),
        ("overloaded", "could be any of"),
        ("typed(float *)", "not a kernel's name"),
        ("", "not a kernel's name"),
        (None, "not a kernel's name"),
    ],
)
def test_a_name_that_is_not_one_kernel_is_refused(arch, name, message):
    with pytest.raises(UsageError, match=message):
        compiler.build(SOURCE, name, arch)


def test_a_template_never_gets_a_private_copy_of_shared_variables(arch):
    source = """
    __device__ int total;
    __global__ void add(int n) { total += n; }
    template <class T> __global__ void get(T *out) { *out = total; }
    template __global__ void get<int>(int *);
    """
    assert compiler.build(source, "get<int>", arch).binary == compiler.build(source, "add", arch).binary
    with pytest.raises(UsageError, match="template __global__ void get<float>"):
        compiler.build(source, "get<float>", arch)


def test_a_c_kernel_inside_a_namespace_needs_that_namespace(arch):
    source = 'namespace n { extern "C" __global__ void k(short) {} }\n__global__ void other(char *) {}'
    assert types("n::k", arch, source) == ["int16"]
    assert types("other", arch, source) == ["pointer"]
    with pytest.raises(UsageError, match="give its namespace"):
        compiler.build(source, "k", arch)


def test_sixty_kernels_cost_one_compile(arch, compiles):
    source = "\n".join(f'extern "C" __global__ void k{i}({", ".join(["int"] * i)}) {{}}' for i in range(60))
    assert [len(compiler.build(source, f"k{i}", arch).types) for i in range(60)] == list(range(60))
    assert compiles == ["compile", "symbols"]


def test_errors_carry_the_users_line_numbers(arch):
    with pytest.raises(CompileError, match=rf"(?s){arch}.*kernel\.cu[:(]3[:)].*undeclared_thing"):
        compiler.compile("#include <math.h>\r\n__global__ void k() {\r\n  undeclared_thing();\r\n}", arch)


def test_letter_case_line_ends_and_a_byte_order_mark_change_nothing(arch):
    source = f"// größe\n{TRIVIAL}\n"
    saved = "\ufeff" + source.replace("\n", "\r\n")
    assert compiler.compile(saved, f" {arch.upper()} ") == compiler.compile(source, arch)


@pytest.mark.parametrize(
    ("source", "arch", "message"),
    [
        (TRIVIAL, "gfx906", "gfx1100.*sm_120"),
        (TRIVIAL.encode(), "sm_90", "not bytes"),
        (f"\n\0{TRIVIAL}", "sm_90", "line 2"),
        ('#include "/data/mine.h"', "sm_90", "/data/mine.h"),
        (" " * (MAX_SOURCE_LENGTH + 1), "sm_90", "over the limit"),
    ],
    ids=["architecture", "bytes", "nul", "include", "length"],
)
def test_bad_input_reaches_no_compiler(source, arch, message, compiles):
    with pytest.raises(UsageError, match=message):
        compiler.compile(source, arch)
    assert not compiles


@pytest.mark.parametrize("arch", list(architectures()))
def test_every_architecture_compiles_and_loads(arch):
    module = compiler.parse(compiler.compile(TRIVIAL, arch))
    assert module.arch == arch
    assert module.runs_on(arch)
    assert [parameter.size for parameter in module.kernel("k").parameters] == [8]
