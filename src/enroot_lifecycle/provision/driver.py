"""The one way to a container, for the prolog, the service, `ensure`, `warm` and `stage`.

It holds the only list of fall-backs: an overlay from each backend in turn, and then a plain directory.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import IN_RAM
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.policy.facts import EXTRACT, FOUND, NAME, Made
from enroot_lifecycle.stack import pyxis, reference, slurmd
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import backends, job_namespaces, named, overlay, share
from enroot_lifecycle.store.backend import Image, ImageSource, Order, Source
from enroot_lifecycle.store.collector import TIDY_SECONDS
from enroot_lifecycle.store.keys import opened_as
from enroot_lifecycle.store.layout import root_of
from enroot_lifecycle.store.overlay import NoOverlay

# Gets the container's path, and gives it its name with the user's rights, or raises. A named container is
# mounted on its name instead, once this has agreed.
Publish = Callable[[str], None]


def provide(
    node: Node, order: Order, image: str, publish: Publish, deadline: Deadline, by: str, may_import: bool
) -> Made:
    """From a path or a reference. A registry's image comes as layers, or else as an imported file."""
    if reference.is_file(image):
        with opened_as(order.account, image, deadline) as file:
            return make(node, order, file, publish, deadline, by).replace(file=image)
    from enroot_lifecycle.provision.pull import Pull

    notes: list[str] = []
    # Layers come in through the service.
    may_be_layers = by != "prolog" and node.settings.precreate.strategy != EXTRACT
    for layers in (True, False) if may_be_layers else (False,):
        pull = Pull(node, order, image, deadline, may_import, layers)
        try:
            with pull.fetched() as file:
                made = pull.sending(file, lambda: make(node, order, file, publish, deadline, by))
            break
        except (OSError, Failure) as error:
            if not pull.may_fall_back(error):
                raise
            notes.append(f"not pulled as layers: {explain(error).message}")
    reason = "; ".join([made.reason, f"{reference.identity(image)}: {pull.how}", *notes])
    return made.replace(reason=reason, file=pull.path, warning=pull.warning)


def make(node: Node, order: Order, file: ImageSource, publish: Publish, deadline: Deadline, by: str) -> Made:
    """`by` is "prolog", "service" or "step". A step unpacks for itself, so it gets NoOverlay instead.

    So does whoever brings layers, of which no plain directory can be made.
    For an order with no name, it does now what the image's first container would have to wait for.
    """
    if node.settings.precreate.strategy == EXTRACT:
        why = "precreate.strategy asks for plain directories"
    elif order.owner == NAME and by == "prolog":
        why = "the container outlives the job, so an overlay needs the service"
    elif os.geteuid():
        why = "only root can mount an overlay"
    else:
        try:
            return _overlay(Source(node, order, file, deadline), publish)
        except NoOverlay as error:
            if by == "step" or not isinstance(file, ImageFile):
                raise
            if node.settings.precreate.strategy == "overlay":
                hint = 'set precreate.strategy to "auto" to fall back on unpacking'
                raise Failure(error.message, hint) from None
            why = f"no overlay here: {error.message}"
    if by == "step" or not isinstance(file, ImageFile):
        raise NoOverlay(why)
    from enroot_lifecycle.provision import plain

    if not plain.make(node, order, file, deadline):
        return Made(strategy=FOUND, reason="another job unpacked it meanwhile")
    return Made(strategy=EXTRACT, reason=f"unpacked {file.path} with the extract strategy; {why}")


def _overlay(source: Source, publish: Publish) -> Made:
    if source.order.name and (harm := _harm_of_an_overlay(source)):
        raise NoOverlay(harm)
    passed: tuple[str, NoOverlay] | None = None
    for name in (each for each in backends.NAMES if isinstance(source.file, backends.load(each).takes)):
        if passed:
            source.notes.append(f"not mounted as a {passed[0]} image: {passed[1].message}")
        attempt, passed = _Attempt(source, name, publish), None
        try:
            if made := attempt.run():
                return made
        except NoOverlay as error:
            # A caller that has been offered one container cannot be offered another.
            if attempt.offered:
                raise
            passed = name, error
    raise passed[1] if passed else NoOverlay("no backend takes this image")


