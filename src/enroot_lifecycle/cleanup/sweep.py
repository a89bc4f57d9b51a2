"""The sweep: takes what dead jobs left, and what has gone idle."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from enroot_lifecycle.cleanup import act, caches, keep_requests, reclaim, remount, savings
from enroot_lifecycle.cleanup.leases import end_leases
from enroot_lifecycle.cleanup.observe import Observer
from enroot_lifecycle.cleanup.planner import NodePlan, NodePlanner, node_name, note_key
from enroot_lifecycle.cleanup.status import Entry, measured
from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.policy import space
from enroot_lifecycle.policy.facts import Decision, Item, Record
from enroot_lifecycle.policy.plan import debris as judge_debris
from enroot_lifecycle.stack.squeue import live_jobs
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import CONFIRMED
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.store import cover, integrity, legacy, outdated, stranded, unmounting
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.entries import make_durable

SQUEUE_SECONDS = 60
USER_SECONDS = 60
LEASES_SECONDS = 20

# Given a time limit, returns the jobs on this node with their owners, or raises Failure.
Ask = Callable[[float], dict[int, int | None]]


@dataclass
class Report:
    dry_run: bool
    skipped: bool = False  # another sweep is running
    asked_slurm: bool = False
    error: Failure | None = None  # why the sweep could not do its work
    removed: list[Decision] = field(default_factory=list)
    kept: list[Decision] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    shortfalls: dict[str, Amount] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    planner: NodePlanner | None = None
    slurm: dict[int, int | None] | None = None  # its answer
    enforced: list[Entry] | None = None  # what enforce would remove, if somebody has worked that out


def squeue_for(node: Node, name: str | None) -> Ask:
    return partial(live_jobs, node.settings.slurm.bin_dir, node.settings.slurm.conf, node_name(node, name))


def sweep(
    node: Node, ask_slurm: Ask, dry_run: bool = False, uid: int | None = None, name: str | None = None
) -> Report:
    """`name` is the node's in Slurm, if no prolog has noted it."""
    if dry_run:
        return _Sweep(node, ask_slurm, dry_run, uid).run()
    try:
        lock = node.state.lock(locks.task("sweep"), Deadline(0))
    except TimedOut:
        return Report(dry_run, skipped=True)
    with lock:
        _remount_all(node, uid)
        sweeper = _Sweep(node, ask_slurm, dry_run, uid)
        if node.settings.paths.reports:
            sweeper.honour_requests(node_name(node, name))
        report = sweeper.run()
        savings.bring_up_to_date(node)
        return report


def _remount_all(node: Node, only: int | None) -> None:
    """First, so that the plan finds the names that this frees."""
    if os.geteuid():
        return
    stores, deadline = Observer(node).stores, Deadline(node.settings.sweep.timeout / 4)
    for store in [] if is_disabled() else stores:
        legacy.convert_entries(node, store, deadline)
        if only is None:
            outdated.mark_all(node, store, deadline.within(USER_SECONDS))
    for uid in sorted({uid for store in stores for uid in store.users() if only in (None, uid)}):
        with suppress(TimedOut):
            remount.remount_named(node, uid, deadline.within(USER_SECONDS))
    cover.keep_up_all(node)
    if only is None and not is_disabled():
        unmounting.drop_homeless(node, stores)


def under_enforce(report: Report, ask_slurm: Ask) -> list[Entry]:
    """After a dry run in observe mode: what enforce would remove. Raises Failure if Slurm cannot say."""
    planner = report.planner
    assert planner
    planned = planner.plan(report.slurm or {}, enforcing=True)
    if report.slurm is None and _hangs_on_slurm(planned):
        report.asked_slurm = True
        planned = planner.plan(ask_slurm(min(SQUEUE_SECONDS, planner.deadline.left() / 2)), enforcing=True)
    return measured(planner, [decision for decision in planned.decisions if decision.remove])


def _hangs_on_slurm(planned: NodePlan) -> bool:
    return any(d.remove and d.item.kind not in ("trash", "staging", "image") for d in planned.decisions)


