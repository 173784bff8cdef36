"""What hcq does because AMD's own software does, and that the mock notices when it is left out."""

import contextlib
import errno
import itertools
import re

import numpy as np
import pytest

import hcq
from hcq.amd import page_tables, pm4, sdma, topology
from hcq.amd.abi import drm, kfd
from hcq.amd.memory import Memory
from hcq.amd.options import Options
from hcq.mock import Machine, RuleError
from hcq.mock.amd import submissions
from hcq.mock.amd.ring import RingQueue

ADD = hcq.Kernel(
    'extern "C" __global__ void add(int *out, const int *in, int n) { out[threadIdx.x] = in[threadIdx.x] + n; }', "add"
)


def added(gpu):
    out = gpu.empty(2, np.int32)
    ADD[1, 2](out, gpu.array(np.int32([1, 2])), 10)
    return out.numpy().tolist()


def names(queue):
    return [packet.name for packet in queue.packets()]


# Peers' writes


def write_by_kernel(peer, shared, source):
    return peer.compute_queue().exec(ADD, [shared, source, 0], 1, 2)


def write_by_copy(peer, shared, source):
    return peer.copy_queue().copy(shared, source)


def read_after_a_wait(owner, writer, shared, out):
    written = owner.signal()
    owner.compute_queue().wait(written, 1).exec(ADD, [out, shared, 10], 1, 2).submit()
    writer.signal(written, 1).submit()


def read_in_the_next_submission(owner, writer, shared, out):
    writer.submit()
    ADD[1, 2](out, shared, 10)


def overwrite_in_the_next_submission(owner, writer, shared, out):
    writer.submit()
    ADD[1, 2](shared, owner.array(np.int32([5, 6])), 0)
    ADD[1, 2](out, shared, 10)


def hand_over(spec, write, read):
    with hcq.open(spec) as (owner, peer):
        shared, out, source = owner.zeros(2, np.int32), owner.zeros(2, np.int32), peer.array(np.int32([5, 6]))
        for gpu in (owner, peer):
            added(gpu)
        read(owner, write(peer, shared, source), shared, out)
        return out.numpy().tolist()


@pytest.mark.parametrize("write", [write_by_kernel, write_by_copy])
@pytest.mark.parametrize("read", [read_after_a_wait, read_in_the_next_submission, overwrite_in_the_next_submission])
def test_a_kernel_needs_and_gets_an_hdp_flush_after_a_peers_writes(monkeypatch, write, read):
    for form in ("packet", "handshake"):
        monkeypatch.setenv("HCQ_AMD", f"hdp={form}")
        assert hand_over("mock:gfx1100,gfx1201", write, read) == [15, 16]
    monkeypatch.setitem(pm4.FLUSH_HDP, "handshake", b"")
    with pytest.raises(RuleError, match="put an HDP flush between"):
        hand_over("mock:gfx1100,gfx1201", write, read)


def test_a_copy_engine_needs_its_flush_too(monkeypatch):
    monkeypatch.setattr(sdma, "FLUSH_HDP", b"")
    with pytest.raises(RuleError, match="put an HDP flush between"):
        hcq.open("mock:gfx1100*2")


@pytest.mark.parametrize(
    ("spec", "options", "firmware", "flush"),
    [
        ("gfx1100", {}, 2600, []),
        ("gfx1100,sm_90", {}, 2600, []),
        ("gfx1100*2", {"small_bar": True}, 2600, []),
        ("gfx1100*2", {}, 2600, ["HDP_FLUSH"]),
        ("gfx1100*2", {}, 2599, ["WAIT_REG_MEM"]),
        ("gfx1201*2", {}, 3049, ["WAIT_REG_MEM"]),
        ("gfx1151*2", {}, 9999, ["WAIT_REG_MEM"]),
    ],
)
def test_only_a_gpu_that_peers_can_reach_flushes_and_as_its_firmware_allows(spec, options, firmware, flush):
    machine, path = Machine(spec, **options), f"{topology.NODES}/1/properties"
    machine.system.sysfs[path] = re.sub(r"(?m)^fw_version \d+", f"fw_version {firmware}", machine.system.sysfs[path])
    with hcq.open(machine) as gpus:
        assert names(gpus[0].compute_queue().memory_barrier()) == ["EVENT_WRITE", *flush, "ACQUIRE_MEM"]


def test_without_peer_links_copies_go_through_the_host(monkeypatch):
    monkeypatch.setenv("HCQ_AMD", "peers=0")
    with hcq.open("mock:gfx1100*2") as (one, other):
        assert not one.can_reach(other)
        dest = other.empty(2, np.int32)
        hcq.copy(dest, one.array(np.int32([1, 2])))
        assert dest.numpy().tolist() == [1, 2]


