"""The jobs that have a step on this node. A step proves that a job lives; its absence proves nothing.

The epilog loads this, and may find no package but ours, so psutil is of no use here.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from enroot_lifecycle.linux.proc_scan import real_uid


def stepping_jobs(pids: Iterable[int]) -> set[int]:
    jobs: set[int] = set()
    for pid in pids:
        # Anybody can give a process this title, but only root's counts. The name is read first, since
        # reading the title of a process that is stuck can block.
        if _read(pid, "comm").startswith(b"slurmstepd") and real_uid(pid) == 0:
            jobs.update(map(int, re.findall(rb"\Aslurmstepd: \[(\d+)\.", _read(pid, "cmdline"))))
    return jobs


def enclosing_jobs() -> set[int]:
    """Those whose step this process runs in."""
    return stepping_jobs(_ancestors())


def jobs_of_other_steps() -> set[int]:
    """Under PrologFlags=RunInJob, a hook itself runs in a step."""
    return stepping_jobs({int(name) for name in os.listdir("/proc") if name.isdigit()} - set(_ancestors()))


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid:
        yield pid
        parent = re.search(rb"\nPPid:\s*(\d+)", _read(pid, "status"))
        pid = int(parent[1]) if parent else 0


def _read(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read(4096)
    return b""
