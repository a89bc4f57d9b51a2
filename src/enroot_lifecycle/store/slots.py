"""Bounds the unpackings and imports that run outside any job, each of which has limits of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.locks import Lock
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.text import digest

OF_A_USER, OF_THE_NODE = 4, 16
# Those that get only idle time may take an hour, so they have slots of their own.
IDLE = 2
LAYERS = 32


@contextmanager
def take(state: State, uid: int, what: str, deadline: Deadline) -> Iterator[None]:
    with of_user(state, uid, what, deadline), of_node(state, deadline):
        yield


@contextmanager
def of_user(state: State, uid: int, what: str, deadline: Deadline, idle: bool = False) -> Iterator[None]:
    """Requests for one thing wait for each other anyway, so between them they hold one slot."""
    if idle:
        with state.lock(idle_slot(uid), deadline):
            yield
        return
    waiting_for = f"one of the {OF_A_USER} slots of uid {uid} to unpack or import"
    with (
        state.lock(locks.slots(f"{uid} for {digest(what, 16)}", 1)[0], deadline),
        state.lock_any(locks.slots(str(uid), OF_A_USER), deadline, waiting_for),
    ):
        yield


def for_a_layer(state: State, uid: int, deadline: Deadline) -> Lock:
    """The job that sends a layer sets the pace, so it takes no slot of the node's."""
    return state.lock_any(locks.slots(f"{uid} layer", LAYERS), deadline, f"a slot of uid {uid} for a layer")


def of_node(state: State, deadline: Deadline, idle: bool = False) -> Lock:
    names = locks.slots("idle", IDLE) if idle else locks.slots("node", OF_THE_NODE)
    return state.lock_any(names, Deadline(0) if idle else deadline, "a slot on the node to unpack or import")


def idle_slot(uid: int) -> str:
    return locks.slots(f"{uid} idle", 1)[0]
