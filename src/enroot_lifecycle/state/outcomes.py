"""What has become of a job's requests on this node, in a file that its owner can read."""

from __future__ import annotations

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import Record
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.text import redact, shorten
from enroot_lifecycle.value import Value

FORMAT = 1
MADE, FOUND, REFUSED, WAITING = "made", "found", "refused", "waiting"
UNREADABLE = "a request"


class Outcome(Value):
    name: str  # as steps pass it to --container-name, or UNREADABLE
    image: str
    result: str
    job_scoped: bool = True
    message: str = ""  # why it was refused, or a warning about what was made


def _path(state: State, uid: int, job: int) -> str:
    return f"{state.user_directory(uid)}/{job}.requests"


def read(state: State, uid: int, job: int) -> dict[str, Outcome]:
    content = files.read_json(_path(state, uid, job))
    try:
        return {each["name"]: Outcome(**each) for each in content["outcomes"] if content["format"] == FORMAT}
    except (KeyError, TypeError):
        return {}


def note(state: State, uid: int, job: int, *news: Outcome) -> bool:
    """False on a full disk, which is no error: `ensure` then finds the container, or makes it."""
    try:
        with state.lock(locks.edit(f"requests {job}"), Deadline(5)):
            every = read(state, uid, job) | {outcome.name: _without_secrets(outcome) for outcome in news}
            content = {"format": FORMAT, "outcomes": [each.as_dict() for each in every.values()]}
            files.write_json(_path(state, uid, job), content, reader=uid)
    except (OSError, Failure):
        return False
    return True


def _without_secrets(outcome: Outcome) -> Outcome:
    if outcome.result == WAITING:
        return outcome
    return outcome.replace(image=redact(outcome.image[:4096]), message=redact(shorten(outcome.message, 1000)))


def pending_marker(state: State, record: Record) -> str:
    """While this exists, the wrapper has steps wait. Those of a heterogeneous job know the leader's id."""
    return f"{state.user_directory(record.uid)}/{record.leader or record.run.job}.pending"


def drop(state: State, record: Record) -> None:
    files.remove(pending_marker(state, record))
    files.remove(_path(state, record.uid, record.run.job))
