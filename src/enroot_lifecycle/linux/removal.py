"""Removal in two steps: a rename that takes the name away at once, then a deletion that may take long.

These functions work in the current directory, in a child that has the rights of its owner.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import programs, staging
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import STAGING, TRASH, Descriptor
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import NO_FOLLOW

BATCH = 2000
CLEAR_SECONDS = 600


def regain(directory: int) -> None:
    """A user who takes the rights off their own directory does not thereby keep its contents."""
    status = os.fstat(directory)
    if status.st_uid == os.geteuid() and status.st_mode & 0o700 != 0o700:
        # fchmod refuses a descriptor that is only a path.
        os.chmod(f"/proc/self/fd/{directory}", status.st_mode & 0o7777 | 0o700)


def discard(name: str, inode: int, deadline: Deadline) -> None:
    """Move an entry to the trash, if it is still the one that was judged."""
    try:
        status = os.lstat(name)
    except FileNotFoundError:
        return
    if status.st_ino != inode:
        raise Failure("it was replaced after it was checked")
    if not stat.S_ISDIR(status.st_mode):
        os.unlink(name)
    elif name.startswith(STAGING) and os.access(name, os.R_OK):
        try:
            with staging.held(name, Deadline(0), make=False):
                to_trash(name, deadline)
        except TimedOut:
            raise Failure("an unpacking has taken it over") from None
    else:
        try:
            os.rmdir(name)
        except OSError:
            to_trash(name, deadline)


def clear(path: str, deadline: Deadline | None = None) -> None:
    """Both steps at once, for what is the caller's own."""
    deadline = deadline or Deadline(CLEAR_SECONDS)
    with suppress(FileNotFoundError):
        delete([to_trash(path, deadline)], deadline)


def to_trash(path: str, deadline: Deadline) -> str:
    aside = os.path.join(os.path.dirname(path), TRASH + os.urandom(6).hex())
    try:
        # Within one directory, a rename needs no right on the entry itself.
        os.rename(path, aside)
    except OSError as error:
        # On a full disk the directory may have no room for another name.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        for complaint in delete([path], deadline).values():
            raise Failure(complaint) from None
    return aside


def delete(names: Sequence[str], deadline: Deadline) -> dict[str, str]:
    """Delete trees, going on past any that fails. Returns those that are left, each with the reason."""
    # rm stops at another file system, but not at a bind mount of this one.
    mounts = MountTable()
    left = {name: "it holds a mount" for name in names if mounts.holds_mount(_real_path(name))}
    wanted = [name for name in names if name not in left]
    _rm_what_goes(wanted, deadline)
    wanted = list(filter(os.path.lexists, wanted))
    if os.geteuid() != 0:
        for name in wanted:
            _unlock_directories(name, deadline)
        _rm_what_goes(wanted, deadline)
    # One at a time, to learn each one's reason.
    for name in filter(os.path.lexists, wanted):
        try:
            _rm([name], deadline)
        except TimedOut:
            left[name] = "the time ran out; the next sweep goes on with it"
        except Failure as error:
            left[name] = error.message
    return left


def _real_path(name: str) -> str:
    """As the mount table has it. A link at the end is not followed, as rm follows none."""
    above, last = os.path.split(name)
    return os.path.normpath(os.path.join(os.path.realpath(above), last))


def _rm(names: Sequence[str], deadline: Deadline) -> None:
    programs.run(["rm", "-rf", "--one-file-system", "--", *names], deadline)


def _rm_what_goes(names: Sequence[str], deadline: Deadline) -> None:
    for start in range(0, len(names), BATCH):
        with suppress(Failure):
            _rm(names[start : start + BATCH], deadline)


def _unlock_directories(top: str, deadline: Deadline) -> None:
    """Only directories change: a file may be a hard link to one outside the tree.

    chmod -R cannot leave files out, and find needs a process for each directory that it cannot yet enter.
    """
    here = os.open(".", os.O_PATH)
    # A tree may be deeper than the limit on descriptors, so the way back is "..", checked at each step.
    trail = [(os.fstat(here), [top])]
    try:
        device = os.lstat(top).st_dev
        while not deadline.is_over() and (trail[-1][1] or len(trail) > 1):
            if not trail[-1][1]:
                trail.pop()
                left, here = here, os.open("..", os.O_PATH, dir_fd=here)
                os.close(left)
                if not os.path.samestat(os.fstat(here), trail[-1][0]):
                    return
            elif (inside := _open_unlocked(trail[-1][1].pop(), here, device)) is not None:
                left, here = here, inside
                os.close(left)
                with os.scandir(here) as entries:
                    below = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
                trail.append((os.fstat(here), below))
    except OSError:
        # rm is about to name the cause.
        pass
    finally:
        os.close(here)


def _open_unlocked(name: str, parent: int, device: int) -> int | None:
    with suppress(OSError), Descriptor(name, os.O_PATH | NO_FOLLOW, parent) as handle:
        if os.fstat(handle).st_dev == device:
            regain(handle)
            return os.open(".", os.O_RDONLY, dir_fd=handle)
    return None
