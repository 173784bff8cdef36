"""One GPU as the resource manager knows it: its two handles, and the questions that it answers."""

import re
import time
from array import array
from contextlib import ExitStack
from functools import cached_property
from uuid import UUID

from hcq.errors import DriverError
from hcq.native import core
from hcq.nv.abi import rm
from hcq.nv.chips import Geometry
from hcq.nv.client import Card, Client, StatusError, c_string

COPY_ENGINES = tuple(getattr(rm, f"NV2080_ENGINE_TYPE_COPY{number}") for number in range(20))
# Bits of NV2080_CTRL_CE_CAPS, first byte.
CE_GRAPHICS = 0x01
CE_SHARED = 0x02
CE_SYSMEM_READ = 0x04
CE_SYSMEM_WRITE = 0x08
CE_NVLINK = 0x10
CE_SYSMEM = 0x20
HOST_MEMORY_INFO = "/proc/meminfo"


class RmDevice:
    def __init__(self, client: Client, card: Card) -> None:
        self.client = client
        self.card = card
        with ExitStack() as undo:
            self.fd = client.open_card(card)
            undo.callback(client.system.close, self.fd)
            identity = rm.NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS(gpuId=card.gpu_id)
            client.control(client.handle, rm.NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2, identity, f"identify {card.node}")
            parameters = rm.NV0080_ALLOC_PARAMETERS(deviceId=identity.deviceInstance, hClientShare=client.handle)
            self.handle = client.allocate(client.handle, rm.NV01_DEVICE_0, parameters, f"open {card.node}")
            undo.callback(client.free, client.handle, self.handle)
            parameters = rm.NV2080_ALLOC_PARAMETERS(subDeviceId=identity.subDeviceInstance)
            self.subdevice = client.allocate(self.handle, rm.NV20_SUBDEVICE_0, parameters, f"open {card.node}")
            self.uuid = self._read_uuid()
            self.close = undo.pop_all().close

    def name(self) -> str:
        reply = self.client.layouts.NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS()
        self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_GPU_GET_NAME_STRING, reply, "name the GPU")
        return c_string(reply.gpuNameString.ascii)

    def classes(self) -> frozenset[int]:
        """By the first version of the call: the size of the second changes from driver to driver."""
        request = rm.NV0080_CTRL_GPU_GET_CLASSLIST_PARAMS()
        self.client.control(self.handle, rm.NV0080_CTRL_CMD_GPU_GET_CLASSLIST, request, "count the GPU's classes")
        classes = array("I", [0] * request.numClasses)
        request.classList = core.address_of(classes)
        self.client.control(self.handle, rm.NV0080_CTRL_CMD_GPU_GET_CLASSLIST, request, "list the GPU's classes")
        return frozenset(classes[: request.numClasses])

    def geometry(self) -> Geometry:
        version, warps, sms, gpcs, tpcs = self.graphics_info(
            rm.NV2080_CTRL_GR_INFO_INDEX_SM_VERSION,
            rm.NV2080_CTRL_GR_INFO_INDEX_MAX_WARPS_PER_SM,
            rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_SM_PER_TPC,
            rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_GPCS,
            rm.NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_TPC_PER_GPC,
        )
        return Geometry(sm_version=version, warps_per_sm=warps, sms_per_tpc=sms, tpcs=gpcs * tpcs, gpcs=gpcs)

    def enabled_tpcs(self) -> int:
        return self.graphics_info(rm.NV2080_CTRL_GR_INFO_INDEX_SHADER_PIPE_SUB_COUNT)[0]

    def graphics_info(self, *indices: int) -> list[int]:
        pairs = array("I", [word for index in indices for word in (index, 0)])
        request = rm.NV2080_CTRL_GR_GET_INFO_PARAMS(grInfoListSize=len(indices), grInfoList=core.address_of(pairs))
        self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_GR_GET_INFO, request, "describe the GPU's SMs")
        return list(pairs[1::2])

    @cached_property
    def has_vram(self) -> bool:
        """A GPU that shares the host's memory, such as GB10, reports a heap of no bytes."""
        return self._read_heap()[1] > 0

    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes of VRAM or, for a GPU without any, of host memory."""
        return self._read_heap() if self.has_vram else self._read_host_memory()

    def asynchronous_copy_engines(self, *, spare_nvlink: bool = False) -> list[int]:
        """Those that do not belong to the graphics engine, the best for host memory first.

        With `spare_nvlink`, those that serve NVLink come after their equals, as in UVM. Then one that shares no
        hardware comes first: on an H200 it is eight times as fast within VRAM.
        """
        reply = self.client.layouts.NV2080_CTRL_GPU_GET_ENGINES_V2_PARAMS()
        self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_GPU_GET_ENGINES_V2, reply, "list the GPU's engines")
        ranks = {}
        for engine in sorted(set(list(reply.engineList)[: reply.engineCount]).intersection(COPY_ENGINES)):
            caps = rm.NV2080_CTRL_CE_GET_CAPS_V2_PARAMS(ceEngineType=engine)
            try:
                self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_CE_GET_CAPS_V2, caps, "describe a copy engine")
            except StatusError:
                continue  # listed, but with no hardware behind it
            if not (bits := caps.capsTbl[0]) & CE_GRAPHICS:
                for_host = (bits & (CE_SYSMEM | CE_SYSMEM_READ | CE_SYSMEM_WRITE)).bit_count()
                ranks[engine] = -for_host, bits & CE_NVLINK if spare_nvlink else 0, bits & CE_SHARED
        return sorted(ranks, key=ranks.__getitem__)

    def nvlink_engine(self, peer: "RmDevice") -> int | None:
        """The copy engine that RM recommends for writes to `peer`, if NVLink joins the two."""
        client = self.client
        reply = client.layouts.NV0000_CTRL_SYSTEM_GET_P2P_CAPS_V2_PARAMS(
            gpuIds=[self.card.gpu_id, peer.card.gpu_id], gpuCount=2
        )
        try:
            client.control(client.handle, rm.NV0000_CTRL_CMD_SYSTEM_GET_P2P_CAPS_V2, reply, "describe a peer link")
        except StatusError:
            return None  # any engine can make the copies
        if not rm.NV0000_CTRL_SYSTEM_GET_P2P_CAPS["NVLINK_SUPPORTED"].decode(reply.p2pCaps):
            return None
        return next((engine for bit, engine in enumerate(COPY_ENGINES) if reply.p2pOptimalWriteCEs >> bit & 1), None)

    def read_clocks(self) -> tuple[int, int]:
        """One moment on the GPU's clock and on the host's monotonic one, from the quickest of a few tries."""
        readings = []
        for _ in range(5):
            reply = rm.NV2080_CTRL_TIMER_GET_TIME_PARAMS()
            before = time.monotonic_ns()
            self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_TIMER_GET_TIME, reply, "read the GPU's clock")
            after = time.monotonic_ns()
            readings.append((after - before, reply.time_nsec, (before + after) // 2))
        return min(readings)[1:]

    def _read_heap(self) -> tuple[int, int]:
        indices = rm.NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE, rm.NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE
        reply = self.client.layouts.NV2080_CTRL_FB_GET_INFO_V2_PARAMS(
            fbInfoListSize=len(indices), fbInfoList=[{"index": index} for index in indices]
        )
        self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_FB_GET_INFO_V2, reply, "describe the GPU's memory")
        return reply.fbInfoList[0].data * 1024, reply.fbInfoList[1].data * 1024

    def _read_host_memory(self) -> tuple[int, int]:
        try:
            kib = dict(re.findall(r"(\w+):\s*(\d+) kB", self.client.system.read_text(HOST_MEMORY_INFO)))
            return int(kib["MemAvailable"]) * 1024, int(kib["MemTotal"]) * 1024
        except (OSError, KeyError):
            raise DriverError(f"{HOST_MEMORY_INFO} does not tell how much memory there is; mount /proc") from None

    def _read_uuid(self) -> UUID:
        reply = rm.NV2080_CTRL_GPU_GET_GID_INFO_PARAMS(flags=rm.NV2080_GPU_CMD_GPU_GET_GID_FLAGS_FORMAT_BINARY)
        self.client.control(self.subdevice, rm.NV2080_CTRL_CMD_GPU_GET_GID_INFO, reply, "tell the GPU's UUID")
        return UUID(bytes=reply.data[:16])
