"""Sends the service the layers that it lacks, with the user's own credentials, proxies and CPUs."""

from __future__ import annotations

import base64
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from enroot_lifecycle import text
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.blobs import Blobs
from enroot_lifecycle.images.layer_list import BadLayer, LayerList
from enroot_lifecycle.images.leases import Lease
from enroot_lifecycle.linux import pipes, programs
from enroot_lifecycle.provision import client

# By the first bytes, since one image can mix them and a media type can be wrong. The quickest comes first.
DECOMPRESSORS = {b"\x1f\x8b": ("igzip", "pigz", "gzip"), b"\x28\xb5\x2f\xfd": ("zstd",)}
MAGIC_BYTES = 4
# A second one is for what has been evicted during the first.
ROUNDS = 2
FEWEST_AT_ONCE, MOST_AT_ONCE = 6, 16
# Reports come after that many seconds, or a quarter of the wait so far: a job's log has room for few.
REPORT_SECONDS = 5


class _CalledOff(Exception):
    """Another layer has failed."""


class Upload:
    def __init__(self, layers: LayerList, blobs: Blobs, job: int, tell: Callable[[str], None]) -> None:
        """`tell` is given the progress, once the wait is long."""
        self.layers, self.blobs, self.job, self.tell = layers, blobs, job, tell
        self.read: dict[int, int] = {}  # how much of each layer's download, by its place in the list
        self._called_off = threading.Event()
        with open(layers.path, "rb") as file:
            rest = json.loads(file.read().split(b"\n", 3)[3])
        self.digests: list[str] = rest["blobs"]
        self._top = base64.b64decode(rest["top"])

    def summary(self) -> str:
        count, sent = len(self.layers.diff_ids) - 1, len(self.read)
        fetched = f"downloaded {text.size(downloaded := sum(self.blobs.downloaded.values()))}"
        if (cached := sum(self.read.values()) - downloaded) > 0:
            fetched += f" and read {text.size(cached)} from the cache"
        return f"{fetched} for {sent} layer(s), and reused {count - sent} of {count}"

    def send(self, kind: str, places: Iterable[int]) -> None:
        self._for_each(places, partial(self._send_one, kind))

    def download(self, places: Iterable[int], lease: Lease) -> None:
        """Only into the cache."""
        self._for_each(places, lambda place: self.blobs.keep(self.digests[place], lease))

    def _for_each(self, places: Iterable[int], work: Callable[[int], None]) -> None:
        cpus, began = len(os.sched_getaffinity(0)), time.monotonic()
        pool = ThreadPoolExecutor(min(max(cpus, FEWEST_AT_ONCE), MOST_AT_ONCE, self.blobs.connections()))
        try:
            largest_first = sorted(places, key=lambda place: -self.layers.sizes[place])
            tasks = {place: pool.submit(work, place) for place in largest_first}
            running = set(tasks.values())
            while running:
                pause = max(REPORT_SECONDS, (time.monotonic() - began) / 4)
                done, running = wait(running, pause, FIRST_EXCEPTION)
                for each in done:
                    each.result()
                if running:
                    self._report({place: task.done() for place, task in tasks.items() if place})
        except BaseException:
            self._called_off.set()
            self.blobs.call_off()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _report(self, done: dict[int, bool]) -> None:
        def come(place: int) -> int:
            so_far = max(self.read.get(place, 0), self.blobs.downloaded.get(self.digests[place], 0))
            return self.layers.sizes[place] if done[place] else so_far

        part, whole = sum(map(come, done)), sum(self.layers.sizes[place] for place in done)
        layers = f"{sum(done.values())} of {len(done)} layer(s)"
        self.tell(f"{text.size(part)} of {text.size(whole)} have come, and {layers}")

    def _send_one(self, kind: str, place: int) -> None:
        if verdict := self._offer(kind, place):
            if not self.blobs.drop_if_damaged(self.digests[place]):
                raise BadLayer(*verdict)
            self.read.pop(place, None)
            self._send_one(kind, place)

    def _offer(self, kind: str, place: int) -> list[str]:
        """What the service has found wrong with the layer, if anything."""
        reading, writing = os.pipe()
        pipes.widen(writing)
        blob_hash = self.digests[place].partition(":")[2]
        request = "layer", self.job, self.layers.diff_ids[place], blob_hash, kind, self.layers.shown
        with ExitStack() as held:
            service = held.enter_context(open(writing, "wb"))
            with open(reading, "rb"):
                blob = held.enter_context(self.blobs.opened(self.digests[place])) if place else None
                call = held.enter_context(client.Call(*request, fd=reading))
            if (wanted := self._answer(call)) not in ([client.SEND], [client.SEND_BLOB]):
                return []
            # The service says why it has stopped reading.
            with suppress(BrokenPipeError), service:
                if blob:
                    with _Decompressor(service, is_needed=wanted == [client.SEND]) as stream:
                        blob(lambda source: self._counted(place, stream.take(source)))
                else:
                    service.write(self._top)
            return self._answer(call)

    def _answer(self, call: client.Call) -> list[str]:
        while (fields := call.hear()) is None:
            if self._called_off.is_set():
                raise _CalledOff
        return fields

    def _counted(self, place: int, counts: Iterator[int]) -> Iterator[int]:
        for count in counts:
            if self._called_off.is_set():
                raise _CalledOff
            self.read[place] = self.read.get(place, 0) + count
            yield count


class _Decompressor:
    """It outlasts a cut download. Its exit status does not matter: the service checks what comes out."""

    def __init__(self, output: IO[bytes], is_needed: bool) -> None:
        self._output, self._first = output, b""
        self._input = None if is_needed else output
        self._held = ExitStack()

    def __enter__(self) -> _Decompressor:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def take(self, source: IO[bytes]) -> Iterator[int]:
        while not self._input:
            if not (more := os.read(source.fileno(), MAGIC_BYTES - len(self._first))):
                return
            self._first += more
            if len(self._first) == MAGIC_BYTES:
                self._input = self._start()
                os.write(self._input.fileno(), self._first)
            yield len(more)
        while count := os.splice(source.fileno(), self._input.fileno(), pipes.BYTES):
            yield count

    def _start(self) -> IO[bytes]:
        names = next((names for magic, names in DECOMPRESSORS.items() if self._first.startswith(magic)), None)
        if not names:
            return self._output
        if not (program := next(filter(None, map(shutil.which, names)), None)):
            raise Failure(f"{names[-1]} is not installed", "install it on every node")
        process = subprocess.Popen(
            [program, "-dc"], stdin=subprocess.PIPE, stdout=self._output, stderr=subprocess.DEVNULL
        )
        self._held.callback(_require_not_killed, process, os.path.basename(program))
        stdin = self._held.enter_context(process).stdin
        assert stdin
        pipes.widen(stdin.fileno())
        return stdin


def _require_not_killed(process: subprocess.Popen[bytes], name: str) -> None:
    """The service would take its short output for the image's fault."""
    if process.returncode < 0 and process.returncode != -signal.SIGPIPE:
        raise Failure(f"{name} was {programs.killed_by(-process.returncode)}")
