"""The last fall-back: a plain directory, unpacked as its user within the limits of work outside a job."""

from __future__ import annotations

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.images import extract
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.space import Amount, space_at
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import slots, waiting
from enroot_lifecycle.store.backend import Order
from enroot_lifecycle.store.claims import SpaceClaim


def make(node: Node, order: Order, file: ImageFile, deadline: Deadline) -> bool:
    """False if somebody else made it first."""
    order.require_unpacking(file.path)
    account, limits = order.account, limits_of(node.settings, len(order.cpus))
    with (
        slots.take(node.state, account.uid, order.name, deadline),
        open_directory(directory := str(order.record.data)) as data,
        SpaceClaim(node, account.uid, file.path, directory, deadline) as claim,
    ):
        claim.expect(file.size)
        claim.on_progress = lambda _: waiting.note_progress()
        claim.make(Amount())
        return as_user(
            account,
            lambda: extract.extract(file, order.name, limits.cpus, deadline, None, claim.ask),
            deadline,
            f"unpacking {file.path}",
            inside=data.fd,
            keep=[file.fd, claim.answers],
            on_progress=claim.hear,
            limits=limits.writing(space_at(data.fd).capacity, data.fd),
        )
