"""Carries out decisions: in a user's directories as that user, and in the store as root."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import children, files, mount_points, removal, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy.facts import Decision, Inventory, Item
from enroot_lifecycle.state import fallbacks, tallies
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.state.records import KEPT
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.trash import delete_trash, inside

NEW_MARK_SECONDS = 300
# Root reads and logs each, and a user can make any number. The rest wait for the next sweep.
MAX_NOTES = 200
# It lies on a shared file system, which may hang.
PARTIAL_SECONDS = 5


def carry_out(
    observer: Observer,
    account: Account,
    inventory: Inventory,
    decisions: Sequence[Decision],
    deadline: Deadline,
) -> None:
    node = observer.node
    decisions = [decision for decision in decisions if decision.item.kind != "trash"]
    theirs = [d for d in decisions if not d.item.in_store and d.item.kind != "note"]
    theirs += [d for d in decisions if d.item.kind == "note"][:MAX_NOTES]
    for directory in dict.fromkeys(decision.item.directory for decision in theirs):
        _discard(node, account, [d for d in theirs if d.item.directory == directory], deadline)
    # An overlay goes only after every name of it: without it, enroot can neither remove nor replace one.
    gone = {decision.item.path for decision in node.removed}
    linked = {
        item.target for item in inventory.items if item.owner and not item.in_store and item.path not in gone
    }
    for store in observer.stores:
        Collector(node, store).discard((d for d in decisions if d.item.target not in linked), deadline)


def _discard(node: Node, account: Account, decisions: Sequence[Decision], deadline: Deadline) -> None:
    decisions = [each for d in decisions if (each := _unmounted(node, d, deadline) if d.item.mounted else d)]
    if not decisions:
        return
    waiting = dict(enumerate(decisions))
    notes = {
        d.item.name: list(fallbacks.read(d.item.directory, account.uid, d.job or fallbacks.NO_JOB))
        for d in decisions
        if d.item.kind == "note"
    }

    def discard_each() -> None:
        for index, decision in enumerate(decisions):
            if decision.keepable and _is_newly_kept(decision.item, decision.item.name):
                continue
            began, complaint = time.monotonic(), ""
            try:
                removal.discard(decision.item.name, decision.item.inode, deadline)
            except (OSError, Failure) as error:
                complaint = explain(error).message
            children.report([index, complaint, time.monotonic() - began])

    def log(index: int, complaint: str, seconds: float) -> None:
        decision = waiting.pop(index)
        if complaint:
            node.log_failure(account.uid, decision.job, decision.item.path, complaint)
        elif decision.item.kind == "note":
            node.removed.append(decision)
            for event in notes.get(decision.item.name, ()):
                node.journal.write(event, to_syslog=not fallbacks.is_in_syslog(event))
                tallies.count_note(node.journal, node.settings, event)
        else:
            node.log_removed(decision, seconds)

    try:
        inside(decisions[0].item.directory, account, discard_each, deadline, lambda outcome: log(*outcome))
    except (OSError, Failure) as error:
        for index in list(waiting):
            log(index, explain(error).message, 0)
    for event in (event for each in notes.values() for event in each):
        if event["action"] == "failed" and fallbacks.PARTIAL in event and deadline.left():
            _remove_partial(node, account, event["job"], event[fallbacks.PARTIAL], deadline)


def _remove_partial(node: Node, account: Account, job: int | None, path: str, deadline: Deadline) -> None:
    """The unfinished file of a killed save. The path is the user's word, so only their rights touch it."""

    def remove() -> bool:
        found = os.path.basename(path).startswith(files.PARTIAL) and os.path.lexists(path)
        if found:
            os.unlink(path)
        return found

    try:
        if as_user(account, remove, deadline.within(PARTIAL_SECONDS), f"removing {path}"):
            node.journal.log(account.uid, job, "removed", path, "a save that was killed left it")
    except (OSError, Failure) as error:
        node.log_failure(account.uid, job, path, explain(error).message)


def _unmounted(node: Node, decision: Decision, deadline: Deadline) -> Decision | None:
    """The decision for the empty directory beneath a named container. None if the container stays."""
    item = decision.item
    if decision.keepable and _is_newly_kept(item, item.path):
        return None
    try:
        if os.geteuid():
            mount_points.remove_own(item.path, deadline)
            return decision
        with open_directory(item.directory) as cursor:
            syscalls.unmount(f"/proc/self/fd/{cursor.fd}/{item.name}")
            return decision.replace(item=item.replace(inode=os.lstat(item.name, dir_fd=cursor.fd).st_ino))
    except (OSError, Failure) as error:
        node.log_failure(item.uid, decision.job, item.path, explain(error).message)
        return None


def _is_newly_kept(item: Item, path: str) -> bool:
    """`keep` cannot take the lock, so its mark is read once more, just before the name goes."""
    # A link of the user's own may lead to a file system that hangs.
    if item.target and not item.owner:
        return False
    try:
        marked = os.lstat(f"{path}/{KEPT}{item.mark}").st_ctime
    except OSError:
        return False
    # A mark in an overlay's image shows here and never to the plan, and must not hold it for good.
    return marked != item.kept and abs(time.time() - marked) < NEW_MARK_SECONDS


def empty_trash(observer: Observer, owner: Owner, deadline: Deadline) -> None:
    node, account = observer.node, owner.account
    trash = [item for item in observer.inventory(owner).items if item.kind == "trash" and not item.in_store]
    for directory in dict.fromkeys(item.directory for item in trash):
        names = [item.name for item in trash if item.directory == directory]
        delete_trash(node, account.uid, directory, names, account, deadline)
    for store in observer.stores:
        Collector(node, store).empty_trash([account.uid], deadline)
