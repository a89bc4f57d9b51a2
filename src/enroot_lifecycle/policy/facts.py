"""The plain facts that the policy is given, and the decisions that it returns."""

from __future__ import annotations

from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

# Who an overlay belongs to. A job's and a step's go with the job; a name's lives as long as that name.
JOB, STEP, NAME = "job", "step", "name"
EXTRACT, FOUND = "extract", "found"


def key_of(entry: str) -> str:
    """The image that an entry of the store is a copy of."""
    return entry.partition("-")[0]


class Run(Value):
    """One run of a job on this node. Ids recur and requeued jobs keep theirs, so an id is not enough."""

    job: int
    boot: str
    started: int  # microseconds since boot

    @property
    def name(self) -> str:
        return f"{self.job}.{self.boot}.{self.started}"


class Record(Value):
    run: Run
    uid: int
    live: bool = True
    foreign: bool = False  # of a format that this release does not know
    preparing: bool = False  # its prolog is still at work
    gid: int | None = None
    leader: int | None = None
    restarts: int | None = None
    overtook: bool = False  # it began before the epilog of the job's earlier run had come
    data: str | None = None
    before: Mapping[str, float | None] | None = None  # each container's last start; None if unknown
    made: Sequence[str] = ()
    ended: int | None = None  # microseconds since boot
    left: Sequence[str] | None = None  # the containers that were the job's when it ended


class Made(Value):
    """How a container came to be."""

    strategy: str  # a backend's name, EXTRACT or FOUND
    reason: str
    notes: Sequence[str] = ()  # the end of the reason: what went otherwise than usual
    unpacked: bool = False  # into the store, just now
    image_bytes: int | None = None  # of the image's files, if they have been unpacked here
    first_use_seconds: float | None = None  # what that took
    origin: str = ""  # the image of a container that was there already
    made_at: float | None = None  # when that one was made
    shared: bool = False  # its entry serves every user
    file: str = ""  # the image, as it was opened
    warning: str = ""


class Tie(Value):
    """What ties a named container's overlay to the empty directory that it is mounted on."""

    inode: int  # 0 if its name has only ever been a link
    made: int  # that directory's mtime, in nanoseconds
    mark: int  # the number that a keep's mark bears
    place: str  # of the container, within the overlay


class Item(Value):
    """Something on disk.

    In users' directories: container, import (Pyxis's temporary squashfs), layer (of enroot's cache),
    pulled (in the image cache), note (what a step did without the service), other.
    In the store: image, overlay. In both: staging, trash.
    """

    kind: str
    uid: int
    directory: str
    name: str
    inode: int = 0
    device: int = 0
    changed: float = 0
    used: float | None = None
    size: int | None = None
    inodes: int | None = None
    in_store: bool = False
    shown_in: str = ""  # its directory as people know it, if we reach that by another path
    in_ram: bool = False
    busy: str = ""  # why it cannot go now, whatever the policy says
    broken: str = ""  # why it is of no use to anyone
    lossy: bool = False  # an entry of the store that has lost files
    foreign: bool = False  # an overlay of a format that this release does not know
    owner: str | None = None  # of an overlay, or of a name that leads to one
    run: Run | None = None  # likewise, unless its owner is a name
    home: str | None = None  # the data directory in which an overlay has its name
    disk: str | None = None  # the mount point that held that directory
    moved: bool = False  # its owner has renamed that directory, so it is no data directory any more
    tie: Tie | None = None
    place: str = ""  # where a name leads within its overlay
    link: str | None = None  # where it leads, if it is a link to an overlay
    mounted: bool = False  # its overlay is mounted on it
    mark: int = 0  # the number that a keep's mark must bear
    label: str | None = None  # the container that an overlay was made for
    users: Mapping[int, float] = {}  # when each last used an image
    target: str | None = None  # the root of an overlay, also for its names; or where a link leads
    image: str | None = None  # the entry of the store that an image is, or that an overlay stands on
    layers: Mapping[str, int] = {}  # the entries that a registry's image consists of, with their sizes
    shared: int = 0  # the bytes of those that another image has too
    source: str | None = None  # the file that an image was unpacked from
    unpack_seconds: float | None = None  # what it took to make an image's entry
    ensured: int | None = None  # the job that the user made it for, with `ensure`
    kept: float | None = None  # when its owner last asked to keep it

    @property
    def path(self) -> str:
        return f"{self.directory}/{self.name}"

    @property
    def shown_path(self) -> str:
        return f"{self.shown_in or self.directory}/{self.name}"

    @property
    def last_use(self) -> float:
        return self.changed if self.used is None else self.used


class Inventory(Value):
    """All that one user has on the node."""

    uid: int
    records: Sequence[Record]
    items: Sequence[Item]
    problems: Sequence[str] = ()  # what could not be listed
    listed: Collection[str] = ()  # the data directories that could


class Situation(Value):
    now: float
    uptime: int
    boot: str
    disabled: bool = False
    confirmed: float = 0  # when a sweep last saw a record for every live job
    given_up: Collection[str] = ()  # the overlays whose containers their owner has just removed
    unwanted: str | None = None  # the path of the container that `remove` was asked to remove
    asking_job: int | None = None  # the job that `remove` runs in
    # The rest is the sweeper's alone.
    slurm: Mapping[int, int | None] | None = None  # the jobs here at `uptime`, with their owners
    stepping: Collection[int] = ()  # the jobs that have a step here
    importing: Collection[int] = ()  # the users who are running `enroot import`
    unreadable: Collection[int] = ()  # the users whose processes an earlier look could not read
    unknown_owners: Collection[int] = ()
    unread_requests: Collection[int] = ()  # the users who may have asked, from a login node, for a keep
    deleted_owner: int | None = None
    clock_step: float = 0  # how far the clock has lately jumped ahead


class Decision(Value):
    item: Item
    remove: bool
    reason: str
    job: int | None = None
    scope: str | None = None  # of a container: "job" or "named"
    held: bool = False  # its time has come, but something stands in the way
    spare: bool = False  # it may go early, to make room
    past_share: float = float("inf")  # by how many bytes it passes its users' shares of the store, at least
    due: float | None = None  # when it will go unless it is used
    waits_for: Collection[int] = ()  # the jobs that must end before it can go
    observed: bool = False  # it would go, but for observe mode
    keepable: bool = False  # a container that no job owns for certain, so its owner has a say
    kept_until: float | None = None  # when its owner's `keep` runs out

    def keep(self, reason: str) -> Decision:
        return self.replace(remove=False, spare=False, held=self.remove, reason=reason)
