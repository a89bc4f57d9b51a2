"""Whole steps under the real Pyxis, against Pyxis as it comes."""

from contextlib import contextmanager

from bench.tools import medians, result, timed
from bench.unchanged import IMPORTS
from harness.product import deploy
from lab.cluster import Lab
from lab.users import ANA

IMPORTER = "importer=/usr/libexec/enroot-lifecycle/importer"


@contextmanager
def one_node(product, plugstack):
    with Lab(nodes=1, plugstack=plugstack) as lab:
        deploy(lab, product, store={"budget": "90%"}, pyxis={"importer": True})
        yield lab


def job(lab, *arguments):
    """From submission to the command's end, so with the prolog."""
    seconds = timed(lambda: lab.run(["srun", *arguments], user=ANA, timeout=900))
    lab.wait_idle()
    return seconds


def requested(lab, image, *command):
    next_job = lab.run(["scontrol", "show", "config"]).stdout.partition("NEXT_JOB_ID")[2].split()[1]
    return job(lab, f"--comment=enroot:main={image}", f"--container-name=main_{next_job}:no_exec", *command)


def step(lab, image, *command, ours):
    """One step in a new allocation, whose prolog is over."""
    granted = lab.run(["salloc", "--no-shell", *[f"--comment=enroot:main={image}"] * ours], user=ANA).stderr
    number = granted.partition("Granted job allocation")[2].split()[0]
    lab.run(["srun", f"--jobid={number}", "true"], user=ANA)
    container = f"--container-name=main_{number}:no_exec" if ours else f"--container-image={image}"
    seconds = timed(lambda: lab.run(["srun", f"--jobid={number}", container, *command], user=ANA))
    lab.run(["scancel", number])
    lab.wait_idle()
    return seconds


def from_a_file(product, image):
    with one_node(product, "") as stock, one_node(product, "use_squashfuse=1") as fuse:
        requested(stock, image, "true")
        ours, theirs = medians(
            5, lambda: step(stock, image, "true", ours=True), lambda: step(stock, image, "true", ours=False)
        )
        result("`srun … true`, as a step", ours, "stock Pyxis", theirs, 1 / 6)
        ours, theirs = medians(
            5,
            lambda: requested(stock, image, "true"),
            lambda: job(stock, f"--container-image={image}", "true"),
        )
        result("`srun … true`, as a whole job", ours, "stock Pyxis", theirs, 1 / 6)
        ours, theirs = medians(
            5,
            lambda: step(stock, image, *IMPORTS, ours=True),
            lambda: step(fuse, image, *IMPORTS, ours=False),
        )
        result("A step that imports large Python packages", ours, "`use_squashfuse=1`", theirs, 0.75)
