"""Ends a job's hold on the images that it took from a cache."""

from __future__ import annotations

import os

from enroot_lifecycle.config.template import in_home
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.cache_layout import LEASED
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.state import records
from enroot_lifecycle.state.node import Node


def end_leases(node: Node, account: Account, job: int, leader: int | None, deadline: Deadline) -> None:
    """Call it once the job's record has ended. A job that left no marker costs no look at any cache."""
    # All components of a heterogeneous job lease in the leader's name.
    holder, runtime = leader or job, node.settings.paths.runtime
    if in_home(runtime):
        return
    try:
        with open_directory(account.expand(runtime), node.state.mounts) as cursor:
            os.lstat(LEASED.format(uid=account.uid, job=holder), dir_fd=cursor.fd)
    except (OSError, Failure):
        return
    if any(
        holder in (live.run.job, live.leader) for live in records.live(node.state, account.uid, node.boot)
    ):
        return
    from enroot_lifecycle.images.fetch import cache_of
    from enroot_lifecycle.linux.as_user import as_user

    try:
        cache = cache_of(node.settings, account)
        as_user(account, lambda: cache.end_job(holder), deadline, "ending them")
    except (OSError, Failure) as error:
        node.journal.fail(account.uid, job, "failed", "the leases on its images", error)
