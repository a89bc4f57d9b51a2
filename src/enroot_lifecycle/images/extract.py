"""The `extract` strategy: unpack beside the target, then rename. It needs no privilege."""

from __future__ import annotations

import os
from collections.abc import Callable

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import squashfs
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.images.room import AskForRoom
from enroot_lifecycle.linux import files, removal, staging, syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.state.records import ENSURED
from enroot_lifecycle.text import digest

Unpacker = Callable[[ImageFile, str, int, Deadline, AskForRoom | None], None]


def staging_name(uid: int, name: str) -> str:
    # A directory's flock holds on one node only, so nodes that share a data path each have their own.
    return STAGING + digest(f"{os.uname().nodename}/{uid}/{name}", 16)


def extract(
    image: ImageFile,
    name: str,
    cpus: int,
    deadline: Deadline,
    mark: str | None = None,
    ask_for_room: AskForRoom | None = None,
    unpack: Unpacker = squashfs.unpack,
) -> bool:
    """Make the container in the current directory. False if another caller made it first.

    `mark` is given by `ensure`, which cannot write to the job's record, and so marks the container itself.
    The staging directory is also the lock, so a killed caller leaves one thing, which the next one reuses
    or a sweep takes.
    """
    aside = staging_name(os.getuid(), name)
    tree = f"./{aside}/rootfs"
    with staging.held(aside, deadline, f"another unpacking of {name}"):
        try:
            if os.path.lexists(name):
                return False
            for complaint in _empty(aside, deadline):
                raise Failure(f"cannot clear an earlier attempt: {complaint}")
            unpack(image, tree, cpus, deadline, ask_for_room)
            if mark:
                files.remove(marker := f"{tree}/{ENSURED}{name}")
                os.symlink(mark, marker)
            try:
                syscalls.rename_no_replace(tree, name)
            except OSError:
                if os.path.lexists(name):
                    return False
                raise
            return True
        finally:
            # Not at one go: once the directory is gone, the next caller makes another of its name.
            if not _empty(aside, deadline):
                os.rmdir(aside)


def _empty(directory: str, deadline: Deadline) -> list[str]:
    return list(removal.delete([f"{directory}/{name}" for name in os.listdir(directory)], deadline).values())
