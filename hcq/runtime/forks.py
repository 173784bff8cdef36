"""Giving a forked child its own copy of the pinned memory that other libraries hold.

Pinned pages are kept from children, since copy-on-write would move them from under the GPU. So their bytes are set
aside before a fork, and the child puts them back at the same addresses.
"""

import os
import threading
import weakref

from hcq.hal.system import MAP_FIXED, PRIVATE_MEMORY, READ_WRITE, linux
from hcq.native import core

_shared: dict[weakref.ref[object], tuple[int, int]] = {}
_set_aside: dict[int, dict[tuple[int, int], bytes]] = {}  # by forking thread


def inherit(keeper: object, address: int, nbytes: int) -> None:
    """For as long as `keeper` lives, and keeps these bytes mapped."""
    if nbytes:
        _shared[weakref.ref(keeper, _shared.pop)] = address, nbytes


def _copy_out() -> None:
    kept = [(keeper, place) for watcher, place in _shared.copy().items() if (keeper := watcher()) is not None]
    _set_aside[threading.get_ident()] = {place: bytes(core.view(*place)) for place in {place for _, place in kept}}


def _forget() -> None:
    _set_aside.pop(threading.get_ident(), None)


def _put_back() -> None:
    contents = _set_aside.get(threading.get_ident(), {})
    for address, nbytes in contents:  # all of them first, since two may share a page
        skipped = address % linux().page_size
        linux().mmap(address - skipped, nbytes + skipped, READ_WRITE, PRIVATE_MEMORY | MAP_FIXED)
    for place, content in contents.items():
        core.view(*place)[:] = content
    _set_aside.clear()


os.register_at_fork(before=_copy_out, after_in_parent=_forget, after_in_child=_put_back)
