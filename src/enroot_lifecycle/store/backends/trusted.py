"""Trusted images, which the kernel mounts. Its squashfs driver must see no bytes that a user has chosen."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.guarded import is_among, require_guarded
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import loop, overlay
from enroot_lifecycle.store.backend import Entry, Image
from enroot_lifecycle.store.backends.mounted import Mounted
from enroot_lifecycle.store.backends.store import Unpacked

# Each container pays for each mode that it corrects. Beyond this many, the store is the faster way.
MANY_MODES = 1000
RESOLVE_SECONDS = 2


class Trusted(Mounted):
    def image(self) -> Image | None:
        rules = self.node.settings.precreate
        if not (rules.trusted_image_dirs or rules.trusted_owners or self.node.settings.images.shared):
            return None
        # As the user, since a file server may not let root into the image's directory.
        if "*" not in rules.trusted_owners and not as_user(
            self.account, self._is_trusted, self.soon, "judging it", keep=[self.file.fd]
        ):
            return None
        if self.file.owners != 1:
            raise Failure("its files have more than one uid or gid", "build it with mksquashfs -all-root")
        if Unpacked(self.source).has_entry() and self.saved_fixes().get("count", 0) > MANY_MODES:
            return None
        if not self.order.name and self.is_slow():
            return None
        entry = Entry(name=f"trusted{self.shared_key}")
        return Image(entries=[entry], description=f"the trusted image {self.file.shown}")

    def is_slow(self) -> bool:
        return self.fixes.count > MANY_MODES

    def mount_overlay(self, image: Image, path: str) -> None:
        def mount() -> None:
            loop.mount(self.file, str(self.shared_key), path, self.account)
            overlay.mount_on_image(path, self.account)

        # No user has a hand in this child, so it may hold a lock that other users' jobs wait for.
        with self.node.state.lock(locks.image(image.entries[0].name), self.soon):
            in_child(mount, self.soon, "mounting it", [self.file.fd])

    def _is_trusted(self) -> bool:
        """Raises if the site means to trust it, and something is amiss. It may hang on a name or a path."""
        settings, path, status = self.node.settings, self.file.path, os.fstat(self.file.fd)
        owners = list(settings.precreate.trusted_owners)
        if settings.images.shared and _lies_in(path, [settings.images.shared]):
            owners += ["0", settings.images.shared_owner]
        if not (is_among(status.st_uid, owners) or _lies_in(path, settings.precreate.trusted_image_dirs)):
            return False
        require_guarded(path, owners, "make it root's or a trusted owner's, and writable by no one else")
        # In the job's own mount namespace, the path may have led elsewhere.
        if not os.path.samestat(status, os.lstat(path)):
            raise Failure("it was replaced after it was opened")
        return True


def _lies_in(path: str, directories: Sequence[str]) -> bool:
    """A directory whose server is away must not hold up images elsewhere."""
    if any(is_within(path, directory) for directory in directories):
        return True
    for directory in directories:
        with suppress(TimedOut):
            real = in_child(partial(os.path.realpath, directory), Deadline(RESOLVE_SECONDS), "resolving it")
            if is_within(path, real):
                return True
    return False


BACKEND = Trusted
