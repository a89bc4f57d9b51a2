"""Serves one connection, in a process of its own: whatever it waits for, nobody else does."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version

from enroot_lifecycle.cleanup import owner_commands, remount
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.images import layer_list
from enroot_lifecycle.images.file import ImageFile, describe
from enroot_lifecycle.images.layer_list import BadLayer
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import JOB, NAME, STEP, Made, Record
from enroot_lifecycle.policy.plan import is_kept_by_name
from enroot_lifecycle.provision import driver, leftovers, precreate
from enroot_lifecycle.provision.client import FOUND, MADE, MOUNT, SEND, SEND_BLOB, TAKEN
from enroot_lifecycle.provision.wire import Channel, Garbled
from enroot_lifecycle.service.requests import Request, parse
from enroot_lifecycle.service.teardown import tear_down, tear_down_nameless
from enroot_lifecycle.stack import pyxis, requests, slurmd
from enroot_lifecycle.state import locks, outcomes, records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.store import evict, layers, waiting
from enroot_lifecycle.store.backend import ImageSource, Lacking, Order
from enroot_lifecycle.store.keys import OPEN_SECONDS

# On busy cores, either side may get no time for many seconds.
REQUEST_SECONDS = REPLY_SECONDS = 30
# A prolog waits this long, so that a container that needs no unpacking is there when the script starts.
PROLOG_SECONDS = 1
RELEASE = version("enroot-lifecycle")


def _cpus_of(pid: int) -> list[int]:
    """Those that enroot would use in the caller's place. A pid outside our namespace is given as 0."""
    with suppress(OSError):
        return sorted(os.sched_getaffinity(pid)) if pid else []
    return []


def _no_job(uid: int, job: int) -> BadInput:
    return BadInput(f"uid {uid} has no live job {job} on this node")


def _require_enabled() -> None:
    if is_disabled():
        raise Failure("enroot-lifecycle is disabled on this node")


