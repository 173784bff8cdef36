import gc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hcq
from hcq.mock import Machine

MIB = 1 << 20
TABLE = np.arange(24, dtype=np.float32).reshape(4, 6)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("host", [False, True])
def test_any_layout_of_an_array_gives_the_same_buffer(gpu, host):
    forms = [np.asfortranarray(TABLE), np.repeat(TABLE, 2, axis=1)[:, ::2], TABLE[::-1].copy()[::-1]]
    forms += [TABLE.astype(">f4"), read_only(TABLE)]
    for form in forms:
        made = gpu.array(form, host=host).numpy()
        assert made.dtype == np.float32
        np.testing.assert_array_equal(made, TABLE)
    for form in [*forms, TABLE.tolist(), TABLE.astype(np.float64), TABLE.ravel()]:
        buffer = gpu.zeros((4, 6), np.float32, host=host)
        buffer.write(form)
        np.testing.assert_array_equal(buffer.numpy(), TABLE)


@pytest.mark.parametrize("array", [np.float32(3), np.zeros((0, 3)), np.array([True]), np.array([1 + 2j])], ids=repr)
def test_unusual_arrays_come_back_as_they_went(gpu, array):
    np.testing.assert_array_equal(gpu.array(array).numpy(), array, strict=True)


def test_a_write_that_would_change_values_or_shape_is_refused(gpu):
    buffer = gpu.array(np.uint8([[1, 2, 3], [4, 5, 6]]))
    for wrong in ([1, 2], np.ones((3, 2)), [300] * 6, [-1] * 6, [0.5] * 6, ["a"] * 6, [[1], [2, 3]], None, buffer):
        with pytest.raises(hcq.UsageError):
            buffer.write(wrong)
    assert buffer.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("host", [False, True])
def test_an_array_may_change_as_soon_as_write_returns(gpu, host):
    buffer, kept, array = gpu.empty(3 * MIB + 5, host=host), gpu.empty(3 * MIB + 5), np.full(3 * MIB + 5, 1, np.uint8)
    hcq.fill(buffer, 9)
    buffer.write(array)
    hcq.copy(kept, buffer)
    array[:] = 2
    buffer.write(array)
    array[:] = 3
    assert (kept.numpy() == 1).all()
    assert (buffer.numpy() == 2).all()


def test_views_follow_numpy(gpu):
    buffer = gpu.array(TABLE)
    for key in (slice(1, 3), slice(-3, None), slice(None, 99), slice(3, 1), slice(-99, np.int64(2)), 2, -1):
        np.testing.assert_array_equal(buffer[key].numpy(), TABLE[key], strict=True)
    np.testing.assert_array_equal(buffer[1:].view(np.uint16).numpy(), TABLE[1:].view(np.uint16), strict=True)
    np.testing.assert_array_equal(buffer.reshape(-1, 8)[1].numpy(), TABLE.reshape(-1, 8)[1], strict=True)
    assert (len(buffer), buffer.nbytes, buffer[1:].address - buffer.address) == (4, 96, 24)


def test_impossible_views_and_shapes_are_refused(gpu):
    buffer = gpu.zeros(6)
    for mistake in (
        lambda: buffer[::-1],
        lambda: buffer[6],
        lambda: buffer[1.5:],
        lambda: buffer[0, 1],
        lambda: buffer.view(np.float32),
        lambda: buffer.reshape((4, 2)),
        lambda: buffer.reshape((-1, -1)),
        lambda: gpu.empty(-1),
        lambda: gpu.empty(2.5),
        lambda: gpu.empty(4, object),
        lambda: gpu.empty(4, "no such type"),
    ):
        with pytest.raises(hcq.UsageError):
            mistake()


def test_a_freed_buffer_serves_queued_work_and_refuses_later_use(gpu, kernels):
    source, dest = gpu.array(np.int32([1, 2])), gpu.zeros(2, np.int32)
    view = source[1:]
    kernels.add[1, 2](source, 1, 2)
    hcq.copy(dest, source)
    source.free()
    source.free()
    for use in (view.numpy, lambda: hcq.copy(dest, source), lambda: kernels.add[1, 2](source, 1, 2), lambda: view[:1]):
        with pytest.raises(hcq.UsageError, match="freed"):
            use()
    assert dest.numpy().tolist() == [2, 3]