class _Sweep:
    def __init__(self, node: Node, ask_slurm: Ask, dry_run: bool, uid: int | None) -> None:
        self.node, self.ask_slurm, self.uid = node, ask_slurm, uid
        self.deadline = Deadline(node.settings.sweep.timeout)
        self.planner = NodePlanner(node, self.deadline, uid)
        self.report = Report(dry_run, planner=self.planner)

    def honour_requests(self, name: str) -> None:
        planner, situation = self.planner, self.planner.situation
        owners = [
            planner.owners[held.uid].account
            for held in planner.inventories
            if held.uid not in (situation.deleted_owner, *situation.unknown_owners)
            and any(item.kind == "container" for item in held.items)
        ]
        changed, unread = keep_requests.honour(
            self.node, name, owners, self.deadline.within(self.deadline.left() / 4)
        )
        if changed:
            self.planner = self.report.planner = NodePlanner(self.node, self.deadline, self.uid)
        # The note of them may not fit on a full disk.
        self.planner.situation = self.planner.situation.replace(unread_requests=unread)

    def run(self) -> Report:
        report, planner = self.report, self.planner
        planned = self._plan()
        report.warnings = planner.warnings()
        report.kept = [decision for decision in planned.decisions if not decision.remove]
        report.shortfalls = planned.shortfalls
        state_files = planner.observer.state_files() if planner.whole else ()
        judged = (judge_debris(item, self.node.settings, planned.situation) for item in state_files)
        debris = [decision for decision in judged if decision.remove]
        if report.dry_run:
            spent = [record for plan in planned.plans.values() for record in plan.spent]
            report.removed = [*(d for d in planned.decisions if d.remove), *map(self._about, spent), *debris]
            return report
        for decision in debris:
            files.remove(decision.item.path)
            self.node.journal.log(0, None, "removed", decision.item.path, decision.reason, kind="debris")
        self._act(planned)
        report.removed += debris
        if planner.whole:
            paths, state = self.node.settings.paths, self.node.state
            for path in [] if is_disabled() else stranded.empty(paths, state, self.deadline):
                reason = "no container uses this store, and users can change a directory above it"
                self.node.journal.log(0, None, "removed", path, reason, kind="image")
            self._conclude(planned)
        return report

    def _plan(self) -> NodePlan:
        """Slurm is asked only if its having no job here would let something go."""
        planner, settings = self.planner, self.node.settings
        unasked = planner.plan({})
        has_dead_jobs = any(plan.dead for plan in unasked.plans.values())
        # An epilog may remove these only once a sweep has confirmed that every job has a record.
        has_unconfirmed = settings.cleanup.named == "last-job" and any(
            d.scope == "named" and max(d.item.changed, d.item.last_use) >= planner.situation.confirmed
            for d in unasked.decisions
        )
        if not (_hangs_on_slurm(unasked) or has_dead_jobs or has_unconfirmed):
            return unasked
        self.report.asked_slurm = True
        try:
            self.report.slurm = self.ask_slurm(min(SQUEUE_SECONDS, self.deadline.left() / 2))
            return planner.plan(self.report.slurm)
        except Failure as error:
            self.report.error = Failure(f"cannot tell which jobs are live: {error.message}", error.hint)
        decisions = [
            d.keep("Slurm did not say which jobs are live, so it stays").replace(held=False)
            if d.remove and d.item.kind != "trash"
            else d
            for d in unasked.decisions
        ]
        return NodePlan(unasked.situation, {}, decisions, {})

    def _about(self, record: Record) -> Decision:
        directory = self.node.state.user_directory(record.uid)
        item = Item(kind="record", uid=record.uid, directory=directory, name=record.run.name)
        reason = "its job has ended, and nothing of that job is left"
        return Decision(item=item, remove=True, reason=reason, job=record.run.job)

    def _act(self, planned: NodePlan) -> None:
        node, report = self.node, self.report
        going = {decision.item.path: decision for decision in planned.decisions if decision.remove}
        busy_with = {decision.item.uid for decision in going.values() if decision.item.kind != "image"}

        def still_going(fresh: Decision) -> Decision | None:
            """Nothing goes that the first look did not list, or that has been replaced or used since."""
            first = going.get(fresh.item.path)
            same = first and (first.item.inode, first.item.used) == (fresh.item.inode, fresh.item.used)
            return first if same and (fresh.remove or fresh.spare) else None

        situation = planned.situation
        if report.slurm is None:
            # The plan only supposed that Slurm has no job here. A second look must not take that for a fact.
            situation = situation.replace(slurm=self.planner.recorded_jobs())
        for uid, plan in planned.plans.items():
            if uid in busy_with or plan.dead or plan.spent:
                owner, deadline = self.planner.owners[uid], self.deadline.within(USER_SECONDS)
                try:
                    with node.state.lock_user(uid, deadline):
                        observer = Observer(node)
                        situation = situation.replace(disabled=is_disabled())
                        reclaim.move_to_trash(
                            observer, owner, observer.inventory(owner), situation, deadline, still_going
                        )
                except (OSError, Failure) as error:
                    node.log_failure(uid, None, f"the files of uid {uid}", explain(error).message)
        self._end_leases(planned)
        # A user can stop the processes that run in their name, so each gets only a share of the time.
        for turns_left, uid in reversed(list(enumerate(sorted(busy_with), start=1))):
            if not is_disabled():
                act.empty_trash(
                    Observer(node), self.planner.owners[uid], Deadline(self.deadline.left() / turns_left)
                )
        for store in [] if is_disabled() else self.planner.observer.stores:
            Collector(node, store).evict([d for d in going.values() if d.item.kind == "image"], self.deadline)
        trash = [d for d in going.values() if d.item.kind == "trash" and not os.path.lexists(d.item.path)]
        report.removed = [*node.removed, *trash, *map(self._about, node.dropped)]
        report.failed = node.failures
        node.journal.count("leaks", sum(bool(decision.job) for decision in node.removed))
        handled = {decision.item.path for decision in report.removed} | set(node.failures)
        report.kept += [
            d.keep("it changed during the sweep") for path, d in going.items() if path not in handled
        ]

    def _end_leases(self, planned: NodePlan) -> None:
        """Of the jobs whose epilogs did not. A cache may hang, so they all share one short time."""
        deadline = self.deadline.within(min(LEASES_SECONDS, self.deadline.left() / 4))
        live = {*(self.report.slurm or ()), *planned.situation.stepping}
        # Any job that has no record may be another component of a heterogeneous one.
        has_unrecorded = not live.issubset(self.planner.recorded_jobs())
        for record in (each for plan in planned.plans.values() for each in (*plan.dead, *plan.spent)):
            may_be_live = record.run.job in live or (record.leader and has_unrecorded)
            if record.gid is not None and not (may_be_live or is_disabled()):
                account = self.planner.owners[record.uid].account.replace(gid=record.gid)
                end_leases(self.node, account, record.run.job, record.leader, deadline)

    def _conclude(self, planned: NodePlan) -> None:
        node, report, planner = self.node, self.report, self.planner
        for decision in report.kept:
            if decision.item.lossy:
                integrity.condemn(decision.item.path)
            elif decision.item.kind == "image":
                self._sync(decision.item)
        for disk in list(planner.disks.values()):
            planner.add_disk(disk.point)
        rules = node.settings.cleanup
        report.shortfalls = {
            disk.point: missing
            for disk in planner.disks.values()
            if (disk.point in planned.shortfalls or space.excess(disk.space, rules))
            and (missing := space.excess(disk.space, rules.replace(high_watermark=rules.low_watermark)))
        }
        if not (report.error or self.deadline.left()):
            report.error = Failure(
                "the sweep ran out of time",
                "the next sweep does the rest; if this recurs, raise sweep.timeout",
            )

        if report.asked_slurm and not report.error:
            recorded = {record.run.job for held in planner.inventories for record in held.records}
            if recorded.issuperset(planned.situation.slurm or ()):
                node.state.write_note(CONFIRMED, confirmed=True, time=planned.situation.now)
            else:
                node.state.drop_note(CONFIRMED)
        self._log()
        caches.remember(node.state, node.settings)
        node.state.write_note("clock", **planner.clock)
        last_good = node.state.note("sweep").get("good") if report.error else time.time()
        node.state.write_note("sweep", time=time.time(), good=last_good)

    def _sync(self, entry: Item) -> None:
        try:
            in_child(lambda: make_durable(entry.path), self.deadline, "syncing the store")
        except Failure as error:
            self.report.warnings.append(error.message)

    def _log(self) -> None:
        node, report = self.node, self.report
        if report.error:
            node.journal.fail(0, None, "failed", "the sweep", report.error)
        for point, missing in report.shortfalls.items():
            why = f"it is still {missing} above the low watermark, and nothing else may be removed"
            node.journal.log(0, None, "failed", point, why)
        # What is held back is logged once, not by every sweep.
        logged = node.state.note("held").get("digests", [])
        held = {note_key(decision.item.path): decision for decision in report.kept if decision.held}
        for decision in (decision for key, decision in held.items() if key not in logged):
            item = decision.item
            node.journal.log(
                item.uid, decision.job, "kept", item.source or item.name, decision.reason, kind=item.kind
            )
        node.state.write_note("held", digests=sorted(held), failed=sorted(map(note_key, report.failed)))
