"""How the kernel follows a pointer in an ioctl's argument."""

import errno

from hcq.mock.errors import refusal
from hcq.mock.memory import BYTES, is_mapped


def client_memory(address: int, nbytes: int) -> memoryview:
    if not address or not is_mapped(address, nbytes):
        raise refusal(errno.EFAULT)
    return BYTES[address : address + nbytes]
