"""`hcq replay`: run a saved graph on inputs from .npy and .npz files."""

import argparse
import contextlib
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

import hcq
from hcq.api.nodes import uses
from hcq.api.view import View
from hcq.cli import options
from hcq.encoding.expression import Length, Operand
from hcq.errors import UsageError
from hcq.graph.storage.files import check_path, replacing
from hcq.graph.tracing.arguments import Keywords
from hcq.graph.tracing.containers import leaves
from hcq.graph.tracing.dynamic import require_fit
from hcq.graph.tracing.trace import GraphParameter, Trace

_ZEROS = "zeros"
_SPARE_BYTES = 1 << 16  # for the header of an array in an archive
_WIDEST_ELEMENT = 16
_USER_DEFINED = 2

Named = dict[str, hcq.Buffer]  # the buffers of a file, each as @NAME


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what graph.save or hcq.save wrote")
    inputs = parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        default=[],
        help="NAME=VALUE, where VALUE is a .npy file, a number, `zeros`, or @NAME for a buffer in the file; "
        "values without a name fill the other "
        "arguments in order; an .npz file gives each of its arrays to the argument of that name",
    )
    inputs.required = False  # unlike with nargs="*", inputs may then follow options
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-3 for an option
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="an .npz for the result and the arguments written, or a .npy for one"
    )
    parser.add_argument("--graph", metavar="NAME", help="which one to run, if the file has several")
    parser.add_argument("--describe", action="store_true", help="list what the graph takes and gives, and run nothing")
    options.add_devices(parser)


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if output is not None and not output.lower().endswith((".npy", ".npz")):
        raise UsageError(f"the output must be named like out.npz or out.npy, not {output}")
    is_single = output is not None and output.lower().endswith(".npy")
    with hcq.open(arguments.devices) as devices:
        loaded = hcq.load(arguments.file, devices)
        if arguments.describe and arguments.graph is None and isinstance(loaded, dict):
            _print_entries(loaded)
            return 0
        graph = _choose(loaded, arguments.graph)
        if arguments.describe:
            _print_interface(arguments.graph or graph._trace.name, graph)
            return 0
        entries = loaded.items() if isinstance(loaded, dict) else ()
        named = {f"@{name}": each for name, each in entries if isinstance(each, hcq.Buffer)}
        if is_single and (count := len(_numeric_leaves(graph._trace.result) or _changed(graph._trace, named))) != 1:
            raise UsageError(f"a .npy file holds one array, and the graph gives {count}; name an .npz file")
        with replacing(output) if output else contextlib.nullcontext() as file:
            arrays = _replay(graph, arguments.inputs, named)
            devices.synchronize()
            if file is None:
                for name, array in arrays.items():
                    print(f"{name} = {np.array2string(array, threshold=24, separator=', ')}  # {_describe(array)}")
            elif is_single:
                np.save(file, _untyped(list(arrays.values())[-1]), allow_pickle=False)
            else:
                _write_archive(file, arrays)
    return 0


def _choose(loaded: hcq.Graph | dict[str, Any], name: str | None) -> hcq.Graph:
    if isinstance(loaded, hcq.Graph):
        if name is not None:
            raise UsageError("the file holds one graph, which has no name; leave out --graph")
        return loaded
    graphs = {key: each for key, each in loaded.items() if isinstance(each, hcq.Graph)}
    if not graphs:
        raise UsageError("the file holds no graph; --describe lists what it does hold")
    if name is None and len(graphs) == 1:
        (name,) = graphs
    if name not in graphs:
        problem = "several graphs" if name is None else f"no graph {name!r}"
        raise UsageError(f"the file holds {problem}; give --graph with one of {', '.join(map(repr, graphs))}")
    return graphs[name]


def _replay(graph: hcq.Graph, inputs: Sequence[str], named: Named) -> dict[str, np.ndarray]:
    """The arguments and the named buffers that the graph writes, and then its result."""
    trace = graph._trace
    values = _gather(inputs, _rebound(trace), named)
    args = _build(iter(trace.parameters), values)
    kwargs = args.pop() if args and type(args[-1]) is Keywords else {}
    outputs = {name: (values | named)[name] for name in _changed(trace, named)}
    for name, leaf in _numeric_leaves(graph(*args, **kwargs)):
        outputs[f"_{name}" if name in outputs else name] = leaf  # a parameter may be called result
    arrays = {name: each.numpy() if isinstance(each, hcq.Buffer) else np.array(each) for name, each in outputs.items()}
    if too_large := [name for name, array in arrays.items() if array.dtype.hasobject]:
        raise UsageError(f"{too_large[0]} is {outputs[too_large[0]]}, which no numpy integer holds")
    return arrays


