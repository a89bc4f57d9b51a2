"""Names and command lines. Pure: they read no file, no clock and no environment."""

import re
from collections.abc import Sequence

from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.requests import check_label
from enroot_lifecycle.stack.srun import split_options
from enroot_lifecycle.text import digest

PROGRAM = ("enroot-lifecycle",)
ENSURE_SCRIPT = '[ "$SLURM_LOCALID" != 0 ] || { "$@" >/dev/null && echo "ensured-on=$SLURMD_NODENAME"; }'


def default_label(image: str) -> str:
    identity = reference.identity(image)
    word = re.findall(r"[a-z][a-z0-9]*", identity.rpartition("/")[2].rpartition("#")[2].lower() + " image")[0]
    # The letter keeps the digest from reading as a job's id.
    return f"{word[:20]}-x{digest(identity, 10)}"


def container_name(image: str, job_id: int | str, label: str | None = None) -> str:
    """The name to pass to --container-name. `job_id` may be text, such as "$SLURM_JOB_ID"."""
    return f"{default_label(image) if label is None else check_label(label)}_{job_id}"


def container_args(name: str) -> list[str]:
    """srun's options for a step that shares the container's files, and keeps its own mounts."""
    return [f"--container-name={name}:no_exec"]


def ensure_args(image: str, job_id: int | str, label: str) -> list[str]:
    return ["ensure", f"--label={label}", f"--job={job_id}", image]


def ensure_step(srun_options: Sequence[str], command: Sequence[str]) -> list[str]:
    """For a script to run. It is laid out like the real step, so that Slurm gives it the same nodes."""
    options = ["--overlap", "--mpi=none", "--input=none", "--export=ALL"]
    placement = split_options(srun_options).placement_args
    return ["srun", *options, *placement, "sh", "-c", ENSURE_SCRIPT, "sh", *command]


def ensure_command(
    image: str,
    job_id: int | str,
    label: str | None = None,
    srun_options: Sequence[str] = (),
    program: Sequence[str] = PROGRAM,
) -> list[str]:
    """A step that makes the container on the selected nodes, and prints ensured-on=NODE for each."""
    label = default_label(image) if label is None else check_label(label)
    return ensure_step(srun_options, [*program, *ensure_args(image, job_id, label)])


def srun_command(name: str, command: Sequence[str], srun_options: Sequence[str] = ()) -> list[str]:
    """A step that runs the command in the container."""
    return ["srun", *srun_options, *container_args(name), *command]


def in_job(leader: int | str, het_group: int | None) -> list[str]:
    """srun reaches a component only through its leader's id."""
    return [f"--jobid={leader}"] if het_group is None else [f"--jobid={leader}", f"--het-group={het_group}"]


def one_task(job_id: int | str, node: str | None, het_group: int | None) -> list[str]:
    where = [] if node is None else [f"--nodelist={node}"]
    return ["--overlap", *in_job(job_id, het_group), *where, "--nodes=1", "--ntasks=1"]


def shell_command(
    name: str, job_id: int | str, node: str | None = None, het_group: int | None = None
) -> list[str]:
    """A step that opens a shell in the container, from outside the job too."""
    return srun_command(name, ["sh"], [*one_task(job_id, node, het_group), "--pty"])


def once_command(
    key: str,
    image: str,
    command: Sequence[str],
    label: str | None = None,
    srun_options: Sequence[str] = (),
    program: Sequence[str] = PROGRAM,
) -> list[str]:
    """Runs a set-up command in the container, once on each node that `srun_options` select."""
    named = [] if label is None else [f"--label={check_label(label)}"]
    return [*program, "once", f"--key={key}", f"--image={image}", *named, *srun_options, "--", *command]
