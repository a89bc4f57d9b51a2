"""What `stage` has one node do, as the user."""

import copy
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from enroot_lifecycle.config.settings import in_bytes
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import delivery, fetch, layer_list, leases
from enroot_lifecycle.images.blobs import Blobs
from enroot_lifecycle.images.cache_layout import LEASED, digest_of, is_list
from enroot_lifecycle.images.file import SUPERBLOCK, ImageFile, opened
from enroot_lifecycle.job import layered, reply, stage_nodes
from enroot_lifecycle.job.context import PATIENCE_SECONDS, UserContext
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import space_at
from enroot_lifecycle.policy.facts import EXTRACT
from enroot_lifecycle.provision import client
from enroot_lifecycle.provision.upload import Upload
from enroot_lifecycle.stack import reference
from enroot_lifecycle.state.node import keeps_no_idle_entry
from enroot_lifecycle.text import digest, size

# For each block. sbcast's default is Slurm's MessageTimeout, which a busy disk can exceed.
BLOCK_SECONDS = 120
ASK_THE_ADMIN = "ask the admin to run `enroot-lifecycle doctor` on those nodes"

# A task's input: the `image`, the `job` and its `leader`, and what the steps before it have learnt.
# With `layers`, the image's file is the list of those. With `places` in that list, those layers are sent and
# received in place of the file.
Order = dict[str, Any]


def fingerprint(image: ImageFile) -> str:
    """The same on every host that has this image. The superblock holds the time at which it was made."""
    return digest(f"{image.size} {os.pread(image.fd, SUPERBLOCK, 0).hex()}", 24)


def broadcast(file: str, step: str, nodes: str, target: str) -> None:
    """To the step's nodes, which `nodes` names."""
    environment, named = stage_nodes.environment(), [f"--nodelist={nodes}"]
    # Slurm 25.11 ignores the step of a heterogeneous job. Before 25.05 the step is the only way to choose.
    trial = ["sbcast", *named, "--version"]
    if programs.run(trial, Deadline(BLOCK_SECONDS), environment=environment, check=False).status:
        named = []
    command = ["sbcast", f"--jobid={step}", f"--timeout={BLOCK_SECONDS}", *named, file, target]
    programs.run(command, Deadline(PATIENCE_SECONDS), tick=1, environment=environment)


