"""The slow half of the enroot wrapper: what it calls where the service cannot do the work."""

import errno
import json
import os
import subprocess
import sys
from typing import NoReturn

import click

from enroot_lifecycle.cli import common, in_job
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.cache_layout import DENIED
from enroot_lifecycle.images.file import ImageFile, opened
from enroot_lifecycle.images.room import DISK_FULL
from enroot_lifecycle.job import containers, wrapper
from enroot_lifecycle.job.context import PATIENCE_SECONDS, UserContext, current_job, leader_of
from enroot_lifecycle.job.launch import ENSURE_VARIABLE
from enroot_lifecycle.job.pyxis_importer import FINAL
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision import client
from enroot_lifecycle.stack import reference
from enroot_lifecycle.stack.enroot import Enroot
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.outcomes import REFUSED, Outcome


@click.command(hidden=True)
@click.argument("enroot")
@click.argument("name")
@click.argument("image")
@click.option("--caller", type=int, default=os.getppid, help="The process that ran the wrapper.")
def create(enroot: str, name: str, image: str, caller: int) -> None:
    """`enroot create`, atomic and single-flight. It needs no cluster file."""
    data = Enroot(enroot, os.environ).setup(Deadline(60)).data
    os.makedirs(data, 0o700, exist_ok=True)
    way_in = client.clear_the_way(f"{data}/{name}", wrapper.may_share(name, caller))
    if way_in == client.TAKEN:
        os.execv(enroot, [enroot, "create", "--name", name, image])
    way = "found"
    if way_in == client.FREE:
        with opened(image) as found:
            try:
                way = "extract" if containers.unpack(found, data, name, Deadline(PATIENCE_SECONDS)) else way
            except (OSError, Failure):
                way = "enroot" if _leave_to_enroot(enroot, found, image, data, name) else way
    if way != "extract":
        click.echo(way)


def _leave_to_enroot(enroot: str, image: ImageFile, path: str, data: str, name: str) -> bool:
    """Aside too, since an enroot that fails leaves part of a container, on which later steps would start."""
    here = os.getcwd()

    def unpack(_: ImageFile, tree: str, *__: object) -> None:
        # It may outlive us, and must not then write into the next caller's tree.
        above, own = os.path.split(f"{os.getcwd()}/{tree}.by-{os.getpid()}")
        environment = os.environ | {"ENROOT_DATA_PATH": above}
        command = [enroot, "create", "--name", own, path]
        ran = subprocess.run(command, cwd=here, env=environment, stderr=subprocess.PIPE, close_fds=False)
        # Before 4.5, unsquashfs exits 0 on a full disk.
        if ran.returncode or DISK_FULL.encode() in ran.stderr:
            _fail(max(ran.returncode, 1), ran.stderr)
        os.rename(f"{above}/{own}", tree)

    try:
        return containers.unpack(image, data, name, Deadline(PATIENCE_SECONDS), unpacker=unpack)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(1, os.fsencode(f"enroot-lifecycle: cannot make {name} in {data}: {error.strerror}"))


def _fail(status: int, cause: bytes) -> NoReturn:
    """Have the wrapper print the cause and exit with the status."""
    click.echo(b"%d %s" % (status, cause))
    sys.exit(FINAL)


@click.command(hidden=True)
def ready() -> None:
    """Before Pyxis looks for a named container: make those that the job, or this step, has asked for."""
    context, job = in_job.user_context(CLUSTER_FILE), current_job()
    said = containers.await_requests(context, job)
    if context.cache.has_marker(DENIED, leader_of(job)):
        _try_again(context, job, said)
    try:
        for wanted, image, label, name_id in json.loads(os.environ.get(ENSURE_VARIABLE, "[]")):
            if wanted == job:
                containers.ensure(context, image, label, job, name_id)
    except containers.LabelTaken as failure:
        common.complain(failure)
        sys.exit(FINAL)


def _try_again(context: UserContext, job: int, said: dict[str, Outcome]) -> None:
    """Make the requested containers that the registry denied the prolog, now with the job's environment."""
    failed = False
    for name, outcome in said.items():
        label = name.removesuffix(f"_{job}")
        is_of_a_registry = outcome.image and not reference.is_file(outcome.image)
        if outcome.result == REFUSED and is_of_a_registry and label != name:
            try:
                containers.ensure(context, outcome.image, label, job)
            except (OSError, Failure) as error:
                Journal("job").fail(os.getuid(), job, "refused", name, error)
                failed = True
    # The marker is also that of a heterogeneous job's other components.
    if not failed and "SLURM_HET_SIZE" not in os.environ:
        context.cache.drop_marker(DENIED, job)
