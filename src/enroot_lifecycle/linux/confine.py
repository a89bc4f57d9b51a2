"""Bounds work that is done for a user outside their job: CPU, memory, devices, and what it leaves running.

A user can make any program with their uid do anything, so the kernel enforces all of it.
"""

from __future__ import annotations

import os
import resource
from collections.abc import Callable, Iterable

from enroot_lifecycle import text
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import cgroups, syscalls
from enroot_lifecycle.linux.children import in_child, keep_only
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import IN_RAM, MountTable
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    T = TypeVar("T")


DEVICES = ("null", "zero", "full", "random", "urandom", "fuse", "log", "shm")
DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
MEMORY_HINT = "have the admin raise precreate.memory; files written to a tmpfs count as memory"


class Limits(Value):
    cpus: int
    memory: int
    idle: bool = False  # it gets only the CPU and disk time that nobody else wants
    now: Callable[[], Limits] | None = None  # asked at each report of progress, if they can change

    def writing(self, size: int, directory: int) -> Limits:
        """With room for `size` bytes in the open directory, if that is in RAM and so counts as memory."""
        kind = MountTable().covering(os.readlink(f"/proc/self/fd/{directory}")).kind
        return self.replace(memory=self.memory + size) if kind in IN_RAM else self


def confined(
    work: Callable[[list[str]], T],
    limits: Limits,
    deadline: Deadline,
    doing: str,
    inside: int | None = None,
    keep: Iterable[int] = (),
    on_progress: Callable[[Any], None] | None = None,
) -> T:
    """Like `in_child`, for root. `work` is told which means this node lacks, and must give up root."""
    current = limits

    def too_much() -> Failure:
        return Failure(
            f"ran out of memory while {doing}: the limit is {text.size(current.memory)}", MEMORY_HINT
        )

    def follow(progress: object) -> None:
        nonlocal current
        if limits.now and (new := limits.now()).cpus != current.cpus:
            current = new.replace(memory=max(new.memory, current.memory))
            groups.resize(current.cpus, current.memory)
        if on_progress:
            on_progress(progress)

    def run() -> T:
        # First, so that it moves to the new mount namespace: from the old one, `..` leads to the real /dev.
        os.chdir("/" if inside is None else inside)
        lacking = _limit(limits, groups.join()) + _isolate()
        try:
            return work(lacking)
        except MemoryError:
            raise too_much() from None

    groups = cgroups.Cgroups(limits.cpus, limits.memory, limits.idle)
    try:
        return in_child(run, deadline, doing, keep, follow, _fork_as_init)
    except Failure:
        if groups.killed_for_memory():
            raise too_much() from None
        raise
    finally:
        groups.remove()


def start(become: Callable[[], None], limits: Limits, keep: Iterable[int]) -> int:
    """Start a confined process that outlives ours, and return its pid. `become` gives up root, and execs."""
    groups = cgroups.Cgroups(limits.cpus, limits.memory, lasting=True)
    joined, joining = os.pipe()
    try:
        if (pid := _fork_as_init()) == 0:
            try:
                os.setsid()
                os.chdir("/")
                _limit(limits, groups.join())
                keep_only(keep)
                # A job depends on it.
                cgroups.write("/proc/self/oom_score_adj", 0)
                _isolate()
                become()
            finally:
                os._exit(1)
    finally:
        os.close(joining)
        os.read(joined, 1)
        os.close(joined)
        # That fails for the groups that it has joined, which later work removes once they are empty.
        groups.remove()
    return pid


def _fork_as_init() -> int:
    """The child is the first process of a PID namespace, so the kernel kills all the others when it dies."""
    ours = None
    try:
        ours = os.open("/proc/self/ns/pid", os.O_RDONLY)
        # This changes nothing, but proves that there is a way back.
        syscalls.join_namespace(ours)
        syscalls.unshare(syscalls.CLONE_NEWPID)
    except OSError:
        if ours is not None:
            os.close(ours)
        return os.fork()
    pid = None
    try:
        return (pid := os.fork())
    finally:
        if pid != 0:
            syscalls.join_namespace(ours)
        os.close(ours)


def _limit(limits: Limits, controllers: set[str]) -> list[str]:
    # slurmd's -1000 is inherited, and would leave the kernel nothing to kill at the limit.
    cgroups.write("/proc/self/oom_score_adj", 1000)
    if limits.idle:
        # The priority on the disks follows from this.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    if "cpu" not in controllers:
        allowed = sorted(os.sched_getaffinity(0))
        first = int.from_bytes(os.urandom(2), "little")
        os.sched_setaffinity(0, {allowed[(first + n) % len(allowed)] for n in range(limits.cpus)})
    if "memory" not in controllers:
        # A lower cap stays.
        caps = resource.getrlimit(resource.RLIMIT_DATA)
        soft, hard = (cap if 0 <= cap < limits.memory else limits.memory for cap in caps)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    # RLIMIT_NPROC cannot stand in for the third: it also counts the threads of the user's jobs.
    return [f"{name} cgroup" for name in ("cpu", "memory", "pids") if name not in controllers]


def _isolate() -> list[str]:
    lacking = [] if os.getpid() == 1 else ["PID namespace"]
    try:
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.make_mounts_slaves()
        real = os.open("/dev", os.O_PATH)
        syscalls.mount("tmpfs", "/dev", "tmpfs", 0, "mode=755")
    except OSError:
        return [*lacking, "private /dev", "private /proc"]
    _fill_dev(f"/proc/self/fd/{real}")
    os.close(real)
    try:
        syscalls.mount("proc", "/proc", "proc", 0)
    except OSError:
        lacking.append("private /proc")
    return lacking


def _fill_dev(real: str) -> None:
    for name in DEVICES:
        if os.path.exists(source := f"{real}/{name}"):
            (os.mkdir if os.path.isdir(source) else os.mknod)(f"/dev/{name}")
            syscalls.mount(source, f"/dev/{name}", "", syscalls.MS_BIND | syscalls.MS_REC)
    for name, descriptor in DEVICE_LINKS.items():
        os.symlink(f"/proc/self/fd{descriptor}", f"/dev/{name}")
