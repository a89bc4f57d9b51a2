"""The epilog: ends the job's record, and removes what no live job can own."""

from __future__ import annotations

from enroot_lifecycle.cleanup import disk_watch, reclaim
from enroot_lifecycle.cleanup.leases import end_leases
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import in_home
from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline, uptime_us
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import Record
from enroot_lifecycle.stack.job import Job
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node

# The renames get their own time, so that a short budget for deleting cannot leave a name behind.
RENAME_SECONDS = 20
LEASES_SECONDS = 5


def epilog(settings: Settings, job: Job, journal: Journal) -> None:
    node = Node(settings, journal)
    owner = _owner(node, job)
    deadline = Deadline(RENAME_SECONDS)
    # Before the lock, so that whoever gets it next cleans up after all the jobs that have ended meanwhile,
    # with one look at the node's processes.
    observer, scope = Observer(node), settings.pyxis.container_scope
    inventory = observer.inventory(owner)
    runs = [r for r in inventory.records if r.live and (r.run.job, r.run.boot) == (job.id, node.boot)]
    if _may_be_late(job, runs):
        reason = "this may be the epilog of the job's earlier run; a sweep removes them after the job"
        return journal.log(inventory.uid, job.id, "kept", "the job's containers", reason)
    over = ownership.end_job(inventory, job.id, scope, node.boot, uptime_us())
    reclaim.save_ended(node, over, job.id)
    preparing = _outlasts_the_job(node, job, deadline.within(2))
    with node.state.lock_user(owner.account.uid, deadline):
        observer = Observer(node)
        inventory = observer.inventory(owner)
        # On a full disk the record may still say that the job is live.
        ended = {r.run.name: r.replace(preparing=preparing) for r in over.records if r.run.job == job.id}
        inventory = inventory.replace(
            records=[*({r.run.name: r for r in inventory.records} | ended).values()]
        )
        planned = reclaim.move_to_trash(observer, owner, inventory, node.situation(), deadline)
    for problem in inventory.problems:
        journal.log(inventory.uid, job.id, "failed", "the data directory", problem)
    for decision in planned.decisions:
        if decision.held and decision.job in (job.id, None):
            journal.log(
                inventory.uid, job.id, "kept", decision.item.name, decision.reason, kind=decision.item.kind
            )
    reclaim.finish(observer, owner, planned, Deadline(settings.cleanup.epilog_timeout))
    end_leases(node, owner.account, job.id, job.leader, Deadline(LEASES_SECONDS))
    disk_watch.start_if_missed(node, observer.stores)


def _outlasts_the_job(node: Node, job: Job, deadline: Deadline) -> bool:
    """Waits for work on the job's containers. What starts later finds the record ended, and makes nothing."""
    with suppress(TimedOut), node.state.lock(locks.job(job.id), deadline):
        return False
    return True


def _may_be_late(job: Job, runs: list[Record]) -> bool:
    """The controller starts a job anew on a node that was down without waiting for its epilog there.

    That epilog can then overtake the new run's prolog, and has the same restart count as the new run's own.
    """
    requeued = job.restarts or any(run.restarts for run in runs)
    if not requeued or (runs and all(r.restarts is not None and r.restarts < job.restarts for r in runs)):
        return False
    from enroot_lifecycle.stack.stepd import jobs_of_other_steps

    # A sweep may have ended the earlier run's record before the prolog saw it, or the prolog written none.
    return any(run.overtook for run in runs) or job.id in jobs_of_other_steps()


def _owner(node: Node, job: Job) -> Owner:
    # When the controller aborts a job that it does not know, the epilog gets uid 0 whoever owns the job.
    for uid in sorted(node.state.users()) if job.uid == 0 else []:
        for record in records.read(node.state, uid):
            if record.run.job == job.id and record.live:
                return Owner.of(record)
    account = Account(uid=job.uid, gid=job.gid, name=job.user)
    template = node.settings.paths.data
    return Owner(account=account, data=[] if in_home(template) else [account.expand(template)])
