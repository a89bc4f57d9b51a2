"""A mount namespace in which root can change /etc, /run and /dev without changing the machine."""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab import linux
from lab.users import add_users

CHARACTER_DEVICES = {
    "null": (1, 3, 0o666),
    "zero": (1, 5, 0o666),
    "full": (1, 7, 0o666),
    "random": (1, 8, 0o666),
    "urandom": (1, 9, 0o666),
    "tty": (5, 0, 0o666),
    "fuse": (10, 229, 0o666),
    "loop-control": (10, 237, 0o660),
}
LOOP_MAJOR = 7
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def enter(scratch: Path) -> None:
    """Move the calling thread, and the threads and processes it starts later, into the sandbox.

    `scratch` serves as a mount point during the call and is left as it was.
    """
    with new_mount_namespace():
        replace_etc(scratch)
        replace_run()
        replace_dev()


@contextmanager
def new_mount_namespace() -> Iterator[None]:
    """Cut the mounts off from all other namespaces; afterwards they are shared, as under systemd."""
    linux.unshare("mnt")
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    yield
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SHARED)


def replace_etc(scratch: Path) -> None:
    # A copy, because overlays stack only two deep: too few for a lab in a sandbox in a container.
    linux.mount_tmpfs(scratch)
    subprocess.run(["cp", "--archive", "/etc/.", scratch], check=True)
    resolver = Path("/etc/resolv.conf")  # often a link into /run, which is about to be hidden
    (scratch / resolver.name).unlink(missing_ok=True)
    (scratch / resolver.name).write_bytes(resolver.read_bytes() if resolver.exists() else b"")
    (scratch / resolver.name).chmod(0o644)
    add_users(scratch)
    linux.mount(scratch, "/etc", flags=linux.MS_MOVE)


def replace_run() -> None:
    linux.mount_tmpfs("/run")
    linux.mount_tmpfs("/run/lock", 0o1777)


def replace_dev() -> None:
    dev = Path("/dev")
    linux.mount_tmpfs(dev)
    for name, (major, minor, mode) in CHARACTER_DEVICES.items():
        os.mknod(dev / name, stat.S_IFCHR, os.makedev(major, minor))
        (dev / name).chmod(mode)
    for minor in range(256):
        os.mknod(dev / f"loop{minor}", stat.S_IFBLK | 0o600, os.makedev(LOOP_MAJOR, minor))
    for name, target in DEVICE_LINKS.items():
        (dev / name).symlink_to(target)
    linux.mount_tmpfs(dev / "shm", 0o1777)
    (dev / "mqueue").mkdir()  # enroot binds it under ENROOT_RESTRICT_DEV
    (dev / "pts").mkdir()
    linux.mount("devpts", dev / "pts", "devpts", "newinstance,ptmxmode=666,mode=620")


@contextmanager
def own_tmp(*needed: str | Path) -> Iterator[None]:
    """An empty /tmp, but for the directories that lead to `needed`."""
    tops = {
        Path(*path.parts[:3]) for each in needed if Path("/tmp") in (path := Path(each).resolve()).parents
    }
    opened = {top: os.open(top, os.O_PATH) for top in tops}
    linux.mount_tmpfs("/tmp", 0o1777)
    try:
        for top, fd in opened.items():
            top.mkdir()
            linux.mount(f"/proc/self/fd/{fd}", top, flags=linux.MS_BIND)
            linux.mount("none", top, flags=linux.MS_PRIVATE)
            os.close(fd)
        yield
    finally:
        linux.detach(Path("/tmp"))


def overlay(directory: Path, scratch: Path) -> None:
    """Keep what `directory` holds, and send every change to memory."""
    linux.mount_tmpfs(scratch)
    (scratch / "upper").mkdir()
    (scratch / "work").mkdir()
    layers = f"lowerdir={directory},upperdir={scratch}/upper,workdir={scratch}/work"
    linux.mount("overlay", directory, "overlay", layers)
    linux.detach(scratch)
