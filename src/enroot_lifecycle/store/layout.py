"""The store on disk, and our mounts. No user can write to any of it but the top of their own overlays.

STORE/v2/images/image.KEY-COPY/meta.json
                              /index                     for noticing lost files
                              /private/tree/.container   the unpacked image, or layer
                              /layers/PLACE.KEY-COPY     for a registry's image, the entries of its layers
         UID/use.KEY-COPY                                its mtime is the user's last use of that entry.
                                                         Of a layer, it says that they have shown its bytes
             overlay.RUN.KEY-COPY.OWNER.RANDOM/private   its upper and work directories
                                              /record.json
                                              /tie       a link that describes a named container's mount point
                                              /reader    a link that names a lazy image's FUSE process

/run/enroot-lifecycle/stores/DEVICE.INODE                STORE, as we reach it while it is covered
                      overlays/overlay.*/root            the overlay
                                        /lower           what it is about to stand on
                                        /home            a link to its directory in the store

An overlay's name alone says who owns it and what it stands on, so no damaged file can cost a container its
image. `legacy.py` knows the earlier layouts.
"""

from __future__ import annotations

import os
import stat

from enroot_lifecycle.config.settings import Paths
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.files import STAGING, TRASH
from enroot_lifecycle.linux.mounts import IN_RAM, MountTable
from enroot_lifecycle.linux.paths import our_directory
from enroot_lifecycle.policy.facts import JOB, NAME, Item, Tie, key_of
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import choose_place, store_places
from enroot_lifecycle.state.records import parse_run
from enroot_lifecycle.store import legacy
from enroot_lifecycle.text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

LAYOUT = "v2"
# Of the JSON files. Release 0.2 wrote 2, and leaves alone what has 3.
FORMAT = 3
RUN = "/run/enroot-lifecycle"
BINDS, MOUNTS = f"{RUN}/stores", f"{RUN}/overlays"
IMAGE, OVERLAY, USE = "image.", "overlay.", "use."
TOP, LAYERS = ".container", "layers"
READER, TIE = "reader", "tie"


def root_of(overlay: str) -> str:
    """Where the overlay with this directory in the store is mounted."""
    return f"{MOUNTS}/{os.path.basename(overlay)}/root"


def lower_of(overlay: str) -> str:
    return f"{MOUNTS}/{os.path.basename(overlay)}/lower"


def bind_of(place: os.stat_result) -> str:
    return f"{BINDS}/{place.st_dev}.{place.st_ino}"


def is_finished(overlay: str) -> bool:
    """An overlay is closed to its user until it is whole."""
    try:
        return bool(os.lstat(overlay).st_mode & stat.S_IXOTH)
    except FileNotFoundError:
        return False


def known_places(paths: Paths, state: State) -> list[str]:
    """Also those that earlier cluster files named."""
    return list(dict.fromkeys([*store_places(paths), *state.note("stores").get("paths", [])]))


