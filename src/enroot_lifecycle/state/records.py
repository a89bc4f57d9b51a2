"""The record of each run of a job.

Its name alone says whose it is, when it started and whether it has ended. So a record that is damaged, or
that a full disk left empty, still protects its job.
"""

from __future__ import annotations

import os

from enroot_lifecycle.light import suppress, to_json
from enroot_lifecycle.linux import files
from enroot_lifecycle.policy.facts import Record, Run
from enroot_lifecycle.state import outcomes
from enroot_lifecycle.state.directory import CONFIRMED, State
from enroot_lifecycle.text import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 1
# `ensure` cannot write to a record. It leaves a link that names the image in the container itself, with this
# name followed by the container's.
ENSURED = ".enroot-lifecycle-ensured."
# Nor can `keep`. Its mark is an empty file in the container, whose ctime, which no user can set, says when it
# was made. The inode of the container's name follows, so that a copy in a saved image counts for nothing.
KEPT = ".enroot-lifecycle-keep.v1."
FIELDS = {
    "gid": int,
    "leader": int,
    "restarts": int,
    "overtook": bool,
    "data": str,
    "before": dict,
    "made": list,
    "ended": int,
    "left": list,
}


def parse_run(name: str) -> tuple[Run, str] | None:
    """The run that a name starts with, and the rest of the name."""
    job, boot, started, rest = (name.split(".", 3) + [""] * 3)[:4]
    if not (is_number(job) and started.isascii() and started.isdigit()):
        return None
    return Run(job=int(job), boot=boot, started=int(started)), rest


def _directories(state: State, uid: int, create: bool = False) -> list[str]:
    """The user's own, and then the one with the copies."""
    copies = state.copies(create)
    return [state.user_directory(uid, create), *([f"{copies}/{uid}"] if copies else [])]


def read(state: State, uid: int) -> list[Record]:
    found = {}
    for directory in reversed(_directories(state, uid)):
        # A kill can leave both names of one run; "ended" sorts first, and so is read last.
        for name in sorted(files.names_in(directory), reverse=True):
            if (parsed := parse_run(name)) and parsed[1] in ("live", "ended"):
                run, suffix = parsed
                content = files.read_json(f"{directory}/{name}")
                foreign = files.is_newer(content, FORMAT)
                fields = {} if foreign else _whole_fields(content)
                found[run.name] = Record(run=run, uid=uid, live=suffix == "live", foreign=foreign, **fields)
    return list(found.values())


def live(state: State, uid: int, boot: str) -> list[Record]:
    return [record for record in read(state, uid) if record.live and record.run.boot == boot]


def is_live(state: State, record: Record) -> bool:
    return any(other.run == record.run for other in live(state, record.uid, record.run.boot))


def _whole_fields(content: dict[str, Any]) -> dict[str, Any]:
    fields = {key: content[key] for key in FIELDS if content.get(key) is not None}
    whole = (
        content.get("format") == FORMAT
        and all(isinstance(value, FIELDS[key]) for key, value in fields.items())
        and all(isinstance(name, str) for name in [*fields.get("made", ()), *fields.get("left", ())])
    )
    return fields if whole else {}


def _path(state: State, record: Record, live: bool) -> str:
    return f"{state.user_directory(record.uid)}/{record.run.name}.{'live' if live else 'ended'}"


def write(state: State, record: Record) -> None:
    _, *others = _directories(state, record.uid, create=True)
    content = {"format": FORMAT, **record.run.as_dict(), "uid": record.uid}
    content |= {key: getattr(record, key) for key in FIELDS}
    files.write_json(path := _path(state, record, record.live), content, reader=record.uid)
    for directory in others:
        with suppress(OSError):
            files.make_directory(directory, 0o700)
            # In place, so that a kill leaves nothing else. An empty copy still names its run.
            with open(f"{directory}/{os.path.basename(path)}", "wb") as copy:
                copy.write(to_json(content).encode())


def begin(state: State, record: Record) -> None:
    try:
        outcomes.drop(state, record.replace(leader=None))
        write(state, record)
    except OSError:
        try:
            # A second name for an existing file needs neither a block nor an inode.
            os.link(state.lock_file, _path(state, record, live=True))
        except OSError:
            state.drop_note(CONFIRMED)
        raise


def end(state: State, record: Record) -> None:
    as_live = _path(state, record, live=True)
    try:
        write(state, record)
        files.remove(as_live)
    except OSError:
        # The clean-up that follows makes room, and must not be stopped by the lack of it.
        with suppress(OSError):
            os.rename(as_live, _path(state, record, live=False))


def drop(state: State, record: Record) -> None:
    runs = (other for other in read(state, record.uid) if other.run.job == record.run.job)
    if not any(other.live and other.run != record.run for other in runs):
        outcomes.drop(state, record)
    for directory in reversed(_directories(state, record.uid)):
        for suffix in ("live", "ended"):
            files.remove(f"{directory}/{record.run.name}.{suffix}")
