"""Containers on an image's own file, trusted or lazy, and what is done for them in the background."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import leases, modes
from enroot_lifecycle.images.cache_layout import FILE, LEASES
from enroot_lifecycle.linux import children, files, syscalls
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.policy.facts import JOB, Record
from enroot_lifecycle.provision.stock import Stock
from enroot_lifecycle.state import records
from enroot_lifecycle.store import overlay, trusted
from enroot_lifecycle.store.layout import LAZY, TOP, TRUSTED, image_lock, lower_of, mending_lock, root_of
from enroot_lifecycle.store.source import OPEN_SECONDS

# Each container pays for each mode that it corrects. Beyond this many, the store is the faster way.
MANY_MODES = 1000
IDLE_SECONDS = 3600
REMEMBERED = 256
SURVEY = "modes."
SURVEYS_OF_A_USER, BYTES_OF_A_SURVEY = 16, 512 << 10


class Mounted:
    def __init__(self, stock: Stock, record: Record) -> None:
        assert stock.shared_key
        self.stock, self.record, self.key = stock, record, stock.shared_key
        self.node, self.image, self.account = stock.node, stock.image, stock.account
        self.soon = stock.deadline.within(OPEN_SECONDS)

    def is_trusted(self) -> bool:
        settings = self.node.settings
        if not (
            settings.precreate.trusted_image_dirs
            or settings.precreate.trusted_owners
            or settings.images.shared
        ):
            return False
        # As the user, since a file server may not let root into the image's directory.
        if "*" not in settings.precreate.trusted_owners and not as_user(
            self.account,
            lambda: trusted.is_trusted(self.image, settings),
            self.soon,
            "judging it",
            keep=[self.image.fd],
        ):
            return False
        trusted.require_one_owner(self.image)
        if self.stock.has_entry() and self._recall_survey().get("count", 0) > MANY_MODES:
            return False
        self._require_mountable()
        return True

    def _require_mountable(self) -> None:
        if self.survey.obstacle:
            raise Failure(self.survey.obstacle)

    @cached_property
    def survey(self) -> modes.Survey:
        """It is the user's own work, so it serves nobody else."""
        if "wrong" not in (known := self._recall_survey()):
            with self.node.state.lock(f"listing {self.stock.own_key}", self.soon):
                if "wrong" not in (known := self._recall_survey()):
                    known = as_user(
                        self.account,
                        lambda: modes.survey(self.image, self.soon).as_dict(),
                        self.soon,
                        f"listing {self.image.path}",
                        keep=[self.image.fd],
                        limits=limits_of(self.node.settings),
                    )
                    self._save_survey(modes.Survey(**known))
        return modes.Survey(obstacle=known["obstacle"], wrong=known["wrong"])

    def _survey_path(self) -> str:
        return f"{self.node.state.user_directory(self.account.uid)}/{SURVEY}{self.stock.own_key}"

    def _recall_survey(self) -> dict[str, Any]:
        return files.read_json(self._survey_path())

    def _save_survey(self, survey: modes.Survey) -> None:
        """Of a long one, only how long it is. No decision depends on it being there."""
        content = json.dumps({"count": survey.count, **survey.as_dict()})
        if len(content) > BYTES_OF_A_SURVEY:
            content = json.dumps({"count": survey.count})
        with suppress(OSError):
            directory = self.node.state.user_directory(self.account.uid, create=True)
            files.write(self._survey_path(), content.encode())
            saved = [f"{directory}/{name}" for name in os.listdir(directory) if name.startswith(SURVEY)]
            for path in sorted(saved, key=os.path.getmtime)[:-SURVEYS_OF_A_USER]:
                files.remove(path)

    def entry_name(self, way: str) -> str:
        return way + (self.key if way == TRUSTED else self.stock.own_key)

    def mount(self, way: str, path: str) -> None:
        """Mount the overlay on its image, with the modes of `enroot create`. The user cannot get in yet."""
        image, account, state = self.image, self.account, self.node.state
        self._require_mountable()

        def mount_overlay() -> None:
            if way == TRUSTED:
                trusted.mount(image, self.key, path, account)
            overlay.mount_on_image(path, account)
            # The overlay has a copy of its own.
            syscalls.unmount(lower_of(path), syscalls.MNT_DETACH)

        if way == TRUSTED:
            # No user has a hand in this child, so it may hold a lock that other users' jobs wait for.
            with state.lock(image_lock(self.entry_name(way)), self.soon):
                in_child(mount_overlay, self.soon, "mounting it", [image.fd])
        else:
            from enroot_lifecycle.store import lazy

            with state.lock(f"{LAZY} {account.uid}", self.soon):
                lazy.mount(image, path, account, limits_of(self.node.settings), self.soon)
            in_child(mount_overlay, self.soon, "reading it")
        if self.survey.wrong:
            self._fix_modes(path)

    def _fix_modes(self, path: str) -> None:
        survey, deadline = self.survey, self.stock.deadline.within(OPEN_SECONDS)
        top = os.open(f"{root_of(path)}/{TOP}", os.O_PATH | NO_FOLLOW)
        try:
            as_user(self.account, lambda: modes.fix(survey), deadline, "correcting its modes", inside=top)
        finally:
            os.close(top)

    def probe(self) -> None:
        """Raise unless this kernel can put an overlay on the trusted image, and the store is no better."""
        if self.survey.count > MANY_MODES:
            raise Failure("many of its files need another mode")
        stock, entry = self.stock, self.entry_name(TRUSTED)
        path = overlay.new_path(stock.store.directory(self.account.uid), self.record.run, entry, JOB)
        with stock.building(path):
            overlay.lay_out(path, self.account)
            self.mount(TRUSTED, path)
            stock.take_down(path)

    def lease(self) -> None:
        """A job that names a cached file by its path, as `pull` and `stage` print it, has fetched nothing."""
        if os.path.basename(self.image.path) == FILE:
            children.detach(self._lease, [])

    def _lease(self) -> None:
        node, record, entry = self.node, self.record, os.path.dirname(self.image.path)
        job = record.leader or record.run.job
        name = leases.for_job(job).name
        if os.path.lexists(f"{entry}/{name}") or os.path.lexists(f"{entry}/{LEASES}/{name}"):
            return
        from enroot_lifecycle.images.fetch import cache_of

        deadline = Deadline(OPEN_SECONDS, lambda: records.is_live(node.state, record))
        try:
            # The epilog waits for this lock before it ends the job's leases.
            with node.state.lock(mending_lock(record.run.job), deadline, shared=True):
                cache = cache_of(node.settings, self.account)
                if records.is_live(node.state, record):
                    as_user(self.account, lambda: cache.hold(entry, job), deadline, "leasing it")
        except (OSError, Failure) as error:
            if records.is_live(node.state, record):
                node.journal.fail(record.uid, record.run.job, "failed", f"the lease on {entry}", error)

    def note_use(self, way: str) -> None:
        """From its second use on, an image that is slow to read or to correct is worth unpacking."""
        if way == TRUSTED and self.survey.count <= MANY_MODES:
            return
        if not self._is_noted(self.key):
            self._note(self.key)
        elif not self.node.state.is_locked(f"unpacking {self.account.uid} idle"):
            children.detach(self._unpack_idly, [self.image.fd])

    def _unpack_idly(self) -> None:
        stock, journal, began = (
            Stock(self.node, self.account, self.image, Deadline(IDLE_SECONDS)),
            self.node.journal,
            time.monotonic(),
        )
        stock.idle, journal.counts = True, {}
        try:
            with stock.entry(self.record.run):
                pass
        except TimedOut:
            # Somebody else is unpacking it, or now will.
            return
        except (OSError, Failure) as error:
            journal.fail(
                self.account.uid, self.record.run.job, "failed", f"the unpacking of {self.image.shown}", error
            )
            return
        if stock.unpacked:
            reason = "unpacked into the store in the background, since it was used again"
            journal.log(self.account.uid, None, "made", self.image.shown, reason, time.monotonic() - began)
            stock.trim()
        journal.save_counts()

    def _is_noted(self, key: str) -> bool:
        return key in self.node.state.note("mounted").get("keys", ())

    def _note(self, key: str) -> None:
        state = self.node.state
        with suppress(TimedOut), state.lock("mounted", Deadline(1)):
            state.write_note("mounted", keys=[key, *state.note("mounted").get("keys", ())][:REMEMBERED])
