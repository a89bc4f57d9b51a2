"""Makes and removes a job's containers on this node, as the user."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.cleanup.observe import Observer
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import squashfs
from enroot_lifecycle.images.extract import Unpacker, extract
from enroot_lifecycle.images.file import ImageFile, opened
from enroot_lifecycle.job import commands, layered
from enroot_lifecycle.job.context import UserContext, leader_of
from enroot_lifecycle.linux import removal
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import TRASH, Descriptor
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.linux.processes import Usage
from enroot_lifecycle.policy.facts import Inventory, Item
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.reference import absolute
from enroot_lifecycle.state import events, fallbacks, outcomes, records
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.state.outcomes import MADE, REFUSED, UNREADABLE, WAITING, Outcome
from enroot_lifecycle.state.records import ENSURED


class LabelTaken(Failure):
    """The name is that of another container than the one that was asked for."""


@contextmanager
def _inside(directory: str) -> Iterator[None]:
    with Descriptor(".", os.O_PATH) as back:
        try:
            os.chdir(directory)
            yield
        finally:
            os.chdir(back)


def unpack(
    image: ImageFile,
    data: str,
    directory: str,
    deadline: Deadline,
    mark: str | None = None,
    unpacker: Unpacker = squashfs.unpack,
) -> bool:
    """Once and atomically, however many callers race. False for all but the one that made it."""
    cpus = len(os.sched_getaffinity(0))
    with _inside(data):
        return extract(image, directory, cpus, deadline, mark, unpack=unpacker)


def is_same_image(one: str, other: str) -> bool:
    if reference.is_file(one) and reference.is_file(other):
        return os.path.realpath(one) == os.path.realpath(other)
    try:
        return reference.identity(one) == reference.identity(other)
    except Failure:
        return False


def _outcomes(context: UserContext, job: int) -> dict[str, Outcome]:
    with suppress(OSError, Failure):
        if context.managed:
            return outcomes.read(State(context.settings.paths.state, create=False), os.geteuid(), job)
    return {}


def await_requests(context: UserContext, job: int) -> dict[str, Outcome]:
    """What became of the job's requests. Those that the service took over and cannot make are made here."""
    if any(outcome.result == WAITING for outcome in _outcomes(context, job).values()):
        with suppress(client.Unserved):
            client.ask("wait", job)
    said = _outcomes(context, job)
    for name, outcome in said.items():
        if outcome.result == WAITING:
            try:
                if not os.path.isdir(path := context.container(name, job)):
                    _make(context, outcome.image, path, job, marked=False)
                said[name] = outcome.replace(result=MADE)
            except (OSError, Failure) as error:
                said[name] = outcome.replace(result=REFUSED, message=explain(error).message)
    return said


def ensure(context: UserContext, image: str, label: str | None, job: int, name_id: int | None = None) -> str:
    """The name of a whole container of the image. That name bears `name_id`, or else the job's id."""
    image, said = absolute(image), await_requests(context, job)
    asked = [o for o in said.values() if o.name.endswith(f"_{job}") and is_same_image(o.image, image)]
    twin = next(
        (o for o in asked if o.result == MADE and os.path.isdir(context.container(o.name, job))), None
    )
    # A refused request's name too: where the prolog succeeded on other nodes, all must give the same.
    name = (
        (twin or asked[0]).name
        if asked and label is None
        else commands.container_name(image, name_id or job, label)
    )
    path = context.container(name, job)
    if twin and twin.message:
        context.tell(f"warning from the prolog: {twin.message}")
    # Callers that work the name out beforehand get the prolog's container under it. But under job scope,
    # Pyxis's epilog fails on a link, and drains the node.
    if twin and label == commands.default_label(image) and context.scope == "global":
        with suppress(FileExistsError):
            os.symlink(os.path.basename(context.container(twin.name, job)), path)

    if not os.path.isdir(path):
        for outcome in said.values():
            if outcome.result == REFUSED and (
                outcome.name in (name, UNREADABLE) or is_same_image(outcome.image, image)
            ):
                context.tell(f"the prolog refused {outcome.name}: {outcome.message}")
        _make(context, image, path, job)
        if context.scope == "global" and not epilog_will_come(context, job):
            context.tell(f"no epilog will remove {name}; run `enroot-lifecycle release` before the job ends")
    if os.stat(path).st_uid != os.geteuid():
        raise LabelTaken(f"{path} belongs to another user", "choose another --label")
    source = said[name].image if name in said and said[name].result == MADE else None
    with suppress(OSError):
        source = os.readlink(f"{path}/{ENSURED}{os.path.basename(path)}")
    if source and not is_same_image(source, image):
        raise LabelTaken(f"{name} is a container of another image, {source}", "choose another --label")
    return name


