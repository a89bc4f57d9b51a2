"""Builds and takes down an overlay. Its writes lie in the store, and it is mounted under /run."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import to_json
from enroot_lifecycle.linux import files, projects, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import NO_FOLLOW, open_directory
from enroot_lifecycle.policy.facts import Run
from enroot_lifecycle.store import idmap, legacy
from enroot_lifecycle.store.layout import FORMAT, MOUNTS, OVERLAY, RUN, TOP, lower_of, root_of

# With these, directories can be renamed, hard links stay together on a write, a change of mode copies no
# data, and all files report one device. Not `volatile`: one write-back error anywhere on the disk would then
# fail every container's fsync.
OPTIONS = ("redirect_dir=on", "index=on", "metacopy=on", "xino=auto")


class NoOverlay(Failure):
    """This node cannot give the job an overlay; plain unpacking may still work."""


def new_path(directory: str, run: Run, entry: str, owner: str) -> str:
    return f"{directory}/{OVERLAY}{run.name}.{entry}.{owner}.{os.urandom(4).hex()}"


def lay_out(path: str, account: Account, **record: object) -> None:
    """From here on, the entry that the path names cannot be evicted. The user cannot get in yet."""
    os.mkdir(path, 0o700)
    with open(f"{path}/record.json", "w") as file:
        file.write(to_json({"format": FORMAT, "gid": account.gid, **record}))
    os.mkdir(private := f"{path}/private", 0o700)
    if "data" in record:
        _charge_like(str(record["data"]), private)
    for name in ("upper", "work"):
        os.mkdir(f"{private}/{name}", 0o700)
    os.chown(f"{private}/upper", account.uid, account.gid)
    make_points(path)


def _charge_like(data: str, directory: str) -> None:
    """What is written to a container must count against the quota of the user's data directory."""
    with open_directory(data) as cursor, files.Descriptor(".", dir_fd=cursor.fd) as opened:
        device, project = cursor.status.st_dev, projects.project_of(opened)
    if project and device != os.stat(directory).st_dev:
        raise NoOverlay(f"{data} has a project quota, and the store is on another file system")
    if project:
        projects.assign(directory, project)


def make_points(path: str) -> None:
    """The user is shut out until `open_up`: through a view at `lower_of` they could write to an entry."""
    files.make_directory(RUN, 0o755)
    files.make_directory(MOUNTS, 0o711)
    files.make_directory(points := os.path.dirname(root_of(path)), 0o700)
    os.chmod(points, 0o700)
    # They may hold an earlier one open, and a kill may have left a view on it.
    remove_point(lower_of(path), syscalls.MNT_DETACH)
    for directory in (root_of(path), lower_of(path)):
        files.make_directory(directory, 0o700)
    with suppress(FileExistsError):
        os.symlink(path, f"{points}/home")


def mount(path: str, lowers: Sequence[str], account: Account) -> None:
    """The top one of `lowers` is first."""
    # Every mount of ours is nosuid and nodev, and this is the one restriction left to carry over.
    data = files.read_json(f"{path}/record.json").get("data") or path
    flags = syscalls.MS_NOEXEC if MountTable().covering(data).noexec else 0
    with ExitStack() as held:

        def by_descriptor(directory: str) -> str:
            """So that a comma or a colon in the store's path stays text."""
            held.callback(os.close, fd := os.open(directory, os.O_PATH | NO_FOLLOW))
            return str(fd)

        # The options must fit in a page, with 500 lower directories.
        held.callback(os.close, back := os.open(".", os.O_PATH))
        held.callback(os.chdir, back)
        options = [f"lowerdir={':'.join(map(by_descriptor, lowers))}", *OPTIONS]
        options += [f"{name}dir={by_descriptor(f'{path}/private/{name}')}" for name in ("upper", "work")]
        # An overlay writes as whoever mounted it. As root, a job could use up the blocks that are
        # reserved for root, and slurmd drains a node whose spool is full.
        os.chdir("/proc/self/fd")
        syscalls.set_file_owner(account.uid)
        held.callback(syscalls.set_file_owner, os.geteuid())
        syscalls.mount("enroot-lifecycle", root_of(path), "overlay", flags, ",".join(options))


