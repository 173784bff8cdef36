"""Words for the error that stopped a channel."""

from contextlib import suppress

from hcq.errors import DriverError, OutOfMemoryError
from hcq.hal.backend import Fault
from hcq.nv.abi import rm
from hcq.nv.channel import Channel
from hcq.nv.device import RmDevice

XID_MEANINGS = {
    rm.ROBUST_CHANNEL_GR_EXCEPTION: "a kernel raised an exception, or its launch was rejected",
    rm.ROBUST_CHANNEL_FIFO_ERROR_MMU_ERR_FLT: "an access to unmapped memory",
    rm.ROBUST_CHANNEL_PBDMA_ERROR: "a malformed command stream",
    rm.ROBUST_CHANNEL_RESETCHANNEL_VERIF_ERROR: "the channel was stopped",
    rm.ROBUST_CHANNEL_PREEMPTIVE_REMOVAL: "the channel was removed",
    rm.ROBUST_CHANNEL_GR_CLASS_ERROR: "a method that the compute engine refuses",
}
WARP_ERRORS = {
    0x05: "a bad program counter",
    0x09: "an illegal instruction or a trap",
    0x0E: "an address out of range, or a stack overflow",
    0x0F: "a misaligned address",
    0x10: "an address in the wrong space",
}
SMS_PER_CALL = 100


def diagnose(device: RmDevice, channel: Channel, sm_count: int) -> Fault:
    xid = channel.notifier.info32
    description = f"Xid {xid} ({rm.XID_NAMES.get(xid, 'unknown')}) on a {channel.engine} channel"
    if xid in XID_MEANINGS:
        description += f": {XID_MEANINGS[xid]}"
    address = None
    if channel.engine == "compute":
        # The details are a bonus: gVisor withholds the address, and a GPU that has just faulted may tell nothing.
        with suppress(DriverError, OutOfMemoryError):
            client = device.client
            parameters = rm.NV83DE_ALLOC_PARAMETERS(hAppClient=client.handle, hClass3dObject=channel.engine_object)
            debugger = client.allocate(device.handle, rm.GT200_DEBUGGER, parameters, "look into a fault")
            try:
                if xid == rm.ROBUST_CHANNEL_FIFO_ERROR_MMU_ERR_FLT:
                    address = _fault_address(device, debugger)
                elif xid == rm.ROBUST_CHANNEL_GR_EXCEPTION:
                    description += _warp_error(device, debugger, channel, sm_count)
            finally:
                client.free(device.handle, debugger)
    return Fault(description, address)


def _fault_address(device: RmDevice, debugger: int) -> int | None:
    reply = rm.NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_PARAMS()
    device.client.control(debugger, rm.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO, reply, "tell a fault's address")
    return int(reply.mmuFaultInfoList[0].faultAddress) if reply.count else None


def _warp_error(device: RmDevice, debugger: int, channel: Channel, sm_count: int) -> str:
    for first in range(0, sm_count, SMS_PER_CALL):
        reply = rm.NV83DE_CTRL_DEBUG_READ_ALL_SM_ERROR_STATES_PARAMS(
            hTargetChannel=channel.handle, numSMsToRead=min(sm_count - first, SMS_PER_CALL), startingSM=first
        )
        device.client.control(
            debugger, rm.NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES, reply, "read the SMs' errors"
        )
        for sm, state in enumerate(reply.smErrorStateArray, first):
            if error := state.hwwWarpEsr & 0xFFFF:
                meaning = WARP_ERRORS.get(error, f"warp error {error:#x}")
                return f"; SM {sm} met {meaning} in the code at {state.hwwWarpEsrPc64:#x}"
    return ""
