"""The end of an overlay, for which the kernel syncs the whole disk below it, and other waits for a sync."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.linux import children, files, syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import overlay
from enroot_lifecycle.store.layout import MOUNTS, Store, root_of

# With more of these processes than that, the user's own removals wait.
SYNCS_OF_A_USER = 64


def let_go(state: State, uid: int, held: Sequence[int]) -> None:
    """Leave the wait to a process that holds up nobody. `held` is from `overlay.unmount`."""
    ours_are_closed, closing = os.pipe()

    def close_last() -> None:
        os.read(ours_are_closed, 1)
        for fd in held:
            os.close(fd)

    try:
        if held:
            sync_aside(state, uid, close_last, [ours_are_closed, *held])
    finally:
        for fd in (*held, closing, ours_are_closed):
            os.close(fd)


def sync_aside(state: State, uid: int, work: Callable[[], None], keep: Sequence[int] = ()) -> bool:
    """Start the work in a process of its own. False if the user has too many of them."""
    slots = locks.slots(f"{uid} syncing", SYNCS_OF_A_USER)
    with suppress(OSError, TimedOut), (lock := state.lock_any(slots, Deadline(0), "a slot to sync")):
        children.detach(work, [lock.fd, *keep])
        return True
    return False


def drop_homeless(node: Node, stores: Sequence[Store]) -> None:
    """Unmount the overlays whose directories somebody has deleted from the store."""
    for name in files.names_in(MOUNTS):
        # In this order, since an overlay's directory is made before its mount points, and goes after them.
        if node.state.is_locked(locks.overlay(name)) or os.path.exists(f"{MOUNTS}/{name}/home"):
            continue
        if any(
            os.path.isdir(f"{s.again().directory(uid)}/{name}") for s in stores for uid in s.again().users()
        ):
            continue
        held: list[int] = []
        with suppress(OSError):
            # What lay beside its name has most likely been deleted too, and a user may have moved it.
            if not overlay.points_of(root_of(name), MountTable()):
                overlay.unmount(f"{MOUNTS}/{name}", held, syscalls.MNT_DETACH)
                node.journal.log(0, None, "removed", name, "something else has deleted it", kind="overlay")
        let_go(node.state, 0, held)
