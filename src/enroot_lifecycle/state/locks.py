"""The names of root's locks, in the order in which they are taken.

Only `request`, `slots` and `image` are held across slow work, and only those who need that work's result, or
its slot, wait for them. A name must stay the same, since releases run side by side during an upgrade.
"""

from __future__ import annotations

from enroot_lifecycle.linux.locks import with_digest
from enroot_lifecycle.policy.facts import key_of

DIFF_ID_LENGTH = 64


def task(name: str) -> str:
    """Says that some work is under way, such as a sweep. Nobody waits for it while holding another lock."""
    return name


def job(job_id: int) -> str:
    """Shared, while something is made for the job. Its record then stays, even if the epilog comes first."""
    return f"prolog {job_id}"


def request(job_id: int, name: str) -> str:
    """To make a container that the job has asked for."""
    return with_digest(f"request {job_id} {name}")


def wanted(key: str) -> str:
    """Shared, to tell whoever is unpacking the image that somebody waits for it. Nobody waits for this."""
    return f"wanted {key}"


def sending(uid: int) -> str:
    """Shared, while root has a child of the user's send layers, which then needs no job. Nobody waits."""
    return f"sending {uid}"


def slots(pool: str, count: int) -> list[str]:
    """Any one of these, to bound some work. A user's come before `image`, and the node's after it."""
    return [f"slot {pool} {number}" for number in range(count)]


def image(entry: str) -> str:
    """To make or remove an entry of an image; shared, to check one and put an overlay on it."""
    name = f"image {(key := key_of(entry))}"
    # A layer's key starts with the diff id that a user claims for it. All others are our own digests.
    return with_digest(name) if len(key) >= DIFF_ID_LENGTH else name


def overlay(path: str) -> str:
    """From an overlay's first directory until it has its name. Nobody waits for this."""
    return f"overlay {path.rpartition('/')[2]}"


def user(uid: int) -> str:
    """To change a user's records and names, with the last look at the processes before a removal."""
    return f"user {uid}"


def edit(what: str) -> str:
    """To read a small file or directory of ours, and then change it. No other lock is taken under it."""
    return what