def mount_on_trees(path: str, trees: Sequence[str], account: Account) -> None:
    """They have one owner. Unless that is the user, the overlay gets one view of them all."""
    if (status := os.lstat(trees[0])).st_uid == account.uid:
        return mount(path, trees, account)
    above = os.path.commonpath(trees)
    idmap.mount(above, view := lower_of(path), Account(uid=status.st_uid, gid=status.st_gid), account)
    try:
        mount(path, [view + tree.removeprefix(above) for tree in trees], account)
    finally:
        # The overlay has a copy of its own.
        syscalls.unmount(view, syscalls.MNT_DETACH)


def probe(path: str, account: Account, owner: Account) -> None:
    """Raise unless an overlay on `owner`'s files works here, before minutes are spent on unpacking."""
    lay_out(path, account)
    for directory in (tree := f"{path}/private/tree", f"{tree}/{TOP}"):
        os.mkdir(directory)
        os.chown(directory, owner.uid, owner.gid)
    mount_on_trees(path, [tree], account)
    os.rename(f"{root_of(path)}/{TOP}", f"{root_of(path)}/renamed")


def place_of(data_path: str, real_data_path: str, name: str, mounts: MountTable) -> str:
    """Where the container must lie in the overlay for `enroot list -f` to see that it is running.

    enroot compares the root of a process's mount with the container's path below the data directory's
    mount point.
    """
    below = data_path.removeprefix(mounts.covering(real_data_path).point)
    return f"{below}/{name}".lstrip("/")


def _make(directory: str, account: Account) -> None:
    os.mkdir(directory, 0o755)
    os.chown(directory, account.uid, account.gid)


def mount_on_image(path: str, account: Account) -> None:
    """On the image that is mounted at `lower_of`. Its files go into a directory, as an entry's are."""
    root, lower = root_of(path), lower_of(path)
    mount(path, [lower], account)
    names = os.listdir(root)
    _make(f"{root}/{TOP}", account)
    for name in names:
        os.rename(f"{root}/{name}", f"{root}/{TOP}/{name}")
    os.chmod(f"{root}/{TOP}", stat.S_IMODE(os.stat(lower).st_mode) | stat.S_IRWXU)
    # The overlay has a copy of its own.
    syscalls.unmount(lower, syscalls.MNT_DETACH)


def arrange(path: str, place: str, account: Account) -> str:
    """Move the image to its place, let the user in, and return the container's path."""
    root = root_of(path)
    for depth in range(1, place.count("/") + 1):
        _make("/".join([root, *place.split("/")[:depth]]), account)
    os.rename(f"{root}/{TOP}", f"{root}/{place}")
    # In the upper layer this is an empty directory, which a cleaner would take if it had the image's age.
    os.utime(f"{root}/{place}")
    open_up(path)
    return f"{root}/{place}"


def open_up(path: str) -> None:
    for directory in (os.path.dirname(root_of(path)), path):
        os.chmod(directory, 0o711)


def points_of(root: str, mounts: MountTable) -> list[str]:
    """Where a part of the overlay is mounted."""
    ours = mounts.visible.get(root)
    return [each.point for each in mounts.mounts if ours and each.device == ours.device and each.root != "/"]


def unmount(path: str, held: list[int], flags: int = 0) -> None:
    """Safe at any stage of building. What is left is for the trash.

    The last to let go of an overlay waits until the whole disk below is synced. So `held` gains a descriptor
    that keeps it, for `unmounting.let_go`.
    """
    for point in (root_of(path), lower_of(path), *legacy.mount_points(path)):
        with suppress(OSError):
            if point.endswith("/root") and os.path.ismount(point):
                held.append(syscalls.copy_mount(point))
        remove_point(point, flags)
    files.remove(f"{(points := os.path.dirname(root_of(path)))}/home")
    with suppress(FileNotFoundError):
        os.rmdir(points)


def remove_point(point: str, flags: int = 0) -> None:
    """Removing a mount point also drops the copies of the mount that other namespaces hold."""
    try:
        syscalls.unmount(point, flags)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
    try:
        os.rmdir(point)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
