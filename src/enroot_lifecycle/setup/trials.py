"""Tries what a job will need, as two ordinary users. They have no account, so nobody's files are touched.

All of it is for root on a live node.
"""

import os
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import fixed_part
from enroot_lifecycle.errors import Failure, TimedOut, explain, systems_reason
from enroot_lifecycle.images.file import describe
from enroot_lifecycle.linux import programs, syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline, uptime_us
from enroot_lifecycle.linux.mounts import lineage
from enroot_lifecycle.linux.paths import NO_FOLLOW, is_sealed, open_directory
from enroot_lifecycle.policy.facts import JOB, Run
from enroot_lifecycle.provision import directories
from enroot_lifecycle.setup.permissions import chown_command, existing_ancestors, owner_and_mode, owner_of
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store import loop, overlay
from enroot_lifecycle.store.collector import Collector
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import Store

SECONDS = 15
PREFIX = ".enroot-lifecycle-trial."
# Of one group, and with ids from the builder's range.
USERS = [
    Account(uid=BUILDER.uid + n, gid=BUILDER.gid + 1, name=f"enroot-lifecycle-trial{n}", home="/", groups=())
    for n in (1, 2)
]


@dataclass(frozen=True)
class Obstacle:
    path: str
    message: str
    fix: str
    stops_programs: bool = False  # files can be written there, but not run


def obstacles(settings: Settings, keys: Iterable[str]) -> list[Obstacle]:
    """Make each directory as the prolog does, and use it. The shared parents stay, as after any job."""
    found: dict[str, Obstacle] = {}
    state, templates = State(settings.paths.state), directories.wanted(settings.paths)
    with state.lock(locks.task("trial"), Deadline(SECONDS)):
        # A file server would not know these users.
        for key in keys:
            is_local = state.mounts.is_local(os.path.realpath(fixed_part(templates[key])))
            if is_local and (obstacle := _try_directory(settings, key, templates[key])):
                found.setdefault(obstacle.path, obstacle)
    return list(found.values())


def _try_directory(settings: Settings, key: str, template: str) -> Obstacle | None:
    deadline, users = Deadline(SECONDS), [user.replace(groups=_admitted_groups(template)) for user in USERS]
    try:
        for user in users:
            path = user.expand(template)
            directories.make(key, settings.paths, user, deadline)
            if not as_user(user, partial(_use, key, path), deadline, f"trying {path}"):
                message = f"an ordinary user cannot run a program in {fixed_part(template)}"
                return Obstacle(fixed_part(template), message, "", stops_programs=True)
    except TimedOut:
        raise
    except (OSError, Failure) as error:
        failure = explain(error)
        message = f"an ordinary user cannot have a {key} directory: {failure.message}"
        fix = failure.hint or "correct what the message names"
        return _blocking_directory(key, template) or Obstacle(fixed_part(template), message, fix)
    finally:
        for user in users:
            _remove_directories(template, user)
    return None


def _admitted_groups(template: str) -> tuple[int, ...]:
    """A site may keep a directory for one group, which its users then have."""
    found = [os.lstat(path) for path in existing_ancestors(fixed_part(template)) if not os.path.islink(path)]
    return tuple({each.st_gid for each in found if each.st_uid == 0 or each.st_mode & 0o020} - {0})


def _use(key: str, path: str) -> bool:
    """False if a container's programs would not run."""
    if key == "config":
        os.stat(path)
        return True
    name = f"{path}/{PREFIX}{os.urandom(6).hex()}"
    file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700)
    try:
        os.write(file, b"#!/bin/sh\n")
        # By descriptor, since a user may be able to put a program of their own under the name.
        program = os.open(f"/proc/self/fd/{file}", os.O_RDONLY)
        os.close(file)
        if key == "data":
            programs.run([f"/proc/self/fd/{program}"], Deadline(SECONDS), pass_fds=[program])
        return True
    except PermissionError:
        return False
    finally:
        os.unlink(name)


def _remove_directories(template: str, user: Account) -> None:
    """Only empty directories go, and root follows no link to them."""
    while "{" in template:
        above, name = os.path.split(path := user.expand(template))
        with suppress(OSError, Failure):
            try:
                cursor = open_directory(above)
            except Failure:
                as_user(user, partial(os.rmdir, path), Deadline(SECONDS), f"removing {path}")
            else:
                with cursor:
                    os.rmdir(name, dir_fd=cursor.fd)
        template = os.path.dirname(template)


