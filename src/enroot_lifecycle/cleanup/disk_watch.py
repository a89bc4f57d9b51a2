"""Watches the stores' disks for as long as a job could want the room that an idle entry takes.

It is a process of its own, so that it goes on while the service is down, and on a node that has none. The
hooks and the service start it, and it ends by itself.
"""

from __future__ import annotations

import os
import time

from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import children
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import locks, records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.store.layout import Store

LOCK = locks.task("disk watch")
EVICTION_SECONDS = 600
REVIEW_SECONDS = 2


def is_missed(node: Node, stores: list[Store]) -> bool:
    return not node.state.is_locked(LOCK) and _is_needed(node, stores)


def start_if_missed(node: Node, stores: list[Store]) -> None:
    if is_missed(node, stores):
        start(node)


def start(node: Node) -> None:
    children.detach(lambda: _run(Node(node.settings, Journal("service"), create=False)), [])


def _is_needed(node: Node, stores: list[Store]) -> bool:
    return (
        any(map(_has_idle_entries, stores))
        and any(records.live(node.state, uid, node.boot) for uid in node.state.users())
        and not is_disabled()
    )


def _has_idle_entries(store: Store) -> bool:
    return bool(names := store.entry_names()) and not store.pins().issuperset(names)


def _run(node: Node) -> None:
    os.chdir("/")
    edition, stores = _edition(), _stores(node)
    # The last look comes after the lock is gone, since whoever found it held has started no other watch.
    while _edition() == edition and _is_needed(node, stores):
        with node.state.lock(LOCK, Deadline(0)):
            while _edition() == edition and _is_needed(node, stores := _stores(node)):
                _watch(node, stores, Deadline(REVIEW_SECONDS))


def _stores(node: Node) -> list[Store]:
    return Store.find_all(node.settings.paths, node.state.mounts, node.state)


def _edition() -> list[int]:
    """It changes with the settings and with the package. The next watch then has the new ones."""
    return [os.stat(path).st_ctime_ns for path in (CLUSTER_FILE, __file__) if os.path.exists(path)]


def _watch(node: Node, stores: list[Store], until: Deadline) -> None:
    """A look is one statfs(2) for each disk. The less is free, the sooner the next one comes."""
    from contextlib import suppress

    from enroot_lifecycle.linux.space import Amount, space_at
    from enroot_lifecycle.policy import space
    from enroot_lifecycle.store.collector import Collector

    while until.left():
        pause = space.LONGEST_PAUSE
        for store in stores:
            if not space.below_margin(disk := space_at(store.top), Amount()):
                pause = min(pause, space.seconds_to_margin(disk))
                continue
            with suppress(OSError, Failure):
                fresh = Node(node.settings, node.journal, create=False)
                if Collector(fresh, store).collect(Deadline(EVICTION_SECONDS)):
                    pause = space.SHORTEST_PAUSE
                node.journal.save_counts()
        time.sleep(pause)
