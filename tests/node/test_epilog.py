"""Which containers the epilog takes, and which it leaves."""

import os

import pytest

from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.state import locks
from enroot_lifecycle.state.directory import State
from harness.site import DISABLED, run
from lab.users import ANA, BEN, ROOT

J = 481516


@pytest.mark.parametrize(
    ("scope", "job", "name", "goes"),
    [
        ("global", J, "pyxis_481516.0", True),
        ("global", J, "pyxis_481516.4294967291", True),
        ("global", J, "pyxis_srtctl_3f9a1c0b7d2e_481516", True),
        ("global", J, "pyxis_llm_481516", True),
        ("global", J, "pyxis_multi_node_test-481516", True),
        ("global", J, "pyxis_qwen_481516_exp1", True),
        ("global", J, "pyxis_llm_4815162", False),
        ("global", J, "llm_481516", False),
        ("global", J, "pyxis_ray-head", False),
        ("global", 3, "pyxis_test_3", True),
        ("job", J, "pyxis_481516_main", True),
        ("job", J, "pyxis_481516_481516.0", True),
    ],
)
def test_a_container_that_appeared_during_the_job(site, scope, job, name, goes):
    site.configure(pyxis={"container_scope": scope})
    site.prolog(job)
    site.container(name)
    site.epilog(job)
    assert site.leftovers() == ([] if goes else [name])
    assert [event["name"] for event in site.events("removed")] == ([name] if goes else [])
    assert site.squeue_calls() == 0


@pytest.mark.parametrize(
    ("job", "name"), [(J, "pyxis_llm_481516"), (23, "pyxis_23.10"), (23, "pyxis_nvidia_pytorch_23_06")]
)
def test_a_container_from_before_the_job_outlasts_two_epilogs_and_a_sweep(site, job, name):
    site.container(name)
    site.prolog(job)
    site.epilog(job)
    site.epilog(job)
    site.sweep()
    assert site.leftovers() == [name]


def test_with_no_prolog_only_pyxiss_own_forms_go(site):
    site.container("pyxis_481516.0")
    site.container("pyxis_llm_481516")
    site.epilog(J)
    assert site.leftovers() == ["pyxis_llm_481516"]


def test_a_component_takes_the_name_of_its_heterogeneous_leader(site):
    site.prolog(J + 1, SLURM_HET_JOB_ID=J)
    site.container("pyxis_serve_481516")
    site.epilog(J + 1, SLURM_HET_JOB_ID=J)
    assert site.leftovers() == []


def test_an_epilog_that_comes_with_uid_0(site):
    site.prolog(J)
    site.container("pyxis_llm_481516")
    site.epilog(J, ROOT)
    assert site.leftovers() == []


@pytest.mark.parametrize(
    ("job", "other", "name"),
    [(J, J + 9, "pyxis_llm_481516"), (J, J + 1, "pyxis_x_481516_1"), (3, 4, "pyxis_ray-worker-3")],
)
def test_a_number_waits_for_the_owners_overlapping_job(site, job, other, name):
    site.prolog(job)
    site.prolog(other)
    site.container(name)
    site.epilog(job)
    assert site.names() == [name]
    assert f"waits for the owner's job {other}" in site.reasons("kept")
    site.epilog(other)
    assert site.leftovers() == []


def test_what_matches_job_scoped_goes_beside_the_owners_long_job(site):
    site.configure(cleanup={"job_scoped": ["srtctl_*_{job}", "run{job}"]})
    site.prolog(1)
    site.prolog(J)
    for name in (f"srtctl_3f9a_{J}", f"run{J}", f"llm_{J}", "srtctl_3f9a_1"):
        site.container(f"pyxis_{name}")
    site.epilog(J)
    assert site.names() == [f"pyxis_llm_{J}", "pyxis_srtctl_3f9a_1"]
    assert site.reasons("removed").count(f"cleanup.job_scoped gives it to job {J}, which has ended") == 2


@pytest.mark.parametrize("started_again", [False, True])
def test_a_later_job_counts_only_if_the_container_was_started_in_its_time(site, started_again):
    site.prolog(3)
    site.prolog(4)
    container = site.container("pyxis_worker-3", idle_days=1)
    site.epilog(3)
    site.prolog(5)
    if started_again:
        # Earlier than before, as after a step of the clock.
        os.utime(container / ".lock", (1e9, 1e9))
    site.epilog(4)
    assert container.exists() == started_again
    site.epilog(5)
    assert site.leftovers() == []


