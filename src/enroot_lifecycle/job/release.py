"""`release` on all of a job's nodes, even after Slurm has stopped starting its steps."""

import os
import shlex
from collections.abc import Callable, Sequence

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.job import containers, placement, steps
from enroot_lifecycle.job.context import UserContext, current_job, leader_of
from enroot_lifecycle.stack.slurm_tools import Allocation, SlurmTools
from enroot_lifecycle.text import shorten

# One job for each node starts soonest. But they must all be submitted within Slurm's KillWait.
MOST_JOBS = 16
MINUTES = 10
FAILED = "cannot remove every container"


def everywhere(find_context: Callable[[], UserContext], cluster_args: Sequence[str] = ()) -> None:
    outcome = steps.run(
        (each.options, _command(each.job, each.leader, cluster_args)) for each in placement.all_components()
    )
    if not outcome.status:
        return
    context, job = find_context(), current_job()
    slurm = SlurmTools(context.settings.slurm.bin_dir, context.settings.slurm.conf, os.environ)
    try:
        allocations = slurm.find(leader_of(job))
        if all(each.state == "RUNNING" for each in allocations):
            raise _failure(outcome)
        # First, since this process may be killed at any moment.
        if containers.epilog_will_come(context, job):
            context.tell("the job is ending, and the epilog removes its containers on every node")
        else:
            later = ", ".join(new for each in allocations for new in _submit_jobs(slurm, each, cluster_args))
            context.tell(f"the job is ending, so these jobs remove its containers after it: {later}")
    finally:
        removed, kept = containers.release(context, [job, leader_of(job)])
        for name in removed:
            context.tell(f"removed {name}")
        for name, reason in kept.items():
            context.tell(f"kept {name} for now: {reason}")
    if kept:
        causes = "; ".join(f"{name}: {reason}" for name, reason in kept.items())
        raise Failure(f"{FAILED} yet: {causes}", "the rest goes when the job has ended")


def _command(job: int, leader: int, cluster_args: Sequence[str]) -> list[str]:
    return [*steps.SELF, "release", "--local", f"--job={job}", f"--job={leader}", *cluster_args]


def _failure(outcome: steps.Outcome) -> Failure:
    kept = "; ".join(
        f"{node}: kept {name}: {reason}"
        for node, reply in outcome.replies
        if reply.result
        for name, reason in reply.result["kept"].items()
    )
    if not kept:
        return outcome.failure(FAILED)
    return Failure(f"{FAILED}: {shorten(kept, 1000)}", "end what uses them, and run `release` again")


def _submit_jobs(slurm: SlurmTools, job: Allocation, cluster_args: Sequence[str]) -> list[str]:
    # The controller lists only those nodes of a completing job that are not yet done.
    variable = "SLURM_JOB_NODELIST" if job.group is None else f"SLURM_JOB_NODELIST_HET_GROUP_{job.group}"
    nodes = slurm.expand(os.environ.get(variable) or job.nodes)
    script = shlex.join(["exec", "srun", "--mpi=none", *_command(job.job, job.leader, cluster_args)])
    sbatch = ["sbatch", "--parsable", *job.like_it(), *steps.small_job(MINUTES), "--ntasks-per-node=1"]
    sbatch += [f"--dependency=afterany:{job.leader}", "--chdir=/", "--output=/dev/null", f"--wrap={script}"]
    try:
        return [
            slurm.ask(*sbatch, *steps.on_nodes(nodes[first::MOST_JOBS], "enroot-lifecycle-release")).strip()
            for first in range(min(len(nodes), MOST_JOBS))
        ]
    except Failure as error:
        raise Failure(
            f"cannot reach the job's other nodes: {error.message}",
            f"run `enroot-lifecycle release --job={job.job}` on them in a later job",
        ) from None
