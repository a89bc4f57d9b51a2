"""Finds the entries whose files have been replaced, renamed or deleted. No image can match them again."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.images.file import ImageFile, version_of
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import records
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.entries import OUTDATED
from enroot_lifecycle.store.layout import Store

STAT_SECONDS = 2


def facts_of(file: ImageFile, account: Account) -> dict[str, object]:
    """For an entry's meta.json."""
    return {"version": file.version, "reader": [account.uid, account.gid]}


def mark_forerunners(store: Store, file: ImageFile, account: Account, deadline: Deadline) -> None:
    """Of a file that the store does not hold: earlier ones at its path, and itself before a rename."""

    def is_forerunner(entry: str) -> bool:
        meta = files.read_json(f"{entry}/meta.json")
        if (version := str(meta.get("version", ""))) in ("", file.version):
            return False
        if meta["source"] == file.path:
            return True
        # A rename changes only the last part, which is the ctime. But a copy on another disk can look alike.
        is_alike = version.rpartition(":")[0] == file.version.rpartition(":")[0]
        return is_alike and _version_now(meta["source"], account, deadline) != version

    with suppress(TimedOut):
        found = list(filter(is_forerunner, map(store.entry, store.entry_names())))
        # In the job's own mount namespace, the path may be another file's than here.
        if found and _version_now(file.path, account, deadline) == file.version:
            for entry in found:
                _mark(entry)


def mark_all(node: Node, store: Store, deadline: Deadline) -> None:
    """For a sweep, which gives up at the first file system that does not answer."""
    with suppress(TimedOut):
        for entry in map(store.entry, set(store.entry_names()) - store.pins()):
            meta = files.read_json(f"{entry}/meta.json")
            if "reader" not in meta:
                continue
            reader = Account(uid=meta["reader"][0], gid=meta["reader"][1])
            # A job may have a /tmp of its own.
            if records.live(node.state, reader.uid, node.boot):
                continue
            if _version_now(meta["source"], reader, deadline) not in (None, meta["version"]):
                _mark(entry)


def _version_now(path: str, reader: Account, deadline: Deadline) -> str | None:
    """None if that is unknown."""
    try:
        return as_user(reader, partial(_stat, path), deadline.within(STAT_SECONDS), f"looking at {path}")
    except TimedOut:
        raise
    except Failure:
        return None


def _stat(path: str) -> str | None:
    try:
        return version_of(os.stat(path))
    except FileNotFoundError:
        # An empty or missing directory may be a file system that is not mounted.
        with os.scandir(os.path.dirname(path)) as others:
            return "none" if next(others, None) else None


def _mark(entry: str) -> None:
    with suppress(OSError):
        os.mknod(f"{entry}/{OUTDATED}")
