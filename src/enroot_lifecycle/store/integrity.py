"""Notices if a cleaner of /tmp, or the like, has got at an entry."""

from __future__ import annotations

import os
from collections import Counter

from enroot_lifecycle.linux import files, programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount

# Older than every other file of its entry, and with their owner: a cleaner that takes any of them takes this.
CANARY = "private/bait"
# The ctime and the path of each directory, shallowest first. A lost file shows in its directory's ctime.
INDEX = "index"
WINDOW = 8192
LONGEST_PATH = 4000


def lay_canary(entry: str, uid: int, gid: int) -> None:
    with open(f"{entry}/{CANARY}", "wb") as canary:
        os.fchown(canary.fileno(), uid, gid)
        os.utime(canary.fileno(), (0, 0))


def survey(entry: str, deadline: Deadline) -> Amount:
    """Write the index, and return what the files take, in one walk."""
    sizes: Counter[bytes] = Counter()
    unfinished, listing = b"", f"{entry}/{INDEX}.found"

    def count(chunk: bytes) -> None:
        nonlocal unfinished
        *rows, unfinished = (unfinished + chunk).split(b"\n")
        sizes.update(rows)

    directories = ["-type", "d", "-fprintf", listing, r"%C@ %P\0", "-printf", r"%b 1\n"]
    command = ["find", f"{entry}/private/tree", "-mindepth", "1", *directories, "-o", "-printf", r"%b %n\n"]
    programs.run(command, deadline, count)
    rows = []
    with open(listing, "rb") as found:
        for row in found.read().split(b"\0")[:-1]:
            moment, _, path = row.partition(b" ")
            seconds, _, fraction = moment.partition(b".")
            if len(path) < LONGEST_PATH:
                rows.append(b"%s%s %s\0" % (seconds, fraction[:9], path))
    os.unlink(listing)
    files.write(f"{entry}/{INDEX}", b"".join(sorted(rows, key=lambda row: row.count(b"/"))))
    # A file with several names counts once.
    blocks = sum(times * int(row.split()[0]) / int(row.split()[1]) for row, times in sizes.items())
    return Amount(size=round(blocks * 512), inodes=sizes.total())


def is_there(entry: str) -> bool:
    """No cleaner has been at it, and no sweep has condemned it."""
    return os.path.lexists(f"{entry}/{CANARY}") and os.path.lexists(f"{entry}/{INDEX}")


def is_whole(entry: str, thorough: bool) -> bool:
    """Unless `thorough`, of a large entry only the top directories are checked, and some others at random."""
    try:
        os.lstat(f"{entry}/{CANARY}")
        with open(f"{entry}/{INDEX}", "rb", buffering=0) as index:
            size = os.fstat(index.fileno()).st_size
            if thorough or size <= 2 * WINDOW:
                rows = index.read().split(b"\0")[:-1]
            else:
                start = int.from_bytes(os.urandom(4), "little") % size
                rows = index.read(WINDOW).split(b"\0")[:-1]
                rows += os.pread(index.fileno(), WINDOW, start).split(b"\0")[1:-1]
        tree = os.open(f"{entry}/private/tree", os.O_PATH)
        try:
            pairs = (row.split(b" ", 1) for row in rows)
            return bool(rows) and all(
                os.lstat(path, dir_fd=tree).st_ctime_ns == int(ns) for ns, path in pairs
            )
        finally:
            os.close(tree)
    except (OSError, ValueError):
        return False


def condemn(entry: str) -> None:
    """Make every later check fail, also one that would not have come upon the loss."""
    files.remove(f"{entry}/{INDEX}")
