"""Turns named overlays into plain directories, which need nothing of ours.

Until one exchange of names, the container and its overlay are untouched. After it they are mere leftovers.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from enroot_lifecycle.cleanup import remount
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.cleanup.owners import find_owners
from enroot_lifecycle.cleanup.sweep import SQUEUE_SECONDS, Ask
from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.images.extract import staging_name
from enroot_lifecycle.linux import files, mount_points, programs, removal, syscalls
from enroot_lifecycle.linux.account import NOGROUP, Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.paths import NO_FOLLOW, open_directory
from enroot_lifecycle.linux.processes import Usage
from enroot_lifecycle.linux.space import Amount, measure
from enroot_lifecycle.policy.facts import NAME, Decision, Item
from enroot_lifecycle.provision import leftovers
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.state.records import KEPT
from enroot_lifecycle.store import named
from enroot_lifecycle.store.claims import SpaceClaim
from enroot_lifecycle.store.layout import Store

SECONDS = 600
# Nobody waits for it, and a container that cannot be copied in time could never be freed.
COPY_SECONDS = 6 * 3600


def overlays(node: Node) -> list[Item]:
    stores = Store.find_all(node.settings.paths, MountTable(), node.state)
    found = (item for store in stores for uid in store.users() for item in store.items(uid, node.state))
    return [item for item in found if item.kind == "overlay"]


def flatten_misplaced(node: Node, ask: Ask) -> None:
    """Those that lie where nothing may be mounted, and so have only a link for a name."""
    binds = Binds(node.settings.enroot.program, node.state.mounts)

    def is_misplaced(overlay: Item) -> bool:
        account = Account(uid=overlay.uid, gid=NOGROUP)
        at_work = records.live(node.state, overlay.uid, node.boot)
        if at_work or not overlay.home:
            return False
        return bool(named.harm_of_a_mount(node, binds, account, overlay.home))

    # A copy may take longer than the time between sweeps.
    with suppress(TimedOut), node.state.lock(locks.task("flatten"), Deadline(0)):
        list(flatten_all(node, ask, only=is_misplaced))


def flatten_all(
    node: Node, ask: Ask, dry_run: bool = False, only: Callable[[Item], bool] = lambda _: True
) -> Iterator[tuple[str, Failure | None]]:
    """Yields each container's path, and why it is still an overlay if it is."""
    chosen = {each.name: each.uid for each in overlays(node) if each.owner == NAME and only(each)}
    if not (uids := set(chosen.values())):
        return
    # A reboot may have taken the state directory, and the locks with it.
    node = Node(node.settings, node.journal, create=not dry_run)
    for owner in find_owners(Observer(node), Deadline(SECONDS))[0]:
        if owner.account.uid not in uids:
            continue
        unusable = {} if dry_run else remount.remount_named(node, owner.account.uid, Deadline(SECONDS))
        inventory = Observer(node).inventory(owner)
        for overlay in (item for item in inventory.items if item.kind == "overlay" and item.name in chosen):
            links = [item for item in inventory.items if not item.in_store and item.target == overlay.target]
            containers = [link for link in links if link.kind not in ("staging", "trash")]
            try:
                if overlay.home not in inventory.listed and os.path.lexists(overlay.home or "/"):
                    raise Failure(f"cannot look at {overlay.home}", "mend that directory")
                for link in links:
                    if link.name in unusable:
                        raise unusable[link.name]
                flattener = _Flattener(node, owner, overlay, ask)
                if containers:
                    flattener.require_idle()
                if not dry_run:
                    flattener.run(containers)
            except (OSError, Failure) as error:
                if not dry_run:
                    node.journal.fail(overlay.uid, None, "failed", overlay.label or overlay.name, error)
                yield (containers[0] if containers else overlay).path, explain(error)
            else:
                if containers:
                    yield containers[0].path, None


