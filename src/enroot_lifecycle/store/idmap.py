"""A view shows one owner's files as another's, so that one copy of an image serves every user."""

from __future__ import annotations

import os

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import groups_of
from enroot_lifecycle.linux.clock import Deadline

# Unpacks images, and owns the files of shared entries. No user can signal, trace or follow its processes.
# systemd gives out no id from 2147418112 on, and neither do SSSD and FreeIPA by default.
BUILDER = Account(uid=2147450000, gid=2147450000, groups=())


def in_private(account: Account, deadline: Deadline) -> Account:
    """For work with the user's uid and gid. They can stop it, but with its other real gid not trace it."""
    return account.replace(real_gid=BUILDER.gid, groups=tuple(groups_of(account, deadline)))


def mount(source: str, target: str, owner: Account, user: Account) -> None:
    """Show `source` at `target`, with the files of `owner` as the user's."""
    namespace = _namespace(owner, user)
    try:
        syscalls.map_ids(source, target, namespace)
    finally:
        os.close(namespace)


def _namespace(owner: Account, user: Account) -> int:
    """An open user namespace in which the user is the owner. Only a process can make one."""
    made, waiting = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(waiting[1])
            syscalls.unshare(syscalls.CLONE_NEWUSER)
            os.write(made[1], b".")
            os.read(waiting[0], 1)
        finally:
            os._exit(0)
    os.close(made[1])
    try:
        if not os.read(made[0], 1):
            raise Failure("the kernel refuses user namespaces")
        for table, inner, outer in (("uid_map", owner.uid, user.uid), ("gid_map", owner.gid, user.gid)):
            with open(f"/proc/{pid}/{table}", "wb", buffering=0) as file:
                # Not even root can pass a directory whose owner is not mapped, such as those above a layer.
                roots = b"\n0 %d 1" % inner if inner == BUILDER.uid else b""
                file.write(b"%d %d 1" % (inner, outer) + roots)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        for fd in (made[0], *waiting):
            os.close(fd)
        os.waitpid(pid, 0)