def _harm_of_an_overlay(source: Source) -> str | None:
    """Why it would be worse than what stock gives."""
    node, order, store, data = source.node, source.order, source.store, str(source.order.record.data)
    in_jobs_scope = node.settings.pyxis.container_scope == "job" or (
        pyxis.own_form_job(order.name, "job") and not pyxis.own_form_job(order.name, "global")
    )
    if in_jobs_scope and not slurmd.epilog_finds_wrapper():
        return "Pyxis's epilog cannot reach the wrapper, and enroot may fail to remove an overlay"
    # Such as a ZFS dataset or a Btrfs subvolume for each user.
    with suppress(OSError, Failure), open_directory(data) as opened:
        if not in_home(template := node.settings.paths.data) and opened.status.st_dev not in (
            os.stat(fixed_part(template)).st_dev,
            os.stat(store.top).st_dev,
        ):
            return f"{data} has a file system of its own, whose limit an overlay would escape"
    if order.owner != NAME:
        return None
    if store.in_ram and node.state.mounts.covering(data).kind not in IN_RAM:
        return "a named container outlives a reboot, and the store is in RAM"
    return named.harm_of_a_mount(node, source.binds, source.account, data)


class _Attempt:
    """With one backend. For an order with no name, the overlay is only tried."""

    def __init__(self, source: Source, backend: str, publish: Publish) -> None:
        self.source, self.node, self.order, self.account = source, source.node, source.order, source.account
        self.strategy, self.backend, self.publish = backend, backends.load(backend)(source), publish
        self.offered = False

    def run(self) -> Made | None:
        source, image = self.source, None
        try:
            with ExitStack() as building:
                with self.backend.prepare() as image:
                    if not image:
                        return None
                    entry = image.entries[0].name
                    path = building.enter_context(source.new_overlay(entry, keep=bool(self.order.name)))
                    self._lay_out(path, entry)
                self.backend.mount(image, path)
                if self.order.name:
                    self._publish(path)
            if self.order.name:
                self.backend.finish(image)
                if self.order.on_ready:
                    self.order.on_ready()
        finally:
            if image and image.is_new:
                source.collector.collect(Deadline(max(source.deadline.left(), TIDY_SECONDS)))
        self._require_kept(image)
        reason = "; ".join([f"overlay on {image.description}", *source.notes])
        return Made(
            strategy=self.strategy,
            reason=reason,
            notes=source.notes,
            unpacked=image.is_new,
            image_bytes=image.size,
            first_use_seconds=image.unpack_seconds,
            shared=image.is_shared,
        )

    def _place(self) -> str:
        spelled = self.account.expand(self.node.settings.paths.data)
        return overlay.place_of(spelled, str(self.order.record.data), self.order.name, self.node.state.mounts)

    def _lay_out(self, path: str, entry: str) -> None:
        order, data = self.order, str(self.order.record.data)
        if not order.name:
            return overlay.lay_out(path, self.account)
        facts = {"name": order.name, "data": data, "place": self._place(), "source": self.source.file.path}
        facts |= {"disk": self.node.state.mounts.covering(data).point, "owner": order.owner, "entry": entry}
        # It counts against the user's share from when its directory is made.
        with self.node.state.lock(locks.edit(f"share {self.account.uid}"), self.source.deadline):
            share.require(self.source, entry=entry)
            overlay.lay_out(path, self.account, job=order.record.run.job, **facts)

    def _publish(self, path: str) -> None:
        node, uid, deadline = self.node, self.account.uid, self.source.deadline
        target = overlay.arrange(path, place := self._place(), self.account)
        job_namespaces.show(node, uid, root_of(path))
        self.offered = True
        self.publish(target)
        if self.order.owner == NAME:
            with node.state.lock_user(uid, deadline), open_directory(str(self.order.record.data)) as data:
                named.Names(node, self.account, data.fd, deadline).publish(path, place)

    def _require_kept(self, image: Image) -> None:
        if not self.order.name and not all(os.path.isdir(each.path) for each in image.entries if each.path):
            hint = "have the admin raise store.budget"
            raise Failure(f"{self.source.file.shown} does not fit in the store's budget", hint)
