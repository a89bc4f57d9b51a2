"""What one of our commands tells the host that started it on this node: JSON, among its standard error.

Standard output may belong to a user's command, a task prolog or a login script.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.text import shorten

SENT_VARIABLE = "ENROOT_LIFECYCLE_SENT"
SRUN, SSH = "srun", "ssh"
# Our messages escape control characters, so no name in one can pass for a reply.
MARK = b"\x1ereply "
# srun mixes the nodes' output wherever a line is over 1024 bytes.
PIECE = 700
PIECE_LINE = re.compile(rb"(\S+) (more|end) (.*)\n?")
# Takes a node and its message.
PRINTF = r"printf >&2 '\036reply %s end %s\n'"


@dataclass
class Reply:
    """Of one node."""

    result: dict[str, Any] | None = None
    failure: Failure | None = None
    warnings: list[str] = field(default_factory=list)
    status: int | None = None  # of a step's command, once it has ended

    def add(self, message: bytes) -> None:
        """Root may be asking, and a step is its owner's, so a message of any other form is passed over."""
        with suppress(ValueError, RecursionError):
            match json.loads(message):
                case {"result": dict(result)}:
                    self.result = result
                case {"failure": str(cause), "hint": str(hint)}:
                    self.failure = Failure(cause, hint)
                case {"warning": str(warning)}:
                    self.warnings.append(warning)
                case {"status": int(status)}:
                    self.status = status


@cache
def sent_by() -> str | None:
    """How another host started this command, if one did. The command's own children were not sent."""
    return os.environ.pop(SENT_VARIABLE, None)


def send(**message: Any) -> None:
    if not sent_by():
        return
    text, node = json.dumps(message), os.environ.get("SLURMD_NODENAME", "-")
    for start in range(0, len(text), PIECE):
        part = "more" if start + PIECE < len(text) else "end"
        os.write(2, MARK + os.fsencode(f"{node} {part} {text[start : start + PIECE]}\n"))


def send_failure(failure: Failure) -> None:
    send(failure=shorten(failure.message, 1000), hint=failure.hint)


def messages_in(lines: Iterable[bytes], on_text: Callable[[bytes], None]) -> Iterator[tuple[str, bytes]]:
    """Each with its node. `on_text` gets all that is no part of one."""
    pieces = defaultdict(list)
    for line in lines:
        text, _, rest = line.partition(MARK)
        if text:
            on_text(text)
        if piece := PIECE_LINE.fullmatch(rest):
            pieces[piece[1]].append(piece[3])
            if piece[2] == b"end":
                yield os.fsdecode(piece[1]), b"".join(pieces.pop(piece[1]))
