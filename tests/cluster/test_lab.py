"""The lab itself: the other cluster tests mean little unless these hold."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

LAB_IN_A_SANDBOX = """
import sys
from pathlib import Path
from lab import sandbox
from lab.cluster import Lab

sandbox.enter(Path(sys.argv[1]))
with Lab(nodes=1) as lab:
    job = lab.sbatch("echo started; sleep 600")
    lab.until(lambda: lab.output(job), "the job to start")
    print(lab.shared.parent, lab.run(["readlink", "/proc/self/ns/net"]).stdout.strip(), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def own_lab():
    with Lab() as lab:
        yield lab


def processes_in(network_namespace):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "ns/net") == network_namespace:
                found.append(process.name)
        except OSError:
            pass
    return found


def test_a_job_runs_on_every_node_as_its_user(own_lab):
    job = own_lab.sbatch("srun sh -c 'echo $SLURMD_NODENAME $(hostname) $(id -un) $(id -Gn)'", "--nodes=2")
    assert own_lab.wait(job) == "COMPLETED"
    lines = sorted(own_lab.output(job).splitlines())
    assert lines == ["n1 host-n1 ana lab vision", "n2 host-n2 ana lab vision"]


@pytest.mark.parametrize(
    "directory", ["/run", "/tmp", "/mnt/local", "/var/lib", "/var/cache", "/var/spool", "/var/log"]
)
def test_local_directories_are_one_nodes_own(own_lab, directory):
    file = Path(directory, "lab-probe")
    own_lab.run(["touch", file], node="n1")
    assert [node for node in (None, "n1", "n2") if own_lab.path(node, file).exists()] == ["n1"]
    assert not file.exists()


@pytest.mark.parametrize("directory", ["/etc", "/home", "/usr/share", "/usr/local", "/opt"])
def test_cluster_wide_directories_are_shared_but_not_with_the_machine(own_lab, directory):
    file = Path(directory, "lab-probe")
    own_lab.run(["touch", file], node="n1")
    assert own_lab.path("n2", file).exists()
    assert not file.exists()


def test_each_node_has_a_syslog_that_takes_a_burst(own_lab):
    own_lab.run(["logger", "--tag=burst"], node="n2", user=BEN, input="line\n" * 2000)
    assert sum(line.endswith("burst: line") for line in own_lab.syslog("n2")) == 2000
    assert not any("burst" in line for line in own_lab.syslog("n1"))


def test_a_signal_reaches_the_command_itself(own_lab):
    process = own_lab.popen(["sh", "-c", "echo started; exec sleep 600"], node="n1", user=BEN)
    process.stdout.readline()
    process.terminate()
    assert process.wait(timeout=10) == -signal.SIGTERM


def test_a_failed_command_shows_its_output(own_lab):
    with pytest.raises(AssertionError, match="stdout: 2\n\nstderr: 4"):
        own_lab.run(["sh", "-c", "expr 1 + 1; expr 2 + 2 >&2; exit 3"])


def test_wait_covers_the_epilog_of_every_part_of_a_heterogeneous_job(own_lab):
    epilog = own_lab.path(None, "/etc/slurm/epilog.d/10-slow")
    epilog.write_text(f"#!/bin/sh\n/bin/sleep 0.5\n: > {own_lab.shared}/epilog-$SLURM_JOB_ID\n")
    epilog.chmod(0o755)
    job = own_lab.sbatch("#SBATCH -w n1\n#SBATCH hetjob\n#SBATCH -w n2\nsrun --het-group=0,1 true")
    assert own_lab.wait(job) == "COMPLETED"
    epilog.unlink()
    assert {file.name for file in own_lab.shared.glob("epilog-*")} == {f"epilog-{job}", f"epilog-{job + 1}"}


def test_a_job_can_be_suspended_and_requeued(own_lab):
    job = own_lab.sbatch('echo "run ${SLURM_RESTART_COUNT:-0}"; [ -n "$SLURM_RESTART_COUNT" ] || sleep 600')
    own_lab.until(lambda: own_lab.output(job), "the first run")
    own_lab.run(["scontrol", "suspend", job])
    assert own_lab.state(job) == "SUSPENDED"
    own_lab.run(["scontrol", "resume", job])
    own_lab.requeue(job)
    assert own_lab.wait(job) == "COMPLETED"
    assert "run 1" in own_lab.output(job)


def test_jobs_run_after_the_daemons_restart(own_lab):
    own_lab.stop_controller()
    assert own_lab.run(["squeue"], node="n1", check=False).returncode == 1
    own_lab.start_controller()
    own_lab.restart_slurmd("n1")
    own_lab.run(["srun", "--nodes=2", "true"], user=ANA)
    own_lab.configure({"PrologFlags": "Serial"})
    assert "= Serial" in own_lab.run(["scontrol", "show", "config"]).stdout
    own_lab.configure()
    own_lab.run(["srun", "--nodes=2", "--partition=extra", "true"], user=ANA)


@pytest.mark.pyxis
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_pyxis_starts_remaps_and_saves_a_container(own_lab, node, tmp_path):
    squash(busybox_tree(tmp_path), own_lab.shared / "x.sqsh")
    directories = [f"{parent}/enroot/user-{ANA.uid}" for parent in ("/run", "/var/cache", "/var/lib")]
    own_lab.run(["install", "-d", f"--owner={ANA.uid}", *directories], node=node)

    def srun(*arguments):
        return own_lab.run(["srun", f"--nodelist={node}", *arguments], user=ANA).stdout

    assert srun("--container-image=./x.sqsh", "--no-container-remap-root", "id", "-u") == f"{ANA.uid}\n"
    assert srun("--container-image=./x.sqsh", "--container-remap-root", "id", "-u") == "0\n"
    saved = own_lab.shared / f"saved-{node}.sqsh"
    srun("--container-image=./x.sqsh", "--container-writable", f"--container-save={saved}", "touch", "/made")
    assert srun(f"--container-image={saved}", "ls", "/made") == "/made\n"


def test_a_second_lab_leaves_nothing_when_its_owner_is_killed(own_lab, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", LAB_IN_A_SANDBOX, tmp_path],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        workspace, network_namespace = owner.stdout.readline().split()
        assert processes_in(network_namespace)
        owner.kill()
    own_lab.until(lambda: not processes_in(network_namespace), "the second lab's processes to end")
    own_lab.until(lambda: not Path(workspace).exists(), "the second lab's directory to go")
    assert not any(tmp_path.iterdir())
