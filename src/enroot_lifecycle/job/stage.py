"""Makes an image ready on many nodes: one imports it, sbcast carries it, and each stocks its store."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.images import delivery
from enroot_lifecycle.images.image import opened
from enroot_lifecycle.job import stage_nodes, stage_steps, stage_task
from enroot_lifecycle.job.context import PATIENCE_SECONDS, Tell
from enroot_lifecycle.job.stage_steps import Allocation, Answer, Step
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack import reference

READY, TEMPORARY, SKIPPED, FAILED = "ready", "temporary", "skipped", "failed"
# How long a node may keep the others waiting. The service gives up on an unpacking well before.
LOOK_SECONDS, WORK_SECONDS = 300, 3600
WAYS = {"trusted": "a trusted image, which needs no unpacking", "in the store": "already in the store"}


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


def _left_out(choice: stage_nodes.Choice) -> dict[str, Result]:
    results = {node: Result(FAILED, f"the node is {state}") for node, state in choice.unusable.items()}
    return results | {node: Result(SKIPPED, f"the node is {state}") for node, state in choice.skipped.items()}


def stage(
    image: str, local: LocalFile | None, choice: stage_nodes.Choice, more: Sequence[str], on_phase: Tell
) -> dict[str, Result]:
    """Each node's result."""
    if choice.is_empty:
        return _left_out(choice)
    with stage_steps.allocation(choice, more, lambda: on_phase("Waiting for the nodes")) as allocation:
        staging = Staging(allocation, choice.own is not None, on_phase)
        if reference.is_file(image):
            staging.stage_file(image, local)
        else:
            staging.stage_reference(image)
    return _left_out(choice) | staging.results


