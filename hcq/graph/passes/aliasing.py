"""Which of a graph's buffers may be the same bytes, for one pattern of overlap among its arguments."""

from collections.abc import Hashable

from hcq.api.lattice import share_bytes
from hcq.api.view import Root, View
from hcq.graph.tracing.trace import Trace
from hcq.runtime.allocator import Allocation

_OVERLAPS_CLOSURE = 2  # as in replay.c


class Aliasing:
    """The pattern tells only which arguments overlap something, not where, so one schedule serves all offsets.

    Those in one device's memory, or in the host's, form a class whose members all count as the same bytes.
    """

    def __init__(self, trace: Trace, overlaps: bytes = b"") -> None:
        """`overlaps` has a byte of flags for each buffer argument."""
        roots = [parameter.value.root for parameter in trace.buffers]
        flagged = [(root, flags) for root, flags in zip(roots, overlaps, strict=False) if flags]
        self._arguments = {root for root, _ in flagged}
        self.has_classes = bool(flagged)
        self._with_closure = {_memory(root) for root, flags in flagged if flags & _OVERLAPS_CLOSURE}

    def class_of(self, root: Root) -> Hashable | None:
        if not self.has_classes:
            return None
        is_member = _memory(root) in self._with_closure if isinstance(root, Allocation) else root in self._arguments
        return _memory(root) if is_member else None

    def may_overlap(self, first: View, second: View) -> bool:
        if first.root is second.root:
            if max(first.extent.start, second.extent.start) >= min(first.extent.stop, second.extent.stop):
                return False
            is_exact = (first.strides or second.strides) and first.is_constant and second.is_constant
            return not is_exact or share_bytes(first, second, first.extent.start, second.extent.start)
        if not self.has_classes or (isinstance(first.root, Allocation) and isinstance(second.root, Allocation)):
            return False
        shared = self.class_of(first.root)
        return shared is not None and shared == self.class_of(second.root)


def _memory(root: Root) -> tuple[str, int | None]:
    if isinstance(root, Allocation):
        return "aliased", root.owner
    return "aliased", None if root.host else root.device.index
