"""This checkout beside the releases, which come from the history."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.hooks import JOBS, life, new_site
from bench.tools import medians, result, timed
from bench.unchanged import ways
from harness.product import SYSTEM_PYTHON, WRAPPER_DIRECTORY
from harness.release import checked_out
from harness.site import run
from lab.installed import PATH

RELEASES = {"0.1": "3140dd2", "0.2": "4e156c7"}


@contextmanager
def installed(release):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        (top := Path(directory)).chmod(0o755)
        run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", top / "venv")
        pip = [sys.executable, "-m", "pip", "--python", top / "venv/bin/python", "install", "--quiet"]
        subprocess.run([*pip, checked_out(RELEASES[release], top)], check=True)
        yield top / "venv/bin"


def compare(product, image):
    with installed("0.1") as old:
        hooks(product, old)
    with installed("0.2") as old:
        warm_hooks(product, old, image)
        warm_step(product, old, image)


@contextmanager
def sites(product, old):
    with new_site(product) as ours, new_site(old) as theirs:
        run(old / "enroot-lifecycle", "render", "--cluster", theirs.cluster, "--out", theirs.root / "old")
        theirs.hook_path = lambda hook: theirs.root / f"old/etc/slurm/{hook}.d/50-enroot-lifecycle"
        yield ours, theirs


def hooks(product, old):
    with sites(product, old) as (ours, theirs):

        def both(site):
            job = next(JOBS)
            return timed(lambda: (site.prolog(job), site.epilog(job)))

        mine, before = medians(61, partial(both, ours), partial(both, theirs))
        result("Prolog and epilog, no container", mine, "release 0.1", before, 1.5)


def warm_hooks(product, old, image):
    with sites(product, old) as both:
        for site in both:
            life(site, image)
        for place, name in enumerate(("Prolog, image in the store", "Epilog of that job")):
            mine, before = medians(31, *(lambda s=site, p=place: life(s, image)[p] for site in both))
            result(name, mine, "release 0.2", before, 1)


def warm_step(product, old, image):
    with ways(product) as way:
        ours, theirs = way(store={"budget": "90%"}), way()
        lab = theirs.lab
        lab.path(None, "/run/cluster.toml").write_text('enroot.wrapper = true\nstore.budget = "90%"\n')
        lab.run([old / "enroot-lifecycle", "render", "--cluster", "/run/cluster.toml", "--out", "/run/old"])
        lab.run(["sh", "-c", "cd /run/old && find . -type f -exec cp --parents {} / ';'"])
        lab.run(["ln", "-sf", old / "enroot-lifecycle", "/usr/local/bin/"])
        lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{PATH}")
        lab.start_service("n1")
        # Its store has another layout.
        theirs.settle = lambda: lab.until(lambda: "/overlay." not in lab.run(["findmnt"], "n1").stdout, "it")
        mine, before = medians(41, *(partial(each.step, image, "true") for each in (ours, theirs)))
        assert theirs.last_made() == ours.last_made() == "store"
        result("Unchanged `srun … true`", mine, "release 0.2", before, 1)
