"""The resource manager's control calls."""

from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import UUID

from hcq.encoding.structs import Record
from hcq.mock.errors import PageFaultError, RuleError
from hcq.mock.nv.cards import Card
from hcq.mock.nv.channels import Channel, ChannelGroup, Debugger
from hcq.mock.nv.chips import COPY_ENGINES, GRAPHICS_COPY_ENGINES
from hcq.mock.nv.resources import Client, Device, Resource, StatusError, Subdevice, parameters, require, user_memory
from hcq.mock.shader import ShaderFaultError
from hcq.nv.abi import rm

Handler = Callable[[Any, Record], None]

CE_CAPS_GRCE, CE_CAPS_SHARED, CE_CAPS_SYSMEM_READ, CE_CAPS_SYSMEM_WRITE, CE_CAPS_P2P = 0x01, 0x02, 0x04, 0x08, 0x40
CE_CAPS_NVLINK_P2P = 0x10
FAULT_TYPE_PTE, FAULT_TYPE_RO_VIOLATION = 2, 6
WARP_ERRORS = {"trap": 0x9, "misuse": 0x9, "deadlock": 0x9, "out of range": 0xE, "misaligned": 0xF}
INVALID_ADDRESS_SPACE = 0x10
MOST_GR_INFOS = 64


class Control(NamedTuple):
    name: str
    target: type[Resource]
    struct: str  # by name, since the layout may depend on the driver's branch
    handler: Handler


CONTROLS: dict[int, Control] = {}


def control(name: str, target: type[Resource], struct: str = "") -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        CONTROLS[getattr(rm, name)] = Control(name, target, struct or f"{name.replace('_CMD', '')}_PARAMS", handler)
        return handler

    return register


def call(resource: Resource, command: int, pointer: int, nbytes: int) -> None:
    found = CONTROLS.get(command)
    if found is None or not isinstance(resource, found.target):
        raise StatusError(rm.NV_ERR_NOT_SUPPORTED)
    struct = getattr(resource.module.branch, found.struct, None) or getattr(rm, found.struct)
    require(bool(pointer) == bool(nbytes), rm.NV_ERR_INVALID_ARGUMENT)
    require(nbytes == struct.size, rm.NV_ERR_INVALID_PARAM_STRUCT)
    found.handler(resource, parameters(struct, pointer))


def _answer(questions: list[Record], answers: dict[int, int]) -> None:
    for question in questions:
        require(question.index in answers, rm.NV_ERR_INVALID_ARGUMENT)
        question.data = answers[question.index]


def _spell_uuid(card: Card, flags: int) -> bytes:
    binary = flags & rm.NV2080_GPU_CMD_GPU_GET_GID_FLAGS_FORMAT_BINARY
    return card.uuid if binary else f"GPU-{UUID(bytes=card.uuid)}\0".encode()


@control("NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID", Client)
def _cached_uuid(client: Client, params: Record) -> None:
    cards = [card for card in client.module.cards if card.gpu_id == params.gpuId]
    require(cards, rm.NV_ERR_OBJECT_NOT_FOUND)
    uuid = _spell_uuid(cards[0], params.flags)
    params.gpuUuid, params.uuidStrLen = uuid, len(uuid)


@control("NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2", Client)
def _id_info(client: Client, params: Record) -> None:
    """A GPU is known by its id only while it is attached, which opening its node does."""
    cards = [card for card in client.module.cards if card.gpu_id == params.gpuId and card.open_files]
    require(cards, rm.NV_ERR_INVALID_ARGUMENT)
    params.deviceInstance = params.gpuInstance = cards[0].instance
    params.subDeviceInstance, params.boardId, params.numaId = 0, params.gpuId, -1


@control("NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION_V2", Client)
def _build_version(client: Client, params: Record) -> None:
    params.driverVersionBuffer = client.module.version.encode()


