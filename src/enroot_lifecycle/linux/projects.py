"""The project id of a directory, by which XFS and ext4 charge all that lies below it to one quota."""

from __future__ import annotations

import fcntl
import os
import struct

from enroot_lifecycle.linux.files import Descriptor
from enroot_lifecycle.linux.paths import NO_FOLLOW

GET, SET, INHERIT = 0x801C581F, 0x401C5820, 0x200
# struct fsxattr: the flags, two fields on extents, the project, and the rest.
ATTRIBUTES = struct.Struct("I8sI12s")


def project_of(directory: int) -> int:
    """That of new files in the open directory; 0 for none."""
    try:
        flags, _, project, _ = ATTRIBUTES.unpack(fcntl.ioctl(directory, GET, bytes(ATTRIBUTES.size)))
    except OSError:
        return 0
    return int(project) if flags & INHERIT else 0


def assign(path: str, project: int) -> None:
    with Descriptor(path, os.O_RDONLY | NO_FOLLOW) as directory:
        flags, extents, _, rest = ATTRIBUTES.unpack(fcntl.ioctl(directory, GET, bytes(ATTRIBUTES.size)))
        fcntl.ioctl(directory, SET, ATTRIBUTES.pack(flags | INHERIT, extents, project, rest))
