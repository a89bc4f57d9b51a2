"""What an overlay stands on, and what a backend must do to provide it.

The driver asks each backend in turn to `prepare` an image. Within that block it makes the overlay's
directory, whose name keeps the image from then on. It has the backend `mount` the overlay, gives the
container its name, and calls `finish`. Once that overlay is unmounted, the collector calls `collect`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from enroot_lifecycle.errors import Failure, TimedOut, explain
from enroot_lifecycle.images.file import ImageFile
from enroot_lifecycle.images.layer_list import LayerList
from enroot_lifecycle.light import Generic
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import JOB, NAME, Item, Record
from enroot_lifecycle.stack.binds import Binds
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import cover, entries, keys, overlay
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    S = TypeVar("S", ImageFile, LayerList)

ImageSource = ImageFile | LayerList


class Lacking(Failure):
    """Layers that the user must send first, by their places in the list. `kind` is that of their entries."""

    def __init__(self, kind: str, places: Sequence[int]) -> None:
        super().__init__("the store lacks some of its layers")
        self.kind, self.places = kind, places


class Entry(Value):
    """A read-only directory."""

    name: str  # letters and digits. It starts with its backend's name, unless the store holds it
    path: str = ""  # it has the files in `layout.TOP`. Empty if it has none to give before a mount


class Image(Value):
    entries: Sequence[Entry]  # the top one first, whose name stands for them all
    description: str  # for the log, after "overlay on"
    is_new: bool = False  # it has just taken room in the store
    # For `savings`: what a copy of it takes in space and in time, if that has been measured.
    size: int | None = None
    unpack_seconds: float | None = None
    is_shared: bool = True  # another user's containers could stand on it


class Order(Value):
    """For a container; or, with no name, only for its image to be ready."""

    account: Account
    record: Record  # of the job that asks
    name: str = ""  # in the data directory
    owner: str = JOB
    lasting: bool = False  # the image must outlive its file and the boot
    may_unpack: bool = True
    idle: bool = False  # it gets only the time that nobody else wants
    cpus: Sequence[int] = ()  # those of a job that waits for it
    on_progress: Callable[[int], None] | None = None  # in percent
    on_ready: Callable[[], None] | None = None  # called before the work that nobody need wait for

    def require_unpacking(self, image: str) -> None:
        if not self.may_unpack:
            raise Failure(
                f"{image} would need unpacking, and precreate.cold is false",
                "call `enroot-lifecycle ensure` in the job, or have the admin warm the image",
            )


class Source:
    """An order and its open image, with the store that the overlay goes into."""

    def __init__(self, node: Node, order: Order, file: ImageSource, deadline: Deadline) -> None:
        self.node, self.order, self.account = node, order, order.account
        self.file, self.deadline = file, deadline
        try:
            self.binds = Binds(node.settings.enroot.program, node.state.mounts)
            self.store = cover.open_store(node, self.binds)
            self.directory = self.store.directory(self.account.uid, create=True)
        except (OSError, Failure) as error:
            raise NoOverlay(explain(error).message) from None
        self.collector = Collector(node, self.store)
        self.notes: list[str] = []  # for the log

    @cached_property
    def keys(self) -> tuple[str | None, str]:
        """Of a file's entry that serves everybody, if it may have one, and of the user's own."""
        assert isinstance(self.file, ImageFile)
        return keys.shared_key(self.file), keys.own_key(self.file, self.account)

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

    def probe(self, owner: Account) -> None:
        """Raise NoOverlay unless an overlay on the owner's files works here, before any unpacking."""
        with self.new_overlay("probe", keep=False) as path:
            overlay.probe(path, self.account, owner)

    def use(self, entry: Item, what: str, is_new: bool) -> Image:
        """Note the use of a whole entry of the store, and give the image that it stands for."""
        store, name = self.store, str(entry.image)
        cover.note_checked(store, entry.path)
        entries.note_use(store, self.account.uid, entry, self.file.shown)
        top = Entry(name=name, path="" if entry.layers else entries.tree_of(entry.path))
        below = [Entry(name=each, path=entries.tree_of(store.entry(each))) for each in store.layers_of(name)]
        return Image(
            entries=[top, *below],
            description=f"{what}, {'unpacked into the store' if is_new else 'in the store'}",
            is_new=is_new,
            size=entry.size,
            unpack_seconds=entry.unpack_seconds,
        )

    def note_stored(self, image: Image) -> None:
        """For a container on the store's own entries."""
        self.node.journal.count(f"store_lookups {'miss' if image.is_new else 'hit'}")
        if self.order.owner == NAME:
            entry = self.store.entry(image.entries[0].name)
            entries.make_durable_soon(self.node.state, self.account.uid, entry)


class Backend(ABC, Generic["S"]):
    """One way to provide an image. To add one, see `backends/__init__.py`."""

    takes: type[S]

    def __init__(self, source: Source) -> None:
        assert isinstance(source.file, self.takes)
        self.source, self.node, self.account = source, source.node, source.account
        self.store, self.order, self.deadline = source.store, source.order, source.deadline
        self.file: S = source.file

    @abstractmethod
    def prepare(self) -> AbstractContextManager[Image | None]:
        """None if this way is not meant for the source. NoOverlay if it is, and another may yet work."""

    def mount(self, image: Image, path: str) -> None:
        """Mount the overlay whose directory is `path`. It must show the user's files in `layout.TOP`."""
        overlay.mount_on_trees(path, [each.path for each in image.entries if each.path], self.account)

    def finish(self, image: Image) -> None:
        """Work that the container need not wait for."""

    @staticmethod
    def collect(path: str) -> None:
        """Drop what was held for the overlay at `path`. It may be killed, and called again."""


class FileBackend(Backend[ImageFile]):
    """For a squashfs file."""

    takes = ImageFile

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.shared_key, self.own_key = source.keys
