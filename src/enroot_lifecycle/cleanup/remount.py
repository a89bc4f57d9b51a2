"""Keeps each named container in step with its name: mounts it after a boot, and frees an emptied name.

A name that is a link, as release 0.2 made them, becomes a mount point here. Where a mount would do harm it
is a link instead, until a sweep finds it idle and makes it a plain directory.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from contextlib import suppress

from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.account import NOGROUP, Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy.facts import NAME, Item, Tie
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, entries, job_namespaces, legacy, named, overlay
from enroot_lifecycle.store.layout import FORMAT, Store, is_finished, root_of


def remount_named(node: Node, uid: int, deadline: Deadline) -> dict[str, Failure]:
    """Returns the names that cannot be used. Each is logged, and keeps what was written to it."""
    stores = Store.find_all(node.settings.paths, MountTable(), node.state)
    # A store that is covered meanwhile looks empty by the path that it had.
    if not any(_has_named(store, uid) or _has_named(store.again(), uid) for store in stores):
        return {}
    cover.keep_up_all(node)
    failures: dict[str, Failure] = {}
    with node.state.lock_user(uid, deadline):
        observer, account, data = Observer(node), Account(uid=uid, gid=NOGROUP), []
        with suppress(Failure):
            if "{gid}" not in node.settings.paths.data:
                data = [account.expand(node.settings.paths.data)]
        items = observer.inventory(Owner(account=account, data=data)).items
        binds = Binds(node.settings.enroot.program, observer.mounts)
        for item in (each for each in items if each.kind == "overlay" and each.owner == NAME):
            if item.foreign or not is_finished(item.path) or node.state.is_locked(locks.overlay(item.path)):
                continue
            names = [
                each for each in items if each.target == item.target and each.kind in ("container", "other")
            ]
            try:
                _NamedOverlay(observer, binds, item, deadline).run(names)
            except (OSError, Failure) as error:
                hint = f"what was written to it is in {item.path}/private/upper, which root can read"
                failure = Failure(f"cannot mount it again: {explain(error).message}", hint)
                node.journal.fail(uid, None, "failed", item.label or item.name, failure)
                failures |= {name.name: failure for name in names}
    return failures


def _has_named(store: Store, uid: int) -> bool:
    return any(f".{NAME}." in name for name in files.names_in(store.directory(uid)))


class _NamedOverlay:
    def __init__(self, observer: Observer, binds: Binds, item: Item, deadline: Deadline) -> None:
        self.node, self.mounts, self.binds = observer.node, observer.mounts, binds
        self.overlay, self.root, self.deadline = item, root_of(item.path), deadline
        self.store = next(store for store in observer.stores if item.path.startswith(f"{store.path}/"))
        self.record = files.read_json(f"{item.path}/record.json")
        gid = self.record.get("gid", os.lstat(f"{item.path}/private/upper").st_gid)
        self.account = Account(uid=item.uid, gid=gid)
        self.live = records.live(self.node.state, item.uid, self.node.boot)

    def run(self, found: Sequence[Item]) -> None:
        if not found:
            return self._follow_a_move()
        # More names than one are the links that `cp -a` made of a link.
        first, *others = sorted(
            found, key=lambda i: (bool(i.link), len(i.place), i.name != self.overlay.label)
        )
        self._update_record(data=first.directory, disk=self.mounts.covering(first.directory).point)
        if self.root not in self.mounts.visible:
            self._mount()
        with open_directory(first.directory, self.mounts) as data:
            names = named.Names(self.node, self.account, data.fd, self.deadline)
            first = self._where_it_is(first)
            if self._is_emptied(first):
                return self._free(names, found)
            place = first.place
            if named.harm_of_a_mount(self.node, self.binds, self.account, first.directory):
                others.insert(0, first)
                if not self.overlay.tie:
                    # A new link has another inode, and the owner's keep bears that of the old one.
                    made = int(first.changed * 1e9)
                    named.write_tie(self.overlay.path, Tie(inode=0, made=made, mark=first.mark, place=place))
            elif first.link:
                names.publish(self.overlay.path, place := self._put_under(first), first)
            elif not first.mounted:
                names.mount(self.overlay.path, place := self._put_under(first), first.name, first.mark)
            elif self.overlay.tie:
                named.write_tie(self.overlay.path, self.overlay.tie.replace(place=place))
            for other in others:
                target = f"{self.root}/{place}{other.place.removeprefix(first.place)}"
                if other.link != target and is_within(other.place, first.place):
                    names.link(other, target)
        # A job may be copying or exporting the container by its earlier path.
        if self.overlay.target != self.root and not (
            self.live and self.overlay.target in self.mounts.visible
        ):
            for point in legacy.mount_points(self.overlay.path):
                overlay.remove_point(point, syscalls.MNT_DETACH)

    def _update_record(self, **facts: object) -> None:
        if (record := self.record | facts | {"format": FORMAT}) != self.record:
            files.write_json(f"{self.overlay.path}/record.json", record, reader=self.overlay.uid)
            self.record = record

    def _follow_a_move(self) -> None:
        """A mount goes along when its owner renames a directory above it."""
        for point in overlay.points_of(self.root, self.mounts)[:1]:
            if os.path.dirname(point) != self.overlay.home:
                self._update_record(data=os.path.dirname(point), moved=True)

    def _mount(self) -> None:
        path, entry = self.overlay.path, self.store.entry(self.overlay.image or "")
        overlay.make_points(path)
        if (old := self.overlay.target) and old in self.mounts.visible:
            syscalls.mount(old, self.root, "bind", syscalls.MS_BIND)
        else:
            self._require_whole(entry)
            overlay.mount_on_trees(path, entries.trees_of(self.store, self.overlay.image or ""), self.account)
        overlay.open_up(path)
        job_namespaces.show(self.node, self.account.uid, self.root)

    def _require_whole(self, path: str) -> None:
        entry = entries.describe(self.store, path, thorough=not cover.is_checked(self.store, path))
        if entry.broken == entries.TORN:
            raise Failure(f"its image may have empty files: {entries.TORN}")
        if entry.lossy:
            # A restore or a relabelling also changes the times that show a loss.
            trees = entries.trees_of(self.store, str(entry.image))
            if entries.count_files(trees, self.deadline) < (entry.inodes or 0):
                raise Failure("files have been deleted from its image's copy in the store")
        elif not entry.broken:
            cover.note_checked(self.store, path)

    def _where_it_is(self, item: Item) -> Item:
        """A kill may have come straight after `_put_under`."""
        with (
            suppress(OSError),
            open_directory(os.path.dirname(f"{self.root}/{item.place}"), MountTable()) as above,
        ):
            if os.path.basename(item.place) not in (there := above.names()) and item.name in there:
                return item.replace(place=os.path.join(os.path.dirname(item.place), item.name))
        return item

    def _is_emptied(self, item: Item) -> bool:
        """If so, its directory is gone when this returns, so that no later write can be lost."""
        above, name = os.path.split(f"{self.root}/{item.place}")
        try:
            with open_directory(above, MountTable()) as cursor:
                os.rmdir(name, dir_fd=cursor.fd)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                with open_directory(f"{above}/{name}", MountTable()) as cursor:
                    return not cursor.names()
            return error.errno == errno.ENOENT
        return True

    def _free(self, names: named.Names, found: Sequence[Item]) -> None:
        # Nothing says who emptied it, but with one job of its owner here, that is the one.
        job = self.live[0].run.job if len(self.live) == 1 else None
        for item in found:
            names.free(item)
            reason = "enroot or its owner has deleted its files"
            self.node.journal.log(item.uid, job, "removed", item.name, reason, kind="container")

    def _put_under(self, item: Item) -> str:
        """`enroot list -f` sees a container running only if its place in the overlay ends in its name."""
        above, name = os.path.split(item.place)
        if name != item.name:
            with open_directory(f"{self.root}/{above}", MountTable()) as cursor:
                os.rename(name, item.name, src_dir_fd=cursor.fd, dst_dir_fd=cursor.fd)
        return os.path.join(above, item.name)
