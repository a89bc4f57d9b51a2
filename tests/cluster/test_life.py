"""A container's whole life under real Slurm."""

import json

import pytest

from harness import story
from harness.product import finish_job, leftovers, logged, start_job
from lab.users import ANA, BEN

REQUEST = "--comment=enroot:main=./image.sqsh"
DATA = "/var/lib/enroot/user-1500"
EARLY_HOST = "host135"


def sweep(lab, node="n1", check=True):
    return json.loads(lab.run(["enroot-lifecycle", "sweep", "--json"], node, check=check).stdout)


@pytest.mark.parametrize("pyxis", [False, pytest.param(True, marks=pytest.mark.pyxis)])
@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_five_steps_at_once_on_two_nodes(cluster, pyxis, strategy):
    cluster.deploy(precreate={"strategy": strategy})
    job = cluster.sbatch(story.script(pyxis))
    assert (cluster.wait(job), sorted(cluster.output(job).splitlines())) == ("COMPLETED", story.EXPECTED)
    for node in cluster.nodes:
        assert [event["name"] for event in logged(cluster, node, job, "made")] == [f"main_{job}"]
        assert leftovers(cluster, node) == []
    assert (
        "made main_"
        in cluster.run(["srun", "-wn2", "enroot-lifecycle", "log", "--job", job], user=ANA).stdout
    )


@pytest.mark.pyxis
def test_the_same_script_under_job_scope_with_the_rendered_settings(cluster):
    cluster.deploy(pyxis={"container_scope": "job"}, paths={"data": "/mnt/local/$USER/enroot"})
    rendered = cluster.path(None, "/usr/share/enroot-lifecycle")
    cluster.path(None, cluster.enroot_conf).write_text((rendered / "enroot.conf").read_text())
    lines = [line for line in (rendered / "slurm.conf").read_text().splitlines() if line[0] != "#"]
    plugstack = (rendered / "plugstack.conf").read_text().splitlines()[1].split(maxsplit=2)[2]
    cluster.configure(dict(line.split("=") for line in lines), plugstack)
    job = cluster.sbatch(story.script(pyxis=True))
    assert (cluster.wait(job), sorted(cluster.output(job).splitlines())) == ("COMPLETED", story.EXPECTED)
    assert list(cluster.path("n1", "/mnt/local/ana/enroot").iterdir()) == []


@pytest.mark.pyxis
@pytest.mark.parametrize("launcher", [["srun"], ["salloc"], ["sbatch", "--wait", "--wrap"]])
def test_pyxiss_own_options_ask_for_a_named_container(cluster, launcher):
    options = ["-wn1", "--container-image=./image.sqsh", "--container-name=mine"]
    cluster.run([launcher[0], *options, *launcher[1:], "true"], user=ANA)
    cluster.wait_idle()
    assert ([event["name"] for event in logged(cluster, "n1", 1, "made")], leftovers(cluster, "n1")) == (
        ["mine"],
        ["pyxis_mine"],
    )


@pytest.mark.pyxis
def test_a_name_with_the_job_id_does_not_stay_under_global_scope(cluster):
    job = start_job(
        cluster, "srun --container-image=./image.sqsh --container-name=llm_$SLURM_JOB_ID true", "-wn1"
    )
    assert f"pyxis_llm_{job}" in leftovers(cluster, "n1")
    finish_job(cluster, job)
    assert leftovers(cluster, "n1") == []


def test_a_partition_gives_its_jobs_a_container(cluster):
    cluster.deploy(
        precreate={"containers": [{"label": "site", "image": cluster.image, "partitions": ["extra"]}]}
    )
    listings = [
        cluster.run(["srun", "-wn1", "-p", name, "ls", DATA], user=ANA).stdout for name in ("main", "extra")
    ]
    assert listings == ["", "pyxis_site_2\n"]


@pytest.mark.parametrize(
    "comment", ["enroot:main=./missing.sqsh", "enroot:../x=./image.sqsh", "enroot:a=/etc/shadow"]
)
def test_a_job_with_a_bad_request_runs(cluster, comment):
    assert cluster.run(["srun", "-wn1", f"--comment={comment}", "ls", "-A", DATA], user=ANA).stdout == ""
    assert len(logged(cluster, "n1", 1, "refused")) == 1


def test_a_requeued_job_gets_a_new_container(cluster):
    script = f"mkdir {DATA}/pyxis_$SLURM_JOB_ID.4294967291 {DATA}/pyxis_main_$SLURM_JOB_ID/new"
    job = start_job(cluster, script, "-wn1", REQUEST)
    # The first run's epilog is lost.
    epilog = cluster.path(None, "/etc/slurm/epilog.d/50-enroot-lifecycle")
    epilog.unlink()
    cluster.requeue(job)
    cluster.deploy(cleanup={"min_age": "0s"})
    finish_job(cluster, job)
    # The epilog that came could have been the lost one.
    sweep(cluster)
    assert (len(logged(cluster, "n1", job, "made")), leftovers(cluster, "n1")) == (2, [])


