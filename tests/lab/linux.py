"""The mount and namespace system calls, which `os` lacks in part or before Python 3.12."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NAMESPACES = {"mnt": 0x20000, "uts": 0x4000000, "ipc": 0x8000000, "pid": 0x20000000, "net": 0x40000000}
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SHARED = 0x100000
MNT_DETACH = 2
MS_BIND = 0x1000
AT_FDCWD = -100
# The numbers of these two calls are the same on x86-64 and Arm.
OPEN_TREE, OPEN_TREE_CLONE = 428, 1
MOVE_MOUNT, MOVE_MOUNT_F_EMPTY_PATH = 429, 4

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str | Path, target: str | Path, kind: str = "", options: str = "", flags: int = 0) -> None:
    result = _libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mount {source} on {target}")


def mount_tmpfs(target: str | Path, mode: int = 0o755) -> None:
    Path(target).mkdir(exist_ok=True)
    mount("tmpfs", target, "tmpfs", f"mode={mode:o}")


def detach(target: Path) -> None:
    _check(_libc.umount2(os.fsencode(target), MNT_DETACH), f"umount {target}")


def copy_mounts(namespace: int, points: set[str]) -> dict[str, int]:
    """Loose copies of these mounts in an open mount namespace, without what is mounted below them."""
    with open("/proc/self/ns/mnt", "rb") as ours:
        _check(_libc.setns(namespace, NAMESPACES["mnt"]), "setns")
        copies = {
            point: _libc.syscall(OPEN_TREE, AT_FDCWD, os.fsencode(point), OPEN_TREE_CLONE) for point in points
        }
        _check(min(0, *copies.values()), f"open_tree {points}")
        _check(_libc.setns(ours.fileno(), NAMESPACES["mnt"]), "setns")
    return copies


def attach(copy: int, target: str) -> None:
    result = _libc.syscall(MOVE_MOUNT, copy, b"", AT_FDCWD, os.fsencode(target), MOVE_MOUNT_F_EMPTY_PATH)
    _check(result, f"move_mount {target}")
    os.close(copy)
    mount("none", target, flags=MS_PRIVATE)


def unshare(*namespaces: str) -> None:
    for namespace in namespaces:
        _check(_libc.unshare(NAMESPACES[namespace]), f"unshare {namespace}")


def join(pid: int, *namespaces: str) -> None:
    """Enter namespaces of `pid`. Name "mnt" last, since it changes what /proc shows."""
    for namespace in namespaces:
        with open(f"/proc/{pid}/ns/{namespace}", "rb") as file:
            _check(_libc.setns(file.fileno(), NAMESPACES[namespace]), f"setns {file.name}")


@contextmanager
def children_in_pid_namespace(of: int | None) -> Iterator[None]:
    """Start this thread's children in the PID namespace of a process, or in a new one for None.

    nsenter and unshare would fork to do this, and a signal to the Popen would then miss the command.
    """
    if of is None:
        unshare("pid")
    else:
        join(of, "pid")
    try:
        yield
    finally:
        join(os.getpid(), "pid")


def _check(result: int, action: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")
