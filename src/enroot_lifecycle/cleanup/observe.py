"""Gathers what a user has on the node. It changes nothing, and follows no link of a user's."""

from __future__ import annotations

import errno
import os
import stat
import time

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import cache_layout
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import NOGROUP, Account
from enroot_lifecycle.linux.files import STAGING, TRASH
from enroot_lifecycle.linux.mounts import IN_RAM, MountTable
from enroot_lifecycle.linux.paths import NO_FOLLOW, Cursor, NotLocal, open_directory
from enroot_lifecycle.policy.facts import NAME, Inventory, Item, Record, Tie
from enroot_lifecycle.policy.plan import UNPACKING
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.state import events, fallbacks, locks, records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.state.records import ENSURED, KEPT
from enroot_lifecycle.store.layout import MOUNTS, Store, overlay_behind
from enroot_lifecycle.text import is_number
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Sequence

    from enroot_lifecycle.linux.processes import Usage

MOUNT_POINT = "it is a mount point"
HEX = frozenset("0123456789abcdef")


class Owner(Value):
    account: Account
    data: Sequence[str]
    others: Sequence[tuple[str, str]] = ()  # more directories, each with its role

    @classmethod
    def of(cls, record: Record) -> Owner:
        account = Account(uid=record.uid, gid=NOGROUP if record.gid is None else record.gid)
        return cls(account=account, data=[record.data] if record.data else [])


def _kind(name: str, role: str) -> str | None:
    """What a name is, in a directory that is for `role`: the kind that it holds, or "temp"."""
    if name.startswith(TRASH):
        return "trash"
    if role == "import":
        return role if pyxis.import_file_job(name) else None
    if role == "layer":
        digest, _, download = name.partition(".")
        return role if len(digest) == 64 and HEX.issuperset(digest) and len(download) in (0, 10) else None
    if role == "pulled":
        return role if name.startswith((cache_layout.ENTRY, cache_layout.IMPORT)) else None
    if name.startswith(STAGING):
        return "staging"
    if role == "temp":
        return None
    if role == "moved":
        return "other"
    if fallbacks.job_of(name) is not None:
        return "note"
    return "container" if name.startswith(pyxis.PREFIX) else "other"


