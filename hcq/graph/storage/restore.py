"""What the graphs and buffers of a file share, each restored once, and the views of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hcq.api import compiler, work
from hcq.api.binaries import MAX_BINARY_BYTES
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.mailboxes import MOST_CAPACITY, Mailbox, are_coherent
from hcq.api.modules import image_in
from hcq.api.staging import upload_internal
from hcq.api.view import View, product
from hcq.encoding.expression import Expr, Operand, bounded, less, minimum, require, same, where
from hcq.errors import UsageError
from hcq.graph.storage import envelope
from hcq.graph.storage.envelope import Envelope, Totals, check_limit
from hcq.graph.storage.launches import make_launcher
from hcq.graph.storage.values import decode_dtype, decode_shape, expect, natural, pick


class Restored:
    def __init__(self, file: Envelope, devices: Sequence[Device]) -> None:
        self._file = file
        self._manifest = manifest = expect(file.manifest, dict)
        self.totals = Totals()
        for graph in manifest.get("graphs", [manifest]):
            self.totals.add_nodes(len(graph["nodes"]) + sum(len(places) for _, places, _ in graph.get("repeats", [])))
        self.devices = _assign(manifest["devices"], devices)
        self._modules = [self._module(row) for row in manifest["modules"]]
        self.launchers = [make_launcher(row, *pick(self._modules, row["module"])) for row in manifest["kernels"]]
        self._uploaded: dict[tuple[int, int, bool], View] = {}
        self._mailboxes: dict[tuple[object, ...], list[Mailbox]] = {}
        self._buffers: dict[tuple[object, ...], Buffer] = {}

    def lasting(self, rows: Any) -> dict[int, View]:
        """Those of a table of memory that are neither arguments nor temporaries, by index."""
        kinds = {"module": self._image, "mailbox": self._mailbox, "contents": self._contents}
        return {index: restore(row) for index, row in enumerate(rows) for kind, restore in kinds.items() if kind in row}

    def buffer(self, view: View) -> Buffer:
        """One object for the same elements, in whichever entries and results they are."""
        if not view.is_concrete:
            return Buffer(view)
        key = view.device, view.root, view.offset, view.shape, view.dtype, view.strides
        return self._buffers.setdefault(key, Buffer(view))

    def allocate(self, row: Any, nbytes: int) -> Buffer:
        check_limit(nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
        return pick(self.devices, row["device"]).empty(nbytes, host=expect(row["host"], bool))

    def _image(self, row: Any) -> View:
        return pick(self._modules, row["module"])[2]

    def _mailbox(self, row: Any) -> View:
        """A file's ranks get those of one group, however many groups it has."""
        indices, capacity = row["mailbox"]
        group, device = [pick(self.devices, index) for index in indices], pick(self.devices, row["device"])
        if len(set(group)) < len(group) or not are_coherent(group):
            raise UsageError(
                f"its collective among {' and '.join(str(each._agent) for each in group)} takes one step, and these "
                "have no peer link that is coherent; give it linked GPUs, or capture and save it on these"
            )
        if (key := (*group, natural(capacity, MOST_CAPACITY + 1))) not in self._mailboxes:
            self._mailboxes[key] = device._devices._mailboxes.of(group, capacity)
        return self._mailboxes[key][group.index(device)].memory

    def _contents(self, row: Any) -> View:
        """Rows with one range are one allocation. Host memory may be named on behalf of any device."""
        start, nbytes = map(natural, row["contents"])
        device, key = pick(self.devices, row["device"]), (start, nbytes, expect(row["host"], bool))
        if key not in self._uploaded or not nbytes:
            buffer = self.allocate(row, nbytes)
            for offset, chunk in self._file.chunks(start, nbytes):
                buffer[offset : offset + len(chunk)].write(np.frombuffer(chunk, np.uint8))
            self._uploaded[key] = buffer._view
        whole = self._uploaded[key]
        if whole.device is not device and not whole.host:
            raise ValueError("one allocation is on two GPUs")
        return View(device, whole.root, whole.shape, whole.dtype)

    def _read(self, place: Any, limit: int) -> bytes:
        return b"".join(chunk for _, chunk in self._file.chunks(natural(place[0]), natural(place[1], limit)))

    def _module(self, row: Any) -> tuple[Device, bytes, View]:
        """One with variables is not shared with other users of its binary, since theirs must keep their own values."""
        device = pick(self.devices, row["device"])
        binary = self._read(pick(self._manifest["binaries"], row["binary"]), MAX_BINARY_BYTES)
        module = compiler.parse(binary)
        if not module.runs_on(device.arch):
            raise UsageError(
                f"its kernels were compiled for {module.arch}, and cannot run on {device._agent}; "
                "give it GPUs like those it was saved on, or capture and save it on these"
            )
        changes = np.frombuffer(self._read(row["changes"], 2 * module.nbytes + 1), np.uint64).reshape(-1, 2)
        if not module.has_data and not len(changes):
            return device, binary, image_in(device, device._modules.share(binary, binary, module), module)
        image = device._modules.allocate(binary, module)
        words = np.frombuffer(device._modules.relocated(module, image), np.uint64).copy()
        natural(int(changes[:, 0].max(initial=0)), len(words))
        words[changes[:, 0]] = changes[:, 1]
        upload_internal(image, words.tobytes())
        return device, binary, image


