"""Sends the service the layers that it lacks, with the user's own credentials, proxies and CPUs."""

from __future__ import annotations

import base64
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import IO

from enroot_lifecycle import text
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.blobs import Blobs
from enroot_lifecycle.images.layer_list import BadLayer, LayerList
from enroot_lifecycle.linux import pipes
from enroot_lifecycle.provision import client

# By the first bytes, since one image can mix them and a media type can be wrong. The quickest comes first.
DECOMPRESSORS = {b"\x1f\x8b": ("igzip", "pigz", "gzip"), b"\x28\xb5\x2f\xfd": ("zstd",)}
MAGIC_BYTES = 4
# A second one is for what has been evicted during the first.
ROUNDS = 2
FEWEST_AT_ONCE, MOST_AT_ONCE = 4, 16
FIRST_REPORT_SECONDS, LAST_REPORT_SECONDS = 5, 60


class _CalledOff(Exception):
    """Another layer has failed."""


class Upload:
    def __init__(self, layers: LayerList, blobs: Blobs, job: int, tell: Callable[[str], None]) -> None:
        """`tell` is given the progress, once the wait is long."""
        self.layers, self.blobs, self.job, self.tell = layers, blobs, job, tell
        self.read: dict[int, int] = {}  # how much of each layer's download, by its place in the list
        self._done: set[int] = set()
        self._called_off = threading.Event()

    def summary(self) -> str:
        count, sent = len(self.layers.diff_ids) - 1, len(self.read)
        fetched = f"downloaded {text.size(self.blobs.downloaded)}"
        if cached := sum(self.read.values()) - self.blobs.downloaded:
            fetched += f" and read {text.size(max(0, cached))} from the cache"
        return f"{fetched} for {sent} layer(s), and reused {count - sent} of {count}"

    def send(self, lacking: str) -> None:
        """`lacking` is the service's word on which layers it needs."""
        kind, *words = lacking.split()
        places = sorted(map(int, words), key=lambda place: -self.layers.sizes[place])
        with open(self.layers.path, "rb") as file:
            self._rest = json.loads(file.read().split(b"\n", 3)[3])
        at_once = min(
            max(len(os.sched_getaffinity(0)), FEWEST_AT_ONCE), MOST_AT_ONCE, self.blobs.connections()
        )
        pool, pause = ThreadPoolExecutor(at_once), FIRST_REPORT_SECONDS
        try:
            running = {pool.submit(self._send_one, place, kind) for place in places}
            while running:
                done, running = wait(running, pause, FIRST_EXCEPTION)
                for each in done:
                    each.result()
                if running:
                    self._report(places)
                    pause = min(2 * pause, LAST_REPORT_SECONDS)
        except BaseException:
            self._called_off.set()
            self.blobs.call_off()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _report(self, places: list[int]) -> None:
        sizes = self.layers.sizes
        come = sum(sizes[place] if place in self._done else self.read.get(place, 0) for place in places)
        whole, done = sum(sizes[place] for place in places), len(self._done.intersection(places))
        self.tell(f"{text.size(come)} of {text.size(whole)} have come, and {done} of {len(places)} layers")

    def _send_one(self, place: int, kind: str) -> None:
        reading, writing = os.pipe()
        pipes.widen(writing)
        request = "layer", self.job, self.layers.diff_ids[place], kind, self.layers.shown
        with ExitStack() as held:
            service = held.enter_context(open(writing, "wb"))
            with open(reading, "rb"):
                blob = held.enter_context(self.blobs.opened(self._rest["blobs"][place])) if place else None
                call = held.enter_context(client.Call(*request, fd=reading))
            if self._answer(call) == [client.SEND]:
                # The service says why it has stopped reading.
                with suppress(BrokenPipeError), service:
                    if blob:
                        with _Decompressor(service) as stream:
                            blob(lambda source: self._counted(place, stream.take(source)))
                    else:
                        service.write(base64.b64decode(self._rest["top"]))
                if verdict := self._answer(call):
                    self.blobs.forget(self._rest["blobs"][place])
                    raise BadLayer(*verdict)
        self._done.add(place)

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

    def __init__(self, output: IO[bytes]) -> None:
        self._output, self._first = output, b""
        self._input: IO[bytes] | None = None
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
        stdin = self._held.enter_context(process).stdin
        assert stdin
        pipes.widen(stdin.fileno())
        return stdin
