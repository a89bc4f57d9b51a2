"""How Pyxis names what it puts on disk."""

from __future__ import annotations

from enroot_lifecycle.text import is_number

PREFIX = "pyxis_"
# The interactive step and the batch step: numbers that nobody would choose for a name.
RESERVED_STEPS = ("4294967290", "4294967291")


def directory_name(name: str, job: int, scope: str) -> str:
    return f"{PREFIX}{job}_{name}" if scope == "job" else PREFIX + name


def typed_name(directory: str, scope: str) -> str:
    """What the user passed to --container-name."""
    name = directory.removeprefix(PREFIX)
    job, _, rest = name.partition("_")
    return rest if scope == "job" and is_number(job) and rest else name


def own_form_job(directory: str, scope: str) -> int | None:
    """The job whose container this is, if the name has one of the forms that Pyxis itself gives."""
    if not directory.startswith(PREFIX):
        return None
    name = directory[len(PREFIX) :]
    job, _, step = name.partition(".")
    if is_number(job) and is_number(step):
        return int(job)
    job, _, rest = name.partition("_")
    return int(job) if scope == "job" and is_number(job) and rest else None


def unmistakable_job(directory: str, scope: str) -> int | None:
    job = own_form_job(directory, scope)
    return job if typed_name(directory, scope) in [f"{job}.{step}" for step in RESERVED_STEPS] else None


def import_file_job(name: str) -> int | None:
    """The job of a JOB.STEP.squashfs file, which an import leaves when it is killed."""
    step = name.removesuffix(".squashfs")
    return own_form_job(PREFIX + step, "global") if step != name else None
