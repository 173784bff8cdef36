"""From a spec to open devices that have been seen to work."""

import contextlib
import importlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from hcq.api import work
from hcq.api.copy_kernel import CopyKernel
from hcq.api.device import Device, Devices
from hcq.api.nodes import Copy
from hcq.api.staging import host_bytes
from hcq.api.view import BYTE, View
from hcq.errors import DriverError, UsageError, WaitTimeoutError
from hcq.hal.backend import Candidate, Driver, Gpu
from hcq.hal.system import System, linux
from hcq.hal.vendor import VENDORS, vendor_of
from hcq.native import core
from hcq.runtime.allocator import exclusive
from hcq.runtime.executable import Linker
from hcq.runtime.monitor import check_timeout
from hcq.runtime.runtime import MAX_GPUS, Runtime, close_abandoned

log = logging.getLogger("hcq")

_ROUND_TRIP_SECONDS = 3.0
_PROBE_BYTES = 64
_SPEC = re.compile(r"(amd|nv|nvidia)(?::(\d{1,4}(?:,\d{1,4})*),?)?")


class Machine(Protocol):
    """What opening needs of an `hcq.mock.Machine`."""

    @property
    def system(self) -> System: ...

    @property
    def archs(self) -> Sequence[str]: ...


def open(spec: str | Machine | None = None, *, timeout: float | None = None) -> Devices:
    """Open GPUs: `"amd"`, `"nv:0,2"`, `"mock:gfx1100*2,sm_90"`; by default `$HCQ_DEVICES`, else all real ones.

    `timeout` bounds, in seconds, every wait that sees no progress.
    """
    work.refuse_in_capture("hcq.open")
    timeout = check_timeout(timeout)
    close_abandoned()
    spec = os.environ.get("HCQ_DEVICES", "").strip() or None if spec is None else spec
    with contextlib.ExitStack() as awake:
        machine, system, candidates = _choose(spec, awake)
        if len(candidates) > MAX_GPUS:
            raise UsageError(f"at most {MAX_GPUS} GPUs can be open together, not {len(candidates)}")
        devices = Devices(_connect(system, candidates, timeout), machine)
    with contextlib.ExitStack() as undo:
        undo.callback(devices._runtime.close, wait=False)
        _make_round_trips(devices._runtime)
        _probe_links(devices)
        for device in devices:
            if device._agent.gpu.copies_by_kernel:
                device._copy_kernel = CopyKernel(device)
        undo.pop_all()
    log.debug("opened %s", ", ".join(map(repr, devices)))
    return devices


def survey(
    system: System,
    vendors: Iterable[str] = VENDORS,
    wanted: Sequence[int] = (),
    awake: contextlib.ExitStack | None = None,
) -> tuple[list[Candidate], list[str]]:
    """The GPUs present, discrete ones first, and why a vendor has none."""
    candidates: list[Candidate] = []
    problems = []
    for vendor in vendors:
        try:
            found = VENDORS[vendor].driver.survey(system, wanted, awake)
        except DriverError as error:
            problems.append(f"{vendor}: {error}")
            continue
        candidates += found
        if not found:
            problems.append(f"{vendor}: the driver is loaded, but no GPU is present or left visible by the environment")
    return sorted(candidates, key=lambda candidate: candidate.integrated), problems


def _choose(spec: Any, awake: contextlib.ExitStack) -> tuple[Any, System, list[Candidate]]:
    if spec is None:
        return None, linux(), _usable(*survey(linux(), awake=awake))
    if not isinstance(spec, str):
        if not isinstance(getattr(spec, "system", None), System):
            raise UsageError(f'a spec is text such as "nv:0" or an hcq.mock.Machine, not {type(spec).__name__}')
        return spec, spec.system, _of_machine(spec, awake)
    text = re.sub(r"\s*([:,*])\s*", r"\1", spec.strip().lower())
    if text.startswith("mock:"):
        return _choose(importlib.import_module("hcq.mock").Machine(text.removeprefix("mock:")), awake)
    if not (match := _SPEC.fullmatch(text)):
        raise UsageError(f'cannot read the spec {spec!r}; write "amd", "nv", "nv:0,2" or "mock:gfx1100*2,sm_90"')
    vendor = "amd" if match[1] == "amd" else "nv"
    return None, linux(), select(linux(), vendor, [int(index) for index in re.findall(r"\d+", match[2] or "")], awake)


def select(
    system: System, vendor: str, indices: Sequence[int], awake: contextlib.ExitStack | None = None
) -> list[Candidate]:
    candidates, problems = survey(system, [vendor], indices, awake)
    if not indices or not candidates:
        return _usable(candidates, problems)
    if len(set(indices)) < len(indices):
        raise UsageError(f"the spec names a GPU twice: {list(indices)}")
    by_index = {candidate.index: candidate for candidate in candidates}
    for index in indices:
        if index not in by_index:
            raise DriverError(f"there is no {vendor}:{index}; the visible GPUs are {sorted(by_index)}")
        _usable([by_index[index]], [])
    return [by_index[index] for index in indices]


