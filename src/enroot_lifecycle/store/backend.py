"""What an overlay stands on, and what a backend must do to provide it.

The driver asks each backend in turn to `prepare` an image. Within that block it makes the overlay's
directory, whose name keeps the image from then on. It has the backend `mount` the overlay, gives the
container its name, and calls `finish`. Once that overlay is unmounted, the collector calls `collect`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import JOB, Record
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, keys, overlay
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.layout import MOUNTS, Store
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.value import Value


class Entry(Value):
    """A read-only directory."""

    name: str  # letters and digits. It starts with its backend's name, unless the store holds it
    path: str = ""  # it has the files in `layout.TOP`. Empty if they are there only once they are mounted


class Image(Value):
    entries: Sequence[Entry]  # the top one first, whose name stands for them all
    description: str  # for the log, after "overlay on"
    is_new: bool = False  # it has just taken room in the store
    # For `savings`: what a copy of it takes in space and in time, if that has been measured.
    size: int | None = None
    unpack_seconds: float | None = None


class Order(Value):
    """For a container; or, with no name, only for its image to be ready."""

    account: Account
    record: Record  # of the job that asks
    name: str = ""  # in the data directory
    owner: str = JOB
    lasting: bool = False  # the image must outlive its file and the boot
    may_unpack: bool = True
    idle: bool = False  # it gets only the time that nobody else wants
    on_progress: Callable[[int], None] | None = None  # in percent

    def require_unpacking(self, file: ImageFile) -> None:
        if not self.may_unpack:
            raise Failure(
                f"{file.path} would need unpacking, and precreate.cold is false",
                "call `enroot-lifecycle ensure` in the job, or have the admin warm the image",
            )


class Source:
    """An order and its open image, with the store that the overlay goes into."""

    def __init__(self, node: Node, order: Order, file: ImageFile, deadline: Deadline) -> None:
        self.node, self.order, self.account = node, order, order.account
        self.file, self.deadline = file, deadline
        try:
            self.binds = Binds(node.settings.enroot.program, node.state.mounts)
            if source := self.binds.above(MOUNTS):
                raise Failure(f"enroot binds {source} without recursion, and overlays would lie below it")
            self.store = cover.keep_up(node, Store.make(node.settings.paths, node.state), self.binds)
            self.directory = self.store.directory(self.account.uid, create=True)
        except (OSError, Failure) as error:
            raise NoOverlay(explain(error).message) from None
        self.collector = Collector(node, self.store)
        self.shared_key, self.own_key = keys.shared_key(file), keys.own_key(file, self.account)
        self.notes: list[str] = []  # for the log

    @contextmanager
    def new_overlay(self, entry: str, keep: bool) -> Iterator[str]:
        """The path for one. Whatever fails in the block raises NoOverlay, and leaves nothing."""
        path = overlay.new_path(self.directory, self.order.record.run, entry, self.order.owner)
        with self.node.state.lock(locks.overlay(path), self.deadline):
            try:
                yield path
            except (OSError, Failure) as error:
                keep = False
                if isinstance(error, TimedOut) and self.deadline.is_over():
                    raise
                raise NoOverlay(explain(error).message) from None
            finally:
                if not keep:
                    self.collector.abandon(path)


class Backend(ABC):
    """One way to provide an image. To add one, see `backends/__init__.py`."""

    def __init__(self, source: Source) -> None:
        self.source, self.node, self.file, self.account = source, source.node, source.file, source.account

    @abstractmethod
    def prepare(self) -> AbstractContextManager[Image | None]:
        """None if this way is not meant for the source. NoOverlay if it is, and another may yet work."""

    def mount(self, image: Image, path: str) -> None:
        """Mount the overlay whose directory is `path`. It must show the user's files in `layout.TOP`."""
        overlay.mount_on_trees(path, [entry.path for entry in image.entries], self.account)

    def finish(self, image: Image) -> None:  # noqa: B027
        """Work that the container need not wait for."""

    @staticmethod  # noqa: B027
    def collect(path: str) -> None:
        """Drop what was held for the overlay at `path`. It may be killed, and called again."""
