"""Listens, holds each user to their limits, and gives every connection a process of its own.

It keeps nothing that matters in memory: records, the store and the locks are all on disk.
"""

from __future__ import annotations

import errno
import gc
import importlib
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from enroot_lifecycle.cleanup import disk_watch
from enroot_lifecycle.cleanup.remount import remount_named
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.provision.wire import pack
from enroot_lifecycle.service import teardown, watcher
from enroot_lifecycle.service.worker import Worker
from enroot_lifecycle.service.workers import Task, Workers
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import backends, cover, waiting
from enroot_lifecycle.store.layout import Store

# For each user but root.
AT_ONCE, PER_SECOND, BURST = 256, 100, 1000
# Requests under way, of all users but root.
ON_THE_NODE = 512
RESCAN_SECONDS = 60
ROUND_SECONDS = 1
# A worker keeps to precreate.timeout, and then tidies up. Past this much more it is stuck, and is killed.
GRACE_SECONDS = 300
NICENESS = -20
SO_PEERGROUPS = 59
SYSTEMDS_SOCKET = 3
# Otherwise loaded on first use: by every worker, and after an upgrade from another release.
PRELOADED = (
    "cleanup.act",
    "images.modes",
    "provision.plain",
    "provision.pull",
    "store.fuse",
    "linux.processes",
    *(f"store.backends.{name}" for name in backends.NAMES),
)


