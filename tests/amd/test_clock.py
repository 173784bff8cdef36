import time
from types import SimpleNamespace

import pytest

from hcq.amd.clock import SECOND, Clock


@pytest.mark.parametrize("drift", [-100e-6, 100e-6])
@pytest.mark.parametrize("pause", [0.3, 1.00001, 3600])
def test_timestamps_follow_a_drifting_crystal_in_order_and_never_change(monkeypatch, drift, pause):
    now = 500 * SECOND

    def ticks():
        return round(now * (1 + drift) / 10)

    monkeypatch.setattr(time, "monotonic_ns", lambda: now)
    monkeypatch.setattr(time, "clock_gettime_ns", lambda _clock: now + 77)
    driver = SimpleNamespace(
        device_info=lambda _node: SimpleNamespace(gpu_counter_freq=100_000),
        call=lambda *_: SimpleNamespace(gpu_clock_counter=ticks(), cpu_clock_counter=now + 77),
    )
    clock, readings = Clock(driver, SimpleNamespace(gpu_id=1)), {}
    for _ in range(100):
        now += round(pause * SECOND)
        readings[ticks()] = clock.nanoseconds(ticks())
        assert abs(readings[ticks()] - now) < 110_000
    assert list(readings.values()) == sorted(readings.values())
    assert {stamp: clock.nanoseconds(stamp) for stamp in readings} == readings
