"""An image that is unpacked into the store once, for all its later containers."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user, groups_of
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import entries, legacy, outdated, share, slots, waiting
from enroot_lifecycle.store.backend import FileBackend, Image, Source
from enroot_lifecycle.store.collector import TIDY_SECONDS
from enroot_lifecycle.store.idmap import BUILDER, in_private
from enroot_lifecycle.store.keys import OPEN_SECONDS
from enroot_lifecycle.store.layout import TOP
from enroot_lifecycle.store.overlay import NoOverlay

SPARE_THREADS = 32


class Unpacked(FileBackend):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.keys = [key for key in (self.shared_key, self.own_key) if key]

    @contextmanager
    def prepare(self) -> Iterator[Image]:
        """Nothing that runs under a shared entry's lock has a user's uid, so no user can stall another."""
        source = self.source
        legacy.convert_entry(self.node, self.store, self.account.uid, self.own_key, self.deadline)
        for key in filter(self.store.copies_of, self.keys):
            with self._locked(key):
                if image := self._find(key):
                    yield image
                    return
        self.order.require_unpacking(self.file.path)
        # An image's files take no less than the image does.
        share.require(source, self.file.size)
        (key, maker), image = self._key_and_maker(), None
        try:
            with self._locked(key, unpacking=True):
                yield (image := self._find(key) or self._build(key, maker))
        finally:
            if not image:
                # A step that unpacks its own copy needs the room of what has failed.
                deadline = Deadline(max(self.deadline.left(), TIDY_SECONDS))
                source.collector.empty_trash([0], deadline, quietly=True)

    def finish(self, image: Image) -> None:
        self.source.note_stored(image)

    def has_entry(self) -> bool:
        return any(map(self.store.copies_of, self.keys))

    @contextmanager
    def _locked(self, key: str, unpacking: bool = False) -> Iterator[None]:
        state, idle, began = self.node.state, self.order.idle, time.monotonic()
        deadline = Deadline(0) if idle else self.deadline
        with ExitStack() as held:
            with ExitStack() as wait:
                if not idle:
                    wait.enter_context(state.lock(locks.wanted(key), deadline, shared=True))
                if unpacking:
                    held.enter_context(waiting.lending(state, self.order.cpus, key, deadline))
                    # Before the image's lock: a user can hold up their own slots, and must stall nobody else.
                    held.enter_context(slots.of_user(state, self.account.uid, key, deadline, idle))
                held.enter_context(state.lock(locks.image(key), deadline, shared=not unpacking))
            if (waited := time.monotonic() - began) >= 1:
                self.source.notes.append(f"waited {waited:.0f}s for another unpacking")
            yield

    def _find(self, key: str) -> Image | None:
        found = entries.whole_copy(self.store, key, self.source.notes)
        return self._use(found, is_new=False) if found else None

    def _use(self, entry: Item, is_new: bool) -> Image:
        image = self.source.use(entry, self.file.shown, is_new)
        return image.replace(is_shared=key_of(str(entry.image)) == self.shared_key)

    def _key_and_maker(self) -> tuple[str, Account]:
        """The builder makes a shared entry, if it can read the file and the node has idmapped mounts."""
        source, account = self.source, self.account
        groups = groups_of(account, self.deadline)
        if self.shared_key and (builder := self._reading_builder([account.gid, *groups])):
            try:
                source.probe(builder)
                return self.shared_key, builder
            except NoOverlay as error:
                why = f"the node has no idmapped mounts: {error.message}"
                source.notes.append(f"unpacked for this user alone, since {why}")
        source.probe(account)
        return self.own_key, in_private(account, self.deadline)

    def _reading_builder(self, groups: list[int]) -> Account | None:
        """unsquashfs takes no descriptor, and opening one again checks the file's mode again."""
        from enroot_lifecycle.images import squashfs

        status = os.fstat(fd := self.file.fd)
        lent = not status.st_mode & stat.S_IROTH and status.st_gid in set(groups) - {0}
        builder = BUILDER.replace(groups=(status.st_gid,) if lent else ())
        soon, doing = self.deadline.within(OPEN_SECONDS), f"opening {self.file.path}"
        can_read = as_user(builder, partial(squashfs.can_reopen, self.file), soon, doing, keep=[fd])
        return builder if can_read else None

    def _build(self, key: str, maker: Account) -> Image:
        from enroot_lifecycle.config.limits import limits_of
        from enroot_lifecycle.images import squashfs
        from enroot_lifecycle.linux.confine import Limits
        from enroot_lifecycle.store.build import Build

        node, order, file, deadline = self.node, self.order, self.file, self.deadline
        is_wanted = partial(node.state.is_locked, locks.wanted(key))
        # Nobody should wait for work that gets only idle time: they start again at full speed.
        deadline = deadline.changed(lambda: not is_wanted()) if order.idle else deadline.or_while(is_wanted)

        def limits() -> Limits:
            lent = waiting.lent(node.state, key, waiting.for_job(order.record.run.job))
            return limits_of(node.settings, lent).replace(idle=order.idle)

        # A job may yet come to wait for it, and the cgroup holds the threads back until then.
        threads = limits().cpus if order.idle else max(limits().cpus, min(os.cpu_count() or 1, SPARE_THREADS))
        outdated.mark_forerunners(self.store, file, self.account, deadline)
        with (
            # On a job's own CPUs it takes nothing from the node.
            nullcontext() if order.cpus else slots.of_node(node.state, deadline, order.idle),
            Build(node, self.store, key, self.account.uid, file.path, maker, deadline) as build,
        ):
            build.claim.on_progress = order.on_progress
            build.claim.expect(file.size)
            unpack = partial(squashfs.unpack, file, f"./{TOP}", threads, Deadline(math.inf), build.claim.ask)
            patience = deadline.left() if order.idle else node.settings.precreate.timeout
            build.run(unpack, [file.fd], limits, patience)
            build.finish(**outdated.facts_of(file, self.account))
            path = build.publish(key)
        if (made := entries.describe(self.store, path)).broken:
            raise NoOverlay("files were deleted from the image's copy in the store while it was made")
        return self._use(made, is_new=True)


BACKEND = Unpacked
