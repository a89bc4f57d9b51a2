"""Pyxis's importer=, backed by the image caches. The wrapper takes its images from here too."""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images import leases
from enroot_lifecycle.job.context import UserContext, current_job, leader_of
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack.enroot import PassingFault
from enroot_lifecycle.state import fallbacks
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.text import is_number, printable

# Tells the rendered script that enroot would do no better.
FINAL = 3


def main(action: str, uri: str = "") -> NoReturn:
    # A cancelled job gets a moment before SIGKILL, in which an import can clear up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _serve(action, uri)
    except (OSError, Failure) as error:
        failure = explain(error)
        print(printable(f"enroot-lifecycle: {failure.message}"), file=sys.stderr)
        if failure.hint:
            print(printable(f"hint: {failure.hint}"), file=sys.stderr)
        sys.exit(FINAL if isinstance(error, PassingFault) else 1)
    sys.stdout.flush()
    # The step need not wait for Python to take itself apart.
    os._exit(0)


def _serve(action: str, uri: str) -> None:
    job, end = leader_of(current_job()), os.environ.get("SLURM_JOB_END_TIME", "")
    # Pyxis shows an importer's messages only when it fails.
    said, began = list[str](), time.monotonic()
    context = UserContext(tell=said.append)
    step = f"{os.uname().nodename} {job} {os.environ.get('SLURM_STEP_ID')}"
    lease = leases.for_job(job, int(end) - time.time() + 86400 if is_number(end) else 0)
    if action != "get":
        context.cache.release(step)
    elif uri.startswith("dockerd://"):
        print(context.cache.get_once(uri, context.registry, lease.replace(holder=step, job=None)).path)
    else:
        try:
            print(file := context.fetch(uri, lease, job))
        except (OSError, Failure) as error:
            # Pyxis hides this if enroot's own import, which comes next, succeeds.
            why = "; hint: ".join(filter(None, [explain(error).message, explain(error).hint]))
            _log(context, job, "refused", uri, "", f"the image cache did not serve it: {why}", began)
            raise
        _log(context, job, "fetched", uri, file, "; ".join(said), began)


def _log(context: UserContext, job: int, action: str, uri: str, file: str, how: str, began: float) -> None:
    seconds = time.monotonic() - began
    Journal("importer").log(os.getuid(), job, action, "an image", how, seconds)
    with suppress(OSError, Failure):
        # Elsewhere no epilog or sweep would take the note away.
        if context.managed and MountTable().is_local(context.data):
            fallbacks.append_fetch(context.data, job, action, uri, file, how, seconds)
