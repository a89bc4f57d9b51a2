"""Makes the containers that a job asked for, each by the best strategy that works."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from enroot_lifecycle.cleanup import settle
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.images.image import Image
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.policy.facts import JOB, NAME, Decision, Record
from enroot_lifecycle.policy.plan import is_kept_by_name
from enroot_lifecycle.provision.container import Made, Order, provide, require_unpacking
from enroot_lifecycle.provision.stock import TIDY_SECONDS
from enroot_lifecycle.provision.turns import turn
from enroot_lifecycle.stack import pyxis, reference
from enroot_lifecycle.stack.requests import Request
from enroot_lifecycle.state import outcomes, records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.store.source import opened_as


class Requests:
    """Those of one run of a job. `served` says that the service watches the overlays, and no prolog waits."""

    def __init__(self, node: Node, account: Account, record: Record, served: bool = False) -> None:
        self.node, self.account, self.record, self.served = node, account, record, served

    def fulfil(self, requests: Sequence[Request], deadline: Deadline) -> None:
        """Make each container that nobody else has, and log the outcome. The work stops with the job."""
        state, job = self.node.state, self.record.run.job
        # While this lock is held the record stays, even if the epilog overtakes us.
        with state.lock(records.prolog_lock(job), deadline, shared=True):
            tidy = [self._is_wanted() and self._fulfil(request, deadline) for request in requests]
        if not (all(tidy) and self._is_wanted()):
            clear_up(self.node, self.account, self.record)
        # Another component of a heterogeneous job may still need the sign.
        if not self.record.leader and self._is_wanted():
            files.remove(outcomes.pending_sign(state, self.record))

    def _is_wanted(self) -> bool:
        return records.is_live(self.node.state, self.record)

    def _fulfil(self, request: Request, deadline: Deadline) -> bool:
        """False if something may be left to clear."""
        node, began, uid, job = self.node, time.monotonic(), self.account.uid, self.record.run.job
        try:
            with node.state.lock(f"request {job} {request.name}", deadline):
                known = outcomes.read(node.state, uid, job).get(request.name)
                if self.served and not (known and known.result == outcomes.WAITING):
                    return True
                try:
                    made, warning = self._make(request, deadline)
                except Exception as error:
                    failure = explain(error) if self._is_wanted() else Failure("its job has ended")
                    node.log_refused(uid, job, request.name, request.image, failure, time.monotonic() - began)
                    return False
                theirs = made.strategy == "found" and not request.job_scoped
                result = outcomes.FOUND if theirs else outcomes.MADE
                node.log_made(
                    uid,
                    job,
                    request.name,
                    request.image,
                    made.strategy,
                    made.reason,
                    time.monotonic() - began,
                    made.file,
                )
                outcomes.note(
                    node.state,
                    uid,
                    job,
                    outcomes.Outcome(**request.as_dict(), result=result, message=warning),
                )
                return made.strategy in ("store", "trusted", "lazy")
        except TimedOut as error:
            node.journal.fail(uid, job, "refused", request.name, error, time.monotonic() - began)
            return True

    def _make(self, request: Request, deadline: Deadline) -> tuple[Made, str]:
        node, parent, seconds = self.node, os.getpid(), deadline.left()

        def make() -> tuple[dict[str, str], str]:
            assert self.record.data
            syscalls.die_with_parent(parent)
            node.journal.counts = {}
            try:
                with open_directory(self.record.data) as data:
                    maker = _Maker(
                        self, request, data.fd, Deadline(seconds, self._is_wanted if self.served else None)
                    )
                    return maker.make().as_dict(), maker.warning
            finally:
                node.journal.save_counts()

        # The child holds the image open, and a user's file system can make it hang for good.
        fields, warning = in_child(
            make, Deadline(seconds + TIDY_SECONDS, deadline.wanted), f"making {request.name}"
        )
        return Made(**fields), warning


def clear_up(node: Node, account: Account, record: Record) -> None:
    """Remove what failed work has left, and all that is the job's if it has ended meanwhile."""

    def of_this_work(decision: Decision) -> Decision | None:
        ours = decision.job == record.run.job or decision.item.kind in ("staging", "trash")
        return decision if decision.remove and ours else None

    owner, deadline = (
        Owner(account=account, data=[record.data] if record.data else []),
        Deadline(TIDY_SECONDS),
    )
    with node.state.lock_user(record.uid, deadline):
        observer = Observer(node)
        planned = settle.retire(
            observer, owner, observer.holdings(owner), node.situation(), deadline, of_this_work
        )
    settle.finish(observer, owner, planned, deadline)


