"""The backends. Each is a module here, whose `BACKEND` is a subclass of `store.backend.Backend`."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from enroot_lifecycle.store.backend import Backend

# In the order in which they are tried. The name is also the strategy in the log and the metrics.
NAMES = ("trusted", "lazy", "store", "layers")


def load(name: str) -> type[Backend[Any]]:
    backend: type[Backend[Any]] = import_module(f"{__name__}.{name}").BACKEND
    return backend


def outside_the_store(entry: str) -> str | None:
    """The backend of an entry that the store does not hold."""
    return next((name for name in NAMES if entry.startswith(name)), None)
