"""Lists and unpacks an open image. None of it runs as root, unless the image is root's own request."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.images.room import AskForRoom, require_room, run_writer
from enroot_lifecycle.linux import children, programs, removal
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.value import Value

BLOCK = 4096
USUAL_COMPRESSION = 4
COPY = "copy.sqsh"
COPY_BYTES = 16 << 20
KINDS = {
    b"-": stat.S_IFREG,
    b"d": stat.S_IFDIR,
    b"l": stat.S_IFLNK,
    b"p": stat.S_IFIFO,
    b"s": stat.S_IFSOCK,
    b"c": stat.S_IFCHR,
    b"b": stat.S_IFBLK,
}
# A line of the listing up to the path: the kind and mode, the owner, the size, and the time.
HEADING = rb"\n([-dlpscb][-rwxsStT]{9}) \S+ +(\d+)[-\d:, ]* "
# An entry's st_mode, size and path, which is empty for the top. A link's goes on with its target.
Row = tuple[int, int, bytes]


class Contents(Value):
    size: int
    inodes: int
    awkward_modes: bool


def _read(image: ImageFile, scratch: str | None, unsquashfs: Callable[[str], object]) -> None:
    """Give `unsquashfs` a name for the image.

    It takes no descriptor, and opening one again checks the file's mode again. If that shuts us out, it
    gets a copy in the directory `scratch`.
    """
    direct, copy = f"/proc/self/fd/{image.fd}", f"{scratch}/{COPY}"
    if not (scratch and os.path.exists(copy)):
        try:
            unsquashfs(direct)
            return
        except Failure:
            if not scratch or can_reopen(image):
                raise
        with open(copy, "xb") as file:
            while os.sendfile(file.fileno(), image.fd, file.tell(), COPY_BYTES):
                require_room(image.path, Amount())
    unsquashfs(copy)


def can_reopen(image: ImageFile) -> bool:
    try:
        os.close(os.open(f"/proc/self/fd/{image.fd}", os.O_RDONLY))
    except OSError:
        return False
    return True


def list_files(
    image: ImageFile, scratch: str | None, deadline: Deadline, take: Callable[[list[Row]], None]
) -> None:
    """Each directory comes before what it holds."""
    # A name can hold a newline, and then anything. It cannot hold a word that is made up only now.
    top = f"top{os.urandom(8).hex()}"
    heading, unfinished = re.compile(HEADING + top.encode()), b"\n"

    def hand_over(text: bytes) -> None:
        parts = heading.split(text)
        take(list(zip(map(_mode_of, parts[1::3]), map(int, parts[2::3]), parts[3::3], strict=True)))

    def split(chunk: bytes) -> None:
        nonlocal unfinished
        text = unfinished + chunk
        last = max(text.rfind(b"\n", 0, max(text.rfind(top.encode()), 0)), 0)
        hand_over(text[:last])
        unfinished = text[last:]

    def unsquashfs(name: str, option: str = "-lln") -> None:
        # A look-up of the time zone and of the owner's name for each file would take ten times as long.
        command = ["unsquashfs", "-processors", "1", "-da", "1", "-fr", "1", "-d", top, option, name]
        ran = programs.run(
            command, deadline, split, pass_fds=[image.fd], environment={"TZ": "UTC0"}, check=False
        )
        if ran.status and option == "-lln" and "SYNTAX" in ran.complaints:
            # squashfs-tools before 4.4
            unsquashfs(name, "-lls")
        elif ran.status:
            raise Failure(f"unsquashfs failed: {ran.last_words}")

    _read(image, scratch, unsquashfs)
    hand_over(unfinished.removesuffix(b"\n"))


@cache
def _mode_of(shown: bytes) -> int:
    """From the form that `ls -l` gives."""
    mode = KINDS[shown[:1]]
    for place, letter in enumerate(shown[1:]):
        if letter in b"rwxst":
            mode |= stat.S_IRUSR >> place
        if letter in b"sStT":
            mode |= stat.S_ISUID >> place // 3
    return mode


def estimate(image: ImageFile, cpus: int, deadline: Deadline, scratch: str | None = None) -> Contents:
    """What the image is likely to take once unpacked.

    The listing cannot show holes or hard links, which would count in full, so the estimate stops at what
    compression explains. No room is made or refused by it: `unpack` watches the real growth.
    """
    size = inodes = 0
    modes: set[int] = set()

    def tally(rows: list[Row]) -> None:
        nonlocal size, inodes
        inodes += len(rows)
        for mode, length, _ in rows:
            size += -(-length // BLOCK) * BLOCK if stat.S_ISREG(mode) or stat.S_ISDIR(mode) else 0
            modes.add(mode)

    list_files(image, scratch, deadline, tally)
    size = min(size, USUAL_COMPRESSION * image.size + BLOCK * inodes)
    return Contents(size=size, inodes=inodes, awkward_modes=any(map(_lacks_rights, modes)))


def _lacks_rights(mode: int) -> bool:
    """Any of the owner's that `enroot create` would add."""
    needed = 0o700 if stat.S_ISDIR(mode) else 0o500 if mode & 0o111 else 0o400
    return mode & needed != needed


def unpack(
    image: ImageFile,
    contents: Contents,
    target: str,
    cpus: int,
    deadline: Deadline,
    ask_for_room: AskForRoom | None = None,
) -> None:
    """Make at `target` the tree that `enroot create` would make. Its directory is the caller's scratch."""

    def show_progress(output: bytes) -> None:
        if percentages := re.findall(rb"(\d+)%", output):
            children.report(int(percentages[-1]))

    def clear() -> None:
        for complaint in removal.delete([target], deadline).values():
            raise Failure(f"cannot clear an earlier attempt: {complaint}")

    def unsquashfs(name: str) -> None:
        command = ["unsquashfs", "-processors", str(cpus), "-user-xattrs", "-dest", target, name]
        run_writer(command, image.path, clear, ask_for_room, deadline, show_progress, [image.fd])

    try:
        _read(image, scratch := os.path.dirname(target), unsquashfs)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(f"{scratch}/{COPY}")
    # A user's FUSE mount answers this to that user alone.
    with suppress(PermissionError):
        status = os.fstat(image.fd)
        # Not the ctime, which also moves when the file is replaced by a rename or gets another mode.
        if (status.st_size, status.st_mtime_ns) != (image.size, image.modified):
            raise Failure(
                f"{image.path} changed while it was being read",
                "an image must be replaced by a rename, not overwritten; submit the job again",
            )
    if contents.awkward_modes:
        programs.run(["chmod", "-R", "u+rX", target], deadline)
        read_only = ["-maxdepth", "15", "-type", "d", "!", "-perm", "-200"]
        programs.run(["find", target, *read_only, "-exec", "chmod", "u+w", "{}", "+"], deadline)
    # In an image that was packed from a used container, this would pass for a start long ago.
    if os.path.lexists(lock := f"{target}/.lock"):
        os.utime(lock, follow_symlinks=False)
