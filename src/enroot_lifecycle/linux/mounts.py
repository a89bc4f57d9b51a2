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
    noexec: bool = False
    source: str = ""


def unescape(field: str) -> str:
    if "\\" not in field:
        return field
    first, *escaped = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)


def lineage(path: str) -> list[str]:
    """The path and each directory above it, deepest first."""
    found = []
    while len(path) > 1:
        found.append(path)
        path = path.rpartition("/")[0]
    return [*found, "/"]


def _parse(text: bytes) -> tuple[list[Mount], dict[str, Mount]]:
    """All mounts, and those that are not hidden by their points."""
    by_id: dict[str, tuple[str, Mount]] = {}
    for line in filter(None, os.fsdecode(text).split("\n")):
        own, parent, device, root, point, rest = line.split(" ", 5)
        kind, source, _ = rest.partition(" - ")[2].split(" ", 2)
        noexec = ",noexec" in rest.partition(" ")[0]
        mount = Mount(
            device=device,
            root=unescape(root),
            point=unescape(point),
            kind=kind,
            noexec=noexec,
            source=source,
        )
        by_id[own] = parent, mount
    children: dict[str, dict[str, str]] = {}
    for own, (parent, mount) in by_id.items():
        siblings = children.setdefault(parent if parent in by_id and parent != own else "", {})
        siblings[mount.point.rstrip("/") + "/"] = own
    # A mount hides those that were made beside it, on its own point or below; and one on top of it
    # hides all that hang from it. In sorted order, what lies below a point comes straight after it.
    visible: dict[str, Mount] = {}
    parents = [children.get("", {})]
    while parents:
        siblings, last = parents.pop(), ""
        for point in sorted(siblings):
            if not (last and point.startswith(last)):
                last, own = point, siblings[point]
                mount = by_id[own][1]
                visible[mount.point] = mount
                if own in children:
                    parents.append(children[own])
    return [mount for _, mount in by_id.values()], visible


class MountTable:
    _last: tuple[bytes, list[Mount], dict[str, Mount]] = b"", [], {}

    def __init__(self, pid: int | str = "self", *, text: bytes | None = None) -> None:
        """`text` is the content of a mountinfo file that has been read already."""
        if text is None:
            with open(f"/proc/{pid}/mountinfo", "rb", buffering=0) as file:
                text = file.read()
        # A hook looks several times, mostly at the same table.
        if text != (last := MountTable._last)[0]:
            last = MountTable._last = text, *_parse(text)
        _, self.mounts, self.visible = last
        self._holders: set[str] = set()

    def covering(self, path: str) -> Mount:
        while path and path not in self.visible:
            path = path.rpartition("/")[0]
        # In a chroot the table lacks the mount that holds the root.
        return self.visible.get(path or "/") or Mount(device="", root="/", point="/", kind="unknown")

    def locate(self, path: str) -> tuple[str, str]:
        """The device, and the path on it: the same from every mount namespace."""
        mount = self.covering(path)
        on_device = mount.root.rstrip("/") + path[len(mount.point.rstrip("/")) :]
        return mount.device, on_device.rstrip("/") or "/"

    def is_local(self, path: str) -> bool:
        return self.covering(path).kind in LOCAL

    def holds_mount(self, path: str) -> bool:
        # Most tables are never asked.
        if not self._holders:
            for mount in self.mounts:
                above = mount.point
                while above not in self._holders:
                    self._holders.add(above)
                    above = above.rpartition("/")[0] or "/"
        return path in self._holders
