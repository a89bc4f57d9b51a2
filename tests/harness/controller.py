"""A real controller for the node tier's sweeps to ask. Its own node runs no hook of ours."""

from lab.cluster import Lab
from lab.users import ANA


class Controller(Lab):
    def __init__(self):
        # Where a prolog runs at the allocation, salloc sleeps for three seconds before it looks again.
        super().__init__(nodes=1, slurm_conf={"PrologFlags": None})
        self.jobs = []

    @property
    def squeue(self):
        """A command that runs squeue on the login host."""
        pid = str(self.path(None, "/")).split("/")[2]
        return f"nsenter --target {pid} --mount --net --pid env SLURM_CONF=/etc/slurm/slurm.conf squeue"

    def allocate(self, user=ANA):
        """A live job with no step."""
        granted = self.run(["salloc", "--no-shell"], user=user).stderr
        self.jobs.append(int(granted.partition("Granted job allocation")[2].split()[0]))
        return self.jobs[-1]

    def end(self, job):
        self.run(["scancel", job])
        self.wait(job)

    def end_all(self):
        while self.jobs:
            self.end(self.jobs.pop())
