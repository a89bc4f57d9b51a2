"""What the readers of the site's files share: a setting with its place, and the guard on includes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted

BYTE_ORDER_MARK = "\ufeff"
MAX_DEPTH = 32
MAX_FILES = 1000
MAX_TOTAL_BYTES = 4 * rooted.MAX_BYTES


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    file: str  # as on the node
    line: int
    options: Mapping[str, str] = field(default_factory=dict)  # the other pairs on its line

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def pairs(self) -> dict[str, str]:
        return {self.key.lower(): self.value, **self.options}


class Includes:
    """Opens a file and those that it includes, and refuses a loop or a flood of them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._open: dict[Path, str] = {}
        self._files = self._bytes = 0

    @contextmanager
    def reading(self, path: str, place: str = "") -> Iterator[str]:
        try:
            real = rooted.under(self.root, path)
            text = self._read(path, real)
        except BadInput as error:
            raise BadInput(f"{place}: {error.message}" if place else error.message, error.hint) from None
        self._open[real] = path
        yield text
        del self._open[real]

    def _read(self, path: str, real: Path) -> str:
        if real in self._open:
            chain = " -> ".join([*self._open.values(), path])
            raise BadInput(f"include loop: {chain}", "remove one of these includes")
        text = rooted.read_text(self.root, path)
        self._files += 1
        self._bytes += len(text)
        if len(self._open) >= MAX_DEPTH or self._files > MAX_FILES or self._bytes > MAX_TOTAL_BYTES:
            raise BadInput(
                f"the includes pass {MAX_DEPTH} levels, {MAX_FILES} files or {MAX_TOTAL_BYTES >> 20} MiB",
                "check that no file is included many times over",
            )
        return text
