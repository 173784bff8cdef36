"""The checks that a dispatch makes beyond a GPU's, and the words for what they find."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hcq.mock.shader.faults import KernelBugError, SharedRaceError
from hcq.mock.shader.native import ffi, library

FINDINGS = (library.OUT_OF_BOUNDS, library.RACE, library.NOT_AWAITED, library.HELD)
ACCESSES = {
    library.READ: "read",
    library.WRITE: "write",
    library.ATOMIC: "atomic or volatile write",
    library.ATOMIC_READ: "atomic or volatile read",
}
WORK = {library.COPIES: "copy", library.PRODUCTS: "matrix product", library.ON_MBARRIER: "copy"}

NearestBuffer = Callable[[int], range]


class Sanitizer:
    """`nearest_buffer` gives the live bytes that hold an address, or else some that end before it, perhaps none."""

    def __init__(self, nearest_buffer: NearestBuffer | None, *, shared_races: bool, waits: bool) -> None:
        self.checks = (library.CHECK_SHARED_RACES if shared_races else 0) | (library.CHECK_WAITS if waits else 0)
        self.find_live = ffi.callback("FindLive", partial(_find_live, nearest_buffer)) if nearest_buffer else ffi.NULL
        self._nearest_buffer = nearest_buffer

    def describe(self, status: int, stop: Any, lanes: int) -> KernelBugError:
        access, earlier, kind = ACCESSES[stop.access], stop.earlier, KernelBugError
        shared = f"{access} of shared address {stop.address:#x}"
        other = f"{ACCESSES[earlier.access]} at code offset {earlier.offset:#x}"
        match status:
            case library.OUT_OF_BOUNDS:
                what, option = f"out-of-bounds {access} of global address {stop.address:#x}", "check_bounds"
                reason = f"it is outside any live buffer{self._distance(stop.address)}"
            case library.RACE:
                what, option, kind = f"a race on shared memory: {shared}", "check_shared_races", SharedRaceError
                reason = (
                    f"nothing orders its wave, {stop.thread // lanes}, after the {other} by wave {earlier.wave} of "
                    f"block {tuple(earlier.block)}. Is a __syncthreads() missing?"
                )
            case library.NOT_AWAITED:
                work = WORK[earlier.completion]
                what, option = f"use of an asynchronous {work} before its wait: {shared}", "check_waits"
                reason = (
                    f"the {work}'s {other} may still be pending. Wait for it first, and if another wave does that, "
                    "put a barrier after its wait"
                )
            case _:
                what = f"use of an asynchronous matrix product before its wait: {access} of its registers"
                reason, option = f"the one at code offset {earlier.offset:#x} may still be pending", "check_waits"
        advice = f": {reason} (Machine(..., {option}=False) turns this check off)"
        return kind(what, stop.offset, tuple(stop.block), stop.thread, advice)

    def _distance(self, address: int) -> str:
        if not self._nearest_buffer or not (buffer := self._nearest_buffer(address)):
            return ""
        return f", {address - buffer.stop:,} bytes past the end of the {len(buffer):,} bytes at {buffer.start:#x}"


def _find_live(nearest_buffer: NearestBuffer, address: int, live: Any) -> bool:
    buffer = nearest_buffer(address)
    live.start, live.size = buffer.start, buffer.stop - buffer.start
    return address in buffer