def _write_archive(file: BinaryIO, arrays: dict[str, np.ndarray]) -> None:
    """As numpy.savez does, which keeps names such as `file` for its own parameters."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _untyped(array), allow_pickle=False)


def _print_entries(entries: dict[str, Any]) -> None:
    for name, entry in entries.items():
        if isinstance(entry, hcq.Graph):
            _print_interface(name, entry)
        else:
            print(f"@{name}: {_describe(entry)}")


def _print_interface(title: str, graph: hcq.Graph) -> None:
    trace = graph._trace
    written = _changed(trace, {})
    print(f"{title}: {len(graph):,} nodes")
    for name, parameter in _rebound(trace).items():
        print(f"  takes {name}: {_describe(parameter.value)}{', written' if name in written else ''}")
    for name, leaf in _numeric_leaves(trace.result):
        print(f"  gives {name}: {_describe(leaf)}")


def _rebound(trace: Trace) -> dict[str, GraphParameter]:
    return {
        parameter.name: parameter
        for parameter in trace.parameters
        if parameter.token.kind in ("buffer", "int", "float")
    }


def _changed(trace: Trace, named: Named) -> list[str]:
    """The arguments, and the named buffers, into whose allocations the graph writes."""
    roots = {view.root for node in trace.nodes for view, writes in uses(node) if writes}
    views = {each.name: each.value for each in trace.buffers} | {name: each._view for name, each in named.items()}
    return [name for name, view in views.items() if view.root in roots]


def _numeric_leaves(result: Any) -> list[tuple[str, Any]]:
    return [(name, leaf) for name, leaf in leaves(result) if leaf is not None and not isinstance(leaf, str | bytes)]


def _describe(value: Any) -> str:
    if isinstance(value, hcq.Buffer | View | np.ndarray):
        return f"{value.dtype}[{', '.join(map(_describe_length, value.shape))}]".replace("'", "")
    return "a float" if getattr(value, "is_float", isinstance(value, float)) else "an integer"


def _describe_length(length: Operand) -> str:
    return f"up to {length.most}" if type(length) is Length else str(length) if isinstance(length, int) else "?"


def _gather(inputs: Sequence[str], parameters: dict[str, GraphParameter], named: Named) -> dict[str, Any]:
    values: dict[str, Any] = {}
    unnamed = []

    def give(name: str, source: str | np.ndarray) -> None:
        if name in values:
            raise UsageError(f"{name} is given twice")
        try:
            values[name] = _convert(source, parameters[name], named)
        except UsageError as error:
            raise UsageError(f"{name} takes {_describe(parameters[name].value)}: {error}") from None

    for word in inputs:
        key, equals, value = word.partition("=")
        if equals and (name := _find(key, parameters)):
            give(name, value.strip())
        elif word.lower().endswith(".npz"):
            for name, array in _read_archive(word, parameters):
                give(name, array)
        elif equals and "/" not in key:
            raise UsageError(f"the graph has no argument {key!r}; it takes {', '.join(parameters) or 'none'}")
        else:
            unnamed.append(word)
    missing = [name for name in parameters if name not in values]
    if len(unnamed) > len(missing):
        raise UsageError(
            f"{unnamed[len(missing)]} is one input too many; the graph takes {', '.join(parameters) or 'none'}"
        )
    if len(unnamed) < len(missing):
        listed = ", ".join(f"{name} ({_describe(parameters[name].value)})" for name in missing[len(unnamed) :])
        raise UsageError(f"no input for {listed}; give NAME=FILE.npy, NAME=NUMBER or NAME=zeros")
    for name, word in zip(missing, unnamed, strict=True):
        give(name, word)
    return values


def _find(key: str, parameters: dict[str, GraphParameter]) -> str | None:
    """The shell takes the quotes out of `state['key']`."""
    if key.strip() in parameters:
        return key.strip()
    found = [name for name in parameters if name.replace("'", "") == key.strip().replace("'", "").replace('"', "")]
    return found[0] if len(found) == 1 else None


def _convert(source: str | np.ndarray, parameter: GraphParameter, named: Named) -> Any:
    like = parameter.value
    if isinstance(source, str) and source in named:
        return named[source]
    if isinstance(source, str) and source.startswith("@") and not source.lower().endswith(".npy"):
        raise UsageError(f"the file has no buffer {source}; it has {', '.join(named) or 'none'}")
    is_zeros = isinstance(source, str) and source.lower() == _ZEROS
    if isinstance(like, View):
        shape = parameter.token.largest.shape
        if is_zeros:
            return like.device.zeros(shape, like.dtype, host=like.host)
        array = _typed(_read_array(source) if isinstance(source, str) else source, like.dtype)
        if axes := parameter.token.dynamic_axes:
            if array.ndim != len(shape):
                raise UsageError(f"{_describe(array)} has another number of axes")
            require_fit(array.shape, shape, axes, parameter.name)
            shape = array.shape
        buffer = like.device.empty(shape, like.dtype, host=like.host)
        buffer.write(array)
        return buffer
    number = 0 if is_zeros else _read_number(source)
    if parameter.token.kind == "int" and isinstance(number, float):
        if not number.is_integer():
            raise UsageError(f"{number} is not a whole number")
        number = int(number)
    try:
        return like.numpy_type(number) if like.needs_numpy_type else number
    except OverflowError as error:
        raise UsageError(str(error)) from None


def _typed(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if array.dtype.kind != "V" or array.dtype.names or array.dtype == dtype:
        return array
    if not _is_foreign(dtype) or array.itemsize != dtype.itemsize:
        raise UsageError("its file holds bare bytes, as numpy saves bfloat16; convert the array before saving it")
    return array.view(dtype)


def _untyped(array: np.ndarray) -> np.ndarray:
    """Numpy would save float8_e5m2 under a name that it cannot load."""
    return array.view(f"V{array.itemsize}") if _is_foreign(array.dtype) else array


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether another package defines it, such as ml_dtypes. A .npy file has only bare bytes for those."""
    return dtype.isbuiltin == _USER_DEFINED