def _blocking_directory(key: str, template: str) -> Obstacle | None:
    """The first directory above the path that keeps users out, or a link of a user's."""
    ancestors, groups = existing_ancestors(fixed_part(template)), _admitted_groups(template)
    is_shared = "{" not in template and os.path.exists(template)
    for path in ancestors:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            message = (
                f"{path} is a link of {owner_of(path)}, and users cannot have a {key} directory behind it"
            )
            fix = f"run `rm {shlex.quote(path)}`; or, if the link is the site's own, open its target to users"
            return Obstacle(path, message, fix)
        rights = status.st_mode >> 3 if status.st_gid in groups else status.st_mode
        holds_files = is_shared and path == ancestors[-1]
        # In a directory of root's alone, the prolog makes the next one.
        needs_writing = holds_files or (path == ancestors[-1] and not is_sealed(status))
        closed = not rights & stat.S_IXOTH or (needs_writing and not rights & stat.S_IWOTH)
        if closed and stat.S_ISDIR(status.st_mode):
            users = "other users" if status.st_uid else "users"
            message = f"{owner_and_mode(path)}, so {users} cannot have their {key} directory"
            return Obstacle(path, message, chown_command([path], "root:", "1777" if holds_files else "755"))
    return None


def why_not(trial: Callable[[], object], user: Account | None = None) -> str | None:
    """What stops the trial, in a child of root's or of the user's."""
    try:
        if user:
            as_user(user, trial, Deadline(SECONDS), "trying it")
        else:
            in_child(trial, Deadline(SECONDS), "trying it")
    except TimedOut:
        raise
    except Failure as error:
        return error.message
    return None


def user_namespace() -> None:
    syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)


def lack_of_whiteouts(path: str) -> str | None:
    """Tries the two marks by which an import deletes a lower layer's files and directories."""
    with _scratch_in(path) as directory:
        try:
            os.mknod("file", stat.S_IFCHR, 0, dir_fd=directory)
            os.setxattr(directory, "trusted.overlay.opaque", b"y")
        except OSError as error:
            return systems_reason(error)
    return None


@contextmanager
def _scratch_in(path: str) -> Iterator[int]:
    """An open, empty directory of root's, on the file system that holds the path, or would."""
    name = PREFIX + os.urandom(6).hex()
    with open_directory(next(filter(os.path.isdir, lineage(path)))) as above, ExitStack() as undo:
        os.mkdir(name, 0o700, dir_fd=above.fd)
        undo.callback(os.rmdir, name, dir_fd=above.fd)
        undo.callback(os.close, fd := os.open(name, os.O_RDONLY | NO_FOLLOW, dir_fd=above.fd))
        if not is_sealed(os.fstat(fd)) or os.listdir(fd):
            raise Failure(f"a directory that root makes in {above.path} is not root's")
        try:
            yield fd
        finally:
            with suppress(FileNotFoundError):
                os.unlink("file", dir_fd=fd)


def store_overlay(settings: Settings, shared: bool) -> None:
    """On an entry that all users share, or on one of the user's own."""
    with _overlay_path(settings) as path:
        overlay.probe(path, USERS[0], BUILDER if shared else USERS[0])


def trusted_overlay(settings: Settings) -> None:
    with _overlay_path(settings) as path:
        overlay.lay_out(path, USERS[0])
        tree = f"{path}/private/tree"
        os.makedirs(f"{tree}/bin")
        programs.run(["mksquashfs", tree, f"{tree}.sqsh", "-all-root", "-processors", "1"], Deadline(SECONDS))
        with open(f"{tree}.sqsh", "rb") as file:
            loop.mount(describe(file.fileno(), file.name), os.urandom(8).hex(), path, USERS[0])
        overlay.mount_on_image(path, USERS[0])


@contextmanager
def _overlay_path(settings: Settings) -> Iterator[str]:
    """Should we be killed, a sweep takes it for the leftover of a job of root's."""
    node, deadline = Node(settings, Journal("doctor")), Deadline(SECONDS)
    store = Store.make(settings.paths, node.state)
    run = Run(job=0, boot=node.boot, started=uptime_us())
    path = overlay.new_path(store.directory(0, create=True), run, "probe", JOB)
    with node.state.lock(locks.overlay(path), deadline):
        try:
            yield path
        finally:
            Collector(node, store).abandon(path)
