"""Runs the checks, and sums them up as Nagios would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from inspect import isfunction
from pathlib import Path
from types import ModuleType

from enroot_lifecycle.doctor import access, enroot, faster, hooks, node, pyxis, service, shared, slurm
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped, gather
from enroot_lifecycle.doctor.strategy import Strategy, choose_strategy
from enroot_lifecycle.errors import explain
from enroot_lifecycle.linux.children import in_child
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.site.finding import Finding

OK, WARNING, CRITICAL, UNKNOWN = range(4)
STATUS_NAMES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
SMOKE_ROOTS = {"overlay": "on an overlay", "fuse": "through FUSE", "unpacked": "on a copy of its own"}


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    # Each with the name of the check and the reason.
    skipped: list[dict[str, str]] = field(default_factory=list)
    errors: list[dict[str, str]] = field(default_factory=list)
    containers: Strategy | None = None
    # Of --smoke: how its unchanged step got its container, the reason in the log, and what else passed.
    smoke: dict[str, str] | None = None
    faster: str | None = None

    @property
    def status(self) -> int:
        if any(finding.severity == "critical" for finding in self.findings):
            return CRITICAL
        return UNKNOWN if self.errors else WARNING if self.findings else OK

    def lines(self) -> Iterator[str]:
        for finding in self.findings:
            yield from finding.lines()
        for label, entries in (("skipped", self.skipped), ("could not check", self.errors)):
            yield from (f"{label}: {entry['check']}: {entry['reason']}" for entry in entries)
        yield from self.containers.lines() if self.containers else ()
        if self.smoke:
            yield f"smoke: {self.smoke['ran']}"
            logged = f"; the log says: {self.smoke['reason']}" if self.smoke["reason"] else ""
            yield f"smoke: an unchanged step ran {SMOKE_ROOTS[self.smoke['way']]}{logged}"
        if self.faster:
            yield f"to go faster: {self.faster}"

    def summary(self, alone: bool = False) -> str:
        """One line. Nagios takes what follows a | for performance data."""
        worst_first = sorted(self.findings, key=lambda finding: finding.severity)
        parts = [f"{first.id}: {first.place}: {first.message}" for first in worst_first[:1]]
        if others := list(dict.fromkeys(finding.id for finding in worst_first))[1:]:
            parts.append(f"also {', '.join(others)}")
        parts += [error["reason"] for error in self.errors[:1]]
        line = f"{STATUS_NAMES[self.status]}: {'; '.join(parts) or 'no findings'}"
        if self.skipped:
            line += f" ({len(self.skipped)} skipped)"
        if self.containers and alone:
            line += f"; {self.containers.summary()}"
        return line.replace("|", "/")


def checks_in(*modules: ModuleType) -> list[Callable[[Facts], Findings]]:
    """Every function that returns Findings is a check. They run in the order of the text."""
    functions = [each for module in modules for each in vars(module).values() if isfunction(each)]
    return [each for each in functions if each.__annotations__.get("return") == Findings]


def judge(facts: Facts) -> Report:
    report = Report()
    for check in checks_in(hooks, slurm, pyxis, enroot, node, access, service, shared):
        with _checking(report, check.__name__.replace("_", "-")):
            report.findings += check(facts)
    with _checking(report, "containers"):
        report.containers = choose_strategy(facts, report.findings)
        report.faster = faster.advice(facts, report.containers, report.findings)
    return report


@contextmanager
def _checking(report: Report, name: str) -> Iterator[None]:
    """One check that fails does not stop the others."""
    try:
        yield
    except Skipped as why:
        report.skipped.append({"check": name, "reason": str(why)})
    except Exception as error:
        report.errors.append({"check": name, "reason": explain(error).with_hint})


def examine(root: Path, cluster: str | None, seconds: float) -> Report:
    """In a child, so that a hung file system gives an answer too."""
    found = in_child(lambda: asdict(judge(gather(root, cluster))), Deadline(seconds), "examining the node")
    findings, made = [Finding(**each) for each in found["findings"]], found["containers"]
    return Report(
        findings, found["skipped"], found["errors"], made and Strategy(**made), faster=found["faster"]
    )
