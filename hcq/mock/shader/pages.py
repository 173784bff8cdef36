"""A GPU's address space, as its shaders see it."""

from typing import NamedTuple

from hcq.mock.shader.native import allocated, ffi, library


class Mapping(NamedTuple):
    address: int
    size: int
    host: int | None
    readable: bool
    writable: bool
    executable: bool


class PageTable:
    """Maps ranges of GPU addresses to host memory. It may change between two runs of a dispatch, not during one."""

    def __init__(self) -> None:
        self.handle = ffi.gc(allocated(library.hcq_pages_new()), library.hcq_pages_free)

    def map(
        self,
        address: int,
        size: int,
        host: int | None,
        *,
        readable: bool = True,
        writable: bool = True,
        executable: bool = True,
    ) -> None:
        """Replace whatever is mapped in the range. With no host address it is void: it reads zeros and drops writes."""
        chosen = ((library.READABLE, readable), (library.WRITABLE, writable), (library.EXECUTABLE, executable))
        permissions = sum(permission for permission, is_given in chosen if is_given)
        if host is None:
            permissions |= library.VOID
        allocated(library.hcq_pages_map(self.handle, address, address + size, host or 0, permissions))

    def unmap(self, address: int, size: int) -> None:
        """Remove whatever is mapped in the range, cutting mappings that reach beyond it."""
        allocated(library.hcq_pages_unmap(self.handle, address, address + size))

    def find(self, address: int) -> Mapping | None:
        found = library.hcq_pages_find(self.handle, address)
        if not found:
            return None
        return Mapping(
            found.start,
            found.end - found.start,
            None if found.permissions & library.VOID else found.host,
            bool(found.permissions & library.READABLE),
            bool(found.permissions & library.WRITABLE),
            bool(found.permissions & library.EXECUTABLE),
        )

    def fetch(self, address: int, size: int) -> bytes:
        """Read code, stopping early where executable memory ends."""
        code = bytearray(size)
        fetched = library.hcq_pages_read(self.handle, address % 2**64, size, library.EXECUTABLE, ffi.from_buffer(code))
        return bytes(code[:fetched])
