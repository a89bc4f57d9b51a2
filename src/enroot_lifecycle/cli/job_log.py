"""`log --job` on a login node: each container of the job, on all its nodes."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from enroot_lifecycle.cli import in_job
from enroot_lifecycle.cli.common import print_json, say
from enroot_lifecycle.cli.slurm import slurm_of
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.fleet import reported
from enroot_lifecycle.job import history
from enroot_lifecycle.job.history import Event
from enroot_lifecycle.job.node_logs import NodeLogs
from enroot_lifecycle.stack.slurm_tools import Allocation
from enroot_lifecycle.text import duration

MADE_AS = {
    "store": "made as an overlay on the node's unpacked copy",
    "layers": "made as an overlay on the image's layers",
    "trusted": "made as an overlay on the mounted image",
    "lazy": "made as an overlay that reads the image through FUSE",
    "extract": "unpacked into a directory of its own",
    "enroot": "unpacked by enroot",
}
OUTCOMES = {
    "found": "already there",
    history.MAKING: "still being made",
    history.FETCHING: "still being fetched",
    "saving": "still being saved",
}


def show(
    settings: Settings, cluster: str, job: int, as_json: bool, directory: str | None, may_ask: bool
) -> None:
    """`directory` holds the reports. With it, only a running job is asked: by a step, which needs no room."""
    slurm = slurm_of(settings)
    try:
        components = slurm.find(job)
    except Failure:
        # The reports outlast Slurm's memory of a job, and its outages.
        if not directory:
            raise
        components = []
    if components and os.geteuid() not in (0, components[0].uid):
        raise Failure(f"job {job} is another user's", "only its owner and root can read its log")
    logs = NodeLogs(slurm, settings, in_job.cluster_args(cluster), in_job.tell)
    for component in components:
        if may_ask and component.nodes:
            logs.gather(component, may_submit=not directory)
    times = _add_reports(logs, directory, job, components) if directory else {}
    if as_json:
        logged = sorted((event for each in logs.events.values() for event in each), key=lambda e: e["time"])
        state = components[0].state if components else None
        print_json(
            state=state, events=logged, containers=logs.containers, unreached=logs.unreached, reported=times
        )
    else:
        _print(components, logs, from_reports=bool(times))
        if times:
            say("")
        for age, nodes in reported.ages(times).items():
            say(f"from reports {age}: {slurm.fold(nodes)}; the next sweep adds what has happened since")
        empty = any(not logs.events.get(node) for node in times)
        if components and (empty or reported.NONE in logs.unreached.values()):
            say(
                "hint: a job shows in the reports after its nodes' next sweep;"
                f" `log --job {job} --through-slurm` asks them now, by a short job",
                err=True,
            )
    if any(component.state == "COMPLETING" for component in components):
        in_job.tell("while a job is completing, Slurm names only some of its nodes; ask again shortly")
    sys.exit(1 if logs.unreached else 0)


def _add_reports(
    logs: NodeLogs, directory: str, job: int, components: Sequence[Allocation]
) -> dict[str, float]:
    """For the nodes that have not answered. Returns when each left its report."""
    jobs = {job, *(each for component in components for each in (component.job, component.leader))}
    if components:
        nodes = [
            node for each in components for node in logs.slurm.expand(each.nodes) if node not in logs.events
        ]
        found = reported.logs(directory, nodes, jobs) if nodes else {}
    else:
        every = reported.logs(directory, None, jobs)
        found = {node: log for node, log in every.items() if isinstance(log, str) or log["events"]}
        if not found:
            hint = "check the id; a job shows in the reports after its nodes' next sweep"
            raise Failure(f"neither Slurm nor any report that you can read knows job {job}", hint)
    logs.add(found)
    return {node: log["time"] for node, log in found.items() if isinstance(log, dict)}


def _print(components: Sequence[Allocation], logs: NodeLogs, from_reports: bool) -> None:
    fold, containers, unreached = cache(logs.slurm.fold), logs.containers, logs.unreached
    for component in components:
        where = f"on {component.nodes}" if component.nodes else "and has no nodes"
        say(f"job {component.job} is {component.state}, {where}")
    alike: dict[tuple[str, ...], list[Event]] = defaultdict(list)
    for event in sorted(containers, key=lambda event: event["time"]):
        what = MADE_AS.get(str(event.get("strategy"))) or OUTCOMES.get(event["action"]) or event["action"]
        image, digest, why, hint = (str(event.get(key, "")) for key in ("image", "digest", "reason", "hint"))
        alike[event["name"], what, image.removesuffix(f"@{digest}"), digest, why, hint].append(event)
    for (name, what, *more), each in alike.items():
        say("")
        say(f"{name} on {fold(tuple(sorted({event['node'] for event in each})))}: {what}{_times(each)}")
        for label, text in zip(("image:", "digest:", "why:", "hint:"), more, strict=True):
            if text:
                say(f"  {label:8}{text}")
    if (not components or any(component.nodes for component in components)) and not (containers or unreached):
        # A report may be older than the job.
        said = "the reports show" if from_reports else "its nodes have logged"
        say(f"{said} no container for it")
    for why in dict.fromkeys(unreached.values()):
        nodes = fold(tuple(node for node in unreached if unreached[node] == why))
        say(f"enroot-lifecycle: no answer from {nodes}: {why}", err=True)


def _times(each: Sequence[Event]) -> str:
    if not any(seconds := sorted(event["seconds"] for event in each)):
        return ""
    spelled = (duration(s) if s >= 1 else f"{s:.2g}s" for s in (seconds[0], seconds[-1]))
    word = "in" if each[0]["action"] in ("made", "fetched", "saved") else "after"
    return f", {word} {' to '.join(dict.fromkeys(spelled))}"
