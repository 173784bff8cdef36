import gc
from dataclasses import replace

import numpy as np
import pytest

import hcq
from hcq.compiler.toolchain import CompilerMissingError
from hcq.mock import Machine

STACK = """
extern "C" __global__ void gather(int *out, int step) {
  int table[%d];
  for (int i = 0; i < %d; i++) table[i * step %% %d] = i + threadIdx.x;
  out[threadIdx.x] = table[out[threadIdx.x]];
}"""


def test_a_kernel_sees_its_grid_and_block(gpu, kernels):
    for grid, block in ((3, 5), ((2, 3), [4, 1, 2]), ((1, 2, 3), np.int64(7))):
        out = gpu.zeros(7, np.uint32)
        kernels.geometry[grid, block](out)
        sizes = [[*np.atleast_1d(each), 1, 1][:3] for each in (grid, block)]
        assert out.numpy().tolist() == [*sizes[0], *sizes[1], np.prod(sizes)]


def test_a_zero_in_the_grid_launches_nothing(gpu, kernels):
    out = gpu.zeros(7, np.uint32)
    for grid in (0, (5, 0), (1, 1, 0)):
        kernels.geometry[grid, 1](out)
    assert not out.numpy().any()


def test_numbers_are_converted_to_the_parameters_types(gpu, kernels):
    out, whole = gpu.zeros(4, np.float64), gpu.zeros(1, np.uint64)
    for arguments in (
        (-128, 2**64 - 1, True, 7, 3.0),
        (np.int64(5), np.uint64(9), 0, np.float32(0.5), np.array(-2)),
    ) * 2:
        a, b, c, d, e = arguments
        kernels.scalars[1, 1](a, out, b, c, d, e, whole)
        assert [*out.numpy(), *whole.numpy().tolist()] == [a, c, d, e, b]


def test_structs_by_value_and_kernels_without_parameters(gpu, kernels):
    pair = np.array((-3, 2.5, 7), np.dtype([("low", "i2"), ("high", "f8"), ("tag", "i1")], align=True))
    for argument in (pair, pair[()], pair.tobytes()):
        out = gpu.zeros(3, np.float64)
        kernels.nothing.on(gpu)[1, 1]()
        kernels.unpack[1, 1](argument, out)
        assert out.numpy().tolist() == [-3, 2.5, 7]


def test_dynamic_shared_memory(gpu, kernels):
    y = gpu.array(np.arange(100, dtype=np.int32))
    kernels.reverse[1, 100, 400](y)
    assert y.numpy().tolist() == list(range(99, -1, -1))


@pytest.mark.parametrize("warm", [False, True])
def test_a_wrong_launch_is_refused_before_it_reaches_a_ring(gpu, kernels, warm):
    add, y = kernels.add, gpu.zeros(4, np.int32)
    add[1, 4](y, 0, 4) if warm else add.load(gpu)
    submitted = gpu._agent.compute.submitted
    for mistake, message in (
        (lambda: add[1, 4](y, 1), "takes 3 arguments, not 2"),
        (lambda: add[1, 4](y, 1, 4, 5), "takes 3 arguments, not 4"),
        (lambda: add[1, 4](y, y, 4), "argument 1 of add must be a number"),
        (lambda: add.on(gpu)[1, 4](y.address, 1, 4), "argument 0 of add must be a buffer"),
        (lambda: add.on(gpu)[1, 4](np.zeros(4), 1, 4), "device.array"),
        (lambda: add[1, 4](y, 2**31, 4), "must be from -2,147,483,648 to 2,147,483,647"),
        (lambda: add[1, 4](y, 2**200, 4), "must be from"),
        (lambda: add[1, 4](y, 1.5, 4), "whole number"),
        (lambda: add[1, 4](y, "1", 4), "must be a number"),
        (lambda: add[1, 4](y, 1, n=4), "by position"),
        (lambda: add[1, 4096](y, 1, 4), "block.x"),
        (lambda: add[1, (64, 64)](y, 1, 4), "threads in a block"),
        (lambda: add[1, 0](y, 1, 4), "block.x"),
        (lambda: add[-1, 4](y, 1, 4), "grid.x"),
        (lambda: add[2**32, 4](y, 1, 4), "grid.x"),
        (lambda: add[1.0, 4](y, 1, 4), "integers"),
        (lambda: add[(1, 1, 1, 1), 4](y, 1, 4), "one to three"),
        (lambda: add[1, 4, 1 << 20](y, 1, 4), "shared memory"),
        (lambda: add[4](y, 1, 4), r"\[grid, block\]"),
        (lambda: kernels.nothing[1, 1](), r"kernel.on\(device\)"),
        (lambda: hcq.Kernel(kernels.source, "absent")[1, 1](y), "saxpy"),
    ):
        with pytest.raises(hcq.UsageError, match=message):
            mistake()
    assert gpu._agent.compute.submitted == submitted


