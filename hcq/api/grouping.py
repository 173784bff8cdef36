"""Blocks that run together: a cluster, or the whole grid of a cooperative launch."""

import math
import operator
from typing import Any, NamedTuple

from hcq.compiler.binary import KernelCode
from hcq.encoding.expression import Operand, bounded, less, require
from hcq.errors import UsageError
from hcq.hal.backend import LaunchConfig
from hcq.runtime.runtime import Agent

MAX_CLUSTERED_BLOCKS = 1 << 22  # along one axis: compiled code finds a block's cluster with a 32-bit float


class Grouping(NamedTuple):
    cluster: tuple[int, ...] = ()  # in blocks along x, y and z
    cooperative: bool = False


UNGROUPED = Grouping()


def check_grouping(cluster: Any, cooperative: Any) -> Grouping:
    """As the user gives it."""
    if cooperative not in (True, False):
        raise UsageError(f"cooperative is True or False, not {cooperative!r}")
    if cluster is None:
        return Grouping((), bool(cooperative))
    try:
        sizes = [operator.index(size) for size in (cluster if isinstance(cluster, list | tuple) else [cluster])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise UsageError(f"a cluster is one to three positive integers, not {cluster!r}")
    return Grouping((*sizes, 1, 1)[:3], bool(cooperative))


def choose_cluster(given: tuple[int, ...], code: KernelCode, agent: Agent, name: str) -> tuple[int, ...]:
    """The shape that the launch or the code names, if either does."""
    cluster, most = given or code.required_cluster, agent.gpu.limits.cluster
    if code.required_cluster not in ((), cluster):
        raise UsageError(f"{name} was compiled for clusters of {code.required_cluster} blocks, not {cluster}")
    if math.prod(cluster) > 1 and not most:
        raise UsageError(
            f"{agent} has no thread block clusters, so {name} cannot run in them; they need sm_90 or later"
        )
    bounded(math.prod(cluster), 1, max(most, 1), f"the number of blocks in a cluster of {name}")
    return cluster


def grouping_conditions(
    grouping: Grouping, config: LaunchConfig, code: KernelCode, agent: Agent, name: str
) -> list[Operand]:
    """Refuses a grid that is not whole clusters, and one whose blocks would wait for others that cannot start."""
    (cluster, cooperative), (grid, block, shared) = grouping, config
    if code.needs_cluster and not cluster:
        raise UsageError(f"{name} runs only in clusters; launch it as {name}.on(device, cluster=...)[grid, block](...)")
    if code.syncs_grid and not cooperative:
        raise UsageError(
            f"{name} synchronizes its grid; launch it as {name}.on(device, cooperative=True)[grid, block](...)"
        )
    conditions = []
    for axis, blocks, size in zip("xyz", grid, cluster, strict=False):
        if size > 1:
            uneven = f"grid.{axis} of {name} counts blocks, and must be a multiple of its cluster's {size}"
            conditions.append(require(less(blocks % size, 1), uneven))
            conditions.append(bounded(blocks, 0, MAX_CLUSTERED_BLOCKS, f"grid.{axis} of {name}, in clusters,"))
    if cooperative:
        resident = agent.gpu.resident_blocks(code, block, shared, math.prod(cluster))
        what = f"the number of blocks of {name}, which a cooperative launch must have resident all at once,"
        conditions.append(bounded(grid[0] * grid[1] * grid[2], 0, resident, what))
    return conditions
