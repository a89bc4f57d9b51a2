"""The store's entries: which there are, who uses them, and whether they are whole."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress

from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.clock import boot_id
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store import seal, unmounting
from enroot_lifecycle.store.layout import FORMAT, IMAGE, TOP, USE, Store, with_status

TORN = "the node went down before it was safely on disk"


def describe(store: Store, path: str, thorough: bool = False) -> Item:
    """Of either version. Unless `thorough`, the cost does not grow with the image."""
    item = with_status(store.item("image", 0, path))
    item, directory = item.replace(image=item.name[len(IMAGE) :]), item.directory
    meta = files.read_json(f"{path}/meta.json")
    if files.is_newer(meta, FORMAT if directory == store.images else 1):
        return item.replace(busy="a newer release made it")
    try:
        item = item.replace(source=str(meta["source"]), size=int(meta["size"]), inodes=int(meta["inodes"]))
        if not meta["synced"] and meta["boot"] != boot_id():
            return item.replace(broken=TORN)
    except (KeyError, TypeError, ValueError):
        return item.replace(broken="its meta.json is damaged, or cannot be read")
    if directory == store.images:
        whole = seal.is_whole(path, thorough)
    else:
        whole = os.geteuid() != 0 or os.path.lexists(f"{path}/private/tree/{TOP}")
    return item.replace(
        broken="the store has moved" if store.moved else "" if whole else "it has lost files", lossy=not whole
    )


def note_use(store: Store, uid: int, entry: Item, source: str) -> None:
    """The note is all that a user's `status` learns of an entry. Nothing depends on it but their share."""
    path = f"{store.directory(uid, create=True)}/{USE}{entry.image}"
    # In place, so that a kill leaves nothing else.
    with suppress(OSError), open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        files.let_read(file.fileno(), uid)
        file.write(json.dumps({"format": FORMAT, "source": source, "size": entry.size}))


def note_end_of_use(store: Store, overlay: Item) -> None:
    old = f"{store.old_path}/{overlay.uid}/{IMAGE}{overlay.image}/private"
    for path in (f"{store.directory(overlay.uid)}/{USE}{overlay.image}", old):
        with suppress(FileNotFoundError):
            os.utime(path)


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
        yield from _old_entries(store, uid)
        for name, moment in uses(store, uid).items():
            users.setdefault(name, {})[uid] = moment
    there = {name[len(IMAGE) :] for name in files.names_in(store.images) if name.startswith(IMAGE)}
    whole = set()
    for name in sorted({*there, *users}, reverse=True):
        try:
            item = describe(store, store.entry(name), thorough)
        except FileNotFoundError:
            item = _noted(store, name).replace(broken="something else has removed it")
        if not (item.broken or item.busy):
            item = item.replace(broken="a newer copy has replaced it" * (key_of(name) in whole))
            whole.add(key_of(name))
        used, uid = max(((moment, uid) for uid, moment in users.get(name, {}).items()), default=(None, 0))
        source = source_for(store, uid, item) or (item.source if uid == 0 else None)
        yield item.replace(uid=uid, used=used, users=users.get(name, {}), source=source)


def entries_seen_by(store: Store, uid: int) -> Iterator[Item]:
    """What a user can tell without root."""
    yield from _old_entries(store, uid)
    for name, moment in uses(store, uid).items():
        note = files.read_json(f"{store.directory(uid)}/{USE}{name}")
        item = _noted(store, name).replace(source=note.get("source"), size=note.get("size"))
        yield item.replace(uid=uid, used=moment, users={uid: moment}, busy="other users may use it too")


def _noted(store: Store, name: str) -> Item:
    item = store.item("image", 0, store.entry(name))
    return item.replace(image=name, device=os.stat(store.top).st_dev, size=0, inodes=0)


def _old_entries(store: Store, uid: int) -> Iterator[Item]:
    for name in files.names_in(directory := f"{store.old_path}/{uid}"):
        with suppress(FileNotFoundError):
            if name.startswith(IMAGE):
                item = describe(store, f"{directory}/{name}")
                used = os.stat(private).st_mtime if os.path.exists(private := f"{item.path}/private") else 0
                yield item.replace(uid=uid, used=used, users={uid: used})


def make_durable_soon(state: State, uid: int, entry: Item) -> None:
    """For an entry that must outlive the boot, and so cannot wait for a sweep."""
    synced = files.read_json(f"{entry.path}/meta.json").get("synced")
    if not (synced or unmounting.sync_aside(state, uid, lambda: make_durable(entry))):
        make_durable(entry)


def make_durable(entry: Item) -> None:
    """Until its files are known to be on disk, an entry is trusted only in the boot that made it.

    The sweeper does this, so that no job waits for the sync.
    """
    meta = files.read_json(f"{entry.path}/meta.json")
    if meta.get("format") in (1, 2, FORMAT) and meta.get("boot") == boot_id() and not meta.get("synced"):
        directory = os.open(entry.path, os.O_RDONLY | NO_FOLLOW)
        try:
            syscalls.sync_filesystem(directory)
            # Through the descriptor, in case the entry has been replaced during the sync.
            reader = entry.uid if meta["format"] == 1 else None
            files.write_json(f"/proc/self/fd/{directory}/meta.json", meta | {"synced": True}, reader)
            # Without this note, a named container would not be mounted after a power cut.
            with open(f"/proc/self/fd/{directory}/meta.json", "rb") as note:
                os.fsync(note)
            os.fsync(directory)
        finally:
            os.close(directory)