# Page tables


def record_ioctls(monkeypatch, machine, refused=None):
    requests, ioctl = [], machine.system.ioctl

    def recorded(fd, request, argument):
        requests.append(request)
        if request == refused and requests.count(request) == 1:
            raise OSError(errno.EINVAL, "Invalid argument")
        ioctl(fd, request, argument)

    monkeypatch.setattr(machine.system, "ioctl", recorded)
    return requests


def test_the_address_space_is_acquired_after_a_submission_and_before_its_page_is_freed(monkeypatch):
    monkeypatch.setattr(submissions, "UPDATE_SECONDS", 3600)
    machine = Machine("gfx1100")
    requests = record_ioctls(monkeypatch, machine)
    with hcq.open(machine) as (gpu,):
        assert added(gpu) == [11, 12]
    steps = [drm.DRM_IOCTL_AMDGPU_CS, drm.DRM_IOCTL_AMDGPU_WAIT_CS, kfd.AMDKFD_IOC_ACQUIRE_VM, drm.DRM_IOCTL_GEM_CLOSE]
    assert [request for request in requests if request in steps] == steps


def not_at_all(system, fd, cleared=page_tables.cleared):
    return contextlib.nullcontext()


def and_frees_the_page_first(system, fd, cleared=page_tables.cleared):
    with cleared(system, fd):
        return contextlib.nullcontext()


@pytest.mark.parametrize("waits", [not_at_all, and_frees_the_page_first])
def test_the_mock_notices_an_address_space_that_was_acquired_too_early(monkeypatch, waits):
    monkeypatch.setattr(submissions, "UPDATE_SECONDS", 3600)
    monkeypatch.setattr(page_tables, "cleared", waits)
    with pytest.raises(RuleError, match="still be clearing the page tables"):
        hcq.open("mock:gfx1100")


@pytest.mark.parametrize(
    "refused",
    [
        drm.DRM_IOCTL_AMDGPU_CTX,
        drm.DRM_IOCTL_AMDGPU_GEM_VA,
        drm.DRM_IOCTL_AMDGPU_CS,
        kfd.AMDKFD_IOC_ACQUIRE_VM,
        drm.DRM_IOCTL_GEM_CLOSE,
    ],
)
def test_a_gpu_opens_although_the_kernel_refuses_a_step_of_that_wait(monkeypatch, refused):
    machine = Machine("gfx1100")
    record_ioctls(monkeypatch, machine, refused)
    with hcq.open(machine) as (gpu,):
        assert added(gpu) == [11, 12]
    assert machine.stats.open_files == 2


# Pages that move


def test_only_users_host_buffers_are_in_pages_that_linux_may_move():
    with hcq.open("mock:gfx1100*2") as (gpu, _):
        done, numbers = gpu.signal(), gpu.array(np.arange(1 << 20, dtype=np.int32))
        hcq.capture(lambda x: ADD[1, 2](x, x, 1), numbers)(numbers)
        gpu.compute_queue().exec(ADD, [numbers, numbers, 1], 1, 2).signal(done, 1).bind().submit()
        done.wait(1)
        assert numbers.numpy()[:3].tolist() == [2, 3, 2]
        assert gpu.zeros(4).numpy().tolist() == [0] * 4
        stats = gpu._runtime.system.stats
        assert stats.movable_bytes == 0
        buffer = gpu.empty(2 << 20, host=True)
        assert stats.movable_bytes == buffer.nbytes
    assert stats.movable_bytes == 0


def test_the_mock_notices_a_save_area_in_such_pages(monkeypatch):
    def in_user_pages(memory, gpu_id, nbytes):
        memory.register([gpu_id], address := memory._system.map_memory(nbytes), nbytes)
        return address

    monkeypatch.setattr(Memory, "save_area", in_user_pages)
    with pytest.raises(RuleError, match="pages that Linux may move"):
        hcq.open("mock:gfx1100")


