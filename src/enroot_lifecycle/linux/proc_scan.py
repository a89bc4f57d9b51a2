"""Reads what processes use, within an allowance. It runs in a child, since a file in /proc may block.

Only links and tables in /proc are read. A stat() through them would wait on any hung mount that any
process has open.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

from enroot_lifecycle.linux.children import report
from enroot_lifecycle.linux.files import STAGING, Descriptor
from enroot_lifecycle.linux.mounts import Mount, MountTable

GONE = (errno.ENOENT, errno.ESRCH, errno.EINVAL)
# The unit of work is one open file. These cost about as much, in time or in memory.
BYTES_OF_MAPS = 256
BYTES_OF_MOUNTS = 32
BYTES_OF_PATHS = 256
PLACES_A_MESSAGE = 1000


def key_of(device: str, path: str) -> str:
    """The key of a directory is the start of the key of all that lies in it."""
    return f"{device}{path.rstrip('/')}/"


def real_uid(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            return int(file.read(4096).partition(b"\nUid:")[2].split(None, 1)[0])
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def pids_by_user() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            # Anybody can hand their open files to a set-uid program, which must not spend root's allowance.
            uid = os.stat(f"/proc/{pid}").st_uid or real_uid(pid)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        if uid is not None:
            found.setdefault(uid, []).append(pid)
    return found


class _Spent(Exception):
    pass


class _View:
    """The processes that have one mount namespace and one root all see the same paths."""

    def __init__(self, table: MountTable, root: str) -> None:
        self.table, self._root = table, root.rstrip("/")
        self.seen_links: set[str] = set()
        self.seen_maps: set[tuple[bytes, bytes]] = set()
        self._directories: dict[str, str] = {}

    def key(self, path: str) -> str:
        # A table is relative to its process's root, and a link to its namespace's.
        path = path.removeprefix(self._root) or "/"
        if path == "/" or path in self.table.visible:
            return key_of(*self.table.locate(path))
        directory, _, name = path.rpartition("/")
        if directory not in self._directories:
            self._directories[directory] = key_of(*self.table.locate(directory or "/"))
        return f"{self._directories[directory]}{name}/"

    def parts(self) -> dict[str, Mount]:
        """Every new namespace gets a copy of each overlay, whole; only a mount of a part can show use.

        Each is given by its device and by where it is mounted, which read the same in all its copies.
        """
        found = {}
        for mount in (mount for mount in self.table.mounts if mount.root != "/"):
            above, _, name = mount.point.rpartition("/")
            found[f"{mount.device}{mount.root} {key_of(*self.table.locate(above or '/'))}{name}"] = mount
        return found


class Scan:
    """Reports each finding at once as [kind, pid, keys], so that none is lost if the next read blocks."""

    def __init__(self, table: MountTable, mapped: bool) -> None:
        self._mapped = mapped
        self._namespace = os.readlink("/proc/self/ns/mnt")
        self._ours = _View(table, "/")
        self._views: dict[tuple[str, str], _View] = {}
        self._left = 0
        # A named container is mounted on its name, used or not.
        self._names = {
            where
            for where, mount in self._ours.parts().items()
            if mount.kind == "overlay"
            and os.path.basename(mount.point).startswith((os.path.basename(mount.root), STAGING))
        }
        self._report_mounts(0, self._ours)

    def _report_mounts(self, pid: int, view: _View) -> None:
        parts = (mount for where, mount in view.parts().items() if where not in self._names)
        self._report(pid, [key_of(mount.device, mount.root) for mount in parts])

    def read(self, pids: Iterable[int], allowance: int) -> bool:
        """False if the allowance did not last."""
        self._left = allowance
        for pid in pids:
            try:
                try:
                    self._read_process(pid)
                except PermissionError:
                    if os.geteuid() or real_uid(pid) != 0:
                        raise
                    # A security module can hide a system's process for good. Its mounts still show
                    # whether it runs in a container.
                    self._read_mounts(f"/proc/{pid}", pid, "/")
                    report(["hidden", pid, []])
            except _Spent:
                return False
            except OSError as error:
                if error.errno not in GONE and (os.geteuid() == 0 or error.errno != errno.EACCES):
                    report(["unreadable", pid, []])
        return True

    def _spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise _Spent

    def _report(self, pid: int, keys: list[str]) -> None:
        for start in range(0, len(keys), PLACES_A_MESSAGE):
            report(["uses", pid, keys[start : start + PLACES_A_MESSAGE]])

    def _read_process(self, pid: int) -> None:
        try:
            self._read_task(f"/proc/{pid}", pid)
        except FileNotFoundError:
            # A process whose first thread has exited shows nothing, though its other threads go on.
            for task in os.listdir(f"/proc/{pid}/task"):
                try:
                    if int(task) != pid:
                        return self._read_task(f"/proc/{pid}/task/{task}", pid)
                except FileNotFoundError:
                    continue

    def _read_task(self, base: str, pid: int) -> None:
        program, root, cwd = [os.readlink(f"{base}/{link}") for link in ("exe", "root", "cwd")]
        # Debian calls it slurmstepd-wlm.
        if "/slurmstepd" in program:
            report(["stepd", pid, []])
        # enroot works in a directory named enroot.XXXXXXXXXX for as long as it imports.
        if cwd[-18:-10] == "/enroot.":
            report(["importing", pid, []])
        view = self._view(base, pid, root)
        links = {program, root, cwd, *self._open_files(base)} - view.seen_links
        if links:
            self._report(pid, [view.key(link) for link in links if link[0] == "/"])
            view.seen_links |= links
        if self._mapped:
            self._read_maps(base, pid, view)

    def _view(self, base: str, pid: int, root: str) -> _View:
        namespace = os.readlink(f"{base}/ns/mnt")
        if namespace == self._namespace:
            return self._ours
        if (namespace, root) not in self._views:
            self._views[namespace, root] = self._read_mounts(base, pid, root)
        return self._views[namespace, root]

    def _read_mounts(self, base: str, pid: int, root: str) -> _View:
        view = _View(MountTable(text=self._read_table(f"{base}/mountinfo", BYTES_OF_MOUNTS)), root)
        self._report_mounts(pid, view)
        return view

    def _open_files(self, base: str) -> list[str]:
        links, left = [], self._left - 1
        with Descriptor(f"{base}/fd", os.O_DIRECTORY) as directory, os.scandir(directory) as descriptors:
            for descriptor in descriptors:
                try:
                    links.append(link := os.readlink(descriptor.name, dir_fd=directory))
                except FileNotFoundError:
                    continue
                if (left := left - 1 - len(link) // BYTES_OF_PATHS) < 0:
                    break
        self._spend(self._left - left)
        return links

    def _read_maps(self, base: str, pid: int, view: _View) -> None:
        rows = (line.split(None, 5) for line in self._read_table(f"{base}/maps", BYTES_OF_MAPS).split(b"\n"))
        maps = {(row[3], row[5]) for row in rows if len(row) == 6} - view.seen_maps
        keys = set()
        for number, name in maps:
            if name.startswith(b"/"):
                device = ":".join(str(int(part, 16)) for part in number.split(b":"))
                # All of an overlay is one place, so its device is proof enough, whatever the path.
                keys.add(key_of(device, "/"))
                # The kernel writes a newline as \012, and those four characters the same way.
                for path in {os.fsdecode(name), os.fsdecode(name).replace("\\012", "\n")}:
                    keys.add(view.key(path))
                    # A file that was mapped before the process left our namespace keeps its path in ours.
                    if (key := self._ours.key(path)).startswith(f"{device}/"):
                        keys.add(key)
        self._report(pid, list(keys))
        view.seen_maps |= maps

    def _read_table(self, path: str, bytes_a_unit: int) -> bytes:
        chunks = []
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(1 << 16):
                self._spend(1 + len(chunk) // bytes_a_unit)
                chunks.append(chunk)
        return b"".join(chunks)
