"""What an owner can ask for one container: that it stay, or that it go. The plan decides both."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import nullcontext

from enroot_lifecycle.cleanup import act, reclaim
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.errors import BadInput, Failure, explain
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.processes import Usage
from enroot_lifecycle.policy.facts import NAME, Decision, Inventory, Item
from enroot_lifecycle.policy.plan import is_kept_by_name, plan
from enroot_lifecycle.stack import pyxis
from enroot_lifecycle.stack.stepd import stepping_jobs
from enroot_lifecycle.state import fallbacks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.state.records import KEPT
from enroot_lifecycle.store.trash import delete_trash, inside
from enroot_lifecycle.text import shorten

SECONDS = 60


class CannotMark(Failure):
    """A keep is allowed, and its marker cannot be written now."""


class OwnerCommands:
    """Root acts under the user's lock, and writes the log. The user can do neither, and leaves a note."""

    def __init__(self, node: Node, account: Account, deadline: Deadline) -> None:
        self.node, self.account, self.deadline = node, account, deadline
        self.owner = Owner(account=account, data=[account.expand(node.settings.paths.data)])
        self.as_root = os.geteuid() == 0
        if not self.as_root:
            node.journal.state = None

    def keep(self, name: str) -> Decision:
        """What the plan now says of the container."""
        _, inventory, item = self._find(name)
        if is_kept_by_name(item.name, self.node.settings):
            return self._judge(inventory, item)[0]
        if item.target and not (item.owner or item.ensured):
            raise Failure(f"{item.name} is only a link", "keep the container that it leads to")
        items = [each.replace(kept=time.time()) if each is item else each for each in inventory.items]
        decision, every = self._judge(inventory.replace(items=items), item)
        if not decision.keepable:
            raise Failure(
                f"cannot keep {item.name}, which goes with its job: {decision.reason}",
                "save it as an image, with srun's --container-save",
            )
        if not decision.kept_until:
            rules = self.node.settings.cleanup
            if not (rules.keep_limit and rules.keep_for):
                raise Failure("this site lets users keep no container", "ask the admin about cleanup.keep")
            kept = ", ".join(sorted(each.item.name for each in every if each.kept_until))
            raise Failure(
                f"cannot keep {item.name}: cleanup.keep_limit is {rules.keep_limit},"
                f" and its owner keeps {kept}",
                "give one up with `enroot-lifecycle keep --undo NAME`",
            )
        self._change_mark(item, _touch)
        # A removal may have been under way.
        decision = self._judge(*self._find(item.path)[1:])[0]
        if not decision.kept_until:
            raise Failure(f"cannot keep {item.name}: {decision.reason}", "try again")
        return decision

    def undo_keep(self, name: str) -> Decision:
        item = self._find(name)[2]
        # Only root sees the mark in an overlay that is not mounted.
        if item.kept is not None or (self._is_unmounted(item) and not self.as_root):
            self._change_mark(item, os.unlink)
        return self._judge(*self._find(item.path)[1:])[0]

    def _is_unmounted(self, item: Item) -> bool:
        return item.owner == NAME and not (item.mounted or (item.link and os.path.isdir(item.path)))

    def _change_mark(self, item: Item, change: Callable[[str], None]) -> None:
        if self._is_unmounted(item):
            raise CannotMark(f"{item.name} is not mounted since the node's reboot", "try again inside a job")
        try:
            inside(
                item.directory, self.account, lambda: change(f"{item.name}/{KEPT}{item.mark}"), self.deadline
            )
        except (OSError, Failure) as error:
            hint = "its owner must be able to write to its top directory"
            raise CannotMark(f"cannot mark {item.name}: {explain(error).message}", hint) from None

    def remove(self, name: str, asking_job: int | None, on_gone: Callable[[str], None]) -> None:
        """`on_gone` gets the container's name once that is gone, before the files are deleted."""
        node, uid = self.node, self.account.uid
        with node.state.lock_user(uid, self.deadline) if self.as_root else nullcontext():
            observer, inventory, item = self._find(name)
            usage = Usage(self.deadline, uid)
            situation = node.situation().replace(
                unwanted=item.path, asking_job=asking_job, stepping=stepping_jobs(usage.stepd_pids)
            )
            planned = plan(observer.with_use(inventory, usage), node.settings, situation)
            [decision] = [each for each in planned.decisions if each.item.path == item.path]
            if not decision.remove:
                self._refuse(decision)
            # Without root, the next epilog or sweep takes the overlay.
            overlays = (d for d in planned.decisions if d.remove and d.item.kind == "overlay")
            below = [d for d in overlays if d.item.target == item.target] if self.as_root else []
            act.carry_out(observer, self.account, inventory, [decision, *below], self.deadline)
        if item.path in node.failures:
            self._note(item.directory, "refused", item.name, node.failures[item.path])
            raise Failure(f"cannot remove {item.name}: {node.failures[item.path]}")
        self._note(item.directory, "removed", item.name, decision.reason)
        on_gone(item.name)
        deadline = Deadline(node.settings.sweep.timeout)
        if self.as_root:
            reclaim.finish(observer, self.owner, planned, deadline)
        else:
            own = Observer(node).listing(item.directory, "container").get(uid, ())
            trash = [each.name for each in own if each.kind == "trash"]
            delete_trash(node, uid, item.directory, trash, self.account, deadline)
        for path, reason in node.failures.items():
            raise Failure(f"cannot delete {path}: {reason}", "the next sweep tries again")

    def _refuse(self, decision: Decision) -> None:
        item, what = decision.item, f"the removal of {decision.item.name}"
        self.node.journal.log(item.uid, decision.job, "refused", what, decision.reason)
        self._note(item.directory, "refused", what, decision.reason)
        protected = is_kept_by_name(item.name, self.node.settings)
        hint = "the site protects it; ask the admin" if protected else "try again once nothing needs it"
        raise Failure(f"cannot remove {item.name}: {decision.reason}", hint)

    def log_refused_keep(self, name: str, why: Failure) -> None:
        what = f"the request to keep {shorten(name, 300)}"
        self.node.journal.fail(self.account.uid, None, "refused", what, why, about="keep")
        self._note(self.owner.data[0], "refused", what, why.message)

    def _note(self, directory: str, action: str, what: str, reason: str) -> None:
        if not self.as_root:
            fallbacks.append(directory, fallbacks.NO_JOB, action, what, reason)

    def _judge(self, inventory: Inventory, item: Item) -> tuple[Decision, list[Decision]]:
        step = self.node.state.note("clock").get("step", 0)
        every = plan(inventory, self.node.settings, self.node.situation().replace(clock_step=step)).decisions
        return next(each for each in every if each.item.path == item.path), list(every)

    def _find(self, name: str) -> tuple[Observer, Inventory, Item]:
        """By the name as it was typed for Pyxis, as `status` shows it, or by its path."""
        observer, scope = Observer(self.node), self.node.settings.pyxis.container_scope
        inventory = observer.inventory(self.owner)
        found = [
            item
            for item in inventory.items
            if item.kind == "container" and name in (pyxis.typed_name(item.name, scope), item.name, item.path)
        ]
        if len(found) > 1:
            paths = ", ".join(sorted(item.path for item in found))
            raise BadInput(f"{name} could mean any of {paths}", "give the whole path")
        if found:
            return observer, inventory, found[0]
        for problem in [*inventory.problems, *observer.passed_over]:
            raise Failure(
                f"cannot look for {shorten(name, 300)}: {problem}", "`enroot-lifecycle doctor` says more"
            )
        if any(item.kind == "other" and item.name == name for item in inventory.items):
            raise Failure(f"{name} was made by hand with enroot, so it is left alone", "use `enroot remove`")
        who = self.account.name or f"uid {self.account.uid}"
        raise Failure(
            f"{who} has no container {shorten(name, 300)} on this node",
            "each node has its own containers; `enroot-lifecycle status` lists them",
        )


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
    os.utime(path, follow_symlinks=False)
