"""The epilog: ends the job's record, and removes what no live job can own."""

from __future__ import annotations

from enroot_lifecycle.cleanup import disk_watch, reclaim
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import in_home
from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.hooks.leases import end_leases
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.account import NOGROUP, Account
from enroot_lifecycle.linux.clock import Deadline, uptime_us
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.stack.job import Job
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node

# The renames get their own time, so that a short budget for deleting cannot leave a name behind.
RENAME_SECONDS = 20
LOOK_SECONDS = 3


def epilog(settings: Settings, job: Job, journal: Journal) -> None:
    node = Node(settings, journal)
    owner = _owner(node, job)
    deadline = Deadline(RENAME_SECONDS)
    # Before the lock, so that whoever gets it next cleans up after all the jobs that have ended meanwhile,
    # with one look at the node's processes.
    observer, scope = Observer(node), settings.pyxis.container_scope
    inventory = observer.inventory(owner)
    requeued = job.restarts or any(r.restarts for r in inventory.records if r.run.job == job.id)
    if requeued and job.id in _stepping(deadline):
        reason = "a later run of the job has a step here, so this epilog is an earlier run's"
        return journal.log(inventory.uid, job.id, "kept", "the job's containers", reason)
    over = ownership.end_job(inventory, job.id, scope, node.boot, uptime_us())
    reclaim.save_ended(node, over, job.id)
    # That work stops with the job, and holds a container until it has.
    with suppress(TimedOut), node.state.lock(locks.job(job.id), deadline.within(2)):
        pass
    with node.state.lock_user(owner.account.uid, deadline):
        observer = Observer(node)
        inventory = observer.inventory(owner)
        # On a full disk the record may still say that the job is live.
        ended = {record.run.name: record for record in over.records if record.run.job == job.id}
        inventory = inventory.replace(
            records=[*({r.run.name: r for r in inventory.records} | ended).values()]
        )
        situation = node.situation().replace(stepping=_stepping(deadline) if requeued else ())
        planned = reclaim.move_to_trash(observer, owner, inventory, situation, deadline)
    for problem in inventory.problems:
        journal.log(inventory.uid, job.id, "failed", "the data directory", problem)
    for decision in planned.decisions:
        if decision.held and decision.job in (job.id, None):
            journal.log(
                inventory.uid, job.id, "kept", decision.item.name, decision.reason, kind=decision.item.kind
            )
    reclaim.finish(observer, owner, planned, Deadline(settings.cleanup.epilog_timeout))
    end_leases(node, owner.account, job)
    disk_watch.start_if_missed(node, observer.stores)


def _stepping(deadline: Deadline) -> set[int]:
    """The controller starts a job anew on a node that was down without waiting for its epilog there.

    That epilog can then overtake the new run's prolog, and has the same restart count as the new run's own.
    """
    from enroot_lifecycle.linux.processes import Usage
    from enroot_lifecycle.stack.stepd import enclosing_jobs, stepping_jobs

    # Under PrologFlags=RunInJob, the epilog itself runs in a step.
    return stepping_jobs(Usage(deadline.within(LOOK_SECONDS), mapped=False).stepd_pids) - enclosing_jobs()


def _owner(node: Node, job: Job) -> Owner:
    # When the controller aborts a job that it does not know, the epilog gets uid 0 whoever owns the job.
    for uid in sorted(node.state.users()) if job.uid == 0 else []:
        for record in records.read(node.state, uid):
            if record.run.job == job.id and record.live:
                gid = NOGROUP if record.gid is None else record.gid
                return Owner(account=Account(uid=uid, gid=gid), data=[record.data] if record.data else [])
    account = Account(uid=job.uid, gid=job.gid, name=job.user)
    template = node.settings.paths.data
    return Owner(account=account, data=[] if in_home(template) else [account.expand(template)])
