"""Makes room for work outside a job, as that work really uses it. A listing may claim any size."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from enroot_lifecycle.images.room import NoRoom
from enroot_lifecycle.linux import children
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.space import Amount, lacking, space_at
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.state.notices import Notice
from enroot_lifecycle.store.collector import CLAIMS, Collector, claims_on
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
        self.on_progress: Callable[[Any], None] | None = None
        self.refused = False

    def __enter__(self) -> SpaceClaim:
        with ExitStack() as held:
            self._disk = held.enter_context(open_directory(self.directory)).fd
            self._device = os.fstat(self._disk).st_dev
            self.answers, self._answering = os.pipe()
            held.callback(os.close, self.answers)
            held.callback(os.close, self._answering)
            self._notice = held.enter_context(Notice(self.node.state, CLAIMS, self.deadline))
            self.expect(0)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def expect(self, size: int) -> None:
        """The likely size decides only whether the user's own entries go before those of others."""
        self._notice.post(device=self._device, uid=self.uid, size=size)

    def make(self, wanted: Amount) -> None:
        """Raise NoRoom unless that much can be written, and the reserve for running jobs still be free."""
        node, patience = self.node, self.deadline.within(YIELD_SECONDS)
        while lacking(space_at(self._disk), wanted):
            # Before the eviction, which also deletes what a claim that has just ended has left.
            others_may_yield = self._notice.token in list(claims_on(node.state, self._device))[:-1]
            for store in Store.find_all(node.settings.paths, node.state.mounts, node.state):
                if os.stat(store.top).st_dev == self._device:
                    Collector(node, store).collect(self.deadline, wanted)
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
