"""The store's entries: which there are, who uses them, and whether they are whole."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from functools import partial

from enroot_lifecycle.light import to_json
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.policy.collect import fold_layers
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.store import cover, integrity, unmounting
from enroot_lifecycle.store.layout import FORMAT, IMAGE, TOP, USE, Store, with_status
from enroot_lifecycle.store.overlay import NoOverlay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TORN = "the node went down before it was safely on disk"
# An empty file in an entry.
OUTDATED = "outdated"


def tree_of(entry: str) -> str:
    return f"{entry}/private/tree"


def layer_of(image: str) -> str:
    """The source of a layer's entry."""
    return f"a layer of {image}"


def trees_of(store: Store, name: str) -> list[str]:
    """What an overlay on the entry stands on, the top one first."""
    return [tree_of(store.entry(each)) for each in store.layers_of(name) or [name]]


def count_files(trees: list[str], deadline: Deadline) -> int:
    from enroot_lifecycle.linux import programs

    command = ["find", *(f"{tree}/{TOP}" for tree in trees), "-printf", "."]
    return len(programs.run(command, deadline, check=False).output)


def describe(store: Store, path: str, thorough: bool = False, for_use: bool = True) -> Item:
    """Unless `thorough`, the cost does not grow with the image. Only `for_use` is a sample of it checked."""
    item = with_status(store.item("image", 0, path))
    item = item.replace(image=item.name[len(IMAGE) :])
    meta = files.read_json(f"{path}/meta.json")
    if files.is_newer(meta, FORMAT):
        return item.replace(busy="a newer release made it")
    try:
        item = item.replace(source=str(meta["source"]), size=int(meta["size"]), inodes=int(meta["inodes"]))
        item = item.replace(unpack_seconds=meta.get("seconds"))
        item = item.replace(layers=dict(meta.get("layers", {})))
        if not meta["synced"] and meta["boot"] != boot_id():
            return item.replace(broken=TORN)
    except (KeyError, TypeError, ValueError):
        return item.replace(broken="its meta.json is damaged, or cannot be read")
    is_whole = integrity.is_whole(path, thorough) if thorough or for_use else integrity.is_there(path)
    if not (is_whole and _has_its_layers(store, item, thorough)):
        item = item.replace(broken="it has lost files", lossy=True)
    elif os.path.lexists(f"{path}/{OUTDATED}"):
        item = item.replace(broken="its file has been replaced, renamed or deleted")
    return item.replace(broken="the store has moved") if store.moved else item


def _has_its_layers(store: Store, image: Item, thorough: bool) -> bool:
    """A warm step cannot afford to look into each of a hundred."""
    paths = list(map(store.entry, store.layers_of(str(image.image)))) if image.layers else []
    is_whole = partial(integrity.is_whole, thorough=True) if thorough else integrity.is_there
    return len(paths) == len(image.layers) and all(map(is_whole, paths))


def whole_copy(store: Store, key: str, notes: list[str] | None = None) -> Item | None:
    """`notes` gains the reasons for which a copy is passed over."""
    for path in map(store.entry, store.copies_of(key)):
        with suppress(FileNotFoundError):
            found = describe(store, path, thorough=not cover.is_checked(store, path))
            if found.busy:
                raise NoOverlay(f"cannot use the store's entry: {found.busy}")
            if not found.broken:
                cover.note_checked(store, path)
                return found
            note = f"the store's earlier copy is not used, since {found.broken}"
            if notes is not None and note not in notes:
                notes.append(note)
    return None


def note_use(store: Store, uid: int, entry: Item, source: str, when: float | None = None) -> None:
    """The note is all that a user's `status` learns of an entry. It counts toward their share."""
    path = f"{store.directory(uid, create=True)}/{USE}{entry.image}"
    # In place, so that a kill leaves nothing else.
    with suppress(OSError), open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        files.let_read(file.fileno(), uid)
        file.write(to_json({"format": FORMAT, "source": source, "size": entry.size, "layers": entry.layers}))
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


def every_entry(store: Store, thorough: bool = False) -> list[Item]:
    """Each counts as its last user's, and a layer as a part of an image that has it."""
    users: dict[str, dict[int, float]] = {}
    for uid in store.users():
        for name, moment in uses(store, uid).items():
            users.setdefault(name, {})[uid] = moment
    found, whole = [], set()
    for name in sorted({*store.entry_names(), *users}, reverse=True):
        try:
            item = describe(store, store.entry(name), thorough, for_use=False)
        except FileNotFoundError:
            item = _noted(store, name).replace(broken="something else has removed it")
        if not (item.broken or item.busy):
            if key_of(name) in whole:
                item = item.replace(broken="a newer copy has replaced it")
            whole.add(key_of(name))
        used, uid = max(((moment, uid) for uid, moment in users.get(name, {}).items()), default=(None, 0))
        source = source_for(store, uid, item) or (item.source if uid == 0 else None)
        found.append(item.replace(uid=uid, used=used, users=users.get(name, {}), source=source))
    return fold_layers(found, store.pins() if any(item.layers for item in found) else ())


def entries_seen_by(store: Store, uid: int) -> list[Item]:
    """What a user can tell without root."""
    found = []
    for name, moment in uses(store, uid).items():
        note = files.read_json(f"{store.directory(uid)}/{USE}{name}")
        item = _noted(store, name).replace(uid=uid, used=moment, users={uid: moment})
        item = item.replace(source=note.get("source"), size=note.get("size"), layers=note.get("layers", {}))
        found.append(item.replace(busy="other users may use it too"))
    return fold_layers(found, {overlay.image for overlay in store.overlays_of(uid)})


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
    layers = [f"{os.path.dirname(entry)}/{IMAGE}{name}" for name in meta.get("layers", ())]
    with ExitStack() as held:
        unsynced = {}
        for path in [*layers, entry] if _is_unsynced(meta) else ():
            # By descriptor, in case the entry is removed during the sync.
            held.callback(os.close, directory := os.open(path, os.O_RDONLY | NO_FOLLOW))
            if _is_unsynced(meta := files.read_json(note := f"/proc/self/fd/{directory}/meta.json")):
                unsynced[note] = meta
        if unsynced:
            syscalls.sync_filesystem(directory)
        for note, meta in unsynced.items():
            files.write_json(note, meta | {"synced": True})
            # Without this note, a named container would not be mounted after a power cut.
            for path in (note, os.path.dirname(note)):
                os.fsync(written := os.open(path, os.O_RDONLY))
                os.close(written)


def _is_unsynced(meta: dict[str, Any]) -> bool:
    return not files.is_newer(meta, FORMAT) and meta.get("boot") == boot_id() and not meta.get("synced")
