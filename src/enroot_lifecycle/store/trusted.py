"""Trusted images, which the kernel mounts: nothing is unpacked.

Jobs on one image share a loop device, and so one superblock and one page cache. The kernel frees the
device with the last overlay on it, so there is nothing to count and nothing that a kill can leak.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images.image import Image
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.guarded import is_among, require_guarded
from enroot_lifecycle.linux.mounts import LOCAL, MountTable
from enroot_lifecycle.store import views
from enroot_lifecycle.store.layout import lower_of

LOOP_GET_STATUS64, LOOP_CONFIGURE, LOOP_CTL_GET_FREE = 0x4C05, 0x4C0A, 0x4C82
READ_ONLY, AUTOCLEAR = 1, 4
# Of struct loop_info64: its size, and the places of lo_flags and lo_file_name.
INFO_SIZE, FLAGS_AT, NAME_AT = 232, 52, 56
RESOLVE_SECONDS = 2


def is_trusted(image: Image, settings: Settings) -> bool:
    """Raises if the site means to trust it, and something is amiss. It may hang on a name or a path.

    The kernel's squashfs driver must never see bytes that anybody else could have chosen.
    """
    rules, status = settings.precreate, os.fstat(image.fd)
    owners = list(rules.trusted_owners)
    if settings.images.shared and _holder(image.path, [settings.images.shared]):
        owners += ["0", settings.images.shared_owner]
    if not (is_among(status.st_uid, owners) or _holder(image.path, rules.trusted_image_dirs)):
        return False
    hint = "make it root's or a trusted owner's, and writable by no one else"
    require_guarded(image.path, owners, hint)
    # In the job's own mount namespace, the path may have led elsewhere.
    if not os.path.samestat(status, os.lstat(image.path)):
        raise Failure("it was replaced after it was opened")
    return True


def _holder(path: str, directories: Sequence[str]) -> str | None:
    """The directory that holds the path. One whose server is away must not hold up images elsewhere."""
    for directory in directories:
        if is_within(path, directory):
            return directory
    for directory in directories:
        with suppress(TimedOut):
            real = in_child(partial(os.path.realpath, directory), Deadline(RESOLVE_SECONDS), "resolving it")
            if is_within(path, real):
                return str(real)
    return None


def require_one_owner(image: Image) -> None:
    if image.owners != 1:
        raise Failure("its files have more than one uid or gid", "build it with mksquashfs -all-root")


def mount(image: Image, key: str, path: str, account: Account) -> None:
    """Mount the user's view of the image for the overlay at `path`."""
    lower = lower_of(path)
    label = f"enroot-lifecycle:{key}"
    # A loop device reads with the credentials of whoever opened its file, and a file server's expire.
    if not _is_local(image):
        label += f":{account.uid}"
    device, name = _loop_device(image.fd, label.encode())
    syscalls.mount(name, lower, "squashfs", syscalls.MS_RDONLY)
    os.close(device)
    top = os.stat(lower)
    views.mount(lower, lower, Account(uid=top.st_uid, gid=top.st_gid), account)


def _is_local(image: Image) -> bool:
    device = f"{os.major(image.device)}:{os.minor(image.device)}"
    return any(mount.device == device and mount.kind in LOCAL for mount in MountTable().mounts)


def _loop_device(file: int, label: bytes) -> tuple[int, str]:
    """An open loop device on the file: the one that bears the label, or else a new one."""
    for block in os.listdir("/sys/block"):
        if block.startswith("loop") and os.path.exists(f"/sys/block/{block}/loop"):
            try:
                device = os.open(f"/dev/{block}", os.O_RDONLY)
            except OSError:
                continue
            try:
                if fcntl.ioctl(device, LOOP_GET_STATUS64, bytes(INFO_SIZE))[NAME_AT:].startswith(
                    label + b"\0"
                ):
                    return device, f"/dev/{block}"
            except OSError:
                pass
            os.close(device)
    info = bytes(FLAGS_AT) + _u32(READ_ONLY | AUTOCLEAR) + label
    configuration = (_u32(file) + _u32(0) + info).ljust(8 + INFO_SIZE + 64, b"\0")
    control = os.open("/dev/loop-control", os.O_RDWR)
    while True:
        name = f"/dev/loop{fcntl.ioctl(control, LOOP_CTL_GET_FREE)}"
        device = os.open(name, os.O_RDONLY)
        try:
            fcntl.ioctl(device, LOOP_CONFIGURE, configuration)
            return device, name
        except OSError as error:
            os.close(device)
            # Another process may take the free device first.
            if error.errno != errno.EBUSY:
                raise


def _u32(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)
