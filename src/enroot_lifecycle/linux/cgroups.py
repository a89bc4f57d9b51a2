"""Control groups that last for one piece of work, on cgroup v1 and v2.

On v1 they lie below the caller's own. On v2 a group that holds processes can have no limited groups below it,
and the tree is systemd's. So they lie where systemd has delegated a subtree: in the service's unit, or in a
scope of ours.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import Descriptor, read_text
from enroot_lifecycle.linux.paths import NO_FOLLOW

TOP = "/sys/fs/cgroup"
PREFIX = "enroot-lifecycle.work."
PERIOD_US = 100_000  # the kernel's default
MAX_TASKS = 4096
# The leaf for a subtree's own processes.
MAIN = "main"
# The service's unit sets this beside Delegate=, which systemd before 251 leaves no mark of.
DELEGATED = "ENROOT_LIFECYCLE_DELEGATED"
SCOPE = "enroot-lifecycle-work.scope"
SCOPE_SECONDS = 5
# systemd removes a scope that has no process.
HOLD = f'mkdir -p "$1/{MAIN}" && echo 0 >"$1/{MAIN}/cgroup.procs" && {{ sleep infinity >/dev/null 2>&1 & }}'

_service: str | None = None


class Cgroups:
    """A new group in each hierarchy. `limited` names the controllers that took their limit."""

    def __init__(self, cpus: int, memory: int, idle: bool = False, lasting: bool = False) -> None:
        """`lasting` work outlives the service, whose subtree systemd resets at a restart."""
        self.limited: dict[str, str] = {}
        self._groups: dict[str, tuple[str, int]] = {}
        self._v2 = _is_v2()
        subtree = (_service if _service and not lasting else _shared_subtree()) if self._v2 else None
        wanted = self._settings(cpus, memory)
        if idle:
            wanted["cpu"] |= {"weight": 1, "shares": 2, "idle": 1}
        for controller, files in (wanted | {"pids": {"max": MAX_TASKS}}).items():
            try:
                parent = _with_controller(subtree, controller) if self._v2 else _own(controller)
                if parent not in self._groups:
                    _remove_abandoned(parent)
                    self._groups[parent] = _make(parent)
                group = self._groups[parent][0]
            except OSError:
                continue
            taken = [write(f"{group}/{controller}.{name}", value) for name, value in files.items()]
            if taken[0]:
                self.limited[controller] = group

    def _settings(self, cpus: int, memory: int) -> dict[str, dict[str, int]]:
        """The first file of each is the limit. The others may be absent, as without swap accounting."""
        if self._v2:
            return {"cpu": {"max": cpus * PERIOD_US}, "memory": {"max": memory, "swap.max": 0}}
        more = {"memsw.limit_in_bytes": memory, "swappiness": 0, "oom_control": 0}
        return {"cpu": {"cfs_quota_us": cpus * PERIOD_US}, "memory": {"limit_in_bytes": memory, **more}}

    def resize(self, cpus: int, memory: int) -> None:
        """The memory must not shrink. On v1, its limit cannot pass that of memory and swap together."""
        for controller, files in self._settings(cpus, memory).items():
            for name, value in reversed(files.items()) if controller in self.limited else ():
                write(f"{self.limited[controller]}/{controller}.{name}", value)

    def join(self) -> set[str]:
        """Move this process, which has one thread. Returns the controllers that now limit it."""
        # Moving a thread spares the wait for a lock on every process of the node.
        members = "cgroup.procs" if self._v2 else "tasks"
        joined = {group for group in set(self.limited.values()) if write(f"{group}/{members}", 0)}
        return {controller for controller, group in self.limited.items() if group in joined}

    def killed_for_memory(self) -> bool:
        if "memory" not in self.limited:
            return False
        lines = read_text(f"{self.limited['memory']}/memory.{'events' if self._v2 else 'oom_control'}")
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in lines.splitlines())

    def remove(self) -> None:
        for group, lock in self._groups.values():
            # It may hold a process that is stuck in the kernel. A later run tries again.
            with suppress(OSError):
                os.rmdir(group)
            os.close(lock)


def take_delegated_subtree() -> None:
    """For the service, before it has children: make room below its unit for the groups of its work."""
    global _service
    if os.environ.pop(DELEGATED, None) and _is_v2():
        with suppress(OSError):
            os.makedirs(f"{(own := _own(''))}/{MAIN}", exist_ok=True)
            _service = own if write(f"{own}/{MAIN}/cgroup.procs", 0) else None


def stop_scope() -> None:
    """It then goes with the last work in it."""
    with suppress(OSError):
        for pid in read_text(f"{_scope()}/{MAIN}/cgroup.procs").split():
            # One that is outside our PID namespace is listed as 0.
            if int(pid):
                os.kill(int(pid), signal.SIGTERM)


def _is_v2() -> bool:
    return os.path.exists(f"{TOP}/cgroup.controllers")


def _own(controller: str) -> str:
    """This process's group. The controller of v2 is the empty one."""
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controller in controllers.split(","):
            return os.path.normpath(f"{TOP}/{controllers}{own}")
    raise FileNotFoundError(controller)