def test_memory_that_a_held_peer_still_reads_is_not_handed_out(gpus):
    gate, source, dest = gpus[0].signal(), gpus[0].array(np.full(256, 7, np.uint8), host=True), gpus[1].zeros(256)
    address = source.address
    gpus[1].copy_queue().wait(gate, 1).copy(dest, source).submit()
    source.free()
    others = [gpus[0].zeros(256, host=True) for _ in range(20)]
    assert address not in [other.address for other in others]
    gate.value = 1
    assert (dest.numpy() == 7).all()


@pytest.mark.mock
def test_vram_that_a_held_peer_still_reads_is_reused_only_afterwards(arch):
    with hcq.open(f"mock:{arch}*2") as (owner, peer):
        gate, source, dest = owner.signal(), owner.array(np.full(256, 7, np.uint8)), peer.zeros(256)
        address = source.address
        peer.copy_queue().wait(gate, 1).copy(dest, source).submit()
        del source
        other = owner.empty(256)
        assert other.address != address
        gate.value = 1
        assert (dest.numpy() == 7).all()
        assert address in [buffer.address for buffer in [owner.empty(256) for _ in range(10)]]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "i4", "f8", "i8", "u8", "?", "c8"])
def test_fills_touch_exactly_their_elements(gpu, dtype):
    value = {"u": 201, "i": -3, "f": -1.1, "b": True, "c": 1 - 2j}[np.dtype(dtype).kind]
    for count in (0, 1, 2, 5, 1027):
        expected = np.zeros(count + 2, dtype)
        expected[1:-1] = value
        eager, queued = gpu.zeros(count + 2, dtype), gpu.zeros(count + 2, dtype)
        hcq.fill(eager[1:-1], value)
        gpu.copy_queue().fill(queued[1:-1], value).submit()
        np.testing.assert_array_equal(eager.numpy(), expected)
        np.testing.assert_array_equal(queued.numpy(), expected)


@pytest.mark.parametrize(("dtype", "most"), [(ml_dtypes.int4, 7), (ml_dtypes.uint4, 15), (ml_dtypes.int2, 1)])
def test_narrow_integers_do_not_wrap(gpu, dtype, most):
    buffer = gpu.empty(2, dtype)
    hcq.fill(buffer, most)
    buffer[:1].write([1.0])
    for value in (most + 1, -100, 0.5):
        with pytest.raises(hcq.UsageError, match="fit"):
            hcq.fill(buffer, value)
        with pytest.raises(hcq.UsageError, match="fit"):
            buffer.write([0, value])
    assert buffer.numpy().tolist() == [1, most]


def test_a_fill_value_must_fit_the_type(gpu):
    for dtype, value in (("u1", 256), ("u4", -1), ("i4", 0.5), ("f4", "1"), ("i8", float("nan")), ("c16", "1j")):
        with pytest.raises(hcq.UsageError):
            hcq.fill(gpu.empty(4, dtype), value)


@pytest.mark.parametrize("shift", [0, 1, -1, 300, -MIB - 7])
def test_an_overlapping_copy_moves_as_memmove_does(gpu, shift):
    data = np.random.default_rng(0).integers(0, 256, 5 * MIB, np.uint8)
    buffer, start, count = gpu.array(data), 2 * MIB, 2 * MIB + 3
    hcq.copy(buffer[start + shift :][:count], buffer[start:][:count])
    data[start + shift :][:count] = data[start:][:count].copy()
    assert np.array_equal(buffer.numpy(), data)


def test_a_copy_works_between_any_two_buffers(gpus):
    data = np.arange(300_000, dtype=np.int32)
    places = [(gpu, host) for gpu in gpus[:2] for host in (False, True)]
    for source_gpu, source_host in places:
        source = source_gpu.array(data, host=source_host)
        for dest_gpu, dest_host in places:
            dest = dest_gpu.empty(data.shape, data.dtype, host=dest_host)
            hcq.copy(dest, source)
            assert np.array_equal(dest.numpy(), data)
    with pytest.raises(hcq.UsageError, match="equal sizes"):
        hcq.copy(dest, source[1:])


