"""The errors that people see: a cause, and a hint that says what to change."""

from __future__ import annotations


class Failure(Exception):
    """Something could not be done. Commands exit 1."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class BadInput(Failure):
    """A file, option or request is wrong. Commands exit 2."""


class TimedOut(Failure):
    """A deadline passed."""


def explain(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if isinstance(error.filename, str) else ""
        return Failure(where + error.strerror.lower())
    return Failure(f"internal error: {error!r}", "this is a bug in enroot-lifecycle; please report it")
