"""Puts an image into the store ahead of the jobs that will use it."""

import time
from collections.abc import Callable

from enroot_lifecycle.config.template import is_within
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.cache import NotCached
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import uptime_us
from enroot_lifecycle.policy.facts import Record, Run
from enroot_lifecycle.provision import directories, driver
from enroot_lifecycle.stack import reference
from enroot_lifecycle.state.node import Node, keeps_no_idle_entry
from enroot_lifecycle.store import waiting
from enroot_lifecycle.store.backend import Order

WARM_SECONDS = 4 * 3600
NAME_THEM = "name the users with --user"


def require_lasting_store(node: Node) -> None:
    settings = node.settings
    if settings.precreate.strategy == "extract" or (
        settings.pyxis.container_scope == "job" and not settings.enroot.wrapper
    ):
        raise Failure(
            "with these settings, no job on this node would use the store",
            'it needs a precreate.strategy other than "extract", and under container_scope=job the wrapper',
        )
    if keeps_no_idle_entry(settings):
        raise Failure(
            "the store is in RAM and has no budget, so it keeps no unused image",
            "set store.budget, or put paths.store on a disk",
        )


def warm(node: Node, image: str, account: Account, for_all: bool, on_progress: Callable[[int], None]) -> bool:
    """Open the image with the account's rights. False if it was in the store already."""
    began, deadline = time.monotonic(), waiting.patiently(WARM_SECONDS)
    record = Record(run=Run(job=0, boot=node.boot, started=uptime_us()), uid=account.uid)
    order = Order(account=account, record=record, lasting=True, on_progress=on_progress)
    is_file, shared = reference.is_file(image), node.settings.images.shared
    if for_all and not (is_file or shared):
        raise Failure(f"each user has their own copy of {reference.parse(image)}", NAME_THEM)
    # The user may never have had a job on this node.
    for key in () if is_file else directories.wanted(node.settings.paths):
        directories.make(key, node.settings.paths, account, deadline)
    shown = reference.identity(image)
    hint = f"put it in the site's cache with `pull --shared`, or {NAME_THEM}"
    try:
        made = driver.provide(node, order, image, lambda _: None, deadline, "step", may_import=not for_all)
    except NotCached:
        raise Failure(f"{shown}: it is not in the cache, and warm may not import", hint) from None
    if made.unpacked:
        reason = "; ".join(["warmed into the store", *made.notes])
        node.journal.log(account.uid, None, "made", shown, reason, time.monotonic() - began)
    if for_all and not (is_file or is_within(made.file, str(shared))):
        raise Failure(f"{shown} is in root's own cache, which no user's job reads", hint)
    if for_all and not made.shared:
        raise Failure(f"this node cannot share an entry of {image} between users", NAME_THEM)
    return made.unpacked
