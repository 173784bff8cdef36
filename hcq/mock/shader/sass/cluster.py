"""What the blocks of a cluster do together. Their loads, stores and atomics use generic addresses."""

from hcq.mock.shader.sass.instruction import Instruction
from hcq.mock.shader.sass.opcodes import BLACKWELL, FROM_HOPPER, Opcodes

opcode = Opcodes()


@opcode("UCGABAR_ARV", 0x9C7, sms=FROM_HOPPER, uniform=True)
def arrive(inst: Instruction) -> None:
    inst.out.cluster_arrive(guard=inst.guard)


@opcode("UCGABAR_WAIT", 0xDC7, sms=FROM_HOPPER, uniform=True)
def wait(inst: Instruction) -> None:
    inst.out.cluster_wait(guard=inst.guard)


@opcode("UGETNEXTWORKID", 0x3CA, sms=BLACKWELL, uniform=True)
def cancel_next_cluster(inst: Instruction) -> None:
    """`clusterlaunchcontrol.try_cancel`, which can send its answer to every block of the cluster."""
    inst.out.cancel_next_cluster(inst.registers(24, 2), immediate=inst.flag(72), guard=inst.guard)
