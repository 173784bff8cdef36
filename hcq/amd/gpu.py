"""One open AMD GPU."""

import dataclasses
import errno
from contextlib import ExitStack
from functools import cached_property
from typing import Literal

from hcq.amd import aql, aql_queue, publisher, queues, resources, sharing
from hcq.amd.abi import kfd
from hcq.amd.aql_encoder import AqlEncoder
from hcq.amd.chips import CHIPS
from hcq.amd.clock import Clock
from hcq.amd.events import Events
from hcq.amd.ioctl import IoctlError
from hcq.amd.loader import AmdKernel
from hcq.amd.memory import Memory
from hcq.amd.options import Options
from hcq.amd.pm4 import Pm4Encoder
from hcq.amd.process import Kfd
from hcq.amd.runs import KeptSteps
from hcq.amd.sdma import SdmaEncoder, box_limits
from hcq.amd.target import Target
from hcq.amd.topology import Node, saves_waves
from hcq.compiler.binary import KernelCode
from hcq.encoding.expression import Operand
from hcq.encoding.image import Recording
from hcq.hal.backend import Dimensions, Dispatch, Engine, Fault, Gpu, Limits, PacketRingSpec, RingSpec, RingWords
from hcq.hal.system import PAGE
from hcq.native import core

DOWNLOAD_ENGINE = 1


