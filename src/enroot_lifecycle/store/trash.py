"""Deletes trash within a time budget, and logs what that freed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from enroot_lifecycle import text
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import removal
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import Descriptor
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.state.node import Node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from enroot_lifecycle.linux.confine import Limits

    T = TypeVar("T")


def inside(
    directory: str,
    account: Account | None,
    work: Callable[[], T],
    deadline: Deadline,
    on_progress: Callable[[Any], None] | None = None,
    limits: Limits | None = None,
) -> T:
    """Run `work` in a child that stands in the directory: with the account's rights, or else with ours."""

    def enter_and_work() -> T:
        removal.regain(opened)
        if not account:
            os.chdir(opened)
        return work()

    doing = f"removing in {directory}"
    with open_directory(directory) as cursor, Descriptor(".", dir_fd=cursor.fd) as opened:
        if account:
            return as_user(account, enter_and_work, deadline, doing, opened, (), on_progress, limits)
        return in_child(enter_and_work, deadline, doing, [opened], on_progress)


def delete_trash(
    node: Node,
    uid: int,
    directory: str,
    names: Sequence[str],
    account: Account | None,
    deadline: Deadline,
    quietly: bool = False,
) -> None:
    """Without an account, the directory is one of the store's."""
    if not names:
        return
    began, freed, limits = time.monotonic(), 0, None
    if account:
        from enroot_lifecycle.config.limits import limits_of

        limits = limits_of(node.settings)
    try:
        with open_directory(directory) as cursor:
            before = space_at(cursor.fd).used
            # The child gets a moment more than its work, in which to say what is left.
            until = Deadline(deadline.left() + 1)
            left = inside(directory, account, lambda: removal.delete(names, deadline), until, limits=limits)
            freed = max(0, before - space_at(cursor.fd).used)
    except (OSError, Failure) as error:
        left = dict.fromkeys(names, explain(error).message)
    jobs = {decision.job for decision in node.removed if decision.item.directory == directory} - {None}
    job = jobs.pop() if len(jobs) == 1 else None
    for name, reason in left.items():
        node.log_failure(uid, job, f"{directory}/{name}", reason)
    node.journal.count("freed_bytes", freed)
    if len(left) < len(names) and not quietly:
        where = directory if account else "the store"
        reason = f"deleted {len(names) - len(left)} item(s) in {where}, and freed about {text.size(freed)}"
        node.journal.log(uid, job, "emptied", "the trash", reason, time.monotonic() - began, bytes=freed)
