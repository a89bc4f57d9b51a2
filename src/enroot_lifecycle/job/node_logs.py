"""Gathers a job's log from its nodes, from outside the job and with no ssh."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from enroot_lifecycle.config.limits import limits_of
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.job import commands, history, steps
from enroot_lifecycle.job.context import Tell
from enroot_lifecycle.job.history import Event
from enroot_lifecycle.job.stage_nodes import FREE
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.as_user import as_user
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack.slurm_tools import Allocation, SlurmTools
from enroot_lifecycle.state import events

START_SECONDS, SECONDS = 20, 90

# Each node's JSON, or why there is none.
Answers = dict[str, dict[str, Any] | str]


class NodeLogs:
    def __init__(
        self, slurm: SlurmTools, settings: Settings, cluster_args: Sequence[str], tell: Tell
    ) -> None:
        self.slurm, self.settings, self.cluster_args, self.tell = slurm, settings, cluster_args, tell
        self.events: dict[str, list[Event]] = {}
        self.containers: list[Event] = []
        self.unreached: dict[str, str] = {}  # why not

    def gather(self, job: Allocation, may_submit: bool = True) -> None:
        """Of one component."""
        self.add(self._ask(job, may_submit))

    def add(self, answers: Answers) -> None:
        for node, answer in sorted(answers.items()):
            if isinstance(answer, str):
                self.unreached[node] = answer
            elif not (entries := entries_in(answer, node)):
                self.unreached[node] = "its answer is not a log of this version"
            else:
                self.unreached.pop(node, None)
                # Two components may share a node.
                seen = self.events.setdefault(node, [])
                done = [event for event in entries[0] if event not in seen]
                seen += done
                self.containers += history.containers_in([*done, *entries[1]])

    def _ask(self, job: Allocation, may_submit: bool) -> Answers:
        """By a step of the job while it runs, and otherwise by a new job on its nodes that have room."""
        nodes = self.slurm.expand(job.nodes)
        command = [*steps.SELF, "log", "--json", f"--job={job.job}", *self.cluster_args]
        if job.leader != job.job:
            command.append(f"--leader={job.leader}")
        if job.state == "RUNNING" and not job.in_prolog:
            replied, answers = self._ask_as_owner(job, nodes, command)
            if replied:
                return answers
        if not may_submit:
            return {}
        states = self.slurm.states()
        answers = {
            n: f"it is {states.get(n, 'unknown to Slurm')}, so no job can start there now" for n in nodes
        }
        if free := [node for node in nodes if FREE.fullmatch(states.get(node, ""))]:
            where = self.slurm.fold(free)
            self.tell(f"no step can start in job {job.job}, so a short new job reads the log on {where}")
            alike = job if job.uid == os.geteuid() else job.replace(account="", qos="")
            answers |= _run(self.slurm, free, [*alike.like_it(), *steps.small_job(1)], command)[1]
        return answers

    def _ask_as_owner(self, job: Allocation, nodes: list[str], command: list[str]) -> tuple[bool, Answers]:
        options = [*commands.in_job(job.leader, job.group), "--cpus-per-task=1", "--gres=none"]
        if job.uid == os.geteuid():
            return _run(self.slurm, nodes, options, command)
        # Only its owner can start a step in a job, and they must not get root's variables.
        work = partial(_run, SlurmTools(self.slurm.bin_dir, self.slurm.conf, {}), nodes, options, command)
        owner, deadline = Account(uid=job.uid, gid=job.gid), Deadline(SECONDS + START_SECONDS)
        try:
            return as_user(owner, work, deadline, "running srun", limits=limits_of(self.settings))
        except Failure:
            return False, {}


def _run(slurm: SlurmTools, nodes: list[str], options: list[str], command: list[str]) -> tuple[bool, Answers]:
    """Whether any node replied, and the answers."""
    options = [*options, *steps.on_nodes(nodes, "enroot-lifecycle-log"), *steps.INDEPENDENT]
    options += ["--quiet", f"--immediate={START_SECONDS}"]
    with steps.Step(options, command, slurm.environment, show_errors=False) as step:
        replies = step.replies(seconds=SECONDS)
    silence = f"srun failed: {step.last_words}" if step.has_ended else f"it gave no answer in {SECONDS}s"
    answers: Answers = dict.fromkeys(nodes, silence)
    for node in replies.keys() & nodes:
        if (reply := replies[node]).status == 0:
            answers[node] = reply.result or {}
        elif reply.status:
            cause = reply.failure.message if reply.failure else step.last_words
            answers[node] = f"the command failed there: {cause}"
    return bool(replies), answers


def entries_in(answer: dict[str, Any], node: str) -> tuple[list[Event], list[Event]] | None:
    """What is done, and what is under way. The step that answers is the owner's, even when root asks."""
    match {"under_way": [], **answer}:
        case {"format": 1, "events": [*done], "under_way": [*busy]} if all(map(_is_sound, done + busy)):
            return [event | {"node": node} for event in done], [event | {"node": node} for event in busy]
    return None


def _is_sound(event: Event) -> bool:
    return (
        events.is_whole(event)
        and all(isinstance(event.get(key, ""), str) for key in ("action", "name", "digest", "image"))
        and isinstance(event["seconds"], int | float)
        and (event["action"] != "fetched" or "digest" not in event or "image" in event)
    )
