"""Who owns the directories above a path, and how to give them to root.

A user may have laid a link, which root must not follow.
"""

import os
import pwd
import shlex
import stat
from collections.abc import Sequence

from enroot_lifecycle.linux.mounts import lineage
from enroot_lifecycle.linux.paths import walk


def existing_ancestors(path: str) -> list[str]:
    """From / down to the path, with root's links resolved. It ends early at a link of a user's."""
    links = []

    def step(here: str, name: str, _: str) -> str | None:
        if not os.path.islink(entry := os.path.join(here, name)):
            return None
        if os.lstat(entry).st_uid:
            links.append(entry)
            return None
        return os.readlink(entry)

    end = walk("/", path, step)
    return list(filter(os.path.lexists, reversed(lineage([*links, end][0]))))


def owner_of(path: str) -> str:
    uid = os.lstat(path).st_uid
    try:
        return f"{pwd.getpwuid(uid).pw_name} (uid {uid})"
    except KeyError:
        return f"uid {uid}"


def owner_and_mode(path: str) -> str:
    return f"{path} belongs to {owner_of(path)}, with mode {stat.S_IMODE(os.lstat(path).st_mode):04o}"


def chown_command(paths: Sequence[str], owner: str, mode: str) -> str:
    """The user has until the admin runs it to put a link in a directory's place."""
    commands = [
        f"test ! -L {path} && chown -h {owner} {path} && chmod {mode} {path}"
        for path in map(shlex.quote, paths)
    ]
    return f"run `{' && '.join(commands)}`" if paths else ""
