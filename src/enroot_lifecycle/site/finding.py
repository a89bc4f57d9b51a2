"""A problem that `doctor` or `lint` has found."""

from dataclasses import dataclass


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


@dataclass(frozen=True)
class Problem:
    """A kind of finding. Its id stays the same in every release, since sites filter by it."""

    id: str
    severity: str
    symptom: str
    fix: str

    def at(self, file: str, line: int | None, message: str, fix: str = "") -> Finding:
        return Finding(self.id, self.severity, file, line, message, self.symptom, fix or self.fix)
