"""The mock NVIDIA compute engine: QMDs of each version, the scheduler's checks, order and caches."""

import contextlib

import pytest

from hcq.mock import RaceError, RuleError
from hcq.nv.abi import rm
from tests.mock.nv.client import (
    COMPUTE,
    DROP_CACHES,
    WAIT_FOR_IDLE,
    Client,
    acquire,
    copy,
    copy_release,
    cubin,
    high_low,
    method,
    release,
    semaphore,
    send,
    view,
    words,
)

ASYNC_COPY_ENGINE = 0xB
STALE = {"INVALIDATE_SHADER_DATA_CACHE": 0, "CONSTANT_BUFFER_INVALIDATE": 0}


@pytest.fixture(params=["sm_80", "sm_90", "sm_120"])
def card(request):
    return Client(request.param).gpus[0]


def raises_if(condition, error, match):
    return pytest.raises(error, match=match) if condition else contextlib.nullcontext()


def followed_by(descriptor):
    fields = {"DEPENDENT_QMD0_POINTER": descriptor >> 8}
    return fields | {f"DEPENDENT_QMD{slot}_{name}": 1 for slot in ("", "0") for name in ("ENABLE", "ACTION")}


def releasing(address, payload, size):
    high, low = high_low(address)
    return {
        "RELEASE0_ENABLE": 1,
        "RELEASE0_STRUCTURE_SIZE": size,
        "RELEASE0_PAYLOAD_LOWER": payload,
        "RELEASE0_ADDRESS_UPPER": high,
        "RELEASE0_ADDRESS_LOWER": low,
        "RELEASE_ENABLE": 1,
        "RELEASE_STRUCTURE_SIZE": size,
        "RELEASE_SEMAPHORE0_PAYLOAD_LOWER": payload,
        "RELEASE_SEMAPHORE0_ADDR_UPPER": high,
        "RELEASE_SEMAPHORE0_ADDR_LOWER": low,
    }


def local_bytes(nbytes):
    return {"SHADER_LOCAL_MEMORY_HIGH_SIZE": nbytes, "SHADER_LOCAL_MEMORY_HIGH_SIZE_SHIFTED4": nbytes >> 4}


def shared_bytes(nbytes):
    return {"SHARED_MEMORY_SIZE": nbytes, "SHARED_MEMORY_SIZE_SHIFTED7": nbytes >> 7}


def debugger_of(channel):
    params = rm.NV83DE_ALLOC_PARAMETERS(hAppClient=channel.client.root, hClass3dObject=channel.compute)
    return channel.client.allocate(channel.gpu.device, 0x83DE, params)


@pytest.mark.parametrize("separator", [WAIT_FOR_IDLE, [0x8000_001E], []], ids=["engine", "host", "none"])
def test_launches_overlap_unless_a_wait_for_idle_separates_them(card, separator):
    channel, (first, second, third) = card.channel(), (card.host() for _ in range(3))
    with raises_if(not separator, RaceError, "put a barrier"):
        channel.run(send(card.descriptor(second, first)), separator, send(card.descriptor(third, second)))
    assert words(third, 33).tolist() == [2] * 32 + [0]


def test_switching_engines_waits_for_idle(card):
    channel, (first, second, third) = card.channel(), (card.host() for _ in range(3))
    channel.run(
        send(card.descriptor(second, first)),
        copy(third, second, 128, 0x181),
        send(card.descriptor(first, third, **STALE)),
    )
    assert words(first)[0] == 2


def test_a_chain_runs_in_order_and_releases_at_its_end(card):
    channel, memory, signal = card.channel(), card.host(), card.host()
    view(signal, 16)[:] = b"\xff" * 16
    descriptor = card.descriptor(memory, memory, **releasing(signal, 7, size=1))
    for _ in range(4):
        descriptor = card.descriptor(memory, memory, **followed_by(descriptor))
    channel.run(send(descriptor))
    assert (words(memory)[0], words(signal, 2).tolist()) == (5, [7, 0xFFFF_FFFF])


@pytest.mark.parametrize("other_comes_first", [True, False])
def test_a_chain_is_not_ordered_with_a_launch_beside_it(card, other_comes_first):
    channel, (first, second, third) = card.channel(), (card.host() for _ in range(3))
    chain = send(card.descriptor(second, first, **followed_by(card.descriptor(third, second))))
    other = send(card.descriptor(third, first))
    with pytest.raises(RaceError, match="put a barrier"):
        channel.run(*((other, chain) if other_comes_first else (chain, other)))