@control("NV0000_CTRL_CMD_SYSTEM_GET_P2P_CAPS_V2", Client)
def _peer_capabilities(client: Client, params: Record) -> None:
    if params.gpuCount != 2:
        raise RuleError("the mock answers NV0000_CTRL_CMD_SYSTEM_GET_P2P_CAPS_V2 only for a pair of GPUs")
    attached = {card.gpu_id: card for card in client.module.cards if card.open_files}
    require(params.gpuIds[0] in attached and params.gpuIds[1] in attached, rm.NV_ERR_INVALID_ARGUMENT)
    card, peer = attached[params.gpuIds[0]], attached[params.gpuIds[1]]
    linked, nvlink = int(client.module.system.options.p2p != "off"), int(card.has_nvlink_to(peer.gpu))
    params.p2pCaps = rm.NV0000_CTRL_SYSTEM_GET_P2P_CAPS.encode(
        WRITES_SUPPORTED=linked, READS_SUPPORTED=linked, NVLINK_SUPPORTED=nvlink
    )
    if nvlink:
        engine = card.chip.nvlink_engines[peer.minor % len(card.chip.nvlink_engines)]
        params.p2pOptimalReadCEs = params.p2pOptimalWriteCEs = 1 << COPY_ENGINES.index(engine)


@control("NV0080_CTRL_CMD_GPU_GET_CLASSLIST", Device)
def _class_list(device: Device, params: Record) -> None:
    classes = device.card.chip.classes
    if params.classList:
        require(params.numClasses >= len(classes), rm.NV_ERR_INVALID_PARAM_STRUCT)
        listed = user_memory(params.classList, 4 * len(classes)).cast("I")
        for index, number in enumerate(classes):
            listed[index] = number
    params.numClasses = len(classes)


@control("NV2080_CTRL_CMD_GPU_GET_GID_INFO", Subdevice)
def _uuid(subdevice: Subdevice, params: Record) -> None:
    uuid = _spell_uuid(subdevice.card, params.flags)
    params.data, params.length = uuid, len(uuid)


@control("NV2080_CTRL_CMD_GPU_GET_NAME_STRING", Subdevice)
def _name(subdevice: Subdevice, params: Record) -> None:
    params.gpuNameString.ascii = subdevice.card.chip.name.encode()


@control("NV2080_CTRL_CMD_GPU_GET_ENGINES_V2", Subdevice)
def _engines(subdevice: Subdevice, params: Record) -> None:
    params.engineList = subdevice.card.chip.engines
    params.engineCount = len(subdevice.card.chip.engines)


@control("NV2080_CTRL_CMD_CE_GET_CAPS_V2", Subdevice)
def _copy_engine_capabilities(subdevice: Subdevice, params: Record) -> None:
    require(params.ceEngineType in subdevice.card.chip.engines[1:], rm.NV_ERR_NOT_SUPPORTED)
    graphics = CE_CAPS_GRCE if params.ceEngineType in GRAPHICS_COPY_ENGINES else 0
    shared = CE_CAPS_SHARED if params.ceEngineType in COPY_ENGINES[:4] else 0  # as on an H200
    nvlink = CE_CAPS_NVLINK_P2P if params.ceEngineType in subdevice.card.chip.nvlink_engines else 0
    params.capsTbl = [graphics | shared | nvlink | CE_CAPS_SYSMEM_READ | CE_CAPS_SYSMEM_WRITE | CE_CAPS_P2P]


@control("NV2080_CTRL_CMD_GR_GET_INFO", Subdevice)
def _graphics_info(subdevice: Subdevice, params: Record) -> None:
    chip, size = subdevice.card.chip, rm.NV2080_CTRL_GR_INFO.size
    require(0 < params.grInfoListSize <= MOST_GR_INFOS, rm.NV_ERR_INVALID_ARGUMENT)
    memory = user_memory(params.grInfoList, params.grInfoListSize * size)
    answers = {
        rm.NV2080_CTRL_GR_INFO_INDEX_SM_VERSION: chip.sm_version,
        rm.NV2080_CTRL_GR_INFO_INDEX_MAX_WARPS_PER_SM: chip.warps_per_sm,
        rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_GPCS: chip.gpcs,
        rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_TPC_PER_GPC: chip.tpcs_per_gpc,
        rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_SM_PER_TPC: chip.sms_per_tpc,
        rm.NV2080_CTRL_GR_INFO_INDEX_SHADER_PIPE_COUNT: chip.gpcs,
        rm.NV2080_CTRL_GR_INFO_INDEX_SHADER_PIPE_SUB_COUNT: chip.enabled_tpcs,
    }
    _answer([rm.NV2080_CTRL_GR_INFO.view(memory, offset) for offset in range(0, len(memory), size)], answers)


