"""What the node's processes are using.

Only links and tables in /proc are read. A stat() through them would wait on any hung mount that any
process has open.
"""

from __future__ import annotations

import errno
import os

from enroot_lifecycle.node.children import in_child
from enroot_lifecycle.node.mounts import MountTable, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from enroot_lifecycle.node.clock import Deadline

FILES_AT_A_TIME = 64
FILES_OF_A_STRANGER = 50_000
GONE = (errno.ENOENT, errno.ESRCH, errno.EINVAL)


class Usage:
    def __init__(self, deadline: Deadline, owner: int = 0) -> None:
        """Every open file of root's and of `owner`'s is seen."""
        places, doubtful, stepds, importers = in_child(
            lambda: _scan(_Allowance(owner)), deadline, "reading the process table"
        )
        self._users = {(device, path): pid for device, path, pid in places}
        self._doubtful = dict(doubtful)
        self.stepd_pids: list[int] = stepds
        self.importing: list[int] = importers

    def reason(self, place: tuple[str, str], uid: int) -> str:
        """Why the place, which the user owns, counts as in use; empty if it does not."""
        if (pid := self._users.get(place)) is not None:
            return f"process {pid} uses it" if pid else "it is mounted elsewhere"
        if uid in self._doubtful:
            return f"cannot tell what process {self._doubtful[uid]} uses"
        return ""


class _Allowance:
    """Keeps a user with millions of open files from stalling the clean-up of other users."""

    def __init__(self, owner: int) -> None:
        self._unlimited = (0, owner)
        self._read: dict[int, int] = {}

    def grants_more(self, pid: int) -> bool:
        uid = _owner(pid)
        self._read[uid] = self._read.get(uid, 0) + FILES_AT_A_TIME
        return uid in self._unlimited or self._read[uid] < FILES_OF_A_STRANGER


def _scan(
    allowance: _Allowance,
) -> tuple[list[tuple[str, str, int]], list[tuple[int, int]], list[int], list[int]]:
    # The processes that have one mount namespace and one root all see the same paths.
    views: dict[tuple[str, str], tuple[MountTable, dict[str, int]]] = {}
    ours = (os.readlink("/proc/self/ns/mnt"), "/")
    views[ours] = (MountTable(), {})
    doubtful, stepds, importers = [], [], []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            namespace, links = _read_process(pid, allowance)
            view = ours if namespace == ours[0] else (namespace, links[0])
            if view not in views:
                views[view] = (MountTable(pid), {})
            views[view][1].update(dict.fromkeys(links, pid))
            # Debian calls it slurmstepd-wlm.
            if "/slurmstepd" in links[2]:
                stepds.append(pid)
            # enroot works in a directory named enroot.XXXXXXXXXX for as long as it imports.
            if links[1][-18:-10] == "/enroot.":
                importers.append(os.stat(f"/proc/{pid}").st_uid)
        except OSError as error:
            if error.errno not in GONE and (os.geteuid() == 0 or error.errno != errno.EACCES):
                doubtful.append((_owner(pid), pid))

    places: dict[tuple[str, str], int] = {}

    def add(device: str, path: str, pid: int) -> None:
        for above in lineage(path):
            if (device, above) in places:
                break
            places[device, above] = pid

    for (_, root), (table, paths) in views.items():
        for path, pid in paths.items():
            if path.startswith("/"):
                # A table is relative to its process's root, and a link to its namespace's.
                add(*table.locate(path.removeprefix(root.rstrip("/")) or "/"), pid)
    for table, paths in views.values():
        for mount in table.mounts:
            # Every new namespace gets a copy of each overlay, whole; only a mount of a part shows use.
            if mount.root != "/":
                add(mount.device, mount.root, 0 if table is views[ours][0] else next(iter(paths.values()), 0))
    return [(device, path, pid) for (device, path), pid in places.items()], doubtful, stepds, importers


def _read_process(pid: int, allowance: _Allowance) -> tuple[str, list[str]]:
    """Its mount namespace; and its root, working directory, program and open files."""
    base = f"/proc/{pid}"
    try:
        return _read_task(base, pid, allowance)
    except FileNotFoundError:
        # A process whose first thread has exited shows nothing, though its other threads go on.
        for task in os.listdir(f"{base}/task"):
            if int(task) != pid:
                return _read_task(f"{base}/task/{task}", pid, allowance)
        raise


def _read_task(base: str, pid: int, allowance: _Allowance) -> tuple[str, list[str]]:
    links = [os.readlink(f"{base}/exe")]
    links[:0] = os.readlink(f"{base}/root"), os.readlink(f"{base}/cwd")
    directory = os.open(f"{base}/fd", os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(directory) as descriptors:
            for count, descriptor in enumerate(descriptors, start=1):
                if count % FILES_AT_A_TIME == 0 and not allowance.grants_more(pid):
                    break
                try:
                    links.append(os.readlink(descriptor.name, dir_fd=directory))
                except FileNotFoundError:
                    continue
    finally:
        os.close(directory)
    return os.readlink(f"{base}/ns/mnt"), links


def _owner(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            return int(file.read().partition(b"\nUid:")[2].split()[0])
    except (OSError, IndexError):
        return -1
