"""Saving several graphs and buffers under names."""

from collections.abc import Mapping
from typing import Any

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.symbol import type_name
from hcq.errors import UsageError
from hcq.graph.graph import Graph
from hcq.graph.storage.files import PathLike, check_path, replacing
from hcq.graph.storage.save import ViewWriter
from hcq.graph.storage.store import Store, Table


def save(path: PathLike, entries: Mapping[str, Graph | Buffer]) -> None:
    """Store graphs and buffers for `hcq.load`, as they are after all earlier work.

    The memory, kernels and `__device__` variables that they share are stored once, and are shared after loading.
    """
    work.refuse_in_capture("hcq.save")
    check_path(path)
    _check_entries(entries)
    store, graphs = Store(), Table()
    buffers = ViewWriter(store, "among the entries")

    def describe(name: str, entry: Graph | Buffer) -> list[Any]:
        if isinstance(entry, Buffer):
            return [name, "buffer", buffers.view(entry._view)]
        try:
            return [name, "graph", graphs.index(entry, lambda: entry._describe(store))]
        except UsageError as error:
            raise UsageError(f"cannot save {name!r}: {error}") from None

    with replacing(path) as file:
        rows = [describe(name, entry) for name, entry in entries.items()]
        store.write(file, {"entries": rows, "graphs": graphs.rows, **buffers.tables()})


def _check_entries(entries: object) -> None:
    if not isinstance(entries, Mapping):
        raise UsageError(
            f'hcq.save takes graphs and buffers by name, as in {{"step": graph}}, not {type_name(entries)}'
        )
    runtimes: set[object] = set()
    for name, entry in entries.items():
        if not isinstance(name, str):
            raise UsageError(f"the names for hcq.save are strings, not {name!r}")
        if isinstance(entry, Buffer):
            runtimes.add(entry._check(f"the buffer {name!r}", strided=True).device._runtime)
        elif isinstance(entry, Graph):
            runtimes.add(entry._trace.runtime)
        else:
            hint = "; make a graph of it with hcq.capture" if callable(entry) else ""
            raise UsageError(f"{name!r} must be a graph or a buffer, not {type_name(entry)}{hint}")
    if len(runtimes - {None}) > 1:
        raise UsageError("one file cannot hold the graphs and buffers of two hcq.open() calls")
