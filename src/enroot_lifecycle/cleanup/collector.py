"""Removal in the store, which no user can reach, and so is root's work."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence

from enroot_lifecycle.cleanup.trash import delete_trash
from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.linux import files, removal
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import TRASH
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy import entries as policy
from enroot_lifecycle.policy.facts import Decision, Item
from enroot_lifecycle.state import records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, earlier, entries, overlay, unmounting
from enroot_lifecycle.store.layout import READER, USE, Store, image_lock


class Collector:
    def __init__(self, node: Node, store: Store) -> None:
        self.node, self.store, self.settings = node, store, node.settings

    def discard(self, decisions: Iterable[Decision], deadline: Deadline) -> None:
        """Move those that lie in this store to its trash."""
        held: list[int] = []
        for decision in decisions:
            item, began = decision.item, time.monotonic()
            if not (item.image and item.path.startswith((f"{self.store.path}/", f"{self.store.old_path}/"))):
                continue
            others = {uid: entries.source_for(self.store, uid, item) for uid in item.users if uid != item.uid}
            try:
                if item.kind == "overlay":
                    self._take_down(item.path, held, deadline)
                elif not self._discard_entry(item, deadline):
                    continue
            except (OSError, Failure) as error:
                self.node.log_failure(item.uid, decision.job, item.path, explain(error).message)
            else:
                self.node.log_removed(decision, time.monotonic() - began)
                for uid, source in others.items():
                    self.node.journal.log(
                        uid, None, "removed", source or item.name, decision.reason, kind="image"
                    )
        if held:
            unmounting.let_go(self.node.state, item.uid, held)

    def take_down(self, path: str, deadline: Deadline) -> None:
        held: list[int] = []
        try:
            self._take_down(path, held, deadline)
        finally:
            unmounting.let_go(self.node.state, int(os.path.basename(os.path.dirname(path))), held)

    def _take_down(self, path: str, held: list[int], deadline: Deadline) -> None:
        overlay.unmount(path, held)
        if os.path.lexists(f"{path}/{READER}"):
            from enroot_lifecycle.store import lazy

            lazy.release(path)
        if os.path.lexists(path):
            removal.to_trash(path, deadline)

    def _discard_entry(self, item: Item, deadline: Deadline) -> bool:
        assert item.image
        try:
            lock = self.node.state.lock(image_lock(item.image), Deadline(0))
        except TimedOut:
            # Somebody wants it again.
            return False
        with lock:
            if item.kind == "image" and policy.is_pinned(item.image, self.store.pins()):
                return False
            notes = [f"{self.store.directory(uid)}/{USE}{item.image}" for uid in self.store.users()]
            notes = list(filter(os.path.lexists, notes))
            if not item.broken and any(os.lstat(note).st_mtime > item.last_use for note in notes):
                return False
            if there := os.path.lexists(item.path):
                earlier.unbind(item.path)
                removal.to_trash(item.path, deadline)
            cover.forget(item.path)
            for note in notes:
                files.remove(note)
            return there or bool(notes)

    def empty_trash(self, uids: Iterable[int], deadline: Deadline, quietly: bool = False) -> None:
        for uid in uids:
            for directory in self.store.directories(uid):
                names = [name for name in files.names_in(directory) if name.startswith(TRASH)]
                delete_trash(self.node, uid, directory, names, None, deadline, quietly)

    def evict(self, decisions: Sequence[Decision], deadline: Deadline) -> None:
        self.discard(decisions, deadline)
        self.empty_trash({0, *(decision.item.uid for decision in decisions)} if decisions else (), deadline)

    def trim(self, deadline: Deadline) -> None:
        """Remove the entries whose time has come, and bring the store back within its budget."""
        judged = self.judge()
        self.evict([*(d for d in judged if d.remove), *policy.over_budget(judged, self.budget())], deadline)

    def budget(self) -> int:
        return policy.budget_of(self.settings, space_at(self.store.top).capacity)

    def judge(self) -> list[Decision]:
        state, users = self.node.state, self.store.users()
        found = list(entries.every_entry(self.store))
        overlays = [item for uid in users for item in self.store.items(uid, state) if item.kind == "overlay"]
        at_work = {uid for uid in users if self.store.in_ram and records.live(state, uid, self.node.boot)}
        return policy.judge(found, overlays, at_work, self.settings, self.node.situation())
