"""A requested container that is there already. Pyxis then ignores the image that the job names."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import FOUND, Made
from enroot_lifecycle.stack import pyxis, reference
from enroot_lifecycle.stack.requests import Request
from enroot_lifecycle.state import events
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.text import redact

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

THERE = "it is there already"
# Stock would not look at the file at all.
LOOK_SECONDS = 2


def describe(node: Node, account: Account, request: Request, deadline: Deadline) -> Made:
    if not (origin := _origin(node, account.uid, request.name)):
        return Made(strategy=FOUND, reason=THERE)
    image, made_at = str(origin["image"]), origin.get("made_at", origin["time"])
    made = Made(strategy=FOUND, reason=THERE, origin=image, made_at=made_at)
    if not (difference := _difference(account, image, made_at, request.image, deadline.within(LOOK_SECONDS))):
        return made
    day = time.strftime("%F %R", time.localtime(made_at))
    warning = (
        f"it was made from {image} on {day}, and Pyxis ignores {difference};"
        " remove the container, or give it another name"
    )
    return made.replace(reason=f"{THERE}; warning: {warning}", warning=warning)


def _origin(node: Node, uid: int, name: str) -> dict[str, Any] | None:
    """Each job that finds the container logs its origin again, so that outlasts the log's rotation."""
    for event in reversed(events.read(node.state, uid)):
        if event["name"] in (name, pyxis.PREFIX + name):
            if event["action"] == "removed":
                return None
            if "image" in event and (event["action"] == "made" or "made_at" in event):
                return dict(event)
    return None


def _difference(account: Account, image: str, made_at: float, wanted: str, deadline: Deadline) -> str | None:
    """A registry is not asked whether a tag has moved."""
    if reference.is_file(image) != reference.is_file(wanted):
        return redact(wanted)
    if not reference.is_file(wanted):
        with suppress(Failure):
            return None if _is_same_reference(image, wanted) else redact(wanted)
        return None

    def compare() -> str | None:
        # A step that unpacks for itself logs the path as it was typed, from a directory that is not known.
        if os.path.isabs(image) and os.path.realpath(image) != os.path.realpath(wanted):
            return wanted
        if not os.path.isabs(image) and os.path.basename(image) != os.path.basename(wanted):
            return wanted
        return f"that {wanted} has changed since" if os.stat(wanted).st_mtime > made_at else None

    with suppress(Failure):
        return as_user(account, compare, deadline, f"looking at {wanted}")
    return None


def _is_same_reference(logged: str, wanted: str) -> bool:
    """The log may add the digest that a tag stood for."""
    without_digest = logged.rpartition("@sha256:")[0] or logged
    return reference.identity(wanted) in map(reference.identity, (logged, without_digest))
