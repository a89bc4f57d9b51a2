"""Makes an entry of the store. The caller holds the image's lock."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import squashfs
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux import files, programs, removal
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline, boot_id
from enroot_lifecycle.linux.confine import Limits
from enroot_lifecycle.linux.files import STAGING
from enroot_lifecycle.linux.paths import NO_FOLLOW
from enroot_lifecycle.linux.space import Amount, measure
from enroot_lifecycle.store import integrity
from enroot_lifecycle.store.claims import SpaceClaim
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import FORMAT, TOP, Store
from enroot_lifecycle.store.overlay import NoOverlay


def build(
    store: Store,
    key: str,
    image: ImageFile,
    owner: Account,
    limits: Limits,
    claim: SpaceClaim,
    deadline: Deadline,
) -> str:
    """Unpack the image as the builder, give its files to `owner`, and return the entry's path.

    What fails is left in the trash, for the caller to delete once the image's lock is released.
    """
    staging, began = f"{store.images}/{STAGING}{key}", time.monotonic()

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
        integrity.write_index(staging, deadline)
        size = measure(f"{staging}/private", ["tree"], deadline).get("tree", contents.size)
        meta = {"format": FORMAT, "source": image.path, "boot": boot_id(), "synced": False}
        meta["seconds"] = round(time.monotonic() - began, 3)
        files.write_json(f"{staging}/meta.json", meta | {"size": size, "inodes": contents.inodes})
        os.rename(staging, entry := store.entry(f"{key}-{time.time_ns() // 1000:013x}"))
        return entry


def _unpack(
    staging: str, image: ImageFile, owner: Account, limits: Limits, room: SpaceClaim, deadline: Deadline
) -> squashfs.Contents:
    # Its first few files need room too.
    room.make(Amount())
    os.mkdir(f"{staging}/private", 0o700)
    integrity.lay_canary(staging, owner.uid, owner.gid)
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
        room.expect(contents.size)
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