@control("NV2080_CTRL_CMD_GR_GET_TPC_MASK", Subdevice)
def _tpc_mask(subdevice: Subdevice, params: Record) -> None:
    chip = subdevice.card.chip
    require(params.gpcId < chip.gpcs, rm.NV_ERR_INVALID_ARGUMENT)
    params.tpcMask = (1 << len(range(params.gpcId, chip.enabled_tpcs, chip.gpcs))) - 1


@control("NV2080_CTRL_CMD_FB_GET_INFO_V2", Subdevice)
def _memory_info(subdevice: Subdevice, params: Record) -> None:
    card = subdevice.card
    total, used = (subdevice.module.system.options.vram, card.gpu.vram_bytes) if card.chip.has_vram else (0, 0)
    require(0 < params.fbInfoListSize <= len(params.fbInfoList), rm.NV_ERR_INVALID_ARGUMENT)
    answers = {
        rm.NV2080_CTRL_FB_INFO_INDEX_BAR1_SIZE: card.bar_bytes,
        rm.NV2080_CTRL_FB_INFO_INDEX_BAR1_AVAIL_SIZE: card.free_bar_bytes,
        rm.NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE: total,
        rm.NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE: total - used,
    }
    in_kib = {index: min(nbytes >> 10, 0xFFFFFFFF) for index, nbytes in answers.items()}
    _answer(list(params.fbInfoList)[: params.fbInfoListSize], in_kib)


@control("NV2080_CTRL_CMD_TIMER_GET_TIME", Subdevice)
def _time(subdevice: Subdevice, params: Record) -> None:
    params.time_nsec = subdevice.card.now()


@control("NV2080_CTRL_CMD_PERF_BOOST", Subdevice)
@control("NV2080_CTRL_CMD_FB_FLUSH_GPU_CACHE", Subdevice)
def _without_effect(subdevice: Subdevice, params: Record) -> None:
    """The mock has neither clock speeds nor an L2 cache."""


@control("NVA06C_CTRL_CMD_GPFIFO_SCHEDULE", ChannelGroup)
def _schedule_group(group: ChannelGroup, params: Record) -> None:
    group.schedule(group.channels, enable=bool(params.bEnable))


@control("NVA06F_CTRL_CMD_GPFIFO_SCHEDULE", Channel)
def _schedule_channel(channel: Channel, params: Record) -> None:
    channel.group.schedule([channel], enable=bool(params.bEnable))


@control("NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN", Channel, "NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS")
def _token(channel: Channel, params: Record) -> None:
    params.workSubmitToken = channel.token
    channel.fifo.notify(rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_WORK_SUBMIT_TOKEN, channel.token, 0)


@control("NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES", Debugger)
def _sm_errors(debugger: Debugger, params: Record) -> None:
    """The mock blames the last SM, which a chip with over a hundred reports only to a second call."""
    chip, fault = debugger.card.chip, debugger.hardware.fault
    sms = chip.enabled_tpcs * chip.sms_per_tpc
    debugger.client.find(params.hTargetChannel, Channel)
    require(params.numSMsToRead <= len(params.smErrorStateArray), rm.NV_ERR_INVALID_ARGUMENT)
    params.smErrorStateArray = []
    params.mmuFault.valid = isinstance(fault, PageFaultError)
    if isinstance(fault, ShaderFaultError) and 0 <= sms - 1 - params.startingSM < params.numSMsToRead:
        state = params.smErrorStateArray[sms - 1 - params.startingSM]
        state.hwwWarpEsr = WARP_ERRORS.get(fault.kind, INVALID_ADDRESS_SPACE)
        state.hwwWarpEsrPc64 = debugger.hardware.entry + fault.offset
        state.hwwEsrAddr = fault.address if fault.kind == "misaligned" else 0


@control("NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO", Debugger)
def _mmu_faults(debugger: Debugger, params: Record) -> None:
    fault = debugger.hardware.fault
    params.count = isinstance(fault, PageFaultError)
    if isinstance(fault, PageFaultError):
        entry = params.mmuFaultInfoList[0]
        entry.faultAddress = fault.address
        entry.faultType = FAULT_TYPE_RO_VIOLATION if fault.present else FAULT_TYPE_PTE
        entry.accessType = fault.access == "write"
