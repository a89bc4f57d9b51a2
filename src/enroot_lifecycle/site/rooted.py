"""A node's files, read from the node itself or from an image of it that lies under another root."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from enroot_lifecycle.errors import BadInput, explain, systems_reason
from enroot_lifecycle.linux.paths import walk

MAX_BYTES = 4 << 20
MAX_PROGRAM_BYTES = 64 << 20


def under(root: Path, path: str) -> Path:
    """Where the node's `path` lies. Links resolve as in a chroot, so none leads out of `root`."""

    def step(here: str, name: str, _: str) -> str | None:
        try:
            return None if name == ".." else os.readlink(root / here[1:] / name)
        except (OSError, ValueError):
            return None

    try:
        return root / walk("/", path, step)[1:]
    except OSError as error:
        raise BadInput(explain(error).message, "remove the loop of links") from None


def locate(root: Path, path: str) -> Path:
    """Where the name itself lies, be it a link. Two spellings of one name give the same."""
    return under(root, os.path.dirname(path)) / os.path.basename(path)


def same_file(root: Path, one: str, other: str) -> bool:
    """Whether both lead to one place, where nothing need be yet."""
    return one.startswith("/") and under(root, one) == under(root, other)


def tidy(root: Path, path: str) -> str:
    """As normpath, except that a `..` after a link leads where the kernel would go."""
    above, dots, rest = f"{path}/".rpartition("/../")
    if dots and path.startswith("/"):
        path = os.path.join("/", under(root, above + dots).relative_to(root), rest.lstrip("/"))
    return os.path.normpath(path)


def exists(root: Path, path: str) -> bool:
    return os.path.exists(under(root, path))


def is_executable(root: Path, path: str) -> bool:
    """For root, who runs the hooks; whoever asks."""
    real = under(root, path)
    return os.path.isfile(real) and bool(real.stat().st_mode & 0o111)


def glob(root: Path, pattern: str) -> list[str]:
    """The node's paths that match, as glob(3) gives them: sorted, and with no hidden names."""
    found = [""]
    for part in filter(None, pattern.split("/")):
        if not re.search(r"[*?[]", part):
            found = [f"{above}/{part}" for above in found if os.path.lexists(under(root, above) / part)]
            continue
        found = [
            f"{above}/{name}"
            for above in found
            if os.path.isdir(directory := under(root, above))
            for name in sorted(fnmatch.filter(os.listdir(directory), part.replace("[^", "[!")))
            if part.startswith(".") or not name.startswith(".")
        ]
    return found


def drop_ins(root: Path, directories: Iterable[str]) -> list[str]:
    """As systemd reads them: by name, and of two with one name only the later directory's."""
    files = {os.path.basename(path): path for each in directories for path in glob(root, f"{each}/*.conf")}
    return [files[name] for name in sorted(files)]


def read_bytes(root: Path, path: str, limit: int = MAX_BYTES) -> bytes:
    try:
        real = under(root, path)
        if real == root / "dev/null":
            return b""
        # Opening a FIFO would wait for ever, and opening a device may act on it.
        if not stat.S_ISREG(real.stat().st_mode):
            raise BadInput(f"{path}: is not a regular file", "name a file")
        with real.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        hint = "run this as root" if isinstance(error, PermissionError) else "check the path"
        raise BadInput(f"{path}: {systems_reason(error)}", hint) from None
    if len(data) > limit:
        raise BadInput(f"{path}: is larger than {limit >> 20} MiB", "check that this is the right file")
    return data


def peek(root: Path, path: str) -> bytes:
    """For a search in a file that may be a program. Empty if it cannot be read."""
    try:
        return read_bytes(root, path, MAX_PROGRAM_BYTES)
    except BadInput:
        return b""


def read_text(root: Path, path: str) -> str:
    """Line ends and byte-order marks stay, since Slurm, enroot and the shell do not drop them either."""
    data = read_bytes(root, path)
    if b"\0" in data:
        raise BadInput(f"{path}: holds NUL bytes, so it is UTF-16 or not text", "save the file as UTF-8")
    if b"\r" in data.rstrip() and b"\n" not in data:
        raise BadInput(
            f"{path}: its lines end in CR alone, so it reads as one", "save it with Unix line ends"
        )
    return data.decode(errors="surrogateescape")
