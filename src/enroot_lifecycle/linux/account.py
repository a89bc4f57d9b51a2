"""A user, and the paths that the cluster's templates give them."""

from __future__ import annotations

import os
import pwd

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.children import in_child, report
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.text import is_number
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

LOOKUP_SECONDS = 5
NOGROUP = 65534


class Account(Value):
    uid: int
    gid: int
    name: str = ""
    home: str = ""
    groups: tuple[int, ...] | None = None  # supplementary; None has them looked up
    real_gid: int | None = None  # of its processes, if that is not the gid of the files that they make

    def expand(self, template: str) -> str:
        account = self
        if ("{user}" in template and not self.name) or ("{home}" in template and not self.home):
            account = look_up(self.uid) or self
        if "{user}" in template and (account.name in ("", ".", "..") or "/" in account.name):
            raise Failure(f"uid {self.uid} has no name that a path can hold")
        if "{home}" in template and not account.home.startswith("/"):
            raise Failure(f"uid {self.uid} has no home directory")
        return template.format(uid=self.uid, gid=self.gid, user=account.name, home=account.home.rstrip("/"))


def look_up(user: int | str) -> Account | None:
    """By name or uid. None means unknown: glibc reports a directory service that is down as no such user."""
    return next(iter(look_up_all([user], Deadline(LOOKUP_SECONDS)).values()), None)


def look_up_all(users: Iterable[int | str], deadline: Deadline) -> dict[int, Account]:
    """Those of the users who can be found in time."""
    found: dict[int, Account] = {}

    def query() -> None:
        for user in users:
            try:
                entry = pwd.getpwuid(int(user)) if is_number(str(user)) else pwd.getpwnam(str(user))
            except KeyError:
                continue
            report({"uid": entry.pw_uid, "gid": entry.pw_gid, "name": entry.pw_name, "home": entry.pw_dir})

    with suppress(Failure):
        in_child(
            query, deadline, "looking up users", on_progress=lambda e: found.update({e["uid"]: Account(**e)})
        )
    return found


def current_account() -> Account:
    known = look_up(os.geteuid()) or Account(uid=os.geteuid(), gid=os.getegid())
    return known.replace(gid=os.getegid())
