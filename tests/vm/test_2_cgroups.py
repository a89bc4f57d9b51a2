"""Slurm's cgroups and job namespaces, and our own confinement on cgroup v2."""

import json

import pytest

from lab.users import ANA, BEN
from vm.guest import ROOT_TYPE
from vm.site_files import IMAGE, WORK

HOG = "dd if=/dev/zero of=/dev/null bs=100M count=1"
# It comes before the real one on the PATH, and stops an unpacking where the test can look at it.
UNSQUASHFS = f"""\
#!/bin/sh
case $* in *-dest*) read -r then <{WORK}/gate; $then || exit ;; esac
exec /usr/bin/unsquashfs "$@"
"""
SERVICE = "/sys/fs/cgroup/system.slice/enroot-lifecycle.service"
SCOPE = "/sys/fs/cgroup/system.slice/enroot-lifecycle-work.scope"
UNPACKING = "pgrep -f 'unsquashfs .*-des[t]'"


@pytest.fixture
def gate(guest):
    guest.write("/usr/local/bin/unsquashfs", UNSQUASHFS)
    guest.run(f"chmod 755 /usr/local/bin/unsquashfs; mkfifo -m 666 {WORK}/gate")
    yield f"{WORK}/gate"
    guest.run(f"rm /usr/local/bin/unsquashfs {WORK}/gate")


def group_of(guest, pid):
    return "/sys/fs/cgroup" + guest.out(f"cut -d: -f3 /proc/{pid}/cgroup")


def limits_of(guest, group):
    return guest.out(f"cd {group}; cat cpu.max memory.max memory.swap.max pids.max").splitlines()


def test_an_unpacking_is_confined_whatever_systemd_reloads(guest, gate):
    guest.configure(precreate={"cpus": 2, "memory": "64M"})
    with guest.job(f"--comment=enroot:main={guest.new_image()}") as job:
        guest.wait_for(UNPACKING)
        pid = guest.out(UNPACKING)
        guest.run("systemctl daemon-reload; systemd-run --wait --property=CPUQuota=50% true")
        group = group_of(guest, pid)
        assert limits_of(guest, group) == ["200000 100000", str(64 << 20), "0", "4096"]
        assert group.startswith(f"{SERVICE}/enroot-lifecycle.work.")
        assert not guest.succeeds(f"test -e /proc/{pid}/root/dev/vda")
        assert len(guest.out(f"grep NSpid /proc/{pid}/status").split()) == 3

        guest.run(f"echo {HOG} >{gate}")
        job.wait_for_request()
        [refused] = guest.events("refused", job=job.id)
        assert "ran out of memory" in refused["reason"] and "precreate.memory" in refused["hint"]
        assert not guest.succeeds(f"test -e {group}")
    assert guest.property("enroot-lifecycle", "ActiveState") == "active"


def test_work_outside_the_service_is_confined_in_a_scope_that_systemd_delegates(guest, gate):
    guest.configure(precreate={"cpus": 2, "memory": "64M"})
    guest.run("systemctl stop enroot-lifecycle-work.scope", check=False)
    guest.run(f"enroot-lifecycle warm {guest.new_image()} </dev/null &>{WORK}/warmed &")
    guest.wait_for(UNPACKING)
    guest.run("systemctl daemon-reload")
    group = group_of(guest, guest.out(UNPACKING))
    assert group.startswith(f"{SCOPE}/enroot-lifecycle.work.")
    assert limits_of(guest, group) == ["200000 100000", str(64 << 20), "0", "4096"]
    assert guest.property("enroot-lifecycle-work.scope", "Delegate") == "yes"
    guest.run(f"echo true >{gate}")
    guest.wait_for("! pgrep -f 'enroot-lifecycle war[m]'")
    assert not guest.succeeds(f"test -e {group} || ls -d /sys/fs/cgroup/enroot-lifecycle*")