@pytest.mark.parametrize("record", ["whole", "empty"])
def test_an_earlier_runs_late_epilog_takes_nothing_from_a_requeued_job(cluster, record):
    job = start_job(
        cluster, f"mkdir {DATA}/pyxis_$SLURM_JOB_ID.99; touch run$SLURM_RESTART_COUNT", "-wn1", REQUEST
    )
    cluster.requeue(job)
    cluster.until((cluster.shared / "run1").exists, "the second run")
    if record == "empty":
        cluster.run(["sh", "-c", f"truncate -cs0 /var/lib/enroot-lifecycle/users/*/{job}.*.live"], "n1")
    before = leftovers(cluster, "n1")
    assert {f"pyxis_{job}.99", f"pyxis_main_{job}"} <= set(before)
    described = {"ID": job, "UID": ANA.uid, "GID": ANA.gid, "USER": ANA.name, "RESTART_COUNT": 1}
    variables = [f"SLURM_JOB_{name}={value}" for name, value in described.items()]
    cluster.run(["env", *variables, "/etc/slurm/epilog.d/50-enroot-lifecycle"], "n1")
    assert (leftovers(cluster, "n1"), len(logged(cluster, "n1", job, "kept"))) == (before, 1)
    finish_job(cluster, job)
    assert leftovers(cluster, "n1") == []


def test_suspended_array_and_heterogeneous_jobs_are_live(cluster):
    cluster.deploy(cleanup={"named": "last-job", "min_age": "0s"})
    suspended = start_job(cluster, f"mkdir {DATA}/pyxis_ray-head", "-wn1", REQUEST)
    cluster.run(["scontrol", "suspend", suspended])
    sweep(cluster)
    cluster.run(["srun", "-wn1", "true"], user=ANA)
    start_job(cluster, "", "-wn1", "--array=1-2", REQUEST, user=BEN)
    start_job(cluster, "", "-wn2", REQUEST, ":", "-wn1", REQUEST, user=BEN)
    containers = sorted(name for name in leftovers(cluster, "n1") if name.startswith("pyxis_"))
    report = sweep(cluster)
    assert report["asked_slurm"] and [entry for entry in report["removed"] if entry["kind"] != "record"] == []
    assert len(containers) == 5 and set(containers) <= set(leftovers(cluster, "n1"))


def test_a_completing_job_is_live(cluster):
    job = start_job(cluster, "", "-wn1", REQUEST)
    slow = cluster.path(None, "/etc/slurm/epilog.d/90-slow")
    slow.write_text(f"#!/bin/sh\nuntil [ -e {cluster.shared}/go ]; do sleep 0.05; done\n")
    slow.chmod(0o755)
    cluster.run(["scancel", job])
    cluster.until(
        lambda: not cluster.run(["pgrep", "slurmstepd"], "n1", check=False).stdout, "the step to end"
    )
    report = sweep(cluster)
    assert (cluster.state(job), report["asked_slurm"], report["removed"]) == ("COMPLETING", True, [])
    (cluster.shared / "go").touch()


def test_a_node_whose_jobs_all_have_a_step_makes_no_call(cluster):
    start_job(cluster, "", "-wn1", REQUEST)
    report = sweep(cluster)
    assert (report["asked_slurm"], report["removed"]) == (False, [])


def lose_an_epilog(cluster):
    cluster.path(None, "/etc/slurm/epilog.d/50-enroot-lifecycle").unlink()
    cluster.wait(cluster.sbatch("true", "-wn1", REQUEST))
    assert leftovers(cluster, "n1")


def test_nothing_goes_while_the_controller_is_down(cluster):
    lose_an_epilog(cluster)
    cluster.stop_controller()
    report = sweep(cluster, check=False)
    cluster.start_controller()
    assert report["removed"] == [] and "cannot tell which jobs are live" in report["error"]
    sweep(cluster)
    assert leftovers(cluster, "n1") == []


@pytest.mark.needs("cron")
@pytest.mark.parametrize("entry", ["@reboot", "*/1"])
def test_debians_cron_runs_the_sweeper(cluster, product, entry):
    # The odd name shows that a value stays text in a crontab. The host's name gives it a wait of under 1 s.
    odd = "/opt/it's 100% \\\\ \\% $(odd)"
    cluster.run(["ln", "-s", product.parent, odd])
    cluster.deploy(hooks={"python": f"{odd}/bin/python"}, cleanup={"min_age": "0s"}, sweep={"interval": "1m"})
    cluster.run(["hostname", EARLY_HOST], "n1")
    lose_an_epilog(cluster)
    cluster.run(
        ["sed", "-i", "/^@reboot/d" if entry != "@reboot" else "/^\\*/d", "/etc/cron.d/enroot-lifecycle"]
    )
    cron = cluster.popen(["cron", "-f"], "n1")
    try:
        cluster.until(lambda: not leftovers(cluster, "n1"), "cron's sweep", timeout=90)
    finally:
        cron.terminate()
