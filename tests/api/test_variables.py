"""`kernel.variable`. The mock's race checker fails any of these whose work is not ordered, or sees a stale cache."""

import gc

import numpy as np
import pytest

import hcq
from hcq.encoding.image import Section
from hcq.mock.errors import RuleError

CONSTANTS = """
__constant__ int scale = 2;
__constant__ int table[4] = {1, 2, 3, 4};
__global__ void look_up(int *out, int index) { *out = scale * table[index]; }
__global__ void rescale(int *out) { *out = scale; }
"""
COUNTER = "__device__ int count = 5; __global__ void bump(int *out) { *out = ++count; }"
KINDS = """
struct Pair { float weight; short tag; };
__constant__ int constant = 1;
__device__ int never_written = 2;
static __constant__ int static_constant = 3;
static __device__ int static_device = 4;
namespace { __device__ int unnamed = 5; }
namespace outer { __device__ int twin = 6; namespace inner { static __constant__ int twin = 7, deep = 8; } }
struct Holder { static __device__ int get() { static int local = 1; return local; } };
__constant__ Pair pairs[2] = {{1.5f, 9}, {2.5f, 10}};
static __device__ int unused = 11, only_written;
static __constant__ int unused_constant = 12;
__device__ const int folded = 13;
__constant__ const int folded_table[2] = {14, 15};
constexpr int plain = 16;
__global__ void gather(int *out, int index) {
  int all[] = {constant, never_written, static_constant, static_device, unnamed, outer::twin, outer::inner::twin,
               outer::inner::deep, pairs[1].tag, folded + folded_table[index] + plain + Holder::get()};
  for (int i = 0; i < 10; i++) out[i] = all[i];
  only_written = index + 40;
}
"""
SCALARS = ("constant", "never_written", "static_constant", "static_device", "unnamed")
SCALARS += ("outer::twin", "inner::twin", "deep")


@pytest.fixture
def look_up():
    return hcq.Kernel(CONSTANTS, "look_up")


def values(*buffers):
    return [value for buffer in buffers for value in buffer.numpy().tolist()]


@pytest.mark.parametrize("from_binary", [False, True])
def test_every_kind_of_variable_is_read_and_written(gpu, from_binary):
    gather = hcq.Kernel(KINDS, "gather")
    if from_binary:
        gather = hcq.Kernel.from_binary(hcq.compile(KINDS, gpu.arch), "gather", "int *, int")
    scalars = [gather.variable(gpu, name, np.int32) for name in SCALARS]
    pairs = gather.variable(gpu, "pairs", np.dtype([("weight", "f4"), ("tag", "i2")], align=True))
    assert values(*scalars, pairs) == [*range(1, 9), (1.5, 9), (2.5, 10)]
    for index, scalar in enumerate(scalars):
        scalar.write(np.int32([100 + index]))
    pairs[1:].write(np.array([(0, 108)], pairs.dtype))
    out = gpu.zeros(10, np.int32)
    gather[1, 1](out, 1)
    assert values(out) == [*range(100, 109), 45]
    others = (gather.variable(gpu, name, np.int32) for name in ("unused", "unused_constant", "only_written"))
    assert values(*others) == [11, 12, 41]


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1200", "mock:sm_80", "mock:sm_120"])
def test_other_chips_see_a_write(gpu, look_up):
    out = gpu.zeros(1, np.int32)
    hcq.fill(look_up.variable(gpu, "table", np.int32), 7)
    look_up[1, 1](out, 3)
    assert values(out) == [14]


def test_eager_writes_fall_between_launches(gpu, kernels, look_up):
    scale, out = look_up.variable(gpu, "scale", np.int32), gpu.zeros((4, 1), np.int32)
    look_up[1, 1](out[0], 0)
    scale.write(np.int32([3]))
    look_up[1, 1](out[1], 0)
    hcq.fill(scale, 4)
    hcq.Kernel(CONSTANTS, "rescale")[1, 1](out[2])
    kernels.store[1, 1](scale, 0, 5)
    look_up[1, 1](out[3], 0)
    assert values(*out) == [2, 3, 4, 5]


