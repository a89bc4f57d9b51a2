"""The Python API, for launchers. All of it but `ensure` and `release` is pure."""

from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.job.commands import (
    container_args,
    container_name,
    ensure_command,
    once_command,
    shell_command,
    srun_command,
)

__all__ = [
    "BadInput",
    "Failure",
    "container_args",
    "container_name",
    "ensure",
    "ensure_command",
    "once_command",
    "release",
    "shell_command",
    "srun_command",
]


def ensure(image: str, label: str | None = None, srun_options: tuple[str, ...] | list[str] = ()) -> str:
    """Make the container on the nodes that `srun_options` select, and return its name."""
    from enroot_lifecycle.job import setting, steps

    helpers, name = steps.ensure_steps(setting.absolute(image), label, srun_options, [])
    if steps.run_steps(helpers, capture=True)[0]:
        raise Failure(f"cannot make {name} on every node", "the cause is on standard error")
    return name


def release() -> None:
    """Remove the containers that `ensure` made for this job, on all its nodes."""
    from enroot_lifecycle.job import steps

    if steps.run_steps(steps.release_steps([]))[0]:
        raise Failure("cannot remove every container", "the cause is on standard error")
