"""Makes an entry of the store. The caller holds the image's lock."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, Protocol

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import squashfs
from enroot_lifecycle.images.image import Image
from enroot_lifecycle.linux import files, programs, removal
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.confine import Limits
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.linux.space import Amount, measure
from enroot_lifecycle.policy.facts import Item
from enroot_lifecycle.store import seal
from enroot_lifecycle.store.layout import FORMAT, TOP, Store
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.store.views import BUILDER

LONGEST_PATH = 4000


class Room(Protocol):
    """A claim on the store's disk."""

    answers: int
    likely_size: int
    refused: bool

    def make(self, wanted: Amount) -> None: ...
    def ask(self) -> None: ...
    def hear(self, report: Any) -> None: ...


def build(
    store: Store,
    key: str,
    image: Image,
    owner: Account,
    limits: Limits,
    claim: AbstractContextManager[Room],
    deadline: Deadline,
) -> str:
    """Unpack the image as the builder, give its files to `owner`, and return the entry's path.

    What fails is left in the trash, for the caller to delete once the image's lock is released.
    """
    staging = f"{store.images}/{STAGING}{key}"

    def discard() -> None:
        with suppress(FileNotFoundError):
            removal.to_trash(staging, deadline)

    discard()
    with ExitStack() as held:
        held.callback(discard)
        os.mkdir(staging, 0o700)
        room = held.enter_context(claim)
        # Before the claim ends, so that whoever waits for that finds these files in the trash.
        held.callback(discard)
        contents = _unpack(staging, image, owner, limits, room, deadline)
        if owner != BUILDER:
            top = f"{staging}/private/tree"
            programs.run(["chown", "-hRP", f"+{owner.uid}:+{owner.gid}", "--", top], deadline)
        _write_index(staging, deadline)
        size = measure(f"{staging}/private", ["tree"], deadline).get("tree", contents.size)
        meta = {"format": FORMAT, "source": image.path, "boot": boot_id(), "synced": False}
        files.write_json(f"{staging}/meta.json", meta | {"size": size, "inodes": contents.inodes})
        return _name(store, staging, key)


def _unpack(
    staging: str, image: Image, owner: Account, limits: Limits, room: Room, deadline: Deadline
) -> squashfs.Contents:
    # Its first few files need room too.
    room.make(Amount())
    os.mkdir(f"{staging}/private", 0o700)
    _lay_bait(staging, owner)
    os.mkdir(top := f"{staging}/private/tree")
    os.chown(top, BUILDER.uid, BUILDER.gid)
    # An inherited setgid bit would give the files a group that no view maps.
    os.chmod(top, 0o700)
    tree, doing = os.open(top, os.O_PATH | NO_FOLLOW), f"unpacking {image.path}"
    as_builder: Callable[..., Any] = partial(
        as_user, BUILDER, deadline=deadline, doing=doing, inside=tree, keep=[image.fd, room.answers]
    )
    copied = False
    try:
        if copied := not as_builder(lambda: squashfs.can_reopen(image)):
            room.make(Amount(size=image.size))
        listed = as_builder(
            lambda: squashfs.estimate(image, limits.cpus, deadline, scratch=".").as_dict(),
            limits=limits.writing(image.size, tree),
        )
        contents = squashfs.Contents(**listed)
        room.likely_size = contents.size
        as_builder(
            lambda: squashfs.unpack(image, contents, f"./{TOP}", limits.cpus, deadline, room.ask),
            on_progress=room.hear,
            limits=limits.writing(image.size + contents.size, tree),
        )
    except Failure:
        if copied and room.refused:
            raise NoOverlay(f"there is no room for both a copy of {image.path} and its files") from None
        raise
    finally:
        os.close(tree)
    return contents


def migrate(store: Store, old: Item, owner: Account, deadline: Deadline) -> str:
    """Make a version 1 entry the user's own entry of version 2. Overlays on it notice nothing."""
    assert old.image
    listing = programs.run(["find", f"{old.path}/private/tree/{TOP}", "-printf", "."], deadline).output
    if len(listing) != old.inodes:
        raise Failure("it has lost files")
    _lay_bait(old.path, owner)
    _write_index(old.path, deadline)
    # Its meta.json reads the same in both versions, and keeps its format, so no kill can leave a mixture.
    return _name(store, old.path, old.image)


def _name(store: Store, directory: str, key: str) -> str:
    os.rename(directory, entry := store.entry(f"{key}-{time.time_ns() // 1000:013x}"))
    return entry


def _lay_bait(entry: str, owner: Account) -> None:
    with open(f"{entry}/{seal.BAIT}", "wb") as bait:
        os.fchown(bait.fileno(), owner.uid, owner.gid)
        os.utime(bait.fileno(), (0, 0))


def _write_index(entry: str, deadline: Deadline) -> None:
    command = ["find", f"{entry}/private/tree", "-mindepth", "1", "-type", "d", "-printf", r"%C@ %P\0"]
    rows = []
    for row in os.fsencode(programs.run(command, deadline).output).split(b"\0")[:-1]:
        moment, _, path = row.partition(b" ")
        seconds, _, fraction = moment.partition(b".")
        rows += [b"%s%s %s\0" % (seconds, fraction[:9], path)] * (len(path) < LONGEST_PATH)
    files.write(f"{entry}/{seal.INDEX}", b"".join(sorted(rows, key=lambda row: row.count(b"/"))))
