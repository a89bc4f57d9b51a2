"""Hides the store from whatever cleans /tmp or a scratch disk.

An empty, read-only mount covers the store's directory, and we reach it through a bind mount under /run. The
cover is an overlay, a type that node_exporter passes over. Where there can be none, each use of an entry
checks all of it.
"""

from __future__ import annotations

import os
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import legacy
from enroot_lifecycle.store.layout import BINDS, LAYOUT, MOUNTS, RUN, Store, bind_of

# An empty file for each entry that has been checked in full since its cover was laid.
CHECKED = f"{RUN}/checked"
SECONDS = 5


def open_store(node: Node, binds: Binds) -> Store:
    """The one in which new entries and overlays are made."""
    if source := binds.above(MOUNTS):
        raise Failure(f"enroot binds {source} without recursion, and overlays would lie below it")
    return keep_up(node, Store.make(node.settings.paths, node.state), binds)


def keep_up(node: Node, store: Store, binds: Binds) -> Store:
    """Lay the cover or take it off, as the site's binds allow. Returns the store as it is now reached."""
    wanted = not binds.above(store.place)
    if os.geteuid() == 0 and wanted != is_covered(store):
        # Such as on Linux before 5.12, which cannot make the bind private before it is attached.
        with suppress(OSError, Failure), node.state.lock(locks.edit("cover"), Deadline(SECONDS)):
            if not wanted:
                syscalls.unmount(f"{store.place}/{LAYOUT}", syscalls.MNT_DETACH)
            elif not is_covered(store := store.again()):
                _lay(store)
    return store.again()


def keep_up_all(node: Node) -> None:
    """For the stores that hold an entry. An unused one needs no mount, so its disk can be unmounted."""
    mounts = MountTable()
    stores = Store.find_all(node.settings.paths, mounts, node.state)
    for store in stores:
        if files.names_in(store.images):
            keep_up(node, store, Binds(node.settings.enroot.program, mounts))
    # A bind keeps its disk busy, also after the store has been deleted or the disk unmounted.
    with suppress(OSError, Failure), node.state.lock(locks.edit("cover"), Deadline(SECONDS)):
        for bind in (f"{BINDS}/{name}" for name in files.names_in(BINDS)):
            if not _has_another_way(bind, MountTable()):
                _unbind(bind)


def is_covered(store: Store) -> bool:
    return store.top != store.place and os.path.ismount(f"{store.place}/{LAYOUT}")


def _lay(store: Store) -> None:
    if store.top == store.place:
        # Those who are at work by the store's own path would lose it.
        unpacking = any(name.startswith(files.STAGING) for name in files.names_in(store.images))
        if unpacking or not legacy.clear_of_mounts(store):
            return
        copy = syscalls.copy_mount(store.place)
        try:
            # Or else the cover would spread to it.
            syscalls.make_private(copy)
            os.makedirs(bind := bind_of(os.stat(store.place)), 0o755, exist_ok=True)
            syscalls.attach_mount(copy, bind, syscalls.AT_FDCWD)
        finally:
            os.close(copy)
    for name in files.names_in(CHECKED):
        files.remove(f"{CHECKED}/{name}")
    for empty in (layers := [f"{RUN}/empty/1", f"{RUN}/empty/2"]):
        os.makedirs(empty, 0o755, exist_ok=True)
    lower = f"lowerdir={':'.join(layers)}"
    syscalls.mount("enroot-lifecycle-cover", f"{store.place}/{LAYOUT}", "overlay", syscalls.MS_RDONLY, lower)


def take_off(place: int) -> None:
    """For a store that is to be deleted, given as an open directory."""
    with suppress(OSError):
        syscalls.unmount(f"/proc/self/fd/{place}/{LAYOUT}", syscalls.MNT_DETACH)
    _unbind(bind_of(os.fstat(place)))


def _unbind(bind: str) -> None:
    with suppress(OSError):
        syscalls.unmount(bind, syscalls.MNT_DETACH)
    with suppress(OSError):
        os.rmdir(bind)


def _has_another_way(bind: str, mounts: MountTable) -> bool:
    if not (ours := mounts.visible.get(bind)) or ours.root.endswith("//deleted"):
        return False
    return any(each.device == ours.device and not each.point.startswith(f"{RUN}/") for each in mounts.mounts)


def is_checked(store: Store, entry: str) -> bool:
    """Whether the entry has been under the cover ever since it was found whole."""
    return is_covered(store) and os.path.lexists(f"{CHECKED}/{os.path.basename(entry)}")


def note_checked(store: Store, entry: str) -> None:
    with suppress(OSError):
        if is_covered(store):
            files.make_directory(CHECKED, 0o700)
            os.mknod(f"{CHECKED}/{os.path.basename(entry)}")


def forget(entry: str) -> None:
    files.remove(f"{CHECKED}/{os.path.basename(entry)}")