class Worker:
    def __init__(self, connection: socket.socket, caller: Account, pid: int) -> None:
        self.cpus = _cpus_of(pid)
        self.channel, self.caller, self.journal = Channel(connection), caller, Journal("service")
        self.began = time.monotonic()
        self.answered = False
        self.verdict: list[str] | None = None  # what the caller did with its overlay

    def serve(self, load: Callable[[], Settings]) -> None:
        request = None
        try:
            # Its default action ends us, however slowly the caller drips its bytes.
            signal.alarm(REQUEST_SECONDS)
            request = parse(self.channel.receive(), len(self.channel.files))
            signal.alarm(0)
            self.channel.connection.settimeout(REPLY_SECONDS)
            self.node = Node(load(), self.journal)
            getattr(self, f"_{request.action}")(request)
        except Lacking as lacking:
            self._reply("lacks", lacking.kind, *lacking.places)
        except Exception as error:
            failure = Failure(str(error)) if isinstance(error, Garbled) else explain(error)
            self._reply("no", failure.message)
            # A caller with no job here must not be able to fill the log.
            if request and not isinstance(error, BadInput | Garbled):
                name = request.name or "a request"
                self.journal.fail(self.caller.uid, request.job, "refused", name, failure)
        self.journal.save_counts()

    def _reply(self, *fields: object) -> None:
        with suppress(OSError):
            self.channel.send(*fields)

    def _hear(self) -> list[str] | None:
        """None if the caller has gone, or is stopped."""
        with suppress(OSError, Garbled):
            return self.channel.receive()
        return None

    def _finish(self, *fields: object) -> None:
        if not self.answered:
            self._reply("ok", *fields)
        self.answered = True

    def _caller_waits(self) -> bool:
        connection = select.poll()
        connection.register(self.channel.connection.fileno(), select.POLLRDHUP)
        return not connection.poll(0)

    def _records(self, uid: int, job: int) -> list[Record]:
        """The steps of a heterogeneous job know only the leader's id."""
        live = [r for r in records.live(self.node.state, uid, self.node.boot) if job in (r.run.job, r.leader)]
        if not live:
            raise _no_job(uid, job)
        return sorted(live, key=lambda record: record.run.job != job)

    def _ping(self, _: Request) -> None:
        self._finish(RELEASE, "wired" if slurmd.finds_wrapper() else "")

    def _accept_image(self, request: Request) -> tuple[Record, ImageSource, Deadline]:
        node, record = self.node, self._records(self.caller.uid, request.job)[0]
        _require_enabled()
        if not record.data:
            raise Failure(
                "the job's record names no data path: it is in a home directory or on a network file system,"
                " or the disk was full when the job began"
            )
        # Once it has its answer the caller hangs up, and the store is still to be trimmed.
        deadline = waiting.patiently(
            node.settings.precreate.timeout,
            lambda: self.answered or (self._caller_waits() and records.is_live(node.state, record)),
        )
        return record, self._describe(self.channel.files[0], request.reference, deadline), deadline

    def _layer(self, request: Request) -> None:
        node, caller = self.node, self.caller
        if not self._may_send(request.job):
            raise _no_job(caller.uid, request.job)
        _require_enabled()
        deadline = waiting.patiently(
            node.settings.precreate.timeout, lambda: self._caller_waits() and self._may_send(request.job)
        )
        own = request.kind == "own"
        upload = layers.Upload(node, caller, request.diff_id, own, request.reference, deadline)
        try:
            upload.receive(self.channel.files[0], request.blob, self._ask_for_layer)
        except BadLayer as error:
            return self._finish(error.message, error.hint)
        except Failure:
            # Its download has failed, and it knows why.
            if self._caller_waits():
                raise
        self._finish()

    def _may_send(self, job: int) -> bool:
        """For a live job of theirs, or while root has a child of theirs send layers."""
        state, uid = self.node.state, self.caller.uid
        live = records.live(state, uid, self.node.boot)
        return any(job in (each.run.job, each.leader) for each in live) or state.is_locked(locks.sending(uid))

    def _ask_for_layer(self, as_sent: bool) -> None:
        self._reply("ok", SEND_BLOB if as_sent else SEND)

    def _preload(self, request: Request) -> None:
        record, image, deadline = self._accept_image(request)
        order = Order(account=self.caller, record=record, cpus=self.cpus)
        made = driver.make(self.node, order, image, lambda _: None, deadline, "step")
        if made.unpacked:
            seconds = time.monotonic() - self.began
            self.journal.log(record.uid, record.run.job, "made", image.shown, "staged in the store", seconds)
            return self._finish("unpacked")
        self._finish("in the store" if made.strategy in ("store", "layers") else made.strategy)

    def _create(self, request: Request) -> None:
        node, (record, image, deadline) = self.node, self._accept_image(request)
        self.order = order = Order(
            account=self.caller,
            record=record,
            name=request.name,
            owner=self._owner(request, record),
            cpus=self.cpus,
            on_ready=partial(self._finish, MADE),
        )
        if order.owner == NAME:
            remount.remount_named(node, record.uid, deadline)
        self._reply("ok", record.data)
        if self._hear() != ["go"]:
            return
        try:
            with node.state.lock(locks.job(record.run.job), deadline, shared=True):
                made = driver.make(node, order, image, self._have_linked, deadline, "step")
        except Lacking:
            raise
        except Failure:
            if self.verdict == [MOUNT] and os.path.lexists(f"{record.data}/{request.name}"):
                self._finish(TAKEN)
                self.verdict = [FOUND]
            if self.verdict == [FOUND]:
                made = Made(strategy=FOUND, reason="another step made it meanwhile")
            elif not records.is_live(node.state, record):
                raise Failure("its job has ended") from None
            elif self.verdict or self._caller_waits():
                raise
            else:
                raise Failure("nobody waits for it any more") from None
        finally:
            if not records.is_live(node.state, record):
                leftovers.clear_up(node, self.caller, record)
        made = made.replace(file=image.path)
        node.log_made(record.uid, record.run.job, request.name, image.shown, made, self.seconds)

    def _describe(self, fd: int, reference: str, deadline: Deadline) -> ImageSource:
        try:
            return layer_list.read(fd) or describe(fd, "the image").replace(reference=reference)
        except PermissionError:
            # A user's FUSE mount answers to that user alone.
            soon = deadline.within(OPEN_SECONDS)
            facts = as_user(
                self.caller, lambda: describe(fd, "the image").as_dict(), soon, "reading", keep=[fd]
            )
            return ImageFile(**facts).replace(reference=reference)

    def _owner(self, request: Request, record: Record) -> str:
        scope = self.node.settings.pyxis.container_scope
        if is_kept_by_name(request.name, self.node.settings):
            return NAME
        if pyxis.own_form_job(request.name, scope) in (record.run.job, record.leader or record.run.job):
            unnamed = pyxis.own_form_job(pyxis.PREFIX + pyxis.typed_name(request.name, scope), "global")
            return STEP if unnamed else JOB
        rules = self.node.settings.cleanup
        # A job's overlay goes in observe mode too, where a pattern must only be reported.
        matched = rules.mode == "enforce" and ownership.matches(record, request.name, scope, rules.job_scoped)
        return JOB if request.owner or matched else NAME

    def _have_linked(self, target: str) -> None:
        self.seconds = time.monotonic() - self.began
        if self.order.owner == NAME:
            # The caller may have another directory at the data path, in a mount namespace of its own.
            with open_directory(self.order.record.data or "") as data:
                self.channel.send("ok", target, f"{data.status.st_dev} {data.status.st_ino}")
            self.verdict = self._hear()
            if self.verdict != [MOUNT]:
                raise Failure("the step could not see it in the data path")
            return
        self.channel.send("ok", target)
        self.verdict = self._hear()
        # After silence the caller may yet make the link, so the overlay stays for as long as the job.
        if self.verdict not in (None, ["linked"]):
            raise Failure("the step could not link it into the data path")
        self.answered = True

    def _remove(self, request: Request) -> None:
        """The caller has removed the link, and need not wait for the rest."""
        record = self._records(self.caller.uid, request.job)[0]
        self._finish()
        tear_down(self.node, self.caller, record, request.name, request.target)

    def _remount(self, request: Request) -> None:
        """It needs no job. `container` is a name that the caller has removed, or else empty."""
        failures = remount.remount_named(self.node, self.caller.uid, Deadline(owner_commands.SECONDS))
        self._finish(*(word for name, why in failures.items() for word in (name, why.message, why.hint)))
        tear_down_nameless(self.node, self.caller.uid, request.job, request.container)

    def _discard(self, request: Request) -> None:
        """For `enroot-lifecycle remove`, which needs no job. The caller need not wait for the deleting."""
        commands = owner_commands.OwnerCommands(self.node, self.caller, Deadline(owner_commands.SECONDS))
        try:
            commands.remove(request.container, request.job or None, partial(self._finish, "removed"))
        except Failure as error:
            self._finish("bad input" if isinstance(error, BadInput) else "failed", error.message, error.hint)

    def _evict(self, request: Request) -> None:
        deadline = Deadline(self.node.settings.precreate.timeout)
        self._finish(json.dumps(evict.evict(self.node, self.caller.uid, request.target, deadline)))

    def _wait(self, request: Request) -> None:
        """If whoever was making the job's containers has been killed, this takes over."""
        for record in self._records(self.caller.uid, request.job):
            borrower = waiting.for_job(record.run.job)
            with waiting.lending(self.node.state, self.cpus, borrower, Deadline(REPLY_SECONDS)):
                self._fulfil(record)
        self._finish()

    def _prepare(self, request: Request) -> None:
        if self.caller.uid:
            raise BadInput("only the prolog may ask for that")
        patience = Deadline(PROLOG_SECONDS)

        def let_the_prolog_go() -> bool:
            nonlocal patience
            if not (self.answered or patience.left()):
                # Only the wrapper makes a step wait.
                if slurmd.finds_wrapper():
                    self._finish()
                patience = Deadline(float("inf"))
            return True

        self._fulfil(self._records(request.uid, request.job)[0], let_the_prolog_go)
        self._finish()

    def _fulfil(self, record: Record, meanwhile: Callable[[], bool] | None = None) -> None:
        if record.gid is None:
            raise Failure("the job's record is damaged")
        unmade = [
            requests.Request(name=outcome.name, image=outcome.image, job_scoped=outcome.job_scoped)
            for outcome in outcomes.read(self.node.state, record.uid, record.run.job).values()
            if outcome.result == outcomes.WAITING
        ]
        work = precreate.Requests(self.node, Account(uid=record.uid, gid=record.gid), record, served=True)
        work.fulfil(unmade, waiting.patiently(self.node.settings.precreate.timeout, meanwhile))
