"""`torch.compile(backend="hcq")`: AOTAutograd makes Dynamo's graphs functional, and those run on a GPU."""

import functools
import importlib.metadata
import os
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from hcq.api.device import Device, Devices
from hcq.api.open import open as open_devices
from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._backend_memory import Weights, span
from hcq.interop.torch._backend_runner import Runner
from hcq.interop.torch._operators import REDIRECTS

_MOST_VARIANTS = 16
_opened: dict[str | None, Devices] = {}  # by $HCQ_DEVICES
_opening = threading.Lock()


def register() -> None:
    """For where hcq's metadata is missing or old. Dynamo refuses a second backend of one name, and loads slowly."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="hcq"):
        _private.register_backend(compile_graph, name="hcq")


def compile_graph(
    module: torch.fx.GraphModule, examples: Sequence[Any], *, options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    """Lowering and its errors wait for the first call, where Dynamo neither wraps them nor falls back to the CPU."""
    try:
        return _Compiled(module, examples, functools.partial(_choose_device, options or {}, mode))
    except _private.errors_that_fall_back as error:
        return functools.partial(_refuse, getattr(error, "func", None) or str(error))


def _refuse(operator: Any, *_args: Any) -> NoReturn:
    raise UsageError(
        f"hcq cannot trace {operator} without the values of its operands, and runs nothing on the CPU; "
        "put that call into a function under torch.compiler.disable"
    )


def _choose_device(options: Mapping[str, Any], mode: str | None) -> Device:
    """At every call: Dynamo finds its entries by comparing options, and its own may be the dict that has changed."""
    if mode is not None:
        raise UsageError(f'the backend "hcq" has no mode {mode!r}; leave that out, since it always replays graphs')
    if unknown := [name for name in options if name != "devices"]:
        raise UsageError(f'the backend "hcq" has no option {unknown[0]!r}; its only one is "devices"')
    devices = options["devices"] if options else _default_devices()
    listed = devices if isinstance(devices, Sequence) else [devices]
    if not listed or not all(isinstance(device, Device) for device in listed):
        raise UsageError(f'the option "devices" takes what hcq.open returns, or some of its GPUs, not {devices!r}')
    device: Device = listed[0]
    device._runtime.monitor.check()
    return device


def _default_devices() -> Devices:
    spec = os.environ.get("HCQ_DEVICES")
    with _opening:
        if spec not in _opened or not _opened[spec]._runtime.context.usable:
            _opened[spec] = open_devices()
        return _opened[spec]


class _Compiled:
    """One of Dynamo's graphs. It serves every instance of a module's class, and takes their weights as arguments."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any], device: Callable[[], Device]) -> None:
        self._module, self._device = module, device
        self._weights = [index for index, each in enumerate(examples) if _is_weight(each)]
        self._function = self._compile(examples)
        self._written = _private.written_inputs(len(examples))
        self._overlaps = _overlaps(examples, self._written)
        self._variants: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        weights = Weights.of(self._device())
        for index in self._weights:
            weights.keep(args[index])
        overlaps = _overlaps(args, self._written)
        if overlaps == self._overlaps:
            return self._function(*args)
        # AOTAutograd has built in how written inputs overlap others, and Dynamo does not check that.
        key = overlaps, *(_geometry(each) if isinstance(each, torch.Tensor) else each for each in args)
        if key not in self._variants:
            if len(self._variants) >= _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = self._compile(args)
        return self._variants[key](*args)

    def _compile(self, examples: Sequence[Any]) -> Any:
        with _Redirecting():
            return _private.differentiate(self._module, examples, functools.partial(Runner, self._device))


class _Redirecting(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REDIRECTS.get(function, function)(*args, **kwargs or {})


def _is_weight(value: Any) -> bool:
    """A parameter, a module's buffer, or what the user has marked as staying where it is."""
    return _is_plain(value) and (isinstance(value, torch.nn.Parameter) or bool(_private.get_static_address_type(value)))


def _is_plain(value: Any) -> bool:
    """A tensor with memory of its own. AOTAutograd takes those apart that only wrap others."""
    return isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _overlaps(args: Sequence[Any], written: Collection[int]) -> tuple[Hashable, ...]:
    """Each pair of a written tensor and another one in the same bytes, with their places in their storage."""
    if not written:
        return ()
    spans = {index: span(each) for index, each in enumerate(args) if _is_plain(each)}
    found, reaching = [], list[int]()
    for index in sorted((index for index in spans if spans[index]), key=lambda index: (spans[index].start, index)):
        reaching = [other for other in reaching if spans[other].stop > spans[index].start]
        for other in (other for other in reaching if index in written or other in written):
            first, second = args[other], args[index]
            if first.untyped_storage() is not second.untyped_storage():
                raise UsageError(
                    "the function writes to a tensor that shares memory with another, but is no view of it, "
                    "as when from_numpy() has made both; pass views of one tensor, or a copy"
                )
            places = (_geometry(first), first.storage_offset(), _geometry(second), second.storage_offset())
            found.append((other, index, places, first.untyped_storage().nbytes()))
        reaching.append(index)
    return tuple(sorted(found))


def _geometry(tensor: torch.Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.stride()