@pytest.mark.lazy
def test_a_reader_keeps_its_limits_and_no_leftover_process_stops_a_restart(guest):
    guest.configure(precreate={"first_use": "lazy", "cpus": 2, "memory": "64M"})
    with guest.job_on(guest.new_image()) as job:
        group = group_of(guest, guest.out("pgrep squashfuse_ll"))
        limits = limits_of(guest, group)
        assert group.startswith(SCOPE) and limits[0] == "200000 100000"
        stray = guest.out(f"sleep inf </dev/null &>/dev/null & echo $! | tee {SERVICE}/main/cgroup.procs")
        guest.run(f"echo +memory >{SERVICE}/cgroup.subtree_control; systemctl restart enroot-lifecycle")
        guest.wait_for(
            f"grep -qx {stray} {SERVICE}/main/cgroup.procs && sed 1d {SERVICE}/main/cgroup.procs | grep ."
        )
        guest.run(f"kill {stray}; echo 2 >/proc/sys/vm/drop_caches")
        assert guest.property("enroot-lifecycle", "NRestarts") == "0"
        assert job.out(f"cat {job.container()}/etc/environment") == "PATH=/bin"
        assert limits_of(guest, group) == limits


@pytest.mark.parametrize(
    ("enabled", "lacking"),
    [("+cpu +memory +pids", ""), ("+memory +pids", "cpu cgroup")],
    ids=["all", "no cpu"],
)
def test_without_systemd_each_controller_serves_by_itself(guest, enabled, lacking):
    """As in a pod: a group that another has made, and no systemd in sight."""
    pod = guest.out(
        "systemd-run --quiet --unit=pod --collect --property=Delegate=yes sleep inf\n"
        "cd /sys/fs/cgroup/system.slice/pod.service; mkdir -p init pod/container\n"
        "until grep -q . cgroup.procs; do :; done; cat cgroup.procs >init/cgroup.procs\n"
        f"echo {enabled} >cgroup.subtree_control; echo $PWD/pod"
    )
    inside = (
        f"echo 0 >{pod}/container/cgroup.procs; mount -t tmpfs none /run/systemd; "
        "enroot-lifecycle doctor --json"
    )
    findings = json.loads(guest.run(["unshare", "--mount", "sh", "-c", inside], check=False).stdout)[
        "findings"
    ]
    controllers = guest.out(f"cat {pod}/cgroup.subtree_control; systemctl stop pod")
    said = [
        each["message"].partition("gets no ")[2] for each in findings if each["id"] == "confinement-lacking"
    ]
    assert ("".join(said), controllers) == (lacking, enabled.replace("+", ""))


@pytest.mark.pyxis
def test_a_step_that_passes_its_memory_limit_is_killed_and_leaves_nothing(guest):
    image = f"--container-image={guest.new_image()}"
    with guest.job("--mem=64M") as job:
        assert f"/job_{job.id}/" in job.out("cat /proc/self/cgroup")
        killed = job.step(f"{ROOT_TYPE}; {HOG}", image, check=False)
        assert killed.stdout == "overlay\n" and "Out Of Memory" in killed.stderr
        guest.wait_for(f"! ls /var/lib/enroot/user-{ANA.uid} | grep .")


@pytest.fixture
def job_container(guest):
    def reconfigure(edit):
        guest.run(f"sed -i '{edit}' /etc/slurm/slurm.conf; systemctl restart slurmctld")
        guest.restart_slurmd()

    reconfigure("$a JobContainerType=job_container/tmpfs")
    yield
    guest.run("scancel --partition=main")
    guest.wait_idle()
    reconfigure("/^JobContainerType/d")


def test_a_job_with_private_mounts_sees_its_request_and_no_other_users(guest, job_container):
    """This Slurm has no Shared=true. The node tier has a namespace such as that option makes."""
    with guest.job(user=BEN) as bens, guest.job_on(IMAGE) as job:
        assert job.out("findmnt -no PROPAGATION /") == "private"
        assert job.strategies() == ["store"]
        assert job.out(f"{job.container()}/bin/echo seen") == "seen"
        # The store's empty cover is an overlay too, and every job sees that.
        own, other = (each.out("findmnt -rno SOURCE").split() for each in (job, bens))
        assert "enroot-lifecycle" in own and "enroot-lifecycle" not in other


@pytest.mark.pyxis
def test_steps_with_private_mounts_get_overlays_and_share_a_named_one(guest, job_container):
    with guest.job() as earlier, guest.job() as job:
        job.step(f"cp {IMAGE} /tmp/private.sqsh")
        assert job.out(ROOT_TYPE, "--container-image=/tmp/private.sqsh") == "overlay"
        job.step("echo written >/note", f"--container-image={IMAGE}", "--container-name=dev")
        assert earlier.out(f"cat /note; {ROOT_TYPE}", "--container-name=dev").split() == [
            "written",
            "overlay",
        ]
        job.step("enroot remove -f pyxis_dev")
    guest.run("enroot-lifecycle sweep")
