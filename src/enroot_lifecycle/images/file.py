"""An open image file. Opening it with a user's rights is the proof that they may have its contents."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from enroot_lifecycle.errors import Failure, systems_reason
from enroot_lifecycle.linux.descriptors import reference_of
from enroot_lifecycle.value import Value

SUPERBLOCK = 96


class ImageFile(Value):
    fd: int
    path: str  # with every link resolved
    device: int
    size: int
    modified: int
    version: str
    owners: int  # how many uids and gids its files have between them
    reference: str = ""  # what it was imported from, by its user's word

    @property
    def shown(self) -> str:
        return self.reference or self.path


def version_of(status: os.stat_result) -> str:
    """Differs once the file is changed or replaced. Not the device, which an automount gets anew."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def describe(fd: int, shown: str) -> ImageFile:
    # A descriptor that was opened with O_PATH, or only for writing, proves no right to read.
    if fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_PATH | os.O_ACCMODE) not in (os.O_RDONLY, os.O_RDWR):
        raise Failure(f"{shown} is not open for reading")
    _require_regular(status := os.fstat(fd), shown)
    superblock = os.pread(fd, SUPERBLOCK, 0)
    if superblock[:4] != b"hsqs":
        raise Failure(f"{shown} is not a squashfs image", "make one with `enroot import` or mksquashfs")
    if len(superblock) < SUPERBLOCK or int.from_bytes(superblock[40:48], "little") > status.st_size:
        raise Failure(f"{shown} is truncated", "wait until it is written, or copy it again")
    return ImageFile(
        fd=fd,
        path=os.readlink(f"/proc/self/fd/{fd}"),
        device=status.st_dev,
        size=status.st_size,
        modified=status.st_mtime_ns,
        version=version_of(status),
        owners=int.from_bytes(superblock[26:28], "little"),
    )


@contextmanager
def opened(path: str) -> Iterator[ImageFile]:
    try:
        # Merely opening a device or a FIFO can block, or have an effect.
        _require_regular(os.stat(path), path)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise Failure(
            f"{path}: {systems_reason(error)} for uid {os.getuid()}",
            "the job's owner must be able to read the image on every node",
        ) from None
    try:
        yield describe(fd, path).replace(reference=reference_of(fd))
    finally:
        os.close(fd)


def _require_regular(status: os.stat_result, shown: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise Failure(f"{shown} is not a regular file", "name a .sqsh file, such as `enroot import` makes")
