"""The job, as Slurm describes it in a hook's environment."""

from __future__ import annotations

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.text import is_number
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


class Job(Value):
    id: int
    uid: int
    gid: int
    user: str = ""
    leader: int | None = None
    restarts: int = 0
    node: str = ""
    cpus: int = 0  # the fewest that it has on any node, where Slurm says


def read_job(environment: Mapping[str, str]) -> Job:
    def optional(name: str) -> int | None:
        value = environment.get(name, "")
        return int(value) if is_number(value) else None

    def required(name: str) -> int:
        if (number := optional(name)) is None or number >= 2**32 - 1:
            raise Failure(f"{name} is not set to an id", "slurmd runs this hook as its Prolog or Epilog")
        return number

    # Such as 72(x2),36
    counts = [each.partition("(")[0] for each in environment.get("SLURM_JOB_CPUS_PER_NODE", "").split(",")]
    return Job(
        cpus=min(map(int, filter(is_number, counts)), default=0),
        id=required("SLURM_JOB_ID"),
        uid=required("SLURM_JOB_UID"),
        gid=required("SLURM_JOB_GID"),
        user=environment.get("SLURM_JOB_USER", ""),
        leader=optional("SLURM_HET_JOB_ID"),
        restarts=optional("SLURM_JOB_RESTART_COUNT") or 0,
        node=environment.get("SLURMD_NODENAME", ""),
    )