class _Flattener:
    def __init__(self, node: Node, owner: Owner, overlay: Item, ask: Ask) -> None:
        self.node, self.owner, self.overlay, self.ask = node, owner, overlay, ask
        self.root, self.limits = overlay.target or "", limits_of(node.settings)
        # The files have the group of the job that made the container.
        gid = files.read_json(f"{overlay.path}/record.json").get("gid", owner.account.gid)
        self.account = owner.account.replace(gid=gid)
        self.deadline = Deadline(COPY_SECONDS)

    def require_idle(self) -> None:
        """Only Slurm knows the jobs, since the hooks that kept the records are gone."""
        uid = self.account.uid
        if jobs := [job for job, owner in self.ask(SQUEUE_SECONDS).items() if owner in (uid, None)]:
            raise Failure(f"the owner's job {min(jobs)} is live and may want it")
        usage = Usage(Deadline(SECONDS), uid)
        if busy := self.overlay.busy or usage.reason(MountTable().locate(self.root), uid, path=self.root):
            raise Failure(busy)

    def run(self, links: Sequence[Item]) -> None:
        targets = {link.path: os.path.normpath(f"{self.root}/{link.place}") for link in links}
        # A user may have given the container more names, which must go on sharing its files.
        copied: list[str] = []
        label = self.overlay.label
        for path in sorted(targets, key=lambda path: (len(targets[path]), os.path.basename(path) != label)):
            if main := next((each for each in copied if is_within(targets[path], targets[each])), None):
                self._redirect(path, main + targets[path].removeprefix(targets[main]))
            else:
                copied.append(path)
        for link in links:
            if link.path in copied:
                self._replace(link, targets[link.path])
        self._let_go()

    def _as_user(self, directory: int, work: Callable[[], object], size: int = 0) -> None:
        limits = self.limits.writing(size, directory)
        as_user(self.account, work, self.deadline, "copying the container", inside=directory, limits=limits)

    def _aside(self, name: str) -> str:
        return staging_name(self.account.uid, f"flatten/{name}")

    def _redirect(self, path: str, target: str) -> None:
        directory, name = os.path.split(path)
        aside = self._aside(name)

        def redirect() -> None:
            removal.clear(aside)
            os.symlink(target, aside)
            os.rename(aside, name)

        with open_directory(directory) as data:
            self._as_user(data.fd, redirect)

    def _replace(self, link: Item, target: str) -> None:
        began, aside = time.monotonic(), self._aside(link.name)
        if not is_within(target, self.root):
            raise Failure("its link points outside its overlay", "have its owner remove the link")
        if any(point.startswith(f"{self.root}/") for point in MountTable().visible):
            raise Failure("it holds a mount", "unmount that")

        def swap() -> None:
            if os.lstat(link.name).st_ino != link.inode:
                raise Failure("it was replaced while it was copied")
            syscalls.exchange(aside, link.name)

        def carry_keep() -> None:
            if link.kept and time.time() - link.kept < self.node.settings.cleanup.keep_for:
                with suppress(OSError):
                    os.rename(f"{aside}/{KEPT}{link.mark}", f"{aside}/{KEPT}{os.lstat(aside).st_ino}")

        with open_directory(link.directory) as data:

            def clear() -> None:
                # After the exchange, it is the directory that the overlay is mounted on.
                with suppress(OSError):
                    syscalls.unmount(f"/proc/self/fd/{data.fd}/{aside}", syscalls.MNT_DETACH)
                self._as_user(data.fd, partial(removal.clear, aside))

            wanted = self._amount(target)
            before, what = self._fingerprint(), f"a copy of {link.name}"
            clear()
            self._as_user(data.fd, partial(os.mkdir, aside, 0o700))
            staging = os.open(aside, os.O_RDONLY | NO_FOLLOW, dir_fd=data.fd)
            try:
                # Without this, a sweep would take it for a leftover.
                fcntl.flock(staging, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with SpaceClaim(self.node, link.uid, what, link.directory, self.deadline) as claim:
                    claim.expect(wanted.size)
                    claim.make(wanted)
                    self._as_user(data.fd, partial(_copy, target, aside, self.deadline), wanted.size)
                self._as_user(data.fd, carry_keep)
                # A power cut must not find the overlay gone, and the copy still in memory.
                syscalls.sync_filesystem(staging)
                with self.node.state.lock_user(link.uid, Deadline(SECONDS)):
                    self.require_idle()
                    if self._fingerprint() != before:
                        raise Failure("it changed while it was copied")
                    mount_points.beneath(self.account, data.fd, link.name, swap, self.deadline)
                syscalls.sync_filesystem(staging)
            finally:
                os.close(staging)
                with suppress(Failure):
                    clear()
        reason = "its overlay is now a plain directory"
        self.node.journal.log(link.uid, None, "copied", link.name, reason, time.monotonic() - began)

    def _amount(self, target: str) -> Amount:
        with open_directory(target):
            directory, name = os.path.split(target)
        size = measure(directory, [name], self.deadline).get(name, 0)
        inodes = measure(directory, [name], self.deadline, inodes=True).get(name, 0)
        return Amount(size=size, inodes=inodes)

    def _fingerprint(self) -> bytes:
        """Every write and every start changes a ctime in the upper directory, which no user can set back."""
        found = hashlib.sha256()
        command = ["find", f"{self.overlay.path}/private/upper", "-printf", r"%i %s %C@\n"]
        programs.run(command, self.deadline, on_output=found.update)
        return found.digest()

    def _let_go(self) -> None:
        def choose(decision: Decision) -> Decision | None:
            ours = decision.remove and decision.item.target == self.root
            return decision.replace(reason="no container needs this overlay") if ours else None

        leftovers.remove(self.node, self.owner, choose, SECONDS, given_up={self.root})


def _copy(source: str, aside: str, deadline: Deadline) -> None:
    # With -a alone, cp keeps quiet about an xattr that it loses.
    command = ["cp", "-aT", "--preserve=xattr", "--", source, aside]
    if programs.run(command, deadline, check=False).status:
        # As root of a user namespace, as in the container, the user can read their files of any mode. It
        # comes second because other groups, and other users in an ACL, have no id there.
        as_root = ["unshare", "--map-root-user"]
        programs.run([*as_root, "find", aside, "-xdev", "-mindepth", "1", "-delete"], deadline)
        programs.run([*as_root, *command], deadline)
