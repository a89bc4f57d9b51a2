"""Whole steps under the real Pyxis, against Pyxis as it comes."""

from contextlib import contextmanager

from bench.tools import medians, result, timed
from bench.unchanged import IMPORTS
from harness.product import deploy, store_on
from harness.registry import REAL, Registry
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


def from_a_registry(product, tree):
    with one_node(product, "") as lab:
        image = Registry(lab, REAL).push(tree, "large:1")

        def forget():
            lab.run(["sh", "-c", f"rm -rf /var/cache/enroot/* {store_on(lab, 'n1')}/v2/*"], "n1")

        stock_first, stock_later = (job(lab, f"--container-image={image}", "true") for _ in range(2))
        forget()
        result(
            "First job on a registry image", requested(lab, image, "true"), "stock Pyxis", stock_first, 0.6
        )
        result(
            "A later job, by the prolog",
            *medians(5, lambda: requested(lab, image, "true")),
            "stock Pyxis",
            stock_later,
            1 / 40,
        )
        lab.configure(plugstack=IMPORTER)
        by_importer = medians(3, lambda: job(lab, f"--container-image={image}", "true"))
        result("A later job, by the importer", *by_importer, "stock Pyxis", stock_later, 1 / 8)
        forget()
        before = len(lab.syslog("n1"))
        array = lab.sbatch(
            "srun --container-name=main_$SLURM_JOB_ID:no_exec true",
            "--array=1-30",
            f"--comment=enroot:main={image}",
        )
        assert lab.wait(array, timeout=900) == "COMPLETED"
        imports = sum(": imported (" in line for line in lab.syslog("n1")[before:])
        result("Imports for 30 jobs that start together", imports, "images", 1, 1, "")
