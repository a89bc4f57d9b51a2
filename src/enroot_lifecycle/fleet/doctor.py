"""`doctor` across nodes: each finding once, and Nagios's verdict on the worst node."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from enroot_lifecycle.doctor.examine import CRITICAL, OK, STATUS_NAMES, UNKNOWN, WARNING, Report
from enroot_lifecycle.doctor.strategy import Strategy
from enroot_lifecycle.fleet.answers import Answer, Json, counted, folded, nodes_by_fact, without_name
from enroot_lifecycle.site.finding import Finding

WORST_FIRST = (CRITICAL, UNKNOWN, WARNING, OK)
# A size, a share or a duration.
FIGURE = re.compile(r"(?<!\S)[\d.]+( ([KMGT]i)?B|[%dhms])(?!\w)")


def read(found: Json) -> Report:
    """Later versions may add keys."""

    def finding(given: Mapping[str, Any]) -> Finding:
        words: dict[str, Any] = {field.name: str(given[field.name]) for field in fields(Finding)}
        return replace(Finding(**words), line=int(given["line"] or 0))

    def checks(key: str) -> list[dict[str, str]]:
        return [{"check": str(entry["check"]), "reason": str(entry["reason"])} for entry in found[key]]

    report = Report(
        list(map(finding, found["findings"])), checks("skipped"), checks("errors"), smoke=found["smoke"]
    )
    if faster := found["faster"]:
        report.faster = str(faster)
    if made := found["containers"]:
        report.containers = Strategy(**{field.name: made[field.name] for field in fields(Strategy)})
    # Whatever cannot be printed fails now, while it is still one node's fault.
    list(report.lines())
    return report


def checked(found: Json) -> Json:
    read(found)
    return found


def exit_code(reports: Iterable[Report | None]) -> int:
    """None stands for a node that gave no answer."""
    return min((report.status if report else UNKNOWN for report in reports), key=WORST_FIRST.index)


def summary(answers: Sequence[Answer[Report]]) -> str:
    nodes = nodes_by_fact(
        {each.node: [STATUS_NAMES[each.content.status].lower() if each.content else ""] for each in answers}
    )
    order = ["critical", "", "unknown", "warning", "ok"]
    parts = [
        f"{f'{word} on' if word else 'no answer from'} {counted(nodes[word])}"
        for word in order
        if word in nodes
    ]
    return f"{STATUS_NAMES[exit_code(each.content for each in answers)]}: {'; '.join(parts)}"


def lines(reports: Mapping[str, Report]) -> Iterator[str]:
    yield from _findings(reports)
    # The reasons belong to their way, so nodes fold only if they agree on all of its lines.
    ways = {
        node: [without_name("\n".join(report.containers.lines()), node)]
        for node, report in reports.items()
        if report.containers
    }
    others = {
        node: [
            without_name(line, node)
            for line in replace(report, findings=[], containers=None, faster=None).lines()
        ]
        for node, report in reports.items()
    }
    for text in (*folded(ways), *folded(others)):
        yield from text.split("\n")
    # Each node has waited for a time of its own.
    advice = nodes_by_fact(
        {node: [FIGURE.sub("", each.faster)] for node, each in reports.items() if each.faster}
    )
    for nodes in sorted(advice.values(), key=len, reverse=True)[:1]:
        yield f"{counted(nodes)}: to go faster: {reports[nodes[0]].faster}"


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
