"""Running a collective outside a capture.

Eager work takes turns on each GPU that it touches, which would leave one link busy at a time. A graph orders by byte
range instead. So an eager collective is captured once for each signature, and replayed.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from hcq import work
from hcq.buffer import Buffer
from hcq.collectives.pipeline import Workspace
from hcq.device import Device
from hcq.graph.jit import Jit

Collective = Callable[..., None]  # takes a workspace, and then what a graph can take


class Replays:
    """The graphs of one `Devices`. They all share their temporaries, so many graphs need no more memory than one."""

    def __init__(self) -> None:
        self._memory: dict[Hashable, Buffer] = {}
        self._jits: dict[Collective, Jit] = {}

    def jit(self, collective: Collective) -> Jit:
        if collective not in self._jits:
            function = partial(collective, Workspace(self._memory))
            vars(function)["__name__"] = collective.__name__.lstrip("_")  # for profiles and errors
            self._jits[collective] = Jit(function, ())
        return self._jits[collective]


def issue(collective: Collective, device: Device, *arguments: Any) -> None:
    if work.current.recorder is not None:
        collective(Workspace(), *arguments)
        return
    # Kept on the devices, which the graphs refer to: any table here would keep them open for ever.
    devices = device._devices
    devices._collectives = devices._collectives or Replays()
    devices._collectives.jit(collective)(*arguments)
