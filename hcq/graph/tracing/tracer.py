"""Running a function on stand-ins for its arguments, to learn the work that it issues."""

import functools
import gc
import math
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.nodes import MOST_DEPTH, TOO_DEEP, Body, Disjoint, Launch, Node
from hcq.api.staging import as_bytes, host_bytes
from hcq.api.symbol import Symbol, is_a, unwrap
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr, Slot
from hcq.errors import UsageError
from hcq.graph.tracing import kept_copies
from hcq.graph.tracing.arguments import Flat, Token, compares_by_identity, form_of, to_number
from hcq.graph.tracing.call import SymbolicCall
from hcq.graph.tracing.containers import map_leaves
from hcq.graph.tracing.dynamic import require_fit
from hcq.graph.tracing.escapes import find_stand_ins
from hcq.graph.tracing.identity import Answer, Asked, Identities
from hcq.graph.tracing.pointers import Pointers
from hcq.graph.tracing.trace import RECEIVER, GraphParameter, Trace
from hcq.graph.tracing.watching.hook import call_watched
from hcq.native import core
from hcq.runtime.allocator import ALIGNMENT
from hcq.runtime.executable import Linker, slot_value
from hcq.runtime.interruptions import is_finalizer, is_signal_handler
from hcq.runtime.runtime import Runtime, without_gpus

_IMMUTABLE = int, float, bytes, type(None), Symbol
_NO_VALUE = object()


