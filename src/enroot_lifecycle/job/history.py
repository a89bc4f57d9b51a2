"""What happened to a job's containers on this node, and what is still under way."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil

from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.cleanup.reclaim import STARTED_AGAIN
from enroot_lifecycle.config.template import in_home
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import clock
from enroot_lifecycle.linux.account import LOOKUP_SECONDS, look_up_all
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy import ownership
from enroot_lifecycle.policy.facts import Record
from enroot_lifecycle.stack import pyxis, reference
from enroot_lifecycle.state import events, fallbacks, outcomes, records
from enroot_lifecycle.state.node import Node

Event = dict[str, Any]
MAKING, FETCHING = "making", "fetching"
PROCESS_SECONDS = 5
PROGRAMS = ("enroot", "enroot-lifecycle", "enroot_lifecycle")


class History:
    """Root reads every user's, and a user their own."""

    def __init__(self, node: Node) -> None:
        self.node, self.state = node, node.state
        self.uids = self.state.users() if os.geteuid() == 0 else [os.geteuid()]
        self.records: list[Record] = []
        for uid in self.uids:
            # A user cannot list their records on a file system with no ACLs.
            with suppress(PermissionError):
                self.records += records.read(self.state, uid)

    def events(self, jobs: Sequence[int]) -> list[Event]:
        """Oldest first. With no jobs, all of them."""
        found = [event for uid in self.uids for event in events.read(self.state, uid)]
        notes = {(r.data, r.uid, r.leader or r.run.job) for r in self.records if r.data}
        for note in sorted(notes | (set() if jobs else self._notes_of_no_job())):
            found += fallbacks.read(*note)
        found += self._started_again(jobs)
        found.sort(key=lambda event: event["time"])
        return [event for event in self._with_origins(found) if not jobs or event["job"] in jobs]

    def _notes_of_no_job(self) -> set[tuple[str, int, int]]:
        template, found = self.node.settings.paths.data, set()
        for account in [] if in_home(template) else look_up_all(self.uids, Deadline(LOOKUP_SECONDS)).values():
            with suppress(Failure):
                if self.state.mounts.is_local(data := account.expand(template)):
                    found.add((data, account.uid, fallbacks.NO_JOB))
        return found

    def _live(self, jobs: Sequence[int]) -> list[Record]:
        return [r for r in self.records if r.live and r.run.boot == self.node.boot and r.run.job in jobs]

    def _started_again(self, jobs: Sequence[int]) -> Iterator[Event]:
        """What the epilog will log."""
        for record in self._live(jobs):
            if record.before and record.data:
                items = {item.name: item for item in Observer(self.node).inventory(Owner.of(record)).items}
                for name in ownership.started_again(record, list(items.values())):
                    event = events.entry(
                        "job", record.uid, record.run.job, "found", name, STARTED_AGAIN, 0, strategy="found"
                    )
                    yield event | {"time": round(items[name].last_use, 3)}

    def _with_origins(self, found: Sequence[Event]) -> Iterator[Event]:
        """A container that a job found has the image that it was last made from."""
        origins: dict[tuple[int, str], Event] = {}
        for event in found:
            key = (event["uid"], str(event["name"]).removeprefix(pyxis.PREFIX))
            if event["action"] == "made":
                origins[key] = {field: event[field] for field in ("image", "digest") if field in event}
            elif event["action"] == "removed":
                origins.pop(key, None)
            elif event["action"] == "found" and "image" not in event:
                event = origins.get(key, {}) | event
            yield event

    def under_way(self, jobs: Sequence[int]) -> list[Event]:
        """Like entries of the log, with the time so far."""
        if not (live := self._live(jobs)):
            return []
        found = [event for record in live for event in self._requests(record)]
        # Reading a process's arguments waits for its memory, which a hung file system can hold.
        with suppress(Failure):
            found += in_child(lambda: _steps(live), Deadline(PROCESS_SECONDS), "reading the process table")
        reports = [event for event in self.events(jobs) if event["action"] == fallbacks.PROGRESS]
        return [_with_progress(event, reports) for event in found]

    def _requests(self, record: Record) -> Iterator[Event]:
        uid, job, settings = record.uid, record.run.job, self.node.settings
        seconds = (clock.uptime_us() - record.run.started) / 1e6
        if seconds > settings.precreate.timeout:
            return
        said = outcomes.read(self.state, uid, job)
        for each in said.values():
            if each.result == outcomes.WAITING:
                reason = "the job requested it, and steps that name a container wait for it"
                yield events.entry("service", uid, job, MAKING, each.name, reason, seconds, image=each.image)
        for name in record.made:
            typed = pyxis.typed_name(name, settings.pyxis.container_scope)
            if typed not in said:
                reason = "the job requested it, and starts when the prolog has made it"
                yield events.entry("prolog", uid, job, MAKING, typed, reason, seconds)


