"""Runs a set-up command once for each container on this node."""

import fcntl
import os
import subprocess
from collections.abc import Callable, Sequence

from enroot_lifecycle.job import commands
from enroot_lifecycle.job.context import Tell
from enroot_lifecycle.job.placement import Component
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.text import digest

PREFIX = ".enroot-lifecycle-once."


def run_once(container: str, key: str, work: Callable[[], int], tell: Tell) -> int:
    """The status of the run that counts for this caller.

    One file in the container is both the lock and the list of outcomes, so it lives exactly as long. The
    container's name is in the file's, so that a copy in a saved image counts for nothing.
    """
    name = digest(f"{os.path.basename(os.path.realpath(container))}/{key}", 24)
    with open(f"{container}/{PREFIX}{name}", "a+b", buffering=0) as outcomes:
        known = os.fstat(outcomes.fileno()).st_size
        try:
            fcntl.flock(outcomes, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(f"waiting for {key}")
            fcntl.flock(outcomes, fcntl.LOCK_EX)
        outcomes.seek(0)
        statuses = outcomes.read()
        if 0 in statuses:
            return 0
        if len(statuses) > known:
            tell(f"{key} failed in another caller, with status {statuses[-1]}")
            return statuses[-1]
        status = work()
        outcomes.write(bytes([status]))
        return status


def run_in_container(name: str, component: Component, options: Sequence[str], command: Sequence[str]) -> int:
    """One task on this node, through Pyxis, so that its options mean what they mean in any other step."""
    node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
    where = [*commands.one_task(component.leader, node, component.group), "--mpi=none", "--input=none"]
    # srun would take the enclosing step's layout from its variables.
    environment = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith("SLURM_") or k.startswith(("SLURM_CONF", "SLURM_JWT"))
    }
    parent = os.getpid()
    step = commands.srun_command(name, command, [*where, "--container-writable", *options])
    # A holder that is killed frees the lock, so its step must not run on.
    status = subprocess.call(step, env=environment, preexec_fn=lambda: syscalls.die_with_parent(parent))
    return 128 - status if status < 0 else status
