"""`doctor` across nodes: each finding once, and Nagios's verdict on the worst node."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from enroot_lifecycle.doctor.examine import CRITICAL, OK, STATUS_NAMES, UNKNOWN, WARNING, Report
from enroot_lifecycle.doctor.strategy import Strategy
from enroot_lifecycle.fleet.answers import Answer, Output, counted, nodes_by_fact, without_name
from enroot_lifecycle.site.finding import Finding

WORST_FIRST = (CRITICAL, UNKNOWN, WARNING, OK)
# A size, a share or a duration.
FIGURE = re.compile(r"(?<!\S)[\d.]+( ([KMGT]i)?B|[%dhms])(?!\w)")


def read(output: Output, ignored: Collection[str]) -> dict[str, Any]:
    """We leave out the ignored findings here, since a node refuses an id that is newer than it is."""
    found = output.json()
    found["findings"] = [finding for finding in found["findings"] if finding["id"] not in ignored]
    return found | {"status": STATUS_NAMES[_report(found).status]}


def _report(found: Mapping[str, Any]) -> Report:
    """Without the keys that a later release has added."""

    def finding(given: Mapping[str, Any]) -> Finding:
        words: dict[str, Any] = {field.name: str(given[field.name]) for field in fields(Finding)}
        return replace(Finding(**words), line=int(given["line"] or 0))

    def checks(key: str) -> list[dict[str, str]]:
        return [{"check": str(entry["check"]), "reason": str(entry["reason"])} for entry in found[key]]

    report = Report(
        list(map(finding, found["findings"])), checks("skipped"), checks("errors"), smoke=found.get("smoke")
    )
    # An earlier release does not say how it makes containers.
    if made := found.get("containers"):
        report.containers = Strategy(**{field.name: made[field.name] for field in fields(Strategy)})
    # Whatever cannot be printed fails now, while it is still one node's fault.
    list(report.lines())
    return report


def status_of(answer: Answer[dict[str, Any]]) -> int:
    return STATUS_NAMES.index(answer.content["status"]) if answer.content else UNKNOWN


def exit_code(answers: Sequence[Answer[dict[str, Any]]]) -> int:
    return min(map(status_of, answers), key=WORST_FIRST.index)


def summary(answers: Sequence[Answer[dict[str, Any]]]) -> str:
    folded = nodes_by_fact(
        {
            answer.node: [STATUS_NAMES[status_of(answer)].lower() if answer.content else ""]
            for answer in answers
        }
    )
    order = ["critical", "", "unknown", "warning", "ok"]
    parts = [
        f"{f'{word} on' if word else 'no answer from'} {counted(folded[word])}"
        for word in order
        if word in folded
    ]
    return f"{STATUS_NAMES[exit_code(answers)]}: {'; '.join(parts)}"


def lines(found: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    reports = {node: _report(of_node) for node, of_node in found.items()}
    yield from _findings(reports)
    # The reasons belong to their way, so nodes fold only if they agree on all of its lines.
    ways = {
        node: [without_name("\n".join(report.containers.lines()), node)]
        for node, report in reports.items()
        if report.containers
    }
    others = {
        node: [without_name(line, node) for line in replace(report, findings=[], containers=None).lines()]
        for node, report in reports.items()
    }
    for facts in (ways, others):
        for fact, nodes in nodes_by_fact(facts).items():
            yield from f"{counted(nodes)}: {fact}".split("\n")


def _findings(reports: Mapping[str, Report]) -> Iterator[str]:
    """Those that differ only in their figures are one."""
    alike: dict[Finding, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, report in reports.items():
        for finding in dict.fromkeys(report.findings):
            message = without_name(finding.message, node)
            alike[replace(finding, message=FIGURE.sub("", message))][message].append(node)
    for finding in sorted(alike, key=lambda finding: finding.severity != "critical"):
        (message, nodes), *others = alike[finding].items()
        if others:
            message += f" (figures of {nodes[0]})"
        first, *rest = replace(finding, message=message).lines()
        every = list({node for nodes in alike[finding].values() for node in nodes})
        yield from (f"{counted(every)}: {first}", *rest)