class Observer:
    """One look at the node. A directory that many users share is read once."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.mounts = MountTable()
        self.stores = Store.find_all(node.settings.paths, self.mounts, node.state)
        self.passed_over: list[str] = []
        self._listed: set[str] = set()
        self._absent: set[str] = set()
        self._listings: dict[tuple[str, str], dict[int, list[Item]]] = {}
        self._stored: dict[int, list[Item]] = {}

    def _in_stores(self, uid: int) -> list[Item]:
        if uid not in self._stored:
            self._stored[uid] = [item for store in self.stores for item in store.items(uid, self.node.state)]
        return self._stored[uid]

    def inventory(self, owner: Owner) -> Inventory:
        uid, state = owner.account.uid, self.node.state
        # Records first: a record is dropped only if nothing of its job is seen after it was read.
        found = [
            record.replace(preparing=state.is_locked(locks.job(record.run.job)))
            for record in records.read(state, uid)
        ]
        data = [*owner.data, *(record.data for record in found if record.data and record.before is not None)]
        # Without its record, a named overlay is taken to have its name where the cluster file says.
        stored = [
            i.replace(home=i.home or next(iter(owner.data), None)) if i.owner == NAME else i
            for i in self._in_stores(uid)
        ]
        named = [item for item in stored if item.owner == NAME and item.home]
        data += [item.home for item in named if item.home and not item.moved]
        places = {item.home or "": "moved" for item in named} | dict.fromkeys(data, "container")
        imports = (f"{self.node.settings.pyxis.runtime_path}/{uid}", "import")
        items: dict[str, Item] = {}
        problems = []
        for path, role in [*places.items(), *owner.others, imports]:
            try:
                theirs = self.listing(path, role).get(uid, ())
            except OSError as error:
                if role == "container":
                    problems.append(explain(error).message)
                theirs = self._by_name(path, stored) if error.errno == errno.EOVERFLOW else []
            items |= {item.path: item for item in theirs if role != "moved" or item.owner}
        # A directory that has been deleted is as good as listed, unless its whole disk is away.
        disks = {item.home: item.disk for item in named if item.home and item.disk}
        listed = {
            path
            for path in places
            if (path in self._listed or (path in disks and path in self._absent))
            and disks.get(path, disk := self.mounts.covering(path).point) == disk
        }
        stored = [self._with_other_names(item, items) if item.owner == NAME else item for item in stored]
        return Inventory(
            uid=uid, records=found, items=[*items.values(), *stored], problems=problems, listed=listed
        )

    def _by_name(self, path: str, stored: Sequence[Item]) -> list[Item]:
        """The overlays' containers in a directory that holds too many names to list."""
        with suppress(OSError, Failure), open_directory(path, self.mounts) as cursor:
            labels = {item.label for item in stored if item.label and item.home == path}
            return [
                item for label in labels if (item := self._item(cursor, label, "container")) and item.owner
            ]
        return []

    def _with_other_names(self, overlay: Item, seen: Collection[str]) -> Item:
        """Its owner may have moved the directory that holds its name."""
        if overlay.busy or not (root := self.mounts.visible.get(overlay.target or "")):
            return overlay
        parts = [each.point for each in self.mounts.mounts if each.device == root.device and each.root != "/"]
        known = not parts or any(point in seen for point in parts)
        return overlay if known else overlay.replace(busy=f"it is mounted at {parts[0]}")

    def listing(self, path: str, role: str, local_only: bool = True) -> dict[int, list[Item]]:
        """The directory's items by owner; none if other nodes may share it, or a user's link leads to it."""
        if (path, role) not in self._listings:
            by_owner: dict[int, list[Item]] = {}
            try:
                with open_directory(path, self.mounts if local_only else None) as cursor:
                    for name in cursor.names():
                        if (kind := _kind(name, role)) and (item := self._item(cursor, name, kind)):
                            by_owner.setdefault(item.uid, []).append(item)
                self._listed.add(path)
            except FileNotFoundError:
                by_owner = {}
                self._absent.add(path)
            except Failure as error:
                if role == "container" or not isinstance(error, NotLocal):
                    self.passed_over.append(error.message)
            self._listings[path, role] = by_owner
        return self._listings[path, role]

    def _item(self, cursor: Cursor, name: str, kind: str) -> Item | None:
        item = Item(
            kind=kind,
            uid=cursor.status.st_uid,
            directory=cursor.path,
            name=name,
            device=cursor.status.st_dev,
            in_ram=self.mounts.covering(cursor.path).kind in IN_RAM,
        )
        # Not a container to enroot, but a name that a user has hidden still holds its overlay.
        hidden = kind == "other" and name.startswith(".")
        mount = self.mounts.visible.get(item.path)
        if mount and mount.kind != "overlay":
            return None if hidden else item.replace(busy=MOUNT_POINT, changed=cursor.status.st_ctime)
        try:
            status = os.lstat(name, dir_fd=cursor.fd)
            item = item.replace(uid=status.st_uid, inode=status.st_ino, changed=status.st_ctime)
            item = item.replace(mark=item.inode)
            if kind in ("container", "other", "staging") and (name_of := self._as_name(cursor, item, status)):
                return name_of if name_of.owner == NAME or not hidden else None
            if mount or hidden:
                return None if hidden else item.replace(busy=MOUNT_POINT)
            if kind in ("import", "layer", "note"):
                used = max(status.st_atime, status.st_mtime)
                used = status.st_ctime if used > time.time() else used
                regular = stat.S_ISREG(status.st_mode)
                return item.replace(size=status.st_blocks * 512, inodes=1, used=used) if regular else None
            if stat.S_ISLNK(status.st_mode):
                return self._link(item, cursor.below(os.readlink(name, dir_fd=cursor.fd)))
            if not stat.S_ISDIR(status.st_mode):
                return None if kind == "other" else item
            if self.mounts.holds_mount(item.path):
                item = item.replace(busy="it holds a mount")
            return _look_inside(cursor, item)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            return item.replace(busy=f"cannot look at it: {explain(error).message}")

    def _as_name(self, cursor: Cursor, item: Item, status: os.stat_result) -> Item | None:
        """The item as a name of one of its owner's overlays, if it is one."""
        if stat.S_ISLNK(status.st_mode):
            target = cursor.below(os.readlink(item.name, dir_fd=cursor.fd))
            if not (behind := overlay_behind(self.stores, item.uid, target)):
                return None
            if behind.run:
                return item.replace(
                    kind="container", run=behind.run, owner=behind.owner, target=behind.target
                )
            overlay = next((each for each in self._in_stores(item.uid) if each.path == behind.path), behind)
            return self._name_of(overlay, item.replace(link=target, place=behind.place))
        tied = [(overlay, overlay.tie) for overlay in self._in_stores(item.uid) if overlay.tie]
        if mount := self.mounts.visible.get(item.path):
            for overlay, tie in tied:
                root = self.mounts.visible.get(f"{MOUNTS}/{overlay.name}/root")
                if root and root.device == mount.device:
                    place = mount.root.removesuffix("//deleted")[1:]
                    return self._name_of(overlay, item.replace(mounted=True, inode=tie.inode, place=place))
        elif stat.S_ISDIR(status.st_mode) and (
            fitting := [pair for pair in tied if _fits(*pair, item, status)]
        ):
            overlay, tie = max(fitting, key=lambda pair: (pair[1].made == status.st_mtime_ns, pair[1].made))
            return self._name_of(overlay, item.replace(place=tie.place))
        return None

    def _name_of(self, overlay: Item, item: Item) -> Item:
        item = item.replace(owner=NAME, target=overlay.target, busy=overlay.busy)
        if overlay.tie:
            item = item.replace(mark=overlay.tie.mark, changed=overlay.tie.made / 1e9)
        # Root reads the upper directory, which is there even while the overlay is not mounted.
        top = overlay.target if os.geteuid() else f"{overlay.path}/private/upper"
        with suppress(OSError, Failure), open_directory(f"{top}/{item.place}", self.mounts) as cursor:
            return _with_times(item, cursor.fd)
        return item

    def _link(self, item: Item, target: str) -> Item:
        if any(store.is_foreign(target) for store in self.stores):
            return item.replace(busy="a newer release made it")
        # `ensure` gives the prolog's container a second name by a link beside it.
        job = _job_in(item.name)
        beside = os.path.dirname(target) == item.directory and _job_in(target) == job
        return item.replace(target=target, ensured=job if beside else None)

    def state_files(self) -> Iterator[Item]:
        """Those that can outlive their use: half-written files, and logs."""
        state = self.node.state
        owners = {state.path: 0} | {state.user_directory(uid): uid for uid in state.users()}
        for directory, uid in owners.items():
            for name in files.names_in(directory):
                if name.startswith(files.TEMPORARY) or name in (events.FILE, events.OLDER):
                    busy = "it is being written" if files.is_being_written(name) else ""
                    item = Item(kind="debris", uid=uid, directory=directory, name=name, busy=busy)
                    with suppress(FileNotFoundError):
                        yield item.replace(changed=os.lstat(item.path).st_mtime)

    def with_use(self, inventory: Inventory, usage: Usage) -> Inventory:
        def marked(item: Item) -> Item:
            if item.busy or item.kind in ("image", "other"):
                return item
            # Where a link of the user's leads is not for root to look at.
            path = item.target if item.owner and item.target else item.path
            busy = usage.reason(self.mounts.locate(item.target or item.path), item.uid, path=path)
            if item.uid == 0 and item.kind in ("container", "overlay"):
                busy = busy or usage.hidden
            return item.replace(busy=busy) if busy else item

        return inventory.replace(items=[marked(item) for item in inventory.items])


