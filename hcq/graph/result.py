"""Building what a captured function returned, for one call's arguments and fresh outputs."""

from collections.abc import Container, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from hcq.api.buffer import Buffer, signature_of
from hcq.api.view import BYTE, Placeholder, View
from hcq.encoding.expression import Expr
from hcq.graph.bindings import declare_arguments
from hcq.graph.tracing.containers import leaves, members, rebuild
from hcq.graph.tracing.substitute import Substitution
from hcq.graph.tracing.trace import RECEIVER, GraphParameter, Trace
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import Executable, Linker, slot_value
from hcq.runtime.runtime import Runtime
from hcq.runtime.spares import Spares

Path = tuple[Hashable, ...]


class Part(NamedTuple):
    """One node of a result that the native core builds; core.h has the kinds."""

    kind: int
    detail: object
    number: int = 0
    view: View | None = None
    placeholder: object = None
    offset: int = 0
    nbytes: int = 0
    signature: bytes = b""


class Result:
    def __init__(self, runtime: Runtime, trace: Trace, used: Container[object]) -> None:
        """`used` has the roots of the views that some node reads or writes."""
        self._tree = trace.result
        self._outputs = trace.outputs
        self._places: dict[object, int] = {root: index for index, root in enumerate(self._outputs)}
        returned = [leaf for _, leaf in leaves(trace.result)]
        views = [leaf for leaf in returned if type(leaf) is View]
        roots = {view.root for view in views}
        self._arguments = {
            parameter.value: path
            for parameter, path in zip(trace.parameters, _paths(trace.parameters), strict=True)
            if parameter.token.kind == "buffer" and parameter.value.root in roots
        }
        parts = [*returned, *(part for view in views for part in (view.offset, *view.shape))]
        self._evaluator: Executable | None = None
        self._slots: dict[int, int] = {}
        if symbolic := [part for part in parts if isinstance(part, Expr)]:
            linker = Linker(runtime, f"the result of {trace.name}")
            with linker.binder():
                declare_arguments(linker, trace, {}, {})
                self._slots = {id(expr): linker.slots.index(expr) for expr in (*trace.checks, *symbolic)}
            self._evaluator = linker.link(core.ORDERED)

        self._budget, self._spares = runtime.spares, Spares()
        self.native: tuple[tuple[Part, ...], tuple[int, ...], Spares] | None = None
        if not symbolic and self._is_plain(views, used):
            sizes = tuple(root.nbytes for root in self._outputs)
            self.native = tuple(self._describe(self._tree)), sizes, self._spares

    def keep(self, outputs: Sequence[Allocation]) -> None:
        """Once the user has dropped these, the native core makes a later call's outputs of their memory."""
        if outputs and self.native:
            self._budget.keep(self._spares, tuple(outputs))

    def build(self, args: tuple[Any, ...], spans: Sequence[core.Span], outputs: Sequence[Allocation]) -> Any:
        values = self._evaluator.compute(args, spans) if self._evaluator else b""

        def allocate(root: Placeholder) -> View:
            return View(root.device, outputs[self._places[root]], (root.nbytes,), BYTE)

        substitute = Substitution(
            lambda expr: slot_value(values, self._slots[id(expr)], is_float=expr.is_float), allocate
        )
        for parameter, path in self._arguments.items():
            argument: Any = args
            for key in path:
                argument = argument[key]
            substitute.bind(parameter, argument)
        return substitute.result(self._tree, args[0] if args else None)

    def _is_plain(self, views: Sequence[View], used: Container[object]) -> bool:
        """Whether the native core can build it: of whole arguments, the closure's buffers, and views of spares."""
        made = [each for each in views if each not in self._arguments]
        if len(set(made)) < len(made):  # it would make two objects of one
            return False
        # Work on a spare may still be queued. A replay comes after that only if a node uses the output; and for host
        # memory that would be a wait which a new allocation does not have.
        return all(each.root in self._places and each.root in used and not each.host for each in made)

    def _describe(self, tree: Any) -> Iterator[Part]:
        if (items := members(tree)) is not None:
            convert = list if type(tree) is list else partial(rebuild, tree, list(items))
            yield Part(core.CONTAINER, None if type(tree) is tuple else convert, len(items))
            for item in items.values():
                yield from self._describe(item)
        elif tree is RECEIVER:
            yield Part(core.ARGUMENT, (0,))
        elif type(tree) is not View:
            yield Part(core.FIXED, tree)
        elif tree in self._arguments:
            yield Part(core.ARGUMENT, self._arguments[tree])
        else:
            template, root = Buffer(tree), tree.root
            template._capture = None  # a signal handler may be building this graph in the middle of another capture
            place = self._places[root]
            yield Part(core.VIEW, template, place, tree, root, tree.extent.start, tree.nbytes, signature_of(tree))


def _paths(parameters: Sequence[GraphParameter]) -> Iterator[Path]:
    """Where each parameter is among the native arguments."""
    pending: list[Path] = [()]
    for token, _, _ in parameters:
        yield (path := pending.pop())
        skipped = 0 if token.kind == "sequence" else 1  # the token that stands before its items
        keys = token.detail[1] if token.is_plain_record else range(skipped, token.children + skipped)
        pending += [(*path, key) for key in reversed(keys)]
