"""How full a file system is, and how much of it a tree takes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.text import size
from enroot_lifecycle.value import Value


class Amount(Value):
    size: int = 0
    inodes: int = 0

    def __bool__(self) -> bool:
        return self.size > 0 or self.inodes > 0

    def plus(self, other: Amount) -> Amount:
        return Amount(size=self.size + other.size, inodes=self.inodes + other.inodes)

    def minus(self, other: Amount) -> Amount:
        return Amount(size=max(0, self.size - other.size), inodes=max(0, self.inodes - other.inodes))

    def __str__(self) -> str:
        parts = [self.size and size(self.size), self.inodes and f"{self.inodes} inodes"]
        return " and ".join(str(part) for part in parts if part) or "nothing"


class Space(Value):
    used: int
    free: int
    used_inodes: int
    free_inodes: int

    @property
    def capacity(self) -> int:
        return self.used + self.free

    @property
    def inode_capacity(self) -> int:
        """Zero where the file system has no such limit."""
        return self.used_inodes + self.free_inodes


class Reserve(Value):
    """A part of a disk, up to a size and a number of inodes."""

    percent: int
    size: int
    inodes: int


# What work outside a job must leave to the running jobs.
FOR_JOBS = Reserve(percent=5, size=10 << 30, inodes=100_000)


def beyond(space: Space, reserve: Reserve) -> Amount:
    """What is free besides the reserve. It is negative once that is touched."""
    return Amount(
        size=space.free - min(space.capacity * reserve.percent // 100, reserve.size),
        inodes=space.free_inodes - min(space.inode_capacity * reserve.percent // 100, reserve.inodes),
    )


def lacking(space: Space, wanted: Amount, reserve: Reserve = FOR_JOBS) -> Amount:
    """What is missing for a write that must leave the reserve."""
    missing = wanted.minus(beyond(space, reserve))
    return Amount(
        size=missing.size if space.capacity else 0, inodes=missing.inodes if space.inode_capacity else 0
    )


def space_at(path: str | int) -> Space:
    """As df counts it: the blocks that are kept for root are neither used nor free."""
    found = os.statvfs(path)
    return Space(
        used=(found.f_blocks - found.f_bfree) * found.f_frsize,
        free=found.f_bavail * found.f_frsize,
        used_inodes=found.f_files - found.f_ffree,
        free_inodes=found.f_favail,
    )


def measure(directory: str, names: Sequence[str], deadline: Deadline, inodes: bool = False) -> dict[str, int]:
    """The bytes or inodes under each name, following no link. What cannot be measured is left out."""
    from enroot_lifecycle.linux import programs

    def run_du() -> dict[str, int]:
        with open_directory(directory) as cursor:
            os.chdir(cursor.fd)
        found = {}
        for start in range(0, len(names), 2000):
            # du also fails for a file that goes while it counts, and then still gives its totals.
            command = ["du", "-sx0", "--inodes" if inodes else "-B1", "--", *names[start : start + 2000]]
            for row in programs.run(command, deadline, check=False).output.split("\0")[:-1]:
                amount, _, name = row.partition("\t")
                found[name] = int(amount)
        return found

    try:
        return in_child(run_du, deadline, f"measuring {directory}")
    except Failure:
        return {}
