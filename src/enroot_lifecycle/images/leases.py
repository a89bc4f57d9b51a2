"""A lease keeps an image in its cache. It is an empty file, whose mtime says when it runs out."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from enroot_lifecycle.images.cache_layout import LEASE
from enroot_lifecycle.linux.clock import boot_id
from enroot_lifecycle.text import digest
from enroot_lifecycle.value import Value

# The epilog ends a job's lease. This bounds one whose epilog never comes.
JOB_SECONDS = 30 * 86400


class Lease(Value):
    """Keeps an image from being dropped, until it is ended or runs out."""

    holder: str
    seconds: float
    job: int | None = None  # with whose end on this node it ends

    @property
    def name(self) -> str:
        if self.job:
            return f"{LEASE}{self.job}.{digest(self.holder, 12)}.{boot_id()}"
        return LEASE + digest(self.holder, 24)


def for_job(job: int, seconds: float = 0) -> Lease:
    """Trusted and lazy containers read the image's file for as long as they live."""
    return Lease(holder=os.uname().nodename, seconds=max(seconds, JOB_SECONDS), job=job)


def job_of(name: str) -> str | None:
    parts = name.split(".")
    return parts[1] if name.startswith(LEASE) and len(parts) > 3 else None


def ends_with(name: str, lease: Lease) -> bool:
    """The leases that this node took before its last boot end with any job's."""
    if lease.job and job_of(name):
        _, job, node, boot = lease.name.split(".")
        theirs = name.split(".")
        return theirs[2] == node and (theirs[1] == job or theirs[3] != boot)
    return name.startswith(lease.name)


def take(directory: str, lease: Lease) -> None:
    path, end = f"{directory}/{lease.name}", time.time() + lease.seconds
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        # Where several users write, the name may be somebody else's.
        if os.lstat(path).st_uid != os.getuid():
            path += f".{os.urandom(6).hex()}"
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    os.utime(path, (end, end), follow_symlinks=False)


def end(directory: str, lease: Lease) -> set[str]:
    """Returns the jobs that still have a lease here."""
    jobs = set()
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for name in os.listdir(directory):
            with suppress(OSError):
                if ends_with(name, lease) and os.lstat(f"{directory}/{name}").st_uid == os.getuid():
                    os.unlink(f"{directory}/{name}")
                elif job := job_of(name):
                    jobs.add(job)
    return jobs


def any_runs(directory: str) -> bool:
    with os.scandir(directory) as found:
        for each in found:
            with suppress(FileNotFoundError):
                if each.name.startswith(LEASE) and each.stat(follow_symlinks=False).st_mtime > time.time():
                    return True
    return False