def test_a_binary_runs_with_or_without_a_signature(gpu, kernels, tmp_path):
    path = tmp_path / "kernels.bin"
    path.write_bytes(hcq.compile(kernels.source, gpu.arch))
    typed = hcq.Kernel.from_binary(path.read_bytes(), "saxpy", "float*, const float*, float, int")
    untyped = hcq.Kernel.from_binary(path, "saxpy")
    y, x = gpu.zeros(2, np.float32), gpu.array(np.float32([1, 2]))
    for _ in range(2):
        typed[1, 2](y, x, 1, 2)
        untyped[1, 2](y, x, np.float32(10), np.int32(2))
    for a in (10.0, np.float64(10), x):
        with pytest.raises(hcq.UsageError, match="numpy scalar of that size"):
            untyped[1, 2](y, x, a, np.int32(2))
    assert y.numpy().tolist() == [22, 44]


def test_a_wrong_binary_is_refused(gpu, kernels, tmp_path):
    binary = hcq.compile(kernels.source, gpu.arch)
    for arguments in ((b"junk", "add"), (tmp_path / "absent", "add"), (binary, "absent"), (binary, "add", "int*, int")):
        with pytest.raises(hcq.UsageError):
            hcq.Kernel.from_binary(*arguments)


@pytest.mark.parametrize("other", ["gfx1100", "gfx1200", "sm_86", "sm_120"])
def test_a_binary_for_another_chip_is_refused(gpu, kernels, other):
    if gpu.arch in (other, {"sm_86": "sm_89"}.get(other)):
        pytest.skip("this chip runs it")
    try:
        binary = hcq.compile(kernels.source, other)
    except CompilerMissingError:
        pytest.skip("a machine with real GPUs may have only their vendor's compiler")
    with pytest.raises(hcq.UsageError, match=f"compiled for {other}"):
        hcq.Kernel.from_binary(binary, "add").load(gpu)


def test_kernels_of_one_source_share_their_globals(gpu):
    source = """__device__ int total = 5;
    __global__ void bump(int amount) { total += amount; }
    __global__ void fetch(int *out) { *out = total; }"""
    bump, fetch, out = hcq.Kernel(source, "bump"), hcq.Kernel(source, "fetch"), gpu.zeros(1, np.int32)
    bump.on(gpu)[1, 1](3)
    fetch[1, 1](out)
    assert out.numpy().tolist() == [8]


def test_globals_outlive_the_kernel_that_wrote_them(gpu):
    source = """__device__ int level = 5;
    __global__ void set(int value) { level = value; }
    __global__ void get(int *out) { *out = level; }"""
    hcq.Kernel(source, "set").on(gpu)[1, 1](9)
    gpu.synchronize()
    gc.collect()
    hcq.Kernel(source, "get")[1, 1](out := gpu.zeros(1, np.int32))
    assert out.numpy().tolist() == [9]


def test_scratch_grows_under_held_work_and_older_recordings(gpu):
    small, large = (hcq.Kernel(STACK % (size, size, size), "gather") for size in (64, 512))
    first, second = (gpu.array(np.full(32, 3, np.int32)) for _ in range(2))
    gate = gpu.signal()
    queue = gpu.compute_queue().wait(gate, 1).exec(small, [first, 1], 1, 32).bind().submit()
    old = gpu._agent.scratch[0].address
    large[1, 32](second, 1)
    assert gpu._agent.scratch[0].address != old
    gate.value = 1
    gpu.synchronize()
    queue.submit()
    assert first.numpy().tolist() == [3 + 2 * lane for lane in range(32)]
    assert second.numpy().tolist() == [3 + lane for lane in range(32)]


@pytest.mark.mock
def test_running_out_of_memory_for_scratch_leaves_the_device_usable(arch, kernels):
    with hcq.open(Machine(arch, vram=64 << 20)) as (gpu,):
        y = gpu.zeros(32, np.int32)
        with pytest.raises(hcq.OutOfMemoryError):
            hcq.Kernel(STACK % (512, 512, 512), "gather")[1, 32](y, 1)
        kernels.add[1, 32](y, 1, 32)
        assert (y.numpy() == 1).all()


