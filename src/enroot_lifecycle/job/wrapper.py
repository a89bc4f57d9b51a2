"""The quick half of the enroot wrapper, which runs for every container step and so imports next to nothing.

Its status tells the rendered script what to do next, and its output says why.
"""

import os
import stat

from enroot_lifecycle.provision import client

DONE, FOR_ENROOT, UNSERVED = 0, 3, 4


def may_share(name: str, caller: int | str) -> bool:
    """Whether to take a container of this name that is already there for the one that was asked for.

    Pyxis looks for a named container before it makes one, so it finds one here only if another step has
    raced it. Its own names, which end in JOB.STEP, it does not look for.
    """
    job, dot, step = name.rpartition("_")[2].partition(".")
    if dot and step.isdigit() and job.isdigit() and job == os.environ.get("SLURM_JOB_ID", job):
        return False
    try:
        with open(f"/proc/{caller}/comm", "rb") as file:
            return file.read().startswith(b"slurmstepd")
    except OSError:
        # /proc hides root's processes.
        return True


def create(name: str, image: int, caller: str) -> str:
    # This overrides enroot.conf, which is all that the service knows of.
    data, job = os.environ.get("ENROOT_DATA_PATH", ""), os.environ.get("SLURM_JOB_ID", "")
    return client.create(job, name, image, may_share(name, caller), data=data and os.path.realpath(data))


def main(action: str, *arguments: str) -> int:
    job = os.environ.get("SLURM_JOB_ID", "")
    try:
        if action in ("remount", "require", "unmount"):
            from enroot_lifecycle.provision import own_names

            return own_names.main(action, *arguments)
        if action != "create":
            client.ask(action, job, *arguments)
            return DONE
        name, image, caller = arguments
        try:
            if not stat.S_ISREG(os.stat(image).st_mode):
                return FOR_ENROOT
            fd = os.open(image, os.O_RDONLY)
        except OSError:
            return FOR_ENROOT
        return FOR_ENROOT if create(name, fd, caller) == client.TAKEN else DONE
    except client.Unserved as why:
        os.write(1, os.fsencode(str(why)))
        return UNSERVED
