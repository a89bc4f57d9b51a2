"""Takes a file that another host has sent into a user's cache.

It goes in as an import does, so the cache gives it the same key, links, lock and budget.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from enroot_lifecycle.images.cache_layout import FILE, IMPORT, STAGED
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.images.room import require_room
from enroot_lifecycle.linux.removal import clear
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.text import digest


class Absent(Exception):
    """The cache lacks the image, and no file has come."""


class Delivery(Registry):
    """Answers for the registry, with what that told the sender."""

    def __init__(self, registry: Registry, digest: str | None, confirmed: float, file: str | None) -> None:
        super().__init__(registry.enroot, registry.rules, registry.deadline)
        self._digest, self._confirmed, self._file = digest, confirmed, file

    def answered_at(self) -> float:
        return self._confirmed

    def digest(self, uri: str, patient: bool, lists: dict[str, str] | None = None) -> str:
        if not self._digest:
            raise Absent
        return self._digest

    def fetch(self, uri: str, file: str, beat: Callable[[], None], patient: bool = True) -> None:
        if not self._file:
            raise Absent
        os.rename(self._file, file)

    def list_layers(self, uri: str, source: str, file: str, beat: Callable[[], None], patient: bool) -> None:
        self.fetch(uri, file, beat)


def reference_for(path: str, version: str) -> str:
    """The name in the cache of a file that came from no registry, by which people can still tell it."""
    name = "-".join(re.findall(r"[a-z0-9]+", os.path.basename(path).lower())) or "file"
    return f"{STAGED}{name}@sha256:{digest(f'{path} {version}', 64)}"


def landing_file(cache: str, token: str) -> str:
    """It is named as an import is, so that one that a killed node leaves goes the same way."""
    return f"{cache}/{IMPORT}delivery-{token}/{FILE}"


@contextmanager
def landing(cache: str, token: str, size: int) -> Iterator[str | None]:
    """Where the file may be written, and others beside it. Of the nodes that share a cache, one gets it."""
    directory = os.path.dirname(file := landing_file(cache, token))
    try:
        os.mkdir(directory, 0o700)
    except FileExistsError:
        yield None
        return
    try:
        require_room("a copy of the image", Amount(size=size), directory)
        yield file
    finally:
        clear(directory)