def _fits(overlay: Item, tie: Tie, item: Item, status: os.stat_result) -> bool:
    """Whether the directory is the overlay's placeholder. An inode's number alone is soon another's."""
    if status.st_ino == tie.inode and status.st_mtime_ns == tie.made:
        return True
    # It may have been touched, or restored from a backup.
    return not stat.S_IMODE(status.st_mode) & 0o777 and (
        status.st_ino == tie.inode or item.name == overlay.label
    )


def _job_in(name: str) -> int | None:
    number = name.rpartition("_")[2]
    return int(number) if is_number(number) else None


def _look_inside(cursor: Cursor, item: Item) -> Item:
    reading = os.O_RDONLY if item.kind in ("staging", "pulled") else os.O_PATH
    with files.Descriptor(item.name, reading | NO_FOLLOW, cursor.fd) as inside, suppress(FileNotFoundError):
        if item.kind == "staging":
            from enroot_lifecycle.linux import staging

            return item.replace(busy=UNPACKING) if staging.is_held(inside) else item
        if item.kind == "pulled":
            return cache_layout.describe_entry(item, inside)
        job = _job_in(item.name)
        if job and os.access(ENSURED + item.name, os.F_OK, dir_fd=inside, follow_symlinks=False):
            item = item.replace(ensured=job)
        return _with_times(item, inside)
    return item


def _with_times(item: Item, container: int) -> Item:
    with suppress(FileNotFoundError):
        item = item.replace(kept=os.lstat(f"{KEPT}{item.mark}", dir_fd=container).st_ctime)
    # Each start of a container touches its .lock; all other times in it are the image's. A user can set
    # the mtime to the future, but not the ctime.
    with suppress(FileNotFoundError):
        lock = os.lstat(".lock", dir_fd=container)
        item = item.replace(used=min(lock.st_mtime, lock.st_ctime))
    return item
