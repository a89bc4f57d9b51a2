"""Unpacks a layer as `enroot import` and `create` would, and checks its bytes. The builder runs this."""

from __future__ import annotations

import hashlib
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images import layer_list, modes
from enroot_lifecycle.images.layer_list import BadLayer
from enroot_lifecycle.images.room import AskForRoom
from enroot_lifecycle.linux import children, pipes, programs
from enroot_lifecycle.linux.clock import GLANCE_SECONDS, Deadline
from enroot_lifecycle.linux.space import Amount, lacking, space_at
from enroot_lifecycle.text import shorten, size

# enroot's options. tar takes no extended attribute, and makes a link that leads outside only at the very end.
TAR = ["tar", "--warning=no-timestamp", "--anchored", "--exclude=dev/*", "--exclude=./dev/*"]
TAR += ["--delay-directory-restore", "--preserve-permissions", "--extract", "--file=-"]
TAR += ["--read-full-records", "--blocking-factor=512"]


def check(stream: int, diff_id: str, most: int, take: Callable[[memoryview], None] = lambda _: None) -> None:
    """Raise unless the stream has that SHA-256, and at most so many bytes."""
    hasher, buffer, total, reported = hashlib.sha256(), memoryview(bytearray(pipes.BYTES // 4)), 0, 0.0
    while count := os.readv(stream, [buffer]):
        if (total := total + count) > layer_list.MAX_LAYER_BYTES:
            raise layer_list.too_large()
        if total > most:
            raise Failure(f"a layer does not fit in the store's budget of {size(most)}")
        hasher.update(buffer[:count])
        take(buffer[:count])
        if time.monotonic() - reported > GLANCE_SECONDS:
            children.report(total)
            reported = time.monotonic()
    if hasher.hexdigest() != diff_id:
        raise BadLayer(
            f"the layer sha256:{diff_id} is damaged or cut short: its {total:,} bytes have another hash",
            "push the image again",
        )


def unpack(
    stream: int, diff_id: str, most: int, target: str, ask_for_room: AskForRoom, deadline: Deadline
) -> None:
    os.mkdir(target)
    reading, writing = os.pipe()
    pipes.widen(writing)

    def feed(chunk: memoryview) -> None:
        if lacking(space_at("."), Amount()):
            ask_for_room()
        # If tar has given up, the hash still says whose fault that is.
        with suppress(BrokenPipeError):
            while chunk:
                chunk = chunk[os.write(writing, chunk) :]

    with open(os.memfd_create("tar"), "rb") as complaints:
        environment = {"PATH": programs.PATH, "LC_ALL": "C"}
        with subprocess.Popen(TAR, cwd=target, stdin=reading, stderr=complaints, env=environment) as tar:
            os.close(reading)
            try:
                check(stream, diff_id, most, feed)
            finally:
                os.close(writing)
        if tar.returncode:
            said = os.fsdecode(os.pread(complaints.fileno(), 1000, 0)).partition("\n")[0]
            raise Failure(f"tar cannot unpack a layer: {shorten(said, 300) or tar.returncode}")
    modes.correct(target, deadline)
