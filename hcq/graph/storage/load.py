"""Reading a graph file. Its nodes are issued into a capture, through the checks that a user's own calls get."""

import functools
import inspect
import itertools
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from hcq.api import compiler, work
from hcq.api.binaries import MAX_BINARY_BYTES
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.grouping import check_grouping
from hcq.api.indirect import IndirectProgram
from hcq.api.nodes import Argument, Fill, Launch, Node
from hcq.api.program import Program, Variant
from hcq.api.staging import upload_internal
from hcq.api.tensor_map import TensorMap
from hcq.api.view import View
from hcq.compiler.signature import Kind, ParameterType
from hcq.encoding.expression import Expr, Number, Operand, bounded, less, require, same, where
from hcq.errors import UsageError
from hcq.graph.graph import Graph
from hcq.graph.storage import envelope
from hcq.graph.storage.envelope import Envelope, check_limit
from hcq.graph.storage.files import PathLike, check_path
from hcq.graph.storage.values import decode_dtype, decode_value, expect, natural, pick
from hcq.graph.tracing.arguments import BufferSpec
from hcq.graph.tracing.containers import map_leaves
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.tracer import Tracer
from hcq.hal.backend import LaunchConfig

_OPERATIONS = {  # by their number of operands
    1: "identity require float_abs to_float to_integer to_float32 to_float16 to_bfloat16 "
    "round_float32 round_float16 round_bfloat16",
    2: "add sub mul floordiv mod truediv pow lshift rshift and or xor min max less "
    "float_add float_sub float_mul float_truediv float_floordiv float_mod float_pow float_less float_at_most",
    3: "where bounded",
}
_OPERANDS = {name: count for count, names in _OPERATIONS.items() for name in names.split()}
_MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError, struct.error)


def load(path: PathLike, devices: Device | Sequence[Device]) -> Graph:
    """Restore what `graph.save` stored. It gets its own closure buffers and `__device__` variables.

    `devices` has one GPU for each that the graph used, in order; or more, and then each keeps its index.
    """
    work.refuse_in_capture("hcq.load")
    name = check_path(path)
    listed = list(devices) if isinstance(devices, Sequence) else [devices]
    if not all(isinstance(device, Device) for device in listed):
        raise UsageError(f"hcq.load takes the devices that hcq.open returns, or some of them, not {devices!r}")
    try:
        # Opening a pipe would otherwise wait for a writer.
        with open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            return _Reader(Envelope(file), listed).graph()
    except UsageError as error:
        raise UsageError(f"cannot load {name}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot load {name}: {error.strerror}") from None
    except _MALFORMED as error:
        raise UsageError(f"cannot load {name}: its manifest is not one that hcq writes ({error!r:.200})") from error


class _Launcher(NamedTuple):
    device: Device
    program: Program
    configs: dict[tuple[Any, ...], LaunchConfig]  # that have passed, by their row


