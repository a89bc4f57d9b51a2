"""What goes wrong on the nodes, and when it did."""

import signal
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from harness.full_disk import FullDisk
from harness.product import STORE, store_on

# How many of each there are to a hundred jobs.
RATES = {
    "cancel": 5,
    "requeue": 3,
    "restart_slurmd": 1,
    "kill_a_hook": 20,
    "kill_the_service": 2,
    "freeze_the_service": 1,
    "reboot": 1,
    "fill_a_disk": 1,
    "damage_the_store": 2,
    "clean_old_files": 3,
}


class Mishaps:
    """Each method that RATES names returns whether it happened."""

    def __init__(self, site):
        self.site, self.lab, self.chance = site, site.lab, site.chance
        # For each job, when it was cut off. For each node, from when to when.
        self.cut_off, self.reboots, self.full = defaultdict(list), defaultdict(list), defaultdict(list)
        self._deck, self._repairs, self._uncovered = [], {}, set()

    def strike(self, jobs_left):
        """They are dealt from a deck, so that a short run has them all."""
        if not self._deck:
            self._deck = [name for name, rate in RATES.items() for _ in range(rate)]
            self._deck += [None] * (min(100, jobs_left) - len(self._deck))
            self.chance.shuffle(self._deck)
        for _ in range(-(-len(self._deck) // jobs_left)):
            if (name := self._deck.pop()) and getattr(self, name)(self.chance.choice(self.lab.nodes)):
                self.site.done[name] += 1

    def repair(self, everything=False):
        for key, (due, work) in list(self._repairs.items()):
            if everything or due < time.time():
                del self._repairs[key]
                work()

    def _later(self, what, node, work):
        self._repairs[what, node] = (time.time() + self.chance.uniform(2, 8), work)
        return True

    def cancel(self, node, command=("scancel",)):
        job, now = self.chance.choice(self.site.queue("--states=R") or [None]), time.time()
        if job and self.lab.run([*command, job], check=False).returncode == 0:
            self.cut_off[int(job)].append((now, time.time()))
            return True

    def requeue(self, node):
        return self.cancel(node, ["scontrol", "requeue"])

    def kill_a_hook(self, node):
        """Slurm drains a node whose hook it sees die, so this kills what does the work: the hook's Python."""
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[:3] == [str(self.site.product / "python"), "-I", "-S"]:
                    process.kill()
                    return True

    def _partition(self, state):
        self.lab.run(["scontrol", "update", "PartitionName=main", f"State={state}"])

    def restart_slurmd(self, node):
        """Between launches, since Slurm drains a node that misses its request for a prolog."""

        def launched():
            self.repair()
            return "Prolog" not in self.lab.run(["squeue", "-h", "-o", "%r"]).stdout

        self._partition("DOWN")
        self.lab.until(launched, "the prologs to end", 300)
        self.lab.restart_slurmd(node)
        self._partition("UP")
        return True

    def _start_the_service(self, node):
        self.lab.start_service(node)
        self._uncovered.discard(node)

    def kill_the_service(self, node):
        if ("service", node) not in self._repairs:
            self.lab.signal_service(node)
            return self._later("service", node, lambda: self._start_the_service(node))

    def freeze_the_service(self, node):
        if ("service", node) not in self._repairs:
            self.lab.signal_service(node, signal.SIGSTOP)
            return self._later("service", node, lambda: self.lab.signal_service(node, signal.SIGCONT))

    def reboot(self, node):
        def boot():
            self.reboots[node].append((began, time.time()))
            self.site.make_directories(node)
            self._repairs.pop(("service", node), None)
            if self.chance.random() < 0.5:
                self._start_the_service(node)
            else:
                self._uncovered.add(node)
                self._later("service", node, lambda: self._start_the_service(node))
                self.site.done["late services"] += 1

        self._partition("DOWN")
        began = time.time()
        self.lab.reboot(node, boot)
        self._partition("UP")
        return True

    def fill_a_disk(self, node):
        def free():
            disk.free()
            self.full[node].append((began, time.time()))

        if ("disk", node) not in self._repairs:
            began, disk = time.time(), FullDisk(self.lab, node)
            return self._later("disk", node, free)

    def _run(self, script, node):
        return self.lab.run(["sh", "-c", script], node, check=False).stdout

    def damage_the_store(self, node):
        deed = self.chance.choice([": >meta.json", "rm index"])
        entry = f"$(ls -d {store_on(self.lab, node)}/v2/images/image.* | shuf -n1)"
        return self._run(f"cd {entry}/ && [ -e index ] && {deed} && echo done", node)

    def clean_old_files(self, node):
        """Not between a boot and our first run, when the store is as open to it as stock's containers are."""
        if node not in self._uncovered:
            self.site.done["files cleaned"] += len(
                self._run(f"find {STORE} -xdev ! -type d -mtime +10 -delete -print", node).splitlines()
            )
            return True