@pytest.mark.mock
@pytest.mark.parametrize("p2p", ["off", "broken"])
def test_without_a_working_link_copies_go_through_the_host(arch, kernels, p2p):
    with hcq.open(Machine(f"{arch}*2", p2p=p2p)) as (one, other):
        source, dest = one.array(np.float32([1, 2])), other.zeros(2, np.float32)
        assert not other.can_reach(one)
        for use in (lambda: kernels.saxpy[1, 2](dest, source, 1, 2), lambda: other.copy_queue().copy(dest, source)):
            with pytest.raises(hcq.UsageError, match="cannot reach"):
                use()
        hcq.copy(dest, source)
        assert dest.numpy().tolist() == [1, 2]


def test_a_host_buffer_shared_through_dlpack_outlives_free_and_close(hcq_spec):
    with hcq.open(hcq_spec) as gpus:
        buffer = gpus[0].empty((2, 3), np.int16, host=True)
        hcq.fill(buffer, 5)
        shared = np.from_dlpack(buffer)
        assert shared.ctypes.data == buffer.address
        buffer.free()
        gpus[0].zeros((2, 3), np.int16, host=True)
        with pytest.raises(hcq.UsageError, match="host=True"):
            np.from_dlpack(gpus[0].empty(4))
    del gpus, buffer
    gc.collect()
    assert shared.tolist() == [[5] * 3] * 2


@pytest.mark.mock
def test_small_buffers_cost_no_ioctl(gpu, hcq_devices):
    gpu.empty(1), gpu.empty(1, host=True)
    before = hcq_devices.machine.stats.ioctls
    kept = [gpu.empty(1000, host=bool(index % 2)) for index in range(1000)]
    assert hcq_devices.machine.stats.ioctls == before
    assert len({buffer.address for buffer in kept}) == 1000


@pytest.mark.mock
@pytest.mark.parametrize("spare", [0, 1 << 30], ids=["low pinned limit", "no limit"])
def test_uploads_go_through_a_fixed_pool(arch, spare):
    with hcq.open(f"mock:{arch}") as gpus:
        opened = gpus.machine.stats.pinned_bytes
    with hcq.open(Machine(arch, pinned_limit=opened + spare)) as gpus:
        arrays = [np.full(3_500_000, index, np.uint8) for index in range(30)]
        buffers = [gpus[0].array(array) for array in arrays]
        assert gpus.machine.stats.pinned_bytes - opened <= 64 * MIB
        assert all(np.array_equal(buffer.numpy(), array) for buffer, array in zip(buffers, arrays, strict=True))


@pytest.mark.mock
def test_out_of_memory_first_gives_back_the_cache_and_leaks_nothing(arch):
    with hcq.open(Machine(arch, vram=128 * MIB)) as gpus:
        gpu = gpus[0]
        kept = gpu.array(np.uint8([1, 2]))
        for megabytes in (70, 80, 90):  # each fits only after the last, which is still being filled, has gone
            gpu.zeros(megabytes * MIB)
        big = gpu.empty(100 * MIB)
        before = gpus.machine.stats.vram_bytes
        for nbytes in (100 * MIB, 1 << 60):
            with pytest.raises(hcq.OutOfMemoryError, match=f"{nbytes:,} bytes"):
                gpu.empty(nbytes)
        assert gpus.machine.stats.vram_bytes == before
        big.free()
        assert gpu.empty(100 * MIB).nbytes == 100 * MIB
        assert kept.numpy().tolist() == [1, 2]


