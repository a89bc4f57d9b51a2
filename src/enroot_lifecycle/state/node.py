"""What every part of a hook or a sweep needs at hand, and where on the node the store lies."""

from __future__ import annotations

import os
import time

from enroot_lifecycle.config.settings import DISABLED_FILE, Paths, Settings, store_path
from enroot_lifecycle.config.template import SYSTEM_DIRECTORIES, in_home
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux import clock
from enroot_lifecycle.linux.mounts import IN_RAM, MountTable, lineage
from enroot_lifecycle.linux.paths import Cursor, NotLocal, is_sealed
from enroot_lifecycle.policy.facts import EXTRACT, FOUND, Decision, Made, Record, Situation
from enroot_lifecycle.state import outcomes
from enroot_lifecycle.state.directory import CONFIRMED, State
from enroot_lifecycle.state.events import Journal, digest_in
from enroot_lifecycle.state.outcomes import REFUSED, Outcome

# The system's own directories that sites do mount a scratch disk on.
DISKS = ("/mnt", "/srv")


def is_disabled() -> bool:
    return os.path.lexists(DISABLED_FILE)


def store_places(paths: Paths) -> list[str]:
    """Where the store may lie, the best place first."""
    first = store_path(paths)
    if paths.store or in_home(paths.data):
        return [first]
    beside_data, name = os.path.split(first)
    above = [each for each in lineage(beside_data)[1:] if each not in SYSTEM_DIRECTORIES or each in DISKS]
    return [first, *(f"{each}/{name}" for each in above), f"{paths.state}/store"]


def choose_place(paths: Paths, mounts: MountTable) -> str:
    """The first place that only root can change. If there is none, the first, whose use then says why not."""
    first, *others = store_places(paths)
    try:
        safe, beside_data = _look_at(first, mounts)
    except NotLocal:
        return first
    data = mounts.covering(beside_data)
    for place in [] if safe else others:
        with suppress(NotLocal):
            safe, nearest = _look_at(place, mounts)
            disk = mounts.covering(nearest)
            # The state directory's disk is the last resort, but memory is no stand-in for a disk.
            if safe and (disk.device == data.device or (place == others[-1] and disk.kind not in IN_RAM)):
                return place
    return first


def keeps_no_idle_entry(settings: Settings) -> bool:
    """As a store in RAM does, unless it has a budget."""
    place = os.path.realpath(choose_place(settings.paths, mounts := MountTable()))
    return settings.store.budget is None and mounts.covering(place).kind in IN_RAM


def is_safe(place: str, mounts: MountTable) -> bool:
    try:
        return _look_at(place, mounts)[0]
    except NotLocal:
        return False


def _look_at(place: str, mounts: MountTable) -> tuple[bool, str]:
    """Whether a store there is, or would be, root's alone; and the last real directory on the way."""
    with Cursor() as cursor:
        try:
            cursor.enter(place, mounts)
            return cursor.guarded and is_sealed(cursor.status), cursor.path
        except FileNotFoundError:
            return cursor.guarded, cursor.path
        except NotLocal:
            raise
        except (OSError, Failure):
            return False, cursor.path


def open_state(paths: Paths, create: bool = True) -> State:
    """Records in memory have their copies in the store, wherever that lies."""
    state = State(paths.state, create)
    if os.geteuid() == 0 and state.mounts.covering(state.path).kind in IN_RAM:
        place = choose_place(paths, state.mounts)
        state.copies_in = None if state.mounts.covering(place).kind in IN_RAM else place
    return state


class Node:
    def __init__(self, settings: Settings, journal: Journal, create: bool = True) -> None:
        self.settings, self.journal = settings, journal
        self.state = open_state(settings.paths, create)
        self.boot = clock.boot_id()
        journal.state = self.state
        # What was to go and did not, by path, and what went.
        self.failures: dict[str, str] = {}
        self.removed: list[Decision] = []
        self.dropped: list[Record] = []

    def situation(self) -> Situation:
        return Situation(
            now=time.time(),
            uptime=clock.uptime_us(),
            boot=self.boot,
            disabled=is_disabled(),
            confirmed=self.state.note(CONFIRMED).get("time", 0),
        )

    def log_removed(self, decision: Decision, seconds: float) -> None:
        item = decision.item
        self.removed.append(decision)
        name = f"the overlay of {item.label}" if item.label else item.source or item.name
        # A file is gone at once. A tree is counted when the trash is emptied.
        freed = {"bytes": item.size or 0} if item.kind in ("layer", "import") else {}
        self.journal.log(
            item.uid, decision.job, "removed", name, decision.reason, seconds, kind=item.kind, **freed
        )
        self.journal.count("freed_bytes", sum(freed.values()))
        self.journal.count(f"removed {item.kind}")

    def log_made(self, uid: int, job: int, name: str, image: str, made: Made, seconds: float) -> None:
        from enroot_lifecycle.state.tallies import count_container

        strategy, digest = made.strategy, digest_in(made.file) or digest_in(image)
        action = "found" if strategy == FOUND else "made"
        more = {
            "image": made.origin or image,
            "digest": digest_in(made.origin) if made.origin else digest,
            "made_at": made.made_at,
            "unpacked": None if strategy == FOUND else made.unpacked or strategy == EXTRACT,
            "image_bytes": made.image_bytes,
            "first_use_seconds": made.first_use_seconds,
        }
        known = {key: value for key, value in more.items() if value is not None}
        self.journal.log(uid, job, action, name, made.reason, seconds, strategy=strategy, **known)
        self.journal.count(f"precreates {strategy}")
        self.journal.count(f"precreate_seconds {strategy}", seconds)
        count_container(self.journal, self.settings, strategy, seconds)

    def log_refused(
        self, uid: int, job: int, name: str, image: str, why: Failure, seconds: float = 0
    ) -> None:
        self.journal.fail(uid, job, "refused", name, why, seconds, image=image)
        self.journal.count("precreates refused")
        self.journal.count("precreate_seconds refused", seconds)
        outcomes.note(
            self.state, uid, job, Outcome(name=name, image=image, result=REFUSED, message=why.message)
        )

    def log_failure(self, uid: int, job: int | None, path: str, reason: str) -> None:
        self.failures[path] = reason
        self.journal.log(uid, job, "failed", os.path.basename(path), f"cannot remove it: {reason}")
        self.journal.count("removal_failures")