def _scope() -> str:
    return f"{TOP}/system.slice/{SCOPE}"


def _shared_subtree() -> str | None:
    with suppress(OSError, Failure):
        return _started_scope() if os.path.isdir("/run/systemd/system") else _nearest_parent()
    return None


def _started_scope() -> str:
    """The first caller after a boot has systemd make it."""
    scope, deadline = _scope(), Deadline(SCOPE_SECONDS)
    if not os.path.isdir(scope):
        options = [f"--unit={SCOPE}", "--slice=system.slice", "--description=Work of enroot-lifecycle"]
        options += ["--property=Delegate=yes", "--property=TasksMax=infinity", "--collect"]
        command = ["systemd-run", "--scope", *options, "env", "--chdir=/", "sh", "-c", HOLD, "sh", scope]
        # It fails if another caller has just done the same.
        programs.run(command, deadline, check=False)
    while not (os.path.isdir(f"{scope}/{MAIN}") and _can_have_limited_groups(scope)):
        if not (os.path.isdir(scope) and deadline.left()):
            raise FileNotFoundError(scope)
        time.sleep(0.01)
    return scope


def _nearest_parent() -> str | None:
    """With no systemd, as in a pod. The higher the group, the more of the node's own limits work escapes."""
    group = _own("")
    while f"{group}/".startswith(f"{TOP}/"):
        if _can_have_limited_groups(group):
            return group
        group = os.path.dirname(group)
    return None


def _can_have_limited_groups(group: str) -> bool:
    """One with processes would take +cpu, and then be useless to all as the root of a threaded subtree."""
    is_real_root = not os.path.exists(f"{group}/cgroup.type")
    return is_real_root or not read_text(f"{group}/cgroup.procs")


def _with_controller(subtree: str | None, controller: str) -> str:
    """Each by itself, since the kernel refuses a whole list for one that it lacks."""
    if subtree is None:
        raise FileNotFoundError(controller)
    if controller not in read_text(f"{subtree}/cgroup.subtree_control").split():
        write(f"{subtree}/cgroup.subtree_control", f"+{controller}")
    return subtree


def write(path: str, value: int | str) -> bool:
    """Whether the kernel took the value."""
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(str(value).encode())
    except OSError:
        return False
    return True


@contextmanager
def _locked(group: str) -> Iterator[int]:
    """The lock tells a group that is still empty from one whose maker was killed."""
    with Descriptor(group, os.O_RDONLY | NO_FOLLOW) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock


def _make(parent: str) -> tuple[str, int]:
    while True:
        # Closed to users, who could otherwise hold the lock.
        os.mkdir(group := f"{parent}/{PREFIX}{os.urandom(6).hex()}", 0o700)
        # Another run may take it for abandoned before it is locked.
        with suppress(FileNotFoundError, BlockingIOError), _locked(group) as lock:
            os.stat(group)
            return group, os.dup(lock)


def _remove_abandoned(parent: str) -> None:
    for group in (f"{parent}/{name}" for name in os.listdir(parent) if name.startswith(PREFIX)):
        with suppress(OSError), _locked(group):
            os.rmdir(group)
