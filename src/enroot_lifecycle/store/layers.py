"""Layers as entries of the store. Each is named by its diff id, and serves those who have shown its bytes."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import layer_list, untar
from enroot_lifecycle.linux import files, programs
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy.collect import budget_of
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, entries, slots
from enroot_lifecycle.store.build import Build
from enroot_lifecycle.store.collector import TIDY_SECONDS, Collector
from enroot_lifecycle.store.idmap import BUILDER, in_private
from enroot_lifecycle.store.layout import TOP, USE, Store
from enroot_lifecycle.text import digest

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
# How long a step waits for another of its user's, if that one's download stands still.
STILL_SECONDS = 10


def key_of(diff_id: str, owner: Account | None) -> str:
    """With an owner, of an entry that has their uid and gid, for a node with no idmapped mounts."""
    # Shorter than a diff id, or whoever sent this very text as a layer would be given the owner's.
    return digest(f"{owner.uid}:{owner.gid}:{diff_id}", 56) if owner else diff_id


def is_shown(store: Store, uid: int, entry: str) -> bool:
    return os.path.lexists(f"{store.directory(uid)}/{USE}{entry}")


class Upload:
    """Of one layer, by one user. Other users' uploads of it share no lock with this one but for a rename."""

    def __init__(
        self, node: Node, account: Account, diff_id: str, own: bool, image: str, deadline: Deadline
    ) -> None:
        self.node, self.uid, self.diff_id, self.deadline = node, account.uid, diff_id, deadline
        self.store = cover.open_store(node, Binds(node.settings.enroot.program, node.state.mounts))
        self.key, self.what = key_of(diff_id, account if own else None), entries.layer_of(image)
        self.maker = in_private(account, deadline) if own else BUILDER

    def receive(self, stream: int, blob: str, ask_for_it: Callable[[bool], None]) -> None:
        """`stream` gives the layer once it is asked for, which it is not if the user has it.

        `blob` is the hash of the layer as its registry sends it. If the entry came from the same, the user is
        asked for those bytes, and need not decompress them. That rests on the word of the entry's first user,
        who could give the layer away in any case.
        """
        if not stat.S_ISFIFO(os.fstat(stream).st_mode):
            raise Failure("a layer must come through a pipe")
        try:
            with self._turn() as name:
                if not ((found := self._find()) and is_shown(self.store, self.uid, str(found.image))):
                    with slots.for_a_layer(self.node.state, self.uid, self.deadline):
                        self._take(name, stream, blob, ask_for_it, found)
        finally:
            Collector(self.node, self.store).empty_trash([0], Deadline(TIDY_SECONDS), quietly=True)

    def _find(self) -> Item | None:
        return entries.whole_copy(self.store, self.key)

    @contextmanager
    def _turn(self) -> Iterator[str]:
        """A user's steps download a layer once between them. But none waits for a job that is suspended."""
        name = f"{self.key}u{self.uid}"
        while True:
            try:
                lock = self.node.state.lock(locks.image(name), Deadline(GLANCE_SECONDS))
                break
            except TimedOut:
                if self.deadline.is_over():
                    raise
            with suppress(FileNotFoundError):
                if time.time() - os.stat(f"{self.store.images}/{STAGING}{name}").st_mtime > STILL_SECONDS:
                    name += "n"
        with lock:
            yield name

    def _take(
        self, name: str, stream: int, blob: str, ask_for_it: Callable[[bool], None], found: Item | None
    ) -> None:
        node, store, settings = self.node, self.store, self.node.settings
        most = budget_of(settings, space_at(store.top).capacity)
        as_sent = bool(found and blob and blob == files.read_json(f"{found.path}/meta.json").get("blob"))
        with Build(node, store, name, self.uid, self.what, self.maker, self.deadline) as build:
            if found:
                work = partial(untar.check, stream, blob if as_sent else self.diff_id, most)
            else:
                endless = Deadline(math.inf)
                work = partial(untar.unpack, stream, self.diff_id, most, f"./{TOP}", build.claim.ask, endless)
            ask_for_it(as_sent)
            # One CPU hashes, and one runs tar.
            build.run(work, [stream], partial(limits_of, settings, least=2), settings.precreate.timeout)
            if not found:
                _convert_whiteouts(f"{entries.tree_of(build.path)}/{TOP}", self.maker, self.deadline)
                if build.finish(blob=blob).inodes > layer_list.MAX_LAYER_FILES:
                    raise layer_list.too_large()
            with node.state.lock(locks.image(self.key), self.deadline):
                entry = self._find() or (None if found else entries.describe(store, build.publish(self.key)))
                # If it has been evicted meanwhile, the user is asked for it again.
                if entry:
                    entries.note_use(store, self.uid, entry, self.what)


def _convert_whiteouts(top: str, owner: Account, deadline: Deadline) -> None:
    """Into the overlay's own marks, which only root can make. Nothing else can reach the tree any more."""
    found = programs.run(["find", top, "-depth", "-name", f"{WHITEOUT}*", "-print0"], deadline).output
    for path in found.split("\0")[:-1]:
        directory, name = os.path.split(path)
        if name != OPAQUE and name.startswith(WHITEOUT * 2):
            raise Failure("a layer has a kind of whiteout that enroot does not know")
        before = os.lstat(directory)
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
        if name != OPAQUE:
            os.mknod(hidden := f"{directory}/{name.removeprefix(WHITEOUT)}", stat.S_IFCHR, 0)
            os.chown(hidden, owner.uid, owner.gid, follow_symlinks=False)
            # Without it, a directory that no lower layer has would list its whiteouts.
            os.setxattr(directory, "trusted.overlay.origin", b"", follow_symlinks=False)
        elif directory != top:
            # For enroot the top is the root of a lower directory, which cannot be opaque.
            os.setxattr(directory, "trusted.overlay.opaque", b"y", follow_symlinks=False)
        os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)
