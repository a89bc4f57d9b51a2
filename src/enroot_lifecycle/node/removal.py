"""Removal in two steps: a rename that takes the name away at once, then a deletion that may take long.

These functions work in the current directory, in a child that has the rights of its owner.
"""

from __future__ import annotations

import errno
import fcntl
import os

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.node import programs
from enroot_lifecycle.node.mounts import MountTable
from enroot_lifecycle.node.names import STAGING, TRASH
from enroot_lifecycle.node.paths import NO_FOLLOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from enroot_lifecycle.node.clock import Deadline

BATCH = 2000


def regain(directory: int) -> None:
    """A user who takes the rights off their own directory does not thereby keep its contents."""
    status = os.fstat(directory)
    if status.st_uid == os.geteuid() and status.st_mode & 0o700 != 0o700:
        os.fchmod(directory, status.st_mode & 0o7777 | 0o700)


def discard(name: str, inode: int, deadline: Deadline) -> None:
    """Move an entry to the trash, if it is still the one that was judged."""
    try:
        status = os.lstat(name)
    except FileNotFoundError:
        return
    if status.st_ino != inode:
        raise Failure("it was replaced after it was checked")
    if not os.path.isdir(name) or os.path.islink(name):
        os.unlink(name)
    elif name.startswith(STAGING) and os.access(name, os.R_OK):
        lock = os.open(name, os.O_RDONLY | NO_FOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            to_trash(name, deadline)
        except BlockingIOError:
            raise Failure("an unpacking has taken it over") from None
        finally:
            os.close(lock)
    else:
        to_trash(name, deadline)


def to_trash(path: str, deadline: Deadline) -> None:
    try:
        # Within one directory, a rename needs no right on the entry itself.
        os.rename(path, os.path.join(os.path.dirname(path), TRASH + os.urandom(6).hex()))
    except OSError as error:
        # On a full disk the directory may have no room for another name.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        for complaint in delete([path], deadline).values():
            raise Failure(complaint) from None


def delete(names: Sequence[str], deadline: Deadline) -> dict[str, str]:
    """Delete trees, going on past any that fails. Returns those that are left, each with the reason."""
    # rm stops at another file system, but not at a bind mount of this one.
    mounts = MountTable()
    left = {name: "it holds a mount" for name in names if mounts.holds_mount(os.path.abspath(name))}
    wanted = [name for name in names if name not in left]
    for start in range(0, len(wanted), BATCH):
        try:
            _rm(wanted[start : start + BATCH], deadline)
        except Failure:
            continue
    for name in filter(os.path.lexists, wanted):
        try:
            _unlock_directories(name, deadline)
            _rm([name], deadline)
        except TimedOut:
            left[name] = "the time ran out; the next sweep goes on with it"
        except Failure as error:
            left[name] = explain(error).message
    return left


def _rm(names: Sequence[str], deadline: Deadline) -> None:
    programs.run(["rm", "-rf", "--one-file-system", "--", *names], deadline)


def _unlock_directories(name: str, deadline: Deadline) -> None:
    """Only directories change: a file may be a hard link to one outside the tree."""
    if os.geteuid() == 0:
        return
    locked = ["-type", "d", "-uid", str(os.geteuid()), "!", "-perm", "-u=rwx"]
    try:
        command = ["find", os.path.join(".", name), "-xdev", *locked, "-execdir", "chmod", "u+rwx", "{}", ";"]
        programs.run(command, deadline)
    except Failure:
        # rm is about to name the cause.
        pass
