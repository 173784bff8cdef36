"""The checks of the mock NVIDIA kernel modules, seen by a client that is not hcq's driver."""

import mmap
import time

import numpy as np
import pytest

import hcq
from hcq.hal.system import READ_WRITE
from hcq.mock import Machine, RuleError
from hcq.nv.abi import rm, uvm
from hcq.nv.abi.branches import BRANCHES
from tests.mock.nv.client import Client, StatusError, acquire, copy, release, view, words

ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
double = hcq.Kernel("__global__ void twice(int *x) { x[threadIdx.x] *= 2; }", "twice")


def status(name):
    return pytest.raises(StatusError, match=f"^NV_ERR_{name}$")


def levels(machine):
    return machine.stats.vram_bytes, machine.stats.pinned_bytes, machine.stats.open_files


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("arch", ARCHS)
def test_hcq_runs_on_every_chip_and_branch_with_calls_that_gvisor_forwards(arch, branch):
    machine = Machine(f"{arch}*2", nv_driver=f"{branch}.10")
    with hcq.open(machine) as gpus:
        near, far = gpus[0].array(np.arange(32, dtype=np.int32)), gpus[1].empty(32, np.int32)
        double[1, 32](near)
        hcq.copy(far, near)
        assert far.numpy().tolist() == list(range(0, 64, 2))
    assert machine.system.refused_by_gvisor == set()
    assert levels(machine) == (0, 0, 0)


def test_a_call_that_gvisor_would_refuse_works_and_is_noted():
    client = Client(nv_driver="570.86.15")
    reply = client.control(client.root, 0x13E, client.branch.NV0000_CTRL_SYSTEM_GET_BUILD_VERSION_V2_PARAMS())
    client.allocate(client.gpus[0].subdevice, 0xC561)
    assert reply.driverVersionBuffer.rstrip(b"\0") == b"570.86.15"
    assert client.system.refused_by_gvisor == {"NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION_V2", "AMPERE_USERMODE_A"}


def test_a_driver_of_the_future_tells_its_version_and_refuses_another():
    system = Machine("sm_90", nv_driver="999.1").system
    fd, query = system.open("/dev/nvidiactl"), rm.nv_ioctl_rm_api_version_t(cmd=0x32)
    system.ioctl(fd, 0xC04846D2, query.raw)
    assert (query.reply, query.versionString.rstrip(b"\0")) == (1, b"999.1")
    with pytest.raises(OSError, match="Invalid argument"):
        system.ioctl(fd, 0xC04846D2, rm.nv_ioctl_rm_api_version_t(versionString=b"580.142").raw)


@pytest.mark.parametrize(
    ("step", "result"),
    [
        ("INITIALIZE", "INVALID_ARGUMENT"),
        ("MM_INITIALIZE", "PAGE_TABLE_NOT_AVAIL"),
        ("EXTERNALLY_OWNED", "INVALID_FLAGS"),
        ("REGISTER_GPU", "INVALID_DEVICE"),
        ("REGISTER_GPU_VASPACE", "INVALID_DEVICE"),
        ("REGISTER_FD", "INVALID_CLIENT"),
        ("CREATE_EXTERNAL_RANGE", "INVALID_ADDRESS"),
        ("COMPUTE_OBJECT", "INVALID_OBJECT"),
        ("REGISTER_CHANNEL", "INVALID_STATE"),
    ],
)
def test_a_step_that_is_left_out_of_bring_up_fails_a_later_one(step, result):
    with status(result):
        Client(skip=step).gpus[0].channel()


def test_a_channel_runs_only_once_it_is_scheduled():
    client = Client(skip="SCHEDULE")
    channel, signal = client.gpus[0].channel(), client.gpus[0].host()
    channel.submit(release(signal, 1))
    with pytest.raises(hcq.WaitTimeoutError, match="is not scheduled"):
        client.system.idle(lambda: False)
    channel.schedule()
    client.machine.run()
    assert words(signal)[0] == 1


def test_closing_the_second_uvm_file_stops_the_channels():
    client = Client()
    channel, signal = client.gpus[0].channel(), client.gpus[0].host()
    channel.run(acquire(signal, 1), release(signal, 2))
    client.system.close(client.mm_fd)
    words(signal)[0] = 1
    client.machine.run()
    assert words(signal)[0] == 1


@pytest.mark.parametrize(("driver", "other"), [("570.1", 575), ("575.1", 570)])
def test_a_control_needs_the_size_of_this_branch(driver, other):
    client = Client(nv_driver=driver)
    group = client.gpus[0].channel().group
    with status("INVALID_PARAM_STRUCT"):
        client.control(group, 0xA06C0101, BRANCHES[other].NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS(bEnable=1))


