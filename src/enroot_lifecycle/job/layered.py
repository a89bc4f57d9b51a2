"""Gets a registry's image to the service as layers, from inside a job."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import fetch, layer_list
from enroot_lifecycle.images.layer_list import BadLayer
from enroot_lifecycle.job.context import UserContext, leader_of
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.enroot import Denied, PassingFault
from enroot_lifecycle.state.fallbacks import PROGRESS

T = TypeVar("T")

# After these, an import would do no better.
FINAL = (BadLayer, Denied, PassingFault)


def with_image(context: UserContext, image: str, job: int, use: Callable[[int], T]) -> T:
    """`use` asks the service for something, with the open list of layers; or file, if a cache has one.

    Raises `client.Unserved` if an import by enroot may do better.
    """
    began, leader, told = time.monotonic(), leader_of(job), list[str]()

    def tell(how: str) -> None:
        told.append(how := f"{reference.parse(image)}: {how}")
        context.tell(how)
        log("fetched", how)

    def on_sent(summary: str) -> None:
        tell(f"{summary}; warning: {cached.warning}" if cached.warning else summary)

    try:
        cached = context.fetch(image, leader, layers=True)
        log = partial(context.log_fetch, leader, image=image, file=cached.path, began=began)
        with open(cached.path, "rb") as file:
            use_it = partial(use, file.fileno())
            result = sending(context, image, job, cached.path, use_it, partial(log, PROGRESS), on_sent)
    except FINAL:
        raise
    except (OSError, Failure) as error:
        raise client.Unserved(explain(error).message) from None
    if not told:
        tell(cached.how)
    return result


def sending(
    context: UserContext,
    image: str,
    job: int,
    path: str,
    use: Callable[[], T],
    on_progress: Callable[[str], None] = lambda _: None,
    on_sent: Callable[[str], None] = lambda _: None,
) -> T:
    """Call `use`, and send the layers that it finds lacking. `on_sent` gets an account of those."""
    try:
        return use()
    except client.Lacks as lacks:
        lacking = lacks
    # A warm step has no need of these.
    from enroot_lifecycle.images.blobs import Blobs
    from enroot_lifecycle.provision.upload import ROUNDS, Upload

    def tell(progress: str) -> None:
        context.registry.on_phase(progress)
        on_progress(progress)

    blobs = Blobs(context.settings, context.cache, context.registry, reference.parse(image), path)
    upload = Upload(layer_list.at(path), blobs, job, tell)
    for _ in range(ROUNDS):
        with fetch.naming(image):
            upload.send(lacking.kind, lacking.places)
        on_sent(upload.summary())
        try:
            return use()
        except client.Lacks as lacks:
            lacking = lacks
    raise client.Unserved("its layers were evicted as fast as they came")
