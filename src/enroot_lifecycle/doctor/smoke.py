"""Submits one job here, watches its container come, serve two steps and go, and tries an unchanged step."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from enroot_lifecycle.doctor.examine import Report
from enroot_lifecycle.doctor.facts import Facts
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.doctor.strategy import OVERLAYS
from enroot_lifecycle.errors import BadInput, Failure, TimedOut
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.account import current_account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.site.software import find_bin_dir
from enroot_lifecycle.stack.pyxis import directory_name
from enroot_lifecycle.stack.slurm_tools import SlurmTools
from enroot_lifecycle.state import events
from enroot_lifecycle.text import shorten

LABEL = "smoke"
QUEUE_SECONDS = 60
STEP_SECONDS = 120
POLL_SECONDS = 0.1


class _Broken(Failure):
    """The job ran, and showed a fault. Any other failure leaves the question open."""


def smoke(facts: Facts, report: Report) -> None:
    if not facts.cluster_path:
        raise BadInput("--smoke needs a cluster file", "run `enroot-lifecycle install` first")
    # job_container/tmpfs would hide /tmp from the job.
    with tempfile.TemporaryDirectory(prefix="enroot-lifecycle-smoke-", dir="/var/tmp") as directory:
        image = _build_image(Path(directory))
        job, node = _allocate(facts, image)
        try:
            try:
                container = _use(facts, job, image)
                step = _unchanged_step(facts, job, image)
                ran = (
                    f"job {job} of {current_account().name} on {node} got the container that it requested,"
                    " and a second step saw what the first wrote there"
                )
                report.smoke = step | {"ran": ran}
            finally:
                _slurm(facts, ["scancel", job])
            _await_removal(facts, container)
            report.smoke["ran"] += "; the epilog removed it"
            if step["way"] == "unpacked" and report.containers and report.containers.steps in OVERLAYS:
                message = (
                    f"job {job}: an unchanged step got no overlay: {step['reason'] or 'the log is silent'}"
                )
                fix = f"read `enroot-lifecycle log --job {job}`"
                report.findings.append(finding("no-overlays", facts.cluster_path, message, fix))
        except _Broken as error:
            message = f"job {job}: {error.message}"
            report.findings.append(finding("smoke-failed", facts.cluster_path, message))


def _build_image(directory: Path) -> Path:
    """This node's own shell and its libraries, so that no registry is needed."""
    tree, image, deadline = directory / "tree", directory / "smoke.sqsh", Deadline(STEP_SECONDS)
    listing = programs.run(["ldd", "/bin/sh"], deadline).output
    for path in ["/bin/sh", *re.findall(r"(/\S+) \(0x", listing)]:
        (tree / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tree / path[1:])
    for name in ("etc", "root", "tmp"):
        (tree / name).mkdir()
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (tree / "etc/group").write_text("root:x:0:\n")
    options = ["-all-root", "-no-xattrs", "-no-progress", "-noD", "-noF"]
    programs.run(["mksquashfs", str(tree), str(image), *options], deadline)
    return image


def _slurm(facts: Facts, command: Sequence[str]) -> programs.Ran:
    preferred, conf = facts.settings.slurm.bin_dir, facts.site.slurm
    bin_dir = find_bin_dir(facts.root, conf, preferred) or preferred
    # SALLOC_PARTITION and SALLOC_ACCOUNT pass, but not the variables of a job that we may be in.
    tools = SlurmTools(bin_dir, conf.path, os.environ | {"SLURM_CONF": conf.path})
    try:
        return tools.run(["env", "--chdir=/", f"{bin_dir}/{command[0]}", *command[1:]], STEP_SECONDS)
    except TimedOut:
        raise Failure(f"{command[0]} gave no answer in {STEP_SECONDS}s", "check `scontrol ping`") from None


def _last_words(ran: programs.Ran) -> str:
    return shorten("; ".join(ran.complaints.strip().splitlines()), 600) or ran.last_words