def test_a_uvm_call_in_the_layout_of_an_older_branch_is_caught_before_it_overruns_its_argument():
    client = Client(nv_driver="550.1")
    client.branch = BRANCHES[535]
    with pytest.raises(RuleError, match=r"UVM_MAP_EXTERNAL_ALLOCATION reads and writes 9264 bytes .* only 1200"):
        client.gpus[0].host()


def test_a_uvm_call_in_a_longer_layout_gets_its_status_where_this_branch_has_it():
    client = Client(nv_driver="590.1")
    params = BRANCHES[580].UVM_FREE_PARAMS(base=0x1000, length=0x1000, rmStatus=0xFFFF)
    client.system.ioctl(client.uvm_fd, uvm.UVM_FREE, params.raw)
    assert (params.length, params.rmStatus) == (rm.NV_ERR_INVALID_ADDRESS, 0xFFFF)


def test_an_escape_needs_its_size_and_its_node():
    client = Client()
    with pytest.raises(OSError, match="Invalid argument"):
        client.escape(client.ctl, 0x2A, rm.NVOS64_PARAMETERS())
    with pytest.raises(OSError, match="Invalid argument"):
        client.escape(client.gpus[0].fd, 0x2A, rm.NVOS54_PARAMETERS())
    with pytest.raises(OSError, match="Invalid argument"):
        client.escape(client.ctl, 0x27, rm.nv_ioctl_nvos02_parameters_with_fd())


def test_an_object_needs_its_parent_its_chip_and_its_parameters():
    client = Client("sm_80")
    gpu = client.gpus[0]
    with status("INVALID_OBJECT_PARENT"):
        client.allocate(gpu.device, 0xC461)
    with status("INVALID_CLASS"):
        client.allocate(gpu.channel().handle, 0xCBC0)
    with status("INVALID_ARGUMENT"):
        client.allocate(gpu.device, 0x40)


def test_a_device_needs_its_node_to_be_open():
    client = Client()
    client.system.close(client.gpus[0].fd)
    with status("INSUFFICIENT_PERMISSIONS"):
        client.allocate(client.root, 0x80)


def test_registered_memory_must_be_whole_pages_that_exist():
    client = Client()
    gpu, address = client.gpus[0], client.system.map_memory(8192)
    with status("NOT_SUPPORTED"):
        gpu.register(address + 16, 4096)
    with status("INVALID_FLAGS"):
        gpu.register(address, 4096, flags=0x1010)
    client.system.munmap(address + 4096, 4096)
    with status("INVALID_ADDRESS"):
        gpu.register(address, 8192)


@pytest.mark.parametrize("flags", [0x4000_0010, 0x4000_1000], ids=["uncached", "contiguous"])
def test_registered_memory_must_be_cached_and_scattered_even_if_it_is_one_page(flags):
    client = Client()
    with status("INVALID_FLAGS"):
        client.gpus[0].register(client.system.map_memory(4096), 4096, flags=flags)


def test_a_context_cannot_be_made_before_uvm_has_its_address_space():
    client = Client(skip="REGISTER_GPU_VASPACE")
    gpu = client.gpus[0]
    parameters = rm.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS(hVASpace=gpu.space, engineType=1)
    group = client.allocate(gpu.device, 0xA06C, parameters)
    with status("INVALID_STATE"):
        client.allocate(group, 0x9067, rm.NV_CTXSHARE_ALLOCATION_PARAMETERS(hVASpace=gpu.space, flags=1))
    with status("INVALID_STATE"):
        client.allocate(group, gpu.fifo_class, client.branch.NV_CHANNEL_ALLOC_PARAMS(gpFifoEntries=16))


def test_a_file_serves_one_mapping_of_its_own_kind_and_length():
    client = Client()
    gpu = client.gpus[0]
    handle, fd = client.handles[gpu.vram(8192)], gpu.open()
    with pytest.raises(OSError, match="Invalid argument"):
        client.system.mmap(0, 8192, READ_WRITE, mmap.MAP_SHARED, fd)
    with status("INVALID_ARGUMENT"):
        gpu.prepare_mapping(handle, 8192, client.system.open("/dev/nvidiactl"))
    gpu.prepare_mapping(handle, 8192, fd)
    with status("STATE_IN_USE"):
        gpu.prepare_mapping(handle, 8192, fd)
    with pytest.raises(OSError, match="No such device or address"):
        client.system.mmap(0, 4096, READ_WRITE, mmap.MAP_SHARED, fd)


def test_a_small_bar_bounds_what_the_cpu_can_map_until_some_is_freed():
    client = Client(small_bar=True)
    gpu, nbytes = client.gpus[0], 160 << 20
    first, second = (client.handles[gpu.vram(nbytes)] for _ in range(2))
    gpu.prepare_mapping(first, nbytes, gpu.open())
    with status("NO_MEMORY"):
        gpu.prepare_mapping(second, nbytes, gpu.open())
    client.free(first)
    gpu.prepare_mapping(second, nbytes, gpu.open())


