"""Whose container it is."""

from __future__ import annotations

from enroot_lifecycle.policy.facts import Inventory, Item, Record, Run
from enroot_lifecycle.stack import pyxis

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MADE, OWN_FORM, MATCHED, NUMBERED = "made", "own form", "matched", "numbered"


def words(name: str) -> list[str]:
    return name.replace("-", "_").replace(".", "_").split("_")


def numbers(name: str) -> list[str]:
    return "".join(char if "0" <= char <= "9" else " " for char in name).split()


def matches(record: Record, name: str, scope: str, patterns: Sequence[str]) -> bool:
    """Whether a glob fits the name, with the job's id or its leader's as a whole number for {job}."""
    typed = pyxis.typed_name(name, scope)
    for job in {str(record.run.job), str(record.leader)}.intersection(numbers(typed) if patterns else ()):
        import fnmatch
        import re

        # So that "*{job}" gives job 7 nothing of job 17's. No pattern holds a NUL of its own.
        whole = f"(?<![0-9]){job}(?![0-9])"
        expressions = (
            fnmatch.translate(each.replace("{job}", "\0")).replace("\0", whole) for each in patterns
        )
        if any(re.match(expression, typed) for expression in expressions):
            return True
    return False


def claim(record: Record, container: Item, scope: str, patterns: Sequence[str] = ()) -> str | None:
    """On what ground, if any, the container is this job's. `patterns` are cleanup.job_scoped."""
    name, job = container.name, record.run.job
    if record.foreign or record.data not in (None, container.directory):
        return None
    if name in record.made:
        return MADE
    if name in (record.before or ()) or (record.left is not None and name not in record.left):
        return None
    if container.ensured in (job, record.leader or job):
        return MADE
    if pyxis.own_form_job(name, scope) == job:
        return OWN_FORM
    if record.before is None:
        return None
    if matches(record, name, scope, patterns):
        return MATCHED
    return NUMBERED if {str(job), str(record.leader or job)}.intersection(words(name)) else None


def ended(record: Record, items: Sequence[Item], scope: str, uptime: int | None) -> Record:
    """The record of a job that is over. What appears from now on cannot be the job's."""
    # With all that any pattern could match, since a later sweep may have other patterns than this hook.
    left = [i.name for i in items if i.kind == "container" and claim(record, i, scope, ["*{job}*"])]
    return record.replace(live=False, ended=uptime, left=left)


def end_job(
    inventory: Inventory,
    job: int,
    scope: str,
    boot: str,
    uptime: int,
    left_unrecorded: Sequence[str] | None = None,
) -> Inventory:
    """The inventory once every run of the job is over.

    A job with no record gets one, which claims Pyxis's own forms, or else the names in `left_unrecorded`.
    """
    records = list(inventory.records)
    if left_unrecorded or not any(record.run.job == job for record in records):
        records.append(
            Record(run=Run(job=job, boot=boot, started=uptime), uid=inventory.uid, left=left_unrecorded)
        )

    def end(record: Record) -> Record:
        over = ended(record, inventory.items, scope, uptime)
        return over.replace(left=record.left) if inventory.problems else over

    return inventory.replace(
        records=[end(r) if r.live and r.run.job == job and not r.foreign else r for r in records]
    )


def may_have_used(other: Record, record: Record, container: Item) -> bool:
    """Whether a live job overlapped the ended one, or was live at the container's last start."""
    if other.run.boot == record.run.boot and (record.ended is None or other.run.started <= record.ended):
        return True
    return may_have_started(other, container)


def may_have_started(record: Record, container: Item) -> bool:
    """Told from the last start that the job's prolog saw, so no clock step can hide it."""
    return record.before is None or record.before.get(container.name, -1) != container.used


def started_again(record: Record, items: Sequence[Item]) -> list[str]:
    """The containers from before the job that have been started since its prolog."""
    older = (i for i in items if i.kind == "container" and i.used and i.name in (record.before or ()))
    return [item.name for item in older if may_have_started(record, item)]


def protects(record: Record, container: Item, scope: str) -> bool:
    """Whether only this record keeps a second epilog from taking the container for one of Pyxis's own."""
    name = container.name
    return name in (record.before or ()) and pyxis.own_form_job(name, scope) == record.run.job
