"""The PATH that slurmd's unit gives it, read as systemd reads it."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted

# Of two files with one name, the one in the earlier directory holds.
DIRECTORIES = [f"{top}/systemd/system" for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")]


def path_set(root: Path, without: str) -> str | None:
    """None if nothing sets one, but for the drop-in `without`."""
    values: dict[str, list[str]] = {"Environment": [], "EnvironmentFile": []}
    for file in _files(root):
        for key, value in _lines(root, file, " ") if file != without else ():
            if key in values:
                values[key] = [*values[key], value] if value else []
    found = None
    for value in values["Environment"]:
        # systemd passes over a line with an open quote.
        with suppress(ValueError):
            for word in shlex.split(value):
                found = word[5:].replace("%%", "%") if word.startswith("PATH=") else found
    # A file overrides Environment=, wherever it is named.
    for pattern in values["EnvironmentFile"]:
        for file in rooted.glob(root, pattern.removeprefix("-")):
            found = path_in(root, file) or found
    return found


def path_in(root: Path, environment_file: str) -> str | None:
    """No shell reads such a file: `export` spoils a line, and $PATH or a # after the value is text."""
    value = dict(_lines(root, environment_file, "")).get("PATH", "")
    if not value.startswith(("'", '"')):
        return re.sub(r"\\(.)", r"\1", value) or None
    try:
        return "".join(shlex.split(value))
    except ValueError:
        raise BadInput(f"{environment_file}: a quote in PATH is never closed", "close it") from None


def _files(root: Path) -> list[str]:
    units = [path for each in DIRECTORIES for path in rooted.glob(root, f"{each}/slurmd.service")]
    below = [f"{each}/{name}" for name in ("service.d", "slurmd.service.d") for each in reversed(DIRECTORIES)]
    return [*units[:1], *rooted.drop_ins(root, below)]


def _lines(root: Path, file: str, joint: str) -> Iterator[tuple[str, str]]:
    """`joint` takes the place of a backslash at the end of a line."""
    text = rooted.read_text(root, file) if rooted.under(root, file).is_file() else ""
    text = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text.replace("\r\n", "\n"))
    for line in text.replace("\\\n", joint).split("\n"):
        key, equals, value = line.partition("=")
        if equals:
            yield key.strip(), value.strip()
