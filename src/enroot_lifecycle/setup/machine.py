"""What a running node needs around a change of its files, and a node image does not."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from enroot_lifecycle.config.settings import Slurm
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import files, programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.site.includes import Setting
from enroot_lifecycle.site.slurm_conf import SlurmConf

LOCK = "/run/enroot-lifecycle-install.lock"
SECONDS = 120
SCONTROL_SECONDS = 30
# Between two scripts of one hook, no process shows that the hook is running.
QUIET_SECONDS = 0.5


def is_live(root: Path) -> bool:
    return root.resolve() == Path("/")


@contextmanager
def alone(root: Path) -> Iterator[None]:
    # Any user could hold a lock on the real root directory.
    with files.Descriptor(LOCK, os.O_RDWR | os.O_CREAT) if is_live(root) else files.Descriptor(root) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure("another install or uninstall is running", "try again when it has ended") from None
        yield


def _hook_is_running() -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # A daemon that a prolog started has the same environment, but not that parent.
            if (
                process.uids().real == 0
                and psutil.Process(process.ppid()).name().startswith("slurm")
                and process.environ().get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd")
            ):
                return True
    return False


def wait_for_hooks() -> None:
    """Slurm lists the scripts when a hook starts, and drains the node if one has gone when its turn comes."""
    deadline, quiet = Deadline(SECONDS), Deadline(QUIET_SECONDS)
    while deadline.left():
        if _hook_is_running():
            quiet = Deadline(QUIET_SECONDS)
        elif not quiet.left():
            return
        time.sleep(0.02)
    raise Failure(
        f"a prolog or epilog has been running for all of {SECONDS}s, and may be about to call a script that"
        " must go",
        "run the command again; it goes on from here",
    )


def running_conf(slurm: Slurm, path: str) -> SlurmConf:
    """The Prolog= and Epilog= lines in force, which stay so until a reconfigure, whatever the file says."""
    scontrol = shutil.which("scontrol", path=f"{slurm.bin_dir}:{programs.PATH}") or "scontrol"
    environment = {"SLURM_CONF": path} if os.path.exists(path) else {}
    text = programs.run(
        [scontrol, "show", "config"], Deadline(SCONTROL_SECONDS), environment=environment
    ).output
    if not re.search(r"^PrologFlags\b", text, re.MULTILINE):
        raise Failure("scontrol printed no settings")
    # From 24.05 on, the keys are Prolog[0] and so on.
    pairs = re.findall(r"^(Prolog|Epilog)(?:\[\d+\])? *= (?!\(null\))(\S.*)", text, re.MULTILINE)
    conf = SlurmConf(path)
    return SlurmConf(path, [conf.hook_setting(Setting(key, value, "scontrol", 0)) for key, value in pairs])


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def lack_of_scheduler(scheduler: str) -> str | None:
    if scheduler == "systemd":
        return None if has_systemd() else "systemd is not running"
    has_cron = any(shutil.which(name, path=programs.PATH) for name in ("cron", "crond"))
    return None if has_cron else "cron is not installed"


def systemctl(*arguments: str) -> None:
    programs.run(["systemctl", *arguments], Deadline(SECONDS))
