"""Thins out matrices of cases and chips. What it leaves out is marked `exhaustive`, and `make test-all` runs that."""

from collections import defaultdict

import pytest


def in_turn(values, turn):
    """Parameters of which only one is not exhaustive. For cases that must stay together, since they share a compile."""
    kept = values[turn % len(values)]
    return [pytest.param(value, marks=[] if value == kept else [pytest.mark.exhaustive]) for value in values]


def rotate(items):
    """Each case of a test that is marked `rotate(name)` keeps one value of that parameter, and the next case the next.

    The turns go on from test to test within a file. Where only some values have the mark, the others always run.
    """
    files = defaultdict(lambda: defaultdict(list))
    for item in items:
        if marker := item.get_closest_marker("rotate"):
            (name,) = marker.args
            case = tuple(repr(value) for other, value in item.callspec.params.items() if other != name)
            files[item.path][item.originalname, case].append(item)
    for cases in files.values():
        for turn, variants in enumerate(cases.values()):
            del variants[turn % len(variants)]
            for item in variants:
                item.add_marker(pytest.mark.exhaustive)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    rotate(items)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)
