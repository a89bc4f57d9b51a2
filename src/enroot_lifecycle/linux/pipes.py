"""Pipes that carry gigabytes."""

import fcntl
from contextlib import suppress

BYTES = 1 << 20


def widen(pipe: int) -> None:
    """At the usual 64 KiB, both ends spend their time waking each other. A user has only so many of these."""
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, BYTES)
