"""How we call squeue, scontrol and sacct, what we make of their failures, and when the sweeper asks."""

import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from enroot_lifecycle.cli.sweep import offset
from enroot_lifecycle.config.settings import Slurm
from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux import programs
from enroot_lifecycle.setup import machine
from enroot_lifecycle.stack import job_ids
from enroot_lifecycle.stack.slurm_tools import SlurmTools
from enroot_lifecycle.stack.squeue import live_jobs
from harness.node_image import run

LIVE_JOBS = ["/slurm/bin/squeue", "-h", "-a", "--local", "-w", "n1", "-o", "%A %U"]
ONE_JOB = ["squeue", "-h", "-a", "--local", "--states=all", "--jobs=7", "-o", "%A|%i|%U|%G|%T|%N|%P|%a|%q|%r"]
ACCOUNTED = "JobIDRaw,JobID,UID,GID,State,NodeList,Partition,Account,QOS,Reason"
PAST_JOB = ["sacct", "-n", "-P", "-X", "--jobs=7", "-o", ACCOUNTED]
ROW = "7|7|1500|600|{}|n[1-2]|gpu|(null)|(null)|None"
FORGOTTEN = {"returncode": 1, "stderr": "slurm_load_jobs error: Invalid job id specified"}
DOWN = {"returncode": 1, "stderr": "error: Unable to contact slurm controller (connect failure)"}
# With a callback, a faked process runs until the callback ends it.
HANGS = {"callback": lambda process: None}


@pytest.fixture
def slurm(fp, monkeypatch):
    """pytest-subprocess, with descriptors in place of its buffers, since `programs.run` polls them."""
    start = subprocess.Popen

    def descriptor(process, buffer):
        if process.returncode is None:
            silent, held = os.pipe()
            opened.callback(os.close, held)
            return opened.enter_context(open(silent, "rb"))
        file = opened.enter_context(open(os.memfd_create("printed"), "r+b"))  # noqa: SIM115
        os.pwrite(file.fileno(), buffer.getvalue(), 0)
        return file

    def popen(command, **options):
        process = start(command, **options)
        process.stdout = descriptor(process, process.stdout)
        process.stderr = descriptor(process, process.stderr)
        return process

    with ExitStack() as opened, monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", popen)
        yield fp


@pytest.fixture
def conf(tmp_path):
    (path := tmp_path / "slurm.conf").touch()
    return str(path)


@pytest.fixture
def tools():
    return SlurmTools("/slurm/bin", "/nowhere", {"PATH": "/bin"})


def ask_for_live_jobs(conf="/nowhere", timeout=5):
    return live_jobs("/slurm/bin", conf, "n1", timeout)


def environment_of(recorder):
    return recorder.first_call.kwargs["env"]


# The sweeper's squeue


@pytest.mark.parametrize(
    ("printed", "jobs"), [("", {}), ("12 1500\n\n13 0\n", {12: 1500, 13: 0}), ("12\n", {12: None})]
)
def test_live_jobs_are_those_of_one_node_in_every_partition(slurm, printed, jobs):
    slurm.register(LIVE_JOBS, stdout=printed)
    assert ask_for_live_jobs() == jobs


def test_a_complaint_beside_a_list_does_not_spoil_it(slurm):
    slurm.register(LIVE_JOBS, stdout="12 1500", stderr="squeue: error: Ignoring obsolete option")
    assert ask_for_live_jobs() == {12: 1500}


def test_no_setting_of_the_callers_filters_the_live_jobs(slurm, monkeypatch, conf):
    monkeypatch.setenv("SQUEUE_USERS", "ben")
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    squeue = slurm.register(LIVE_JOBS)
    ask_for_live_jobs(conf)
    assert environment_of(squeue) == {"PATH": programs.PATH, "LC_ALL": "C", "SLURM_CONF": conf}


