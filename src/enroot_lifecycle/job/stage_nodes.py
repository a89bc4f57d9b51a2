"""Chooses the nodes that `stage` asks Slurm for."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.job import placement
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack.slurm_tools import SECONDS, SlurmTools
from enroot_lifecycle.stack.srun import FLAGS, split_options
from enroot_lifecycle.text import redact

# States as sinfo spells them. A sign after one, such as * for silence or ~ for power saving, changes it.
FREE = re.compile(r"(idle|mixed|planned|completing)[-+]?")
GONE = re.compile(r"down.*|.*\*")
TAKES_NO_JOB = re.compile(rf"{GONE.pattern}|(drain|fail|future|inval|unknown).*")
MAY_TAKE_A_VALUE = re.compile(rf"--[^=]+|-[{FLAGS}]*[^{FLAGS}]")
# A job's variables would size or redirect a step, or put it in a container.
INHERITED = re.compile(r"(SLURM|SRUN)_(?!(CONF|CONF_SERVER|JWT|ACCOUNT|QOS)$)|PYXIS_|.*SPANK_OPTION_pyxis_")
_slurm = SlurmTools.as_in_this_shell


@dataclass(frozen=True)
class Choice:
    options: list[str]
    own: placement.Component | None = None  # the user's allocation, if no new one is needed
    skipped: dict[str, str] = field(default_factory=dict)  # nodes of the partition, with their states
    unusable: dict[str, str] = field(default_factory=dict)  # nodes that the user named, with their states
    is_empty: bool = False


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not INHERITED.match(name)}


def expand(hostlist: str) -> list[str]:
    is_spelled_well = re.fullmatch(r"([\w.,\s-]|\[[0-9]+([,-][0-9]+)*\])+", hostlist)
    # scontrol exits 0 on a range that runs backwards or is too long.
    if not (is_spelled_well and (nodes := _slurm().expand(hostlist))):
        raise BadInput(f"{hostlist!r} is not a list of nodes", "write it like gpu[1-4],gpu7")
    return nodes


def fold(nodes: Collection[str]) -> str:
    return _slurm().fold(nodes)


def _states_of(hostlist: str) -> dict[str, str]:
    nodes = expand(hostlist)
    states = _slurm().states("--all", f"--nodes={fold(nodes)}")
    if unknown := set(nodes) - states.keys():
        raise BadInput(f"Slurm has no node {fold(unknown)}", "`sinfo --Node` lists them")
    return states


def _nodes_of(job: int) -> str:
    rows = _slurm().ask("squeue", "--noheader", "--all", "--me", "--format=%A:%N").split()
    jobs = dict(row.partition(":")[::2] for row in rows)
    if not jobs.get(str(job)):
        raise BadInput(f"you have no running job {job}", "`squeue --me -o %A` shows your jobs")
    return jobs[str(job)]


def _is_het_leader(job: int) -> bool:
    return f"{job}+0" in _slurm().ask("squeue", "--noheader", "--all", "--me", "--format=%i").split()


def _refuse_a_command(options: Sequence[str]) -> None:
    """srun would run a stray word, such as a second image."""
    for before, word in pairwise(["", *options]):
        is_stray = not (word.startswith("-") or MAY_TAKE_A_VALUE.fullmatch(before))
        if is_stray or word == "--" or word.startswith("--container-"):
            raise BadInput(
                f"{redact(word.partition('=')[0])} is of no use here, since stage runs no command of yours",
                "give one image first, and then only options that choose nodes and resources",
            )


def _require_known_options(options: Sequence[str]) -> None:
    """srun prints its version and stops, but only if all that comes before is a valid option."""
    command = ["srun", "--test-only", *options, "--version"]
    ran = programs.run(command, Deadline(SECONDS), environment=environment(), check=False)
    if ran.status or not ran.output:
        raise BadInput(f"srun does not take these as options: {ran.last_words}", "see srun --help")


def _own_component(options: Sequence[str], given: Collection[str]) -> placement.Component | None:
    if "jobid" not in given and ("SLURM_JOB_ID" not in os.environ or "partition" in given):
        return None
    [own, *others], _ = placement.components_of(options)
    if others or (placement.het_groups() and own.group is None and "jobid" not in given):
        raise BadInput("stage serves one component at a time", "call it once for each --het-group")
    return own


def choose(srun_options: Sequence[str]) -> Choice:
    given = split_options(srun_options, {"p": "partition", "M": "clusters"}).placement
    _refuse_a_command(srun_options)
    if "clusters" in given:
        raise BadInput("stage cannot reach another cluster", "run it on a host of that cluster")
    _require_known_options(srun_options)
    own = _own_component(srun_options, given)
    options = [*srun_options, *([f"--jobid={own.leader}"] if own else [])]
    if own and own.group is None and "jobid" in given and _is_het_leader(own.leader):
        # srun and sbcast would take the first component's id for the whole job.
        own, options = replace(own, group=0), [*options, "--het-group=0"]
    if {"nodes", "ntasks", "nodefile", "relative"} & given.keys() or "/" in given.get("nodelist", ""):
        return Choice(options, own)
    # Slurm would keep all the nodes waiting for one that it cannot have.
    skipped, unusable = {}, {}
    if own:
        held = _nodes_of(own.job)
        states = _states_of(given.get("nodelist", held))
        if outside := states.keys() - expand(held):
            raise BadInput(f"job {own.job} does not have {fold(outside)}", "add -p PARTITION for a new job")
        unusable = {node: state for node, state in states.items() if GONE.fullmatch(state)}
    elif "nodelist" in given:
        states = _states_of(given["nodelist"])
        unusable = {node: state for node, state in states.items() if TAKES_NO_JOB.fullmatch(state)}
    elif "partition" in given:
        if not (states := _slurm().states(f"--partition={given['partition']}")):
            raise BadInput(f"Slurm has no nodes in a partition {given['partition']!r}", "`sinfo` lists them")
        skipped = {node: state for node, state in states.items() if not FREE.fullmatch(state)}
    else:
        raise BadInput("no nodes are named", "give -w NODES or -p PARTITION, or run it inside a job")
    if "exclude" in given:
        skipped |= dict.fromkeys(states.keys() & expand(given["exclude"]), "excluded")
    if wanted := states.keys() - skipped.keys() - unusable.keys():
        options += [f"--nodelist={fold(wanted)}", f"--nodes={len(wanted)}"]
    return Choice(options, own, skipped, unusable, is_empty=not wanted)