def _make(context: UserContext, image: str, path: str, job: int, marked: bool = True) -> None:
    if os.path.islink(path):
        # `enroot remove` leaves an overlay's link behind.
        with suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(path)
    began, name = time.monotonic(), os.path.basename(path)
    mark = reference.identity(image) if marked else None

    def ask_the_service(fd: int) -> None:
        if not (context.managed and mark):
            raise client.Unserved("the service did not make it")
        client.create(job, name, fd, True, (ENSURED + name, mark), context.data)

    if context.managed and context.settings.enroot.wrapper and mark and not reference.is_file(image):
        with suppress(client.Unserved):
            return layered.with_image(context, image, job, ask_the_service)
    with context.image_file(image, job) as file, opened(file) as found:
        try:
            ask_the_service(found.fd)
        except client.Unserved as why:
            made = unpack(found, context.data, name, context.deadline, mark)
            if made and context.settings.enroot.wrapper and epilog_will_come(context, job):
                reason = f"unpacked {image} in the job, since {why}"
                seconds, source = time.monotonic() - began, fallbacks.with_digest(image, file)
                fallbacks.append(
                    context.data, leader_of(job), "made", name, reason, seconds, source, "extract"
                )


def epilog_will_come(context: UserContext, job: int) -> bool:
    if not context.managed or is_disabled() or not MountTable().is_local(context.data):
        return False
    try:
        found = records.read(State(context.settings.paths.state, create=False), os.geteuid())
    except PermissionError:
        # The hooks have made the user's directory, on a file system with no ACLs.
        return True
    return any(record.live and job in (record.run.job, record.leader) for record in found)


def release(context: UserContext, jobs: list[int]) -> tuple[list[str], dict[str, str]]:
    """Remove what `ensure` made for the jobs. Returns what went, and what stays with the reason."""
    journal = events.Journal("release")
    observer = Observer(Node(context.settings, journal, create=False))
    # Only root may write the log's files, so this goes to syslog alone.
    journal.state = None
    items = observer.listing(context.data, "container", local_only=False).get(os.geteuid(), [])
    items = [_with_mark(item) for item in items]
    ours = [item for item in items if item.ensured in jobs or item.kind in ("staging", "trash")]
    removed, kept = [], {}
    with _inside(context.data):
        inventory = Inventory(uid=os.geteuid(), records=[], items=ours)
        for item in observer.with_use(inventory, Usage(context.deadline, os.geteuid())).items:
            if item.kind == "container" and item.busy:
                kept[item.name] = item.busy
            # On a shared file system, a staging directory may be another node's.
            elif item.kind == "container" or (
                item.kind == "staging" and not item.busy and observer.mounts.is_local(item.path)
            ):
                removal.discard(item.name, item.inode, context.deadline)
                if item.kind == "container":
                    removed.append(item.name)
                journal.log(item.uid, item.ensured, "removed", item.name, "its owner released it")
                with suppress(client.Unserved):
                    if item.run:
                        client.ask("remove", item.run.job, item.name, item.target)
        kept |= removal.delete([name for name in os.listdir(".") if name.startswith(TRASH)], context.deadline)
    return removed, kept


def _with_mark(item: Item) -> Item:
    """Of a job's overlays, only those that `ensure` asked for are released."""
    marked = item.run and os.path.lexists(f"{item.path}/{ENSURED}{item.name}")
    return item.replace(ensured=item.run.job) if item.run and marked else item