# Fills and polls


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_narrow_fills_touch_exactly_their_elements_at_every_alignment(dtype):
    with hcq.open("mock:gfx1100") as (gpu,):
        buffer, wanted = gpu.zeros(16, dtype), np.zeros(16, dtype)
        queue = gpu.copy_queue().fill(buffer, 0).bind()
        for number, (start, count) in enumerate(itertools.product(range(4), range(10)), 1):
            value, part = 0x0100 * (dtype().itemsize - 1) + number, slice(start, start + count)
            for fill in (hcq.fill, lambda view, value: hcq.capture(lambda: hcq.fill(view, value))()):
                hcq.fill(buffer, 0)
                fill(buffer[part], value)
                wanted[:], wanted[part] = 0, value
                assert buffer.numpy().tolist() == wanted.tolist()
        assert {packet.fields["fillsize"] for packet in queue.packets() if packet.name == "CONSTANT_FILL"} == {2}


def test_the_mock_notices_a_fill_of_bytes():
    with pytest.raises(RuleError, match="fill dwords"), hcq.open("mock:gfx1100") as (gpu,):
        buffer = gpu.empty(16)
        gpu.copy_queue().raw([0xB, *divmod(buffer.address, 2**32)[::-1], 0, 12]).submit()


@pytest.mark.parametrize("tickets", [2**31, 2**32])
def test_ordered_work_needs_no_unsigned_comparison(monkeypatch, tickets):
    monkeypatch.setattr(RingQueue, "compares_signed", True)
    with hcq.open("mock:gfx1100") as (gpu,):
        first, second = gpu.zeros(1, np.int32), gpu.zeros(1, np.int32)
        gpu.synchronize()
        for ring in (gpu._agent.compute, gpu._agent.copy):
            ring.skip_to(tickets - 4)
        for _ in range(10):
            ADD[1, 1](second, first, 1)
            hcq.copy(first, second)
        assert first.numpy() == 10


def test_signal_values_can_be_kept_below_the_sign_bit(monkeypatch):
    monkeypatch.setenv("HCQ_AMD", "signal_bits=31")
    with hcq.open("mock:gfx1100,sm_90") as gpus:
        signal = gpus[1].signal(2**31 - 1)
        queue = gpus[0].copy_queue().wait(signal, 2**31 - 1).bind().submit()
        for attempt in (
            lambda: gpus[1].signal(2**31),
            lambda: setattr(signal, "value", 2**31),
            lambda: gpus[1].compute_queue().signal(signal, 2**31),
            lambda: queue.update_wait(0, value=2**31),
        ):
            with pytest.raises(hcq.UsageError, match="2,147,483,647"):
                attempt()


# The trap handler, and options


def test_kernels_claim_no_trap_handler_where_kfd_installs_none(monkeypatch):
    def without_handler():
        machine = Machine("gfx1100")
        machine.system.sysfs[topology.CWSR_ENABLE] = "0\n"
        with hcq.open(machine) as (gpu,):
            return added(gpu)

    assert without_handler() == [11, 12]
    monkeypatch.setattr("hcq.amd.gpu.saves_waves", lambda system: True)
    with pytest.raises(RuleError, match="TRAP_PRESENT"):
        without_handler()


@pytest.mark.parametrize(
    "setting", [f"{name}={value}" for name, values in Options.choices().items() for value in values[1:]]
)
def test_every_option_computes_the_same(monkeypatch, setting):
    monkeypatch.setenv("HCQ_AMD", setting)

    def chain(x, y):
        for _ in range(3):
            ADD[1, 2](x, x, 1)
        hcq.copy(y, x)
        ADD[1, 2](y, y, 1)

    with hcq.open("mock:gfx1100,gfx1201") as gpus:
        x, y = (gpu.zeros(2, np.int32) for gpu in gpus)
        graph = hcq.capture(chain, x, y)
        graph(x, y)
        graph(x, y)
        assert y.numpy().tolist() == [7, 7]


def test_the_cautious_launches_use_no_partial_flush_and_set_every_register(monkeypatch):
    monkeypatch.setenv("HCQ_AMD", "barrier=full,registers=all")
    with hcq.open("mock:gfx1100") as (gpu,):
        x = gpu.zeros(2, np.int32)
        queue = gpu.compute_queue().exec(ADD, [x, x, 1], 1, 2).exec(ADD, [x, x, 1], 1, 2)
        first, second, _ = " ".join(names(queue)).split("DISPATCH_DIRECT")
        assert second.split() == [
            "RELEASE_MEM",
            "WAIT_REG_MEM",
            "WRITE_DATA",
            "ACQUIRE_MEM",
            "WRITE_DATA",
            *first.split(),
        ]


def test_a_misspelt_option_is_named(monkeypatch):
    monkeypatch.setenv("HCQ_AMD", "hdp=on")
    with pytest.raises(hcq.UsageError, match="HCQ_AMD sets hdp to 'on', but it takes auto or packet"):
        hcq.open("mock:gfx1100")