@pytest.mark.mock
def test_a_kept_timeout_does_not_keep_the_staging_pool(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        gate, y = gpu.signal(), gpu.zeros(4 * MIB)
        gpu.copy_queue().wait(gate, 1).submit()
        kept = []
        for _ in range(20):
            with pytest.raises(hcq.WaitTimeoutError) as caught:
                y.numpy()
            kept.append(caught)
        gate.value = 1
        assert not y.numpy().any()
        assert "download" in str(kept[0].value)


@pytest.mark.mock
def test_buffers_in_a_reference_cycle_are_collected_before_memory_runs_out(arch):
    with hcq.open(Machine(arch, vram=128 * MIB)) as (gpu,):
        cycle = [gpu.empty(100 * MIB)]
        cycle.append(cycle)
        del cycle
        assert gpu.empty(100 * MIB).nbytes == 100 * MIB


@pytest.mark.mock
def test_freed_memory_does_not_wait_for_work_queued_later(arch, patient_mock):
    with hcq.open(Machine(arch, vram=256 * MIB), timeout=5) as (gpu,):
        gate = gpu.signal()
        gpu.empty(160 * MIB)
        gpu.compute_queue().wait(gate, 1).submit()
        assert gpu.empty(160 * MIB).nbytes == 160 * MIB
        gate.value = 1


@pytest.mark.mock
def test_a_hopeless_allocation_waits_for_nothing(arch, monkeypatch):
    with hcq.open(Machine(arch, vram=256 * MIB)) as (gpu,):
        gpu.zeros(100 * MIB)
        with monkeypatch.context() as patch, pytest.raises(hcq.OutOfMemoryError):
            patch.setattr(gpu._runtime.system, "idle", lambda _: pytest.fail("it waited"))
            gpu.empty(1 << 36)


def test_freeing_a_large_host_buffer_unmaps_it_while_it_still_has_a_name(gpu):
    buffer = gpu.empty(300 * MIB, host=True)
    mapping = f"{buffer.address:x}-"
    assert mapping in Path("/proc/self/maps").read_text()
    buffer.free()
    gpu.synchronize()
    assert mapping not in Path("/proc/self/maps").read_text()


def test_large_integers_and_records_are_written_exactly(gpu):
    whole = gpu.empty(2, np.uint64)
    for values in ([2**63 + 1, 1], [2**53 + 1, 1.0]):
        whole.write(values)
        assert whole.numpy().tolist() == values
    assert gpu.array(np.array([([1, 2],)], [("a", ">i4", (2,))])).view(np.int32).numpy().tolist() == [1, 2]
    records = gpu.empty(1, [("a", "i1"), ("b", "i1")])
    for data in ([(1, 2)], np.array([(2, 1.0)], [("b", "i4"), ("a", "f4")])):
        records.write(data)
        assert records.numpy().tolist() == [(1, 2)]
    with pytest.raises(hcq.UsageError):
        records.write(np.array([(300, 2)], [("a", "i4"), ("b", "i4")]))


def test_slips_get_an_error_of_hcqs(gpu, kernels):
    for slip in (
        lambda: hcq.fill(gpu.empty(4, [("a", "i1")]), 300),
        lambda: hcq.fill(gpu.empty(4, np.complex64), 10**400),
        lambda: gpu.empty((0, 2**70)),
        lambda: gpu.empty((1,) * 70),
        lambda: gpu.empty(4, "i4,("),
        lambda: gpu.empty(np.array(2.0)),
        lambda: gpu.empty(4).__setitem__(0, 1),
        lambda: gpu.can_reach(1),
        lambda: gpu.synchronize(float("nan")),
        lambda: gpu.signal(10**5000),
        lambda: kernels.add(gpu.empty(4), 1, 1),
    ):
        with pytest.raises(hcq.UsageError):
            slip()


def test_a_view_cannot_change_the_byte_order(gpu):
    buffer = gpu.array(np.uint8([0, 0, 0, 1]))
    for dtype in (">i4", [("high", ">u2"), ("low", "<u2")]):
        with pytest.raises(hcq.UsageError, match="little-endian"):
            buffer.view(dtype)
    assert buffer.view("<i4").numpy().tolist() == [1 << 24]


@pytest.mark.mock
def test_memory_info_follows_allocations(gpu):
    before, _buffer, after = gpu.memory_info(), gpu.empty(64 << 20), gpu.memory_info()
    assert (before.free - after.free, after.held - before.held, after.total) == (64 << 20, 64 << 20, before.total)
