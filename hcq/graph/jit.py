"""Capturing on first use, and again for each new signature."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, overload

from hcq.api import work
from hcq.errors import OutOfMemoryError, UsageError
from hcq.graph.graph import Graph, name_of
from hcq.graph.tracing.arguments import Flat, Signature, Token
from hcq.graph.tracing.trace import Trace, Tracer
from hcq.native import core
from hcq.runtime.allocator import Pool

MAX_GRAPHS = 64  # for one function; beyond that the one used longest ago is dropped


@overload
def jit(function: Callable[..., Any], /, *, static: str | Iterable[str] = ()) -> "Jit": ...
@overload
def jit(*, static: str | Iterable[str] = ()) -> Callable[[Callable[..., Any]], "Jit"]: ...
def jit(function: Callable[..., Any] | None = None, /, *, static: str | Iterable[str] = ()) -> Any:
    """Replay a function as a graph. The arguments named in `static` keep their values during the capture."""
    names = [static] if isinstance(static, str) else list(static) if isinstance(static, Iterable) else [static]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'static takes the names of parameters, such as ("k",), not {static!r}')
    return functools.partial(jit, static=names) if function is None else Jit(function, names)


class Jit(core.Jit):
    def __init__(self, function: Callable[..., Any], static: Iterable[str]) -> None:
        self._signature = Signature.of(function, list(static))
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._graphs: dict[tuple[Token, ...], Graph] = {}
        self._on_probation: dict[tuple[Token, ...], Graph] = {}  # ran once, and left a temporary with the user
        self._replays = ()
        self._names = self._signature.names

    def __repr__(self) -> str:
        return f"<jit of {name_of(self._function)}: {len(self._graphs)} graphs>"

    def __set_name__(self, owner: type, name: str) -> None:
        self._signature.owners += (owner,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if work.current.recorder is not None:
            return self._function(*args, **kwargs or {})
        flat = self._signature.flatten(args, kwargs)
        key = tuple(flat.tokens)
        graph = self._graphs.get(key)
        if graph is None or not graph._runtime.context.usable or not graph._takes_numpy_types(flat):
            graph, keeps_state = self._capture(flat, key)
            if keeps_state and self._on_probation.pop(key, None) is None:
                # State made on first use would be made anew at every replay. Capturing once more refuses its use.
                self._on_probation = dict(list(self._on_probation.items())[-MAX_GRAPHS:]) | {key: graph}
                return graph._call(args, kwargs)
        self._calls = graph._used_at = self._calls + 1
        if self._graphs.get(key) is not graph:
            self._graphs[key] = graph
            for oldest, _ in self._by_last_use()[:-MAX_GRAPHS]:
                self._graphs.pop(oldest, None)
            self._refresh()
        return graph._call(args, kwargs)

    def _capture(self, flat: Flat, key: tuple[Token, ...]) -> tuple[Graph, bool]:
        """Also tells whether the function has kept a buffer that it allocated."""
        tracer = Tracer(name_of(self._function))
        trace = tracer.run(self._function, flat)
        keeps_state = tracer.has_leaked_a_temporary()
        graph = self._build(trace)
        graph._runtime.dependents.add(self)
        graph._runtime.caches.add(self)
        if len(key) > 1 and key[1].kind == "receiver":
            self._follow(flat.values[1], graph, key)
        return graph, keeps_state

    def _build(self, trace: Trace) -> Graph:
        """The graph used last, which `_evict` spares, makes way for its successor."""
        while True:
            try:
                return Graph(trace, self._signature)
            except OutOfMemoryError:
                oldest = next((key for key, graph in self._by_last_use() if graph._heaps), None)
                if oldest is None:
                    raise
            self._drop(oldest)

    def _evict(self, pool: Pool) -> bool:
        for key, graph in self._by_last_use()[:-1]:
            if any(heap.pool is pool for heap in graph._heaps.values()):
                self._drop(key)
                return True
        return False

    def _by_last_use(self) -> list[tuple[tuple[Token, ...], Graph]]:
        return sorted(self._graphs.items(), key=lambda item: item[1]._used_at)

    def _follow(self, instance: object, graph: Graph, key: tuple[Token, ...]) -> None:
        """Drop a method's graph with its object, before another can get the same id, and do not keep it alive."""
        drop = weakref.WeakMethod(self._drop)
        try:
            watcher = weakref.ref(instance, lambda _: (method := drop()) and method(key))
        except TypeError:  # its class has no weak references, so the graph keeps it
            return
        graph._trace.parameters[1] = graph._trace.parameters[1]._replace(value=watcher)

    def _drop(self, key: tuple[Token, ...]) -> None:
        self._graphs.pop(key, None)
        self._on_probation.pop(key, None)
        self._refresh()

    def _forget(self, device_id: int) -> None:
        for key, graph in [*self._graphs.items(), *self._on_probation.items()]:
            if any(agent.device_id == device_id for agent in graph._runtime.agents):
                self._drop(key)

    def _refresh(self) -> None:
        self._replays = tuple(self._graphs.values())