def test_queues_write_a_variable(gpu, kernels, look_up):
    scale, out, copied = look_up.variable(gpu, "scale", np.int32), gpu.zeros((2, 1), np.int32), gpu.signal()
    compute = gpu.compute_queue().wait(copied, 1).exec(look_up, [out[0], 0], 1, 1)
    compute.exec(kernels.store, [scale, 0, 9], 1, 1).exec(look_up, [out[1], 0], 1, 1).submit()
    gpu.copy_queue().copy(scale, gpu.array(np.int32([8]), host=True)).signal(copied, 1).submit()
    assert values(*out) == [8, 9]


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_graph_orders_writes_against_launches(gpu, kernels, look_up, as_argument):
    scale, out = look_up.variable(gpu, "scale", np.int32), gpu.zeros((5, 1), np.int32)

    def step(out, given, value):
        target = given if as_argument else scale
        look_up[1, 1](out[0], 0)
        hcq.fill(target, value)
        look_up[1, 1](out[1], 0)
        kernels.store[1, 1](target, 0, value + 1)
        look_up[1, 1](out[2], 0)
        hcq.copy(out[3], target)
        target.write(np.int32([50]))
        look_up[1, 1](out[4], 0)

    graph = hcq.capture(step, out, gpu.zeros(1, np.int32), 0)
    for first, value in ((2, 10), (50, 20)):
        graph(out, scale, value)
        assert values(*out) == [first, value, value + 1, value + 1, 50]


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_graph_reads_what_a_kernel_wrote(gpu, as_argument):
    bump = hcq.Kernel(COUNTER, "bump")
    count, out = bump.variable(gpu, "count", np.int32), gpu.zeros((3, 1), np.int32)

    @hcq.jit
    def step(out, given):
        bump[1, 1](out[0])
        hcq.copy(out[1], given if as_argument else bump.variable(gpu, "count", np.int32))
        bump[1, 1](out[2])

    for first in (6, 8, 10):
        step(out, count)
        assert values(*out) == [first, first, first + 1]


def test_launches_that_only_read_constants_overlap(gpu, look_up):
    table, outs = look_up.variable(gpu, "table", np.int32), [gpu.zeros(1, np.int32) for _ in range(4)]

    def step():
        table.write(np.int32([5, 6, 7, 8]))
        for index, out in enumerate(outs):
            look_up[1, 1](out, index)

    graph = hcq.capture(step)
    graph()
    assert (graph.stats.depth, graph.stats.barriers) == (2, 0)
    assert values(*outs) == [10, 12, 14, 16]


def test_another_gpu_writes_a_variable(gpus, look_up):
    scales, out = [look_up.variable(gpu, "scale", np.int32) for gpu in gpus[:2]], gpus[0].zeros(1, np.int32)

    def step(value):
        hcq.fill(scales[1], value)
        hcq.copy(scales[0], scales[1])
        look_up[1, 1](out, 0)

    step(3)
    assert values(out) == [3]
    hcq.capture(step, 0)(4)
    assert values(out) == [4]


@pytest.mark.mock
@pytest.mark.parametrize("hcq_spec", ["mock:sm_90"])
def test_the_mock_notices_a_stale_constant_bank_in_a_chain(gpu, kernels, look_up, monkeypatch):
    put, dropped = Section.put, {"INVALIDATE_SHADER_CONSTANT_CACHE", "CONSTANT_BUFFER_INVALIDATE(3)"}

    def careless(section, offset, layout, **fields):
        put(section, offset, layout, **{name: value for name, value in fields.items() if name not in dropped})

    monkeypatch.setattr(Section, "put", careless)
    scale, out = look_up.variable(gpu, "scale", np.int32), gpu.zeros(1, np.int32)
    with pytest.raises(RuleError, match="missing cache maintenance"):
        hcq.capture(lambda: (kernels.store[1, 1](scale, 0, 9), look_up[1, 1](out, 0)))()
        gpu.synchronize()


def test_a_value_outlives_its_kernel_and_stays_with_its_source(gpu):
    hcq.Kernel(CONSTANTS, "look_up").variable(gpu, "scale", np.int32).write(np.int32([9]))
    gc.collect()
    out = gpu.zeros((2, 1), np.int32)
    hcq.Kernel(CONSTANTS, "rescale")[1, 1](out[0])
    hcq.Kernel(CONSTANTS + "// the same code", "rescale")[1, 1](out[1])
    assert values(*out) == [9, 2]


