"""Reading a graph file. Its nodes are issued into a capture, through the checks that a user's own calls get."""

import functools
import inspect
import os
import struct
from collections.abc import Sequence
from typing import Any

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.nodes import Argument, Body, Cond, Control, Fill, Launch, Node, WhileLoop
from hcq.api.tensor_map import TensorMap
from hcq.api.transfer import check_fill_strides, check_strided_ends
from hcq.api.view import View
from hcq.encoding.expression import Expr, Number, Operand, bounded, less, require
from hcq.errors import UsageError
from hcq.graph.control import check_bound, check_flag
from hcq.graph.graph import Graph
from hcq.graph.storage import envelope
from hcq.graph.storage.bodies import Nesting
from hcq.graph.storage.envelope import Envelope, check_limit
from hcq.graph.storage.files import PathLike, check_path
from hcq.graph.storage.launches import check_argument
from hcq.graph.storage.restore import Restored, checked_view
from hcq.graph.storage.values import decode_dtype, decode_operand, decode_shape, decode_value, expect, natural, pick
from hcq.graph.tracing.arguments import BufferSpec
from hcq.graph.tracing.containers import leaves, map_leaves
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.tracer import Tracer
from hcq.native import core

_OPERATIONS = {  # by their number of operands
    1: "identity require float_abs to_float to_integer to_float32 to_float16 to_bfloat16 "
    "round_float32 round_float16 round_bfloat16",
    2: "add sub mul floordiv mod truediv pow lshift rshift and or xor min max less "
    "float_add float_sub float_mul float_truediv float_floordiv float_mod float_pow float_less float_at_most",
    3: "where bounded",
}
_OPERANDS = {name: count for count, names in _OPERATIONS.items() for name in names.split()}
_MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError, struct.error)


def load(path: PathLike, devices: Device | Sequence[Device]) -> Any:
    """The graph that `graph.save` stored, or the dict that `hcq.save` did, with memory and variables of its own.

    `devices` has one GPU for each that the file uses, in order; or more, and then each keeps its index.
    """
    work.refuse_in_capture("hcq.load")
    name = check_path(path)
    listed = list(devices) if isinstance(devices, Sequence) else [devices]
    if not all(isinstance(device, Device) for device in listed):
        raise UsageError(f"hcq.load takes the devices that hcq.open returns, or some of them, not {devices!r}")
    try:
        # Opening a pipe would otherwise wait for a writer.
        with open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            return _read(Envelope(file), listed)
    except UsageError as error:
        raise UsageError(f"cannot load {name}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot load {name}: {error.strerror}") from None
    except _MALFORMED as error:
        raise UsageError(f"cannot load {name}: its manifest is not one that hcq writes ({error!r:.200})") from error


def _read(file: Envelope, devices: Sequence[Device]) -> Graph | dict[str, Graph | Buffer]:
    manifest, restored = file.manifest, Restored(file, devices)
    if "graphs" not in manifest:
        return _GraphReader(restored, manifest).graph()
    memory = restored.lasting(manifest["memory"])
    views = [checked_view(memory[expect(whole, int)], decode_operand, *rest) for whole, *rest in manifest["views"]]
    tables: dict[str, Sequence[Graph | Buffer]] = {
        "graph": [_GraphReader(restored, each).graph() for each in manifest["graphs"]],
        "buffer": list(map(restored.buffer, views)),
    }
    entries = {expect(name, str): pick(tables[kind], index) for name, kind, index in manifest["entries"]}
    if len(entries) < len(manifest["entries"]):
        raise ValueError("two entries have one name")
    return entries