def test_what_appears_after_the_job_is_not_the_jobs(site):
    site.prolog(3)
    site.prolog(4)
    site.container("pyxis_worker-3")
    site.epilog(3)
    site.container("pyxis_python-3")
    site.epilog(4)
    assert site.leftovers() == ["pyxis_python-3"]


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_of_one_users_two_jobs_only_the_ended_ones_containers_go(site, image, strategy):
    site.configure(precreate={"strategy": strategy})
    for job in (J - 1, J):
        site.prolog(job, comment=f"enroot:main={image}")
        site.container(f"pyxis_{job}.0")
    site.epilog(J)
    assert site.names() == ["pyxis_481515.0", "pyxis_main_481515"]
    assert (site.data() / "pyxis_main_481515/etc/release").exists()


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
@pytest.mark.parametrize(
    "use",
    [
        "exec chroot {} /bin/sh",
        "cd {}/etc; exec sh",
        "exec sh 3<{}/etc/release",
        "exec {}/bin/sh",
        "exec unshare -m sh -c 'mount --bind {} /mnt; exec sh'",
        "exec unshare -m sh -c 'mount --rbind /run /mnt; cd $(realpath {} | sed s,/run,/mnt,); exec sh'",
        "exec unshare -m sh -c 'mount --bind {} /mnt; cd /mnt; pivot_root . tmp; exec /bin/sh'",
    ],
    ids=["root", "cwd", "open file", "program", "mount elsewhere", "cwd elsewhere", "root elsewhere"],
)
def test_a_container_in_use_stays_until_the_process_is_gone(site, image, strategy, use):
    site.configure(precreate={"strategy": strategy})
    site.prolog(J, comment=f"enroot:llm={image}")
    container = site.data() / "pyxis_llm_481516"
    process = site.hold(use.format(container))
    site.epilog(J)
    site.sweep()
    assert (container / "etc/release").exists()
    assert f"process {process.pid} uses it" in site.reasons("kept")
    site.release(process)
    site.sweep()
    assert site.leftovers() == []


def test_a_copy_of_the_mount_in_another_namespace_is_no_use(site, image):
    site.prolog(J, comment=f"enroot:main={image}")
    bystander = site.hold("exec unshare -m --propagation private sh")
    site.epilog(J)
    assert site.leftovers() == []
    assert "/overlay." not in run("cat", f"/proc/{bystander.pid}/mountinfo").stdout


def test_in_a_shared_data_directory_each_containers_owner_counts(site):
    site.configure(paths={"data": f"{site.disk}/data"})
    site.prolog(J)
    site.container("pyxis_llm_481516", BEN)
    site.container("pyxis_481516.0", ANA)
    site.epilog(J)
    assert [path.name for path in site.data().glob("pyxis_*")] == ["pyxis_llm_481516"]


@pytest.mark.parametrize(
    ("scope", "name"), [("global", "pyxis_llm_481516"), ("job", "pyxis_481516_llm_481516")]
)
def test_keep_matches_the_name_as_typed(site, image, scope, name):
    site.configure(cleanup={"keep": ["llm_*"], "idle_after": "0s"}, pyxis={"container_scope": scope})
    site.prolog(J, comment=f"enroot:llm={image}")
    site.epilog(J)
    site.sweep()
    assert site.names() == [name]
    assert not (site.data() / name).is_symlink()


def test_last_job_takes_named_containers_once_a_sweep_has_confirmed_the_records(site, slurm):
    site.configure(cleanup={"named": "last-job"})
    site.prolog(first := slurm.allocate())
    site.container("pyxis_ray-head")
    site.sweep()
    site.prolog(J)
    site.epilog(first)
    assert site.names() == ["pyxis_ray-head"]
    site.epilog(J)
    assert site.leftovers() == []


def test_last_job_takes_an_old_confirmation_for_no_proof(site, slurm):
    site.configure(cleanup={"named": "last-job"})
    site.prolog(first := slurm.allocate())
    site.container("pyxis_old")
    site.sweep()
    site.trace("prolog", second := slurm.allocate()).run_to("create", "/users/1500/.tmp").kill()
    names = sorted(site.container(name).name for name in ("pyxis_dev", f"pyxis_{second}.0"))
    site.epilog(first)
    assert site.names() == names


def test_a_job_whose_hooks_both_fail_is_protected_and_then_cleaned_up_after(site, slurm):
    site.prolog(J)
    site.configure(cleanup={"named": "last-job"}, hooks={"python": "/bin/false"})
    site.prolog(job := slurm.allocate())
    site.container(f"pyxis_{job}.0")
    site.call("epilog", J)
    site.epilog(job)
    site.configure(cleanup={"named": "keep"})
    site.sweep()
    assert site.names() == [f"pyxis_{job}.0"]
    slurm.end(job)
    site.sweep()
    assert site.leftovers() == []