class _Maker:
    def __init__(self, requests: Requests, request: Request, data: int, deadline: Deadline) -> None:
        node, account, record = self.node, self.account, self.record = (
            requests.node,
            requests.account,
            requests.record,
        )
        self.request, self.served = request, requests.served
        self.data, self.deadline, self.settings = data, deadline, node.settings
        self.name = pyxis.directory_name(request.name, record.run.job, node.settings.pyxis.container_scope)
        is_jobs = request.job_scoped or node.settings.pyxis.container_scope == "job"
        owner = JOB if is_jobs and not is_kept_by_name(self.name, self.settings) else NAME
        cold = self.settings.precreate.cold or self.served
        self.order = Order(account=account, record=record, name=self.name, owner=owner, may_unpack=cold)
        self.warning = ""

    def make(self) -> Made:
        if os.access(self.name, os.F_OK, dir_fd=self.data, follow_symlinks=False):
            theirs = os.lstat(self.name, dir_fd=self.data).st_uid != self.account.uid
            if theirs or (self.request.job_scoped and self.name not in self.record.made):
                raise Failure(
                    "a container of that name was there before the job", "remove it, or change the name"
                )
            return Made(strategy="found", reason="it is there already")
        path, notes = self.request.image, []
        with ExitStack() as held:
            if not reference.is_file(path):
                from enroot_lifecycle.images.fetch import leased_for

                may_import = self.settings.images.prolog_imports and self.order.may_unpack
                job = self.record.leader or self.record.run.job
                with turn(self.node.state, self.account.uid, path, self.deadline):
                    cached = held.enter_context(
                        leased_for(self.account, self.settings, path, job, self.deadline, may_import)
                    )
                path, notes, self.warning = (
                    cached.path,
                    [f"{reference.identity(path)}: {cached.how}"],
                    cached.warning,
                )
            made = self._make_from(held.enter_context(opened_as(self.account, path, self.deadline)))
        return made.replace(reason="; ".join([made.reason, *notes]), file=path)

    def _make_from(self, image: Image) -> Made:
        if not (why_plain := self._why_plain()):
            try:
                return provide(self.node, self.order, image, self._link, self.deadline)
            except NoOverlay as error:
                if self.settings.precreate.strategy == "overlay":
                    raise Failure(
                        error.message, 'set precreate.strategy to "auto" to fall back on unpacking'
                    ) from None
                why_plain = f"no overlay here: {error.message}"
        require_unpacking(self.order, image)
        with turn(self.node.state, self.account.uid, self.name, self.deadline):
            if not self._extract(image):
                return Made(strategy="found", reason="another job unpacked it meanwhile")
        return Made(
            strategy="extract", reason=f"unpacked {image.path} with the extract strategy; {why_plain}"
        )

    def _why_plain(self) -> str:
        if self.settings.precreate.strategy == "extract":
            return "precreate.strategy asks for it"
        if self.order.owner == NAME and not self.served:
            return "the container outlives the job, so an overlay needs the service"
        return "" if os.geteuid() == 0 else "only root can mount an overlay"

    def _link(self, target: str) -> None:
        if self.order.owner == NAME:
            return
        try:
            work = partial(os.symlink, target, self.name, dir_fd=self.data)
            as_user(self.account, work, self.deadline, "publishing the overlay", keep=[self.data])
        except Failure:
            # A child that was killed at its last step may have published the container, whole.
            with suppress(OSError):
                if os.readlink(self.name, dir_fd=self.data) == target:
                    return
            raise

    def _extract(self, image: Image) -> bool:
        from enroot_lifecycle.config.limits import limits_of
        from enroot_lifecycle.images import extract, squashfs
        from enroot_lifecycle.provision.room import Room

        limits, deadline, doing = limits_of(self.settings), self.deadline, f"unpacking {image.path}"
        listed = as_user(
            self.account,
            lambda: squashfs.estimate(image, limits.cpus, deadline).as_dict(),
            deadline,
            doing,
            keep=[image.fd],
            limits=limits,
        )
        contents = squashfs.Contents(**listed)
        assert self.record.data
        with Room(self.node, self.account.uid, image.path, self.record.data, deadline) as room:
            room.likely_size = contents.size
            room.make(Amount())
            return as_user(
                self.account,
                lambda: extract.extract(image, contents, self.name, limits.cpus, deadline, None, room.ask),
                deadline,
                doing,
                inside=self.data,
                keep=[image.fd, room.answers],
                on_progress=room.hear,
                limits=limits.writing(contents.size, self.data),
            )