class _GraphReader:
    def __init__(self, restored: Restored, manifest: Any) -> None:
        self._restored = restored
        self._manifest = expect(manifest, dict)
        self._tracer = Tracer(expect(manifest["name"], str))
        self._closure = restored.lasting(manifest["memory"])
        self._launchers = [each._replace(configs={}) for each in restored.launchers]  # numbers are this graph's own
        self._nesting = Nesting()
        self._numbers: list[Number] = []
        self._views: list[View] = []

    def graph(self) -> Graph:
        manifest = self._manifest
        dynamic = {name: dict(bounds) for name, bounds in manifest.get("dynamic", {}).items()}
        signature = Signature([_parameter(*row) for row in manifest["parameters"]], manifest["static"], None, dynamic)
        examples: dict[str, Any] = {"buffer": self._example}
        examples["tensor map"] = lambda row: TensorMap._from_fields(*(decode_value(each, examples) for each in row))
        arguments = [decode_value(each, examples) for each in manifest["arguments"]]
        flat = signature.flatten(arguments, decode_value(manifest["keywords"], examples))
        return Graph(self._tracer.run(self._issue, flat), signature)

    def _example(self, row: Any) -> BufferSpec:
        device, host, dtype, shape = row
        example = BufferSpec(
            pick(self._restored.devices, device), expect(host, bool), decode_dtype(dtype), decode_shape(shape)
        )
        check_limit(example.nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
        return example

    def _issue(self, /, *_: object, **__: object) -> Any:
        """The function that is captured. It finds its arguments among the trace's parameters."""
        manifest, parameters = self._manifest, self._tracer.trace.parameters
        inputs = self._tracer.trace.inputs
        for slot in inputs:
            if slot.numpy_type:
                slot.needs_numpy_type = True
                self._tracer.ask_types()
        for row in manifest["numbers"]:
            self._numbers.append(pick(inputs, row[1]) if row[0] == "input" else self._number(*row))
        for index in manifest["checks"]:
            work.check(self._integer(index))

        arguments = [parameter.value for parameter in parameters if parameter.token.kind == "buffer"]
        memory = [
            pick(arguments, row["argument"])
            if "argument" in row
            else self._closure.get(index) or self._restored.allocate(row, natural(row["nbytes"]))._view
            for index, row in enumerate(manifest["memory"])
        ]
        self._views = [checked_view(pick(memory, whole), self._operand, *rest) for whole, *rest in manifest["views"]]
        for first, second, message, or_equal in manifest["disjoint"]:
            views = self._contiguous(first), self._contiguous(second)
            work.require_disjoint(*views, expect(message, str), or_equal=expect(or_equal, bool))
        verbs: dict[str, Any] = {"launch": self._launch, "copy": self._copy, "fill": self._fill}
        verbs |= {"cond": self._cond, "while_loop": self._while_loop}
        for verb, *fields in manifest["nodes"]:
            verbs[verb](*fields)
        self._unfold_repeats(self._tracer.trace.nodes)
        self._nesting.nest(self._tracer.trace.nodes)
        result = self._value(manifest["result"], strided=True)
        if any(type(leaf) is View and leaf.root in self._nesting.local for _, leaf in leaves(result)):
            raise ValueError("a body's temporary is returned")
        buffer_of = functools.cache(self._restored.buffer)
        return map_leaves(lambda leaf: buffer_of(leaf) if type(leaf) is View else leaf, result)

    def _value(self, encoded: Any, *, strided: bool = False) -> Any:
        view = functools.partial(pick, self._views) if strided else self._contiguous
        return decode_value(encoded, {"view": view, "number": lambda index: pick(self._numbers, index)})

    def _operand(self, encoded: Any) -> Operand:
        return decode_operand(encoded if type(encoded) is int else self._value(encoded))

    def _contiguous(self, index: Any) -> View:
        if (view := pick(self._views, index)).strides:
            raise ValueError("only a copy, a fill or the result takes a strided view")
        return view

    def _number(self, op: str, *fields: Any) -> Number:
        if op == "constant":
            (value,) = (decode_value(field, {}) for field in fields)
            return value if type(value) is float else decode_operand(value)
        is_float, what, *operands = fields
        if len(operands) != _OPERANDS[op]:
            raise ValueError(f"{op} has {len(operands)} operands")
        numbers = (pick(self._numbers, index) for index in operands)
        return Expr(op, *numbers, is_float=expect(is_float, bool), what=expect(what, str))

    def _integer(self, index: Any) -> Operand:
        return decode_operand(pick(self._numbers, index))

    def _launch(self, kernel: Any, sizes: Any, encoded: Any) -> None:
        device, program, configs = pick(self._launchers, kernel)
        if (config := configs.get(key := tuple(sizes))) is None:
            *grid_and_block, shared = map(self._integer, sizes)
            config = configs[key] = program.check_config(grid_and_block[:3], grid_and_block[3:], shared)
        if len(encoded) != len(program.parameters):
            raise ValueError(f"{program.name} has the wrong arguments")
        arguments = [check_argument(device, program, at, self._value(value)) for at, value in enumerate(encoded)]
        self._tracer.add(Launch(device, program, config, tuple(arguments)))

    def _unfold_repeats(self, nodes: list[Node]) -> None:
        repeats = self._manifest.get("repeats", [])
        by_place: list[Any] = [None] * (len(nodes) + sum(len(places) for _, places, _ in repeats))
        for index, places, columns in repeats:
            first: Launch = expect(pick(nodes, index), Launch)
            arguments = [self._column(first, position, each, len(places)) for position, each in enumerate(columns)]
            if len(arguments) != len(first.arguments) or any(len(each) != len(places) for each in arguments):
                raise ValueError(f"{first.name} has the wrong arguments")
            core.repeat_launch(first, arguments, places, by_place)
        for place, node in zip([at for at, taken in enumerate(by_place) if taken is None], nodes, strict=True):
            by_place[place] = node
        nodes[:] = by_place

    def _column(self, first: Launch, position: int, indices: Any, length: int) -> list[Argument]:
        """One argument of each launch that repeats `first`."""
        if not indices:
            return [first.arguments[position]] * length
        views = {
            index: check_argument(first.device, first.program, position, self._contiguous(index))
            for index in set(indices)
        }
        return list(map(views.__getitem__, indices))

    def _copy(self, dest: Any, src: Any) -> None:
        to, source = self._destination(dest), pick(self._views, src)
        if to.strides or source.strides:
            check_strided_ends(to, source)
        work.copy(to, source)

    def _fill(self, dest: Any, pattern: Any, itemsize: Any) -> None:
        view = self._destination(dest)
        if expect(itemsize, int) not in (1, 2, 4, 8):
            raise ValueError(f"a fill has elements of {itemsize} bytes")
        checked = bounded(self._integer(pattern), 0, (1 << 8 * itemsize) - 1, "the pattern of a fill")
        unbroken = view.dtype.itemsize if view.strides else view.nbytes
        work.check(require(less(unbroken % itemsize, 1), "a fill ends within an element"))
        check_fill_strides(view, itemsize)
        work.check(checked)
        work.submit(Fill(view, self._integer(pattern), itemsize))

    def _cond(self, flag: Any, then: Any, otherwise: Any) -> None:
        self._add_control(Cond(self._flag(flag), self._body(then), self._body(otherwise)), then, otherwise)

    def _while_loop(self, flag: Any, body: Any, at_most: Any) -> None:
        self._add_control(WhileLoop(self._flag(flag), self._body(body), check_bound(at_most)), body)

    def _flag(self, index: Any) -> View:
        return check_flag(Buffer(pick(self._views, index)))

    def _body(self, row: Any) -> Body:
        """As yet without its nodes."""
        return Body((), tuple(map(self._contiguous, row[1])))

    def _add_control(self, node: Control, *bodies: Any) -> None:
        self._nesting.add(node, [natural(length) for length, _ in bodies])
        self._tracer.add(node)

    def _destination(self, index: Any) -> View:
        view = pick(self._views, index)
        self._restored.totals.add_moved(view.max_nbytes)
        return view


def _parameter(name: Any, kind: Any, has_default: Any) -> inspect.Parameter:
    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    return inspect.Parameter(name, kinds[kind], default=None if has_default else inspect.Parameter.empty)
