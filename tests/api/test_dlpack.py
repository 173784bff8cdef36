"""Host buffers and other libraries' arrays over the same bytes."""

import gc
import itertools
import mmap
import os
import weakref

import numpy as np
import pytest

import hcq
from hcq.mock import Machine

PAGE = 4096
SOURCE = """
__global__ void increment(int *x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += 1;
}"""
increment_kernel = hcq.Kernel(SOURCE, "increment")

pytestmark = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="its DLPack arrays are read-only")


def increment(buffer):
    increment_kernel[(buffer.size + 255) // 256, 256](buffer, buffer.size)


def pages(count):
    return np.frombuffer(mmap.mmap(-1, count * PAGE, mmap.MAP_PRIVATE), np.int32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 5), (1024,), (100_003,)])
def test_every_gpu_works_on_an_arrays_own_memory(gpus, shape):
    array = np.full(shape, 5, np.int32)
    buffer = gpus[0].from_dlpack(array)
    assert (buffer.address, buffer.shape, buffer.dtype, buffer.host) == (array.ctypes.data, shape, np.int32, True)
    for gpu in gpus:
        increment_kernel.on(gpu)[(array.size + 255) // 256, 256](buffer, array.size)
    gpus.synchronize()
    assert (array == 5 + len(gpus)).all()
    array[...] = -1
    hcq.copy(copied := gpus[1].empty(shape, np.int32), buffer)
    assert (copied.numpy() == -1).all()


def test_types_and_empty_arrays(gpu):
    for dtype in ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16"]:
        array = np.arange(6).astype(dtype)
        assert gpu.from_dlpack(array).dtype == dtype
        assert np.shares_memory(np.from_dlpack(gpu.from_dlpack(array)), array)
    assert gpu.from_dlpack(np.zeros((0, 3))).shape == (0, 3)


def test_a_round_trip_gives_a_view_of_the_host_buffer(gpu):
    buffer = gpu.zeros(8, np.int32, host=True)
    array = np.from_dlpack(buffer)
    increment(buffer)
    again = gpu.from_dlpack(array[2:])
    increment(again)
    assert again.numpy().tolist() == [2] * 6
    assert array.tolist() == [1, 1, 2, 2, 2, 2, 2, 2]
    buffer.free()
    with pytest.raises(hcq.UsageError, match="has been freed"):
        gpu.from_dlpack(array)


def test_neighbours_share_pages_and_outlive_each_other(gpus):
    array, random = pages(6), np.random.default_rng(0)
    bounds = [0, 3, 1000, 1024, 1030, 4100, 4101, 6143]
    buffers = [gpus[0].from_dlpack(array[start:stop]) for start, stop in itertools.pairwise(bounds)]
    expected = np.zeros_like(array)
    while buffers:
        for buffer in buffers:
            increment(buffer)
            expected[(buffer.address - array.ctypes.data) // 4 :][: buffer.size] += 1
        buffers.pop(random.integers(len(buffers))).free()
        gpus.synchronize()
    assert (array == expected).all()


@pytest.mark.mock
def test_queued_work_keeps_the_array_and_then_lets_go_of_its_pages(gpus):
    gpu, out, gate = gpus[0], gpus[0].empty(5000, np.int32), gpus[0].signal()
    hcq.copy(out, gpu.from_dlpack(np.zeros(5000, np.int32)))
    gpus.synchronize()
    pinned, array = gpus.machine.stats.pinned_bytes, np.arange(5000, dtype=np.int32)
    gpu.copy_queue().wait(gate, 1).submit()
    alive = weakref.ref(array)
    hcq.copy(out, gpu.from_dlpack(array))
    del array
    gpu.from_dlpack(np.zeros(1))
    gc.collect()
    assert alive() is not None
    assert gpus.machine.stats.pinned_bytes >= pinned + out.nbytes
    gate.value = 1
    gpus.synchronize()
    assert (out.numpy() == np.arange(5000)).all()
    assert alive() is None
    assert gpus.machine.stats.pinned_bytes == pinned


def test_work_on_a_dropped_buffer_comes_before_work_on_the_next(gpus):
    array, (first, second, *_) = pages(4), gpus
    first.copy_queue().wait(gate := first.signal(), 1).submit()
    hcq.copy(first.from_dlpack(array[:3000]), first.array(np.full(3000, 7, np.int32)))
    increment(second.from_dlpack(array[2000:]))
    gate.value = 1
    hcq.fill(first.from_dlpack(array[:10]), 1)
    hcq.fill(second.from_dlpack(array[10:20]), 2)
    assert first.from_dlpack(array).numpy().tolist() == [1] * 10 + [2] * 10 + [7] * 1980 + [8] * 1000 + [1] * 1096


def test_graph_sees_that_two_imports_are_the_same_bytes(gpu):
    array, out = np.zeros(2000, np.int32), gpu.empty(1000, np.int32)
    closure = gpu.from_dlpack(array)[:1000]

    @hcq.jit
    def step(written, read):
        increment(written)
        hcq.copy(out, read)
        increment(closure)

    step(gpu.from_dlpack(np.zeros(1000, np.int32)), gpu.from_dlpack(np.zeros(1000, np.int32)))
    step(gpu.from_dlpack(array[1000:]), gpu.from_dlpack(array[500:1500]))
    assert out.numpy().tolist() == [1] * 1000
    gpu.synchronize()
    assert array.tolist() == [2] * 1000 + [1] * 1000


def test_a_queue_takes_an_address_inside_an_import(gpu):
    buffer, out = gpu.from_dlpack(np.arange(8, dtype=np.uint8)), gpu.empty(4)
    gpu.copy_queue().copy(out, buffer.address + 4, 4).submit()
    assert out.numpy().tolist() == [4, 5, 6, 7]


class Remote:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        raise AssertionError("a GPU's tensor is refused without this")


def test_what_would_need_a_copy_is_refused(gpu):
    array = np.zeros((4, 4))
    part = gpu.from_dlpack(array[:2])
    for tensor, message in [
        (array.T, "not contiguous"),
        (array[::-1], "not contiguous"),
        (array[:, :2], "not contiguous"),
        (np.frombuffer(b"constant", np.uint8), "read-only"),
        (np.zeros(2, ">i4"), "byte order"),
        (Remote(), "not in host memory"),
        ([1, 2], "not list"),
        (array[1:], "overlaps a live buffer of 64 bytes"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            gpu.from_dlpack(tensor)
    part.free()
    assert gpu.from_dlpack(array[1:]).shape == (3, 4)


def test_producer_from_before_dlpack_1(gpu):
    array = np.arange(3)

    class Old:
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, stream=None):
            return array.__dlpack__()

    assert gpu.from_dlpack(Old()).address == array.ctypes.data


def test_an_array_beyond_the_pinned_limit_leaves_nothing_behind():
    with hcq.open(Machine("gfx1100,sm_90", pinned_limit=256 << 20)) as gpus:
        pinned = gpus.machine.stats.pinned_bytes
        with pytest.raises(hcq.OutOfMemoryError):
            gpus[0].from_dlpack(pages(1 << 16)[1:])
        assert gpus.machine.stats.pinned_bytes <= pinned
        assert not gpus[0].from_dlpack(pages(4)).numpy().any()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_array_stays_its_owners_through_fork_and_close():
    array = np.zeros(3000, np.int32)
    with hcq.open("mock:gfx1100,sm_90") as gpus:
        increment(buffer := gpus[0].from_dlpack(array))
        shared = np.from_dlpack(buffer)
        if not (child := os.fork()):
            os._exit(int(array[1500]) + 40)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 41
        increment(buffer)
    del array, buffer
    gc.collect()
    assert (shared == 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float32", "int64", "bool", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_tensors_go_both_ways(gpu, torch, name):
    dtype = np.dtype(getattr(np, name, None) or getattr(pytest.importorskip("ml_dtypes"), name))
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    borrowed = gpu.from_dlpack(tensor)
    assert (borrowed.address, borrowed.dtype) == (tensor.data_ptr(), dtype)
    assert borrowed.numpy().astype(float).tolist() == tensor.double().tolist()

    hcq.copy(own := gpu.empty((2, 3), dtype, host=True), borrowed)
    shared = torch.from_dlpack(own)
    assert (shared.data_ptr(), shared.dtype) == (own.address, tensor.dtype)
    assert shared.double().tolist() == tensor.double().tolist()
    hcq.copy(borrowed[0], own[1])
    gpu.synchronize()
    assert tensor.double().tolist() == [shared[1].double().tolist()] * 2


@pytest.mark.slow
def test_torch_tensors_that_are_not_plain_memory_are_refused(gpu, torch):
    for tensor in (
        torch.ones(2, requires_grad=True),
        torch.ones(2, 3).T,
        torch.ones(1).expand(4),
        torch.ones(2, device="meta"),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(1, dtype=torch.complex64).conj().imag,
        torch.ones(2).to_sparse(),
    ):
        with pytest.raises(hcq.UsageError, match="this Tensor"):
            gpu.from_dlpack(tensor)


@pytest.mark.mock
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_imports_gives_the_results_of_program_order(gpus, seed):
    random, array = np.random.default_rng(seed), pages(8)
    expected, held = np.zeros_like(array), []
    for value in range(1, 120):
        start = int(random.integers(len(array) - 1))
        stop = min(start + int(random.choice([1, 30, 1024, 3000])), len(array))
        try:
            held.append(gpus[value % 2].from_dlpack(array[start:stop]))
        except hcq.UsageError as error:
            assert "overlaps a live buffer" in str(error)
            held.clear()
            continue
        if value % 3:
            increment(held[-1])
            expected[start:stop] += 1
        else:
            hcq.fill(held[-1], value)
            expected[start:stop] = value
        del held[: random.integers(2)]
    gpus.synchronize()
    assert (array == expected).all()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_arrays_of_the_types_that_numpy_cannot_export_are_shared_too(gpu, name):
    array = np.zeros((2, 3), getattr(pytest.importorskip("ml_dtypes"), name))
    buffer = gpu.from_dlpack(array)
    hcq.fill(buffer[1:], 1.5)
    gpu.synchronize()
    assert buffer.dtype == array.dtype and array.tolist() == [[0] * 3, [1.5] * 3]
    for unfit, problem in [(array[:, ::2], "not contiguous"), (np.ndarray, "cannot be shared")]:
        with pytest.raises(hcq.UsageError, match=problem):
            gpu.from_dlpack(unfit)
