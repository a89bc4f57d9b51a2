"""Text for people."""

from __future__ import annotations

import os

SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}


def printable(text: str) -> str:
    """One line with no control characters, so that no user's text can forge an entry or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, limit: int) -> str:
    """Drop the middle: the object comes first in a message, and the cause last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= SECONDS[unit]:
            return f"{round(seconds / SECONDS[unit], 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"


def is_number(text: str) -> bool:
    """Whether this is an id as Slurm and the kernel print one."""
    return text.isascii() and text.isdigit() and len(text) <= 10 and (text == "0" or text[0] != "0")


def redact(text: str) -> str:
    """Without the passwords and tokens that references, URLs and headers may hold."""
    if not any(sign in text for sign in ("@", "?", "Bearer ", "Basic ")):
        return text
    import re

    text = re.sub(r"(^|[\s='\"]|://)([^\s/@:='\"]+):(?!//)\S+@(?!sha256:)", r"\1\2:***@", text)
    text = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)
    return re.sub(r"\b(Bearer|Basic) \S+", r"\1 ***", text)


def digest(text: str, length: int) -> str:
    """Stands for any text in a file's name."""
    # It loads OpenSSL, which a job with no container has no need of.
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]
