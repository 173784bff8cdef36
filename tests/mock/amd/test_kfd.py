"""The mock KFD refuses what Linux refuses, with the same errors."""

import errno
import mmap
from contextlib import contextmanager

import pytest

from hcq.amd.abi import kfd
from hcq.hal.system import READ_WRITE
from hcq.mock import Machine, RuleError
from tests.mock.amd.client import (
    GTT,
    PM4,
    PUBLIC,
    SDMA,
    UNCACHED,
    USERPTR,
    VRAM,
    WRITABLE,
    Client,
    copy,
    fence,
    release_mem,
    set_word,
    view,
    word,
)


@contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == code


@pytest.mark.parametrize(
    ("arch", "control_stack", "save_area"),
    [
        ("gfx1100", 0xA000, 0x2BEA000),
        ("gfx1201", 0x7000, 0x1D47000),
        ("gfx1030", 0x7000, 0x1A97000),
        ("gfx90a", 0x9000, 0x3C91000),
    ],
)
def test_topology_gives_the_sizes_that_amds_runtime_computes(arch, control_stack, save_area):
    text = Machine(arch).system.read_text("/sys/devices/virtual/kfd/kfd/topology/nodes/1/properties")
    properties = {name: int(value) for name, value in map(str.split, text.splitlines())}
    assert (properties["ctl_stack_size"], properties["cwsr_size"]) == (control_stack, save_area)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda request: {"queue_percentage": 101}, errno.EINVAL),
        (lambda request: {"queue_priority": 16}, errno.EINVAL),
        (lambda request: {"ring_base_address": 1 << 60}, errno.EFAULT),
        (lambda request: {"ring_size": 3000}, errno.EINVAL),
        (lambda request: {"ring_size": 8192}, errno.EINVAL),
        (lambda request: {"queue_type": 9}, 524),
        (lambda request: {"gpu_id": 1}, errno.EINVAL),
        (lambda request: {"write_pointer_address": request["ctx_save_restore_address"]}, errno.EINVAL),
        (lambda request: {"eop_buffer_size": 2048}, errno.EINVAL),
        (lambda request: {"ctl_stack_size": request["ctl_stack_size"] + 4096}, errno.EINVAL),
        (lambda request: {"ctx_save_restore_size": request["ctx_save_restore_size"] - 4096}, errno.EINVAL),
        (lambda request: {"ctx_save_restore_address": request["ctx_save_restore_address"] + 4096}, errno.EINVAL),
    ],
)
def test_create_queue_makes_the_kernels_checks(change, code):
    client = Client()
    request = client.queue_request(PM4)
    with fails_with(code):
        client.call("CREATE_QUEUE", **request | change(request))
    assert client.call("CREATE_QUEUE", **request).doorbell_offset >> 62 == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda client, request: {"queue_percentage": 0}, "inactive"),
        (lambda client, request: {"eop_buffer_address": 0}, "EOP"),
        (lambda client, request: {"read_pointer_address": request["read_pointer_address"] + 4}, "aligned to 8"),
        (lambda client, request: {"ring_base_address": request["ring_base_address"] + 64}, "aligned to 256"),
        (lambda client, request: {"write_pointer_address": client.allocate(flags=USERPTR | WRITABLE)}, "GTT"),
    ],
)
def test_a_queue_that_the_kernel_accepts_but_hardware_cannot_run_is_refused(change, message):
    client = Client(seed=7)
    request = client.queue_request(PM4)
    with pytest.raises(RuleError, match=f"{message}.*seed 7"):
        client.call("CREATE_QUEUE", **request | change(client, request))


def test_sdma_slots_run_out_and_come_back():
    client = Client()
    rings = [client.ring(SDMA) for _ in range(12)]
    with fails_with(errno.ENOMEM):
        client.ring(SDMA)
    client.call("DESTROY_QUEUE", queue_id=rings[3].created.queue_id)
    assert client.ring(SDMA).created.queue_id == 3


def test_an_address_space_stays_bound_to_its_first_render_file():
    client = Client()
    client.call("ACQUIRE_VM", drm_fd=client.render_fds[0], gpu_id=client.gpu_ids[0])
    client.system.close(client.render_fds[0])
    with fails_with(errno.EBUSY):
        client.call("ACQUIRE_VM", drm_fd=client.system.open("/dev/dri/renderD128"), gpu_id=client.gpu_ids[0])


def test_memory_in_use_can_be_neither_unmapped_nor_freed():
    client = Client()
    created = client.ring(SDMA).created
    ring = created.ring_base_address
    with fails_with(errno.EBUSY):
        client.unmap(ring)
    client.call("DESTROY_QUEUE", queue_id=created.queue_id)
    with fails_with(errno.EBUSY):
        client.call("FREE_MEMORY_OF_GPU", handle=client.handles[ring])
    client.unmap(ring)
    client.call("FREE_MEMORY_OF_GPU", handle=client.handles[ring])
    assert client.machine.stats.pinned_bytes == 4096
    with fails_with(errno.ENOMEM):
        client.map(ring)


