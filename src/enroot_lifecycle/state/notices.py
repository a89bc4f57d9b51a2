"""What processes tell each other for as long as they live, such as a claim on a disk."""

from __future__ import annotations

import os

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Notice:
    """It counts until the end of its `with` block, or of its process."""

    def __init__(self, state: State, board: str, deadline: Deadline) -> None:
        self.state, self.board, self.deadline, self.token = state, board, deadline, os.urandom(8).hex()

    def __enter__(self) -> Notice:
        self._lock = self.state.lock(locks.task(f"{self.board} {self.token}"), self.deadline)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__()

    def post(self, **facts: object) -> None:
        with self.state.lock(locks.edit(self.board), self.deadline):
            self.state.write_note(self.board, **posted(self.state, self.board) | {self.token: facts})


def posted(state: State, board: str) -> dict[str, dict[str, Any]]:
    """By their tokens, the earliest first."""
    notices = state.note(board).items()
    return {token: facts for token, facts in notices if state.is_locked(locks.task(f"{board} {token}"))}
