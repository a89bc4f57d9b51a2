"""Prints what many nodes answer. Each command returns its exit code."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from enroot_lifecycle.cleanup import savings as ledgers
from enroot_lifecycle.cli import common, evict, savings
from enroot_lifecycle.cli.common import say_all
from enroot_lifecycle.cli.sweep_report import report_lines
from enroot_lifecycle.config import values
from enroot_lifecycle.fleet import answers, doctor, log, reported, ssh, status
from enroot_lifecycle.fleet.answers import Answer, Json, contents, folded, unanswered
from enroot_lifecycle.state import reports

T = TypeVar("T")

LOG_SECONDS, STATUS_SECONDS = 60, 120
# Above the default sweep.timeout, and the time that a smoke test may wait in the queue and run.
SWEEP_SECONDS, SMOKE_SECONDS = 660, 600
CONNECTING_SECONDS = 35
REPORTS = {"status": reports.STATUS, "savings": reports.SAVINGS}


@dataclass(frozen=True)
class Question:
    nodes: Sequence[str]
    arguments: Sequence[str]
    options: dict[str, Any]
    seconds: int | None
    directory: str | None  # of the reports, if those answer in place of the nodes

    def ask(self, read: Callable[[Json], T], usual_seconds: int) -> list[Answer[T]]:
        if self.directory:
            name, seconds = REPORTS[self.arguments[0]], self.seconds or reported.SECONDS
            texts = reported.texts(self.directory, name, self.nodes or None, seconds)
            if not texts:
                whom = "you " if os.geteuid() else ""
                common.say(f"no node has left {whom}a report in {self.directory}; each sweep does", err=True)
            return [answers.from_report(node, texts.pop(node), read) for node in list(texts)]
        captures = ssh.run(self.nodes, [*self.arguments, "--json"], self.seconds or usual_seconds)
        return [answers.understand(node, captures.pop(node), read) for node in self.nodes]

    def print_json(self, usual_seconds: int, read: Callable[[Json], Json] = dict) -> list[Answer[Json]]:
        found = self.ask(read, usual_seconds)
        common.print_json(nodes=self.as_json(found))
        return found

    def as_json(self, found: Sequence[Answer[Json]]) -> list[Json]:
        return [
            {"node": each.node, "exit_code": each.exit_code, "error": each.error, "answer": each.content}
            | ({"reported": each.reported} if self.directory else {})
            for each in found
        ]


def _finish(found: Sequence[Answer[Any]]) -> int:
    say_all(unanswered(found), err=True)
    return answers.exit_code(found)


def _status(question: Question) -> int:
    if question.options["as_json"]:
        return _finish(question.print_json(STATUS_SECONDS))
    statuses = contents(found := question.ask(status.read, STATUS_SECONDS))
    if statuses and not question.options["summary"]:
        ages = (["report", *each] for each in answers.ages(found))
        common.print_table([["WHAT", "VALUE", "NODES"], *status.rows(statuses), *ages])
        click.echo()
        table = status.containers(statuses)
        common.print_table(table if table[1:] else [])
        if (more := list(status.left_out(statuses, table))) or table[1:]:
            say_all([*more, ""])
        if lines := status.fullest_disk(statuses):
            say_all([*lines, ""])
    common.say(status.summary(statuses, len(found)))
    return _finish(found)


def _log(question: Question) -> int:
    if question.options["as_json"]:
        return _finish(question.print_json(LOG_SECONDS))
    logs = contents(found := question.ask(log.read, LOG_SECONDS))
    say_all(log.lines(logs))
    if logs and not any(logs.values()):
        common.say("no entries on the nodes that answered", err=True)
    return _finish(found)


def _savings(question: Question) -> int:
    start = savings.start_of(question.options["since"])

    def read(found: Json) -> Json:
        figures = ledgers.totals(found["rows"], start) if question.directory else found
        return {"format": 1, "since": start, **{name: figures[name] + 0 for name in ledgers.FIGURES}}

    of_nodes = contents(found := question.ask(read, LOG_SECONDS))
    total = {name: round(sum(each[name] for each in of_nodes.values()), 2) for name in ledgers.FIGURES}
    if question.options["as_json"]:
        common.print_json(since=start, **total, nodes=question.as_json(found))
    elif of_nodes:
        say_all(savings.lines(total, start, answers.counted(list(of_nodes))))
        say_all(f"reports {age}: {nodes}" for age, nodes in answers.ages(found))
    return _finish(found)


def _sweep(question: Question) -> int:
    seconds = SWEEP_SECONDS + values.duration(question.options["spread"])
    if question.options["as_json"]:
        return _finish(question.print_json(seconds))
    reports = contents(found := question.ask(lambda report: list(report_lines(report)), seconds))
    if not question.options["quiet"]:
        say_all(folded({node: lines[:-1] for node, lines in reports.items()}))
        say_all(folded({node: lines[-1:] for node, lines in reports.items()}))
        say_all(folded({each.node: answers.complaints(each) for each in found}), err=True)
    return _finish(found)


def _evict(question: Question) -> int:
    if question.options["as_json"]:
        return _finish(question.print_json(SWEEP_SECONDS))
    say_all(
        folded(contents(found := question.ask(lambda outcome: list(evict.lines(outcome)), SWEEP_SECONDS)))
    )
    return _finish(found)


def _doctor(question: Question) -> int:
    options = question.options
    seconds = CONNECTING_SECONDS + options["timeout"] + (SMOKE_SECONDS if options["submit"] else 0)
    found: Sequence[Answer[Any]]
    if options["as_json"]:
        found = question.print_json(seconds, doctor.checked)
        reports = [doctor.read(each.content) if each.content else None for each in found]
    else:
        found = question.ask(doctor.read, seconds)
        reports = [each.content for each in found]
        common.say(doctor.summary(found))
        if not options["one_line"]:
            say_all(doctor.lines(contents(found)))
    if not options["one_line"]:
        say_all(unanswered(found), err=True)
    return doctor.exit_code(reports)


COMMANDS = {
    "status": _status,
    "log": _log,
    "sweep": _sweep,
    "doctor": _doctor,
    "savings": _savings,
    "evict": _evict,
}
