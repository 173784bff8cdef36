"""`@triton.heuristics` and `@triton.autotune`. Each adds keywords to a call, and hands it to the next."""

import contextlib
import logging
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.transfer import copy, fill
from hcq.errors import CompileError, UsageError
from hcq.interop.triton._arguments import Call, buffers_in, fingerprint
from hcq.interop.triton._captured import allow_comparisons, present
from hcq.interop.triton._compiler import Ready

log = logging.getLogger("hcq")

Prepare = Callable[[Call], Ready]
_Outcome = TypeVar("_Outcome")

# After one run to warm up, a configuration is timed until it has had this long, within these numbers of runs.
_TRIAL_NS = 20_000_000
_LEAST_RUNS, _MOST_RUNS = 3, 25


class Heuristics:
    def __init__(self, decorator: Any, inner: Prepare) -> None:
        self._rules = decorator.values
        self._inner = inner

    def __call__(self, call: Call) -> Ready:
        allow_comparisons()
        for name, rule in self._rules.items():
            call = call.with_keywords({name: rule(call.named)})
        return self._inner(call)


class Autotuner:
    def __init__(self, decorator: Any, inner: Prepare) -> None:
        self._tuner = decorator
        self._inner = inner
        self._chosen: dict[Hashable, Any] = {}

    def __call__(self, call: Call) -> Ready:
        key, is_captured = self._key(call), work.capturing() is not None
        known = self._chosen.get(key)
        if known is not None and not is_captured:
            self._tuner.best_config = known
            return self._configured(known, call)
        configs = self._pruned(call)
        needs_timing = len(configs) > 1 and _keeps_time(call.device)
        if is_captured:  # it runs nothing, and must leave the choice to a call that can
            if known is not None:
                configs.sort(key=lambda config: config != known)
            elif needs_timing:
                log.warning(
                    "%s is captured untuned; launch it eagerly first, with the same key", call.function.__name__
                )
        elif needs_timing:
            configs = [min(self._fitting(configs, call, self._time), key=lambda timed: timed[1])[0]]
        config, ready = next(self._fitting(configs, call, self._checked))
        if not is_captured:
            self._chosen[key] = config
        self._tuner.best_config = config
        return ready

    def _key(self, call: Call) -> Hashable:
        named = call.named
        values = [_key_of(named.get(name)) for name in self._tuner.keys]
        dtypes = [buffer.dtype for name in call.function.arg_names for buffer in buffers_in(named.get(name))]
        return call.device.name, _keeps_time(call.device), *values, *dtypes

    def _pruned(self, call: Call) -> list[Any]:
        tuner = self._tuner
        configs = list(tuner.configs)
        for config in configs:
            if twice := [name for name in config.all_kwargs() if name in call.given]:
                raise UsageError(f"{twice[0]} of {call.function.__name__} comes from @triton.autotune; leave it out")
        if len(configs) > 1 and tuner.early_config_prune:
            allow_comparisons()
            configs = list(tuner.early_config_prune(configs, call.named, **call.keywords))
            if not configs:
                raise UsageError(f"early_config_prune left {call.function.__name__} no configuration")
        most = tuner.configs_top_k
        most = max(int(most * len(configs) if isinstance(most, float) and most <= 1 else most), 1)
        if tuner.perf_model and len(configs) > most:
            named = {name: present(value) for name, value in call.given.items()}
            configs = sorted(configs, key=lambda config: tuner.perf_model(**named, **config.all_kwargs()))[:most]
        return configs

    def _fitting(
        self, configs: list[Any], call: Call, attempt: Callable[[Any, Call], _Outcome]
    ) -> Iterator[tuple[Any, _Outcome]]:
        """Each configuration that compiles and that the device has room for, with the outcome of `attempt`."""
        errors = []
        for config in configs:
            try:
                yield config, attempt(config, call)
            except (CompileError, UsageError) as error:
                errors.append(error)
        if len(errors) == len(configs):
            message = f"no configuration of {call.function.__name__} runs on {call.device.arch}; with {configs[0]}"
            raise type(errors[0])(f"{message}: {errors[0]}") from errors[0]

    def _configured(self, config: Any, call: Call) -> Ready:
        call = call.with_keywords(config.all_kwargs())
        if config.pre_hook:
            config.pre_hook(call.named)
        return self._inner(call)

    def _checked(self, config: Any, call: Call) -> Ready:
        ready = self._configured(config, call)
        ready.check()
        return ready

    def _time(self, config: Any, call: Call) -> float:
        """Every run starts from the caller's data, and leaves them as they were."""
        tuner, times = self._tuner, list[int]()
        named = call.with_keywords(config.all_kwargs()).named
        zeroed = list(buffers_in(tuple(map(named.get, tuner.reset_to_zero))))
        if config.pre_hook or tuner.user_defined_pre_hook or tuner.user_defined_post_hook:
            at_risk = list(buffers_in(tuple(named.values())))
        else:
            listed = buffers_in(tuple(map(named.get, tuner.restore_value)))
            at_risk = [*zeroed, *listed, *self._checked(config, call).written()]
        with _backed_up(at_risk) as restore:
            while len(times) <= _LEAST_RUNS or (len(times) <= _MOST_RUNS and sum(times[1:]) < _TRIAL_NS):
                restore()
                ready = self._checked(config, call)
                for buffer in zeroed:
                    fill(buffer, 0)
                if tuner.user_defined_pre_hook:
                    tuner.pre_hook(named)
                times.append(_run_timed(ready))
                if tuner.user_defined_post_hook:
                    tuner.post_hook(named, exception=None)
        return statistics.median(times[1:])


def _keeps_time(device: Device) -> bool:
    """A mock's timestamps show order, and nothing about speed."""
    return device._devices.machine is None


def _key_of(value: Any) -> Hashable:
    """A buffer counts by its type alone."""
    value = present(value)
    if isinstance(value, tuple):
        return tuple(map(_key_of, value))
    return None if any(buffers_in(value)) else fingerprint(value)


@contextlib.contextmanager
def _backed_up(buffers: Iterable[Buffer]) -> Iterator[Callable[[], None]]:
    backups = {each: each.device.empty(each.shape, each.dtype, host=each.host) for each in dict.fromkeys(buffers)}
    for buffer, backup in backups.items():
        copy(backup, buffer)

    def restore() -> None:
        for buffer, backup in backups.items():
            copy(buffer, backup)

    try:
        yield restore
    finally:
        restore()


def _run_timed(ready: Ready) -> int:
    device = ready.device
    start, end = device.signal(), device.signal()
    queue = device.compute_queue().timestamp(start).exec(ready.compiled.kernel, ready.arguments, ready.grid)
    queue.timestamp(end).signal(end, 1).submit()
    end.wait(1)
    return end.timestamp_ns - start.timestamp_ns
