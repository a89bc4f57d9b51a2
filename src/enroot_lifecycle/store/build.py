"""Makes an entry of the store. Root parses none of what goes into it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.linux import files, removal
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.confine import Limits
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.linux.space import Amount, space_at
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import entries, integrity, waiting
from enroot_lifecycle.store.claims import SpaceClaim
from enroot_lifecycle.store.collector import TIDY_SECONDS
from enroot_lifecycle.store.layout import FORMAT, Store
from enroot_lifecycle.text import duration

T = TypeVar("T")


class Build:
    """For a `with` block, under the lock of `name`. What is not published is left in the trash."""

    def __init__(
        self, node: Node, store: Store, name: str, uid: int, what: str, maker: Account, deadline: Deadline
    ) -> None:
        """It is made for `uid`. The files are those of the `maker`, who unpacks them."""
        self.node, self.store, self.what, self.maker, self.deadline = node, store, what, maker, deadline
        self.path = f"{store.images}/{STAGING}{name}"
        self.claim = SpaceClaim(node, uid, what, store.images, deadline)

    def __enter__(self) -> Build:
        self._began = time.monotonic()
        self._discard()
        with ExitStack() as held:
            held.callback(self._discard)
            os.mkdir(self.path, 0o700)
            held.enter_context(self.claim)
            # Before the claim ends, so that whoever waits for that finds these files in the trash.
            held.callback(self._discard)
            # Its first few files need room too.
            self.claim.make(Amount())
            os.mkdir(f"{self.path}/private", 0o700)
            integrity.lay_canary(self.path, self.maker.uid, self.maker.gid)
            os.mkdir(tree := entries.tree_of(self.path))
            os.chown(tree, self.maker.uid, self.maker.gid)
            # An inherited setgid bit would give the files a group that no view maps.
            os.chmod(tree, 0o700)
            self._tree = os.open(tree, os.O_PATH | NO_FOLLOW)
            held.callback(os.close, self._tree)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _discard(self) -> None:
        with suppress(FileNotFoundError):
            removal.to_trash(self.path, Deadline(TIDY_SECONDS))

    def run(
        self, work: Callable[[], T], keep: Iterable[int], limits: Callable[[], Limits], patience: float
    ) -> T:
        """In the tree, as the maker. It may take any time, but at most `patience` between two reports."""
        moved, room = time.monotonic(), space_at(self._tree).capacity

        def hear(report: Any) -> None:
            nonlocal moved
            self.claim.hear(report)
            moved = time.monotonic()
            waiting.note_progress()
            os.utime(self.path)

        def now() -> Limits:
            return limits().writing(room, self._tree)

        stall = Deadline(patience, lambda: not self.deadline.is_over(), lambda: moved)
        keep, doing = [*keep, self.claim.answers], f"unpacking {self.what}"
        try:
            return as_user(self.maker, work, stall, doing, self._tree, keep, hear, now().replace(now=now))
        except TimedOut as error:
            if stall.left():
                raise
            raise TimedOut(f"{error.message}, which made no progress for {duration(patience)}") from None

    def finish(self, **facts: object) -> Amount:
        """The tree must not change after this."""
        amount = integrity.survey(self.path, self.deadline)
        meta = {"format": FORMAT, "source": self.what, "boot": boot_id(), "synced": False}
        meta["seconds"] = round(time.monotonic() - self._began, 3)
        files.write_json(f"{self.path}/meta.json", meta | amount.as_dict() | facts)
        return amount

    def publish(self, key: str) -> str:
        os.rename(self.path, entry := self.store.entry(f"{key}-{time.time_ns() // 1000:013x}"))
        return entry