def test_overlapping_mappings_and_unmapped_user_pages_are_refused():
    client = Client()
    address = client.allocate(8192)
    request = {"size": 4096, "gpu_id": client.gpu_ids[0]}
    client.handles[0] = client.call("ALLOC_MEMORY_OF_GPU", va_addr=address + 4096, flags=GTT, **request).handle
    with fails_with(errno.EINVAL):
        client.map(0)
    client.system.munmap(address, 8192)
    with fails_with(errno.EFAULT):
        client.call("ALLOC_MEMORY_OF_GPU", va_addr=address, mmap_offset=address, flags=USERPTR, **request)


def test_a_small_bar_hides_vram_from_the_cpu_and_from_peers():
    client = Client("gfx1100*2", small_bar=True)
    with fails_with(errno.EINVAL):
        client.allocate(flags=VRAM | PUBLIC)
    address = client.allocate(flags=VRAM)
    with pytest.raises(RuleError, match="small BAR"):
        client.map_for_cpu(address, 4096)
    with fails_with(errno.EINVAL):
        client.map(address, gpu=1)


def test_visible_vram_starts_as_a_pattern_and_is_shared_with_the_gpu():
    client = Client()
    vram, host = client.allocate(flags=VRAM | PUBLIC | WRITABLE), client.allocate()
    set_word(vram, 5)
    client.ring(SDMA).submit(copy(host, vram, 8))
    client.machine.run()
    assert view(host, 8).cast("I").tolist() == [5, 0xDEADBEEF]


def test_the_doorbells_are_mapped_whole():
    client = Client()
    offset = client.ring(SDMA).created.doorbell_offset & ~0x1FFF
    with fails_with(errno.EINVAL):
        client.system.mmap(0, 4096, READ_WRITE, mmap.MAP_SHARED, client.fd, offset)


def test_a_short_struct_is_extended_and_an_unknown_ioctl_is_refused():
    client = Client()
    major = bytearray(4)
    client.system.ioctl(client.fd, 0x80044B01, major)
    assert major == b"\1\0\0\0"
    with fails_with(errno.ENOTTY):
        client.system.ioctl(client.fd, 0x80084B7F, bytearray(8))


def test_an_interrupt_wakes_the_host_only_if_the_events_slot_was_written():
    client = Client()
    page, other = client.allocate(0x8000), client.allocate()
    event = client.call("CREATE_EVENT", event_page_offset=client.handles[page], auto_reset=1).event_id
    ring = client.ring(PM4)
    ring.submit(release_mem(other, event, interrupt=2))
    assert client.wait_event(event, 1) is None
    assert word(other) == event
    ring.submit(release_mem(page + 8 * event, event, interrupt=2))
    assert client.wait_event(event, 10_000, age=1).signal_event_data.last_event_age == 2
    assert client.wait_event(event) is None
    assert client.wait_event(event, age=1)
    assert word(page + 8 * event) == 0xFFFFFFFF


def test_a_process_has_one_event_page_for_life():
    client = Client()
    for unfit in (client.allocate(4096), client.allocate(0x8000, USERPTR | UNCACHED)):
        with fails_with(errno.EINVAL):
            client.call("CREATE_EVENT", event_page_offset=client.handles[unfit])
    page = client.allocate(0x8000)
    client.call("CREATE_EVENT", event_page_offset=client.handles[page])
    with fails_with(errno.EINVAL):
        client.call("CREATE_EVENT", event_page_offset=client.handles[client.allocate(0x8000)])
    client.unmap(page)
    with fails_with(errno.EPERM):
        client.call("FREE_MEMORY_OF_GPU", handle=client.handles[page])


@pytest.mark.parametrize("cause", ["not mapped on this GPU", "read-only", "unmapped by the host"])
def test_a_memory_fault_fires_the_memory_event_and_stops_that_gpus_queues(cause):
    client = Client("gfx1100*2")
    event = client.call("CREATE_EVENT", event_type=kfd.KFD_IOC_EVENT_MEMORY).event_id
    flags = USERPTR if cause == "read-only" else USERPTR | WRITABLE
    target, done = client.allocate(flags=flags, gpu=cause == "not mapped on this GPU"), client.allocate()
    if cause == "unmapped by the host":
        client.system.munmap(target, 4096)
    ring, bystander = client.ring(SDMA), client.ring(SDMA)
    ring.submit(fence(target + 64, 1))
    report = client.wait_event(event, 10_000).memory_exception_data
    assert (report.va, report.gpu_id) == (target, client.gpu_ids[0])
    assert (report.failure.NotPresent, report.failure.ReadOnly) == ((0, 1) if cause == "read-only" else (1, 0))
    bystander.submit(fence(done, 1))
    client.ring(SDMA).submit(fence(done, 2))
    client.machine.run()
    assert word(done) == 0
    with fails_with(errno.EINVAL):
        client.call("RESET_EVENT", event_id=event)
