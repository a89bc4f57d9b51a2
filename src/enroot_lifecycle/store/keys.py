"""Gets hold of an image with a user's rights, and works out which entry of the store it is."""

from __future__ import annotations

import os
from _socket import AF_UNIX, SOCK_SEQPACKET, socketpair
from collections.abc import Iterator
from contextlib import closing, contextmanager

from enroot_lifecycle.images.file import ImageFile, opened
from enroot_lifecycle.linux import descriptors, files
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import LOCAL, lineage, unescape
from enroot_lifecycle.text import digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A hung mount should not hold a job for the prolog's whole time.
OPEN_SECONDS = 60


@contextmanager
def opened_as(account: Account, path: str, deadline: Deadline) -> Iterator[ImageFile]:
    """Even closing a file can hang on a user's FUSE mount, so call this in a process that can be left."""
    ours, theirs = socketpair(AF_UNIX, SOCK_SEQPACKET)

    def hand_over() -> dict[str, Any]:
        with opened(path) as image:
            descriptors.send(theirs, b".", image.fd)
            return image.as_dict()

    with closing(ours), closing(theirs):
        found = as_user(
            account, hand_over, deadline.within(OPEN_SECONDS), f"opening {path}", keep=[theirs.fileno()]
        )
        [fd] = descriptors.receive(ours, 1)[1]
    try:
        yield ImageFile(**found).replace(fd=fd)
    finally:
        os.close(fd)


def own_key(image: ImageFile, account: Account) -> str:
    """Of an entry whose files have the user's own uid and gid. Version 1 of the store had only these."""
    return digest(f"{account.uid}:{account.gid}:{image.version}:{image.path}", 24)


def shared_key(image: ImageFile) -> str | None:
    """Of the entry that serves everybody. None unless root mounted the image's file system.

    A file system of a user's own can report any inode, size and times, and so pose as another's image.
    """
    mount_id = files.read_text(f"/proc/self/fdinfo/{image.fd}").partition("mnt_id:")[2].split()[0]
    rows = [line.split(" ") for line in files.read_text("/proc/self/mountinfo").split("\n") if line]
    # The open file keeps both numbers from being reused. A job's own mount namespace has other mount ids,
    # and a Btrfs subvolume another device.
    device = f"{os.major(image.device)}:{os.minor(image.device)}"
    found = [row for row in rows if row[2] == device] or [row for row in rows if row[0] == mount_id]
    if not found:
        return None
    if found[0][-3] not in LOCAL:
        # An export is often mounted many times, as for each home, and those mounts come and go.
        above = [row for row in found if unescape(row[4]) in lineage(image.path)]
        found = sorted(above, key=lambda row: -len(row[4])) or found
    point, (kind, source, options) = found[0][4], found[0][-3:]
    if kind.startswith("fuse") and "user_id=0" not in options.split(","):
        return None
    return digest(f"{kind} {source} {point} {'' if found[0][2] == device else device} {image.version}", 24)
