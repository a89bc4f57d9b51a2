"""The Python API, for launchers. All of it but `ensure` and `release` is pure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from enroot_lifecycle.errors import BadInput, Failure, explain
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


def ensure(image: str, label: str | None = None, srun_options: Sequence[str] = ()) -> tuple[str, list[str]]:
    """Make the container on the selected nodes. Returns its name, and the options held to those nodes."""
    from enroot_lifecycle.job.launch import Launch

    with _as_failure():
        launch = Launch(image, label, srun_options)
        return launch.name, launch.ensure()


def release() -> None:
    """Remove the containers that `ensure` made for this job, on all its nodes."""
    from enroot_lifecycle.job.context import UserContext
    from enroot_lifecycle.job.release import everywhere

    with _as_failure():
        everywhere(UserContext)


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error) from error