def test_loading_does_not_queue_behind_a_pending_wait(gpu, kernels):
    gate, y = gpu.signal(), gpu.zeros(1, np.int32)
    gpu.copy_queue().wait(gate, 1).submit()
    gpu.compute_queue().exec(kernels.store, [y, 0, 4], 1, 1).signal(gate, 1).submit()
    assert y.numpy().tolist() == [4]


def test_a_record_in_another_byte_order_gives_the_same_at_every_launch(gpu, kernels):
    pair = np.array((3, 2.5, 7), np.dtype([("low", ">i2"), ("high", ">f8"), ("tag", "i1")], align=True))[()]
    for _ in range(2):
        kernels.unpack[1, 1](pair, out := gpu.zeros(3, np.float64))
        assert out.numpy().tolist() == [3, 2.5, 7]


def test_a_kernel_compiled_for_one_block_shape_refuses_another(gpu, kernels):
    variant = kernels.geometry._variant_for(gpu.arch)  # CUDA C++ cannot ask for that; PTX and OpenCL can
    kernel = hcq.Kernel._from_variant(replace(variant, code=replace(variant.code, required_block=(8, 4, 1))))
    kernel[1, (8, 4)](out := gpu.zeros(7, np.uint32))
    with pytest.raises(hcq.UsageError, match="must be 8"):
        kernel[1, (4, 8)](out)
    assert out.numpy()[-1] == 32

    # A patch that leaves the block alone is not held against another one.
    gpu.compute_queue().exec(kernel, [out], 1, (8, 4)).update_exec(np.int32(0), grid=2).submit()
    assert out.numpy()[-1] == 96


def test_two_sources_with_one_binary_have_their_own_variables(gpu):
    source = "__device__ int calls; __global__ void count(int *out) { *out = ++calls; }"
    out, counts = gpu.zeros(1, np.int32), []
    for comment in ("encoder", "decoder", "encoder", "decoder"):
        hcq.Kernel(f"{source} // {comment}", "count")[1, 1](out)
        counts += out.numpy().tolist()
    assert counts == [1, 1, 2, 2]


def test_a_stack_that_does_not_fit_names_its_kernel(arch):
    source = "__global__ void hungry(int *out, int i) { volatile int table[40000]; table[i] = i; *out = table[i]; }"
    with hcq.open(hcq.mock.Machine(arch, vram=2 << 30)) as (gpu,), pytest.raises(hcq.Error, match="hungry"):
        hcq.Kernel(source, "hungry")[1, 1](gpu.zeros(1, np.int32), 5)


WIDE = """
extern "C" __global__ void wide(unsigned long long *out, __int128 a, unsigned __int128 b) {
  out[0] = a, out[1] = a >> 64, out[2] = b, out[3] = b >> 64;
}"""


def test_integers_of_128_bits_arrive_whole(gpu, tmp_path):
    wide, out = hcq.Kernel(WIDE, "wide"), gpu.zeros(4, np.uint64)

    def arrived():
        content = out.numpy().tobytes()
        hcq.fill(out, 0)
        return int.from_bytes(content[:16], "little", signed=True), int.from_bytes(content[16:], "little")

    squares = hcq.capture(lambda a, b: wide[1, 1](out, a * abs(a), b), 1, 1)
    queue = gpu.compute_queue().exec(wide, (out, 0, 0), 1, 1)
    for a, b in (-3, 0x1122334455667788), (5 << 64 | 7, (1 << 128) - 1), (-1 << 127, 1 << 64):
        wide[1, 1](out, a, b)
        assert arrived() == (a, b)
        queue.update_exec(0, args=(out, a, b)).submit()
        assert arrived() == (a, b)
        hcq.capture(lambda out, a=a, b=b: wide[1, 1](out, a, b), out).save(tmp_path / "graph")
        hcq.load(tmp_path / "graph", gpu)(out)
        assert arrived() == (a, b)
    squares(-(1 << 50), (1 << 64) - 1)
    assert arrived() == (-(1 << 100), (1 << 64) - 1)
    for refused in (lambda: squares(1, -1), lambda: wide[1, 1](out, 1 << 127, 0), lambda: wide[1, 1](out, 0, 0.5)):
        with pytest.raises(hcq.UsageError, match=r"argument \d of wide"):
            refused()
