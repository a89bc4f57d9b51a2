"""Honours what `keep --nodes` has left for this node, before a sweep removes anything."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from enroot_lifecycle.cleanup.owner_commands import CannotMark, OwnerCommands
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import reports
from enroot_lifecycle.state.node import Node

NOTE = "keep-requests"
SECONDS, ALL_SECONDS = 10, 120
# Unknown means keep, but a file server that stays away must not stop the clean-up for good.
PATIENCE_SECONDS = 86400


def unread(node: Node) -> list[int]:
    """The owners whose containers the last sweep held back, since it could not read their requests."""
    return list(node.state.note(NOTE).get("unread", ())) if node.settings.paths.reports else []


def honour(node: Node, name: str, owners: Sequence[Account], deadline: Deadline) -> tuple[bool, list[int]]:
    """Whether there was any request, and the owners who may have one that could not be honoured."""
    directory, now, deadline = str(node.settings.paths.reports), time.time(), deadline.within(ALL_SECONDS)
    note, found = node.state.note(NOTE), False
    failing_since, failures = {}, {}
    outage = _outage(directory, deadline) if owners else None
    for owner in owners:
        try:
            if outage:
                raise outage
            found |= _honour_all(node, directory, name, owner, deadline)
        except (OSError, Failure) as error:
            # Not from the last success: a node that was down has not tried meanwhile.
            since = failing_since[str(owner.uid)] = note.get("since", {}).get(str(owner.uid), now)
            if abs(now - since) < PATIENCE_SECONDS:
                failures[owner.uid] = error
    for uid in failures.keys() - set(note.get("unread", ())):
        node.journal.fail(uid, None, "failed", "the requests to keep", failures[uid], about="keep")
    node.state.write_note(NOTE, since=failing_since, unread=sorted(failures))
    return found, sorted(failures)


def _outage(directory: str, deadline: Deadline) -> Failure | None:
    """A server that hangs costs one wait, and not one for each user."""
    try:
        in_child(partial(reports.ping, directory), deadline.within(SECONDS), f"opening {directory}")
    except Failure as error:
        # Under Kerberos, users may get in where root does not.
        return error if isinstance(error, TimedOut) else None
    return None


def _honour_all(node: Node, directory: str, name: str, owner: Account, deadline: Deadline) -> bool:
    def as_owner(work: partial[Any]) -> Any:
        return as_user(owner, work, deadline.within(SECONDS), f"reading {directory}")

    requests = as_owner(partial(reports.requests, directory, name))
    commands = OwnerCommands(node, owner, deadline.within(2 * SECONDS))
    for request in requests.values():
        _honour_one(node, commands, request)
    if requests:
        as_owner(partial(reports.drop_requests, directory, name, list(requests)))
    if len(requests) == reports.MAX_REQUESTS:
        raise Failure(f"a sweep reads only {reports.MAX_REQUESTS} of them", "the next sweep reads the rest")
    return bool(requests)


def _honour_one(node: Node, commands: OwnerCommands, request: dict[str, Any]) -> None:
    uid = commands.account.uid
    if not request:
        return commands.log_refused_keep("a container", Failure("its file cannot be read", "ask again"))
    name, undo, asked = request["name"], request["undo"], request["time"]
    try:
        # The node may have been down, or have held nothing of the user's.
        if asked < time.time() - max(node.settings.cleanup.keep_for, PATIENCE_SECONDS):
            raise Failure("the request is older than cleanup.keep_for", "ask again")
        decision = commands.undo_keep(name) if undo else commands.keep(name)
    except (CannotMark, TimedOut):
        raise
    except Failure as error:
        return commands.log_refused_keep(name, error)
    asked_for = "keep --undo --nodes" if undo else "keep --nodes"
    node.journal.log(uid, None, "honoured", f"`{asked_for}` for {decision.item.name}", decision.reason)
