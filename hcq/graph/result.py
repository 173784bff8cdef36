"""Building what a captured function returned, for one call's arguments and fresh outputs."""

import struct
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from hcq.api.buffer import Buffer, Placeholder, signature_of
from hcq.encoding.expression import Expr
from hcq.graph.encode import declare_arguments, whole
from hcq.graph.tracing.containers import leaves, map_leaves, members, rebuild
from hcq.graph.tracing.substitute import Substitution
from hcq.graph.tracing.trace import RECEIVER, GraphParameter, Trace
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import Executable, Linker, slot_values
from hcq.runtime.runtime import Runtime
from hcq.runtime.spares import Spares

_SLOT_BYTES = 16

Path = tuple[Hashable, ...]


class Part(NamedTuple):
    """One node of a result that the native core builds; core.h has the kinds."""

    kind: int
    detail: object
    number: int = 0
    placeholder: object = None
    offset: int = 0
    nbytes: int = 0
    signature: bytes = b""


class Result:
    def __init__(self, runtime: Runtime, trace: Trace, used: Container[object]) -> None:
        """`used` has the roots of the buffers that some node reads or writes."""
        self._tree = trace.result
        self._outputs = trace.outputs
        self._places: dict[object, int] = {root: index for index, root in enumerate(self._outputs)}
        returned = [leaf for _, leaf in leaves(trace.result)]
        buffers = [leaf for leaf in returned if isinstance(leaf, Buffer)]
        roots = {buffer._root for buffer in buffers}
        self._arguments = [
            (parameter.value, path)
            for parameter, path in zip(trace.parameters, _paths(trace.parameters), strict=True)
            if parameter.token.kind == "buffer" and parameter.value._root in roots
        ]
        parts = [*returned, *(part for buffer in buffers for part in (buffer._offset, *buffer.shape))]
        self._evaluator: Executable | None = None
        self._slots: dict[int, int] = {}
        if symbolic := [part for part in parts if isinstance(part, Expr)]:
            linker = Linker(runtime, f"the result of {trace.name}")
            with linker.binder():
                declare_arguments(linker, trace, {}, {})
                self._slots = {id(expr): linker.slots.index(expr) for expr in (*trace.checks, *symbolic)}
            self._evaluator = linker.link(core.ORDERED)

        self._budget, self._spares = runtime.spares, Spares()
        self.native: tuple[tuple[Part, ...], tuple[Part, ...], Spares] | None = None
        if not symbolic and self._is_plain(buffers, used):
            wholes = tuple(self._view(whole(root, root)) for root in self._outputs)
            self.native = tuple(self._describe(self._tree, dict(self._arguments))), wholes, self._spares

    def keep(self, outputs: Sequence[Buffer]) -> None:
        """Once the user has dropped these, the native core makes a later call's outputs of their memory."""
        if outputs and self.native:
            self._budget.keep(self._spares, tuple(output._allocation for output in outputs))

    def build(self, args: tuple[Any, ...], outputs: Sequence[Buffer]) -> Any:
        values = b""
        if self._evaluator:
            evaluated = self._evaluator.evaluate(args, outputs)
            if not isinstance(evaluated, bytes):
                raise self._evaluator.error(evaluated)
            values = evaluated

        def number(expr: Expr) -> int | float:
            start = _SLOT_BYTES * self._slots[id(expr)]
            packed = values[start : start + _SLOT_BYTES]
            return float(struct.unpack_from("<d", packed)[0]) if expr.is_float else slot_values(packed)[0]

        substitute = Substitution(number, dict(zip(self._outputs, outputs, strict=True)).__getitem__)
        for parameter, path in self._arguments:
            actual: Any = args
            for key in path:
                actual = actual[key]
            substitute.bind(parameter, actual)
        return map_leaves(lambda leaf: args[0] if leaf is RECEIVER else substitute(leaf), self._tree)

    def _is_plain(self, buffers: Sequence[Buffer], used: Container[object]) -> bool:
        """Whether the native core can build it: of whole arguments, the closure's buffers, and views of spares."""
        arguments = dict(self._arguments)
        made = [each for each in buffers if isinstance(each._root, Placeholder) and each not in arguments]
        if len(set(made)) < len(made):  # it would make two objects of one
            return False
        # Work on a spare may still be queued. A replay comes after that only if a node uses the output; and for host
        # memory that would be a wait which a new allocation does not have.
        return all(each._root in self._places and each._root in used and not each.host for each in made)

    def _describe(self, tree: Any, paths: dict[Buffer, Path]) -> Iterator[Part]:
        if (items := members(tree)) is not None:
            convert = list if type(tree) is list else partial(rebuild, tree, list(items))
            yield Part(core.CONTAINER, None if type(tree) is tuple else convert, len(items))
            for item in items.values():
                yield from self._describe(item, paths)
        elif tree is RECEIVER:
            yield Part(core.ARGUMENT, (0,))
        elif not isinstance(tree, Buffer) or isinstance(tree._root, Allocation):
            yield Part(core.FIXED, tree)
        else:
            yield Part(core.ARGUMENT, paths[tree]) if tree in paths else self._view(tree)

    def _view(self, buffer: Buffer) -> Part:
        root, signature = buffer._root, signature_of(buffer.device._agent.device_id, False, buffer.dtype, buffer.shape)
        return Part(core.VIEW, buffer, self._places[root], root, buffer._extent.start, buffer.nbytes, signature)


def _paths(parameters: Sequence[GraphParameter]) -> Iterator[Path]:
    """Where each parameter is among the native arguments."""
    pending: list[Path] = [()]
    for token, _, _ in parameters:
        yield (path := pending.pop())
        skipped = token.kind == "record"
        keys = token.detail[1] if token.is_plain_record else range(skipped, token.children + skipped)
        pending += [(*path, key) for key in reversed(keys)]
