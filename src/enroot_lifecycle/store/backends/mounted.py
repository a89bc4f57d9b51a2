"""What the backends share that mount an image's own file, and so unpack nothing."""

from __future__ import annotations

import os
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache_layout import FILE, LEASES
from enroot_lifecycle.light import to_json
from enroot_lifecycle.linux import children, files
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.store import slots
from enroot_lifecycle.store.backend import FileBackend, Image, Source
from enroot_lifecycle.store.backends.store import Unpacked
from enroot_lifecycle.store.keys import OPEN_SECONDS
from enroot_lifecycle.store.layout import TOP, root_of
from enroot_lifecycle.store.overlay import NoOverlay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from enroot_lifecycle.images.modes import Fixes

IDLE_SECONDS = 3600
REMEMBERED = 256
FIXES = "modes."
LISTS_OF_A_USER, BYTES_OF_A_LIST = 16, 512 << 10


class Mounted(FileBackend):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.soon = source.deadline.within(OPEN_SECONDS)

    @abstractmethod
    def image(self) -> Image | None:
        """None if this way is not meant for the source."""

    @abstractmethod
    def mount_overlay(self, image: Image, path: str) -> None:
        """Mount the file at `lower_of(path)`, and call `overlay.mount_on_image`."""

    def is_slow(self) -> bool:
        """Whether an unpacked copy would serve later containers better."""
        return True

    @contextmanager
    def prepare(self) -> Iterator[Image | None]:
        try:
            # A named container must not stand on a file that may vanish.
            lasting = self.order.lasting or self.order.owner == NAME
            image = self.image() if self.shared_key and not lasting else None
            if image and self.fixes.obstacle:
                raise Failure(self.fixes.obstacle)
        except Failure as error:
            raise NoOverlay(error.message) from None
        yield image

    def mount(self, image: Image, path: str) -> None:
        from enroot_lifecycle.images import modes

        self.mount_overlay(image, path)
        if (fixes := self.fixes).wrong:
            deadline = self.deadline.within(OPEN_SECONDS)
            with files.Descriptor(f"{root_of(path)}/{TOP}", os.O_PATH | NO_FOLLOW) as top:
                as_user(self.account, lambda: modes.apply(fixes), deadline, "correcting its modes", top)

    def finish(self, image: Image) -> None:
        # A job that names a cached file by its path, as `pull` and `stage` print it, has fetched nothing.
        if os.path.basename(self.file.path) == FILE:
            children.detach(self._lease, [])
        if self.is_slow():
            state, key = self.node.state, self.shared_key
            if key not in (used := state.note("mounted").get("keys", ())):
                state.write_note("mounted", keys=[key, *used][:REMEMBERED])
            elif not state.is_locked(slots.idle_slot(self.account.uid)):
                children.detach(self._unpack_idly, [self.file.fd])

    # The modes that differ from those of `enroot create`

    @cached_property
    def fixes(self) -> Fixes:
        """The list is the user's own work, so it serves nobody else."""
        from enroot_lifecycle.config.limits import limits_of
        from enroot_lifecycle.images import modes

        if "wrong" not in (known := self.saved_fixes()):
            with self.node.state.lock(locks.image(f"listing{self.own_key}"), self.soon):
                if "wrong" not in (known := self.saved_fixes()):
                    known = as_user(
                        self.account,
                        lambda: modes.list_fixes(self.file, self.soon).as_dict(),
                        self.soon,
                        f"listing {self.file.path}",
                        keep=[self.file.fd],
                        limits=limits_of(self.node.settings),
                    )
                    self._save_fixes(modes.Fixes(**known))
        return modes.Fixes(obstacle=known["obstacle"], wrong=known["wrong"])

    def _fixes_path(self) -> str:
        return f"{self.node.state.user_directory(self.account.uid)}/{FIXES}{self.own_key}"

    def saved_fixes(self) -> dict[str, Any]:
        return files.read_json(self._fixes_path())

    def _save_fixes(self, fixes: Fixes) -> None:
        """Of a long list, only how long it is. No decision depends on it being there."""
        content = to_json({"count": fixes.count, **fixes.as_dict()})
        if len(content) > BYTES_OF_A_LIST:
            content = to_json({"count": fixes.count})
        with suppress(OSError):
            directory = self.node.state.user_directory(self.account.uid, create=True)
            files.write(self._fixes_path(), content.encode())
            saved = [f"{directory}/{name}" for name in os.listdir(directory) if name.startswith(FIXES)]
            for path in sorted(saved, key=os.path.getmtime)[:-LISTS_OF_A_USER]:
                files.remove(path)

    # In the background

    def _lease(self) -> None:
        node, record, entry = self.node, self.order.record, os.path.dirname(self.file.path)
        job = record.leader or record.run.job
        name = leases.for_job(job).name
        if os.path.lexists(f"{entry}/{name}") or os.path.lexists(f"{entry}/{LEASES}/{name}"):
            return
        from enroot_lifecycle.images.fetch import cache_of

        deadline = Deadline(OPEN_SECONDS, lambda: records.is_live(node.state, record))
        try:
            # The epilog waits for this lock before it ends the job's leases.
            with node.state.lock(locks.job(record.run.job), deadline, shared=True):
                cache = cache_of(node.settings, self.account)
                if records.is_live(node.state, record):
                    as_user(self.account, lambda: cache.hold(entry, job), deadline, "leasing it")
        except (OSError, Failure) as error:
            if records.is_live(node.state, record):
                node.journal.fail(record.uid, record.run.job, "failed", f"the lease on {entry}", error)

    def _unpack_idly(self) -> None:
        journal, began, uid, shown = self.node.journal, time.monotonic(), self.account.uid, self.file.shown
        journal.counts = {}
        order = self.order.replace(name="", idle=True, may_unpack=True, cpus=())
        try:
            source = Source(self.node, order, self.file, Deadline(IDLE_SECONDS))
            with Unpacked(source).prepare() as image:
                pass
        except TimedOut:
            # Somebody else is unpacking it, or now will.
            return
        except (OSError, Failure) as error:
            return journal.fail(uid, order.record.run.job, "failed", f"the unpacking of {shown}", error)
        if image.is_new:
            reason = "unpacked into the store in the background, since it was used again"
            journal.log(uid, None, "made", shown, reason, time.monotonic() - began)
            source.collector.collect(source.deadline)
        journal.save_counts()
