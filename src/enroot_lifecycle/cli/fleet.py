"""Prints what many nodes answer. Each command returns its exit code. This module needs ClusterShell."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.sweep_report import report_lines
from enroot_lifecycle.config import values
from enroot_lifecycle.fleet import answers, doctor, log, ssh, status
from enroot_lifecycle.fleet.answers import Answer, Json, contents, folded, unanswered

T = TypeVar("T")

LOG_SECONDS, STATUS_SECONDS = 60, 120
# Above the default sweep.timeout, and the time that a smoke test may wait in the queue and run.
SWEEP_SECONDS, SMOKE_SECONDS = 660, 600
CONNECTING_SECONDS = 35


@dataclass(frozen=True)
class Question:
    nodes: Sequence[str]
    arguments: Sequence[str]
    options: dict[str, Any]
    seconds: int | None

    def ask(self, read: Callable[[Json], T], usual_seconds: int) -> list[Answer[T]]:
        captures = ssh.run(self.nodes, [*self.arguments, "--json"], self.seconds or usual_seconds)
        return [answers.understand(node, captures.pop(node), read) for node in self.nodes]

    def print_json(self, usual_seconds: int, read: Callable[[Json], Json] = dict) -> list[Answer[Json]]:
        found = self.ask(read, usual_seconds)
        common.print_json(
            nodes=[
                {"node": each.node, "exit_code": each.exit_code, "error": each.error, "answer": each.content}
                for each in found
            ]
        )
        return found


def _say(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        common.say(line, err)


def _finish(found: Sequence[Answer[Any]]) -> int:
    _say(unanswered(found), err=True)
    return answers.exit_code(found)


def _status(question: Question) -> int:
    if question.options["as_json"]:
        return _finish(question.print_json(STATUS_SECONDS))
    statuses = contents(found := question.ask(status.read, STATUS_SECONDS))
    if statuses and not question.options["summary"]:
        common.print_table([["WHAT", "VALUE", "NODES"], *status.rows(statuses)])
        click.echo()
    common.say(status.summary(statuses, len(found)))
    return _finish(found)


def _log(question: Question) -> int:
    if question.options["as_json"]:
        return _finish(question.print_json(LOG_SECONDS))
    logs = contents(found := question.ask(log.read, LOG_SECONDS))
    _say(log.lines(logs))
    if logs and not any(logs.values()):
        common.say("no entries on the nodes that answered", err=True)
    return _finish(found)


def _sweep(question: Question) -> int:
    seconds = SWEEP_SECONDS + values.duration(question.options["spread"])
    if question.options["as_json"]:
        return _finish(question.print_json(seconds))
    reports = contents(found := question.ask(lambda report: list(report_lines(report)), seconds))
    if not question.options["quiet"]:
        _say(folded({node: lines[:-1] for node, lines in reports.items()}))
        _say(folded({node: lines[-1:] for node, lines in reports.items()}))
        _say(folded({each.node: answers.complaints(each) for each in found}), err=True)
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
            _say(doctor.lines(contents(found)))
    if not options["one_line"]:
        _say(unanswered(found), err=True)
    return doctor.exit_code(reports)


COMMANDS = {"status": _status, "log": _log, "sweep": _sweep, "doctor": _doctor}
