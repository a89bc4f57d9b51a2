"""Notices if a cleaner of /tmp, or the like, has got at an entry."""

from __future__ import annotations

import os
from collections import Counter

from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.store.overlay import NoOverlay

# Older than every other file of its entry, and with their owner: a cleaner that takes any of them takes this.
CANARY = "private/bait"
# The ctime and the path of each directory, shallowest first. A lost file shows in its directory's ctime.
INDEX = "index"
WINDOW = 8192
LONGEST_PATH = 4000
# Root holds it in memory, outside any limit. That is room for 10 million files in 500,000 directories.
LONGEST_LISTING = 128 << 20


def lay_canary(entry: str, uid: int, gid: int) -> None:
    with open(f"{entry}/{CANARY}", "wb") as canary:
        os.fchown(canary.fileno(), uid, gid)
        os.utime(canary.fileno(), (0, 0))


def survey(entry: str, deadline: Deadline) -> Amount:
    """Write the index, and return what the files take, in one walk."""
    from enroot_lifecycle.linux import programs

    rows: Counter[bytes] = Counter()
    unfinished, length = b"", 0

    def count(chunk: bytes) -> None:
        nonlocal unfinished, length
        if (length := length + len(chunk)) > LONGEST_LISTING:
            raise NoOverlay("it has too many files and directories for the store")
        *whole, unfinished = (unfinished + chunk).split(b"\0")
        rows.update(whole)

    # A row of blocks and links for everything, and for a directory also one that starts with a slash.
    formats = ["-type", "d", "-printf", r"/%C@ %P\0", "-printf", r"%b 1\0", "-o", "-printf", r"%b %n\0"]
    programs.run(["find", f"{entry}/private/tree", "-mindepth", "1", *formats], deadline, count)
    index, blocks, inodes = [], 0.0, 0
    for row, times in rows.items():
        first, _, second = row.partition(b" ")
        if not row.startswith(b"/"):
            # A file with several names counts once.
            blocks += times * int(first) / int(second)
            inodes += times
        elif len(second) < LONGEST_PATH:
            seconds, _, fraction = first[1:].partition(b".")
            index.append(b"%s%s %s\0" % (seconds, fraction[:9], second))
    files.write(f"{entry}/{INDEX}", b"".join(sorted(index, key=lambda row: row.count(b"/"))))
    return Amount(size=round(blocks * 512), inodes=inodes)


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
        with files.Descriptor(f"{entry}/private/tree", os.O_PATH) as tree:
            pairs = (row.split(b" ", 1) for row in rows)
            unchanged = (os.lstat(path, dir_fd=tree).st_ctime_ns == int(ns) for ns, path in pairs)
            return bool(rows) and all(unchanged)
    except (OSError, ValueError):
        return False


def condemn(entry: str) -> None:
    """Make every later check fail, also one that would not have come upon the loss."""
    files.remove(f"{entry}/{INDEX}")
