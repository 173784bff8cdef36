import numpy as np
import pytest

import hcq
from hcq.compiler.namespaces import full_names

SOURCE = """
#define STORE(name, value) template <class T> __global__ void name(T *out) { *out = value; }
STORE(both, 1)
namespace ops {
STORE(alone, 2) STORE(twin, 3) STORE(both, 4)
namespace deep::deeper { STORE(nested, 5) STORE(twin, 6) }
inline namespace v1 { STORE(versioned, 7) }
}
namespace other { __device__ int alone() { return 0; } }
"""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("both<int>", 1),
        ("alone<int>", 2),
        ("ops::twin<int>", 3),
        ("nested <int>", 5),
        ("deeper::twin<int>", 6),
        ("versioned<int>", 7),
    ],
)
def test_a_template_is_found_with_as_much_namespace_as_tells_it_apart(gpu, name, value):
    out = gpu.zeros(1, np.int32)
    hcq.Kernel(SOURCE, name)[1, 1](out)
    assert out.numpy().tolist() == [value]


def test_an_ambiguous_template_lists_its_candidates(gpu):
    with pytest.raises(hcq.UsageError, match="any of ops::deep::deeper::twin<int>, ops::twin<int>; give"):
        hcq.Kernel(SOURCE, "twin<int>").load(gpu)


def test_wrong_arguments_are_reported_for_the_template_that_was_meant(gpu):
    with pytest.raises(hcq.CompileError, match="cannot instantiate ops::deep::deeper::nested<1>"):
        hcq.Kernel(SOURCE, "nested<1>").load(gpu)


def test_only_code_at_namespace_scope_declares_a_name():
    source = """
    using namespace std; namespace alias = a; // namespace comment { sum
    namespace a { char brace = '}'; const char *text = "} sum"; /* } */ extern "C++" { namespace { void sum(); } } }
    namespace b { void call() { sum(); } using a::sum; }
    """
    assert full_names(source, "sum") == ["a::sum"]
    assert full_names(source, "b::sum") == full_names(source, "::sum") == []


def test_a_binary_gives_an_instance_by_its_arguments(gpu):
    instances = {"float, 1, true": 1, "float, 12, true": 12, "unsigned  int, -12, false": 13, "Own, 12, false": -11}
    source = """struct Own;
    namespace ops { template <class T, int N, bool B> __global__ void k(int *out) { *out = B ? N : 1 - N; } }"""
    source += "".join(f"template __global__ void ops::k<{each}>(int *);" for each in instances)
    binary, out = hcq.compile(source, gpu.arch), gpu.zeros(1, np.int32)
    for arguments, value in instances.items():
        hcq.Kernel.from_binary(binary, f"k<{arguments}>", "int *")[1, 1](out)
        assert out.numpy()[0] == value
    for absent in ("k<float>", "k<float, 2, true>", "other::k<float, 1, true>", "k<(, 1, true>"):
        with pytest.raises(hcq.UsageError, match="no kernel is named"):
            hcq.Kernel.from_binary(binary, absent)
