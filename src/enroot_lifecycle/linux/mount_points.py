"""Renames and removes a directory that has a mount on it.

Linux refuses that only in a mount namespace that holds the mount. From any other, a rename takes the mount
along in one step, and an rmdir drops it everywhere.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable


def beneath(
    account: Account, directory: int, name: str, work: Callable[[], object], deadline: Deadline
) -> None:
    """For root: run `work` as the user, in the open directory, where `name` is no mount point."""
    doing = f"changing {name}"

    def run() -> None:
        os.chdir(directory)
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.make_mounts_slaves()
        # A disk that is mounted in several places has a copy of the mount in each.
        for mount in MountTable().mounts:
            if mount.kind == "overlay" and mount.point.endswith(f"/{name}"):
                with suppress(OSError):
                    syscalls.unmount(mount.point, syscalls.MNT_DETACH)
        as_user(account, work, deadline, doing, inside=os.open(".", os.O_PATH))

    in_child(run, deadline, doing, [directory])


def remove_own(path: str, deadline: Deadline) -> None:
    """For a user: remove a mount point of theirs. It needs no free space."""
    above, name = os.path.split(path)

    def run() -> None:
        directory = os.open(above, os.O_PATH)
        syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)
        # Mounts that a user namespace inherits can only be left all together.
        syscalls.mount("tmpfs", "/proc", "tmpfs", 0)
        syscalls.leave_all_mounts_but("/proc")
        os.rmdir(name, dir_fd=directory)

    in_child(run, deadline, f"removing {path}")
