"""The mounts that releases up to 0.2 made inside the store, which running jobs may still stand on.

Such an overlay is mounted at `root` in its own directory, and an entry in use is bound onto itself.
"""

from __future__ import annotations

import os
from contextlib import suppress

from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.store.layout import Store


def mount_points(overlay: str) -> list[str]:
    return [f"{overlay}/root", f"{overlay}/private/lower"]


def unbind(entry: str) -> None:
    with suppress(OSError):
        while True:
            syscalls.unmount(f"{entry}/private", syscalls.MNT_DETACH)


def clear_of_mounts(store: Store) -> bool:
    """False while an overlay is mounted in it."""
    points = [mount.point for mount in MountTable().mounts if mount.point.startswith(f"{store.path}/")]
    if any(not point.startswith(f"{store.images}/") for point in points):
        return False
    for point in points:
        unbind(os.path.dirname(point))
    return True
