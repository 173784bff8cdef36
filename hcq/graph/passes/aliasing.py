"""Which of a graph's buffers may be the same bytes, for one pattern of overlap among its arguments."""

from collections.abc import Hashable

from hcq.api.buffer import Buffer, Placeholder
from hcq.graph.tracing.trace import Trace
from hcq.runtime.allocator import Allocation

_OVERLAPS_CLOSURE = 2  # as in replay.c


class Aliasing:
    """The pattern tells only which arguments overlap something, not where, so one schedule serves all offsets.

    Those in one device's memory, or in the host's, form a class whose members all count as the same bytes.
    """

    def __init__(self, trace: Trace, overlaps: bytes = b"") -> None:
        """`overlaps` has a byte of flags for each buffer argument."""
        roots = [parameter.value._root for parameter in trace.parameters if parameter.token.kind == "buffer"]
        flagged = [(root, flags) for root, flags in zip(roots, overlaps, strict=False) if flags]
        self._arguments = {root for root, _ in flagged}
        self.has_classes = bool(flagged)
        self._with_closure = {_memory(root) for root, flags in flagged if flags & _OVERLAPS_CLOSURE}

    def class_of(self, root: Allocation | Placeholder) -> Hashable | None:
        if not self.has_classes:
            return None
        is_member = _memory(root) in self._with_closure if isinstance(root, Allocation) else root in self._arguments
        return _memory(root) if is_member else None

    def may_overlap(self, first: Buffer, second: Buffer) -> bool:
        if first._root is second._root:
            return max(first._extent.start, second._extent.start) < min(first._extent.stop, second._extent.stop)
        if not self.has_classes or (isinstance(first._root, Allocation) and isinstance(second._root, Allocation)):
            return False
        shared = self.class_of(first._root)
        return shared is not None and shared == self.class_of(second._root)


def _memory(root: Allocation | Placeholder) -> tuple[str, int | None]:
    if isinstance(root, Allocation):
        return "aliased", root.pool.owner
    return "aliased", None if root.host else root.device.index