def test_a_loaded_graph_has_the_saved_values_and_writes_its_own_copy(gpu, look_up, tmp_path):
    scale, table = (look_up.variable(gpu, name, np.int32) for name in ("scale", "table"))
    scale.write(np.int32([10]))

    def step(out, index, value):
        hcq.fill(table[index : index + 1], value)
        look_up[1, 1](out, index)
        return table

    out = gpu.zeros(1, np.int32)
    hcq.capture(step, out, 0, 0).save(tmp_path / "step.hcq")
    scale.write(np.int32([1]))
    for index in (1, 3):
        loaded = hcq.load(tmp_path / "step.hcq", gpu)
        own = loaded(out, index, 7)
        assert values(out, own) == [70, *(7 if each == index else each + 1 for each in range(4))]
        loaded.save(tmp_path / "again.hcq")
    assert values(hcq.load(tmp_path / "again.hcq", gpu)(out, 0, 8), table) == [8, 2, 3, 7, 1, 2, 3, 4]
    with pytest.raises(hcq.UsageError, match="cannot be freed"):
        own.free()


def test_a_graph_that_launches_none_of_the_kernels_is_saved(gpu, look_up, tmp_path):
    scale, out = look_up.variable(gpu, "scale", np.int32), gpu.zeros(1, np.int32)
    scale.write(np.int32([10]))
    hcq.capture(lambda out: hcq.copy(out, scale), out).save(tmp_path / "step.hcq")
    hcq.load(tmp_path / "step.hcq", gpu)(out)
    assert values(out) == [10]


def test_mistakes_are_refused_with_what_exists(gpu):
    gather = hcq.Kernel(KINDS, "gather")
    for name in ("absent", "folded", "folded_table", "plain", "elsewhere::constant"):
        with pytest.raises(hcq.UsageError, match=r"the variables are constant, never_written, .* is const") as caught:
            gather.variable(gpu, name, np.int32)
        assert "folded" not in str(caught.value).partition("variables are")[2].partition(". One")[0]
    with pytest.raises(hcq.UsageError, match=r"any of outer::inner::twin .*, outer::twin"):
        gather.variable(gpu, "twin", np.int32)
    with pytest.raises(hcq.UsageError, match="has 4 bytes, which is no whole number of float64"):
        gather.variable(gpu, "constant", np.float64)
    with pytest.raises(hcq.UsageError, match="name is text"):
        gather.variable(gpu, 0, np.int32)
    with pytest.raises(hcq.UsageError, match="cannot be freed"):
        gather.variable(gpu, "pairs", np.uint8)[4:].free()
    with pytest.raises(hcq.UsageError, match="there is no __device__ or __constant__ variable"):
        hcq.Kernel("__global__ void root(double *x) { *x = sin(*x); }", "root").variable(gpu, "x", np.int32)


def test_instances_of_a_template_never_disagree_about_a_variable(gpu):
    source = "__constant__ int scale = 2; template <class T> __global__ void get(T *out) { *out = scale; }"
    out, first = gpu.zeros(1, np.int32), hcq.Kernel(source, "get<int>")
    first.variable(gpu, "scale", np.int32).write(np.int32([3]))
    first[1, 1](out)
    assert values(out) == [3]
    with pytest.raises(hcq.UsageError, match="own copy of the variables"):
        hcq.Kernel(source, "get<unsigned>")[1, 1](out)

    both = [hcq.Kernel(source + "\n", name).load(gpu) for name in ("get<int>", "get<unsigned>")]
    with pytest.raises(hcq.UsageError, match="own copy of the variables"):
        both[0].variable(gpu, "scale", np.int32)

    source += "template __global__ void get<int>(int *); template __global__ void get<unsigned>(unsigned *);"
    hcq.Kernel(source, "get<int>").variable(gpu, "scale", np.int32).write(np.int32([4]))
    hcq.Kernel(source, "get<unsigned>")[1, 1](out)
    assert values(out) == [4]
