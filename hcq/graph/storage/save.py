"""Writing a trace to a file, with its kernels and the present contents of its closure."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, assert_never

import numpy as np

from hcq.api import compiler
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.modules import image_in
from hcq.api.nodes import Argument, Copy, Fill, Launch, Node
from hcq.api.program import KernelParameter, Program
from hcq.api.staging import download
from hcq.api.tensor_map import TensorMap
from hcq.api.view import BYTE, Placeholder, Root, View
from hcq.encoding.expression import Expr, Number, unvisited
from hcq.errors import UsageError
from hcq.graph.storage import envelope
from hcq.graph.storage.envelope import check_limit
from hcq.graph.storage.files import PathLike, replacing
from hcq.graph.storage.values import encode_dtype, encode_value
from hcq.graph.tracing.arguments import Keywords, number_kind
from hcq.graph.tracing.pointers import Pointers
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.trace import GraphParameter, Trace
from hcq.runtime.allocator import Allocation


def save(trace: Trace, signature: Signature, path: PathLike) -> None:
    check_limit(len(trace.nodes), envelope.MAX_NODES, "nodes")
    moved = sum(node.dest.max_nbytes for node in trace.nodes if not isinstance(node, Launch))
    check_limit(moved, envelope.MAX_MOVED_BYTES, "bytes of copies and fills")
    if pointing := [index for index, node in enumerate(trace.nodes) if isinstance(node, Launch) and node.pointees]:
        raise UsageError(
            f"node {pointing[0]} is given a buffer's address as a number or in a struct, which would "
            "be wrong after loading; pass the buffer itself"
        )
    with replacing(path) as file:
        writer = _Writer(trace)
        manifest = writer.manifest(signature)
        envelope.write_envelope(file, manifest, writer.data_bytes, writer.data())


class _Table:
    """Numbers things in the order of their first mention."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self.indices: dict[Hashable, int] = {}

    def index(self, key: Hashable, make_row: Callable[[], Any]) -> int:
        if key not in self.indices:
            self.rows.append(make_row())
            self.indices[key] = len(self.rows) - 1
        return self.indices[key]


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self.data_bytes = 0
        self._trace = trace
        self._data: list[bytes | View] = []
        self._devices, self._memory, self._views = _Table(), _Table(), _Table()
        self._binaries, self._modules, self._kernels, self._numbers = _Table(), _Table(), _Table(), _Table()
        self._number_of: dict[int, int] = {}  # by the id of an expression
        self._derived: list[Number] = []  # made here, and kept so that their ids stay their own
        for position, parameter in enumerate(trace.buffers):
            self._memory.indices[parameter.value.root] = position
            self._memory.rows.append({"argument": position})
        for position, parameter in enumerate(trace.numbers):
            self._number_of[id(parameter.value)] = self._row("input", position)

    def manifest(self, signature: Signature) -> dict[str, Any]:
        trace = self._trace
        parameters = iter(trace.parameters[1:])
        arguments = [self._parameter(parameters) for _ in range(trace.parameters[0].token.children)]
        has_keywords = any(
            each.token.kind == "record" and each.token.detail[0] is Keywords for each in trace.parameters
        )
        # A number is static without having been named if the function tests its type.
        constants = {each.name for each in trace.parameters if each.token.kind == "static" and number_kind(each.value)}
        return {
            "name": trace.name,
            "parameters": [[each.name, each.kind.name, each.default is None] for each in signature.parameters],
            "static": sorted(signature.static | (constants & {each.name for each in signature.parameters})),
            "keywords": arguments.pop() if has_keywords else {"dict": []},
            "arguments": arguments,
            **_fold_repeats(map(self._node, trace.nodes)),
            "checks": list(dict.fromkeys(map(self._number, trace.checks))),
            "disjoint": [[self._view(first), self._view(second), *rest] for first, second, *rest in trace.disjoint],
            "result": encode_value(trace.result, self._symbol),
            "views": self._views.rows,
            "numbers": self._numbers.rows,
            "memory": self._memory.rows,
            "kernels": self._kernels.rows,
            "modules": self._modules.rows,
            "binaries": self._binaries.rows,
            "devices": self._devices.rows,
        }

    def data(self) -> Iterator[bytes]:
        for content in self._data:
            if isinstance(content, bytes):
                yield content
            else:
                for start in range(0, content.nbytes, envelope.CHUNK_BYTES):
                    yield download(content.piece(start, envelope.CHUNK_BYTES)).tobytes()

    def _store(self, content: bytes | View) -> list[int]:
        self._data.append(content)
        nbytes = len(content) if isinstance(content, bytes) else content.nbytes
        self.data_bytes += nbytes
        return [self.data_bytes - nbytes, nbytes]

    def _parameter(self, parameters: Iterator[GraphParameter]) -> Any:
        token, name, value = next(parameters)
        match token.kind:
            case "struct":
                return encode_value(token.detail.join([0 for _ in itertools.islice(parameters, token.children)]))
            case "sequence":
                return {
                    "tuple" if token.form is tuple else "list": [
                        self._parameter(parameters) for _ in range(token.children)
                    ]
                }
            case "record" if token.detail[0] is TensorMap:
                return {"tensor map": [self._parameter(parameters) for _ in range(token.children)]}
            case "record" if issubclass(token.detail[0], list | tuple):
                return {"list": [self._parameter(parameters) for _ in range(token.children)]}
            case "record":
                return {"dict": [[encode_value(key), self._parameter(parameters)] for key in token.detail[1]]}
            case "buffer":
                check_limit(value.nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
                return {"buffer": [self._device(value.device), value.host, encode_dtype(value.dtype), value.shape]}
            case "int" | "float":
                return encode_value(value.numpy_type(0) if value.needs_numpy_type else 0.0 if value.is_float else 0)
            case "receiver":
                raise UsageError(f"a graph file cannot hold {name}; capture the bound method, as in object.method")
        return encode_value(value)

    def _symbol(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, Buffer | View):
            return {"view": self._view(value._view if isinstance(value, Buffer) else value)}
        return {"number": self._number(value)} if isinstance(value, Expr) else None

    def _node(self, node: Node) -> list[Any]:
        match node:
            case Launch(config=config):
                kernel = self._kernels.index(node.program, lambda: self._kernel(node.device, node.program))
                sizes = [self._number(each) for each in (*config.grid, *config.block, config.shared)]
                return ["launch", kernel, sizes, list(map(self._argument, node.program.parameters, node.arguments))]
            case Copy():
                return ["copy", self._view(node.dest), self._view(node.src)]
            case Fill():
                return ["fill", self._view(node.dest), self._number(node.pattern), node.itemsize]
            case _:
                assert_never(node)

    def _argument(self, parameter: KernelParameter, value: Argument) -> Any:
        return None if parameter.is_pointer and isinstance(value, int) else encode_value(value, self._symbol)

    def _device(self, device: Device) -> int:
        return self._devices.index(device, lambda: {"index": device.index, "arch": device.arch})

    def _kernel(self, device: Device, program: Program) -> dict[str, Any]:
        variant = program.variant
        return {
            "module": self._module(device, program.memory, f"a __device__ variable of {program.name}"),
            "name": variant.name,
            "symbol": variant.code.name,
            "multiples": variant.multiples,
            "hidden": variant.trailing_zeros,
            "cluster": variant.grouping.cluster or None,
            "cooperative": variant.grouping.cooperative,
            "indirect": program.is_indirect,
            "types": variant.types and [[each.kind, each.size, each.const] for each in variant.types],
        }

    def _module(self, device: Device, memory: Allocation, what: str) -> int:
        binary = device._modules.binaries[memory]

        def row() -> dict[str, Any]:
            return {
                "device": self._device(device),
                "binary": self._binaries.index(binary, lambda: self._store(binary)),
                "changes": self._store(_changed_globals(device, memory, what)),
            }

        return self._modules.index(memory, row)

    def _view(self, view: View) -> int:
        root, offset, extent = view.root, view.offset, view.extent
        if image := _image(view.device, root):  # which will start elsewhere in its next allocation
            start = image.extent.start
            offset, extent = offset - start, range(extent.start - start, extent.stop - start)
            self._derived.append(offset)
        row = [
            self._memory.index(root, lambda: self._allocation(view.device, root)),
            encode_dtype(view.dtype),
            [self._operand(length) for length in view.shape],
            self._operand(offset),
            [extent.start, extent.stop],
        ]
        return self._views.index(repr(row), lambda: row)

    def _allocation(self, device: Device, root: Root) -> dict[str, Any]:
        check_limit(root.nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
        row: dict[str, Any] = {"device": self._device(device), "host": root.host}
        if isinstance(root, Placeholder):
            return row | {"nbytes": root.nbytes}
        if _image(device, root):
            return {"module": self._module(device, root, f"a variable in the closure of {self._trace.name}")}
        whole = Buffer(View(device, root, (root.nbytes,), BYTE))._check(
            f"a buffer of {root.nbytes:,} bytes in the closure of {self._trace.name}"
        )
        return row | {"contents": self._store(whole)}

    def _operand(self, value: Number) -> Any:
        return encode_value(value, self._symbol)

    def _number(self, value: Number) -> int:
        if not isinstance(value, Expr):
            encoded = encode_value(value + 0)  # a bool counts as an integer
            return self._numbers.index(repr(encoded), lambda: ["constant", encoded])
        known = self._number_of
        for node in unvisited(value, known):
            known[id(node)] = self._row(node.op, node.is_float, node.what, *map(self._number, node.operands))
        return known[id(value)]

    def _row(self, *row: Hashable) -> int:
        return self._numbers.index(row, lambda: row)


def _fold_repeats(rows: Iterable[list[Any]]) -> dict[str, list[Any]]:
    """Launches that differ from an earlier one only in their views are stored as columns, which are quick to read.

    A row of repeats has that node's index among those stored whole, their places in the graph, and by parameter the
    view that each is given; no column for a parameter that takes none.
    """
    nodes: list[Any] = []
    repeats: dict[str, list[Any]] = {}
    for place, row in enumerate(rows):
        if row[0] == "launch":
            views = [each.get("view") if type(each) is dict else None for each in row[3]]
            form = repr([row[:3], [each if view is None else ... for each, view in zip(row[3], views, strict=True)]])
            if form in repeats:
                _, places, columns = repeats[form]
                places.append(place)
                for column, view in zip(columns, views, strict=True):
                    column += [] if view is None else [view]
                continue
            repeats[form] = [len(nodes), [], [[] for _ in views]]
        nodes.append(row)
    return {"nodes": nodes, "repeats": [row for row in repeats.values() if row[1]]}


def _image(device: Device, root: Root) -> View | None:
    """If the root holds a module."""
    if isinstance(root, Allocation) and (binary := device._modules.binaries.get(root)):
        return image_in(device, root, compiler.parse(binary))
    return None


def _changed_globals(device: Device, memory: Allocation, what: str) -> bytes:
    """The 64-bit words of the module that differ from a fresh upload, each behind its index.

    The others, among them all that hold the module's own addresses, come from the binary when it is loaded.
    """
    module = compiler.parse(device._modules.binaries[memory])
    if not module.has_data:
        return b""
    image = image_in(device, memory, module).reinterpret((module.nbytes // 8,), np.dtype(np.uint64))
    words = download(image)
    (changed,) = np.nonzero(words != np.frombuffer(device._modules.relocated(module, image), np.uint64))
    if any(map(Pointers(device._runtime).find, words[changed].tolist())):
        raise UsageError(f"{what} holds a buffer's address, which would be wrong after loading")
    return np.stack([changed.astype(np.uint64), words[changed]], axis=1).tobytes()