def _read_number(source: str | np.ndarray) -> int | float:
    if isinstance(source, str) and not source.lower().endswith(".npy"):
        for parse in (int, lambda text: int(text, 0), float):
            with contextlib.suppress(ValueError):
                return parse(source)
        raise UsageError(f"{source!r} is not a number; write it like 1000 or 2.5")
    array = _read_array(source) if isinstance(source, str) else source
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise UsageError(f"{_describe(array)} is not one number")
    return float(array.item()) if array.dtype.kind == "f" else int(array.item())


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # numpy's parser of headers raises all kinds
        reason = getattr(error, "strerror", None) or f"it is not as numpy.save or numpy.savez writes it ({error})"
        raise UsageError(f"cannot read {path}: {reason}") from None


def _read_array(path: str) -> np.ndarray:
    """Mapped, so that a file of the wrong size is refused before it is read."""
    with _reading(path):
        return np.asarray(np.lib.format.open_memmap(check_path(path), "r"))


def _read_archive(path: str, parameters: dict[str, GraphParameter]) -> Iterator[tuple[str, np.ndarray]]:
    with _reading(path), zipfile.ZipFile(check_path(path)) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            if not (name := _find(key, parameters)):
                raise UsageError(f"{path} has an array {key!r}, but the graph takes {', '.join(parameters) or 'none'}")
            like = parameters[name].value
            size = like.max_nbytes // like.dtype.itemsize if isinstance(like, View) else 0
            most = size and size * max(like.dtype.itemsize, _WIDEST_ELEMENT)
            if member.file_size > most + _SPARE_BYTES:
                raise UsageError(f"{key} in {path} has {member.file_size:,} bytes, too many for {_describe(like)}")
            with archive.open(member) as file:
                yield name, np.lib.format.read_array(file, allow_pickle=False)


def _build(parameters: Iterator[GraphParameter], values: dict[str, Any]) -> Any:
    token, name, static = next(parameters)
    if not token.is_container:
        return static if token.kind == "static" else values[name]
    items = [_build(parameters, values) for _ in range(token.children)]
    if token.kind == "struct":
        return token.detail.join(items)
    return items if token.kind == "sequence" else token.detail[0](zip(token.detail[1], items, strict=True))
