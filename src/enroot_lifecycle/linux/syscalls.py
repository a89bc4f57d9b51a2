"""The system calls that Python's os module lacks."""

from __future__ import annotations

import ctypes
import errno
import os

from enroot_lifecycle.linux.children import SIGKILL

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = 0x100, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
PR_SET_PDEATHSIG, PR_GET_PDEATHSIG = 1, 2
PR_SET_DUMPABLE = 4
CAPABILITIES_V3 = 0x20080522
CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_BIND, MS_REC, MS_PRIVATE, MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH = 4
MOUNT_ATTR_IDMAP = 0x100000
# The same numbers on every architecture that enroot supports; glibc wraps them only since 2.36.
SYS_OPEN_TREE, SYS_MOVE_MOUNT, SYS_MOUNT_SETATTR = 428, 429, 442

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | str | bytes, about: str | None = None) -> int:
    converted = [ctypes.c_long(a) if isinstance(a, int) else os.fsencode(a) for a in arguments]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), about or function)
    return result


def rename_no_replace(source: str, target: str) -> None:
    try:
        _call("renameat2", AT_FDCWD, source, AT_FDCWD, target, RENAME_NOREPLACE, about=target)
    except OSError as error:
        # NFS and older ZFS refuse the flag. A plain rename of a directory can replace only an empty one.
        if error.errno != errno.EINVAL:
            raise
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)


def die_with_parent(parent: int, signal: int = SIGKILL) -> None:
    """Call after any change of credentials, which clears the setting."""
    _call("prctl", PR_SET_PDEATHSIG, signal, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def forbid_tracing() -> None:
    _call("prctl", PR_SET_DUMPABLE, 0, 0, 0, 0)


def inotify_init(flags: int) -> int:
    return _call("inotify_init1", flags)


def inotify_add_watch(inotify: int, path: str, mask: int) -> int:
    return _call("inotify_add_watch", inotify, path, mask)


def sync_filesystem(fd: int) -> None:
    _call("syncfs", fd)


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def join_namespace(fd: int) -> None:
    _call("setns", fd, 0)


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _call("mount", source, target, kind, flags | MS_NOSUID | MS_NODEV, options, about=f"mounting {kind}")


def make_mounts_slaves() -> None:
    """What the automounter mounts still comes into this namespace, and nothing goes out."""
    _call("mount", "none", "/", 0, MS_REC | MS_SLAVE, 0)


def leave_all_mounts_but(point: str) -> None:
    """Make it the root of this process's own mount namespace, and drop the rest."""
    os.chdir(point)
    _call("pivot_root", ".", ".")
    unmount(".", MNT_DETACH)


def set_file_owner(uid: int) -> None:
    """Change the uid that file systems see, and keep every capability and the tie to the parent."""
    parent, signal = os.getppid(), ctypes.c_int()
    _call("prctl", PR_GET_PDEATHSIG, ctypes.addressof(signal), 0, 0, 0)
    header = bytes((ctypes.c_uint32 * 2)(CAPABILITIES_V3, 0))
    capabilities = ctypes.create_string_buffer(24)
    _call("capget", header, ctypes.addressof(capabilities))
    _libc.setfsuid(ctypes.c_uint(uid))
    _call("capset", header, capabilities.raw)
    if signal.value:
        die_with_parent(parent, signal.value)


def unmount(target: str, flags: int = 0) -> None:
    _call("umount2", target, flags | UMOUNT_NOFOLLOW, about=target)


def copy_mount(source: str) -> int:
    """A bind mount that is attached nowhere yet."""
    flags = OPEN_TREE_CLONE | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC
    return _call("syscall", SYS_OPEN_TREE, AT_FDCWD, source, flags, about=source)


def make_private(copy: int) -> None:
    attributes = bytes((ctypes.c_uint64 * 4)(0, 0, MS_PRIVATE, 0))
    _call("syscall", SYS_MOUNT_SETATTR, copy, "", AT_EMPTY_PATH, attributes, len(attributes))


def attach_mount(copy: int, name: str, directory: int) -> None:
    _call("syscall", SYS_MOVE_MOUNT, copy, "", directory, name, MOVE_MOUNT_F_EMPTY_PATH, about=name)


def map_ids(source: str, target: str, user_namespace: int) -> None:
    """Mount at `target` a view of `source`, with owners mapped as in the namespace. They may be the same."""
    about = "idmapped mount"
    view = _call("syscall", SYS_OPEN_TREE, AT_FDCWD, source, OPEN_TREE_CLONE | os.O_CLOEXEC, about=about)
    try:
        attributes = bytes((ctypes.c_uint64 * 4)(MOUNT_ATTR_IDMAP, 0, 0, user_namespace))
        _call("syscall", SYS_MOUNT_SETATTR, view, "", AT_EMPTY_PATH, attributes, len(attributes), about=about)
        if source == target:
            unmount(target, MNT_DETACH)
        _call("syscall", SYS_MOVE_MOUNT, view, "", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH, about=about)
    finally:
        os.close(view)


def exchange(first: str, second: str) -> None:
    """Swap two names in one step."""
    _call("renameat2", AT_FDCWD, first, AT_FDCWD, second, RENAME_EXCHANGE, about=second)
