"""One call into the amdgpu kernel driver, through /dev/kfd or a render node."""

from hcq.amd.abi import drm, kfd
from hcq.encoding.structs import Record
from hcq.errors import DriverError
from hcq.hal.system import System
from hcq.native import core

NAMES = kfd.IOCTL_NAMES | drm.IOCTL_NAMES


class IoctlError(DriverError):
    def __init__(self, name: str, error: OSError) -> None:
        super().__init__(f"the amdgpu driver refused {name}: {error.strerror}; `dmesg` may say why")
        self.errno = error.errno


def ioctl(system: System, fd: int, request: int, arguments: Record) -> Record:
    assert isinstance(arguments.raw, bytearray)
    try:
        system.ioctl(fd, request, arguments.raw)
    except OSError as error:
        raise IoctlError(NAMES[request], error) from None
    return arguments


def query(system: System, render_fd: int, what: int, reply: bytearray | memoryview, **details: object) -> None:
    arguments = drm.drm_amdgpu_info(
        return_pointer=core.address_of(reply), return_size=len(reply), query=what, **details
    )
    ioctl(system, render_fd, drm.DRM_IOCTL_AMDGPU_INFO, arguments)
