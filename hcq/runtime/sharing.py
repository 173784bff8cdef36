"""Allocations on their way to and from other processes."""

from hcq.native import core
from hcq.runtime.allocator import Allocation, Segment, exclusive
from hcq.runtime.exports import Export
from hcq.runtime.runtime import Agent, Runtime


@exclusive
def offer(runtime: Runtime, allocation: Allocation) -> tuple[Export, str]:
    """Let other processes ask for a shareable allocation, at the name returned."""
    runtime.monitor.check()
    export: Export = allocation.segment.export
    if export.descriptor is None:
        assert allocation.owner is not None
        export.descriptor = runtime.system.detach_file(runtime.agents[allocation.owner].gpu.export(allocation.address))
    return export, export.offer(allocation)


def find_shared(runtime: Runtime, token: bytes) -> Allocation | None:
    pools = runtime.shared, *(pool for agent in runtime.agents for pool in (agent.shared, agent.coherent))
    blocks = (block for pool in pools for block in pool.blocks_of(token))
    return next(filter(None, (block.allocation for block in blocks)), None)


@exclusive
def import_shared(runtime: Runtime, agent: Agent, export: Export, nbytes: int) -> Allocation | None:
    """It takes over the export. VRAM counts as the agent's wherever it is; None if that is out of its reach."""
    runtime.monitor.check()
    assert export.descriptor is not None
    if export.gpu is None:
        dropped = runtime.shared.blocks_of(export.token)  # taking over their domain keeps the order
        segment = runtime.pinning.pin_shareable(runtime.shared.segment_bytes(nbytes), export)
        domain = dropped[0].domain if dropped else core.Domain(runtime.context)
        return runtime.shared.adopt(segment, nbytes, domain, agent.device_id)
    segment = Segment(0, agent.shared.segment_bytes(nbytes), agent.bit)
    fd = runtime.system.attach_file(export.descriptor)
    try:
        segment.address, segment.export = agent.gpu.open_export(fd, segment.nbytes, export.gpu) or 0, export
    finally:
        runtime.system.close(fd)
    return agent.shared.adopt(segment, nbytes, agent.domain, agent.device_id) if segment.address else None
