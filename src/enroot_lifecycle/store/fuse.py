"""The squashfuse_ll processes that read lazy images.

All overlays of one user and image stand on one file system, with one reader. Monitoring takes a FUSE mount
that is read-only, or that it may not enter, for a failed disk. So the only mount that stays is in the
reader's own namespace, where later overlays get a copy of it. No hook, sweep or service looks into it.
"""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux import confine, files, programs, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import groups_of
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import READER, lower_of
from enroot_lifecycle.text import shorten

PROGRAM = "squashfuse_ll"
IMAGES_OF_A_USER = 8
START_SECONDS = 10
# In the /dev that the reader has to itself, where no removal of a mount point can reach it.
KEPT = "/dev/image"
# The mtime of a link to a reader, once its overlay is gone. To set it needs no space.
LEFT = 0


def find_program() -> str:
    if not (program := shutil.which(PROGRAM, path=programs.PATH)):
        raise Failure(f"{PROGRAM} is not installed")
    return program


def require_suitable(deadline: Deadline) -> None:
    ran = programs.run([program := find_program(), "--help"], deadline, check=False)
    if "uid=N" not in ran.output + ran.complaints:
        raise Failure(f"{program} is too old: it cannot show files as their user's")


def mount(image: ImageFile, path: str, account: Account, limits: confine.Limits, deadline: Deadline) -> None:
    """Mount the image for the overlay at `path`. The caller holds a lock on this user's lazy images."""
    readers = _readers(os.path.dirname(path))
    for other, reader in readers.items():
        can_serve = _entry_of(other) == _entry_of(path) and _state(reader) in ("R", "S", "D")
        if can_serve and _join(other, reader, path, deadline):
            return
    if len(set(readers.values())) >= IMAGES_OF_A_USER:
        raise Failure(f"the user already has {IMAGES_OF_A_USER} lazy images in use, which is the limit")
    # The user cannot signal the builder. Nor can they trace a process of theirs that has the builder's gid.
    theirs = Account(uid=account.uid, gid=BUILDER.gid, groups=(account.gid, *groups_of(account, deadline)))
    if os.fstat(image.fd).st_mode & 0o004:
        # A file server may not know the builder.
        with suppress(Failure):
            return _start(image, path, account, BUILDER, limits, deadline)
    try:
        _start(image, path, account, theirs, limits, deadline)
    except Failure:
        require_suitable(deadline)
        raise


def _entry_of(path: str) -> str:
    return path.rsplit(".", 3)[1]


def _readers(directory: str) -> dict[str, str]:
    """By the overlays that stand on them."""
    found = {}
    for name in files.names_in(directory):
        with suppress(OSError):
            if os.lstat(link := f"{directory}/{name}/{READER}").st_mtime != LEFT:
                found[f"{directory}/{name}"] = os.readlink(link)
    return found


def _join(other: str, reader: str, path: str, deadline: Deadline) -> bool:
    def copy_mount() -> None:
        with _namespace_of(reader):
            copy = syscalls.copy_mount(KEPT)
        syscalls.attach_mount(copy, lower_of(path), syscalls.AT_FDCWD)

    # First, so that whoever takes the other overlay down from now on leaves the reader alone.
    os.symlink(reader, f"{path}/{READER}")
    with suppress(Failure):
        if other in _readers(os.path.dirname(path)):
            in_child(copy_mount, deadline, f"joining {PROGRAM}")
            return True
    leave(path)
    return False


def _keep_mount(reader: str, lower: str) -> None:
    """From now on the reader does not end by itself, so a link must name it."""
    copy, our_devices = syscalls.copy_mount(lower), os.stat("/dev")
    with _namespace_of(reader):
        # On a node that cannot confine it so far, each overlay gets a reader of its own.
        if not os.path.samestat(our_devices, os.stat("/dev")):
            os.mkdir(KEPT, 0o700)
            syscalls.attach_mount(copy, KEPT, syscalls.AT_FDCWD)


@contextmanager
def _namespace_of(reader: str) -> Iterator[None]:
    """For a child, since it loses its working directory."""
    with (
        open("/proc/self/ns/mnt", "rb") as ours,
        open(f"/proc/{reader.partition('.')[0]}/ns/mnt", "rb") as theirs,
    ):
        if not _state(reader):
            raise Failure(f"{PROGRAM} has ended")
        syscalls.join_namespace(theirs.fileno())
        try:
            yield
        finally:
            syscalls.join_namespace(ours.fileno())


def _start(
    image: ImageFile, path: str, account: Account, runner: Account, limits: confine.Limits, deadline: Deadline
) -> None:
    program, lower = find_program(), lower_of(path)
    with open("/dev/fuse", "r+b", buffering=0) as device, open(os.memfd_create(PROGRAM), "rb") as complaints:
        # Only root gets in, and so the overlay, which acts as whoever mounted it.
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0"
        syscalls.mount(PROGRAM, lower, f"fuse.{PROGRAM}", syscalls.MS_RDONLY, options)
        owner = f"-ouid={account.uid},gid={account.gid}"
        arguments = [owner, f"/proc/self/fd/{image.fd}", f"/dev/fd/{device.fileno()}"]

        def become_reader() -> None:
            os.dup2(complaints.fileno(), 2)
            os.set_inheritable(image.fd, True)
            os.set_inheritable(device.fileno(), True)
            os.setgroups(runner.groups or ())
            os.setresgid(runner.gid, runner.gid, runner.gid)
            os.setresuid(runner.uid, runner.uid, runner.uid)
            os.execve(program, [PROGRAM, "-f", *arguments], {})

        pid = confine.start(become_reader, limits, [image.fd, device.fileno(), complaints.fileno()])
        os.symlink(reader := _stamp(pid)[0], f"{path}/{READER}")
        # From now on, the reader's death fails every request.
        device.close()
        try:
            in_child(lambda: os.stat(lower).st_mode, deadline.within(START_SECONDS), f"waiting for {PROGRAM}")
            in_child(lambda: _keep_mount(reader, lower), deadline, f"sharing {PROGRAM}")
        except Failure as error:
            syscalls.unmount(lower, syscalls.MNT_FORCE | syscalls.MNT_DETACH)
            leave(path)
            said = os.fsdecode(os.pread(complaints.fileno(), 400, 0)).strip()
            raise Failure(f"{PROGRAM} failed: {shorten(said, 200) or error.message}") from None


def _stamp(pid: int | str) -> tuple[str, str]:
    """A name for the process that no later one can have, and its state."""
    fields = files.read_text(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    return f"{pid}.{boot_id()}.{fields[19]}", fields[0]


def _state(reader: str) -> str | None:
    with suppress(OSError):
        stamp, state = _stamp(reader.partition(".")[0])
        return state if stamp == reader else None
    return None


def leave(path: str) -> None:
    """Once the overlay's mount is gone. The link goes last, so that this can be killed and run again."""
    with suppress(FileNotFoundError):
        reader = os.readlink(link := f"{path}/{READER}")
        os.utime(link, (LEFT, LEFT), follow_symlinks=False)
        if reader not in _readers(os.path.dirname(path)).values() and _state(reader):
            with suppress(ProcessLookupError):
                os.kill(int(reader.partition(".")[0]), signal.SIGKILL)
        os.unlink(link)
