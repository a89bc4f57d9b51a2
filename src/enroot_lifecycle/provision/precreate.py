"""Makes the containers that a job asked for, each by the best strategy that works."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy.facts import EXTRACT, FOUND, JOB, NAME, Made, Record
from enroot_lifecycle.policy.plan import is_kept_by_name
from enroot_lifecycle.provision import driver, existing, leftovers
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.stack.requests import Request
from enroot_lifecycle.state import locks, outcomes, records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.backend import Order
from enroot_lifecycle.store.collector import TIDY_SECONDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Requests:
    """Those of one run of a job. `served` says that the service watches the overlays, and no prolog waits."""

    def __init__(
        self, node: Node, account: Account, record: Record, served: bool = False, cpus: Sequence[int] = ()
    ) -> None:
        self.node, self.account, self.record, self.served, self.cpus = node, account, record, served, cpus

    def fulfil(self, requests: Sequence[Request], deadline: Deadline) -> None:
        """Make each container that nobody else has, and log the outcome. The work stops with the job."""
        state, job = self.node.state, self.record.run.job
        # While this lock is held the record stays, even if the epilog overtakes us.
        with state.lock(locks.job(job), deadline, shared=True):
            tidy = [self._is_wanted() and self._fulfil(request, deadline) for request in requests]
        if not (all(tidy) and self._is_wanted()):
            leftovers.clear_up(self.node, self.account, self.record)
        # Another component of a heterogeneous job may still need the marker.
        if not self.record.leader and self._is_wanted():
            files.remove(outcomes.pending_marker(state, self.record))

    def _is_wanted(self) -> bool:
        return records.is_live(self.node.state, self.record)

    def _fulfil(self, request: Request, deadline: Deadline) -> bool:
        """False if something may be left to clear."""
        node, began, uid, job = self.node, time.monotonic(), self.account.uid, self.record.run.job
        try:
            with node.state.lock(locks.request(job, request.name), deadline):
                known = outcomes.read(node.state, uid, job).get(request.name)
                if self.served and not (known and known.result == outcomes.WAITING):
                    return True
                try:
                    made = self._make_in_child(request, deadline)
                except Exception as error:
                    failure = explain(error) if self._is_wanted() else Failure("its job has ended")
                    node.log_refused(uid, job, request.name, request.image, failure, time.monotonic() - began)
                    return False
                is_found = made.strategy == FOUND and not request.job_scoped
                result = outcomes.FOUND if is_found else outcomes.MADE
                node.log_made(uid, job, request.name, request.image, made, time.monotonic() - began)
                outcome = outcomes.Outcome(**request.as_dict(), result=result, message=made.warning)
                outcomes.note(node.state, uid, job, outcome)
                return made.strategy not in (EXTRACT, FOUND)
        except TimedOut as error:
            node.journal.fail(uid, job, "refused", request.name, error, time.monotonic() - began)
            return True

    def _make_in_child(self, request: Request, deadline: Deadline) -> Made:
        """The child holds the image open, and a user's file system can make it hang for good."""
        node, parent = self.node, os.getpid()

        def make() -> dict[str, Any]:
            syscalls.die_with_parent(parent)
            node.journal.counts = {}
            try:
                with open_directory(str(self.record.data)) as data:
                    until = deadline.changed(self._is_wanted if self.served else None)
                    return self._make(request, data.fd, until).as_dict()
            finally:
                node.journal.save_counts()

        return Made(**in_child(make, deadline.plus(TIDY_SECONDS), f"making {request.name}"))

    def _make(self, request: Request, data: int, deadline: Deadline) -> Made:
        node, settings, scope = self.node, self.node.settings, self.node.settings.pyxis.container_scope
        name = pyxis.directory_name(request.name, self.record.run.job, scope)
        if os.access(name, os.F_OK, dir_fd=data, follow_symlinks=False):
            is_anothers = os.lstat(name, dir_fd=data).st_uid != self.account.uid
            if is_anothers or (request.job_scoped and name not in self.record.made):
                raise Failure(
                    "a container of that name was there before the job", "remove it, or change the name"
                )
            return existing.describe(node, self.account, request, deadline)
        goes_with_job = (request.job_scoped or scope == "job") and not is_kept_by_name(name, settings)
        owner = JOB if goes_with_job else NAME
        cold = settings.precreate.cold or self.served
        order = Order(
            account=self.account, record=self.record, name=name, owner=owner, may_unpack=cold, cpus=self.cpus
        )

        def link(target: str) -> None:
            if owner == NAME:
                return
            try:
                work = partial(os.symlink, target, name, dir_fd=data)
                as_user(self.account, work, deadline, "publishing the overlay", keep=[data])
            except Failure:
                # A child that was killed at its last step may have published the container, whole.
                with suppress(OSError):
                    if os.readlink(name, dir_fd=data) == target:
                        return
                raise

        by = "service" if self.served else "prolog"
        may_import = settings.images.prolog_imports and cold
        return driver.provide(node, order, request.image, link, deadline, by, may_import)