def test_configless_slurm_is_left_to_find_its_own_file(slurm, tools):
    squeue, scontrol = slurm.register(LIVE_JOBS), slurm.register(["scontrol", "show", "aliases"])
    ask_for_live_jobs()
    tools.is_a_node()
    assert "SLURM_CONF" not in environment_of(squeue) | environment_of(scontrol)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"returncode": 1}, "squeue failed: exit status 1"),
        ({"returncode": 1, "stdout": "12 1500"}, "squeue failed"),
        (DOWN, "squeue failed: .*Unable to contact slurm controller"),
        ({"stderr": "squeue: error: Invalid node name n1"}, "squeue failed: .*Invalid node name"),
        ({"returncode": -signal.SIGKILL, "stdout": "12 1500"}, "squeue failed: killed by SIGKILL"),
        ({"stdout": "12_3 1500"}, "squeue printed '12_3 1500'"),
        ({"stdout": "1 2 3"}, "squeue printed '1 2 3'"),
        ({"stdout": b"12 1500\n\xff"}, "squeue printed"),
    ],
)
def test_a_failed_or_garbled_query_is_not_an_empty_list(slurm, answer, cause):
    slurm.register(LIVE_JOBS, **answer)
    with pytest.raises(Failure, match=cause) as caught:
        ask_for_live_jobs()
    assert "slurm.bin_dir" in caught.value.hint


def test_a_silent_squeue_is_killed_at_the_deadline(slurm):
    squeue = slurm.register(LIVE_JOBS, **HANGS)
    with pytest.raises(Failure, match="squeue gave no answer"):
        ask_for_live_jobs(timeout=0.05)
    assert squeue.first_call.received_signals() == (signal.SIGKILL,)


def test_an_endless_list_is_not_kept(slurm, monkeypatch):
    monkeypatch.setattr(programs, "KEPT_OUTPUT", 1 << 20)
    slurm.register(LIVE_JOBS, stdout="12 1500\n" * (1 << 18))
    with pytest.raises(Failure, match="squeue printed more than 1 MiB"):
        ask_for_live_jobs()


def test_a_missing_squeue_is_not_an_empty_list():
    with pytest.raises(Failure, match="/nowhere/squeue is not installed"):
        live_jobs("/nowhere", "/nowhere", "n1", 5)


def test_a_fleets_sweeps_are_spread_over_the_interval():
    minutes = [int(offset(f"node{number:05}", 900) // 60) for number in range(10_000)]
    assert all(500 < minutes.count(minute) < 850 for minute in range(15))


# Looking for a job


def test_the_accounting_is_not_asked_about_a_job_that_the_controller_knows(slurm, tools):
    slurm.register(ONE_JOB, stdout=ROW.format("RUNNING"))
    [found] = tools.find(7)
    assert (found.job, found.uid, found.state, found.nodes) == (7, 1500, "RUNNING", "n[1-2]")
    assert list(slurm.calls) == [ONE_JOB]


@pytest.mark.parametrize("answer", [FORGOTTEN, {}])
def test_a_job_that_the_controller_has_forgotten_comes_from_the_accounting(slurm, tools, answer):
    slurm.register(ONE_JOB, **answer)
    slurm.register(PAST_JOB, stdout=ROW.format("CANCELLED by 0"))
    assert [found.state for found in tools.find(7)] == ["CANCELLED"]


@pytest.mark.parametrize(
    ("answer", "cause"), [(DOWN, "squeue failed: .*Unable to contact"), ({"stdout": "7"}, "not a job")]
)
def test_a_failed_query_is_not_an_unknown_job(slurm, tools, answer, cause):
    slurm.register(ONE_JOB, **answer)
    with pytest.raises(Failure, match=cause):
        tools.find(7)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({}, "^Slurm knows no job 7$"),
        ({"returncode": 1, "stderr": "accounting storage is disabled"}, "sacct says: accounting storage is"),
        ({"returncode": 1, "stdout": ROW.format("COMPLETED")}, "sacct says: exit status 1"),
        ({"stdout": "7|7|ana"}, "not a job"),
    ],
)
def test_the_accountings_failure_is_told(slurm, tools, answer, cause):
    slurm.register(ONE_JOB, **FORGOTTEN)
    slurm.register(PAST_JOB, **answer)
    with pytest.raises(Failure, match=cause):
        tools.find(7)


def test_a_persons_filters_and_job_stay_behind_and_their_cluster_goes_along(slurm, conf):
    kept = {"SLURM_CONF": conf, "SLURM_JWT": "token", "HOME": "/home/ana"}
    dropped = dict.fromkeys(["SQUEUE_USERS", "SACCT_FORMAT", "SCONTROL_ALL", "SLURM_JOB_ID", "PYXIS_X"], "1")
    squeue = slurm.register(ONE_JOB, stdout=ROW.format("RUNNING"))
    SlurmTools("/slurm/bin", "/etc/other.conf", {"PATH": "/bin", **kept, **dropped}).find(7)
    assert environment_of(squeue) == {"PATH": "/bin:/slurm/bin", "LC_ALL": "C", **kept}


