"""Acts with a user's uid, gid and groups, and with nothing of root's."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterable

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.account import LOOKUP_SECONDS, Account, look_up
from enroot_lifecycle.linux.children import exit_if_orphaned, in_child
from enroot_lifecycle.linux.clock import Deadline

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from enroot_lifecycle.linux.confine import Limits

    T = TypeVar("T")


TIOCNOTTY = 0x5422

_groups: dict[tuple[int, int], list[int]] = {}


def as_user(
    account: Account,
    work: Callable[[], T],
    deadline: Deadline,
    doing: str,
    inside: int | None = None,
    keep: Iterable[int] = (),
    on_progress: Callable[[Any], None] | None = None,
    limits: Limits | None = None,
) -> T:
    """Run `work` in a child, whose working directory is the open directory `inside`.

    The work must import nothing: the user may be unable to read this Python.
    Work that starts a program needs `limits`, since the user can trace that program. They bind only
    when root calls.
    """
    parent = os.getpid()
    privileged = os.geteuid() == 0
    if not privileged and account.uid != os.geteuid():
        raise Failure(f"only root can act for uid {account.uid}", "run this as root")
    groups = groups_of(account, deadline) if privileged else []
    keep = [*keep, *([] if inside is None else [inside])]

    def become_user() -> None:
        os.umask(0o022)
        if privileged:
            _leave_terminal()
            os.setgroups(groups)
            os.setresgid(account.real_gid or account.gid, account.gid, account.gid)
            os.setresuid(account.uid, account.uid, account.uid)
            syscalls.forbid_tracing()

    def run() -> T:
        os.chdir("/" if inside is None else inside)
        become_user()
        syscalls.die_with_parent(parent)
        return work()

    def run_confined(_lacking: list[str]) -> T:
        become_user()
        syscalls.die_with_parent(os.getppid())
        exit_if_orphaned()
        return work()

    if limits is None or not privileged:
        return in_child(run, deadline, doing, keep, on_progress)
    from enroot_lifecycle.linux.confine import confined

    return confined(run_confined, limits, deadline, doing, inside, keep, on_progress)


def groups_of(account: Account, deadline: Deadline) -> list[int]:
    """When the directory service is down, the job's own group is all that is lent."""
    if account.groups is not None:
        return list(account.groups)

    def query() -> list[int]:
        return os.getgrouplist(account.name or (look_up(account.uid) or account).name, account.gid)

    key = (account.uid, account.gid)
    if key not in _groups:
        try:
            _groups[key] = in_child(
                query, deadline.within(min(LOOKUP_SECONDS, deadline.left() / 2)), "looking up groups"
            )
        except Failure:
            _groups[key] = [account.gid]
    return _groups[key]


def _leave_terminal() -> None:
    """A program that the user can trace must not be able to type into an admin's terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, TIOCNOTTY)
