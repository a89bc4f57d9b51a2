"""Prints what many nodes answer."""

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

# For sweep and evict, above the default sweep.timeout. doctor's are for connecting.
SECONDS = {"log": 60, "savings": 60, "status": 120, "sweep": 660, "evict": 660, "doctor": 35}
# That a smoke test may wait in the queue and run.
SMOKE_SECONDS = 600
REPORTS = {"status": reports.STATUS, "savings": reports.SAVINGS}

Answers = Sequence[Answer[Any]]


@dataclass(frozen=True)
class Question:
    command: str
    arguments: Sequence[str]
    options: dict[str, Any]
    nodes: Sequence[str]
    seconds: int | None
    directory: str | None  # of the reports, if those answer in place of the nodes

    def ask(self, read: Callable[[Json], T]) -> list[Answer[T]]:
        if self.directory:
            name, seconds = REPORTS[self.command], self.seconds or reported.SECONDS
            texts = reported.texts(self.directory, name, self.nodes or None, seconds)
            if not texts:
                whom = "you " if os.geteuid() else ""
                common.say(f"no node has left {whom}a report in {self.directory}; each sweep does", err=True)
            return [answers.from_report(node, texts.pop(node), read) for node in list(texts)]
        words = [self.command, *self.arguments, "--json"]
        captures = ssh.run(self.nodes, words, self.seconds or self._usual_seconds())
        return [answers.understand(node, captures.pop(node), read) for node in self.nodes]

    def _usual_seconds(self) -> int:
        seconds = SECONDS[self.command]
        if self.command == "sweep":
            seconds += values.duration(self.options["spread"])
        elif self.command == "doctor":
            seconds += self.options["timeout"] + (SMOKE_SECONDS if self.options["submit"] else 0)
        return seconds

    def print_json(self, found: Answers, **totals: float) -> None:
        nodes = [
            {"node": each.node, "exit_code": each.exit_code, "error": each.error, "answer": each.content}
            | ({"reported": each.reported} if self.directory else {})
            for each in found
        ]
        common.print_json(**totals, nodes=nodes)


def answer(question: Question) -> int:
    """Returns the exit code."""
    if question.command == "doctor":
        return _doctor(question)
    if question.command == "savings":
        found = _savings(question)
    elif question.options["as_json"]:
        question.print_json(found := question.ask(dict))
    else:
        found = {"status": _status, "log": _log, "sweep": _sweep, "evict": _evict}[question.command](question)
    say_all(unanswered(found), err=True)
    return answers.exit_code(found)


def _status(question: Question) -> Answers:
    statuses = contents(found := question.ask(status.read))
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
    return found


def _log(question: Question) -> Answers:
    logs = contents(found := question.ask(log.read))
    say_all(log.lines(logs))
    if logs and not any(logs.values()):
        common.say("no entries on the nodes that answered", err=True)
    return found


def _savings(question: Question) -> Answers:
    start = savings.start_of(question.options["since"])

    def read(found: Json) -> Json:
        figures = ledgers.totals(found["rows"], start) if question.directory else found
        return {"format": 1, "since": start, **{name: figures[name] + 0 for name in ledgers.FIGURES}}

    of_nodes = contents(found := question.ask(read))
    total = {name: round(sum(each[name] for each in of_nodes.values()), 2) for name in ledgers.FIGURES}
    if question.options["as_json"]:
        question.print_json(found, since=start, **total)
    elif of_nodes:
        say_all(savings.lines(total, start, answers.counted(list(of_nodes))))
        say_all(f"reports {age}: {nodes}" for age, nodes in answers.ages(found))
    return found


def _sweep(question: Question) -> Answers:
    reports = contents(found := question.ask(lambda report: list(report_lines(report))))
    if not question.options["quiet"]:
        say_all(folded({node: lines[:-1] for node, lines in reports.items()}))
        say_all(folded({node: lines[-1:] for node, lines in reports.items()}))
        say_all(folded({each.node: answers.complaints(each) for each in found}), err=True)
    return found


def _evict(question: Question) -> Answers:
    found = question.ask(lambda outcome: list(evict.lines(outcome)))
    say_all(folded(contents(found)))
    return found


def _doctor(question: Question) -> int:
    options = question.options
    found: Answers
    if options["as_json"]:
        question.print_json(found := question.ask(doctor.checked))
        reports = [doctor.read(each.content) if each.content else None for each in found]
    else:
        found = question.ask(doctor.read)
        reports = [each.content for each in found]
        common.say(doctor.summary(found))
        if not options["one_line"]:
            say_all(doctor.lines(contents(found)))
    if not options["one_line"]:
        say_all(unanswered(found), err=True)
    return doctor.exit_code(reports)
