"""A released version's own install, with running jobs, meets this package and then its `install`."""

import shutil
import subprocess
import sys
from functools import partial

import pytest

from harness.once import built_once
from harness.product import WRAPPER_DIRECTORY, leftovers, logged, toml
from harness.registry import Registry
from harness.release import checked_out
from lab import installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash

pytestmark = pytest.mark.pyxis("importer")

FIRST, SECOND = "3140dd2", "4e156c7"
VENV = "/usr/local/venv"
PYTHON = f"{VENV}/bin/python"
# It stops before it puts each script in place, until it gets a line.
PAUSING_INSTALL = """
import os, sys
from enroot_lifecycle.cli.main import main

def pause(event, details):
    if event == "os.rename" and os.path.isfile(details[0]) and os.access(details[0], os.X_OK):
        print("paused before", details[1], flush=True)
        input()

sys.addaudithook(pause)
main()
"""
# Every kind of step, before the next stage of the upgrade and after it. One more runs all through that stage.
JOB = """
set -e
id=$SLURM_JOB_ID step="srun --overlap --container-writable"
note='echo $SLURM_JOB_ID >>/notes; echo notes $(cat /notes)'
steps() {
    $step --container-name=main_$id:no_exec sh -c "$note"
    $step --container-name=$1:no_exec --container-image=./image.sqsh sh -c "$note"
    $step --container-image="$IMAGE" echo imported
}
steps dev
$step --container-image=./image.sqsh --container-mounts=$PWD:/mnt sh -c '
    echo kept >/own; touch /mnt/ready-$SLURM_JOB_ID
    until [ -e /mnt/finish-$SLURM_JOB_ID ]; do sleep 0.1; done; cat /own; ls /bin/busybox'
steps dev
$step --container-name=new$id --container-image=./image.sqsh true
"""


def _build(commit, directory):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    source = checked_out(commit, directory)
    subprocess.run([*pip, "--target", directory / "site-packages", source], check=True, umask=0o022)


def put_package(lab, site_packages):
    """As pip does: in the place of the one that was there."""
    [ours] = lab.path(None, VENV).glob("lib/*/site-packages")
    for path in ours.glob("enroot_lifecycle*"):
        shutil.rmtree(path)
    for path in site_packages.glob("enroot_lifecycle*"):
        shutil.copytree(path, ours / path.name)


def install_release(lab, product, commit, scope):
    shutil.copytree(product.parent, lab.path(None, VENV), symlinks=True)
    put_package(lab, built_once(f"package-{commit}", partial(_build, commit)) / "site-packages")
    command = lab.path(None, "/usr/local/bin/enroot-lifecycle")
    command.write_text(f'#!/bin/sh\nexec {PYTHON} -I -m enroot_lifecycle "$@"\n')
    command.chmod(0o755)
    sections = {"enroot": {"wrapper": True}, "pyxis": {"importer": True, "container_scope": scope}}
    (lab.shared / "cluster.toml").write_text(toml(sections | {"cleanup": {"min_age": "0s"}}))
    lab.configure(plugstack=f"container_scope={scope} importer=/usr/libexec/enroot-lifecycle/importer")
    lab.run(["enroot-lifecycle", "install", "--cluster", "cluster.toml"], "n1")
    lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{installed.PATH}")
    if commit == SECOND:
        lab.start_service("n1")


class Jobs:
    """Each starts in one stage of the upgrade, and goes on and ends in the next."""

    def __init__(self, lab, scope):
        self.lab, self.scope, self.notes = lab, scope, []
        tree = busybox_tree(lab.shared / "tree")
        squash(tree, lab.shared / "image.sqsh")
        self.image = Registry(lab).push(tree, "app:1")

    def start(self):
        lab = self.lab
        job = lab.sbatch(f"IMAGE='{self.image}'\n{JOB}", "--comment=enroot:main=./image.sqsh")
        ready = lab.shared / f"ready-{job}"
        lab.until(lambda: ready.exists() or lab.state(job) == "FAILED", f"job {job} to wait")
        assert ready.exists(), (lab.output(job), lab.syslog("n1"))
        self.notes.append(job)
        return job

    def finish(self, job):
        (self.lab.shared / f"finish-{job}").touch()
        state, output = self.lab.wait(job), self.lab.output(job)
        assert (state, self.lab.node_states()["n1"].startswith("drain")) == ("COMPLETED", False), output
        self.notes.append(job)
        named = self.notes if self.scope == "global" else [job, job]
        assert [line for line in output.splitlines() if not line.startswith("pyxis: import")][3:] == [
            "kept",
            "/bin/busybox",
            f"notes {job} {job}",
            f"notes {' '.join(map(str, named))}",
            "imported",
        ]

    def renew(self, job):
        self.lab.run(["enroot-lifecycle", "sweep"], "n1")
        self.finish(job)
        return self.start()


@pytest.mark.parametrize("scope", ["global", "job"])
@pytest.mark.parametrize("commit", [FIRST, SECOND])
def test_no_step_fails_and_no_write_is_lost_at_any_stage_of_an_upgrade(product, commit, scope):
    with Lab(nodes=1) as lab:
        jobs = Jobs(lab, scope)
        install_release(lab, product, commit, scope)
        oldest, job = jobs.start(), jobs.start()

        put_package(lab, *product.parent.glob("lib/*/site-packages"))
        job = jobs.renew(job)

        install = lab.popen([PYTHON, "-I", "-c", PAUSING_INSTALL, "install"], "n1", stdin=subprocess.PIPE)
        pauses = 0
        for line in install.stdout:
            if line.startswith("paused"):
                # Nothing has changed before the first.
                job = jobs.renew(job) if pauses else job
                pauses += 1
                print(file=install.stdin, flush=True)
        assert (install.communicate()[1], install.returncode, pauses >= 3) == ("", 0, True)
        job = jobs.renew(job)

        if commit == SECOND:
            lab.signal_service("n1")
        lab.start_service("n1")
        job = jobs.renew(job)
        jobs.finish(oldest)
        jobs.finish(job)
        assert {event["strategy"] for event in logged(lab, "n1", job, "made")} == {"store"}
        lab.wait_idle()
        lab.run(["enroot-lifecycle", "sweep"], "n1")
        assert [name for name in leftovers(lab, "n1") if "pyxis_main" in name] == []
        assert not [line for line in lab.syslog("n1") if "internal error" in line]
