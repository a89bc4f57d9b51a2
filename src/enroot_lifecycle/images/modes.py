"""How an image's modes differ from those of the tree that `enroot create` makes. None of it runs as root."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import squashfs
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import Descriptor
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.value import Value

UMASK = 0o022
# enroot makes directories writable down to here.
WRITABLE_DEPTH = 15
# Where the superblock says that the table of extended attributes lies, and what it says if there is none.
XATTRS_AT, NO_XATTRS = 56, b"\xff" * 8
# About 100,000 files. To correct more would outlast a container's wait.
MOST_BYTES_OF_NAMES = 2 << 20


class Fixes(Value):
    obstacle: str = ""  # why no mount can stand in for an unpacking
    # The names whose modes must change, by their directory. Each directory is named before all below it.
    wrong: dict[str, list[str]]

    @property
    def count(self) -> int:
        return sum(map(len, self.wrong.values()))


class _Unsuitable(Failure):
    pass


def unpacked_mode(mode: int, depth: int) -> int:
    """The permissions that unsquashfs gives without privilege, with enroot's corrections."""
    bits = stat.S_IMODE(mode) & ~(stat.S_ISUID | stat.S_ISGID)
    # unsquashfs leaves a file's mode to open(), unless the sticky bit calls for a chmod.
    if stat.S_ISREG(mode) and not bits & stat.S_ISVTX:
        bits &= ~UMASK
    if stat.S_ISDIR(mode):
        return bits | (0o700 if depth <= WRITABLE_DEPTH else 0o500)
    return bits | (0o500 if bits & 0o111 else 0o400)


def list_fixes(image: ImageFile, deadline: Deadline) -> Fixes:
    wrong: dict[str, list[str]] = {}
    size = 0

    def take(rows: list[squashfs.Row]) -> None:
        nonlocal size
        for mode, _, path in rows:
            if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                # The overlay would take 0/0 for a deleted file, and would copy any other with root's rights.
                raise _Unsuitable("it holds a device node")
            if stat.S_ISLNK(mode) or unpacked_mode(mode, path.count(b"/")) == stat.S_IMODE(mode):
                continue
            directory, _, name = os.fsdecode(path).rpartition("/")
            size += len(name if directory in wrong else path) + 1
            if size > MOST_BYTES_OF_NAMES:
                raise _Unsuitable("too many of its files need another mode")
            wrong.setdefault(directory, []).append(name or ".")

    # enroot drops all but user.*, and no listing names them. A mount cannot hide one: a capability breaks
    # `enroot export`, and the overlay would obey trusted.overlay.*.
    if os.pread(image.fd, len(NO_XATTRS), XATTRS_AT) != NO_XATTRS:
        return Fixes(obstacle="it has extended attributes (mksquashfs -no-xattrs leaves them out)", wrong={})
    try:
        squashfs.list_files(image, deadline, take)
    except _Unsuitable as error:
        return Fixes(obstacle=error.message, wrong={})
    return Fixes(wrong=wrong)


def apply(found: Fixes) -> None:
    """Correct the modes below the current directory, to which nobody else has a way yet.

    The image may be crafted, or have changed since it was listed. So the list only says where to look.
    """
    with Descriptor(".", os.O_PATH) as top:
        for directory, names in found.wrong.items():
            os.chdir(top)
            steps = directory.split("/")[1:]
            for step in steps:
                with Descriptor(_plain(step), os.O_PATH | NO_FOLLOW) as inner:
                    os.chdir(inner)
            for name in names:
                with suppress(FileNotFoundError):
                    _fix_one(_plain(name), len(steps) + 1)


def _plain(name: str) -> str:
    if name == ".." or "/" in name:
        raise Failure("its listing names a file outside it")
    return name


def _fix_one(name: str, depth: int) -> None:
    # Through a descriptor, so that the file that is judged is the one that is changed.
    with Descriptor(name, os.O_PATH | os.O_NOFOLLOW) as file:
        mode = os.fstat(file).st_mode
        if not (stat.S_ISLNK(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode)):
            os.chmod(f"/proc/self/fd/{file}", unpacked_mode(mode, depth))


def correct(tree: str, deadline: Deadline) -> None:
    """Give the modes of `unpacked_mode` to a tree that nobody else can reach."""
    # find must be able to enter a directory before it goes on.
    closed = ["!", "-perm", "-500", "-exec", "chmod", "u+rx", "{}", ";"]
    directories = ["-type", "d", "(", *closed, "-o", "!", "-perm", "-200", "-o", "-perm", "/6000", ")"]
    unusual = ["-perm", "/6022", "-o", "!", "-perm", "-400", "-o", "-perm", "/011", "!", "-perm", "-100"]
    others = ["!", "-type", "d", "!", "-type", "l", "(", *unusual, ")"]
    command = ["find", tree, "(", *directories, "-o", *others, ")", "-printf", r"%d %p\0"]
    for row in programs.run(command, deadline).output.split("\0")[:-1]:
        depth, _, path = row.partition(" ")
        os.chmod(path, unpacked_mode(os.lstat(path).st_mode, int(depth)))
