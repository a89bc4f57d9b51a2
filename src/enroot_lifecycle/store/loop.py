"""Loop devices, through which the kernel reads an image.

Jobs on one image share a loop device, and so one superblock and one page cache. The kernel frees the
device with the last overlay on it, so there is nothing to count and nothing that a kill can leak.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys
from contextlib import suppress

from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.mounts import LOCAL, MountTable
from enroot_lifecycle.store import idmap
from enroot_lifecycle.store.layout import lower_of

LOOP_GET_STATUS64, LOOP_CONFIGURE, LOOP_CTL_GET_FREE = 0x4C05, 0x4C0A, 0x4C82
READ_ONLY, AUTOCLEAR = 1, 4
# Of struct loop_info64: its size, and the places of lo_flags and lo_file_name.
INFO_SIZE, FLAGS_AT, NAME_AT = 232, 52, 56


def mount(image: ImageFile, key: str, path: str, account: Account) -> None:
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
    idmap.mount(lower, lower, Account(uid=top.st_uid, gid=top.st_gid), account)


def _is_local(image: ImageFile) -> bool:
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
            with suppress(OSError):
                info = fcntl.ioctl(device, LOOP_GET_STATUS64, bytes(INFO_SIZE))
                if info[NAME_AT:].startswith(label + b"\0"):
                    return device, f"/dev/{block}"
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
