"""A step's image from a registry: as a container on its layers, or as a file from the image caches.

The rendered wrapper and importer= call it.
"""

import os
import signal
import sys
import time
from typing import NoReturn

from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.images.layer_list import BadLayer
from enroot_lifecycle.job import layered, wrapper
from enroot_lifecycle.job.context import UserContext, current_job, leader_of
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.enroot import Denied, PassingFault
from enroot_lifecycle.text import printable

# They tell the rendered script that our own import would do no better; and that enroot must not try either.
FINAL, BAD_IMAGE = 3, 5


def main(action: str, *arguments: str) -> NoReturn:
    # A cancelled job gets a moment before SIGKILL, in which an import can clear up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = _serve(action, *arguments)
    except (OSError, Failure) as error:
        failure = explain(error)
        message = f"enroot-lifecycle: failed to import docker image: {failure.message}"
        print(printable(message), file=sys.stderr)
        if failure.hint:
            print(printable(f"hint: {failure.hint}"), file=sys.stderr)
        hopeless = isinstance(error, PassingFault) or (action == "create" and isinstance(error, Denied))
        status = BAD_IMAGE if isinstance(error, BadLayer) else FINAL if hopeless else 1
    sys.stdout.flush()
    # The step need not wait for Python to take itself apart.
    os._exit(status)


def _serve(action: str, uri: str = "", name: str = "", caller: str = "") -> int:
    # Pyxis shows these programs' messages only when they fail, so all else goes to the log.
    job, began, context = leader_of(current_job()), time.monotonic(), UserContext()
    step = f"{os.uname().nodename} {job} {os.environ.get('SLURM_STEP_ID')}"
    if action not in ("get", "create"):
        context.cache.end_lease(step)
    elif uri.startswith("dockerd://"):
        lease = context.lease(job).replace(holder=step, job=None)
        print(context.cache.get_once(uri, context.registry, lease).path)
    else:
        try:
            if action == "create":
                way = layered.with_image(context, uri, job, lambda fd: wrapper.create(name, fd, caller))
                return 1 if way == client.TAKEN else 0
            cached = context.fetch(uri, job)
            print(cached.path)
        except client.Unserved as why:
            context.log_fetch(job, "refused", f"it is imported as a file, since {why}", uri, "", began)
            return 1
        except (OSError, Failure) as error:
            # Pyxis hides this if enroot's own import, which comes next, succeeds.
            cause = "; hint: ".join(filter(None, [explain(error).message, explain(error).hint]))
            context.log_fetch(job, "refused", f"the image cache did not serve it: {cause}", uri, "", began)
            raise
        context.log_fetch(job, "fetched", f"{reference.parse(uri)}: {cached.how}", uri, cached.path, began)
    return 0
