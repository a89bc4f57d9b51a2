"""Makes sense of what the nodes sent. None of it is trusted to be well formed, or safe to print."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.fleet import hosts, reported
from enroot_lifecycle.fleet.reported import MALFORMED, finite
from enroot_lifecycle.fleet.ssh import MARK, Capture
from enroot_lifecycle.job.reply import Reply, messages_in
from enroot_lifecycle.state import reports
from enroot_lifecycle.text import shorten

T = TypeVar("T")
Fact = TypeVar("Fact", bound=Hashable)

Json = dict[str, Any]

FORMAT = 1
NOT_FOUND, SSH_FAILED = 127, 255


@dataclass
class Answer(Generic[T]):
    node: str
    exit_code: int | None = None  # of the command, if it ran to its end
    error: str | None = None  # why there is no content
    content: T | None = None
    reply: Reply = field(default_factory=Reply)  # a sweep may answer, and yet fail or warn
    reported: float | None = None  # when the node left it, if it was not asked


def understand(node: str, capture: Capture, read: Callable[[Json], T]) -> Answer[T]:
    _, started, printed = capture.output.partition(MARK)
    reply, lines = Reply(), list[bytes]()
    for _, message in messages_in(filter(bytes.strip, capture.errors.split(b"\n")), lines.append):
        reply.add(message)
    # With no failure of ours, the last line is ssh's, the shell's or Python's.
    failure = reply.failure or Failure(b"".join(lines[-1:]).decode(errors="replace").strip())
    cause = shorten(f"{failure.message}; hint: {failure.hint}" if failure.hint else failure.message, 1000)
    if capture.cut_short:
        return Answer(node, error=capture.cut_short)
    if capture.status == SSH_FAILED or not started:
        return Answer(node, error=cause or "the connection closed with no answer")
    if capture.status == NOT_FOUND:
        return Answer(node, error="enroot-lifecycle is not on the PATH that ssh gives a command")
    if not printed.strip():
        return Answer(node, capture.status, cause or f"it printed nothing, and exited {capture.status}")
    try:
        found = json.loads(printed.decode(errors="replace"), parse_float=finite, parse_constant=finite)
        if found["format"] == FORMAT:
            return Answer(node, capture.status, content=read(found), reply=reply)
        error = "its answer has a format that this version does not know; upgrade this host"
    except MALFORMED:
        error = "its answer cannot be read; run the command on the node"
    return Answer(node, capture.status, error)


def from_report(node: str, text: str | Failure, read: Callable[[Json], T]) -> Answer[T]:
    if isinstance(text, Failure):
        return Answer(node, error=text.message)
    try:
        found = json.loads(text, parse_float=finite, parse_constant=finite)
        if found["format"] != reports.FORMAT:
            return Answer(node, error=reported.NEWER)
        return Answer(node, content=read(found), reported=finite(found["time"]))
    except MALFORMED:
        return Answer(node, error=reported.DAMAGED)


def ages(answers: Iterable[Answer[Any]]) -> Iterator[tuple[str, str]]:
    """How old the reports are, with the nodes; the oldest last."""
    times = {each.node: each.reported for each in answers if each.reported}
    return ((age, counted(nodes)) for age, nodes in reported.ages(times).items())


def contents(answers: Iterable[Answer[T]]) -> dict[str, T]:
    return {answer.node: answer.content for answer in answers if answer.content is not None}


def nodes_by_fact(facts: Mapping[str, Iterable[Fact]]) -> dict[Fact, list[str]]:
    """In the order in which the facts first appear."""
    found = defaultdict(list)
    for node, of_node in facts.items():
        for fact in dict.fromkeys(of_node):
            found[fact].append(node)
    return found


def counted(nodes: Sequence[str]) -> str:
    return hosts.fold(nodes) + (f" ({len(nodes)})" if len(nodes) > 1 else "")


def folded(said: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Each text once, after the nodes that said it."""
    return (f"{counted(nodes)}: {text}" for text, nodes in nodes_by_fact(said).items())


def without_name(message: str, node: str) -> str:
    """So that messages which differ only in the node's own name fold."""
    return re.sub(
        r"[\w-]+(\.[\w-]+)*", lambda word: "NODE" if word[0].lower() == node.lower() else word[0], message
    )


def unanswered(answers: Iterable[Answer[Any]]) -> Iterator[str]:
    errors = {answer.node: [without_name(answer.error, answer.node)] for answer in answers if answer.error}
    return (f"no answer from {line}" for line in folded(errors))


def complaints(answer: Answer[Any]) -> list[str]:
    """Of a node that has answered all the same."""
    lines = [f"warning: {warning}" for warning in answer.reply.warnings]
    if failure := answer.reply.failure:
        lines += [failure.message, f"hint: {failure.hint}"] if failure.hint else [failure.message]
    return [without_name(line, answer.node) for line in lines]


def exit_code(answers: Iterable[Answer[Any]]) -> int:
    """The highest of the nodes'. One that gave no answer counts as a failure."""
    return max(
        (2 if answer.exit_code == 2 else int(bool(answer.error or answer.exit_code)) for answer in answers),
        default=0,
    )
