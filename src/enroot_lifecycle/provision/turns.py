"""Bounds the unpackings and imports that run outside any job, each of which has limits of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.locks import wait_for
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.text import digest

OF_A_USER, OF_THE_NODE = 4, 16
# Those that get only idle time may take an hour, so they have turns of their own, and wait for none.
IDLE = 2


@contextmanager
def turn(state: State, uid: int, what: str, deadline: Deadline) -> Iterator[None]:
    with users_turn(state, uid, what, deadline), nodes_turn(state, deadline):
        yield


@contextmanager
def users_turn(state: State, uid: int, what: str, deadline: Deadline) -> Iterator[None]:
    """Requests for one thing wait for each other anyway, so between them they hold one turn."""
    with (
        state.lock(f"turn {uid} for {digest(what, 16)}", deadline),
        _any_of(state, f"turn {uid}", OF_A_USER, deadline, f"one of the {OF_A_USER} turns of uid {uid}"),
    ):
        yield


@contextmanager
def nodes_turn(state: State, deadline: Deadline, idle: bool = False) -> Iterator[None]:
    name, count = ("idle turn", IDLE) if idle else ("turn", OF_THE_NODE)
    with _any_of(state, f"node {name}", count, Deadline(0) if idle else deadline, "a turn on the node"):
        yield


def _any_of(state: State, name: str, count: int, deadline: Deadline, what: str) -> ExitStack:
    held = ExitStack()

    def take_one() -> None:
        for number in range(count):
            with suppress(TimedOut):
                held.enter_context(state.lock(f"{name} {number}", Deadline(0)))
                return
        raise BlockingIOError

    wait_for(take_one, deadline, f"{what} to unpack or import")
    return held
