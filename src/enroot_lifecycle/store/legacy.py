"""All that root knows of what earlier releases left. Only the store's format has had another version.

Release 0.1 had STORE/v1/UID/image.KEY, with that user's own files, and overlay.RUN.KEY.RANDOM beside it. Its
entries are converted once. Up to release 0.2, an overlay was mounted at `root` in its own directory, and an
entry in use was bound onto itself. Running jobs stand on those mounts, so they stay until their overlays go.
"""

from __future__ import annotations

import os

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.state import locks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from enroot_lifecycle.policy.facts import Item
    from enroot_lifecycle.state.node import Node
    from enroot_lifecycle.store.layout import Store

LAYOUTS = ("v1",)


def is_store_of_v1() -> bool:
    """Of the working directory. An image cache has a `v1` too, but no entry in a directory for a uid."""
    from glob import glob

    return bool(glob("v1/[0-9]*/image.*/meta.json"))


# Overlays


def mount_points(overlay: str) -> list[str]:
    return [f"{overlay}/root", f"{overlay}/private/lower"]


def amend(store: Store, overlay: Item) -> Item:
    """For what an overlay's name says today, give what it meant to the release that made it."""
    if _is_of_v1(store, overlay):
        overlay = overlay.replace(image=min(store.copies_of(overlay.image or ""), default=overlay.image))
    return overlay.replace(target=root) if os.path.isdir(root := f"{overlay.path}/root") else overlay


def lock_of(store: Store, overlay: Item) -> str | None:
    """The lock under which it was made, if that is not today's."""
    return locks.job(overlay.run.job) if overlay.run and _is_of_v1(store, overlay) else None


def _is_of_v1(store: Store, overlay: Item) -> bool:
    return overlay.directory == f"{store.place}/v1/{overlay.uid}"


# Entries


def unbind(entry: str) -> None:
    from enroot_lifecycle.linux import syscalls

    with suppress(OSError):
        while True:
            syscalls.unmount(f"{entry}/private", syscalls.MNT_DETACH)


def clear_of_mounts(store: Store) -> bool:
    """False while an overlay is mounted in it."""
    points = [mount.point for mount in MountTable().mounts if mount.point.startswith(f"{store.path}/")]
    if any(not point.startswith(f"{store.images}/") for point in points):
        return False
    for point in points:
        unbind(os.path.dirname(point))
    return True


def convert_entries(node: Node, store: Store, deadline: Deadline) -> None:
    for uid in store.users():
        for name in files.names_in(f"{store.place}/v1/{uid}"):
            if name.startswith("image.") and not node.state.is_locked(locks.image(key := name[6:])):
                convert_entry(node, store, uid, key, deadline)


def convert_entry(node: Node, store: Store, uid: int, key: str, deadline: Deadline) -> None:
    """Make it the user's own entry of today's store, under the bare key. Overlays on it notice nothing."""
    if not os.path.isdir(old := f"{store.top}/v1/{uid}/image.{key}"):
        return
    from enroot_lifecycle.store import entries, integrity

    # The next sweep tries again.
    with suppress(OSError, Failure), node.state.lock(locks.image(key), deadline):
        meta = files.read_json(f"{old}/meta.json")
        if files.is_newer(meta, 1) or os.path.lexists(store.entry(key)):
            return
        store.make_directories()
        used = os.stat(f"{old}/private" if os.path.isdir(f"{old}/private") else old).st_mtime
        # Without an index, it counts as having lost files.
        if entries.count_files([entries.tree_of(old)], deadline) == meta.get("inodes"):
            integrity.lay_canary(old, uid, os.stat(entries.tree_of(old)).st_gid)
            integrity.survey(old, deadline)
        entry = store.item("image", uid, old).replace(image=key, size=meta.get("size"))
        entries.note_use(store, uid, entry, meta.get("source", ""), used)
        # Its meta.json reads the same in both versions, and keeps its format, so no kill can leave a mixture.
        os.rename(old, store.entry(key))


# enroot's directories


def drop_if_roots(parent: int, name: str) -> None:
    """Up to release 0.2, a group's directory below an open one was made with root's group."""
    with suppress(OSError):
        status = os.lstat(name, dir_fd=parent)
        if (status.st_uid, status.st_gid, status.st_mode & 0o1777) == (0, 0, 0o1770):
            os.rmdir(name, dir_fd=parent)