class Staging:
    """A node that has a result takes no part in later steps."""

    def __init__(self, allocation: Allocation, in_own_job: bool, on_phase: Tell) -> None:
        self.allocation, self.in_own_job, self.on_phase = allocation, in_own_job, on_phase
        self.results: dict[str, Result] = {}

    def stage_reference(self, image: str) -> None:
        found = self._ask(self.allocation.nodes, "survey", {"image": image}, "Looking", LOOK_SECONDS)
        for nodes in _alike(found):
            if source := self._import(
                image, sorted(nodes, key=lambda node: -found[node].get("confirmed", 0))
            ):
                node, fetched = source
                order = {"image": image} | {
                    key: fetched.get(key, 0) for key in ("digest", "size", "confirmed")
                }
                self._deliver([other for other in nodes if other != node], order, found[node]["cache"], node)
                self._stock(nodes, order)

    def _import(self, image: str, nodes: list[str]) -> tuple[str, Answer] | None:
        """The node that now has it. One failure may be a node's own; two are taken for the image's."""
        for node in nodes[:2]:
            if fetched := self._ask([node], "fetch", {"image": image}, "", PATIENCE_SECONDS):
                return node, fetched[node]
        cause = self.results[node]
        self._fail(nodes, f"the import on {node} failed: {cause.reason}", cause.hint)
        return None

    def stage_file(self, image: str, local: LocalFile | None) -> None:
        found = self._ask(self.allocation.nodes, "survey", {"image": image}, "Looking", LOOK_SECONDS)
        unseen = {
            node: answer.get("unseen", f"{image} is a different file on that node")
            for node, answer in found.items()
            if "unseen" in answer or (local and answer["fingerprint"] != local.fingerprint)
        }
        # One node's broken mount is no reason to copy a shared file to all the others.
        if not (local and unseen and (len(unseen) == len(found) or MountTable().is_local(local.path))):
            for node, why in unseen.items():
                self._fail([node], why, "check the path, or run stage on a host that has the file")
            self._stock(found, {"image": image})
            return
        # A step names one path for all its nodes, so those that see the file get a copy too.
        name = delivery.reference_for(local.path, f"{local.version} {local.fingerprint}")
        order = {"image": name, "size": local.size}
        for nodes in _alike(found):
            self._deliver(nodes, order, found[nodes[0]]["cache"], local)
            self._stock(nodes, order, renamed=True)

    def _deliver(self, nodes: list[str], order: Answer, cache: str, source: str | LocalFile) -> None:
        order = order | {"token": os.urandom(8).hex()}
        # sbcast writes to every node of a step, and gives up on all if one fails. So the step is started
        # again until it has only nodes that lack the image and can take it.
        while nodes := self._open(nodes):
            with self.allocation.start(nodes, "receive", order) as step:
                said = self._hear(step, nodes, "Looking in the caches", LOOK_SECONDS)
                if not all("step" in said.get(node, {}) for node in nodes):
                    nodes = [node for node in nodes if node not in said or "step" in said[node]]
                    continue
                self.on_phase(f"Sending the image to {(hostlist := stage_nodes.fold(nodes))}")
                address = f"{self.allocation.sbcast_job}.{said[nodes[0]]['step']}"
                try:
                    self._send(source, order, address, hostlist, delivery.landing_file(cache, order["token"]))
                except Failure as error:
                    self._fail(nodes, error.message, error.hint or "")
                    return
                step.go_on()
                said = self._hear(step, nodes, "Writing to the caches", WORK_SECONDS)
                nodes = [node for node in nodes if node not in said]

    def _send(self, source: str | LocalFile, order: Answer, step: str, nodes: str, target: str) -> None:
        if isinstance(source, LocalFile):
            stage_task.broadcast(source.path, step, nodes, target)
            if inspect(source.path) != source:
                raise Failure(f"{source.path} changed while it was sent", "stage it again once it is written")
            return
        order = order | {"step": step, "nodes": nodes, "target": target}
        with self.allocation.start([source], "send", order) as sender:
            answer = sender.answers(1, PATIENCE_SECONDS).get(source)
        if not answer or "error" in answer:
            raise Failure(answer["error"] if answer else f"{source} stopped sending the image")

    def _stock(self, nodes: Collection[str], order: Answer, renamed: bool = False) -> None:
        order = order | {"job": self.allocation.part.job}
        for node, answer in self._ask(nodes, "stock", order, "Unpacking", WORK_SECONDS).items():
            name, why = answer["path"] if renamed else None, answer.get("fleeting")
            if not why:
                self.results[node] = Result(READY, WAYS.get(answer["way"]) or answer["way"], image=name)
            elif self.in_own_job:
                self.results[node] = Result(
                    TEMPORARY, f"it will not outlast this job, since {why}", image=name
                )
            else:
                self._fail(
                    [node], f"it cannot stay, since {why}", "ask the admin, or stage it inside the job"
                )

    def _open(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node not in self.results]

    def _ask(
        self, nodes: Collection[str], action: str, order: Answer, phase: str, seconds: float
    ) -> dict[str, Answer]:
        """The answers of the nodes that succeeded. The others get their results."""
        said: dict[str, Answer] = {}
        while left := self._open(node for node in nodes if node not in said):
            with self.allocation.start(left, action, order) as step:
                said |= self._hear(step, left, phase, seconds)
        return said

    def _hear(self, step: Step, nodes: Collection[str], phase: str, seconds: float) -> dict[str, Answer]:
        """A node gets neither an answer nor a result if the loss of another may have ended its task."""

        def show(done: int) -> None:
            if phase:
                self.on_phase(f"{phase}: {done} of {len(nodes)} nodes done")

        show(0)
        said = step.answers(len(nodes), seconds, show)
        for node, answer in said.items():
            if "error" in answer:
                self._fail([node], answer["error"], answer.get("hint", ""))
        if silent := [node for node in nodes if node not in said]:
            lost = self.allocation.lost(silent)
            why = "Slurm can start no step there" if lost else "the node never answered"
            why = why if self.allocation.holder.is_running() else "the job has ended"
            self._fail(lost or silent, why, "srun's messages above may say why")
        return {node: said[node] for node in self._open(said)}

    def _fail(self, nodes: Iterable[str], reason: str, hint: str = "") -> None:
        self.results |= dict.fromkeys(nodes, Result(FAILED, reason, hint))


def _alike(found: dict[str, Answer]) -> list[list[str]]:
    """The groups of nodes that one sbcast can serve: with one image, written to one path."""
    groups: dict[tuple[str, str], list[str]] = {}
    for node, answer in found.items():
        groups.setdefault((answer["machine"], answer["cache"]), []).append(node)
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