class Task:
    """Each public method is an action, and returns the node's answer."""

    def __init__(self, context: UserContext, order: Order, sent: threading.Event) -> None:
        self.context, self.order, self.sent = context, order, sent

    def survey(self) -> dict[str, Any]:
        found = {"machine": os.uname().machine, "cache": self.context.cache.directory}
        if not reference.is_file(image := self.order["image"]):
            return found | {"confirmed": self._confirmed(image), "layers": self._takes_layers()}
        try:
            with opened(image) as file:
                return found | {"fingerprint": fingerprint(file)}
        except Failure as error:
            return found | {"unseen": error.message}

    def _takes_layers(self) -> bool:
        """Otherwise a file in its cache still spares its steps the import."""
        with suppress(client.Unserved):
            self._require_service()
            return self.order["layers"] and self.context.settings.precreate.strategy != EXTRACT
        return False

    def fetch(self) -> dict[str, Any]:
        try:
            return self._fetch(self.order["layers"])
        except Failure as error:
            if isinstance(error, layered.FINAL) or not self.order["layers"]:
                raise
            self.context.tell(f"it is imported as a file, since {error.message}")
            return self._fetch(False)

    def _fetch(self, layers: bool) -> dict[str, Any]:
        with self.context.image_file(self.order["image"], None, layers=layers) as path:
            found = {"digest": digest_of(path), "size": os.stat(path).st_size}
            return found | {"confirmed": self._confirmed(self.order["image"]), "layers": is_list(path)}

    def _confirmed(self, image: str) -> float:
        known = self.context.cache.resolutions(reference.parse(image), self.order["layers"])
        return known[0].confirmed if known else 0

    def _file(self, arrived: str | None = None) -> AbstractContextManager[str]:
        """The image as the sender had it. A thousand nodes must not each ask the registry."""
        context, said = copy.copy(self.context), (self.order.get("digest"), self.order.get("confirmed", 0))
        context.registry, context.tell = delivery.Delivery(context.registry, *said, arrived), lambda _: None
        return context.image_file(self.order["image"], None, layers=self.order.get("layers", False))

    @contextmanager
    def _layers(self) -> Iterator[Upload]:
        context, wanted = self.context, reference.parse(self.order["image"])
        with self._file() as path:
            blobs = Blobs(context.settings, context.cache, context.registry, wanted, path)
            yield Upload(layer_list.at(path), blobs, self.order["job"], context.registry.on_phase)

    def _lease(self) -> leases.Lease:
        """It keeps a layer in the cache from one task to the next. The epilog looks for the leader's."""
        self.context.cache.leave_marker(LEASED, self.order["leader"])
        return leases.for_job(self.order["leader"])

    def lacks(self) -> dict[str, Any]:
        """The places of the layers that the store lacks, but for enroot's own, which is in the list."""
        with self._file() as path, open(path, "rb") as file:
            try:
                if is_list(path):
                    client.preload(self.order["job"], file.fileno())
            except client.Lacks as lacks:
                return {"places": [place for place in lacks.places if place]}
        return {"places": []}

    def download(self) -> dict[str, Any]:
        with self._layers() as upload, fetch.naming(self.order["image"]) as wanted:
            upload.download(self.order["places"], self._lease())
            if counts := upload.blobs.downloaded:
                total = size(sum(counts.values()))
                self.context.tell(f"{wanted}: downloaded {total} for {len(counts)} layer(s)")
            return {"sizes": [_size(file) for file in self._layer_files(upload).values()]}

    def _layer_files(self, upload: Upload) -> dict[int, str]:
        """Where the cache keeps each of the order's layers, by its place."""
        return {place: upload.blobs.file(upload.digests[place]) for place in self.order["places"]}

    def send(self) -> dict[str, Any]:
        step, nodes, target = (self.order[key] for key in ("step", "nodes", "target"))
        if "places" not in self.order:
            with self._file() as path:
                broadcast(path, step, nodes, target)
            return {}
        with self._layers() as upload:
            for place, file in self._layer_files(upload).items():
                broadcast(file, step, nodes, f"{target}.{place}")
        return {}

    def receive(self) -> dict[str, Any]:
        if "places" in self.order:
            return self._receive_layers()
        with suppress(delivery.Absent), self._file():
            return {}
        with self._landed() as file:
            if file:
                with self._file(file):
                    pass
        return {}

    def _receive_layers(self) -> dict[str, Any]:
        with self._layers() as upload:
            if not all(map(os.path.exists, self._layer_files(upload).values())):
                with self._landed() as file:
                    for place in self.order["places"] if file else ():
                        upload.blobs.keep(upload.digests[place], self._lease(), f"{file}.{place}")
        return {}

    @contextmanager
    def _landed(self) -> Iterator[str | None]:
        """Once all has come. None if another node takes it in for this one."""
        whole = self.order["size"]
        with delivery.landing(self.context.cache.directory, self.order["token"], whole) as file:
            if file:
                reply.send(result={"step": os.environ["SLURM_STEP_ID"]})
                while not self.sent.wait(1):
                    if os.environ.get("SLURM_NODEID") == "0" and (come := _size_beside(file)):
                        percent = come * 10 // whole * 10
                        self.context.registry.on_phase(f"Received {percent}% of {size(whole)}")
                if _size_beside(file) != whole:
                    raise Failure("sbcast left only a part of the image", "stage it again")
            yield file

    def _preload_layers(self) -> str:
        with self._layers() as upload, open(upload.layers.path, "rb") as file:
            preload = partial(client.preload, self.order["job"], file.fileno())
            way = layered.sending(self.context, self.order["image"], upload.job, file.name, preload)
            # The node that downloaded them keeps them, for the nodes that are staged later.
            here = os.environ["SLURMD_NODENAME"]
            drop = not upload.blobs.keeps_them and self.order.get("source", here) != here
            for each in upload.digests[1:]:
                upload.blobs.end_lease(each, self._lease(), drop)
            return way

    def unpack(self) -> dict[str, Any]:
        settings = self.context.settings
        with self._file() as path:
            self._require_service()
            if self.order.get("layers") and is_list(path):
                way = self._preload_layers()
            else:
                with opened(path) as image:
                    way = client.preload(self.order["job"], image.fd)
        cache, budget = self.context.cache.directory, settings.images.budget
        found = {"way": way, "path": path}
        if way != "trusted" and keeps_no_idle_entry(settings):
            return found | {"temporary": "the store is in RAM, and has no store.budget"}
        if path.startswith(cache) and _size(path) > in_bytes(budget, space_at(cache).capacity):
            return found | {"temporary": "the image is larger than images.budget"}
        return found

    def _require_service(self) -> None:
        if not (self.context.managed and self.context.settings.enroot.wrapper):
            raise client.Unserved("the node does not have enroot.wrapper = true")
        if not client.ask("ping")[1]:
            raise client.Unserved("the wrapper is not on slurmd's PATH")


def _size(file: str) -> int:
    return os.stat(file).st_size if os.path.exists(file) else 0


def _size_beside(file: str) -> int:
    return sum(_size(each.path) for each in os.scandir(os.path.dirname(file)))


def _follow_input(sent: threading.Event, main: int) -> None:
    while os.read(0, 1):
        sent.set()
    signal.pthread_kill(main, signal.SIGTERM)


def run(action: str, order: Order, make_context: Callable[[], UserContext]) -> None:
    """It exits 0 whether it fails or is called off, or srun would report that again for every node."""
    sent = threading.Event()
    try:
        task = Task(make_context(), order, sent)
        signal.signal(signal.SIGTERM, _leave)
        threading.Thread(target=_follow_input, args=(sent, threading.get_ident()), daemon=True).start()
        reply.send(result=getattr(task, action)())
    except client.Unserved as why:
        reply.send_failure(Failure(f"steps will unpack it, since {why}", ASK_THE_ADMIN))
    except delivery.Absent:
        reply.send_failure(Failure("the image is not in this node's cache"))
    except (OSError, Failure) as error:
        reply.send_failure(explain(error))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit
