"""Makes an image ready on many nodes: one fetches it, sbcast carries it, and each unpacks it."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.images import delivery
from enroot_lifecycle.images.file import opened
from enroot_lifecycle.job import commands, stage_nodes, stage_task, steps
from enroot_lifecycle.job.context import PATIENCE_SECONDS, Tell
from enroot_lifecycle.job.placement import Component
from enroot_lifecycle.job.reply import PRINTF, Reply
from enroot_lifecycle.job.stage_task import Order
from enroot_lifecycle.job.steps import Step
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack import reference

READY, TEMPORARY, SKIPPED, FAILED = "ready", "temporary", "skipped", "failed"
# How long a node may keep the others waiting. The service gives up on an unpacking well before.
PROBE_SECONDS, LOOK_SECONDS, WORK_SECONDS = 60, 300, 3600
REASONS = {"trusted": "a trusted image, which needs no unpacking", "in the store": "already in the store"}
# One node speaks for all, since a list of nodes can be longer than the lines that srun keeps whole.
HOLD = f"""[ "$SLURM_NODEID" != 0 ] ||
{PRINTF} "$SLURM_STEP_NODELIST" "{{\\"result\\": {{\\"job\\": $SLURM_JOB_ID}}}}"; read -r _; :"""

Answer = dict[str, Any]


@dataclass(frozen=True)
class Result:
    state: str
    reason: str
    hint: str = ""
    image: str | None = None  # what jobs must name, if that is not what the user gave


@dataclass(frozen=True)
class LocalFile:
    path: str
    size: int
    version: str
    fingerprint: str


def inspect(image: str) -> LocalFile | None:
    """None if this host has no such file. The nodes may yet have one."""
    if not (reference.is_file(image) and os.path.lexists(image)):
        return None
    try:
        with opened(image) as found:
            return LocalFile(found.path, found.size, found.version, stage_task.fingerprint(found))
    except Failure as error:
        raise BadInput(error.message, error.hint) from None


def stage(
    image: str,
    local: LocalFile | None,
    choice: stage_nodes.Choice,
    cluster_args: Sequence[str],
    on_phase: Tell,
    layers: bool,
) -> dict[str, Result]:
    """Each node's result. Without `layers`, the nodes' steps need a registry's image as a file."""
    left_out = {node: Result(FAILED, f"the node is {state}") for node, state in choice.unusable.items()}
    left_out |= {node: Result(SKIPPED, f"the node is {state}") for node, state in choice.skipped.items()}
    if choice.is_empty:
        return left_out
    # An idle step holds the nodes, so it takes every option of srun's, and ends with us however we end.
    options = ["--job-name=stage", *choice.options, *steps.INDEPENDENT]
    with Step(options, ["sh", "-c", HOLD], stage_nodes.environment()) as holder:
        match [*holder.replies(1, on_tick=lambda _: on_phase("Waiting for the nodes")).items()]:
            case [(hostlist, Reply(result={"job": job}))]:
                # Until now it was queued, when srun reads no input.
                holder.grace = steps.STOP_SECONDS
            case _:
                hint = "the cause is above; -x leaves a faulty node out"
                raise Failure("srun did not reach the nodes", hint)
        staging = Staging(holder, choice.own or Component(job, job), bool(choice.own), cluster_args, on_phase)
        if reference.is_file(image):
            staging.stage_file(stage_nodes.expand(hostlist), image, local)
        else:
            staging.stage_reference(stage_nodes.expand(hostlist), image, layers)
    return left_out | staging.results


