"""Opening GPUs so that a mock's rings are as ready as a real driver's."""

import ctypes
from pathlib import Path

import hcq

_MADV_POPULATE_WRITE = 23  # Linux 5.14; an older kernel refuses it, and its figures include page faults
_MOST_BYTES = 16 << 20  # more than any ring, and less than AMD's save areas, which no submission touches


def open_pinned(spec: str | None) -> hcq.Devices:
    """A real driver pins the pages of its rings. A mock does not, so a ring's first lap would time page faults."""
    before = _anonymous_mappings()
    devices = hcq.open(spec)
    if devices.machine:
        madvise = ctypes.CDLL(None).madvise
        for start, end in _anonymous_mappings() - before:
            if end - start <= _MOST_BYTES:
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)
    return devices


def _anonymous_mappings() -> set[tuple[int, int]]:
    found = set()
    for line in Path("/proc/self/maps").read_text("utf-8", "replace").splitlines():
        span, permissions, _offset, _device, _inode, *name = line.split()
        if permissions.startswith("rw") and name in ([], ["/dev/zero", "(deleted)"]):
            start, end = span.split("-")
            found.add((int(start, 16), int(end, 16)))
    return found
