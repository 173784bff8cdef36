import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcq.compiler.signature import parse
from hcq.errors import UsageError

SAXPY = ["pointer", "const pointer", "float32", "int32"]


def spelt(text):
    return [str(parameter) for parameter in parse(text)]


@pytest.mark.parametrize(
    "text",
    [
        "float*, const float*, float, int",
        "float*,float const *,float,int,",
        "(float *__restrict__ y, const float* __restrict x, const float a, signed n)",
        "FLOAT *, Const Float *, Float, INT32_T",
        "float y[], const float x[16], float32, std::int32_t",
        "\r\n  float *const y,  // out, in place\r\n  const Pair<int, 2> *x, /* a, then n */ float a,\r\n  int n\r\n",
        'extern "C" __global__ void __launch_bounds__(256, 2) saxpy(float *y, const float *x, float a, int n);',
    ],
)
def test_ways_of_typing_one_signature_agree(text):
    assert spelt(text) == SAXPY


@pytest.mark.parametrize("text", ["", "  ", "void", "()", "( void )"])
def test_a_signature_may_be_empty(text):
    assert parse(text) == ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("unsigned long long", "uint64"),
        ("long unsigned int count", "uint64"),
        ("unsigned", "uint32"),
        ("unsigned char c", "uint8"),
        ("short", "int16"),
        ("size_t n", "uint64"),
        ("int half", "int32"),
        ("half", "float16"),
        ("__nv_bfloat16 x", "bfloat16"),
        ("double", "float64"),
        ("bool flag", "bool"),
        ("float4", "struct of 16 bytes"),
        ("struct Params p", "struct"),
        ("const void*", "const pointer"),
        ("const float **rows", "pointer"),
        ("float *const *rows", "const pointer"),
        ("const float *rows[]", "pointer"),
        ("const float tiles[4][4]", "const pointer"),
    ],
)
def test_a_type_is_read_as_c_reads_it(text, expected):
    assert spelt(text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "flaot", "Params p", "float int", "float* float*", "float* int", "const float* size_t", "float*; int",
        "int,,int", "*", "long double", "short long", "void x", "float x[", "Pair<int", 3, "int," * 100_000,
    ],
    ids=lambda text: str(text)[:20],
)  # fmt: skip
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(UsageError, match="signature"):
        parse(text)


def test_the_refusal_names_the_parameter():
    with pytest.raises(UsageError, match=r"parameter 2 .*'flaot a'"):
        parse("float *y, flaot a")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"*&,()[]<>; ", "const ", "int ", "long ", "struct ", "x ", "void ", "/*", "::"])))
def test_any_text_gives_types_or_a_usage_error(pieces):
    text = "".join(pieces)
    try:
        assert len(parse(text)) <= text.count(",") + 1
    except UsageError as error:
        assert "signature" in str(error)
