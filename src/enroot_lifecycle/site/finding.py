"""A problem that `doctor` or `lint` has found."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str  # "warning" or "critical"
    file: str
    line: int | None
    message: str
    symptom: str
    fix: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def lines(self) -> list[str]:
        return [
            f"{self.place}: {self.severity}: {self.message} [{self.id}]",
            f"  symptom: {self.symptom}",
            f"  fix: {self.fix}",
        ]


class Problem(NamedTuple):
    """A kind of finding. Its id stays the same in every release, since sites filter by it."""

    severity: str
    symptom: str
    fix: str = ""


warning, critical = partial(Problem, "warning"), partial(Problem, "critical")
