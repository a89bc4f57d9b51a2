"""A store is stranded when a directory above it is opened to others: its path then proves nothing.

So it is reached by descriptor alone, and nothing in it is mounted or handed out.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import glob

from enroot_lifecycle.config.settings import Paths
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import removal
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import Cursor, is_ours, is_sealed, open_directory
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.state.directory import COPIES, State
from enroot_lifecycle.store import cover, legacy
from enroot_lifecycle.store.layout import LAYOUT, OVERLAY, bind_of, known_places, root_of

VERSIONS = (*legacy.LAYOUTS, LAYOUT)


def find(paths: Paths, state: State) -> Iterator[Cursor]:
    """Each is open until the next is asked for."""
    for place in known_places(paths, state):
        with suppress(OSError, Failure), open_directory(place, state.mounts) as cursor:
            usable = cursor.guarded and is_sealed(cursor.status)
            if is_ours(cursor.status) and not usable and set(VERSIONS) & set(cursor.names()):
                yield cursor


def empty(paths: Paths, state: State, deadline: Deadline) -> list[str]:
    """Empty those that hold no container, and return their paths."""
    emptied = []
    for store in find(paths, state):
        if is_sealed(store.status):
            with suppress(Failure):
                work = partial(_empty, store.fd, deadline)
                if in_child(work, deadline, f"emptying {store.path}", [store.fd]):
                    emptied.append(store.path)
    return emptied


def _empty(store: int, deadline: Deadline) -> bool:
    # Beneath its cover, if it has one.
    bind = bind_of(os.fstat(store))
    os.chdir(bind if os.path.isdir(f"{bind}/{LAYOUT}") else store)
    names = os.listdir()
    # A user may have given the name to another directory of root's, or a later release may have been here.
    is_store = set(names) <= {*VERSIONS, COPIES} and (
        os.path.isdir(f"{LAYOUT}/images") or legacy.is_store_of_v1()
    )
    if not is_store or glob(f"v?/*/{OVERLAY}*.{NAME}.*"):
        return False
    # Not by the mount table, whose paths a user can change.
    overlays = glob(f"v?/*/{OVERLAY}*")
    if any(
        os.path.ismount(each) for path in overlays for each in (root_of(path), *legacy.mount_points(path))
    ):
        return False
    cover.take_off(store)
    os.chdir(store)
    return not removal.delete(names, deadline)