def test_a_silent_command_is_asked_to_stop(slurm, tools):
    squeue = slurm.register(["squeue"], **HANGS)
    with pytest.raises(TimedOut, match="squeue timed out"):
        tools.run(["squeue"], seconds=0.05)
    assert squeue.first_call.received_signals() == (signal.SIGTERM,)


# scontrol


def test_a_list_of_nodes_is_never_taken_for_an_option(slurm, tools):
    slurm.register(["scontrol", "show", "hostnames", "--", "-n[1-2]"], stdout=["-n1", "-n2"])
    slurm.register(["scontrol", "show", "hostlistsorted", "--", "-n2,-n1"], stdout=["-n[1-2]"])
    assert (tools.expand("-n[1-2]"), tools.fold(["-n2", "-n1"])) == (["-n1", "-n2"], "-n[1-2]")


def test_what_needs_no_scontrol_runs_none(slurm, tools):
    assert (tools.expand(""), tools.fold([]), tools.fold(["n1"]), list(slurm.calls)) == ([], "", "n1", [])


@pytest.mark.parametrize(("printed", "is_a_node"), [("n1\n", True), ("\n", False)])
def test_a_host_is_a_node_if_slurm_has_a_name_for_it(slurm, tools, printed, is_a_node):
    slurm.register(["scontrol", "show", "aliases"], stdout=printed)
    assert tools.is_a_node() == is_a_node


def test_a_failed_scontrol_does_not_make_a_node_a_login_host(slurm, tools):
    slurm.register(["scontrol", "show", "aliases"], **DOWN)
    with pytest.raises(Failure, match=r"scontrol failed: .*Unable to contact") as caught:
        tools.is_a_node()
    assert "Slurm's commands" in caught.value.hint


@pytest.fixture
def show_config(tmp_path):
    """The command, with the scontrol of a site that keeps Slurm in a directory of its own."""
    (tmp_path / "scontrol").touch(0o755)
    return [f"{tmp_path}/scontrol", "show", "config"]


@pytest.mark.parametrize(
    ("lines", "hooks"),
    [
        (["Prolog       = /a/*", "Epilog       = (null)", "PrologSlurmctld = /b"], [("Prolog", "/a/*")]),
        (["Epilog[0] = /a", "Epilog[1] = /b"], [("Epilog", "/a"), ("Epilog", "/b")]),
    ],
)
def test_the_hooks_in_force_come_from_scontrol(slurm, show_config, tmp_path, conf, lines, hooks):
    scontrol = slurm.register(show_config, stdout=[*lines, "PrologFlags = Alloc"])
    running = machine.running_conf(Slurm(bin_dir=str(tmp_path)), conf)
    assert [(setting.key, setting.value) for setting in running.settings] == hooks
    assert environment_of(scontrol)["SLURM_CONF"] == conf


@pytest.mark.parametrize(
    ("answer", "cause"), [(DOWN, "Unable to contact"), ({}, "printed no settings"), (HANGS, "timed out")]
)
def test_a_failed_scontrol_is_not_a_slurm_with_no_hooks(
    slurm, show_config, tmp_path, monkeypatch, answer, cause
):
    if answer is HANGS:
        monkeypatch.setattr(machine, "SCONTROL_SECONDS", 0.05)
    slurm.register(show_config, **answer)
    with pytest.raises(Failure, match=cause):
        machine.running_conf(Slurm(bin_dir=str(tmp_path)), "/nowhere")


# A job's id as Slurm shows it


def test_a_task_that_the_controller_has_forgotten_is_found_in_the_accounting(slurm, tools):
    slurm.register(["squeue", slurm.any()], **FORGOTTEN)
    slurm.register(["sacct", "-n", "-P", "-X", "--jobs=7_4", slurm.any()], stdout="7|7_[5-9]\n11|7_4\n")
    assert tools.own_id(job_ids.parse("7_4.batch")) == 11


@pytest.mark.parametrize(
    "typed", ["7_[1-4]", "7_", "7__4", "7+", "7,8", "-7", "0", "7.x", "", "\u0667", "1e3"]
)
@pytest.mark.parametrize(
    "command",
    ["log --job={}", "ensure ./a --job={}", "release --job={}", "srun --image=./a --jobid={}.0 -- true"],
)
def test_what_is_not_one_jobs_id_is_refused(command, typed):
    result = run(*command.format(typed).split())
    assert result.returncode == 2 and "is not the id of one job" in result.stderr
