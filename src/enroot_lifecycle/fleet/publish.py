"""Leaves this node's reports after a sweep: each user's with their own rights, and all of it for root."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from enroot_lifecycle.cleanup import savings
from enroot_lifecycle.cleanup.status import Status, read_status
from enroot_lifecycle.cleanup.status_json import as_json
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.job.history import Event, History
from enroot_lifecycle.linux.account import Account, look_up_all
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import reports
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.text import digest

NOTE, FAILED = "reports", "failed"
SECONDS, ALL_SECONDS = 15, 300
LOG_BYTES = 1 << 20
ROOT = Account(uid=0, gid=0, groups=())


def publish(node: Node, name: str, identity: dict[str, Any]) -> Failure | None:
    """Returns why root's report could not be left. A user's failure goes to their log alone."""
    found, logged = read_status(node), defaultdict(list)
    everything = History(node).events([])
    for event in everything:
        logged[event["uid"]].append(event)
    ledgers = {uid: savings.read(node.state, uid).rows for uid in node.state.users()}
    writer = _Writer(node, name, identity)
    rows = savings.merged((row for each in ledgers.values() for row in each), time.time())
    # If the server hangs for root, who cannot be stopped by a user, it is not tried for anybody else.
    failure = writer.write(ROOT, found, everything, rows)
    if not isinstance(failure, TimedOut):
        uids = {*ledgers, *(entry.decision.item.uid for entry in found.entries)} - {0}
        for uid, account in look_up_all(sorted(uids), writer.deadline.within(2 * SECONDS)).items():
            if writer.deadline.left():
                writer.write(account, _for_user(found, uid, logged[uid]), logged[uid], ledgers.get(uid, []))
    node.state.write_note(NOTE, written=writer.written)
    return failure


def _for_user(found: Status, uid: int, logged: Sequence[Event]) -> Status:
    """Whoever has left a request looks here for what became of it."""
    recent = (
        event for event in logged if event.get("about") == "keep" and event["time"] > time.time() - 86400
    )
    return replace(
        found.of_user(uid), warnings=[f"{e['action']} {e['name']}: {e['reason']}" for e in recent][-5:]
    )


class _Writer:
    def __init__(self, node: Node, name: str, identity: dict[str, Any]) -> None:
        self.node, self.name, self.identity = node, name, identity
        self.directory, self.deadline = str(node.settings.paths.reports), Deadline(ALL_SECONDS)
        # For each uid, a digest of what was last written.
        self.written: dict[str, str] = node.state.note(NOTE).get("written", {})

    def write(
        self, account: Account, found: Status, logged: Sequence[Event], rows: Sequence[savings.Row]
    ) -> Failure | None:
        """Most users have nothing on most nodes, so what has not changed is written only once a day."""
        uid, lines, contents = account.uid, _last_lines(logged), {}
        # Each user's day ends at another time, or all would be written by one sweep.
        day = (time.time() + uid * 977) // 86400
        stamp = digest(
            f"{self.directory} {self.name} {day} {bool(found.entries)} {found.warnings} {rows} {lines!r}", 16
        )
        if stamp != (before := self.written.get(str(uid))) or not uid:
            contents = {reports.LOG: reports.encode() + lines, reports.SAVINGS: reports.encode(rows=rows)}
        if not (contents or found.entries) or (uid and not (found.entries or logged or rows or before)):
            return None
        contents[reports.STATUS] = reports.encode(**as_json(self.node, found), **self.identity)
        try:
            work = partial(reports.write, self.directory, [self.name], contents)
            as_user(account, work, self.deadline.within(SECONDS), f"writing to {self.directory}")
            self.written[str(uid)] = stamp
            return None
        except Failure as error:
            if before != FAILED:
                self.node.journal.fail(uid, None, "failed", "the report", error)
            self.written[str(uid)] = FAILED
            return error


def _last_lines(logged: Sequence[Event]) -> bytes:
    lines, room = [], LOG_BYTES
    for event in reversed(logged):
        if (room := room - len(line := json.dumps(event).encode() + b"\n")) < 0:
            break
        lines.append(line)
    return b"".join(reversed(lines))
