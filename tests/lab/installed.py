"""What this machine has of the software that the lab runs."""

import os
import re
import shutil
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PROGRAMS = (
    *("munged", "slurmctld", "slurmd", "sbatch", "scontrol", "sinfo", "squeue", "srun"),
    *("busybox", "ip", "mksquashfs", "nsenter", "setpriv", "ss"),
)
PYXIS_PLACES = ("usr/local/lib*/slurm", "usr/lib*/slurm*", "usr/lib/*-linux-gnu/slurm*")


def missing() -> str | None:
    """Why the lab cannot run here, or None if it can."""
    if os.geteuid() != 0:
        return "the lab needs root"
    absent = [program for program in PROGRAMS if shutil.which(program, path=PATH) is None]
    return f"the lab needs {', '.join(absent)}" if absent else None


def enroot() -> Path | None:
    """The real script, past our wrapper or a site's."""
    places = (Path(directory, "enroot") for directory in PATH.split(":"))
    return next((each for each in places if each.is_file() and b"ENROOT_VERSION=" in each.read_bytes()), None)


def pyxis_plugin() -> Path | None:
    """The Pyxis plugin, if both it and enroot are installed. PYXIS_PLUGIN overrides the search."""
    if enroot() is None:
        return None
    if override := os.environ.get("PYXIS_PLUGIN"):
        return Path(override).absolute() if Path(override).is_file() else None
    found = (plugin for place in PYXIS_PLACES for plugin in Path("/").glob(f"{place}/spank_pyxis.so"))
    return next(found, None)


def enroot_conf() -> Path:
    """The file that the installed enroot reads; its build writes that path into the script."""
    script = enroot()
    quoted = re.search(r'"(/[^"$]*/enroot\.conf)"', script.read_text()) if script else None
    return Path(quoted[1] if quoted else "/etc/enroot/enroot.conf")
