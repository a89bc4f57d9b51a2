"""The store's entries: which there are, who uses them, and whether they are whole."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress

from enroot_lifecycle.linux import files, programs, syscalls
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store import integrity, unmounting
from enroot_lifecycle.store.layout import FORMAT, IMAGE, TOP, USE, Store, with_status

TORN = "the node went down before it was safely on disk"


def tree_of(entry: str) -> str:
    return f"{entry}/private/tree"


def count_files(entry: str, deadline: Deadline) -> int:
    return len(
        programs.run(["find", f"{tree_of(entry)}/{TOP}", "-printf", "."], deadline, check=False).output
    )


def describe(store: Store, path: str, thorough: bool = False) -> Item:
    """Unless `thorough`, the cost does not grow with the image."""
    item = with_status(store.item("image", 0, path))
    item = item.replace(image=item.name[len(IMAGE) :])
    meta = files.read_json(f"{path}/meta.json")
    if files.is_newer(meta, FORMAT):
        return item.replace(busy="a newer release made it")
    try:
        item = item.replace(source=str(meta["source"]), size=int(meta["size"]), inodes=int(meta["inodes"]))
        item = item.replace(unpack_seconds=meta.get("seconds"))
        if not meta["synced"] and meta["boot"] != boot_id():
            return item.replace(broken=TORN)
    except (KeyError, TypeError, ValueError):
        return item.replace(broken="its meta.json is damaged, or cannot be read")
    whole = integrity.is_whole(path, thorough)
    return item.replace(
        broken="the store has moved" if store.moved else "" if whole else "it has lost files", lossy=not whole
    )


def note_use(store: Store, uid: int, entry: Item, source: str, when: float | None = None) -> None:
    """The note is all that a user's `status` learns of an entry. Nothing depends on it but their share."""
    path = f"{store.directory(uid, create=True)}/{USE}{entry.image}"
    # In place, so that a kill leaves nothing else.
    with suppress(OSError), open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        files.let_read(file.fileno(), uid)
        file.write(json.dumps({"format": FORMAT, "source": source, "size": entry.size}))
        file.flush()
        os.utime(path, None if when is None else (when, when))


def note_end_of_use(store: Store, overlay: Item) -> None:
    with suppress(FileNotFoundError):
        os.utime(f"{store.directory(overlay.uid)}/{USE}{overlay.image}")


def source_for(store: Store, uid: int, entry: Item) -> str | None:
    """The path by which this user knows the image. Another's may be private."""
    return files.read_json(f"{store.directory(uid)}/{USE}{entry.image}").get("source")


def uses(store: Store, uid: int) -> dict[str, float]:
    """When the user last used each entry."""
    found = {}
    for name in files.names_in(directory := store.directory(uid)):
        with suppress(FileNotFoundError):
            if name.startswith(USE):
                found[name[len(USE) :]] = os.lstat(f"{directory}/{name}").st_mtime
    return found


def every_entry(store: Store, thorough: bool = False) -> Iterator[Item]:
    """Each counts as its last user's."""
    users: dict[str, dict[int, float]] = {}
    for uid in store.users():
        for name, moment in uses(store, uid).items():
            users.setdefault(name, {})[uid] = moment
    whole = set()
    for name in sorted({*store.entry_names(), *users}, reverse=True):
        try:
            item = describe(store, store.entry(name), thorough)
        except FileNotFoundError:
            item = _noted(store, name).replace(broken="something else has removed it")
        if not (item.broken or item.busy):
            if key_of(name) in whole:
                item = item.replace(broken="a newer copy has replaced it")
            whole.add(key_of(name))
        used, uid = max(((moment, uid) for uid, moment in users.get(name, {}).items()), default=(None, 0))
        source = source_for(store, uid, item) or (item.source if uid == 0 else None)
        yield item.replace(uid=uid, used=used, users=users.get(name, {}), source=source)


def entries_seen_by(store: Store, uid: int) -> Iterator[Item]:
    """What a user can tell without root."""
    for name, moment in uses(store, uid).items():
        note = files.read_json(f"{store.directory(uid)}/{USE}{name}")
        item = _noted(store, name).replace(source=note.get("source"), size=note.get("size"))
        yield item.replace(uid=uid, used=moment, users={uid: moment}, busy="other users may use it too")


def _noted(store: Store, name: str) -> Item:
    item = store.item("image", 0, store.entry(name))
    return item.replace(image=name, device=os.stat(store.top).st_dev, size=0, inodes=0)


def make_durable_soon(state: State, uid: int, entry: str) -> None:
    """For an entry that must outlive the boot, and so cannot wait for a sweep."""
    synced = files.read_json(f"{entry}/meta.json").get("synced")
    if not (synced or unmounting.sync_aside(state, uid, lambda: make_durable(entry))):
        make_durable(entry)


def make_durable(entry: str) -> None:
    """Until its files are known to be on disk, an entry is trusted only in the boot that made it.

    The sweeper does this, so that no job waits for the sync.
    """
    meta = files.read_json(f"{entry}/meta.json")
    if not files.is_newer(meta, FORMAT) and meta.get("boot") == boot_id() and not meta.get("synced"):
        directory = os.open(entry, os.O_RDONLY | NO_FOLLOW)
        try:
            syscalls.sync_filesystem(directory)
            # Through the descriptor, in case the entry has been replaced during the sync.
            files.write_json(f"/proc/self/fd/{directory}/meta.json", meta | {"synced": True})
            # Without this note, a named container would not be mounted after a power cut.
            with open(f"/proc/self/fd/{directory}/meta.json", "rb") as note:
                os.fsync(note)
            os.fsync(directory)
        finally:
            os.close(directory)
