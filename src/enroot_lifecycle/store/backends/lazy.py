"""Lazy images, which squashfuse_ll reads without privilege, for a first use that waits for no unpacking."""

from __future__ import annotations

from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import overlay
from enroot_lifecycle.store.backend import Entry, Image
from enroot_lifecycle.store.backends.mounted import Mounted
from enroot_lifecycle.store.backends.store import Unpacked


class Lazy(Mounted):
    def image(self) -> Image | None:
        wanted = self.node.settings.precreate.first_use == "lazy" and self.order.name
        if not wanted or Unpacked(self.source).has_entry():
            return None
        entry = Entry(name=f"lazy{self.own_key}")
        return Image(entries=[entry], description=f"{self.file.shown}, read through FUSE")

    def mount_overlay(self, image: Image, path: str) -> None:
        from enroot_lifecycle.config.limits import limits_of
        from enroot_lifecycle.store import fuse

        with self.node.state.lock(locks.image(f"lazy{self.account.uid}"), self.soon):
            fuse.mount(self.file, path, self.account, limits_of(self.node.settings), self.soon)
        in_child(lambda: overlay.mount_on_image(path, self.account), self.soon, "reading it")

    @staticmethod
    def collect(path: str) -> None:
        from enroot_lifecycle.store import fuse

        fuse.leave(path)


BACKEND = Lazy
