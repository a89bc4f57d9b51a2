"""Makes room for work outside a job, as that work really uses it. A listing may claim any size."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from enroot_lifecycle.images.room import NoRoom
from enroot_lifecycle.linux import children
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.space import Amount, lacking, space_at
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.layout import Store

QUESTION = "room"
# A user can stop their own unpacking, which then never gives up.
YIELD_SECONDS = 30


class SpaceClaim:
    """One piece of work's claim on a disk. If not all claims can be met, the latest gives up first.

    The work runs in a child, which keeps the descriptor `answers` and calls `ask`. Its parent passes what the
    child reports to `hear`.
    """

    def __init__(self, node: Node, uid: int, what: str, directory: str, deadline: Deadline) -> None:
        self.node, self.uid, self.what, self.directory, self.deadline = node, uid, what, directory, deadline
        self.likely_size = 0  # it decides only whether the user's own entries go before those of others
        self.on_progress: Callable[[Any], None] | None = None
        self.refused = False
        self._token = os.urandom(8).hex()

    def __enter__(self) -> SpaceClaim:
        state = self.node.state
        with ExitStack() as held:
            self._disk = held.enter_context(open_directory(self.directory)).fd
            self._device = os.fstat(self._disk).st_dev
            self.answers, self._answering = os.pipe()
            held.callback(os.close, self.answers)
            held.callback(os.close, self._answering)
            with state.lock(locks.edit("room"), self.deadline):
                held.enter_context(state.lock(locks.task(f"room {self._token}"), self.deadline))
                state.write_note("room", **self._claims() | {self._token: {"device": self._device}})
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def make(self, wanted: Amount) -> None:
        """Raise NoRoom unless that much can be written, and the reserve for running jobs still be free."""
        node, patience = self.node, self.deadline.within(YIELD_SECONDS)
        size = max(wanted.size, self.likely_size)
        newcomer = Item(kind="image", uid=self.uid, directory="", name="", size=size)
        newcomer = newcomer.replace(users={self.uid: time.time()})
        while lacking(space_at(self._disk), wanted):
            # Before the eviction, which also deletes what a claim that has just ended has left.
            others_may_yield = self._has_later_claims()
            for store in Store.find_all(node.settings.paths, node.state.mounts, node.state):
                if os.stat(store.top).st_dev == self._device:
                    Collector(node, store).collect(self.deadline, wanted, newcomer)
            if missing := lacking(space_at(self._disk), wanted):
                if not others_may_yield or patience.is_over():
                    self.refused = True
                    raise NoRoom(self.what, missing)
                time.sleep(GLANCE_SECONDS)

    def ask(self) -> None:
        """A refusal is raised here, in the child, so that the child clears away what it wrote."""
        children.report(QUESTION)
        if os.read(self.answers, 1) != b"y":
            raise NoRoom(self.what)

    def hear(self, report: Any) -> None:
        if report == QUESTION:
            with suppress(NoRoom):
                self.make(Amount())
            os.write(self._answering, b"n" if self.refused else b"y")
        elif self.on_progress:
            self.on_progress(report)

    def _claims(self) -> dict[str, Any]:
        """In the order of their making. Each counts for as long as its lock is held."""
        state = self.node.state
        return {
            token: claim
            for token, claim in state.note("room").items()
            if state.is_locked(locks.task(f"room {token}"))
        }

    def _has_later_claims(self) -> bool:
        here = [token for token, claim in self._claims().items() if claim["device"] == self._device]
        return self._token in here[:-1]


@contextmanager
def reserved(
    node: Node, uid: int, what: str, staging: str, wanted: Amount, deadline: Deadline
) -> Iterator[None]:
    """For a copy into `staging`, whose size has been measured."""
    with SpaceClaim(node, uid, what, os.path.dirname(staging), deadline) as room:
        room.make(wanted)
        yield
