"""`make demo`: one job's container, from the prolog to the epilog."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import story
from harness.product import deploy, installed_product, leftovers, toml
from lab.cluster import Lab, missing
from lab.images import busybox_tree, squash


def show(title, text=""):
    print(f"\n== {title}\n{text.rstrip()}".rstrip(), flush=True)


def in_the_lab():
    with installed_product() as product, Lab() as lab:
        steps = (
            "go through Pyxis" if lab.pyxis else "check the files, since enroot and Pyxis are not installed"
        )
        show(f"A real Slurm cluster of two nodes is up. The steps will {steps}.")
        deploy(lab, product)
        show(
            "The admin renders the hooks",
            lab.run(["find", "/etc", "-path", "*enroot-lifecycle*", "-type", "f"]).stdout,
        )
        squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
        show("An ordinary user submits", story.script(lab.pyxis))
        job = lab.sbatch(story.script(lab.pyxis))
        state, output = lab.wait(job), sorted(lab.output(job).splitlines())
        show(f"Job {job} is {state}", "\n".join(output))
        for node in lab.nodes:
            show(
                f"{node}: enroot-lifecycle log --job {job}",
                lab.run(["enroot-lifecycle", "log", "--job", job], node).stdout,
            )
        left = [name for node in lab.nodes for name in leftovers(lab, node)]
        lab.wait_idle()
        show(f"Left of the job: {', '.join(left) or 'nothing'}. Nodes: {lab.node_states()}")
        return output == story.EXPECTED and not left


def on_a_scratch_tree(why):
    show(f"No lab ({why}), so the rendered hooks run by hand on a scratch tree.")
    if not shutil.which("mksquashfs"):
        sys.exit("mksquashfs is not installed\nhint: install squashfs-tools")
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        paths = {key: f"{scratch}/{key}/user-$(id -u)" for key in ("runtime", "cache", "data")}
        (scratch / "cluster.toml").write_text(
            toml({"paths": paths | {"state": scratch / "state"}, "precreate": {"strategy": "extract"}})
        )
        (scratch / "tree/etc").mkdir(parents=True)
        squash(scratch / "tree", scratch / "image.sqsh")

        def command(*arguments):
            program = [
                sys.executable,
                "-m",
                "enroot_lifecycle",
                *arguments,
                "--cluster",
                scratch / "cluster.toml",
            ]
            return subprocess.check_output(program, text=True)

        def after(hook):
            job = {
                "ID": 4711,
                "UID": os.getuid(),
                "GID": os.getgid(),
                "COMMENT": f"enroot:main={scratch}/image.sqsh",
            }
            environment = {f"SLURM_JOB_{name}": str(value) for name, value in job.items()}
            subprocess.run(
                [scratch / f"out/etc/slurm/{hook}.d/50-enroot-lifecycle"], env=environment, check=True
            )
            names = os.listdir(scratch / f"data/user-{os.getuid()}")
            show(f"After job 4711's {hook}, the data directory holds: {', '.join(names) or 'nothing'}")
            return names

        show("Rendered", command("render", "--out", scratch / "out"))
        seen = after("prolog"), after("epilog")
        show("enroot-lifecycle log", command("log"))
        return seen == (["pyxis_main_4711"], [])


if __name__ == "__main__":
    os.umask(0o022)
    sys.exit(0 if (on_a_scratch_tree(missing()) if missing() else in_the_lab()) else "The demo went wrong.")
