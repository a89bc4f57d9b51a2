"""The cluster file's limits on work that is done for a user outside their job."""

import os

from enroot_lifecycle.config.settings import Settings, in_bytes
from enroot_lifecycle.linux.confine import Limits


def limits_of(settings: Settings, lent: int = 0, least: int = 1) -> Limits:
    """`lent` counts the CPUs of the jobs that wait for the work. It gets them, with their part of the RAM."""
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    theirs = ram * lent // max(lent, os.cpu_count() or 1)
    return Limits(
        cpus=max(settings.precreate.cpus, lent, least),
        memory=max(in_bytes(settings.precreate.memory, ram), theirs),
    )
