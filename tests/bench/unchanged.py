"""Steps of a script that nobody changed, against Pyxis as it comes and in its FUSE mode."""

import json
import os
from contextlib import ExitStack, contextmanager
from functools import partial

from bench.tools import medians, result, timed
from enroot_lifecycle.state import fallbacks
from harness import squashfuse
from harness.product import SYSTEM_PYTHON, WRAPPER_DIRECTORY, deploy, leftovers, serve, store_on
from lab.cluster import Lab
from lab.users import ANA, USERS

PACKAGES = "numpy, scipy.stats, pandas, sklearn.svm, sympy"
IMPORTS = ["python", "-B", "-c", f"import sys; sys.path.append('/opt/packages'); import {PACKAGES}"]
STOCK, FUSE = "stock Pyxis", "`use_squashfuse=1`"
# Run on the node, so that the way into the lab is not timed.
TIME_COMMANDS = """
import json, subprocess, sys, time
for command in json.load(sys.stdin):
    began = time.perf_counter()
    subprocess.run(command, check=True)
    print(time.perf_counter() - began)
"""


def lasts_for_the_job(name):
    return name.endswith((".live", "_plain")) or name.startswith(fallbacks.PREFIX)


class Way:
    """One node, with an allocation for each user who has run a step there."""

    def __init__(self, lab, disk):
        self.lab, self.disk, self._jobs = lab, disk, {}

    def job(self, user=ANA):
        if user not in self._jobs:
            granted = self.lab.run(["salloc", "--no-shell"], user=user).stderr
            self._jobs[user] = granted.partition("Granted job allocation")[2].split()[0]
            self.lab.run(["srun", f"--jobid={self._jobs[user]}", "true"], user=user)
        return self._jobs[user]

    def end_job(self):
        self.lab.run(["scancel", self._jobs.pop(ANA)])
        self.lab.wait_idle()

    def srun(self, image, *command, user=ANA):
        return ["srun", f"--jobid={self.job(user)}", "--overlap", f"--container-image={image}", *command]

    def step(self, image, *command, user=ANA):
        line = self.srun(image, *command, user=user)
        seconds = timed(lambda: self.lab.run(line, user=user, timeout=900))
        self.settle()
        return seconds

    def settle(self):
        """What goes on after a step must not fall into the peer's time."""
        left = partial(leftovers, self.lab, "n1")
        self.lab.until(lambda: all(map(lasts_for_the_job, left())), "the removals", 600)

    def first_step(self, image, *command):
        self.forget()
        return self.step(image, *command)

    def forget(self):
        store = store_on(self.lab, "n1")
        self.lab.run(["sh", "-c", f"rm -rf {store}/v2/images/* {store}/v2/*/use.*"], "n1", timeout=600)

    def last_made(self, user=ANA):
        log = self.lab.run(["enroot-lifecycle", "log", "--json", "--job", self.job(user)], "n1").stdout
        return [event["strategy"] for event in json.loads(log)["events"] if event["action"] == "made"][-1]

    def used(self):
        disk = os.statvfs(self.lab.path("n1", "/var/lib"))
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize / 2**20


@contextmanager
def ways(product):
    """Yields a maker of nodes: Pyxis with these options, and with the service if there are `sections`."""
    with ExitStack() as running:

        def way(plugstack="", new_fuse=False, disk=None, **sections):
            lab = running.enter_context(Lab(nodes=1, plugstack=plugstack))
            for place in ("/var/lib/enroot", "/var/cache/enroot") if disk else ():
                (below := disk / place.split("/")[2]).mkdir()
                lab.run(["mount", "--mkdir", "--bind", below, place], "n1")
                lab.run(["chmod", "755" if sections else "1777", place], "n1")
            if new_fuse:
                program = squashfuse.copy_to(lab.shared / "squashfuse")
                for name in ("squashfuse", "squashfuse_ll"):
                    lab.run(["ln", "-s", program, f"/usr/local/sbin/{name}"])
            (serve if sections else deploy)(lab, product, **sections)
            return Way(lab, disk)

        yield way