def test_an_empty_grid_only_releases(card):
    channel, memory, signal = card.channel(), card.host(), card.host()
    channel.run(
        send(card.descriptor(memory, memory, GRID_HEIGHT=0, CTA_RASTER_HEIGHT=0, **releasing(signal, 7, size=0)))
    )
    assert (words(memory)[0], words(signal, 2).tolist()) == (0, [7, 0])
    assert view(signal + 8, 8) != bytes(8)


def test_a_qmd_may_not_be_launched_while_it_runs(card):
    channel, memory = card.channel(), card.host()
    launch = send(card.descriptor(memory, memory))
    channel.run(launch, WAIT_FOR_IDLE, launch, WAIT_FOR_IDLE)
    with pytest.raises(RuleError, match="INVALIDATE_ACTIVE_QMD"):
        channel.run(launch, launch)


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"QMD_MAJOR_VERSION": 2}, "has version 2"),
        ({"CTA_THREAD_DIMENSION1": 0}, "CTA_THREAD_DIMENSION_ZERO"),
        ({"CTA_THREAD_DIMENSION1": 33}, "TOTAL_THREADS"),
        ({"REGISTER_COUNT": 256, "REGISTER_COUNT_V": 256}, "REGISTER_COUNT"),
        ({"CTA_THREAD_DIMENSION1": 32, "REGISTER_COUNT": 65, "REGISTER_COUNT_V": 65}, "CTA_REGISTER_CONSUMPTION"),
        (shared_bytes(33 << 10), "L1_CONFIG_TOO_SMALL"),
        (shared_bytes(229 << 10), "SHARED_MEMORY_SIZE"),
        ({"CONSTANT_BUFFER_SIZE_SHIFTED4": 4097}, "CONSTANT_BUFFER_SIZE"),
        (local_bytes(0x240), "LOCAL_MEMORY_TOTAL_SIZE"),
    ],
)
def test_the_scheduler_rejects_a_qmd_by_the_name_of_its_check(card, changes, check):
    channel, memory = card.channel(), card.host()
    with pytest.raises(RuleError, match=check):
        channel.run(send(card.descriptor(memory, memory, **changes)))
    assert (channel.xid, words(memory)[0]) == (13, 0)


def test_a_hopper_qmd_without_a_type_is_a_queue():
    gpu = Client("sm_90").gpus[0]
    with pytest.raises(RuleError, match="type QUEUE"):
        gpu.channel().run(send(gpu.descriptor(0, 0, QMD_TYPE=0)))


def test_the_windows_must_be_set():
    gpu = Client(skip="WINDOWS").gpus[0]
    with pytest.raises(RuleError, match="MEMORY_WINDOW_OVERLAP"):
        gpu.channel().run(send(gpu.descriptor(0, 0)))


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_the_shared_window_is_four_gib_wide_from_hopper_on(arch):
    gpu = Client(arch).gpus[0]
    memory = gpu.host()
    with raises_if(arch == "sm_90", RuleError, "MEMORY_WINDOW_OVERLAP"):
        gpu.channel().run(method(COMPUTE, 0x7B0, 0x7000, 1 << 24), send(gpu.descriptor(memory, memory)))


