"""Lists and unpacks an open image. None of it runs as root, unless the image is root's own request."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.images.room import AskForRoom, run_writers
from enroot_lifecycle.linux import programs, removal
from enroot_lifecycle.linux.clock import Deadline

# unsquashfs writes with one thread, so several of them share out the files that have this many bytes.
LARGE_FILE, MOST_WRITERS, BYTES_OF_A_WRITER = 1 << 20, 8, 64 << 20
MOST_THREADS = 16
# In MiB. Its own 256 each only cost page faults, and keep what it copies out of the CPU's cache.
QUEUES = ["-da", "16", "-fr", "32"]
FOR_A_LISTING = ["-processors", "1", "-da", "1", "-fr", "1"]
# A path that a list of files can hold as it is, in directories that `enroot create` makes writable.
PLAIN_PATH = re.compile(rb"(/[\w.+@=,-]+){1,15}")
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


def can_reopen(image: ImageFile) -> bool:
    try:
        os.close(os.open(f"/proc/self/fd/{image.fd}", os.O_RDONLY))
    except OSError:
        return False
    return True


def list_files(image: ImageFile, deadline: Deadline, take: Callable[[list[Row]], None]) -> None:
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

    # A look-up of the time zone and of the owner's name for each file would take ten times as long.
    # squashfs-tools before 4.4 has only the second option.
    for option in ("-lln", "-lls"):
        command = ["unsquashfs", *FOR_A_LISTING, "-d", top, option, f"/proc/self/fd/{image.fd}"]
        ran = programs.run(
            command, deadline, split, pass_fds=[image.fd], environment={"TZ": "UTC0"}, check=False
        )
        if not (ran.status and "SYNTAX" in ran.complaints):
            break
    if ran.status:
        raise Failure(f"unsquashfs failed: {ran.last_words}")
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


def _survey(image: ImageFile, deadline: Deadline) -> tuple[bool, dict[int, list[bytes]]]:
    """Whether any mode must be corrected, and the paths of the large files by their sizes."""
    modes, large = set[int](), defaultdict(list)

    def take(rows: list[Row]) -> None:
        modes.update(mode for mode, _, _ in rows)
        for mode, size, path in rows:
            if size >= LARGE_FILE and stat.S_ISREG(mode):
                large[size].append(path)

    list_files(image, deadline, take)
    return any(map(_lacks_rights, modes)), large


def _share_out(large: dict[int, list[bytes]], cpus: int, deadline: Deadline) -> list[list[bytes]]:
    """Lists of files for the writers besides the first, which takes all the rest.

    The listing does not show hard links. They have one size, so files of a size stay together.
    """
    groups = [
        (size * len(paths), paths) for size, paths in large.items() if all(map(PLAIN_PATH.fullmatch, paths))
    ]
    count = min(cpus - 1, MOST_WRITERS - 1, sum(size for size, _ in groups) // BYTES_OF_A_WRITER)
    # squashfs-tools before 4.5 can leave nothing out.
    if count < 1 or not _can_exclude(deadline):
        return []
    shares, sizes = [list[bytes]() for _ in range(count)], [0] * count
    for size, paths in sorted(groups, reverse=True):
        shares[least := sizes.index(min(sizes))] += paths
        sizes[least] += size
    return [share for share in shares if share]


def _can_exclude(deadline: Deadline) -> bool:
    said = programs.run(["unsquashfs", "-version"], deadline, check=False).output
    found = re.search(r"version (\d+)\.(\d+)", said)
    return found is not None and tuple(map(int, found.groups())) >= (4, 5)


def _lacks_rights(mode: int) -> bool:
    """Any of the owner's that `enroot create` would add."""
    needed = 0o700 if stat.S_ISDIR(mode) else 0o500 if mode & 0o111 else 0o400
    return mode & needed != needed


def unpack(
    image: ImageFile, target: str, cpus: int, deadline: Deadline, ask_for_room: AskForRoom | None = None
) -> None:
    """Make at `target` the tree that `enroot create` would make. Its directory is the caller's scratch."""
    awkward_modes, large = _survey(image, deadline)
    shares = _share_out(large, cpus, deadline)
    trees = [f"{target}.{number}" for number in range(len(shares))]

    def clear() -> None:
        for complaint in removal.delete([target, *trees], deadline).values():
            raise Failure(f"cannot clear an earlier attempt: {complaint}")

    with ExitStack() as held:
        fds = [image.fd]

        def command(tree: str, option: str, paths: list[bytes]) -> list[str]:
            words = ["unsquashfs", "-processors", str(min(cpus, MOST_THREADS)), *QUEUES, "-user-xattrs"]
            if paths:
                listed = held.enter_context(open(os.memfd_create("files"), "wb", buffering=0))
                listed.write(b"".join(path + b"\n" for path in paths))
                fds.append(listed.fileno())
                words += ["-no-wildcards", option, f"/proc/self/fd/{listed.fileno()}"]
            return [*words, "-dest", tree, f"/proc/self/fd/{image.fd}"]

        commands = [command(target, "-exclude-file", [path for share in shares for path in share])]
        commands += [command(tree, "-extract-file", share) for tree, share in zip(trees, shares, strict=True)]
        run_writers(commands, image.path, clear, ask_for_room, deadline, fds)
    # A user's FUSE mount answers this to that user alone.
    with suppress(PermissionError):
        status = os.fstat(image.fd)
        # Not the ctime, which also moves when the file is replaced by a rename or gets another mode.
        if (status.st_size, status.st_mtime_ns) != (image.size, image.modified):
            raise Failure(
                f"{image.path} changed while it was being read",
                "an image must be replaced by a rename, not overwritten; submit the job again",
            )
    if awkward_modes:
        programs.run(["chmod", "-R", "u+rX", target, *trees], deadline)
        read_only = ["-maxdepth", "15", "-type", "d", "!", "-perm", "-200"]
        programs.run(["find", target, *trees, *read_only, "-exec", "chmod", "u+w", "{}", "+"], deadline)
    for tree, share in zip(trees, shares, strict=True):
        for path in map(os.fsdecode, share):
            before = os.lstat(directory := os.path.dirname(target + path))
            os.rename(tree + path, target + path)
            os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
    for complaint in removal.delete(trees, deadline).values() if trees else ():
        raise Failure(f"cannot clear up after unsquashfs: {complaint}")
    # In an image that was packed from a used container, this would pass for a start long ago.
    if os.path.lexists(lock := f"{target}/.lock"):
        os.utime(lock, follow_symlinks=False)
