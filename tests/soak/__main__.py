"""Usage: python -m soak [JOBS [SEED]]"""

import os
import random
import subprocess
import sys
import time

from harness.product import installed_product
from lab.cluster import Lab
from soak.checks import Checks
from soak.mishaps import Mishaps
from soak.site import SLURM_CONF, Site

AT_ONCE = 12
SHARES = {"global": 0.7, "job": 0.3}
SWEEP_PAUSE = 3
STALL_SECONDS = 300
LOG = "soak.log"


class Sweeps:
    """One after another on each node, with a pause between them."""

    def __init__(self, site):
        self.site, self.running, self.due = site, {}, dict.fromkeys(site.lab.nodes, 0)

    def keep_going(self):
        for node, due in self.due.items():
            if node in self.running and self.running[node].poll() is not None:
                self._collect(node)
                self.due[node] = time.time() + SWEEP_PAUSE
            elif node not in self.running and due < time.time():
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                self.running[node] = self.site.lab.popen(["enroot-lifecycle", "sweep"], node, **quiet)

    def finish(self):
        """Until it is waited for, a sweep that has ended is still a process on its node."""
        for node in list(self.running):
            self._collect(node)

    def _collect(self, node):
        self.site.done["sweeps" if self.running.pop(node).wait() == 0 else "unfinished sweeps"] += 1


def run_jobs(site, mishaps, total):
    """Until all have ended, or none has for a long time, or a node is drained."""
    sweeps, last_queue, changed = Sweeps(site), None, time.time()
    while (queue := site.queue("--format=%A:%T")) or len(site.jobs) < total:
        if queue != last_queue:
            last_queue, changed = queue, time.time()
        if time.time() - changed > STALL_SECONDS or "DRAIN" in site.lab.controller_log():
            break
        # A requeued job only waits.
        busy = len(queue) - min(AT_ONCE, sum(job.endswith("PENDING") for job in queue))
        for _ in range(min(AT_ONCE - busy, total - len(site.jobs))):
            site.submit()
            mishaps.strike(total - len(site.jobs) + 1)
            mishaps.repair()
            if len(site.jobs) % 100 == 0:
                print(f"{len(site.jobs)} of {total} jobs", flush=True)
        mishaps.repair()
        sweeps.keep_going()
        time.sleep(0.4)
    mishaps.repair(everything=True)
    sweeps.finish()


def save_logs(site, mishaps):
    lab = site.lab
    logs = {"controller": lab.controller_log().splitlines()}
    logs |= {node: [*lab.syslog(node), *lab.slurmd_log(node).splitlines()] for node in lab.nodes}
    logs |= {f"job {job}": lab.output(job).splitlines() for job in site.jobs}
    logs["mishaps"] = [f"{kind}: {dict(getattr(mishaps, kind))}" for kind in ("cut_off", "reboots", "full")]
    with open(LOG, "a") as file:
        file.writelines(f"{site.scope} {name}: {line}\n" for name, lines in logs.items() for line in lines)
    print(f"The logs are in {LOG}.")


def soak(product, scope, total, chance):
    """Returns whether all was well."""
    print(f"container_scope={scope}: {total} jobs", flush=True)
    began = time.time()
    with Lab(slurm_conf=SLURM_CONF, plugstack=f"container_scope={scope}") as lab:
        site = Site(lab, product, scope, chance)
        mishaps, faults = Mishaps(site), None
        try:
            run_jobs(site, mishaps, total)
            faults = Checks(site, mishaps).run()
            site.done["seconds"] = round(time.time() - began)
            print(
                "; ".join(f"{what.replace('_', ' ')}: {count}" for what, count in sorted(site.done.items()))
            )
            for kind, found in faults.items():
                print(f"{kind}: {len(found)}", *found[:20], sep="\n  ", flush=True)
        finally:
            if faults is None or any(faults.values()):
                save_logs(site, mishaps)
    return not any(faults.values())


def main(total=500, seed=1):
    os.umask(0o022)
    if os.path.exists(LOG):
        os.remove(LOG)
    chance = random.Random(seed)
    with installed_product() as product:
        well = [soak(product, scope, round(total * share), chance) for scope, share in SHARES.items()]
    return 0 if all(well) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
