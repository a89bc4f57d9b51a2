"""Root's side of fetching a registry's image for a user. All of it runs in confined children of theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

# A user's child may be unable to read this Python, so it must find loaded all that it needs.
import enroot_lifecycle.images.manifest  # noqa: F401
from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images import fetch, layer_list
from enroot_lifecycle.images.blobs import Blobs
from enroot_lifecycle.images.cache import NotCached
from enroot_lifecycle.images.cache_layout import LIST
from enroot_lifecycle.images.layer_list import BadLayer, LayerList
from enroot_lifecycle.linux import children
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.provision.upload import ROUNDS, Upload
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.enroot import Denied, PassingFault
from enroot_lifecycle.state import fallbacks, locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import slots
from enroot_lifecycle.store.backend import ImageSource, Lacking, Order
from enroot_lifecycle.store.keys import OPEN_SECONDS, opened_as

T = TypeVar("T")


class Pull:
    def __init__(
        self, node: Node, order: Order, image: str, deadline: Deadline, may_import: bool, as_layers: bool
    ) -> None:
        self.node, self.account, self.image, self.deadline = node, order.account, image, deadline
        self.record, self.may_import, self.as_layers = order.record, may_import, as_layers
        self.path = self.how = self.warning = ""

    def may_fall_back(self, error: Exception) -> bool:
        """Whether an import by enroot could do better."""
        hopeless = BadLayer | Denied | NotCached | PassingFault | TimedOut
        return self.as_layers and not isinstance(error, hopeless) and not self.deadline.is_over()

    @contextmanager
    def fetched(self) -> Iterator[ImageSource]:
        account, deadline = self.account, self.deadline
        job = self.record.leader or self.record.run.job or None
        with ExitStack() as held:
            with slots.take(self.node.state, account.uid, self.image, deadline):
                leased = fetch.leased_for(
                    account, self.node.settings, self.image, job, deadline, self.may_import, self.as_layers
                )
                cached = held.enter_context(leased)
            self.path, self.how, self.warning = cached.path, cached.how, cached.warning
            self.as_layers = self.path.endswith(f"/{LIST}")
            if self.as_layers:
                soon = deadline.within(OPEN_SECONDS)
                facts = as_user(account, lambda: layer_list.at(self.path).as_dict(), soon, "reading its list")
                yield LayerList(**facts)
            else:
                yield held.enter_context(opened_as(account, self.path, deadline))

    def sending(self, file: ImageSource, make: Callable[[], T]) -> T:
        """Call `make`, and send the layers that it finds lacking."""
        for _ in range(ROUNDS):
            try:
                return make()
            except Lacking as lacking:
                assert isinstance(file, LayerList)
                if not self.may_import:
                    raise NotCached(
                        f"{file.shown}: its layers are not in the store, and the prolog may not import",
                        "run `pull` first",
                    ) from None
                self.how = self._send(file, lacking)
                if self.warning:
                    self.how += f"; warning: {self.warning}"
        return make()

    def _send(self, layers: LayerList, lacking: Lacking) -> str:
        node, job, deadline = self.node, self.record.run.job, self.deadline
        account, cache, registry = fetch.tools_of(self.account, node.settings, deadline)

        def send() -> str:
            blobs = Blobs(node.settings, cache, registry, reference.parse(self.image), layers.path)
            upload = Upload(layers, blobs, job, children.report)
            try:
                with fetch.naming(self.image):
                    upload.send(lacking.kind, lacking.places)
            except client.Unserved as why:
                raise Failure(str(why)) from None
            return upload.summary()

        def log(progress: str) -> None:
            image = reference.identity(self.image)
            node.journal.log(account.uid, job or None, fallbacks.PROGRESS, "an image", progress, image=image)

        doing, limits = f"fetching {layers.shown}", limits_of(node.settings)
        with (
            slots.take(node.state, account.uid, self.image, deadline),
            node.state.lock(locks.sending(account.uid), deadline, shared=True),
        ):
            return as_user(account, send, deadline, doing, on_progress=log, limits=limits)
