"""The one way to give a user an overlay on an open image, whoever asks."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.image import Image
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import IN_RAM
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy.facts import NAME, Record
from enroot_lifecycle.provision.share import Share
from enroot_lifecycle.provision.stock import Stock
from enroot_lifecycle.stack import pyxis, slurmd
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import entries, job_namespaces, named, overlay
from enroot_lifecycle.store.layout import LAZY, TRUSTED, root_of
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.value import Value


class Order(Value):
    account: Account
    record: Record  # of the job that asks
    name: str  # in the data directory
    owner: str
    may_unpack: bool = True


class Made(Value):
    strategy: str
    reason: str
    file: str = ""  # the image, as it was opened


def require_unpacking(order: Order, image: Image) -> None:
    if not order.may_unpack:
        raise Failure(
            f"{image.path} would need unpacking, and precreate.cold is false",
            "call `enroot-lifecycle ensure` in the job, or have the admin warm the image",
        )


def provide(node: Node, order: Order, image: Image, link: Callable[[str], None], deadline: Deadline) -> Made:
    """`link` gets the container's path, and gives it its name with the user's rights, or raises.

    A named container is mounted on its name instead, once `link` has agreed to that.
    """
    return _Provider(_stock(node, order.account, image, deadline), order, link).provide()


def make_ready(node: Node, account: Account, record: Record, image: Image, deadline: Deadline) -> str:
    """Do now what a first container of the image would have to wait for."""
    from enroot_lifecycle.provision.mounted import Mounted

    stock = _stock(node, account, image, deadline)
    with suppress(Failure):
        if stock.shared_key and (mounted := Mounted(stock, record)).is_trusted():
            mounted.probe()
            return "trusted"
    with stock.entry(record.run) as entry:
        pass
    stock.trim()
    if not os.path.isdir(entry.path):
        raise Failure(
            f"{image.shown} does not fit in the store's budget", "have the admin raise store.budget"
        )
    return "unpacked" if stock.unpacked else "in the store"


def _stock(node: Node, account: Account, image: Image, deadline: Deadline) -> Stock:
    if node.settings.precreate.strategy == "extract":
        raise NoOverlay("precreate.strategy asks for plain directories")
    return Stock(node, account, image, deadline)


class _Provider:
    def __init__(self, stock: Stock, order: Order, link: Callable[[str], None]) -> None:
        self.stock, self.order, self.link = stock, order, link
        self.node, self.image, self.account = stock.node, stock.image, order.account
        self.share = Share(self.node, stock.store, self.account.uid, order.owner)
        stock.before_unpacking = self._before_unpacking
        assert order.record.data
        self.data = order.record.data
        spelled = self.account.expand(self.node.settings.paths.data)
        self.place = overlay.place_of(spelled, self.data, order.name, self.node.state.mounts)

    def provide(self) -> Made:
        stock = self.stock
        if why := self._why_plain():
            raise NoOverlay(why)
        # A named container must not stand on a file that may vanish.
        if self.order.owner != NAME and stock.shared_key and (made := self._from_file()):
            return made
        try:
            self._from_store()
        finally:
            if stock.unpacked:
                stock.trim()
        self.node.journal.count(f"store_lookups {'miss' if stock.unpacked else 'hit'}")
        how = "unpacked into the store" if stock.unpacked else "in the store"
        return Made(
            strategy="store", reason="; ".join([f"overlay on {self.image.shown}, {how}", *stock.notes])
        )

    def _why_plain(self) -> str | None:
        """Why an overlay would be worse than what stock gives."""
        node, store, mounts = self.node, self.stock.store, self.node.state.mounts
        in_jobs_scope = node.settings.pyxis.container_scope == "job" or (
            pyxis.own_form_job(self.order.name, "job") and not pyxis.own_form_job(self.order.name, "global")
        )
        if in_jobs_scope and not slurmd.epilog_finds_wrapper():
            return "Pyxis's epilog cannot reach the wrapper, and enroot may fail to remove an overlay"
        # Such as a ZFS dataset or a Btrfs subvolume for each user.
        with suppress(OSError, Failure), open_directory(self.data) as data:
            if not in_home(template := node.settings.paths.data) and data.status.st_dev not in (
                os.stat(fixed_part(template)).st_dev,
                os.stat(store.top).st_dev,
            ):
                return f"{self.data} has a file system of its own, whose limit an overlay would escape"
        if self.order.owner != NAME:
            return None
        if store.in_ram and mounts.covering(self.data).kind not in IN_RAM:
            return "a named container outlives a reboot, and the store is in RAM"
        return named.harm_of_a_mount(node, self.stock.binds, self.account, self.data)

    def _before_unpacking(self) -> None:
        require_unpacking(self.order, self.image)
        # An image's files take no less than the image does.
        self.share.require(self.image.size)

    def _lay_out(self, building: ExitStack, entry: str) -> str:
        order = self.order
        directory = self.stock.store.directory(self.account.uid)
        path = overlay.new_path(directory, order.record.run, entry, order.owner)
        building.enter_context(self.stock.building(path))
        facts = {"name": order.name, "data": self.data, "place": self.place, "source": self.image.path}
        facts["disk"] = self.node.state.mounts.covering(self.data).point
        with self.share.taking(entry, self.stock.deadline):
            overlay.lay_out(
                path, self.account, owner=order.owner, job=order.record.run.job, entry=entry, **facts
            )
        return path

    def _open_up(self, path: str) -> str:
        target = overlay.arrange(path, self.place, self.account)
        job_namespaces.show(self.node, self.account.uid, root_of(path))
        return target

    def _from_store(self) -> None:
        with ExitStack() as building:
            with self.stock.entry(self.order.record.run) as entry:
                assert entry.image
                path = self._lay_out(building, entry.image)
            overlay.mount_on_tree(path, f"{entry.path}/private/tree", self.account)
            self.link(self._open_up(path))
            if self.order.owner == NAME:
                self._mount_on_name(path)
        if self.order.owner == NAME:
            entries.make_durable_soon(self.node.state, self.account.uid, entry)

    def _mount_on_name(self, path: str) -> None:
        deadline = self.stock.deadline
        with self.node.state.lock_user(self.account.uid, deadline), open_directory(self.data) as data:
            named.Names(self.node, self.account, data.fd, deadline).publish(path, self.place)

    def _from_file(self) -> Made | None:
        stock, settings = self.stock, self.node.settings
        rules, is_lazy = settings.precreate, settings.precreate.first_use == "lazy"
        if not (is_lazy or rules.trusted_image_dirs or rules.trusted_owners or settings.images.shared):
            return None
        from enroot_lifecycle.provision.mounted import Mounted

        mounted = Mounted(stock, self.order.record)
        ways: list[tuple[str, Callable[[], bool], str]] = [
            (TRUSTED, mounted.is_trusted, "the trusted image {}"),
            (LAZY, lambda: is_lazy and not stock.has_entry(), "{}, read through FUSE"),
        ]
        for way, applies, what in ways:
            linking = False
            try:
                if not applies():
                    continue
                with ExitStack() as building:
                    mounted.mount(way, path := self._lay_out(building, mounted.entry_name(way)))
                    target, linking = self._open_up(path), True
                    self.link(target)
            except Failure as error:
                if linking:
                    raise
                stock.notes.append(f"not mounted as a {way} image: {error.message}")
                continue
            mounted.lease()
            mounted.note_use(way)
            return Made(
                strategy=way, reason="; ".join([f"overlay on {what.format(self.image.shown)}", *stock.notes])
            )
        return None
