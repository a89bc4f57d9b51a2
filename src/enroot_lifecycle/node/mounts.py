"""The mount table. Reading it touches no file system, so a hung one cannot stall the reader."""

from __future__ import annotations

import os

from enroot_lifecycle.value import Value

# Any type not listed here may be shared with other nodes.
LOCAL = frozenset(
    "bcachefs btrfs ext2 ext3 ext4 f2fs jfs overlay ramfs reiserfs rootfs tmpfs xfs zfs".split()  # noqa: SIM905
)
IN_RAM = frozenset(["ramfs", "rootfs", "tmpfs"])


class Mount(Value):
    device: str
    root: str  # the directory of the file system that is mounted
    point: str
    kind: str


def _unescape(field: str) -> str:
    first, *escaped = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)


def lineage(path: str) -> list[str]:
    """The path and each directory above it, deepest first."""
    found = []
    while len(path) > 1:
        found.append(path)
        path = path.rpartition("/")[0]
    return [*found, "/"]


class MountTable:
    def __init__(self, pid: int | str = "self") -> None:
        with open(f"/proc/{pid}/mountinfo", "rb") as file:
            rows = [line.split(" ") for line in os.fsdecode(file.read()).split("\n") if line]
        self.mounts = [
            Mount(
                device=row[2],
                root=_unescape(row[3]),
                point=_unescape(row[4]),
                kind=row[row.index("-", 6) + 1],
            )
            for row in rows
        ]
        # A mount hides those that were made beside it, on its own point or below; and one on top of it
        # hides all that hang from it.
        children: dict[str, list[int]] = {}
        ids = {row[0] for row in rows}
        for index, row in enumerate(rows):
            children.setdefault(row[1] if row[1] in ids and row[1] != row[0] else "", []).append(index)
        self.visible: dict[str, Mount] = {}
        parents = [""]
        while parents:
            siblings = {self.mounts[index].point: index for index in children.get(parents.pop(), [])}
            for point, index in siblings.items():
                if not any(above in siblings for above in lineage(point)[1:]):
                    self.visible[point] = self.mounts[index]
                    parents.append(rows[index][0])
        self._holders = {above for mount in self.mounts for above in lineage(mount.point)}

    def covering(self, path: str) -> Mount:
        for above in lineage(path):
            if above in self.visible:
                return self.visible[above]
        # In a chroot the table lacks the mount that holds the root.
        return Mount(device="", root="/", point="/", kind="unknown")

    def locate(self, path: str) -> tuple[str, str]:
        """The device, and the path on it: the same from every mount namespace."""
        mount = self.covering(path)
        return mount.device, (mount.root.rstrip("/") + path[len(mount.point.rstrip("/")) :]).rstrip(
            "/"
        ) or "/"

    def is_local(self, path: str) -> bool:
        return self.covering(path).kind in LOCAL

    def holds_mount(self, path: str) -> bool:
        return path in self._holders