def checked_view(
    whole: View,
    operand: Callable[[Any], Operand],
    dtype: Any,
    shape: Any,
    offset: Any,
    extent: Any,
    strides: Any = None,
) -> View:
    """Dependencies trust a view's extent, so the view is held to it: now, or at each call."""
    natural(len(shape), 65)
    lengths, element = tuple(map(operand, expect(shape, list))), decode_dtype(dtype)
    for length in lengths:
        work.check(bounded(length, 0, 1 << 63, "the length of a view"))
    decode_shape([length for length in lengths if isinstance(length, int)])
    steps = None if strides is None else tuple(map(operand, expect(strides, list)))
    nbytes = product(lengths) * element.itemsize
    spanned = _span(lengths, steps, element.itemsize, nbytes) if steps else nbytes
    start, (low, high), stop = operand(offset), map(natural, extent), whole.max_nbytes
    if isinstance(start, Expr) or isinstance(spanned, Expr):
        stop = natural(high, stop + 1) if low < high else low
    else:
        low = 0
    end = stop if isinstance(whole.nbytes, int) else minimum(stop, whole.nbytes)
    inside = less(low - 1, start) & less(start + spanned, end + 1)
    work.check(require(where(nbytes, inside, 1), "a view leaves its buffer"))
    if isinstance(start, int):
        natural(start, envelope.MAX_BUFFER_BYTES + 1)
    is_alike = element == whole.dtype and len(lengths) == len(whole.shape) and all(map(same, lengths, whole.shape))
    if is_alike and same(start, 0) and not steps:
        return whole  # an argument that is returned stays the caller's object
    base = whole.extent.start  # a module's image starts at a page
    return View(whole.device, whole.root, lengths, element, start + base, range(base + low, base + stop), steps)


def _span(shape: Sequence[Operand], strides: Sequence[Operand], itemsize: int, nbytes: Operand) -> Operand:
    """The bytes from a view's first to its last. As in a slice, each axis must step over all that later ones span."""
    spanned: Operand = itemsize
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        work.check(bounded(stride, 0, 1 << 63, "the stride of a view"))
        is_apart = less(length, 2) | less(spanned - 1, stride)
        work.check(require(where(nbytes, is_apart, 1), "the elements of a view overlap"))
        spanned += (length - 1) * stride
    return spanned


def _assign(saved: Any, devices: Sequence[Device]) -> list[Device]:
    indices = [natural(row["index"]) for row in saved]
    if len(devices) == len(indices):
        return [devices[sorted(indices).index(index)] for index in indices]
    if len(devices) <= max(indices, default=-1):
        used = ", ".join(f"GPU {row['index']} ({row['arch']})" for row in sorted(saved, key=lambda row: row["index"]))
        wanted = f"{len(indices)} GPUs" if len(indices) > 1 else "1 GPU"
        raise UsageError(f"it uses {used}, so give it {wanted}, not {len(devices)}")
    return [devices[index] for index in indices]
