"""Notices if a cleaner of /tmp, or the like, has got at an entry."""

from __future__ import annotations

import os

from enroot_lifecycle.linux import files, programs
from enroot_lifecycle.linux.clock import Deadline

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


def write_index(entry: str, deadline: Deadline) -> None:
    command = ["find", f"{entry}/private/tree", "-mindepth", "1", "-type", "d", "-printf", r"%C@ %P\0"]
    rows = []
    for row in os.fsencode(programs.run(command, deadline).output).split(b"\0")[:-1]:
        moment, _, path = row.partition(b" ")
        seconds, _, fraction = moment.partition(b".")
        if len(path) < LONGEST_PATH:
            rows.append(b"%s%s %s\0" % (seconds, fraction[:9], path))
    files.write(f"{entry}/{INDEX}", b"".join(sorted(rows, key=lambda row: row.count(b"/"))))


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
