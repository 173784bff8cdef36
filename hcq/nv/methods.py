"""Method headers, and the host engine's methods, which every channel has."""

from hcq.expression import Operand
from hcq.nv.abi import clc56f
from hcq.patch import Recording, high, low
from hcq.structs import Layout

# Subchannels. The host engine takes its own methods from any.
HOST, COMPUTE, COPY = 0, 1, 4
TIME_OFFSET = 8  # in the 16 bytes that a release with a timestamp writes


def header(subchannel: int, method: Layout, count: int = 1) -> int:
    """Send the next `count` words to `method` and the methods after it."""
    return clc56f.DMA.encode(
        SEC_OP="INC_METHOD", METHOD_SUBCHANNEL=subchannel, METHOD_ADDRESS=method.number >> 2, METHOD_COUNT=count
    )


def immediate(subchannel: int, method: Layout, **fields: int | str) -> int:
    """A whole method in one word, for data of up to 13 bits."""
    return clc56f.DMA.encode(
        SEC_OP="IMMD_DATA_METHOD",
        METHOD_SUBCHANNEL=subchannel,
        METHOD_ADDRESS=method.number >> 2,
        IMMD_DATA=method.encode(**fields),
    )


SEMAPHORE = header(HOST, clc56f.SEM_ADDR_LO, 5)
# A waiting channel gives way, so that whichever one is to release it can run.
ACQUIRE = clc56f.SEM_EXECUTE.encode(OPERATION="ACQ_STRICT_GEQ", ACQUIRE_SWITCH_TSG="EN", PAYLOAD_SIZE="32BIT")
# RELEASE_WFI waits for the engine to be idle, then issues a system memory barrier.
RELEASE = clc56f.SEM_EXECUTE.encode(OPERATION="RELEASE", RELEASE_WFI="EN", PAYLOAD_SIZE="32BIT")
RELEASE_WITH_TIME = RELEASE | clc56f.SEM_EXECUTE.encode(RELEASE_TIMESTAMP="EN")

WAIT_FOR_ENGINE = immediate(HOST, clc56f.WFI)
SYSTEM_MEMORY_BARRIER = (
    header(HOST, clc56f.MEM_OP_A, 4),
    0,
    0,
    clc56f.MEM_OP_C.encode(MEMBAR_TYPE="SYS_MEMBAR"),
    clc56f.MEM_OP_D.encode(OPERATION="MEMBAR"),
)


def semaphore(out: Recording, address: Operand, value: Operand, operation: int) -> None:
    """Unlike the engines, the host takes an address's low word first."""
    out.emit(SEMAPHORE, low(address), high(address), value, 0, operation)
