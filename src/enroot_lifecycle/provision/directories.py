"""Makes enroot's directories for a user, with the owners and modes that let every user work."""

from __future__ import annotations

import os
import stat

from enroot_lifecycle.config.settings import Paths, Settings
from enroot_lifecycle.config.template import SYSTEM_DIRECTORIES, in_home, is_personal
from enroot_lifecycle.errors import Failure, systems_reason
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import Cursor, is_ours, is_sealed
from enroot_lifecycle.store import legacy

PYXIS = "Pyxis"


def wanted(paths: Paths) -> dict[str, str]:
    """The templates to make. enroot can make those in a home directory, which a hook must not wait for."""
    keys = ("runtime", "data", "temp", "cache", "config")
    return {key: template for key in keys if (template := getattr(paths, key)) and not in_home(template)}


def make_for_job(key: str, settings: Settings, account: Account, deadline: Deadline) -> None:
    """One of `wanted`, or PYXIS for its runtime path, which Pyxis makes only when slurmd starts."""
    if key != PYXIS:
        return make(key, settings.paths, account, deadline)
    # The usual case costs one call, and a link of anybody's is for Pyxis to follow.
    if not os.path.lexists(path := settings.pyxis.runtime_path):
        with Cursor() as cursor:
            for name in path.split("/")[1:]:
                cursor.make(name, 0o755)


def make(key: str, paths: Paths, account: Account, deadline: Deadline) -> None:
    template = wanted(paths)[key]
    path = account.expand(template)
    patterns, names = template.split("/")[1:], path.split("/")[1:]
    top = next((depth for depth, pattern in enumerate(patterns) if is_personal(pattern)), len(names) - 1)
    try:
        with Cursor() as cursor:
            for depth, name in enumerate(names[:top]):
                cursor.make(name, 0o755)
                _open_parent(cursor, depth == top - 1, paths)
            if is_personal(template):
                _make_personal(cursor, names[top], account)
                cursor.enter("/".join(names[top + 1 :]))
            else:
                _make_shared(cursor, names[top], key, account.gid if "{gid}" in template else None)
    except _Taken:
        raise
    except (OSError, Failure):
        # Below the user's own directory, behind a link, or where root is squashed, only the user may act.
        make_as_user(path, top, account, deadline)


def make_as_user(path: str, parents: int, account: Account, deadline: Deadline) -> None:
    """All but the first `parents` directories are private."""
    from enroot_lifecycle.linux.as_user import as_user

    as_user(account, lambda: _make_unprivileged(path.split("/")[1:], parents), deadline, f"making {path}")


class _Taken(Failure):
    pass


def _open_parent(cursor: Cursor, immediate: bool, paths: Paths) -> None:
    """Any enroot command makes missing parents at 0700, and one run by root locks every user out.

    A parent counts as ours if it directly holds the users' directories, bears enroot's name, or holds
    nothing but the way to our paths.
    """
    is_closed = stat.S_IMODE(cursor.status.st_mode) == 0o700
    if not (is_closed and cursor.guarded) or cursor.path in SYSTEM_DIRECTORIES:
        return
    ways = {name for template in [*wanted(paths).values(), paths.state] for name in template.split("/")}
    if immediate or "enroot" in os.path.basename(cursor.path) or ways.issuperset(cursor.names()):
        os.chmod(".", 0o755, dir_fd=cursor.fd)


def _make_personal(cursor: Cursor, name: str, account: Account) -> None:
    if not is_sealed(cursor.status):
        cursor.enter(name)
    else:
        new = cursor.make(name, 0o700)
        # Empty and root's: a prolog was killed between the mkdir and the chown, or an admin made it.
        unclaimed = cursor.status.st_uid != account.uid and cursor.guarded and not cursor.names()
        if (new or unclaimed) and cursor.path not in SYSTEM_DIRECTORIES:
            os.chmod(".", 0o700, dir_fd=cursor.fd)
            os.chown(".", account.uid, account.gid, dir_fd=cursor.fd)
    if (owner := os.fstat(cursor.fd).st_uid) != account.uid:
        raise _Taken(
            f"{cursor.path} belongs to uid {owner}, not {account.uid}", "remove it, or correct its owner"
        )


def _make_shared(cursor: Cursor, name: str, key: str, group: int | None) -> None:
    # enroot runs the hooks that it finds in the config path, so nobody may write to a shared one.
    mode = 0o755 if key == "config" else 0o1777 if group is None else 0o3770
    if not cursor.guarded:
        _make_in_the_open(cursor, name, mode, group)
        return
    cursor.make(name, 0o700)
    found = stat.S_IMODE(cursor.status.st_mode)
    if not is_ours(cursor.status) or found == mode or cursor.path in SYSTEM_DIRECTORIES:
        return
    if found == 0o700 or (is_sealed(cursor.status) and not cursor.names()):
        if group is not None:
            os.chown(".", -1, group, dir_fd=cursor.fd)
        os.chmod(".", mode, dir_fd=cursor.fd)


def _make_in_the_open(cursor: Cursor, name: str, mode: int, group: int | None) -> None:
    """A user could swap the new directory before a chown, so it is born with its group."""
    ours = os.getegid()
    if group and os.geteuid() == 0:
        legacy.drop_if_roots(cursor.fd, name)
        os.setegid(group)
    try:
        cursor.make(name, mode)
    finally:
        os.setegid(ours)


def _make_unprivileged(names: list[str], top: int) -> None:
    path = ""
    for depth, name in enumerate(names):
        path += "/" + name
        try:
            os.mkdir(path, 0o755 if depth < top else 0o700)
        except FileExistsError:
            pass
        except OSError as error:
            if not os.path.isdir(path):
                raise Failure(
                    f"{path}: {systems_reason(error)} for uid {os.getuid()}",
                    "the directory above it must be root's, or open to all users",
                ) from None
    if not os.path.isdir(path):
        raise Failure(f"{path} is not a directory", "move it away")
