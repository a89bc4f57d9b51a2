"""The entry point that rendered hooks call."""

from __future__ import annotations

import os

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack.job import Job, read_job
from enroot_lifecycle.state.events import Journal

# The status that a hook passes on to Slurm, if it was rendered with hooks.drain_on_node_fault.
NODE_FAULT = 78


def _has_read_only_disk(settings: Settings, job: Job, journal: Journal) -> bool:
    """The kernel makes a failing disk read-only. Unlike a full one, no user can bring that about."""
    mounts = MountTable()
    data = [] if in_home(settings.paths.data) else [fixed_part(settings.paths.data)]
    for path in (settings.paths.state, *data):
        if mounts.is_local(path) and os.statvfs(point := mounts.covering(path).point).f_flag & os.ST_RDONLY:
            journal.log(
                job.uid, job.id, "failed", "the node", f"{point} is read-only, so the node is drained"
            )
            return True
    return False


def main(hook: str, settings_json: str) -> None:
    """Raises nothing: a hook that fails drains the node."""
    journal = Journal(hook)
    job, fault = None, False
    try:
        os.umask(0o022)
        job = read_job(os.environ)
        settings = Settings.from_json(settings_json)
        if hook == "prolog":
            from enroot_lifecycle.hooks.prolog import prolog

            fault = settings.hooks.drain_on_node_fault and _has_read_only_disk(settings, job, journal)
            prolog(settings, job, os.environ, journal)
        else:
            from enroot_lifecycle.hooks.epilog import epilog

            epilog(settings, job, journal)
    except Exception as error:
        journal.fail(job.uid if job else 0, job.id if job else None, "failed", f"the {hook}", error)
    journal.save_counts()
    if fault:
        os._exit(NODE_FAULT)
