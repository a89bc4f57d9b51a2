"""What must hold once the jobs have ended. Each check yields its complaints."""

import re
from contextlib import suppress
from pathlib import Path

from harness.product import entries_on, leftovers
from lab.users import USERS

# Deeds that need no room on the data disk on stock.
WITHOUT_ROOM = ("copy_cp", "copy_tar", "move", "remove", "remove_wrapper")
DAEMONS = re.compile(r"lab\.init|munged|slurmd -D|enroot-lifecycle serve|ps -e")


def overlaps(spans, began, ended):
    return any(first <= ended and began <= last for first, last in spans)


class Checks:
    def __init__(self, site, mishaps):
        self.site, self.lab, self.mishaps = site, site.lab, mishaps
        self.controller = self.lab.controller_log()

    def run(self):
        """In this order: the containers are read, then removed, and then nothing may be left."""
        return {
            "failed steps": list(self.failed_steps()),
            "wrong results": list(self.wrong_results()),
            "lost writes": list(self.lost_writes()),
            "leaked": list(self.leaks()),
            "drained": list(self.drains()),
            "bugs": list(self.bugs()),
        }

    def _reports(self, kind):
        """The fields of such lines, each with its job, and the start and the nodes of that run of it."""
        for job in self.site.jobs:
            for line in self.lab.output(job).splitlines():
                if line.startswith("@ start "):
                    _, _, started, nodes = line.split()
                    run = (float(started), [nodes] if nodes in self.lab.nodes else self.lab.nodes)
                elif line.startswith(f"@ {kind} "):
                    yield job, run, line.split(" ", 2)[2]

    def _cut_off(self, job, run, now):
        started, nodes = run
        if overlaps(self.mishaps.cut_off[job], started - 1, now):
            return "job cancelled"
        if any(overlaps(self.mishaps.reboots[node], started, now) for node in nodes):
            return "node rebooted"
        return None

    def _excuse(self, job, run, deed, began, ended, node, said):
        """A cause that would have failed it on stock too."""
        if deed == "doomed":
            return "container deleted"
        if "PARTIAL" in said:
            return None
        nodes = run[1] if deed == "unnamed" else [node]
        if deed not in WITHOUT_ROOM and any(
            overlaps(self.mishaps.full[each], began, ended) for each in nodes
        ):
            return "disk full"
        # Its script began only after the controller had given the run up, and srun gets no step.
        if (
            "Job is pending execution" in said
            and f"requeue job JobId={job} due to failure" in self.controller
        ):
            return "node rebooted"
        return self._cut_off(job, run, ended)

    def failed_steps(self):
        for job, run, report in self._reports("did"):
            deed, status, began, ended, node, said = report.split(" ", 5)
            if status == "0":
                self.site.done[f"ran {deed}"] += 1
            elif excuse := self._excuse(job, run, deed, float(began), float(ended), node, said):
                self.site.done[f"excused, {excuse}"] += 1
            else:
                yield f"job {job} on {node}: {deed} exited {status}: {said}"
        for job in self.site.jobs:
            if "@ end" not in self.lab.output(job) and not self.mishaps.cut_off[job]:
                if self.lab.state(job) == "NODE_FAIL":
                    self.site.done["excused, node rebooted"] += 1
                else:
                    yield f"job {job} did not reach its end: {self.lab.state(job)}"

    def wrong_results(self):
        for job, run, report in self._reports("WRONG"):
            when, what = report.split(" ", 1)
            # Slurm's signal also ends the commands that look.
            if excuse := self._cut_off(job, run, float(when)):
                self.site.done[f"excused look, {excuse}"] += 1
            else:
                yield f"job {job}: {what}"

    def lost_writes(self):
        """Under container_scope=job, the containers have gone with their jobs, which checked them."""
        ledgers = sorted((self.lab.shared / "ledgers").iterdir()) if self.site.scope == "global" else []
        for ledger in ledgers:
            if ledger.suffix in (".lock", ".deleting") or Path(f"{ledger}.deleting").exists():
                continue
            node, uid, name = ledger.name.split(".")
            file = f"/var/lib/enroot/user-{uid}/{name}/etc/jobs"
            kept, written = self.lab.run(["cat", file], node, check=False).stdout, ledger.read_text().split()
            self.site.done["writes read back"] += len(written)
            yield from (f"{node}: {file} lacks {each}" for each in written if each not in kept.split())

    def leaks(self, patience=60):
        lab = self.lab
        for node, user in ((node, user) for node in lab.nodes for user in USERS if lab.pyxis):
            for name in ("pyxis_lasting", "pyxis_red", "pyxis_blue"):
                lab.run(["enroot", "remove", "-f", name], node, user, check=False)

        def swept_clean():
            for node in lab.nodes:
                lab.run(["enroot-lifecycle", "sweep"], node, check=False)
            return not any(self._left())

        # Entries go once they have been idle for a few seconds.
        with suppress(TimeoutError):
            lab.until(swept_clean, "the last removals", patience)
        return self._left()

    def _left(self):
        lab = self.lab
        for node in lab.nodes:
            left = [*leftovers(lab, node), *(entry.name for entry in entries_on(lab, node))]
            left += [path.name for path in lab.path(node, "/run").glob("enroot-lifecycle/checked/*")]
            left += [path.name for path in lab.path(node, "/run").glob("pyxis/*/*")]
            mounts = lab.run(["findmnt", "-rno", "TARGET"], node).stdout.split()
            left += [point for point in mounts if point.startswith("/var/lib/enroot/user-")]
            processes = lab.run(["ps", "-e", "-o", "args="], node).stdout.splitlines()
            left += [process for process in processes if not DAEMONS.search(process)]
            # The service has no worker while nobody asks it anything.
            left += [process for process in processes if "enroot-lifecycle serve" in process][1:]
            yield from (f"{node}: {each}" for each in left)
        for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
            with suppress(OSError):
                if self.site.trusted in backing.read_text():
                    yield f"{backing.parts[3]} on {self.site.trusted}"

    def drains(self):
        lines = self.lab.run(["sinfo", "-hNo", "%N %T %E", "--partition=main"]).stdout.splitlines()
        yield from (line for line in lines if " idle " not in line)
        yield from (line for line in self.lab.controller_log().splitlines() if "DRAIN" in line)

    def bugs(self):
        return (line for node in self.lab.nodes for line in self.lab.syslog(node) if "internal error" in line)