@pytest.mark.parametrize(("tpcs", "shortfall", "xid"), [(96, 0, None), (1, 0, 31), (96, 64, 13)])
def test_a_stack_needs_its_size_and_memory_for_the_whole_chip(card, tpcs, shortfall, xid):
    channel, memory = card.channel(), card.host()
    words(memory)[0] = 1
    nbytes = 0x240 + -(-cubin(card.arch).kernel("stack").scratch // 32) * 32
    per_tpc = nbytes * 32 * 64 * 2
    channel.run(
        method(COMPUTE, 0x790, *high_low(card.vram(per_tpc * tpcs))),
        method(COMPUTE, 0x2E4, 0, per_tpc, 0xFF),
        send(card.descriptor(memory, memory, "stack", **local_bytes(nbytes - shortfall))),
    )
    assert (channel.xid, words(memory)[0]) == (xid, 1 if xid else 3)


def test_a_kernel_that_leaves_its_mappings_faults_at_that_address(card):
    channel, memory = card.channel(), card.host()
    descriptor = card.descriptor(memory, card.host())
    card.client.uvm("FREE", base=memory, length=4096)
    channel.run(send(descriptor))
    reply = card.client.control(debugger_of(channel), 0x83DE0328, rm.NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_PARAMS())
    fault = reply.mmuFaultInfoList[0]
    assert (channel.xid, reply.count, fault.faultAddress, fault.accessType) == (31, 1, memory, 1)


def test_a_misaligned_access_is_an_exception_of_some_sm():
    gpu = Client("sm_90").gpus[0]
    channel, memory = gpu.channel(), gpu.host()
    channel.run(send(gpu.descriptor(memory, memory + 2)))
    errors = []
    for first, count in ((0, 100), (100, 32)):
        params = rm.NV83DE_CTRL_DEBUG_READ_ALL_SM_ERROR_STATES_PARAMS(
            hTargetChannel=channel.handle, numSMsToRead=count, startingSM=first
        )
        states = gpu.client.control(debugger_of(channel), 0x83DE030C, params).smErrorStateArray
        errors += [state.hwwWarpEsr for state in states if state.hwwWarpEsr]
    assert (channel.xid, errors) == (13, [0xF])


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("left_out", [None, "the flush", "the invalidation"])
def test_reading_a_copys_result_needs_cache_maintenance_in_hcqs_own_streams(left_out, own):
    gpu = Client(own=own).gpus[0]
    compute, copier = gpu.channel(), gpu.channel(ASYNC_COPY_ENGINE)
    source, middle, dest, signal = gpu.host(), gpu.vram(), gpu.host(), gpu.host()
    launch = send(gpu.descriptor(dest, middle, **STALE))
    compute.submit(DROP_CACHES, acquire(signal, 1), [] if left_out == "the invalidation" else DROP_CACHES, launch)
    with raises_if(own and left_out, RuleError, "missing cache maintenance"):
        copier.run(copy(middle, source, 128), copy_release(signal, 1, 0x08 if left_out == "the flush" else 0x0C))
    assert words(dest)[0] == 1


@pytest.mark.parametrize("invalidation", [DROP_CACHES, []], ids=["invalidated", "stale"])
def test_rewritten_arguments_need_the_constant_cache_dropped(card, invalidation):
    channel, first, second = card.channel(), card.host(), card.host()
    descriptor = card.descriptor(first, card.host(), **STALE)
    channel.run(send(descriptor), WAIT_FOR_IDLE)
    view(descriptor + 0x200 + cubin(card.arch).kernel("next").parameter_base, 8).cast("Q")[0] = second
    with raises_if(not invalidation, RuleError, "constant cache"):
        channel.run(invalidation, send(descriptor))
    assert words(second)[0] == 1


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("invalidation", [None, "all", "by address", "by the link"])
def test_a_rewritten_qmd_in_a_chain_needs_the_schedulers_cache_dropped(invalidation, own):
    card = Client("sm_90", own=own).gpus[0]
    channel, memory, signal = card.channel(), card.host(), card.host()
    second, changed = (card.descriptor(memory, memory, **releasing(signal, value, size=1)) for value in (7, 8))
    link = followed_by(second) | {"DEPENDENT_QMD_ACTION": 3 if invalidation == "by the link" else 1}
    launch = send(card.descriptor(memory, memory, **link))
    channel.run(launch, WAIT_FOR_IDLE)
    view(second, 384)[:] = view(changed, 384)
    drops = {"all": method(COMPUTE, 0x298, 0), "by address": [*send(second)[:-1], 1]}
    with raises_if(own and not invalidation, RuleError, "scheduler's cache"):
        channel.run(drops.get(invalidation, []), launch, WAIT_FOR_IDLE)
    assert words(signal)[0] == (7 if own and not invalidation else 8)


@pytest.mark.parametrize("invalidation", [DROP_CACHES, []], ids=["invalidated", "stale"])
def test_uploaded_code_needs_the_instruction_cache_dropped(card, invalidation):
    channel, memory, staged = card.channel(), card.host(), card.code
    card.code = card.vram(1 << 16)
    with raises_if(not invalidation, RuleError, "missing cache maintenance"):
        channel.run(
            copy(card.code, staged, 1 << 16), WAIT_FOR_IDLE, invalidation, send(card.descriptor(memory, memory))
        )
    assert words(memory)[0] == 1


@pytest.mark.parametrize("host_waits", [True, False])
def test_the_engines_wait_for_idle_does_not_hold_a_host_release(card, host_waits):
    compute, copier = card.channel(), card.channel(ASYNC_COPY_ENGINE)
    memory, signal = card.host(), card.host()
    launch = send(card.descriptor(memory, memory))
    copier.submit(acquire(signal, 1), copy(card.host(), memory, 128))
    with raises_if(not host_waits, RaceError, "nothing orders the two"):
        compute.run(launch, WAIT_FOR_IDLE, release(signal, 1) if host_waits else semaphore(signal, 1, 1))


def test_a_report_semaphore_follows_the_kernels_before_it(card):
    compute, copier = card.channel(), card.channel(ASYNC_COPY_ENGINE)
    memory, result, signal = card.host(), card.host(), card.host()
    launch = send(card.descriptor(memory, memory))
    copier.submit(acquire(signal, 4), copy(result, memory, 128))
    compute.run(launch, method(COMPUTE, 0x1B00, *high_low(signal), 4, 1 << 28))
    assert words(result, 32)[31] == 1
