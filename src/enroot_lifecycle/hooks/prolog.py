"""The prolog: enroot's directories, the job's record, and the containers that it asked for."""

from __future__ import annotations

import os

from enroot_lifecycle.cleanup import disk_watch, reclaim
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import in_home, is_personal
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.children import in_child, report
from enroot_lifecycle.linux.clock import Deadline, uptime_us
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import NAME, Decision, Inventory, Record, Run
from enroot_lifecycle.policy.plan import Plan
from enroot_lifecycle.provision import directories
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.stack.job import Job
from enroot_lifecycle.stack.requests import Request, read_requests
from enroot_lifecycle.state import outcomes, records
from enroot_lifecycle.state.directory import CONFIRMED
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.state.outcomes import UNREADABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

STEP_SECONDS = 30
MAX_REMEMBERED = 20_000


def prolog(settings: Settings, job: Job, environment: Mapping[str, str], journal: Journal) -> None:
    _Prolog(settings, job, journal).run(environment)


class _Prolog:
    def __init__(self, settings: Settings, job: Job, journal: Journal) -> None:
        self.settings, self.job, self.journal = settings, job, journal
        self.account = Account(uid=job.uid, gid=job.gid, name=job.user)
        self.has_named_overlays = False
        timeout = settings.precreate.timeout
        self.deadline = Deadline(timeout)
        # The last part of the time is for clearing away what a time-out leaves.
        self.making_deadline = Deadline(timeout - min(timeout / 5, STEP_SECONDS))

    def run(self, environment: Mapping[str, str]) -> None:
        job = self.job
        requests, refusals = read_requests(environment, job.id, self.settings.precreate.containers)
        try:
            node = Node(self.settings, self.journal)
        finally:
            # Jobs need their directories even where ours cannot be had.
            self._make_directories()
        node.state.write_note("node", name=job.node, host=os.uname().nodename)
        refused = [(Request(name=UNREADABLE, image=""), explain(refusal)) for refusal in refusals]
        try:
            data = self._find_data(node.state.mounts, bool(requests) and not is_disabled())
            obstacle = Failure("enroot-lifecycle is disabled on this node") if is_disabled() else None
        except (OSError, Failure) as error:
            data, obstacle = None, explain(error)
        if obstacle:
            refused, requests = refused + [(request, obstacle) for request in requests], []
        owner = Owner(account=self.account, data=[data] if data else [])
        try:
            with node.state.lock_user(job.uid, self.deadline.within(2 * STEP_SECONDS)):
                record, cleared = self._begin(node, owner, requests)
        except Exception as error:
            # A job with no record must not look like no job at all.
            node.state.drop_note(CONFIRMED)
            refused += [(request, explain(error)) for request in requests]
            raise
        finally:
            for request, failure in refused:
                node.log_refused(job.uid, job.id, request.name, request.image, failure)
        if cleared:
            reclaim.finish(Observer(node), owner, cleared, self.making_deadline.within(STEP_SECONDS))
        if self.has_named_overlays:
            from enroot_lifecycle.cleanup.remount import remount_named

            remount_named(node, job.uid, self.deadline.within(STEP_SECONDS))
        if requests and not (self.settings.enroot.wrapper and self._handed_over(node, record, requests)):
            from enroot_lifecycle.provision.precreate import Requests

            cpus = range(min(job.cpus, os.cpu_count() or 1))
            Requests(node, self.account, record, cpus=cpus).fulfil(requests, self.making_deadline)
        disk_watch.start_if_missed(node, self.stores)

    def _make_directories(self) -> None:
        """One child makes them all; if it hangs on one, a new child goes on with the next."""
        waiting = [*directories.wanted(self.settings.paths), directories.PYXIS]

        def make_all() -> None:
            for key in waiting:
                try:
                    directories.make_for_job(key, self.settings, self.account, deadline)
                    report(None)
                except (OSError, Failure) as error:
                    report([explain(error).message, explain(error).hint])

        def done(complaint: list[str] | None) -> None:
            what = f"the {waiting.pop(0)} directory"
            if complaint:
                self.journal.fail(self.job.uid, self.job.id, "failed", what, Failure(*complaint))

        while waiting:
            deadline = self.deadline.within(min(STEP_SECONDS, self.deadline.left() / 2))
            try:
                in_child(make_all, deadline, "making it", on_progress=done)
            except Failure as error:
                if waiting:
                    done([error.message, "check that its file system answers"])

    def _find_data(self, mounts: MountTable, requested: bool) -> str | None:
        """The real path of the data directory, if it is the user's and on this node's own disks."""
        template = self.settings.paths.data
        if in_home(template) and not requested:
            return None
        path = self.account.expand(template)
        if in_home(template) and mounts.is_local(path):
            directories.make_as_user(path, 0, self.account, self.deadline.within(STEP_SECONDS))
        with open_directory(path, mounts) as cursor:
            if cursor.status.st_uid != self.job.uid and (is_personal(template) or not cursor.guarded):
                raise Failure(f"another user can change {cursor.path}", "have the admin remove it")
            return cursor.path

    def _begin(self, node: Node, owner: Owner, requests: Sequence[Request]) -> tuple[Record, Plan | None]:
        job, scope = self.job, self.settings.pyxis.container_scope
        observer = Observer(node)
        self.stores = observer.stores
        inventory = observer.inventory(owner)
        self.has_named_overlays = any(item.owner == NAME for item in inventory.items)
        for record in inventory.records:
            same_run = (record.run.job, record.run.boot, record.restarts) == (job.id, node.boot, job.restarts)
            if record.live and same_run:
                return record, None
        overtook = any(record.live and record.run.job == job.id for record in inventory.records)
        try:
            cleared = self._clear_earlier_runs(observer, owner, inventory)
        except (OSError, Failure) as error:
            self.journal.fail(job.uid, job.id, "failed", "cleaning up the job's earlier run", error)
            cleared = None
        if cleared:
            inventory = Observer(node).inventory(owner)
        before = {item.name: item.used for item in inventory.items if item.kind == "container"}
        known = owner.data and not inventory.problems and len(before) <= MAX_REMEMBERED
        names = [
            pyxis.directory_name(request.name, job.id, scope) for request in requests if request.job_scoped
        ]
        record = Record(
            run=Run(job=job.id, boot=node.boot, started=uptime_us()),
            uid=job.uid,
            gid=job.gid,
            leader=job.leader,
            restarts=job.restarts,
            overtook=overtook,
            data=owner.data[0] if owner.data else None,
            before=before if known else None,
            # Written before they are made, so that a kill in between loses none.
            made=[name for name in names if name not in before],
        )
        records.begin(node.state, record)
        return record, cleared

    def _clear_earlier_runs(self, observer: Observer, owner: Owner, inventory: Inventory) -> Plan | None:
        """A requeued job keeps its id and numbers its steps anew, so its leftovers would block it."""
        job, scope, node = self.job, self.settings.pyxis.container_scope, observer.node
        recorded = any(record.run.job == job.id for record in inventory.records)
        job_of = pyxis.own_form_job if job.restarts and not recorded else pyxis.unmistakable_job
        left = [i.name for i in inventory.items if i.kind == "container" and job_of(i.name, scope) == job.id]
        imports = any(i.kind == "import" and pyxis.import_file_job(i.name) == job.id for i in inventory.items)
        rebooted = any(record.live and record.run.boot != node.boot for record in inventory.records)
        if not (recorded or left or imports or rebooted):
            return None
        inventory = ownership.end_job(inventory, job.id, scope, node.boot, uptime_us(), left_unrecorded=left)
        reclaim.save_ended(node, inventory, job.id)

        def of_this_job(decision: Decision) -> Decision | None:
            return decision if decision.remove and decision.job == job.id else None

        return reclaim.move_to_trash(
            observer, owner, inventory, node.situation(), self.deadline.within(STEP_SECONDS), of_this_job
        )

    def _handed_over(self, node: Node, record: Record, requests: Sequence[Request]) -> bool:
        """Whether the service has made the containers, or will while the job's steps wait for them."""
        from enroot_lifecycle.provision import client

        waiting = (outcomes.Outcome(**request.as_dict(), result=outcomes.WAITING) for request in requests)
        try:
            if not outcomes.note(node.state, record.uid, record.run.job, *waiting):
                return False
            files.write(outcomes.pending_marker(node.state, record), b"")
            with client.Call("prepare", record.run.job, record.uid) as call:
                while call.hear() is None:
                    if self.making_deadline.is_over():
                        raise client.Unserved("the service took longer than precreate.timeout")
        except (OSError, client.Unserved) as why:
            self.journal.log(
                record.uid, record.run.job, "failed", "the hand-over", f"{why}; the prolog does the work"
            )
            return False
        return True
