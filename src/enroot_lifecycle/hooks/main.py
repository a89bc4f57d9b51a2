"""The entry point that rendered hooks call. Its name and arguments stay as they are in every release."""

from __future__ import annotations

import os

from enroot_lifecycle.cluster.settings import Settings
from enroot_lifecycle.node.events import Journal
from enroot_lifecycle.stack.job import read_job


def main(hook: str, settings_json: str) -> None:
    """Raises nothing: a hook that fails drains the node."""
    journal = Journal(hook)
    job = None
    try:
        os.umask(0o022)
        job = read_job(os.environ)
        settings = Settings.from_json(settings_json)
        if hook == "prolog":
            from enroot_lifecycle.hooks.prolog import prolog

            prolog(settings, job, os.environ, journal)
        else:
            from enroot_lifecycle.hooks.epilog import epilog

            epilog(settings, job, journal)
    except Exception as error:
        journal.fail(job.uid if job else 0, job.id if job else None, "failed", f"the {hook}", error)
    journal.save_counts()
