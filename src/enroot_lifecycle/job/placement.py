"""Which job, component and nodes a step's options select."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.job.context import current_job, leader_of
from enroot_lifecycle.stack.pyxis import RESERVED_STEPS
from enroot_lifecycle.stack.srun import split_options
from enroot_lifecycle.text import is_number


@dataclass(frozen=True)
class Component:
    """Of a heterogeneous job. Any other job is its own leader, and has no group."""

    job: int
    leader: int
    group: int | None = None
    options: Sequence[str] = ()  # those that select its nodes


def in_a_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return is_number(step) and step not in RESERVED_STEPS


def own_component() -> Component:
    """Of the step that this process is in."""
    job = current_job()
    ids = [os.environ.get(f"SLURM_JOB_ID_HET_GROUP_{group}") for group in het_groups()]
    return Component(job, leader_of(job), ids.index(str(job)) if str(job) in ids else None)


def het_groups() -> range:
    size = os.environ.get("SLURM_HET_SIZE", "")
    return range(int(size) if is_number(size) else 0)


def all_components() -> list[Component]:
    return components_of([f"--het-group=0-{het_groups()[-1]}"] if het_groups() else [])[0]


def components_of(srun_options: Sequence[str]) -> tuple[list[Component], int]:
    """Those that a step runs in, and the id that its container's name bears."""
    for option in srun_options:
        if option.startswith(("--container-image", "--container-name")):
            raise BadInput(f"{option.partition('=')[0]} is set by this command", "use --image and --label")
    options = split_options(srun_options)
    job, groups = options.placement.get("jobid"), options.placement.get("het-group")
    leader = int(job or leader_of(current_job()))
    if groups is None:
        return [Component(leader, leader, None, options.placement_args)], leader
    found, variables = [], os.environ if os.environ.get("SLURM_JOB_ID") == str(leader) else {}
    for group in _expand(groups):
        # Slurm numbers the components on from the leader, except in a federation.
        known = variables.get(f"SLURM_JOB_ID_HET_GROUP_{group}", "")
        own_id = int(known) if is_number(known) else leader + group
        found.append(Component(own_id, leader, group, [*options.placement_args, f"--het-group={group}"]))
    return found, found[0].job if len(found) == 1 else leader


def _expand(groups: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,3}(-[0-9]{1,3})?(,[0-9]{1,3}(-[0-9]{1,3})?)*", groups):
        raise BadInput(f"--het-group={groups} is not a list of components", "write it like 1, 0,2 or 0-2")
    spans = [span.split("-") for span in groups.split(",")]
    return [group for span in spans for group in range(int(span[0]), int(span[-1]) + 1)] or [0]


def leaves_a_choice(srun_options: Sequence[str]) -> bool:
    """Whether two steps with these options may get different nodes."""
    placement = split_options(srun_options).placement.keys()
    several = os.environ.get("SLURM_JOB_NUM_NODES") != "1" or "het-group" in placement
    return (
        several
        and bool({"nodes", "ntasks"} & placement)
        and not {"nodelist", "nodefile", "relative"} & placement
    )


def pinned(srun_options: Sequence[str], nodes: Collection[str]) -> list[str]:
    """Where the options leave Slurm a choice of nodes, the step must make the same one as the helper step."""
    placement = split_options(srun_options).placement
    fixed = (
        {"relative", "nodefile"} & placement.keys()
        or ("nodelist" in placement and "nodes" not in placement)
        or placement.get("distribution", "").startswith("arbitrary")
        or len(_expand(placement.get("het-group", "0"))) > 1
    )
    return [*srun_options, *([] if fixed else [f"--nodelist={','.join(sorted(nodes))}"])]