class AmdGpu(Gpu):
    vendor = "amd"
    finishes_despite_faults = True  # a bad access goes to a dummy page, and the kernel stops the queues only later

    def __init__(self, driver: Kfd, memory: Memory, node: Node, options: Options, *, has_peers: bool) -> None:
        chip = CHIPS[node.arch]
        self.arch = chip.arch
        self.name = chip.name
        self.has_coherent_links = chip.is_cdna and bool(options.one_step)  # RDNA needs HDP flushes
        self.node = node
        self.location = sharing.location(node)
        self._options = options
        has_xgmi = node.hive and options.xgmi_engines
        self._xgmi_engines = node.properties.get("num_sdma_xgmi_engines", 0) if has_xgmi else 0
        # KFD deals out the engines of a kind in turn, so these numbers only tell rings and kinds apart.
        self.link_engines = {None: DOWNLOAD_ENGINE} if node.properties.get("num_sdma_engines", 0) > 1 else {}
        self.most_link_engines = len(self.link_engines) + self._xgmi_engines
        self._kfd = driver
        self._memory = memory
        self._uses_aql = chip.is_cdna or options.queue == "aql"
        self.can_branch = not self._uses_aql
        self.limits = Limits(
            block=(1024, 1024, 1024),
            grid=(2**31 - 1, 65535, 65535),  # gfx12 packs the last two block indices into one register
            shared_bytes=chip.lds_bytes,
            threads_in_dimension=2**32 - 1,
        )
        self.box_limits = box_limits(chip.generation)
        self.max_signal_value = 2**options.signal_bits - 1
        driver.acquire(node, options)
        self._clock = Clock(driver, node)
        apertures = driver.apertures(node)
        shared_base, private_base = apertures.lds_base >> 32, apertures.scratch_base >> 32
        self._events = Events(driver, node.gpu_id)
        # Compiled code reads only the apertures of a queue's descriptor.
        descriptor = aql.QUEUE(
            group_segment_aperture_base_hi=shared_base, private_segment_aperture_base_hi=private_base
        )
        constants = bytes(descriptor.raw) + aql_queue.waking_signal(self._events.slot, self._events.event_id)
        page = memory.gtt(node.gpu_id, PAGE)
        core.view(page, len(constants))[:] = constants
        self._publisher_memory = memory.gtt(node.gpu_id, publisher.NBYTES) if self._uses_aql else 0
        self._queues = queues.Queues(driver, memory, node, self._events)
        # Of the two gfx1103 dies, the one with a single shader array (GC 11.0.4) saves its waves correctly.
        mended = chip.arch == "gfx1103" and node.properties["simd_arrays_per_engine"] == 1
        self._kept_steps: dict[RingWords, tuple[Target, KeptSteps]] = {}
        self._target = Target(
            chip=chip,
            xccs=node.xccs,
            privileged_waves=chip.privileged_waves and not mended,
            event_id=self._events.event_id,
            event_slot=self._events.slot,
            waking_signal=page + aql.QUEUE.size,
            queue_descriptor=page,
            shared_base=shared_base,
            private_base=private_base,
            has_trap_handler=saves_waves(driver.system),
            hdp_flush=_hdp_flush(node, options) if has_peers and self._takes_peers(node) else None,
            options=options,
        )

    def allocate(self, nbytes: int) -> int:
        return self._memory.vram(self.node.gpu_id, nbytes)

    def allocate_coherent(self, nbytes: int) -> int:
        return self._memory.uncached_vram(self.node.gpu_id, nbytes)

    def free(self, address: int) -> None:
        self._memory.free(address)

    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes of VRAM. KFD counts the compute buffers of every process."""
        arguments = kfd.kfd_ioctl_get_available_memory_args(gpu_id=self.node.gpu_id)
        return self._kfd.call(kfd.AMDKFD_IOC_AVAILABLE_MEMORY, arguments).available, self.node.vram_bytes

    def map_peer(self, owner: Gpu, address: int) -> bool:
        return isinstance(owner, AmdGpu) and self._map_from(owner.node, address)

    def export(self, address: int) -> int:
        return sharing.export(self._kfd, self._memory, address)

    def open_export(self, fd: int, nbytes: int, owner: str) -> int | None:
        node = self.node if owner == self.location else sharing.acquire_owner(self._kfd, owner, self._options)
        if node is None:
            return None
        with ExitStack() as undo:
            address = self._memory.import_vram(node.gpu_id, fd, nbytes)
            undo.callback(self._memory.free, address)
            if not self._map_from(node, address):
                return None
            undo.pop_all()
        return address

    def _takes_peers(self, node: Node) -> bool:
        """Over PCIe, a peer maps VRAM only through a large BAR."""
        return bool(self._options.peers and (node.large_bar or node.hive))

    def _map_from(self, owner: Node, address: int) -> bool:
        if owner is not self.node and not self._takes_peers(owner):
            return False
        # The kernel checks no link for an integrated GPU. Lacking one, it moves the owner's buffer out of VRAM.
        if CHIPS[self.arch].integrated and not CHIPS[owner.arch].integrated:
            return False
        try:
            self._memory.map(address, self.node.gpu_id)
        except IoctlError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
        if self._xgmi_engines and owner.hive == self.node.hive and owner.number != self.node.number:
            turn = (owner.number - self.node.number) % self._xgmi_engines  # as in ROCR, a hive's peers share them
            self.link_engines[sharing.location(owner)] = DOWNLOAD_ENGINE + 1 + turn
        return True

    def create_ring(self, engine: Engine, nbytes: int) -> RingSpec:
        kind = queues.SDMA if engine == "copy" else queues.AQL if self._uses_aql else queues.PM4
        return self._queues.create(kind, nbytes, self._target)

    def create_link_ring(self, engine: int, nbytes: int) -> RingSpec:
        return self._queues.create(queues.SDMA if engine == DOWNLOAD_ENGINE else queues.SDMA_XGMI, nbytes, self._target)

    def packet_format(self, engine: Engine) -> str:
        return "sdma" if engine == "copy" else "aql" if self._uses_aql else "pm4"

    def running_launch(self, ring: RingSpec, own: RingWords) -> int:
        return aql_queue.running_launch(ring) if isinstance(ring, PacketRingSpec) else super().running_launch(ring, own)

    def compute_encoder(self, out: Recording, own: RingWords) -> Pm4Encoder | AqlEncoder:
        target, kept = self._kept_steps.get(own) or (None, {})
        if target is not self._target:
            target, kept = self._kept_steps[own] = self._target, {}
        if self._uses_aql:
            return AqlEncoder(out, target, lambda: self._publisher, kept)
        return Pm4Encoder(out, target, own, kept)

    def copy_encoder(self, out: Recording, own: RingWords) -> SdmaEncoder:
        return SdmaEncoder(out, self._target, own.dummy)

    def resident_blocks(self, code: KernelCode, block: Dimensions, shared: Operand, cluster: int) -> Operand:
        assert isinstance(code, AmdKernel)
        return resources.resident_blocks(self._target.chip, self.node, code, block, shared)

    def scratch_bytes(self, code: KernelCode) -> int:
        return resources.scratch_wave_bytes(self._target.chip, self.node, code) * self.node.scratch_waves

    def use_scratch(self, address: int, code: KernelCode) -> None:
        wave_bytes = resources.scratch_wave_bytes(self._target.chip, self.node, code)
        size = resources.tmpring_size(self._target.chip, self.node, wave_bytes)
        self._target = dataclasses.replace(
            self._target, scratch_address=address, scratch_wave_bytes=wave_bytes, tmpring_size=size
        )
        self._queues.point_at_scratch(self._target)

    def use_printf_buffer(self, address: int) -> None:
        self._target = dataclasses.replace(self._target, printf_buffer=address)

    def read_timestamp(self, address: int) -> int:
        return self._clock.nanoseconds(core.view(address, 8).cast("Q")[0])

    def sleep(self, seconds: float) -> None:
        self._events.sleep(seconds)

    def fault(self) -> Fault | None:
        if fault := self._events.fault():
            return fault
        reason = self._queues.stop_reason()
        return Fault(f"the compute queue stopped with {reason}") if reason else None

    def close(self) -> None:
        self._queues.close()
        self._events.close()

    @cached_property
    def _publisher(self) -> Dispatch:
        return publisher.load(self._kfd.system, self.arch, self._publisher_memory)


def _hdp_flush(node: Node, options: Options) -> Literal["packet", "handshake"] | None:
    if CHIPS[node.arch].is_cdna:  # RCCL flushes nothing there either
        return None
    oldest = CHIPS[node.arch].hdp_flush_firmware
    has_packet = oldest is not None and node.properties.get("fw_version", 0) >= oldest
    return "packet" if options.hdp == "packet" or (options.hdp == "auto" and has_packet) else "handshake"
