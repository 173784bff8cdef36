"""Finding NVIDIA GPUs, and opening them through the stock kernel driver."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing

from hcq.errors import DriverError, OutOfMemoryError
from hcq.hal.backend import Candidate, Driver
from hcq.hal.system import System
from hcq.nv import chips, visibility
from hcq.nv.abi import rm
from hcq.nv.client import Card, Client, StatusError, c_string
from hcq.nv.device import RmDevice
from hcq.nv.gpu import NvGpu
from hcq.nv.memory import AddressSpace
from hcq.nv.options import Options


def survey(system: System) -> list[Candidate]:
    with closing(Client(system)) as client:
        # RM lists the whole host's GPUs, also in a container. CUDA numbers only those that the process may open.
        cards = client.cards()
        reachable = [card for card in cards if system.can_open(card.node)]
        listed = reachable + [card for card in cards if card not in reachable]
        if reachable and (setting := os.environ.get(visibility.VARIABLE)) is not None:
            listed = visibility.select(setting, reachable, lambda card: _uuid(client, card))
        return [_examine(client, index, card) for index, card in enumerate(listed)]


def connect(system: System, candidates: Sequence[Candidate]) -> Driver:
    return NvDriver(system, candidates, Options.from_environment())


class NvDriver(Driver):
    def __init__(self, system: System, candidates: Sequence[Candidate], options: Options) -> None:
        with ExitStack() as undo:
            client = undo.enter_context(closing(Client(system)))
            cards = {card.pci_address: card for card in client.cards()}
            self._devices = [
                undo.enter_context(closing(RmDevice(client, cards[str(candidate.details["pci_address"])])))
                for candidate in candidates
            ]
            self._memory = undo.enter_context(closing(AddressSpace(client, options)))
            self.gpus = gpus = [NvGpu(undo, device, self._memory, options) for device in self._devices]
            # Closing runs backwards: every channel has stopped before any memory goes.
            undo.callback(self._memory.free_all)
            for gpu in gpus:
                undo.callback(gpu.stop)
            self._undo = undo.pop_all()

    def register(self, address: int, nbytes: int) -> None:
        self._memory.register(self._devices, address, nbytes)

    def unregister(self, address: int) -> None:
        self._memory.free(address)

    def close(self) -> None:
        self._undo.close()


def _examine(client: Client, index: int, card: Card) -> Candidate:
    details: dict[str, object] = {
        "driver": client.version,
        "node": card.node,
        "pci_address": card.pci_address,
        "bar_bytes": card.bar_bytes,
    }
    arch, name = "unknown", f"NVIDIA GPU at {card.pci_address}"
    try:
        with closing(RmDevice(client, card)) as device:
            name = device.name()
            vram_bytes = device.vram_bytes()
            details |= {
                "uuid": f"GPU-{device.uuid}",
                "vram_bytes": vram_bytes,
                "large_bar": card.bar_bytes >= vram_bytes,
            }
            arch = chips.arch_of(device.geometry().sm_version)
            problem = chips.problem_with(arch, device.classes())
    except (DriverError, OutOfMemoryError) as error:
        problem = str(error)
    return Candidate("nv", index, arch, name, problem=problem, details=details)


def _uuid(client: Client, card: Card) -> str:
    """RM usually knows it from start-up. Only when it does not must the GPU be opened to ask."""
    reply = rm.NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS(gpuId=card.gpu_id)
    try:
        client.control(client.handle, rm.NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID, reply, "tell a GPU's UUID")
    except StatusError:
        with closing(RmDevice(client, card)) as device:
            return f"GPU-{device.uuid}"
    return c_string(reply.gpuUuid)