def listen() -> socket.socket:
    if os.environ.get("LISTEN_PID") == str(os.getpid()) and os.environ.get("LISTEN_FDS") == "1":
        return socket.socket(fileno=SYSTEMDS_SOCKET)
    files.make_directory(os.path.dirname(SOCKET), 0o755)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(SOCKET) in (0, errno.EAGAIN):
            raise Failure(f"another service listens on {SOCKET}", "stop it first")
    files.remove(SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    os.chmod(SOCKET, 0o666)
    listener.listen(socket.SOMAXCONN)
    return listener


class Server:
    def __init__(
        self, listener: socket.socket, load: Callable[[], Settings], check: Callable[[Settings], None]
    ) -> None:
        """`check` raises if containers that were made by these settings would be of no use."""
        self.listener, self.load, self.check = listener, load, check
        self.watcher, self.journal, self.workers = watcher.Watcher(), Journal("service"), Workers(self._fork)
        self.settings, self.binds = Settings(), list[str]()
        self.node: Node | None = None
        self.stores: list[Store] = []
        self.allowances: dict[int, tuple[float, float]] = {}  # how many requests were left, and when
        self.next_scan, self.next_round, self.cluster_version = Deadline(0), Deadline(0), (0, 0)
        self.niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self.child_ended, self.wake_up = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> NoReturn:
        # This process does little, and every caller takes its silence for death.
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, NICENESS)
        for module in PRELOADED:
            importlib.import_module(f"enroot_lifecycle.{module}")
        os.umask(0o022)
        os.chdir("/")
        self.listener.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.wake_up, warn_on_full_buffer=False)
        # The collector would write to every page that a worker shares with us.
        gc.freeze()
        while True:
            try:
                self._turn()
            except OSError as error:
                self.journal.fail(0, None, "failed", "the service", error)
                time.sleep(0.1)

    def _turn(self) -> None:
        """It starts one process at most, so that no burst of calls holds up the signs of life."""
        self._scan_if_due()
        waited_on = [self.listener.fileno(), self.watcher.inotify.fd, self.child_ended]
        ready = select.select(waited_on, [], [], 0 if self.workers.waiting else self.next_round.left())[0]
        if self.child_ended in ready:
            os.read(self.child_ended, 4096)
        self.workers.reap()
        if not self.next_round.left():
            self.next_round = Deadline(ROUND_SECONDS)
            for task in self.workers.look_after():
                self.journal.log(task.uid, None, "failed", f"a {task.kind}", "it was ended at its deadline")
            # Each request says what is wrong with the store.
            with suppress(OSError, Failure):
                if self.node and disk_watch.is_missed(self.node, [store.again() for store in self.stores]):
                    self._start(0, partial(disk_watch.start, self.node), "disk watch")
        with suppress(BlockingIOError):
            if self.watcher.inotify.fd in ready:
                self.watcher.on_change()
        self._start_remounts()
        self._start_teardowns()
        if self.listener.fileno() in ready:
            self._scan_if_due()
            with suppress(BlockingIOError):
                for _ in range(AT_ONCE):
                    self._accept()
        if self.workers.waiting:
            self.workers.start_one()

    def _start(
        self, uid: int, work: Callable[[], None], kind: str, connection: socket.socket | None = None
    ) -> None:
        deadline = waiting.patiently(self.settings.precreate.timeout + GRACE_SECONDS)
        self.workers.waiting.append(Task(uid, work, deadline, kind, connection))

    def _scan_if_due(self) -> None:
        try:
            version = (status := os.stat(CLUSTER_FILE)).st_ino, status.st_ctime_ns
        except OSError:
            version = (0, 0)
        if self.next_scan.left() and version == self.cluster_version:
            return
        is_changed = version != self.cluster_version
        self.cluster_version, self.next_scan = version, Deadline(RESCAN_SECONDS)
        # Each request says what is wrong with the settings or the store.
        with suppress(OSError, Failure):
            # The last good ones, since named containers need their mounts whatever the cluster file becomes.
            self.settings = self.load()
            node = Node(self.settings, self.journal)
            with suppress(OSError, Failure):
                Store.make(node.settings.paths, node.state)
            stores = Store.find_all(node.settings.paths, node.state.mounts, node.state)
            self.node, self.stores = node, stores
            self.watcher.look_at_all(stores)
            self._start(0, partial(cover.keep_up_all, node), "covering")
            binds = Binds(node.settings.enroot.program, node.state.mounts).sources
            if is_changed or binds != self.binds:
                self.watcher.to_remount |= {uid for store in stores for uid in store.users()}
            self.binds = binds
            self.check(self.settings)

    def _accept(self) -> None:
        connection = self.listener.accept()[0]
        pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if refusal := self._over_limit(uid):
            with connection, suppress(OSError):
                connection.send(pack("no", refusal), socket.MSG_DONTWAIT)
            return

        def serve() -> None:
            caller = Account(uid=uid, gid=gid)
            # With too many groups for this call, they are looked up.
            with suppress(OSError):
                groups = connection.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, 1024)
                caller = caller.replace(groups=tuple(memoryview(groups).cast("I")))
            Worker(connection, caller, pid).serve(self._checked_settings)

        self._start(uid, serve, "request", connection)

    def _checked_settings(self) -> Settings:
        self.check(settings := self.load())
        return settings

    def _over_limit(self, uid: int) -> str | None:
        if uid == 0:
            return None
        left, then = self.allowances.get(uid, (BURST, 0))
        left = min(BURST, left + (time.monotonic() - then) * PER_SECOND)
        if left < 1:
            return f"uid {uid} makes more than {PER_SECOND} requests a second"
        self.allowances[uid] = (left - 1, time.monotonic())
        users = [task.uid for task in self.workers.tasks() if task.uid]
        # Nobody gets more than they leave, so no few users can take all the places.
        if (theirs := users.count(uid)) >= min(AT_ONCE, ON_THE_NODE - len(users)):
            return f"uid {uid} has {theirs} requests under way, and the node {len(users)}"
        return None

    def _start_remounts(self) -> None:
        """Once for each user at a time, since a user can stop their part of it."""
        under_way = {task.uid for task in self.workers.tasks() if task.kind == "remount"}
        for uid in self.watcher.to_remount - under_way:
            self.watcher.to_remount.remove(uid)
            self._start(uid, partial(self._remount, uid), "remount")

    def _remount(self, uid: int) -> None:
        node = Node(self.settings, Journal("service"))
        # The next prolog or sweep tries again.
        with suppress(OSError, Failure):
            remount_named(node, uid, Deadline(RESCAN_SECONDS))
            teardown.tear_down_nameless(node, uid)
        node.journal.save_counts()

    def _start_teardowns(self) -> None:
        """Each overlay is torn down once, so the limits on making them bound this work too."""
        while self.watcher.to_tear_down:
            uid, path = self.watcher.to_tear_down.pop()
            self._start(uid, partial(self._tear_down, uid, path), "removal")

    def _tear_down(self, uid: int, path: str) -> None:
        node = Node(self.settings, Journal("service"))
        try:
            teardown.after_marker(node, uid, path)
        except (OSError, Failure) as error:
            node.journal.fail(uid, None, "failed", path, error)
        node.journal.save_counts()

    def _fork(self, work: Callable[[], None]) -> int:
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            syscalls.die_with_parent(parent)
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self.listener.close()
            for fd in (self.watcher.inotify.fd, self.child_ended, self.wake_up):
                os.close(fd)
            work()
        finally:
            os._exit(0)