class Tracer:
    """The capture of one call. Afterwards it tells what the trace depends on, beside the call's tokens."""

    def __init__(
        self, name: str, *, follows_numpy: bool = False, assumes_alignment: bool = False, watches: bool = False
    ) -> None:
        """With `assumes_alignment`, kernels may be compiled for buffers that are aligned as this call's are.

        It `watches` a function of the user's, which may ask `is`, `id` or `type` of its arguments.
        """
        self.trace = Trace(name)
        self.follows_numpy = follows_numpy
        self.is_running = False
        self.has_told_types = False
        self.refusal: str | None = None
        self.closure = self.trace.closure
        self.asked_values = False
        self.asked: dict[int, Asked] = {}  # by place, the arguments that the function has hashed or taken the id of
        self.answers: dict[Answer, object] = {}
        self.compares_buffers = False
        self.copies: set[int] = set()  # the ids of the containers that the function was given, in case it keeps one
        self.stand_ins: list[Any] = []  # while the function runs, what it was given for each token
        self._most_alignment = ALIGNMENT if assumes_alignment else 1
        self._watches = watches
        self._asked_types = False
        self._asked_buffers: set[int] = set()
        self._flat = Flat([], [], [])
        self._watchers: list[weakref.ref[Any]] = []
        self._snapshots: core.Domain | None = None  # they never change, so one domain serves them all
        self._pointers: Pointers | None = None
        self._receiver: object = RECEIVER
        self._began_in_collection = core.in_collection()
        self._precedents: dict[Hashable, tuple[object, ...]] = {}
        self._ordinary: dict[int, object] = {}  # the code that the function has been seen to call, by its id
        self._bodies: list[list[View]] = []  # for each that is being recorded: what it has allocated
        self.recorder = self._new_recorder()

    def run(self, function: Callable[..., Any], flat: Flat) -> Trace:
        """Only once."""
        work.refuse_in_capture("hcq.capture")
        interrupted, trace = work.current.capture, self.trace
        self._flat = flat
        if core.note_collection not in gc.callbacks:
            gc.callbacks.append(core.note_collection)
        try:
            work.current.capture, self.is_running = self, True
            core.divert(self.recorder)
            for token, example, name in zip(*flat, strict=True):
                trace.parameters.append(self._parameter(token, example, name))
            self._call(function)
        finally:
            work.current.capture, self.is_running = interrupted, False
            core.divert(interrupted.recorder if interrupted else None)
            # A stand-in that the function keeps refers to this tracer, which must not keep all else alive.
            self.trace, self._flat = Trace(trace.name), Flat([], [], [])
            self._receiver = self._pointers = None
            self.stand_ins, self.closure, self._precedents = [], [], {}
            self.recorder = self._new_recorder()
        for index, (token, name, value) in enumerate(trace.parameters):
            if id(flat.values[index]) in self._asked_buffers:
                self.asked.setdefault(index, weakref.ref(flat.values[index]))
            if token.is_number:
                form = form_of(flat.values[index]) if self._asked_types else None
                trace.parameters[index] = GraphParameter(token._replace(form=form), name, value)
        return trace

    def kept(self) -> list[weakref.ref[Any]]:
        """The stand-ins and copies that something still refers to. The trace itself holds none."""
        kept_copies.sweep()
        return [watcher for watcher in self._watchers if watcher() is not None]

    def add(self, node: Node) -> None:
        if (runtime := node.device._runtime) is not self.trace.runtime:
            self._join(node.device)
        if type(node) is Launch and node.program.may_hide_addresses:
            self._pointers = self._pointers or Pointers(runtime)
            node.pointees += self._pointers.of_launch(node)
        self.trace.nodes.append(node)

    def record_body(self, function: Callable[[], None]) -> Body:
        if len(self._bodies) == MOST_DEPTH:
            raise UsageError(TOO_DEEP)
        nodes, first = self.trace.nodes, len(self.trace.nodes)
        self._bodies.append(temporaries := list[View]())
        try:
            function()
            return Body(tuple(nodes[first:]), tuple(temporaries))
        finally:
            del nodes[first:], self._bodies[-1]
            for view in temporaries:
                view.root.freed = True

    def remember(self, node: Launch, configuration: tuple[Any, ...], args: tuple[Any, ...]) -> None:
        """For record.c. It holds buffers to the usual checks, and asks only about other values that it has not seen."""
        if self.trace.nodes and self.trace.nodes[-1] is node and core.is_plain_key(configuration):
            program = node.program
            given = tuple([each if type(each) in _IMMUTABLE else _NO_VALUE for each in args])
            check = None if program.may_hide_addresses else program.check_value
            precedent = node, given, program.modes, program.agent.bit, check
            if not node.pointees:
                self._precedents[id(program.executables), program.agent.device_id, configuration] = precedent

    def is_interrupted(self) -> bool:
        frame: FrameType | None = sys._getframe(3)  # the first that may be the user's
        base, ordinary = self.recorder.base, self._ordinary
        while frame is not base and frame is not None:
            if id(frame.f_code) not in ordinary:
                if is_finalizer(frame) or is_signal_handler(frame):
                    return True
                ordinary[id(frame.f_code)] = frame.f_code
            frame = frame.f_back
        return core.in_collection() and not self._began_in_collection

    def allocate(self, device: Device, nbytes: int, host: bool) -> View:
        self._join(device)
        view = Placeholder(device, nbytes, host).whole()
        if self._bodies:
            self._bodies[-1].append(view)
        return view

    def snapshot(self, device: Device, array: np.ndarray) -> View:
        runtime = self._join(device)
        self._snapshots = self._snapshots or core.Domain(runtime.context)
        allocation = runtime.allocate(device._agent, array.nbytes, host=True, own=True, domain=self._snapshots)
        self.trace.snapshots.add(allocation)
        view = View(device, allocation, array.shape, array.dtype)
        host_bytes(view)[:] = as_bytes(array)
        return view

    def check(self, condition: Expr) -> None:
        self.trace.checks.append(condition)

    def require_disjoint(self, pair: Disjoint) -> None:
        self.trace.disjoint.append(pair)

    def track(self, stand_in: object) -> None:
        self._watchers.append(weakref.ref(stand_in))

    def ask_types(self) -> None:
        self._asked_types = True

    def ask_values(self) -> None:
        self.ask_types()
        self.asked_values = True

    def evaluate(self, number: Expr) -> int | float:
        linker, values = Linker(without_gpus(), f"the capture of {self.trace.name}"), []
        with linker.binder():
            for index, (token, name, own) in enumerate(self.trace.parameters):
                if token.is_number:
                    linker.declare(core.REAL if own.is_float else core.INTEGER, own)
                    values.append(to_number(self._flat.values[index], token, name))
                for axis in token.dynamic_axes if token.form is None else ():
                    linker.declare(core.INTEGER, own.shape[axis])
                    values.append(self._flat.values[index].shape[axis])
            place = linker.slots.index(number)
        return slot_value(linker.link(core.ORDERED).compute(*values), place, is_float=number.is_float)

    def ask_identity(self, argument: Buffer) -> None:
        self._asked_buffers.add(id(argument))

    def _new_recorder(self) -> core.Recorder:
        return core.Recorder(self, self.trace.nodes, self.closure, self._precedents, self._ordinary)

    def _call(self, function: Callable[..., Any]) -> None:
        """In a frame of its own, whose stand-ins go when it ends."""
        call = SymbolicCall(self._flat, self.trace.parameters)
        self.stand_ins, self.copies = call.stand_ins, call.container_ids()
        result = self._watch(function, call) if self._watches else self._enter(function, call)
        self.trace.result = None if result is None else map_leaves(self._returned, result, self._receiver)
        if self.refusal:
            raise UsageError(self.refusal)
        call.refuse_changes()

    def _enter(self, function: Callable[..., Any], call: SymbolicCall) -> object:
        self.recorder.base = sys._getframe()
        return function(*call.args, **call.kwargs)

    def _watch(self, function: Callable[..., Any], call: SymbolicCall) -> object:
        identities = Identities(self, self._flat, self.stand_ins)
        records = {token.detail[0] for token in self._flat.tokens if token.kind == "record"}
        result = call_watched(functools.partial(self._enter, function, call), identities, records)
        self.answers, self.asked = identities.take_answers(), identities.asked
        self.compares_buffers = identities.compares_buffers
        for container in call.plain_containers():
            copy, kind = kept_copies.hold(container), type(container)
            # A tuple that is only kept, as a cache keeps its keys, is a value like a string.
            if id(container) in identities.compared or not issubclass(kind, Hashable) or compares_by_identity(kind):
                self.track(copy)
        return result

    def _parameter(self, token: Token, example: Any, name: str) -> GraphParameter:
        value = example
        if token.is_container:
            value = list(token.detail[1]) if token.kind == "record" else []
        elif token.kind == "buffer" and token.form is not None:
            value = self.trace.parameters[token.form].value
            require_fit(value.shape, token.largest.shape, token.dynamic_axes, name)  # its bounds may be others
        elif token.kind == "buffer":
            self._join(example.device)
            alignment = math.gcd(example._view.address, self._most_alignment) if self._most_alignment > 1 else 1
            nbytes = token.largest.nbytes
            root = Placeholder(example.device, nbytes, example.host, is_argument=True, alignment=alignment)
            shape = token.detail.symbolic_shape(name) if token.dynamic_axes else example.shape
            value = View(example.device, root, shape, example.dtype, 0, range(nbytes))
        elif token.is_number:
            numpy_type = type(example) if isinstance(example, np.generic) else None
            value = Slot(name, is_float=token.kind == "float", numpy_type=numpy_type)
        elif token.kind == "receiver":
            self._receiver = example
        return GraphParameter(token, name, value)

    def _returned(self, leaf: Any) -> Any:
        if leaf is self._receiver:
            return RECEIVER
        if is_a(leaf, Symbol):
            return unwrap(leaf)
        if type(leaf) is Buffer:
            view = leaf._check("a returned buffer", strided=True)
            self._join(view.device)
            return leaf if view.is_concrete else view
        if find_stand_ins(leaf):
            raise UsageError(
                f"{self.trace.name} returns buffers or numbers inside a {type(leaf).__name__}, which a graph "
                "cannot make anew for each call; use lists, tuples, dicts or dataclasses"
            )
        if isinstance(leaf, Iterator | AsyncIterator | Awaitable):
            raise UsageError(
                f"{self.trace.name} returns a {type(leaf).__name__}, which would do its work after the capture; "
                "return a list"
            )
        return leaf

    def _join(self, device: Device) -> Runtime:
        runtime = self.trace.runtime = self.trace.runtime or device._runtime
        if runtime is not device._runtime:
            raise UsageError("one graph cannot use the devices of two hcq.open() calls")
        self.recorder.context = runtime.context
        return runtime
