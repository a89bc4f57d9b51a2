"""Where a user gets a layer as the registry sends it: straight from there, or by way of a shared cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import leases
from enroot_lifecycle.images.cache import Cache, Lease
from enroot_lifecycle.images.cache_layout import blob_key, digest_of
from enroot_lifecycle.images.layer_list import BadLayer
from enroot_lifecycle.images.oci import Repository
from enroot_lifecycle.images.registry import Registry
from enroot_lifecycle.linux import pipes
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.removal import clear
from enroot_lifecycle.stack.reference import Reference
from enroot_lifecycle.state.node import keeps_no_idle_entry
from enroot_lifecycle.text import is_number

# Reads a stream to its end, and yields how many bytes it has read each time.
Take = Callable[[IO[bytes]], Iterator[int]]


class Blobs:
    def __init__(
        self, settings: Settings, cache: Cache, registry: Registry, reference: Reference, listed_in: str
    ) -> None:
        """`listed_in` is the path of the image's list in the cache."""
        self.cache, self.registry, self.reference = cache, registry, reference
        self._version = digest_of(listed_in) or reference.version
        self.downloaded: dict[str, int] = {}  # how many bytes so far, by digest
        # On the node's own disk, a copy would only double what a lasting store holds.
        is_shared = not MountTable().is_local(os.path.realpath(cache.directory))
        self.keeps_them = is_shared or keeps_no_idle_entry(settings)

    @property
    def repository(self) -> Repository:
        return self.registry.repository(self.reference.replace(version=self._version))

    def connections(self) -> int:
        limit = self.repository.settings.get("ENROOT_MAX_CONNECTIONS", "")
        return max(1, int(limit)) if is_number(limit) else 1

    def call_off(self) -> None:
        self.repository.call_off()

    def file(self, digest: str) -> str:
        """Where the cache has it, if it does."""
        return self.cache.own.file(blob_key(digest))

    def keep(self, digest: str, lease: Lease, arrived: str | None = None) -> None:
        """In the cache. It is downloaded, unless another host has sent it as the file `arrived`."""
        fill = (lambda path, _: os.rename(arrived, path)) if arrived else partial(self._fill, digest)
        source = f"a layer of {self.reference}"
        self.cache.own.add(blob_key(digest), fill, source, lease, self.registry.deadline, self._go_on)

    def end_lease(self, digest: str, lease: Lease, drop: bool = False) -> None:
        leases.end(entry := self.cache.own.entry(blob_key(digest)), lease)
        if drop:
            self.cache.own.evict(entry)

    @contextmanager
    def opened(self, digest: str) -> Iterator[Callable[[Take], object]]:
        """Yields what hands the layer's bytes over. With a shared cache, they are in it by then."""
        if not (self.keeps_them or os.path.exists(self.file(digest))):
            yield partial(self._download, digest)
            return
        lease = Lease(holder=os.urandom(8).hex(), seconds=self.registry.deadline.left())
        try:
            self.keep(digest, lease)
            with open(self.file(digest), "rb") as file:
                yield lambda take: sum(take(file))
        finally:
            self.end_lease(digest, lease)

    def drop_if_damaged(self, digest: str) -> bool:
        """Whether the fault lay with the cache's copy. A sound one stays, or each node would download it."""
        hasher = hashlib.sha256()
        with suppress(FileNotFoundError), open(self.file(digest), "rb") as file:
            while chunk := file.read(pipes.BYTES):
                hasher.update(chunk)
            if f"sha256:{hasher.hexdigest()}" != digest:
                clear(self.cache.own.entry(blob_key(digest)))
                return True
        return False

    def _go_on(self, _: str) -> None:
        if self.repository.called_off:
            raise Failure("another layer has failed")

    def _download(self, digest: str, take: Take) -> None:
        def counted(stream: IO[bytes]) -> Iterator[int]:
            for count in take(stream):
                self.downloaded[digest] = self.downloaded.get(digest, 0) + count
                yield count

        self.repository.download(digest, counted)

    def _fill(self, digest: str, path: str, beat: Callable[[], None]) -> None:
        hasher = hashlib.sha256()

        def write(stream: IO[bytes]) -> Iterator[int]:
            while chunk := stream.read(pipes.BYTES):
                hasher.update(chunk)
                beat()
                yield file.write(chunk)

        with open(path, "wb") as file:
            self._download(digest, write)
        if f"sha256:{hasher.hexdigest()}" != digest:
            raise BadLayer(
                f"what the registry sent for the layer {digest} has another hash", "push the image again"
            )