class Staging:
    """A node that has a result takes no part in later steps."""

    def __init__(
        self, holder: Step, job: Component, in_own_job: bool, cluster_args: Sequence[str], on_phase: Tell
    ) -> None:
        self.holder, self.job, self.in_own_job = holder, job, in_own_job
        self.cluster_args, self.on_phase = cluster_args, on_phase
        self.results: dict[str, Result] = {}

    def stage_reference(self, all_nodes: list[str], image: str, layers: bool) -> None:
        found = self._ask(all_nodes, "survey", {"image": image, "layers": layers}, "Looking", LOOK_SECONDS)
        for nodes in _alike(found):
            nodes.sort(key=lambda node: (-found[node]["confirmed"], node))
            order = {"image": image, "layers": found[nodes[0]]["layers"]}
            if source := self._import(nodes, "fetch", order):
                node, fetched = source
                order, cache = order | fetched, found[nodes[0]]["cache"]
                self._deliver(nodes, order, cache, node)
                self._unpack(nodes, self._deliver_layers(nodes, order, cache) if order["layers"] else order)

    def _deliver_layers(self, nodes: list[str], order: Order, cache: str) -> Order:
        """One node downloads all that any lacks. Nodes that lack the same ones are sent them together."""
        groups: dict[tuple[int, ...], list[str]] = {}
        for node, answer in self._ask(nodes, "lacks", order, "Looking in the stores", LOOK_SECONDS).items():
            groups.setdefault(tuple(answer["places"]), []).append(node)
        wanted = sorted({place for places in groups for place in places})
        if not (wanted and (source := self._import(nodes, "download", order | {"places": wanted}))):
            return order
        node, sizes = source[0], dict(zip(wanted, source[1]["sizes"], strict=True))
        for places in filter(None, groups):
            theirs = order | {"places": places, "size": sum(sizes[place] for place in places)}
            self._deliver(groups[places], theirs, cache, node)
        return order | {"source": node}

    def _import(self, nodes: list[str], action: str, order: Order) -> tuple[str, Answer] | None:
        """The node that now has it. One failure may be a node's own; two are taken for the image's."""
        if not (nodes := self._pending(nodes)):
            return None
        for node in nodes[:2]:
            if fetched := self._ask([node], action, order, "", PATIENCE_SECONDS):
                return node, fetched[node]
        cause = self.results[node]
        self._fail(nodes, f"the import on {node} failed: {cause.reason}", cause.hint)
        return None

    def stage_file(self, all_nodes: list[str], image: str, local: LocalFile | None) -> None:
        found = self._ask(all_nodes, "survey", {"image": image}, "Looking", LOOK_SECONDS)
        unseen = {
            node: answer.get("unseen", f"{image} is a different file on that node")
            for node, answer in found.items()
            if "unseen" in answer or (local and answer["fingerprint"] != local.fingerprint)
        }
        # One node's broken mount is no reason to copy a shared file to all the others.
        if not (local and unseen and (len(unseen) == len(found) or MountTable().is_local(local.path))):
            for node, why in unseen.items():
                self._fail([node], why, "check the path, or run stage on a host that has the file")
            self._unpack(found, {"image": image})
            return
        # A step names one path for all its nodes, so those that see the file get a copy too.
        name = delivery.reference_for(local.path, f"{local.version} {local.fingerprint}")
        order = {"image": name, "size": local.size}
        for nodes in _alike(found):
            self._deliver(nodes, order, found[nodes[0]]["cache"], local)
            self._unpack(nodes, order, renamed=True)

    def _deliver(self, nodes: list[str], order: Order, cache: str, source: str | LocalFile) -> None:
        """`source` is a node, or a file of this host."""
        nodes, order = [node for node in nodes if node != source], order | {"token": os.urandom(8).hex()}
        # sbcast writes to every node of a step, and gives up on all if one fails. So the step is started
        # again until it has only nodes that lack the image and can take it.
        while nodes := self._pending(nodes):
            with self._start(nodes, "receive", order) as step:
                said = self._collect(step, nodes, "Looking in the caches", LOOK_SECONDS)
                if not all("step" in said.get(node, {}) for node in nodes):
                    nodes = [node for node in nodes if node not in said or "step" in said[node]]
                    continue
                self.on_phase(f"Sending {_load_of(order)} to {(hostlist := stage_nodes.fold(nodes))}")
                job = self.job.leader if self.job.group is None else f"{self.job.leader}+{self.job.group}"
                target = delivery.landing_file(cache, order["token"])
                try:
                    self._send(source, order, f"{job}.{said[nodes[0]]['step']}", hostlist, target)
                except Failure as error:
                    self._fail(nodes, error.message, error.hint)
                    return
                step.resume()
                said = self._collect(step, nodes, "Writing to the caches", WORK_SECONDS)
                nodes = [node for node in nodes if node not in said]

    def _send(self, source: str | LocalFile, order: Order, step: str, nodes: str, target: str) -> None:
        if isinstance(source, LocalFile):
            stage_task.broadcast(source.path, step, nodes, target)
            if inspect(source.path) != source:
                raise Failure(f"{source.path} changed while it was sent", "stage it again once it is written")
            return
        order = order | {"step": step, "nodes": nodes, "target": target}
        with self._start([source], "send", order) as sender:
            reply = sender.replies(1, PATIENCE_SECONDS).get(source, Reply())
        if reply.result is None:
            raise reply.failure or Failure(f"{source} stopped sending the image")

    def _unpack(self, nodes: Collection[str], order: Order, renamed: bool = False) -> None:
        for node, answer in self._ask(nodes, "unpack", order, "Unpacking", WORK_SECONDS).items():
            name, why = answer["path"] if renamed else None, answer.get("temporary")
            if not why:
                result = Result(READY, REASONS.get(answer["way"]) or answer["way"], image=name)
            elif self.in_own_job:
                result = Result(TEMPORARY, f"it will not outlast this job, since {why}", image=name)
            else:
                hint = "ask the admin, or stage it inside the job"
                result = Result(FAILED, f"it cannot stay, since {why}", hint)
            self.results[node] = result

    def _pending(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node not in self.results]

    def _start(self, nodes: Collection[str], action: str, order: Order) -> Step:
        order = order | {"job": self.job.job, "leader": self.job.leader}
        command = [*steps.SELF, "stage_task", *self.cluster_args, action, json.dumps(order)]
        return self._step(nodes, action, command)

    def _step(self, nodes: Collection[str], name: str, command: Sequence[str]) -> Step:
        options = [*commands.in_job(self.job.leader, self.job.group), *steps.on_nodes(nodes, f"stage-{name}")]
        options += ["--quiet", *steps.INDEPENDENT]
        # A task cleans up when its input ends. A signal would not do: srun makes it a SIGKILL.
        return Step(options, command, stage_nodes.environment(), grace=steps.STOP_SECONDS)

    def _ask(
        self, nodes: Collection[str], action: str, order: Order, phase: str, seconds: float
    ) -> dict[str, Answer]:
        """The answers of the nodes that succeeded. The others get their results."""
        said: dict[str, Answer] = {}
        while left := self._pending(node for node in nodes if node not in said):
            with self._start(left, action, order) as step:
                said |= self._collect(step, left, phase, seconds)
        return said

    def _collect(self, step: Step, nodes: Collection[str], phase: str, seconds: float) -> dict[str, Answer]:
        """A node gets neither an answer nor a result if the loss of another may have ended its task."""

        def show(done: int) -> None:
            if phase:
                self.on_phase(f"{phase}: {done} of {len(nodes)} nodes done")

        show(0)
        replies, hint = step.replies(len(nodes), seconds, show), "srun's messages above may say why"
        for node, reply in replies.items():
            if reply.failure:
                self._fail([node], reply.failure.message, reply.failure.hint)
            elif reply.result is None:
                self._fail([node], f"its task ended with status {reply.status}, and no answer", hint)
        if silent := [node for node in nodes if node not in replies]:
            lost = self._lost(silent)
            why = "Slurm can start no step there" if lost else "the node never answered"
            self._fail(lost or silent, why if self.holder.srun.poll() is None else "the job has ended", hint)
        return {node: replies[node].result or {} for node in self._pending(replies)}

    def _lost(self, nodes: list[str]) -> list[str]:
        """Those where no step can start. srun gives up a whole step for one, so we search by halves."""
        if self.holder.srun.poll() is not None:
            return nodes
        with self._step(nodes, "probe", ["true"]) as probe:
            replies = probe.replies(len(nodes), PROBE_SECONDS)
        left = [node for node in nodes if node not in replies]
        if len(nodes) == 1:
            return left
        halves = left[: len(left) // 2], left[len(left) // 2 :]
        return [node for half in halves if half for node in self._lost(half)]

    def _fail(self, nodes: Iterable[str], reason: str, hint: str = "") -> None:
        self.results |= dict.fromkeys(nodes, Result(FAILED, reason, hint))


def _load_of(order: Order) -> str:
    if "places" in order:
        return f"{len(order['places'])} layer(s)"
    return "the list of layers" if order.get("layers") else "the image"


def _alike(found: dict[str, Answer]) -> list[list[str]]:
    """The groups of nodes that one sbcast can serve: with one image in one form, written to one path."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for node, answer in found.items():
        groups.setdefault((answer["machine"], answer["cache"], answer.get("layers")), []).append(node)
    return list(groups.values())


def grouped(results: dict[str, Result]) -> list[tuple[list[str], Result]]:
    """The nodes that share each result, with the worst last."""
    groups: dict[Result, list[str]] = {}
    for node, result in sorted(results.items()):
        groups.setdefault(result, []).append(node)
    rank = [READY, TEMPORARY, SKIPPED, FAILED].index
    return [(groups[result], result) for result in sorted(groups, key=lambda result: rank(result.state))]


def succeeded(results: dict[str, Result]) -> bool:
    states = {result.state for result in results.values()}
    return bool(states - {SKIPPED}) and FAILED not in states