def _of_machine(machine: Machine, awake: contextlib.ExitStack) -> list[Candidate]:
    """Each vendor's GPUs keep their driver's order, and take turns as in the machine's spec."""
    turns = [vendor_of(arch).name for arch in machine.archs]
    candidates, problems = survey(machine.system, list(dict.fromkeys(turns)), awake=awake)
    waiting = {vendor: iter([each for each in candidates if each.vendor == vendor]) for vendor in turns}
    ordered = [candidate for vendor in turns if (candidate := next(waiting[vendor], None))]
    return _usable(sorted(ordered, key=lambda candidate: candidate.integrated), problems)


def _usable(candidates: Sequence[Candidate], problems: Sequence[str]) -> list[Candidate]:
    reasons = [*(f"{each.vendor}:{each.index} ({each.arch}): {each.problem}" for each in candidates), *problems]
    if usable := [candidate for candidate in candidates if not candidate.problem]:
        for reason in reasons:
            log.info("left out %s", reason)
        return usable
    raise DriverError(
        "no usable GPU" + "".join(f"\n  {reason}" for reason in reasons) + "\n"
        'To work without one, open a mock: "mock:gfx1100,sm_90".'
    )


@exclusive
def _connect(system: System, candidates: Sequence[Candidate], timeout: float | None) -> Runtime:
    drivers: list[Driver] = []
    gpus: dict[Candidate, Gpu] = {}
    with contextlib.ExitStack() as undo:
        for vendor in VENDORS:
            if own := [candidate for candidate in candidates if candidate.vendor == vendor]:
                drivers.append(VENDORS[vendor].driver.connect(system, own))
                undo.callback(drivers[-1].close)
                gpus.update(zip(own, drivers[-1].gpus, strict=True))
        runtime = Runtime(system, drivers, [gpus[candidate] for candidate in candidates], timeout)
        undo.pop_all()
    return runtime


def _make_round_trips(runtime: Runtime) -> None:
    """A driver can accept a queue that never runs. Better to say so now than to hang in the user's first wait."""
    for ring in runtime.rings:
        linker = Linker(runtime, "an empty submission")
        linker.add_commands(ring)
        executable = linker.link(core.INTERNAL)
        executable.persist(executable.submit)
    _finish(runtime, "the first round trip")


def _finish(runtime: Runtime, step: str) -> None:
    try:
        runtime.synchronize(_ROUND_TRIP_SECONDS)
    except WaitTimeoutError as error:
        raise DriverError(
            f"opening failed at {step}: a queue was accepted but does not run; try `hcq selftest`\n{error}"
        ) from None


def _probe_links(devices: Devices) -> None:
    """Trust a peer link only after data has crossed it both ways: some are advertised, yet move nothing."""
    runtime, count = devices._runtime, len(devices)
    pairs = [(one, other) for one, other in itertools.permutations(devices, 2) if one.vendor == other.vendor]
    if not pairs:
        return
    # For each pair: a row that the owner writes and the visitor reads, and one the other way round.
    nbytes = count * 2 * _PROBE_BYTES  # for each owner
    sent, received = (devices[0]._allocate((count * nbytes,), BYTE, host=True, own=True) for _ in range(2))
    host_bytes(sent)[:] = np.frombuffer(os.urandom(sent.nbytes), np.uint8)
    host_bytes(received)[:] = 0
    remote = {device: device._allocate((nbytes,), BYTE) for device in devices}
    pairs = [(visitor, owner) for visitor, owner in pairs if runtime.map_peer(remote[owner].allocation, visitor._agent)]

    def rows_of(visitor: Device, owner: Device, row: int) -> tuple[View, View, View]:
        start = (2 * visitor.index + row) * _PROBE_BYTES
        source, dest = (each.window(owner.index * nbytes + start, _PROBE_BYTES) for each in (sent, received))
        return source, remote[owner].window(start, _PROBE_BYTES), dest

    for visitor, owner in pairs:
        for row, writer in enumerate((owner, visitor)):
            source, middle, _ = rows_of(visitor, owner, row)
            writer._eager.run_internal(Copy(writer, middle, source))
    _finish(runtime, "the test of peer links")
    for visitor, owner in pairs:
        for row, reader in enumerate((visitor, owner)):
            _, middle, dest = rows_of(visitor, owner, row)
            reader._eager.run_internal(Copy(reader, dest, middle))
    _finish(runtime, "the test of peer links")

    for visitor, owner in pairs:
        rows = (rows_of(visitor, owner, row) for row in range(2))
        if all(np.array_equal(host_bytes(source), host_bytes(dest)) for source, _, dest in rows):
            visitor._agent.links |= owner._agent.bit
        else:
            log.info("the link from %r to %r moves no data, so copies will go through the host", visitor, owner)
            remote[owner].allocation.segment.reach &= ~visitor._agent.bit
