"""Under container_scope=job, Pyxis's own epilog drains the node unless it can remove the job's containers."""

import pytest

from harness.full_disk import FullDisk
from harness.product import PUBLIC_WRAPPER, WRAPPER_DIRECTORY, finish_job, leftovers, serve, start_job
from lab import installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

pytestmark = pytest.mark.pyxis

KIND = "awk '$5 == \"/\" { print $(NF-2) }' /proc/self/mountinfo"
BOX = f"srun --container-image=./image.sqsh --container-name=box {KIND}"


@pytest.fixture
def lab(product):
    with Lab(nodes=1, plugstack="container_scope=job") as lab:
        lab.add_disk("n1", "/var/lib/enroot", "128M")
        squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
        serve(lab, product, pyxis={"container_scope": "job"}, cleanup={"min_age": "0s"})
        yield lab


def job_on_an_overlay(lab):
    if installed.enroot().parent.match("/usr/local/bin"):
        pytest.skip("the real enroot is where Pyxis's epilog would find the wrapper")
    job = start_job(lab, BOX)
    assert lab.output(job) == "overlay\n"
    return job


def assert_up_and_clean(lab):
    assert lab.node_states() == {"n1": "idle"}, lab.slurmd_log("n1")
    assert "pyxis: epilog" not in lab.slurmd_log("n1")
    assert leftovers(lab, "n1") == []


def test_the_service_is_dead_and_the_user_runs_the_real_enroot_remove(lab):
    job = job_on_an_overlay(lab)
    lab.signal_service("n1")
    lab.run([installed.enroot(), "remove", "-f", f"pyxis_{job}_box"], "n1", ANA)
    name = lab.path("n1", f"/var/lib/enroot/user-{ANA.uid}/pyxis_{job}_box")
    assert name.is_symlink()
    finish_job(lab, job)
    assert_up_and_clean(lab)


@pytest.mark.parametrize("service", ["running", "late"])
def test_the_node_has_rebooted(lab, service):
    job = job_on_an_overlay(lab)
    # Back before the controller misses it, and so it still gets the job's epilog.
    lab.reboot("n1", lambda: service == "late" or lab.start_service("n1"), noticed=False)
    lab.run(["scancel", job])
    assert lab.wait(job) == "CANCELLED"
    assert_up_and_clean(lab)


@pytest.mark.parametrize("service", ["running", "dead"])
def test_another_process_keeps_the_disk_full(lab, service):
    job = job_on_an_overlay(lab)
    if service == "dead":
        lab.signal_service("n1")
    disk = FullDisk(lab, "n1")
    write = ["dd", "if=/dev/zero", f"of=/var/lib/enroot/user-{ANA.uid}/.probe", "bs=1M", "count=8"]
    assert "No space left" in lab.run(write, "n1", ANA, check=False).stderr
    lab.run(["rm", "-f", write[2].removeprefix("of=")], "n1")
    finish_job(lab, job)
    assert_up_and_clean(lab)
    disk.free()


def test_where_the_epilog_cannot_reach_the_wrapper_containers_are_plain_directories(lab):
    if str(installed.enroot()) != PUBLIC_WRAPPER:
        lab.run(["rm", PUBLIC_WRAPPER])
    lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{installed.PATH}")
    steps = (
        f"{BOX}\nsrun --container-image=./image.sqsh {KIND}\nsrun --container-name=main_$SLURM_JOB_ID {KIND}"
    )
    job = start_job(lab, steps, "--comment=enroot:main=./image.sqsh")
    assert lab.output(job).split() == ["ext4"] * 3
    assert any("cannot reach the wrapper" in line for line in lab.syslog("n1"))
    lab.signal_service("n1")
    FullDisk(lab, "n1")
    finish_job(lab, job)
    assert_up_and_clean(lab)