def _with_progress(work: Event, reports: Sequence[Event]) -> Event:
    with suppress(Failure):
        image = reference.identity(work.get("image", ""))
        for report in reversed(reports):
            if report["uid"] == work["uid"] and f"{report.get('image')}@".startswith(f"{image}@"):
                return work | {"reason": f"{work['reason']}; {report['reason']}"}
    return work


def _steps(live: Sequence[Record]) -> list[Event]:
    """Whoever does the work, a process of the job waits for it."""
    owners = {(r.uid, str(job)): r for r in live for job in (r.leader or r.run.job, r.run.job)}
    found: dict[int, tuple[int, Event]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            uid = process.uids().real
            if not (any(uid == record.uid for record in live) and (work := work_of(process.cmdline()))):
                continue
            variables = process.environ()
            if record := owners.get((uid, variables.get("SLURM_JOB_ID", ""))):
                action, name, image = work
                name = name or f"the image of step {variables.get('SLURM_STEP_ID', 'batch')}"
                seconds = max(0, time.time() - process.create_time())
                more = {"image": image, "digest": events.digest_in(image)}
                event = events.entry(
                    "job", uid, record.run.job, action, name, "the job waits for it", seconds, **more
                )
                found[process.pid] = (process.ppid(), event)
    # The wrapper's `create` is given only a link, and its child knows the image.
    for parent, event in found.values():
        if event["action"] == FETCHING and parent in found:
            found[parent][1].update(
                {key: event[key] for key in ("action", "image", "digest") if key in event}
            )
    # The wrapper and enroot are scripts, which run copies of themselves.
    return [event for parent, event in found.values() if parent not in found]


def work_of(arguments: Sequence[str]) -> tuple[str, str, str] | None:
    """The action, the container and the image, if this is a command by which a job gets a container."""
    names = [os.path.basename(word) for word in arguments[:4]]
    # An interpreter comes first, and never srun, whose arguments may be such a command.
    at = next((i for i, name in enumerate(names) if name in PROGRAMS), None)
    if at is None or (at and not names[0].startswith(("python", "sh", "bash", "dash"))):
        return None
    match arguments[at + 1 :]:
        case ["create" | "load", "--name", name, image]:
            return MAKING, name, image
        case ["import", *_, image] | ["importer", "--", "get" | "create", image, *_] | ["pull", *_, image]:
            return FETCHING, "", image
        case ["ensure", *words]:
            images = [w for before, w in zip(["", *words], words, strict=False) if _is_argument(before, w)]
            return MAKING, "the container of `ensure`", "".join(images[:1])
    return None


def _is_argument(before: str, word: str) -> bool:
    return not word.startswith("-") and ("=" in before or not before.startswith("--"))


def containers_in(found: Sequence[Event]) -> list[Event]:
    """Of one node's entries, those that say how the job got an image or a container, or why it did not."""
    made = {str(e["name"]).removeprefix(pyxis.PREFIX) for e in found if e["action"] == "made"}
    # The importer knows an image by its name, and whoever makes the container only by its file.
    fetched = {e["digest"]: e["image"] for e in found if e["action"] == "fetched" and "digest" in e}
    return [
        event | ({"image": fetched[event["digest"]]} if event.get("digest") in fetched else {})
        for event in found
        if event["action"]
        in ("made", "fetched", "saved", "refused", "failed", MAKING, FETCHING, fallbacks.SAVING)
        or (event["action"] == "found" and str(event["name"]).removeprefix(pyxis.PREFIX) not in made)
    ]
