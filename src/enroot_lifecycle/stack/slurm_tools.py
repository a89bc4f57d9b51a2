"""Slurm's commands, for what a person asks of them. Hooks never use them."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.stack.job_ids import ShownId
from enroot_lifecycle.text import is_number, shorten
from enroot_lifecycle.value import Value

SECONDS = 120
HINT = "check that Slurm's commands work here"
# These filter Slurm's answers, or pass the options of the caller's own job on to another.
_MISLEADING = re.compile(r"(SLURM_(?!CONF|JWT)|S(QUEUE|INFO|ACCT|CONTROL|RUN|BATCH)_|PYXIS_|_?SLURM_SPANK)")


class Allocation(Value):
    """A job, or one component of a heterogeneous job."""

    job: int
    leader: int
    group: int | None
    uid: int
    gid: int
    state: str
    in_prolog: bool  # Slurm calls it running, and starts no step in it yet
    nodes: str  # a host list; of a job that is completing, only the nodes that are not yet done
    partition: str
    account: str
    qos: str

    def like_it(self) -> list[str]:
        """The options with which its owner gets another job on its nodes."""
        chosen = {"partition": self.partition, "account": self.account, "qos": self.qos}
        return [f"--{option}={value}" for option, value in chosen.items() if value not in ("", "(null)")]


def allocations_in(table: str, job: int) -> list[Allocation]:
    """The job's rows. Asked for the id of an array, Slurm also lists the array's other tasks."""
    found = []
    for line in filter(str.strip, table.splitlines()):
        if len(fields := line.split("|", 9)) != 10 or not all(map(is_number, [fields[0], *fields[2:4]])):
            raise Failure(f"Slurm printed {shorten(line, 80)!r}, which is not a job")
        raw, shown, uid, gid, state, nodes, partition, account, qos, reason = fields
        part = re.fullmatch(r"([0-9]+)\+([0-9]+)", shown)
        found.append(
            Allocation(
                job=int(raw),
                leader=int(part[1] if part else raw),
                group=int(part[2]) if part else None,
                uid=int(uid),
                gid=int(gid),
                state=state.partition(" ")[0],
                in_prolog=reason == "Prolog",
                nodes="" if nodes == "None assigned" else nodes,
                partition=partition,
                account=account,
                qos=qos,
            )
        )
    return sorted((each for each in found if job in (each.job, each.leader)), key=lambda each: each.job)


class SlurmTools:
    def __init__(self, bin_dir: str, conf: str, environment: Mapping[str, str]) -> None:
        self.bin_dir, self.conf = bin_dir, environment.get("SLURM_CONF") or conf
        self.environment = {name: value for name, value in environment.items() if not _MISLEADING.match(name)}
        self.environment["PATH"] = f"{environment.get('PATH') or programs.PATH}:{bin_dir}"
        # Configless Slurm finds its own file, unless SLURM_CONF names a missing one.
        if os.path.exists(self.conf):
            self.environment["SLURM_CONF"] = self.conf

    @classmethod
    def as_in_this_shell(cls) -> SlurmTools:
        """For a command that reads no cluster file."""
        return cls("/usr/bin", "", os.environ)

    def run(
        self,
        command: Sequence[str],
        seconds: float = SECONDS,
        on_output: Callable[[bytes], None] | None = None,
    ) -> programs.Ran:
        # On SIGTERM, srun cancels what it has started.
        return programs.run(
            command,
            Deadline(seconds),
            on_output,
            environment=self.environment,
            check=False,
            stop=signal.SIGTERM,
        )

    def ask(self, *command: str) -> str:
        try:
            ran = self.run(command)
        except Failure as error:
            raise Failure(error.message, HINT) from None
        if ran.status:
            raise Failure(f"{command[0]} failed: {ran.last_words}", HINT)
        return ran.output

    def _tables(self, job: object, squeue: Sequence[str], sacct_columns: str, hint: str) -> Iterator[str]:
        """The controller's, and then that of the accounting, in case the controller has forgotten the job.

        Raises Failure when there is no further one to try.
        """
        ran = self.run(["squeue", "-h", "-a", "--local", *squeue])
        if ran.status and "Invalid job id" not in ran.complaints:
            raise Failure(f"squeue failed: {ran.last_words}", HINT)
        yield ran.output
        ran = self.run(["sacct", "-n", "-P", "-X", f"--jobs={job}", "-o", sacct_columns])
        if not ran.status:
            yield ran.output
        cause = f"; sacct says: {ran.last_words}" if ran.status else ""
        raise Failure(f"Slurm knows no job {job}{cause}", f"check the id; if the job is old, {hint}")

    def find(self, job: int) -> list[Allocation]:
        squeue = ["--states=all", f"--jobs={job}", "-o", "%A|%i|%U|%G|%T|%N|%P|%a|%q|%r"]
        columns = "JobIDRaw,JobID,UID,GID,State,NodeList,Partition,Account,QOS,Reason"
        tables = self._tables(job, squeue, columns, "run this command on a node that it used")
        return next(found for table in tables if (found := allocations_in(table, job)))

    def own_id(self, shown: ShownId) -> int:
        """Of a task or a component: the id by which its hooks know it."""
        squeue = ["--array", "--states=all", f"--jobs={shown}", "-o", "%A|%i"]
        tables = self._tables(shown, squeue, "JobIDRaw,JobID", "give the number that was its $SLURM_JOB_ID")
        rows = (line.partition("|") for table in tables for line in table.split())
        return next(int(own) for own, _, name in rows if name == str(shown) and is_number(own))

    def is_a_node(self) -> bool:
        """Whether slurm.conf has this host as a compute node."""
        return bool(self.ask("scontrol", "show", "aliases").strip())

    def expand(self, nodes: str) -> list[str]:
        return self.ask("scontrol", "show", "hostnames", "--", nodes).split() if nodes else []

    def fold(self, nodes: Collection[str]) -> str:
        listed = ",".join(nodes)
        if len(nodes) < 2:
            return listed
        return self.ask("scontrol", "show", "hostlistsorted", "--", listed).strip()

    def states(self, *selection: str) -> dict[str, str]:
        """By default of all: asked about one node, the controller can call a partly used one allocated."""
        rows = self.ask("sinfo", "-h", "--Node", "-o", "%N %T", *(selection or ["--all"]))
        return {node: state for node, _, state in (row.partition(" ") for row in rows.splitlines())}
