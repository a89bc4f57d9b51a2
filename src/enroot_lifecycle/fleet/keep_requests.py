"""`keep --nodes`: leaves a request for each node, and says where the reports give reason to doubt it."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.fleet import answers, reported
from enroot_lifecycle.fleet.answers import Json
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.state import reports

MAX_NAME = 1024


def leave(
    directory: str, settings: Settings, owner: Account, nodes: Sequence[str], name: str, undo: bool
) -> Iterator[str]:
    """Returns the warnings. A container may be newer than its node's report, so each gets the request."""
    if not 0 < len(os.fsencode(name)) <= MAX_NAME:
        raise BadInput(f"a container's name has 1 to {MAX_NAME} bytes", "give it as `status` shows it")
    if not (undo or (settings.cleanup.keep_limit and settings.cleanup.keep_for)):
        raise Failure("this site lets users keep no container", "ask the admin about cleanup.keep")
    texts = reported.texts(directory, reports.STATUS, nodes)
    work = partial(reports.leave_request, directory, nodes, name, undo)
    as_user(owner, work, Deadline(reported.SECONDS), f"writing to {directory}")
    doubts = partial(_doubts, settings, owner.uid, name, undo)
    found = (answers.from_report(node, text, doubts) for node, text in texts.items())
    return answers.folded({each.node: [each.error] if each.error else each.content or [] for each in found})


def _doubts(settings: Settings, uid: int, name: str, undo: bool, report: Json) -> list[str]:
    scope, limit = settings.pyxis.container_scope, settings.cleanup.keep_limit
    own = [item for item in report["items"] if item["kind"] == "container" and item["uid"] == uid]
    meant = [
        item for item in own if name in (pyxis.typed_name(item["name"], scope), item["name"], item["path"])
    ]
    if not meant:
        return [f"its last report shows no container {name}"]
    if undo or meant[0]["kept_until"]:
        return []
    if meant[0]["scope"] == "job":
        return [f"{name} belongs to a job, and goes with it unless a sweep comes first and may keep it"]
    if sum(bool(item["kept_until"]) for item in own) >= limit:
        return [f"cleanup.keep_limit is {limit}, and as many are kept there; give one up with --undo first"]
    return []
