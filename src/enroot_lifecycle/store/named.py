"""The name of a named container: a directory in the data path, with the container mounted on it.

Beneath the mount lies an empty directory of mode 0, the placeholder. So after a reboot, and until the
container is mounted again, whatever reads the name gets an error and not an empty tree.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files, mount_points, syscalls
from enroot_lifecycle.linux.account import Account, look_up
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import NO_FOLLOW, open_directory
from enroot_lifecycle.policy.facts import Item, Tie
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import job_namespaces
from enroot_lifecycle.store.layout import TIE, root_of


def harm_of_a_mount(node: Node, binds: Binds, account: Account, data: str) -> str | None:
    """Why no container may be mounted in this data directory."""
    if node.settings.pyxis.container_scope == "job":
        return "under container_scope=job, Pyxis's epilog may have to remove it"
    if source := binds.above(data, account.home or (look_up(account.uid) or account).home):
        return f"enroot binds {source} without recursion, which fails if a container is mounted below it"
    return None


class Names:
    """Those in one data directory. Each appears, or is replaced, in one step. Hold the user's lock."""

    def __init__(self, node: Node, account: Account, data: int, deadline: Deadline) -> None:
        self.node, self.account, self.data, self.deadline = node, account, data, deadline

    def publish(self, overlay: str, place: str, link: Item | None = None) -> None:
        """Give the overlay the name that its place ends in, which is free or else is `link`."""
        name, aside = os.path.basename(place), _aside()
        self._as_user(partial(os.mkdir, aside, 0))
        try:
            self.mount(overlay, place, aside, link.mark if link else None)
            put = partial(_replace, aside, link) if link else partial(syscalls.rename_no_replace, aside, name)
            try:
                self._beneath(aside, put)
            except Failure:
                # A child that was killed at its last step may have done the work.
                if not self._shows(name, overlay):
                    raise
        finally:
            self._clear(aside)

    def mount(self, overlay: str, place: str, name: str, mark: int | None) -> None:
        """On a placeholder, which from now on stands for the overlay."""
        # The user can change both directories, so each is opened once and used by its descriptor.
        with files.Descriptor(name, os.O_PATH | NO_FOLLOW, self.data) as point:
            status = os.fstat(point)
            if (status.st_uid, status.st_dev) != (self.account.uid, os.fstat(self.data).st_dev):
                raise Failure(f"{name} was replaced while it was being mounted")
            tie = Tie(inode=status.st_ino, made=status.st_mtime_ns, mark=mark or status.st_ino, place=place)
            write_tie(overlay, tie)
            with open_directory(f"{root_of(overlay)}/{place}", MountTable()) as files_of_it:
                source, target = (f"/proc/self/fd/{fd}" for fd in (files_of_it.fd, point))
                syscalls.mount(source, target, "bind", syscalls.MS_BIND)
        data = os.readlink(f"/proc/self/fd/{self.data}")
        job_namespaces.show(self.node, self.account.uid, f"{data}/{name}")

    def link(self, item: Item, target: str) -> None:
        """Put a link in the place of a name."""
        self._as_user(partial(os.symlink, target, aside := _aside()))
        try:
            self._beneath(item.name, partial(_replace, aside, item))
        finally:
            self._clear(aside)

    def free(self, item: Item) -> None:
        from enroot_lifecycle.linux import removal

        def remove() -> None:
            _require_same(item)
            try:
                (os.unlink if os.path.islink(item.name) else os.rmdir)(item.name)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                # The real enroot writes into a placeholder that it is asked to start. It cannot wait in the
                # trash, since the mount goes along with a rename.
                os.rename(item.name, aside := _aside())
                removal.delete([aside], self.deadline)

        self._beneath(item.name, remove)

    def _shows(self, name: str, overlay: str) -> bool:
        with suppress(OSError):
            return os.lstat(name, dir_fd=self.data).st_dev == os.stat(root_of(overlay)).st_dev
        return False

    def _clear(self, aside: str) -> None:
        """What this leaves, the next epilog or sweep takes."""
        with suppress(OSError, Failure):
            with suppress(OSError):
                syscalls.unmount(f"/proc/self/fd/{self.data}/{aside}", syscalls.MNT_DETACH)
            is_link = stat.S_ISLNK(os.lstat(aside, dir_fd=self.data).st_mode)
            self._as_user(partial(os.unlink if is_link else os.rmdir, aside))

    def _beneath(self, name: str, work: Callable[[], None]) -> None:
        mount_points.beneath(self.account, self.data, name, work, self.deadline)

    def _as_user(self, work: Callable[[], None]) -> None:
        as_user(self.account, work, self.deadline, "naming the container", inside=self.data)


def write_tie(overlay: str, tie: Tie) -> None:
    """As a link, which a power cut cannot leave empty."""
    text, path = f"{tie.inode} {tie.made} {tie.mark} {tie.place}", f"{overlay}/{TIE}"
    # A full disk must not keep a container from being mounted again.
    if not (os.path.islink(path) and os.readlink(path) == text):
        files.remove(new := f"{path}.new")
        os.symlink(text, new)
        os.rename(new, path)


def _aside() -> str:
    return files.STAGING + os.urandom(8).hex()


def _require_same(item: Item) -> None:
    if os.lstat(item.name).st_ino != item.inode:
        raise Failure("it was replaced after it was checked")


def _replace(aside: str, item: Item) -> None:
    _require_same(item)
    syscalls.exchange(aside, item.name)
