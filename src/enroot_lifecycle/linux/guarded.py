"""Whether a path is in the hands of root and some named owners alone. It may hang on a name or a path."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from collections.abc import Sequence
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.paths import walk
from enroot_lifecycle.text import is_number


def require_guarded(path: str, owners: Sequence[str], hint: str, may_be_sticky: bool = False) -> None:
    """Raise if anybody else can change what the path names, or where it leads.

    On the way, a sticky directory will do: nobody can replace another's directory in it. But anybody could
    have moved or linked a file into one.
    """

    def require(place: str, sticky_will_do: bool) -> int:
        status = os.lstat(place)
        is_safe = stat.S_ISLNK(status.st_mode) or (
            sticky_will_do and stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
        )
        if not (status.st_uid == 0 or is_among(status.st_uid, owners)) or not (
            is_safe or _only_they_write(place, status, owners)
        ):
            raise Failure(f"others can change {place}", hint)
        return status.st_mode

    def step(here: str, name: str, _: str) -> str | None:
        return os.readlink(place) if stat.S_ISLNK(require(place := os.path.join(here, name), True)) else None

    require("/", True)
    if not stat.S_ISDIR(require(end := walk("/", path, step), may_be_sticky)):
        require(os.path.dirname(end), False)


def is_among(uid: int, owners: Sequence[str]) -> bool:
    """Each owner is a user, or "@" and a group, by name or by number."""
    for owner in owners:
        with suppress(KeyError):
            if owner.startswith("@"):
                user = pwd.getpwuid(uid)
                if _gid_of(owner) in os.getgrouplist(user.pw_name, user.pw_gid):
                    return True
            elif uid == (int(owner) if is_number(owner) else pwd.getpwnam(owner).pw_uid):
                return True
    return False


def _gid_of(owner: str) -> int | None:
    with suppress(KeyError):
        return int(owner[1:]) if is_number(owner[1:]) else grp.getgrnam(owner[1:]).gr_gid
    return None


def _only_they_write(path: str, status: os.stat_result, owners: Sequence[str]) -> bool:
    if status.st_mode & 0o022 != stat.S_IWGRP:
        return not status.st_mode & stat.S_IWOTH
    if status.st_gid not in (_gid_of(owner) for owner in owners if owner.startswith("@")):
        return False
    # With an ACL, the group's bits also stand for everybody that it names.
    try:
        return "system.posix_acl_access" not in os.listxattr(path)
    except OSError:
        return False