class Store:
    """`place` is where it lies, and `top` is the path by which we reach it."""

    def __init__(self, place: str, mounts: MountTable, create: bool = False, moved: bool = False) -> None:
        self.top = self.place = our_directory(place, "paths.store", mounts, create)
        with suppress(OSError):
            if os.path.samestat(status := os.stat(self.place), os.stat(bind := bind_of(status))):
                self.top = bind
        self.path = f"{self.top}/{LAYOUT}"
        self.layouts = [*(f"{self.place}/{name}" for name in legacy.LAYOUTS), self.path]
        self.images, self.moved, self._mounts = f"{self.path}/images", moved, mounts
        self.in_ram = mounts.covering(self.place).kind in IN_RAM

    def make_directories(self) -> None:
        files.make_directory(self.path, 0o711)
        files.make_directory(self.images, 0o700)

    def again(self) -> Store:
        """After it may have been covered."""
        return Store(self.place, self._mounts, moved=self.moved)

    @classmethod
    def make(cls, paths: Paths, state: State) -> Store:
        store = cls(place := choose_place(paths, state.mounts), state.mounts, create=True)
        try:
            store.make_directories()
        except OSError:
            # Another job's first use may just have covered it.
            (store := store.again()).make_directories()
        state.write_note("stores", paths=sorted({*state.note("stores").get("paths", []), place}))
        return store

    @classmethod
    def find_all(cls, paths: Paths, mounts: MountTable, state: State) -> list[Store]:
        """Also those in other places than today's, which are emptied as their containers go."""
        found: dict[str, Store] = {}
        place = choose_place(paths, mounts)
        for top in dict.fromkeys([place, *known_places(paths, state)]):
            # What lies in a directory that is not root's alone is not ours.
            with suppress(FileNotFoundError, Failure):
                store = cls(top, mounts, moved=top != place)
                found.setdefault(store.place, store)
        return list(found.values())

    def directory(self, uid: int, create: bool = False) -> str:
        if create:
            files.make_directory(f"{self.path}/{uid}", 0o711, reader=uid)
        return f"{self.path}/{uid}"

    def directories(self, uid: int) -> list[str]:
        """All that can hold something of the user's. Entries in the making are root's."""
        return [*(f"{layout}/{uid}" for layout in self.layouts), *([] if uid else [self.images])]

    def users(self) -> list[int]:
        names = [name for layout in self.layouts for name in files.names_in(layout)]
        return sorted(
            {int(name) for name in names if is_number(name)} | ({0} if "images" in names else set())
        )

    def is_used_by(self, uid: int) -> bool:
        return any(name.startswith(USE) for name in files.names_in(self.directory(uid)))

    def item(self, kind: str, uid: int, path: str) -> Item:
        directory, _, name = path.rpartition("/")
        item = Item(kind=kind, uid=uid, directory=directory, name=name, in_store=True, in_ram=self.in_ram)
        return item.replace(shown_in=directory.replace(self.top, self.place, 1))

    def entry(self, name: str) -> str:
        return f"{self.images}/{IMAGE}{name}"

    def copies_of(self, key: str) -> list[str]:
        """The newest first. There are several only while a damaged one still has overlays."""
        return sorted((name for name in self.entry_names() if key_of(name) == key), reverse=True)

    def entry_names(self) -> list[str]:
        return [name[len(IMAGE) :] for name in files.names_in(self.images) if name.startswith(IMAGE)]

    def overlays_of(self, uid: int) -> list[Item]:
        """By their names alone."""
        paths = (f"{each}/{name}" for each in self.directories(uid) for name in files.names_in(each))
        return [overlay for path in paths if (overlay := self.overlay_at(uid, path))]

    def layers_of(self, entry: str) -> list[str]:
        """The top one first. They are names of files, which no power cut leaves half written."""
        return [name.partition(".")[2] for name in sorted(files.names_in(f"{self.entry(entry)}/{LAYERS}"))]

    def pins(self) -> set[str]:
        """The entries that overlays stand on."""
        named = {overlay.image for uid in self.users() for overlay in self.overlays_of(uid) if overlay.image}
        return named.union(*map(self.layers_of, named))

    def listed_layers(self) -> set[str]:
        return set[str]().union(*map(self.layers_of, self.entry_names()))

    def overlay_at(self, uid: int, path: str) -> Item | None:
        """What the name of an overlay's directory says."""
        item = self.item("overlay", uid, path)
        if not (item.name.startswith(OVERLAY) and (parsed := parse_run(item.name[len(OVERLAY) :]))):
            return None
        image, *rest = parsed[1].split(".")
        owner = rest[0] if len(rest) > 1 else JOB
        run = None if owner == NAME else parsed[0]
        return legacy.amend(self, item.replace(run=run, owner=owner, image=image, target=root_of(path)))

    def overlay_behind(self, uid: int, target: str) -> Item | None:
        """The user's overlay that a path leads into, with that path's place in it. It may be gone."""
        ours = self.directory(uid)
        earlier = [(f"{layout}/{uid}",) * 2 for layout in self.layouts[:-1]]
        for above, directory in ((MOUNTS, ours), (f"{self.place}/{LAYOUT}/{uid}", ours), *earlier):
            if target.startswith(f"{above}/"):
                name, _, rest = target[len(above) + 1 :].partition("/")
                overlay = self.overlay_at(uid, f"{directory}/{name}")
                return overlay and overlay.replace(place=rest.partition("/")[2])
        return None

    def is_foreign(self, path: str) -> bool:
        """Whether it lies in a version of the store that this release does not know."""
        known = tuple(f"{self.place}/{name}/" for name in (*legacy.LAYOUTS, LAYOUT))
        return path.startswith(f"{self.place}/v") and not path.startswith(known)

    def items(self, uid: int, state: State) -> Iterator[Item]:
        """The user's overlays, and what unfinished work has left."""
        for directory in self.directories(uid):
            for name in files.names_in(directory):
                item = self.item("trash", uid, f"{directory}/{name}")
                if name.startswith(STAGING):
                    key = name.removeprefix(STAGING)
                    busy = "it is being unpacked" if state.is_locked(locks.image(key)) else ""
                    item = item.replace(kind="staging", image=key, busy=busy)
                elif overlay := self.overlay_at(uid, item.path):
                    item = self._with_record(overlay, state)
                elif not name.startswith(TRASH):
                    continue
                with suppress(FileNotFoundError):
                    yield with_status(item)

    def _with_record(self, item: Item, state: State) -> Item:
        if item.owner == NAME:
            item = item.replace(tie=read_tie(item.path))
        if state.is_locked(legacy.lock_of(self, item) or locks.overlay(item.path)):
            return item.replace(busy="it is still being made")
        record = files.read_json(f"{item.path}/record.json")
        if files.is_newer(record, FORMAT):
            return item.replace(busy="a newer release made it", foreign=True)
        item = item.replace(home=record.get("data"), disk=record.get("disk"), moved=bool(record.get("moved")))
        return item.replace(label=os.path.basename(item.tie.place) if item.tie else record.get("name"))


def overlay_behind(stores: Sequence[Store], uid: int, target: str) -> Item | None:
    """A path under /run does not say which store holds the overlay."""
    found = list(filter(None, (store.overlay_behind(uid, target) for store in stores)))
    return min(found, key=lambda overlay: not os.path.isdir(overlay.path), default=None)


def read_tie(overlay: str) -> Tie | None:
    try:
        inode, made, mark, place = os.readlink(f"{overlay}/{TIE}").split(" ", 3)
        return Tie(inode=int(inode), made=int(made), mark=int(mark), place=place)
    except (OSError, ValueError):
        return None


def with_status(item: Item) -> Item:
    status = os.lstat(item.path)
    return item.replace(inode=status.st_ino, device=status.st_dev, changed=status.st_ctime)