def from_the_store(product, large, small, many):
    with ways(product) as way:
        ours, stock, fuse = way(store={"budget": "90%"}), way(), way("use_squashfuse=1")
        for image, which in ((large, ""), (many, ", many small files")):
            first, theirs = medians(
                5, partial(ours.first_step, image, "true"), partial(stock.step, image, "true")
            )
            result(f"Unchanged step, first use{which}", first, STOCK, theirs, 1.1)
            warm, theirs = medians(21, *(partial(each.step, image, "true") for each in (ours, fuse)))
            result(f"Unchanged `srun … true`{which}", warm, FUSE, theirs, 1.1)
            assert ours.last_made() == "store"
        ours.first_step(large, "true")
        peers = {FUSE: fuse}
        if squashfuse.find():
            peers["the same with `squashfuse_ll`"] = way("use_squashfuse=1", new_fuse=True)
        mine, *theirs = medians(7, *(partial(each.step, large, *IMPORTS) for each in (ours, *peers.values())))
        for peer, seconds in zip(peers, theirs, strict=False):
            result(
                "Unchanged step that imports large Python packages", mine, peer, seconds, 0.6 * (peer == FUSE)
            )
        _create(ours, product, large, small)
        _five_steps(ours, stock, large)


def with_the_service_down(product, large, many):
    with ways(product) as way:
        ours, stock = way(store={"budget": "90%"}), way()
        ours.lab.signal_service("n1")
        for image, which in ((large, ""), (many, ", many small files")):
            down, theirs = medians(5, *(partial(each.step, image, "true") for each in (ours, stock)))
            result(f"Unchanged step, service down{which}", down, STOCK, theirs, 1.1)
            assert ours.last_made() == "extract"


def _create(ours, product, large, small):
    ours.step(small, "true")
    names, rounds = [], 31
    commands = []
    for turn in range(rounds):
        commands.append([str(product / "python"), "-I", "-S", "-c", "pass"])
        for number, image in enumerate((large, small)):
            names.append(f"pyxis_{ours.job()}.{1000 + 2 * turn + number}")
            commands.append([f"{WRAPPER_DIRECTORY}/enroot", "create", "--name", names[-1], str(image)])
    commands += [[f"{WRAPPER_DIRECTORY}/enroot", "remove", "-f", name] for name in names]
    printed = ours.lab.run(
        [SYSTEM_PYTHON, "-c", TIME_COMMANDS],
        "n1",
        ANA,
        env={"SLURM_JOB_ID": ours.job()},
        input=json.dumps(commands),
    )
    times = map(float, printed.stdout.split())
    start, larger, smaller = medians(rounds, *[partial(next, times)] * 3)
    assert ours.last_made() == "store"
    result("The wrapper's `create`", larger, "Python's start", start, 3)
    result("The wrapper's `create`, image 10 times larger", larger, "the smaller one", smaller, 1.2)
    ours.settle()


def _five_steps(ours, stock, image):
    def space(way, users):
        way.forget()
        empty = way.used()
        steps = [
            way.lab.popen(way.srun(image, "sh", "-c", "echo up; read -r _", user=user), user=user, stdin=-1)
            for user in users
        ]
        assert [step.stdout.readline() for step in steps] == ["up\n"] * len(users)
        taken = way.used() - empty
        for step in steps:
            step.communicate("\n")
        way.settle()
        return taken

    five, one = space(ours, [*USERS, *USERS[:2]]), space(stock, [ANA])
    result("Space for five steps of three users", five, "one unpacked image", one, 1.05, "MiB")


def never_seen(product, image):
    """A changed time makes it another image to the node. It is in no cache, so its modes are listed."""
    with ways(product) as way:
        stock, fuse = way(), way("use_squashfuse=1")
        ours = {"trusted": (way(precreate={"trusted_owners": ["*"]}), 0.75)}
        if squashfuse.find():
            ours["lazy"] = way(new_fuse=True, precreate={"first_use": "lazy"}), 1

        def first_step(on, *command):
            os.utime(image)
            return on.step(image, *command)

        for name, (mine, importing_target) in ours.items():
            for rounds, command, what, peer_name, peer, target in (
                (5, ["true"], "`srun … true`", STOCK, stock, 1 / 10),
                (21, ["true"], "`srun … true`", FUSE, fuse, 1.1),
                (7, IMPORTS, "step that imports large Python packages", FUSE, fuse, importing_target),
            ):
                seconds, theirs = medians(rounds, *(partial(first_step, on, *command) for on in (mine, peer)))
                result(f"Unchanged {what}, {name} image never seen", seconds, peer_name, theirs, target)
                assert mine.last_made() == name