def test_epilogs_that_come_together_share_one_look_at_the_processes(site, image):
    for job in range(1, 9):
        site.prolog(job, comment=f"enroot:main={image}")
    waiting = [site.trace("epilog", job).run_to("os.rename", ".ended") for job in range(1, 9)]
    for epilog in waiting:
        epilog.run_to("take", "user")
    waiting[0].finish()
    assert site.leftovers() == []
    for epilog in waiting[1:]:
        epilog.finish()
    assert (site.leftovers(), site.events("failed")) == ([], [])


def test_last_job_waits_while_a_live_job_has_no_record(site, slurm):
    site.configure(cleanup={"named": "last-job"})
    slurm.allocate()
    site.sweep()
    site.prolog(J)
    site.container("pyxis_ray-head")
    site.epilog(J)
    assert site.names() == ["pyxis_ray-head"]
    assert "no sweep has yet confirmed" in site.reasons("kept")


def test_last_job_spares_what_a_requeued_job_is_about_to_use(site):
    site.configure(cleanup={"named": "last-job"})
    site.sweep()
    site.prolog(J)
    site.container("pyxis_ray-head")
    site.prolog(J, SLURM_JOB_RESTART_COUNT=1)
    assert site.names() == ["pyxis_ray-head"]


@pytest.mark.parametrize("rebooted", [False, True])
def test_an_epilog_that_may_be_an_earlier_runs_leaves_a_requeued_job_to_the_sweep(site, rebooted):
    site.configure(cleanup={"min_age": "0s"})
    site.prolog(J)
    if rebooted:
        site.reboot()
    site.prolog(J, SLURM_JOB_RESTART_COUNT=1)
    site.container(f"pyxis_llm_{J}")
    site.epilog(J, SLURM_JOB_RESTART_COUNT=1)
    site.call_sweep(lambda _: {J: ANA.uid})
    assert (site.names(), "earlier run" in site.reasons("kept")) == ([f"pyxis_llm_{J}"], True)
    site.call_sweep(lambda _: {})
    assert site.leftovers() == []


def test_a_requeued_job_whose_epilogs_come_in_order_waits_for_no_sweep(site):
    for restarts, at_the_end in ((0, 1), (1, 2), (2, 2)):
        site.prolog(J, SLURM_JOB_RESTART_COUNT=restarts)
        site.container(f"pyxis_llm_{J}")
        site.epilog(J, SLURM_JOB_RESTART_COUNT=at_the_end)
        assert site.names() == []


def test_observe_mode_removes_only_what_we_made(site, image):
    site.configure(cleanup={"mode": "observe"})
    site.prolog(J, comment=f"enroot:main={image}")
    site.container("pyxis_llm_481516")
    site.epilog(J)
    site.sweep()
    assert (site.names(), site.overlays()) == (["pyxis_llm_481516"], [])
    assert "would remove" in site.reasons("kept")
    site.configure(cleanup={"mode": "enforce"})
    site.sweep()
    assert site.leftovers() == []


def test_nothing_goes_while_the_disabled_file_exists(site, image):
    site.prolog(J, comment=f"enroot:main={image}")
    site.container("pyxis_481516.0")
    site.disable()
    site.epilog(J)
    site.sweep()
    assert site.names() == ["pyxis_481516.0", "pyxis_main_481516"]
    DISABLED.unlink()
    site.sweep()
    assert site.leftovers() == []


def test_the_jobs_temporary_squashfs_files_go(site):
    directory = site.root / "pyxis/1500"
    run("install", "-d", "-o", ANA.uid, directory)
    run("touch", "481516.0.squashfs", "481517.0.squashfs", "notes", user=ANA, cwd=directory)
    site.prolog(J)
    site.epilog(J)
    assert sorted(os.listdir(directory)) == ["481517.0.squashfs", "notes"]


def test_the_name_goes_at_once_and_the_deleting_keeps_to_its_budget(site):
    site.configure(cleanup={"epilog_timeout": "4s"})
    site.prolog(J)
    site.container("pyxis_481516.0")
    epilog = site.trace("epilog", J).run_to("Popen", "rm")
    stalled, epilog.waiting = epilog.waiting, None
    epilog.finish()
    stalled.close()
    assert [name[:24] for name in site.names()] == [".enroot-lifecycle-trash."]
    assert "timed out" in site.reasons("failed")
    site.sweep()
    assert site.leftovers() == []


@pytest.mark.parametrize("begins", ["before the epilog", "after its wait"])
def test_work_for_the_job_that_ends_in_time_leaves_no_record(site, begins):
    site.prolog(1)
    state, epilog = State(str(site.state)), site.trace("epilog", 1)
    if begins == "before the epilog":
        with state.lock(locks.job(1), Deadline(0), shared=True):
            epilog.run_to("take", locks.job(1))
        epilog.finish()
    else:
        epilog.run_to("take", locks.user(ANA.uid))
        with state.lock(locks.job(1), Deadline(0), shared=True):
            epilog.finish()
    assert site.leftovers() == []