class _Reader:
    def __init__(self, file: Envelope, devices: Sequence[Device]) -> None:
        self._file = file
        self._manifest = manifest = expect(file.manifest, dict)
        self._repeats = manifest.get("repeats", [])
        self._length = len(manifest["nodes"]) + sum(len(places) for _, places, _ in self._repeats)
        check_limit(self._length, envelope.MAX_NODES, "nodes")
        self._devices = _assign(manifest["devices"], devices)
        self._tracer = Tracer(expect(manifest["name"], str))
        self._launchers: list[_Launcher] = []
        self._closure: dict[int, View] = {}
        self._numbers: list[Number] = []
        self._views: list[View] = []
        self._moved = 0

    def graph(self) -> Graph:
        manifest = self._manifest
        signature = Signature([_parameter(*row) for row in manifest["parameters"]], manifest["static"])
        examples: dict[str, Any] = {"buffer": self._example}
        examples["tensor map"] = lambda row: TensorMap._from_fields(*(decode_value(each, examples) for each in row))
        arguments = [decode_value(each, examples) for each in manifest["arguments"]]
        flat = signature.flatten(arguments, decode_value(manifest["keywords"], examples))
        modules = [self._module(row) for row in manifest["modules"]]
        self._launchers = [_launcher(row, *pick(modules, row["module"])) for row in manifest["kernels"]]
        self._closure = {index: self._upload(row) for index, row in enumerate(manifest["memory"]) if "contents" in row}
        for index, row in enumerate(manifest["memory"]):
            if "module" in row:
                _, _, self._closure[index] = pick(modules, row["module"])
        return Graph(self._tracer.run(self._issue, flat), signature)

    def _example(self, row: Any) -> BufferSpec:
        device, host, dtype, shape = row
        example = BufferSpec(pick(self._devices, device), expect(host, bool), decode_dtype(dtype), _shape(shape))
        check_limit(example.nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
        return example

    def _read(self, place: Any, limit: int) -> bytes:
        return b"".join(chunk for _, chunk in self._file.chunks(natural(place[0]), natural(place[1], limit)))

    def _module(self, row: Any) -> tuple[Device, bytes, View]:
        """Not shared with other users of the same binary, whose variables must keep their own values."""
        device = pick(self._devices, row["device"])
        binary = self._read(pick(self._manifest["binaries"], row["binary"]), MAX_BINARY_BYTES)
        module = compiler.parse(binary)
        if not module.runs_on(device.arch):
            raise UsageError(
                f"its kernels were compiled for {module.arch}, and cannot run on {device._agent}; "
                "give it GPUs like those it was saved on, or capture and save it on these"
            )
        changes = np.frombuffer(self._read(row["changes"], 2 * module.nbytes + 1), np.uint64).reshape(-1, 2)
        image = device._modules.allocate(binary, module)
        words = np.frombuffer(device._modules.relocated(module, image), np.uint64).copy()
        natural(int(changes[:, 0].max(initial=0)), len(words))
        words[changes[:, 0]] = changes[:, 1]
        upload_internal(image, words.tobytes())
        return device, binary, image

    def _allocate(self, row: Any, nbytes: int) -> Buffer:
        check_limit(nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
        return pick(self._devices, row["device"]).empty(nbytes, host=expect(row["host"], bool))

    def _upload(self, row: Any) -> View:
        start, nbytes = map(natural, row["contents"])
        buffer = self._allocate(row, nbytes)
        for offset, chunk in self._file.chunks(start, nbytes):
            buffer[offset : offset + len(chunk)].write(np.frombuffer(chunk, np.uint8))
        return buffer._view

    def _issue(self, /, *_: object, **__: object) -> Any:
        """The function that is captured. It finds its arguments among the trace's parameters."""
        manifest, parameters = self._manifest, self._tracer.trace.parameters
        inputs = [parameter.value for parameter in parameters if parameter.token.kind in ("int", "float")]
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
            else self._closure.get(index) or self._allocate(row, natural(row["nbytes"]))._view
            for index, row in enumerate(manifest["memory"])
        ]
        self._views = [self._view(pick(memory, whole), *rest) for whole, *rest in manifest["views"]]
        for first, second, message, or_equal in manifest["disjoint"]:
            views = pick(self._views, first), pick(self._views, second)
            work.require_disjoint(*views, expect(message, str), or_equal=expect(or_equal, bool))
        verbs: dict[str, Any] = {"launch": self._launch, "copy": self._copy, "fill": self._fill}
        for verb, *fields in manifest["nodes"]:
            verbs[verb](*fields)
        self._unfold_repeats(self._tracer.trace.nodes)
        buffer_of = functools.cache(Buffer)
        return map_leaves(lambda leaf: buffer_of(leaf) if type(leaf) is View else leaf, self._value(manifest["result"]))

    def _value(self, encoded: Any) -> Any:
        symbols = {"view": lambda index: pick(self._views, index), "number": lambda index: pick(self._numbers, index)}
        return decode_value(encoded, symbols)

    def _number(self, op: str, *fields: Any) -> Number:
        if op == "constant":
            (value,) = (decode_value(field, {}) for field in fields)
            return value if type(value) is float else _operand(value)
        is_float, what, *operands = fields
        if len(operands) != _OPERANDS[op]:
            raise ValueError(f"{op} has {len(operands)} operands")
        numbers = (pick(self._numbers, index) for index in operands)
        return Expr(op, *numbers, is_float=expect(is_float, bool), what=expect(what, str))

    def _integer(self, index: Any) -> Operand:
        return _operand(pick(self._numbers, index))

    def _view(self, whole: View, dtype: Any, shape: Any, offset: Any, extent: Any) -> View:
        """Dependencies trust a view's extent, so the view is held to it: now, or at each call."""
        first = [_operand(self._value(length)) for length in shape[:1]]
        start, (low, high) = _operand(self._value(offset)), map(natural, extent)
        rest, element = _shape(shape[1:]), decode_dtype(dtype)
        row_bytes = math.prod(rest) * element.itemsize
        nbytes, stop = first[0] * row_bytes if first else row_bytes, whole.nbytes
        if isinstance(start, Expr) or isinstance(nbytes, Expr):
            stop = natural(high, stop + 1) if low < high else low
        else:
            low = 0
        inside = less(low - 1, start) & less(start + nbytes, stop + 1)
        for length in first:
            work.check(bounded(length, 0, 1 << 63, "the length of a view"))
        work.check(require(where(nbytes, inside, 1), "a view leaves its buffer"))
        if isinstance(start, int):
            natural(start, envelope.MAX_BUFFER_BYTES + 1)
        base = whole.extent.start  # a module's image starts at a page
        view = View(whole.device, whole.root, (*first, *rest), element, start + base, range(base + low, base + stop))
        is_whole = same(start, 0) and isinstance(nbytes, int) and (view.shape, element) == (whole.shape, whole.dtype)
        return whole if is_whole else view  # an argument that is returned stays the caller's object

    def _launch(self, kernel: Any, sizes: Any, encoded: Any) -> None:
        device, program, configs = pick(self._launchers, kernel)
        if (config := configs.get(key := tuple(sizes))) is None:
            *grid_and_block, shared = map(self._integer, sizes)
            config = configs[key] = program.check_config(grid_and_block[:3], grid_and_block[3:], shared)
        if len(encoded) != len(program.parameters):
            raise ValueError(f"{program.name} has the wrong arguments")
        arguments = [_check_argument(device, program, at, self._value(value)) for at, value in enumerate(encoded)]
        self._tracer.add(Launch(device, program, config, tuple(arguments)))

    def _unfold_repeats(self, nodes: list[Node]) -> None:
        by_place: dict[int, Node] = {}
        for index, places, columns in self._repeats:
            first: Launch = expect(pick(nodes, index), Launch)
            arguments = [self._column(first, position, each, len(places)) for position, each in enumerate(columns)]
            if len(arguments) != len(first.arguments):
                raise ValueError(f"{first.name} has the wrong arguments")
            rows = zip(*arguments, strict=True) if arguments else [()] * len(places)
            device, program, config = first.device, first.program, first.config
            by_place |= zip(places, [Launch(device, program, config, row, first.pointees) for row in rows], strict=True)
        by_place |= zip(itertools.filterfalse(by_place.__contains__, range(self._length)), nodes, strict=True)
        nodes[:] = map(by_place.__getitem__, range(len(by_place)))

    def _column(self, first: Launch, position: int, indices: Any, length: int) -> list[Argument]:
        """One argument of each launch that repeats `first`."""
        if not indices:
            return [first.arguments[position]] * length
        views = {
            index: _check_argument(first.device, first.program, position, pick(self._views, index))
            for index in set(indices)
        }
        return list(map(views.__getitem__, indices))

    def _copy(self, dest: Any, src: Any) -> None:
        work.copy(self._destination(dest), pick(self._views, src))

    def _fill(self, dest: Any, pattern: Any, itemsize: Any) -> None:
        view = self._destination(dest)
        if expect(itemsize, int) not in (1, 2, 4, 8):
            raise ValueError(f"a fill has elements of {itemsize} bytes")
        checked = bounded(self._integer(pattern), 0, (1 << 8 * itemsize) - 1, "the pattern of a fill")
        work.check(require(less(view.nbytes % itemsize, 1), "a fill ends within an element"))
        work.check(checked)
        work.submit(Fill(view, self._integer(pattern), itemsize))

    def _destination(self, index: Any) -> View:
        view = pick(self._views, index)
        self._moved = check_limit(self._moved + view.max_nbytes, envelope.MAX_MOVED_BYTES, "bytes of copies and fills")
        return view


def _assign(saved: Any, devices: Sequence[Device]) -> list[Device]:
    indices = [natural(row["index"]) for row in saved]
    if len(devices) == len(indices):
        return [devices[sorted(indices).index(index)] for index in indices]
    if len(devices) <= max(indices, default=-1):
        used = ", ".join(f"GPU {row['index']} ({row['arch']})" for row in sorted(saved, key=lambda row: row["index"]))
        wanted = f"{len(indices)} GPUs" if len(indices) > 1 else "1 GPU"
        raise UsageError(f"it uses {used}, so give it {wanted}, not {len(devices)}")
    return [devices[index] for index in indices]


def _parameter(name: Any, kind: Any, has_default: Any) -> inspect.Parameter:
    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    return inspect.Parameter(name, kinds[kind], default=None if has_default else inspect.Parameter.empty)


def _launcher(row: Any, device: Device, binary: bytes, image: View) -> _Launcher:
    module = compiler.parse(binary)
    code, types = module.kernel(expect(row["symbol"], str)), None
    if row["types"] is not None:
        types = tuple(ParameterType(kind, natural(size), expect(const, bool)) for kind, size, const in row["types"])
        for type_, parameter in zip(types, code.parameters, strict=True):
            sizes = {"pointer": [8] * (parameter.size == 8), "bytes": [0, parameter.size]}
            if type_.kind not in get_args(Kind) or type_.size not in sizes.get(type_.kind, [parameter.size]):
                raise ValueError(f"{type_} does not fit a parameter of {parameter.size} bytes")
    device._runtime.provide_scratch(device._agent, code, expect(row["name"], str))
    zeros = natural(row["hidden"], len(code.parameters) + 1)
    multiples = tuple(natural(each) for each in row["multiples"])
    grouping = check_grouping(row.get("cluster"), row.get("cooperative", False))
    variant = Variant(
        row["name"], binary, module, code, types, trailing_zeros=zeros, multiples=multiples, grouping=grouping
    )
    device._runtime.system.name_code(image.address + code.entry, variant.name)
    program = (IndirectProgram if expect(row.get("indirect", False), bool) else Program)(
        device, variant, image.allocation
    )
    return _Launcher(device, program, {})


def _check_link(device: Device, program: Program, value: Any) -> None:
    if isinstance(value, View) and not value.host and not device.can_reach(value.device):
        raise UsageError(
            f"its kernel {program.name} on {device._agent} uses the memory of {value.device._agent}, and these two "
            "have no peer link; give it linked GPUs, or capture and save it on these"
        )


def _check_argument(device: Device, program: Program, position: int, value: Any) -> Argument:
    """A number is stored as its bits, and a symbolic struct as its words."""
    parameter = program.parameters[position]
    if isinstance(program, IndirectProgram) and parameter is program.parameters[-1]:
        _check_link(device, program, value)
        program.check_grid(expect(value, View))
    elif position >= len(program.given):
        if value is not None and not same(value, 0):
            raise ValueError(f"{program.name} has the wrong arguments")
    elif isinstance(value, View) and parameter.may_be_buffer:
        _check_link(device, program, value)
        program.check_reach(parameter, value)
    elif parameter.is_pointer:
        if value is not None:
            raise ValueError(f"{parameter.what} is not a {parameter.type}")
    elif isinstance(value, bytes | tuple):
        if parameter.number or len(value) != (parameter.size if isinstance(value, bytes) else -(-parameter.size // 8)):
            raise ValueError(f"{parameter.what} is not a {parameter.type or 'struct'} of this size")
        for index, word in enumerate(value if isinstance(value, tuple) else ()):
            if parameter.may_be_map and not index and isinstance(word, View):
                _check_link(device, program, word)
                program.check_reach(parameter, word)
            else:
                _check_bits(word, min(8, parameter.size - 8 * index), parameter.what)
    elif isinstance(value, View):
        raise ValueError(f"{parameter.what} is not a {parameter.type or 'buffer'}")
    else:
        _check_bits(value, natural(parameter.size, 17), parameter.what)
    return 0 if value is None else value


def _check_bits(value: Any, nbytes: int, what: str) -> None:
    if isinstance(_operand(value), int):
        bounded(value, -(1 << 8 * nbytes >> 1), (1 << 8 * nbytes) - 1, what)


def _shape(encoded: Any) -> tuple[int, ...]:
    natural(len(encoded), 65)
    natural(math.prod(natural(length) or 1 for length in expect(encoded, list)))
    return tuple(encoded)


def _operand(value: Any) -> Operand:
    if isinstance(value, Expr) and not value.is_float:
        return value
    return natural(expect(value, int) + (1 << 127), 1 << 128) - (1 << 127)
