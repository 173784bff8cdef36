"""Running a collective outside a capture.

Eager work takes turns on each GPU that it touches, which would leave one link busy at a time. A graph orders by byte
range instead. So an eager collective is captured once for each signature, and replayed.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.view import View
from hcq.collectives.pipeline import DEPTH, Workspace
from hcq.errors import OutOfMemoryError
from hcq.graph.jit import Jit

Collective = Callable[..., None]  # takes a workspace, and then views, lists of views and static values


class Replays:
    """The graphs of one `Devices`. They all share their temporaries, so many graphs need no more memory than one."""

    def __init__(self, depth: int = DEPTH) -> None:
        self._workspace = Workspace(is_shared=True, depth=depth)
        self.jits: dict[Collective, Jit] = {}

    def jit(self, collective: Collective) -> Jit:
        if collective not in self.jits:
            function = partial(_on_views, collective, self._workspace)
            vars(function)["__name__"] = collective.__name__.lstrip("_")  # for profiles and errors
            self.jits[collective] = Jit(function, (), check=False)
        return self.jits[collective]


def replay(collective: Collective, buffers: Any, *arguments: Any) -> bool:
    """Run the graph that takes these arguments as they are, if there is one. An equal call has passed all checks."""
    own = buffers[0]._type if type(buffers) is list and buffers and type(buffers[0]) is Buffer else None
    replays = own and own.device._devices._collectives
    return bool(replays and (jit := replays.jits.get(collective)) and jit._try(*arguments))


def issue(collective: Collective, device: Device, *arguments: Any) -> None:
    if work.capturing():
        _on_views(collective, Workspace(), *arguments)
        return
    # Kept on the devices, which the graphs refer to: any table here would keep them open for ever.
    devices = device._devices
    devices._collectives = devices._collectives or Replays()
    with contextlib.suppress(OutOfMemoryError):
        devices._collectives.jit(collective)(*arguments)
        return
    # Give all temporaries back, and go on with one round at a time. Smaller pieces would change the bits of a ring.
    devices._collectives, frugal = None, Replays(depth=1)
    frugal.jit(collective)(*arguments)
    devices._collectives = frugal


def views(buffers: Sequence[Buffer]) -> list[View]:
    return [buffer._view for buffer in buffers]


def _on_views(collective: Collective, workspace: Workspace, *arguments: Any) -> None:
    collective(workspace, *(views(each) if type(each) is list else getattr(each, "_view", each) for each in arguments))