@pytest.mark.parametrize("driver", ["580.1", "590.1"])
def test_vram_lasts_until_both_its_handle_and_its_range_are_freed(driver):
    client = Client(vram=1 << 20, nv_driver=driver)
    gpu = client.gpus[0]
    address = gpu.vram(1 << 20)
    client.free(client.handles[address])
    with status("NO_MEMORY"):
        gpu.vram()
    with status("INVALID_ADDRESS"):
        client.uvm("FREE", base=address + 4096, length=4096)
    client.uvm("FREE", base=address, length=1 << 20)
    assert client.machine.stats.vram_bytes == 0


def test_ranges_may_not_overlap():
    client = Client()
    with status("UVM_ADDRESS_IN_USE"):
        client.uvm("CREATE_EXTERNAL_RANGE", base=client.gpus[0].vram(8192) + 4096, length=8192)


@pytest.mark.parametrize(
    ("arch", "base", "length", "result"),
    [("sm_80", 1 << 40, 1 << 30, "OUT_OF_RANGE"), ("sm_90", 1 << 40, 1 << 20, "INVALID_ADDRESS")],
)
def test_a_context_needs_room_within_the_channels_reach(arch, base, length, result):
    client = Client(arch)
    gpu = client.gpus[0]
    channel = {"gpuUuid": gpu.uuid, "hClient": client.root, "hChannel": gpu.channel().handle}
    client.uvm("UNREGISTER_CHANNEL", **channel)
    with status(result):
        client.uvm("REGISTER_CHANNEL", base=base, length=length, **channel)


def test_unmapping_the_middle_of_a_range_leaves_its_ends():
    client = Client()
    gpu = client.gpus[0]
    channel, address = gpu.channel(), gpu.host(3 * 4096)
    client.uvm("UNMAP_EXTERNAL", base=address + 4096, length=4096, gpuUuid=gpu.uuid)
    channel.run(release(address, 1), release(address + 8192, 2), release(address + 4096, 3))
    assert (words(address, 3072)[::1024].tolist(), channel.xid) == ([1, 0, 2], 31)


def enable_peers(client):
    client.uvm("ENABLE_PEER_ACCESS", gpuUuidA=client.gpus[0].uuid, gpuUuidB=client.gpus[1].uuid)


@pytest.mark.parametrize(("p2p", "arrives"), [("on", b"\xef\xbe\xad\xde"), ("broken", bytes(4))])
def test_pcie_peers_map_each_others_vram_once_enabled(p2p, arrives):
    client = Client("sm_86*2", p2p=p2p)
    near, far = client.gpus
    remote, result = far.vram(), near.host()
    with status("INVALID_DEVICE"):
        near.map(remote)
    enable_peers(client)
    near.map(remote)
    view(result, 4)[:] = b"none"
    near.channel().run(copy(result, remote, 4))
    assert view(result, 4) == arrives


def test_nvlink_peers_are_enabled_from_the_start():
    client = Client("sm_90*2")
    client.gpus[0].map(client.gpus[1].vram())
    with status("INVALID_DEVICE"):
        enable_peers(client)


def test_without_p2p_there_are_no_peers():
    client = Client("sm_90*2", p2p="off")
    with status("NOT_SUPPORTED"):
        enable_peers(client)
    with status("INVALID_DEVICE"):
        client.gpus[0].map(client.gpus[1].vram())


@pytest.mark.parametrize(("own", "fresh"), [(True, 0xDEADBEEF), (False, 0)])
def test_only_other_clients_may_count_on_scrubbed_vram(own, fresh):
    gpu = Client(own=own).gpus[0]
    gpu.channel()
    address = gpu.vram()
    assert words(gpu.map_for_cpu(gpu.client.handles[address], address, 4096))[0] == fresh


def test_the_usermode_page_and_the_control_read_one_clock():
    client = Client()
    gpu = client.gpus[0]
    page = view(gpu.usermode + 0x80, 8).cast("Q")
    before = page[0]
    time.sleep(0.001)
    asked = client.control(gpu.subdevice, 0x20800403, rm.NV2080_CTRL_TIMER_GET_TIME_PARAMS()).time_nsec
    assert before + 1_000_000 <= asked <= page[0]


def test_closing_the_files_frees_everything():
    client = Client("sm_90*2")
    for gpu in client.gpus:
        gpu.channel()
        client.gpus[0].map(gpu.vram())
    for fd in list(client.system.files):
        client.system.close(fd)
    assert levels(client.machine) == (0, 0, 0)
