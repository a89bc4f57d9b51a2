"""The errors that people see: a cause, and a hint that says what to change."""

from __future__ import annotations

_KINDS: dict[str, type[Failure]] = {}


class Failure(Exception):
    """Something could not be done. Commands exit 1."""

    def __init_subclass__(cls) -> None:
        _KINDS[f"{cls.__module__}.{cls.__name__}"] = cls

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    @property
    def with_hint(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message

    def pack(self) -> list[str]:
        """For another process, in which `unpack` gives it the same type."""
        return [
            self.message,
            self.hint,
            *(f"{kind.__module__}.{kind.__name__}" for kind in type(self).__mro__),
        ]

    @staticmethod
    def unpack(message: str, hint: str, *kinds: str) -> Failure:
        kind = next((_KINDS[name] for name in kinds if name in _KINDS), Failure)
        Failure.__init__(failure := kind.__new__(kind), message, hint)
        return failure


class BadInput(Failure):
    """A file, option or request is wrong. Commands exit 2."""


class TimedOut(Failure):
    """A deadline passed."""


def systems_reason(error: OSError) -> str:
    """Without the path, for a message that names another."""
    return (error.strerror or str(error)).lower()


def explain(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if isinstance(error.filename, str) else ""
        return Failure(where + systems_reason(error))
    return Failure(f"internal error: {error!r}", "this is a bug in enroot-lifecycle; please report it")
