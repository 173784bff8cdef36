"""Method headers, and the host engine's methods, which every channel has."""

from hcq.encoding import structs
from hcq.encoding.image import Section, packet_template
from hcq.encoding.layout import PacketFormat, Piece
from hcq.nv.abi import clc56f

# Subchannels. The host engine takes its own methods from any.
HOST, COMPUTE, COPY = 0, 1, 4
TIME_OFFSET = 8  # in the 16 bytes that a release with a timestamp writes


def header(subchannel: int, method: structs.Register, count: int = 1) -> int:
    """Send the next `count` words to `method` and the methods after it."""
    return clc56f.DMA.encode(
        SEC_OP="INC_METHOD", METHOD_SUBCHANNEL=subchannel, METHOD_ADDRESS=method.number >> 2, METHOD_COUNT=count
    )


def immediate(subchannel: int, method: structs.Register, **fields: int | str) -> int:
    """A whole method in one word, for data of up to 13 bits."""
    return clc56f.DMA.encode(
        SEC_OP="IMMD_DATA_METHOD",
        METHOD_SUBCHANNEL=subchannel,
        METHOD_ADDRESS=method.number >> 2,
        IMMD_DATA=method.encode(**fields),
    )


def _semaphore(**operation: str) -> Section:
    """Unlike the engines, the host takes an address's low word first."""
    fields = {"header": Piece(0, 32), "address": Piece(32, 64), "value": Piece(96, 32), "execute": Piece(160, 32)}
    execute = clc56f.SEM_EXECUTE.encode(PAYLOAD_SIZE="32BIT", **operation)
    return packet_template(
        PacketFormat("SEM_EXECUTE", 6, fields, header=header(HOST, clc56f.SEM_ADDR_LO, 5), execute=execute),
        "address",
        "value",
    )


# A waiting channel gives way, so that whichever one is to release it can run.
ACQUIRE = _semaphore(OPERATION="ACQ_STRICT_GEQ", ACQUIRE_SWITCH_TSG="EN")
# RELEASE_WFI waits for the engine to be idle, then issues a system memory barrier.
RELEASE = _semaphore(OPERATION="RELEASE", RELEASE_WFI="EN")
RELEASE_AT_ONCE = _semaphore(OPERATION="RELEASE", RELEASE_WFI="DIS")
RELEASE_WITH_TIME = _semaphore(OPERATION="RELEASE", RELEASE_WFI="EN", RELEASE_TIMESTAMP="EN")

WAIT_FOR_ENGINE = immediate(HOST, clc56f.WFI)
SYSTEM_MEMORY_BARRIER = (
    header(HOST, clc56f.MEM_OP_A, 4),
    0,
    0,
    clc56f.MEM_OP_C.encode(MEMBAR_TYPE="SYS_MEMBAR"),
    clc56f.MEM_OP_D.encode(OPERATION="MEMBAR"),
)
