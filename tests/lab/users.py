"""The accounts that tests act as."""

from pathlib import Path
from typing import NamedTuple


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()  # supplementary only

    @property
    def home(self) -> Path:
        return Path("/root") if self.uid == 0 else Path("/home", self.name)


ROOT = User("root", 0, 0)
ANA = User("ana", 1500, 600, (700,))
BEN = User("ben", 1501, 600)
CY = User("cy", 1502, 601)
USERS = (ANA, BEN, CY)
GROUPS = {"lab": 600, "guests": 601, "vision": 700}


def add_users(etc: Path) -> None:
    """Add USERS and GROUPS to the files under `etc`, in place of entries with the same name or id."""
    passwd = [f"{user.name}:x:{user.uid}:{user.gid}::{user.home}:/bin/bash" for user in USERS]
    group = [f"{name}:x:{gid}:{_members(gid)}" for name, gid in GROUPS.items()]
    shadow = [f"{user.name}:*:::::::" for user in USERS]
    _append(etc / "passwd", passwd, unique_fields=(0, 2))
    _append(etc / "group", group, unique_fields=(0, 2))
    _append(etc / "shadow", shadow, unique_fields=(0,))


def _members(gid: int) -> str:
    return ",".join(user.name for user in USERS if gid in user.groups)


def _append(file: Path, entries: list[str], unique_fields: tuple[int, ...]) -> None:
    def keys(entry: str) -> set[tuple[int, str]]:
        return {(index, field) for index, field in enumerate(entry.split(":")) if index in unique_fields}

    taken = {key for entry in entries for key in keys(entry)}
    existing = file.read_text().splitlines() if file.exists() else []
    kept = [entry for entry in existing if not keys(entry) & taken]
    file.write_text("".join(f"{entry}\n" for entry in kept + entries))
