"""Slurm, Pyxis and enroot as a node has them, all from files: nothing is run."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from enroot_lifecycle.site import enroot_conf, plugstack, rooted, slurm_conf
from enroot_lifecycle.stack import slurmd

# By the number in libslurm's name, which every release raises.
SLURM_RELEASES = {36: (20, 11), 37: (21, 8), 38: (22, 5), 39: (23, 2), 40: (23, 11), 41: (24, 5)}


@dataclass(frozen=True)
class Site:
    root: Path
    slurm: slurm_conf.SlurmConf
    plugstack: plugstack.Plugstack
    enroot: enroot_conf.Installation | None
    enroot_conf: enroot_conf.EnrootConf


def read_site(
    root: Path, slurm_conf_path: str, enroot_program: str | None = None, bin_dir: str | None = None
) -> Site:
    slurm = read_slurm(root, slurm_conf_path, bin_dir)
    enroot = enroot_conf.find_enroot(root, enroot_program)
    return Site(root, slurm, plugstack.read(slurm, root), enroot, enroot_conf.read(root, enroot))


def read_slurm(root: Path, path: str, bin_dir: str | None = None) -> slurm_conf.SlurmConf:
    conf = slurm_conf.read(path, root)
    directories = filter(None, [find_bin_dir(root, conf, bin_dir), bin_dir])
    return replace(conf, release=next(filter(None, (_release(root, each) for each in directories)), None))


def find_bin_dir(root: Path, conf: slurm_conf.SlurmConf, preferred: str | None = None) -> str | None:
    """The directory that holds squeue."""
    directories = [preferred] if preferred else []
    if root == Path("/"):
        directories += [posixpath.normpath(f"{each.program}/../../bin") for each in slurmd.running()]
    if plugins := conf.get("PluginDir"):
        directories.append(posixpath.normpath(plugins.value.split(":")[0] + "/../../bin"))
    directories.append(posixpath.normpath(conf.beside("../bin")).replace("/etc/bin", "/usr/bin"))
    directories += ["/usr/local/bin", "/usr/bin", "/opt/slurm/bin"]
    return next((each for each in directories if rooted.is_executable(root, f"{each}/squeue")), None)


def _release(root: Path, bin_dir: str) -> tuple[int, int] | None:
    """One that is newer than any that lacks a feature of ours may count as 24.05."""

    def libraries(pattern: str) -> list[str]:
        directories = (f"{posixpath.dirname(bin_dir)}/{each}" for each in ("lib", "lib64", "lib/*-linux-*"))
        return [path for each in directories for path in rooted.glob(root, f"{each}/{pattern}")]

    if numbers := [int(path.rpartition(".")[2]) for path in libraries("libslurm.so.[0-9][0-9]")]:
        return SLURM_RELEASES.get(min(max(numbers), max(SLURM_RELEASES)))
    # Debian's slurmd does without the numbered library.
    for path in libraries("slurm*/libslurmfull.so"):
        if found := re.search(rb"\0(\d\d)\.(\d\d)\.\d+\0", rooted.peek(root, path)):
            return int(found[1]), int(found[2])
    return None