def _allocate(facts: Facts, image: Path) -> tuple[str, str]:
    host = os.uname().nodename.partition(".")[0]
    node = [*_slurm(facts, ["scontrol", "show", "aliases", host]).output.split(), host][0]
    options = [f"--immediate={QUEUE_SECONDS}", "--time=5", "--job-name=enroot-lifecycle-smoke"]
    options += [f"--nodelist={node}", f"--comment=enroot:{LABEL}={image}"]
    result = _slurm(facts, ["salloc", "--no-shell", *options])
    if not (granted := re.search(r"Granted job allocation (\d+)", result.complaints)):
        raise Failure(
            f"cannot start a job on {node}: {_last_words(result)}",
            "run this on a compute node with a free CPU; SALLOC_PARTITION and SALLOC_ACCOUNT are passed on",
        )
    return granted[1], node


def _step(facts: Facts, job: str, doing: str, *arguments: str) -> str:
    if (result := _slurm(facts, ["srun", f"--jobid={job}", "--ntasks=1", *arguments])).status:
        raise _Broken(f"cannot {doing}: {_last_words(result)}")
    return result.output


def _use(facts: Facts, job: str, image: Path) -> str:
    settings, name = facts.settings, f"{LABEL}_{job}"
    data = current_account().expand(settings.paths.data)
    container = f"{data}/{directory_name(name, int(job), settings.pyxis.container_scope)}"
    # Without PrologFlags=Alloc, the prolog waits for the first step.
    _step(facts, job, "run a step", "/bin/true")
    # enroot must not run before the prolog has: as root it would make parents that lock the users out.
    if not settings.precreate.cold and os.path.isdir(data):
        ensure = [sys.executable, "-I", "-m", "enroot_lifecycle", "ensure", str(image), "--label", LABEL]
        _step(facts, job, "ensure the container", *ensure)
    elif settings.enroot.wrapper and os.path.isdir(data):
        # The prolog leaves an unpacking to the service, and only a step in a container waits for it.
        _step(facts, job, "wait for the container", sys.executable, "-I", "-m", "enroot_lifecycle", "ready")
    if not os.path.isfile(f"{container}/bin/sh"):
        raise _Broken(f"the prolog did not make {container}")
    pyxis = facts.pyxis
    flag = "" if pyxis and pyxis.version and pyxis.version < (0, 14) else ":no_exec"
    inside = [f"--container-name={name}{flag}", "--container-writable", "/bin/sh", "-c"]
    _step(facts, job, "write in the container", *inside, "echo >/etc/smoke")
    _step(facts, job, "see the first step's file from a second", *inside, "test -e /etc/smoke")
    return container


def _unchanged_step(facts: Facts, job: str, image: Path) -> dict[str, str]:
    began, reason = time.time(), ""
    script = 'while read -r line; do echo "$line"; done </proc/self/mounts'
    table = _step(facts, job, "run an unchanged step", f"--container-image={image}", "/bin/sh", "-c", script)
    source, kind = [("", ""), *re.findall(r"^(\S+) / (\S+)", table, re.MULTILINE)][-1]
    # The data path may itself be on somebody else's overlay.
    ours = (source, kind) == ("enroot-lifecycle", "overlay")
    with suppress(OSError, Failure):
        for event in events.read(facts.state(), os.getuid()):
            if event["job"] == int(job) and event["time"] >= began and event.get("strategy"):
                reason = event["reason"]
    return {"way": "overlay" if ours else "fuse" if "squashfuse" in kind else "unpacked", "reason": reason}


def _await_removal(facts: Facts, container: str) -> None:
    deadline = Deadline(facts.settings.cleanup.epilog_timeout + 15)
    while os.path.lexists(container):
        if not deadline.left():
            raise _Broken(f"the epilog did not remove {container}")
        time.sleep(POLL_SECONDS)
