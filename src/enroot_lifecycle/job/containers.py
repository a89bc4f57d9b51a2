"""Makes and removes a job's containers on this node, as the user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enroot_lifecycle.cleanup.node import Node, is_disabled
from enroot_lifecycle.cleanup.observe import Look
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import reference, squashfs
from enroot_lifecycle.images.extract import extract
from enroot_lifecycle.job import commands, prolog_log
from enroot_lifecycle.job.prolog_log import is_same_image
from enroot_lifecycle.job.setting import UserSetting, absolute
from enroot_lifecycle.node import events, records, removal
from enroot_lifecycle.node.mounts import MountTable
from enroot_lifecycle.node.names import ENSURED, TRASH
from enroot_lifecycle.node.processes import Usage
from enroot_lifecycle.node.state import State
from enroot_lifecycle.policy.facts import Holdings


@contextmanager
def _inside(directory: str) -> Iterator[None]:
    back = os.open(".", os.O_PATH)
    try:
        os.chdir(directory)
        yield
    finally:
        os.chdir(back)
        os.close(back)


def unpack(setting: UserSetting, path: str, data: str, directory: str, mark: str | None = None) -> None:
    """Once and atomically, however many callers race."""
    image, cpus = squashfs.inspect(path), len(os.sched_getaffinity(0))
    contents = squashfs.survey(image, cpus, setting.deadline)
    with _inside(data):
        extract(image, contents, directory, cpus, setting.deadline, mark)


def ensure(setting: UserSetting, image: str, label: str | None, job: int, name_id: int | None = None) -> str:
    """The name of a whole container of the image. That name bears `name_id`, or else the job's id."""
    image, said = absolute(image), prolog_log.outcomes(setting, job)
    asked = [o for o in said.values() if o.name.endswith(f"_{job}") and is_same_image(o.image, image)]
    twin = next((o for o in asked if o.made and os.path.isdir(setting.container(o.name, job))), None)
    # A refused request's name too: where the prolog succeeded on other nodes, all must give the same.
    name = (
        (twin or asked[0]).name
        if asked and label is None
        else commands.container_name(image, name_id or job, label)
    )
    path = setting.container(name, job)
    if twin and (warning := twin.reason.partition("warning: ")[2]):
        setting.tell(f"warning from the prolog: {warning}")
    # Callers that work the name out beforehand get the prolog's container under it. But under job scope,
    # Pyxis's epilog fails on a link, and drains the node.
    if twin and label == commands.default_label(image) and setting.scope == "global":
        with suppress(FileExistsError):
            os.symlink(os.path.basename(setting.container(twin.name, job)), path)

    if not os.path.isdir(path):
        for outcome in said.values():
            if not outcome.made and (
                outcome.name in (name, "a request") or is_same_image(outcome.image, image)
            ):
                setting.tell(f"the prolog refused {outcome.name}: {outcome.reason}")
        _make(setting, image, path, job)
        if setting.scope == "global" and not _epilog_will_come(setting, job):
            setting.tell(f"no epilog will remove {name}; run `enroot-lifecycle release` before the job ends")
    if os.stat(path).st_uid != os.geteuid():
        raise Failure(f"{path} belongs to another user", "choose another --label")
    source = said[name].image if name in said and said[name].made else None
    with suppress(OSError):
        source = os.readlink(f"{path}/{ENSURED}{os.path.basename(path)}")
    if source and not is_same_image(source, image):
        raise Failure(f"{name} is a container of another image, {source}", "choose another --label")
    return name


def _make(setting: UserSetting, image: str, path: str, job: int) -> None:
    if os.path.islink(path):
        # `enroot remove` leaves an overlay's link behind.
        with suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(path)
    with setting.image_file(image, job) as file:
        unpack(setting, file, setting.data, os.path.basename(path), reference.identity(image))


def _epilog_will_come(setting: UserSetting, job: int) -> bool:
    if not setting.managed or is_disabled() or not MountTable().is_local(setting.data):
        return False
    try:
        found = records.read(State(setting.settings.paths.state, create=False), os.geteuid())
    except PermissionError:
        # The hooks have made the user's directory, on a file system with no ACLs.
        return True
    return any(record.live and job in (record.run.job, record.leader) for record in found)


def release(setting: UserSetting, jobs: list[int]) -> tuple[list[str], dict[str, str]]:
    """Remove what `ensure` made for the jobs. Returns what went, and what stays with the reason."""
    journal = events.Journal("release")
    look = Look(Node(setting.settings, journal, create=False))
    # Only root may write the log's files, so this goes to syslog alone.
    journal.state = None
    items = look.listing(setting.data, "container", local_only=False).get(os.geteuid(), [])
    ours = [item for item in items if item.ensured in jobs or item.kind in ("staging", "trash")]
    removed, kept = [], {}
    with _inside(setting.data):
        for item in look.with_use(
            Holdings(uid=os.geteuid(), records=[], items=ours), Usage(setting.deadline, os.geteuid())
        ).items:
            if item.kind == "container" and item.busy:
                kept[item.name] = item.busy
            # On a shared file system, a staging directory may be another node's.
            elif item.kind == "container" or (
                item.kind == "staging" and not item.busy and look.mounts.is_local(item.path)
            ):
                removal.discard(item.name, item.inode, setting.deadline)
                removed += [item.name] * (item.kind == "container")
                journal.log(item.uid, item.ensured, "removed", item.name, "its owner released it")
        kept |= removal.delete([name for name in os.listdir(".") if name.startswith(TRASH)], setting.deadline)
    return removed, kept
