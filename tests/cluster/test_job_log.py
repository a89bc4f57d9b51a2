"""`log --job` on the login node."""

import json
import re

import pytest

from harness.product import finish_job, serve, start_job
from lab.users import ANA, BEN

REQUEST = "--comment=enroot:main=./image.sqsh enroot:bad=/missing.sqsh"


def log(cluster, job, *options, user=ANA, status=0, node=None):
    result = cluster.run(["enroot-lifecycle", "log", "--job", job, *options], node, user, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def outcomes(cluster, job, **more):
    found = json.loads(log(cluster, job, "--json", **more).stdout)
    return sorted((e["node"], e["action"], e["name"]) for e in found["containers"]), found["unreached"]


def test_a_job_is_reached_while_it_runs_and_afterwards_where_a_node_has_room(cluster):
    # A compute node that has run no job yet does not take itself for a login node.
    assert json.loads(log(cluster, 1, "--json", node="n1").stdout) == {"format": 1, "events": []}
    job = start_job(cluster, "", "-N2", "--exclusive", REQUEST)
    every = [(node, *what) for node in cluster.nodes for what in [("made", "main_1"), ("refused", "bad_1")]]
    assert outcomes(cluster, job) == outcomes(cluster, job, user=None) == (every, {})
    printed = log(cluster, job).stdout
    assert re.search(
        r"^main_1 on n\[1-2\]: made as an overlay .*, in [.0-9]+s.*\n  image: ", printed, re.M
    ), printed
    assert re.search(r"^bad_1 on n\[1-2\]: refused.*\n.*\n  why: .*no such file", printed, re.M), printed
    assert "another user's" in log(cluster, job, user=BEN, status=1).stderr
    assert "Slurm knows no job 99" in log(cluster, 99, status=1).stderr
    finish_job(cluster, job)

    other = start_job(cluster, "", "-wn2", "--exclusive", user=BEN)
    assert other == job + 1
    assert outcomes(cluster, job, status=1) == (
        every[:2],
        {"n2": "it is allocated, so no job can start there now"},
    )
    waiting = cluster.sbatch("true", "-wn2")
    assert log(cluster, waiting).stdout == f"job {waiting} is PENDING, and has no nodes\n"
    finish_job(cluster, other)
    assert outcomes(cluster, job, user=None) == (every, {})


def test_a_job_that_is_still_in_its_prolog_shows_what_it_waits_for(cluster):
    gate = cluster.path(None, "/usr/local/sbin/unsquashfs")
    gate.parent.mkdir(exist_ok=True)
    gate.write_text(
        f'#!/bin/sh\nuntil [ -e {cluster.shared}/go ]; do sleep 0.1; done\nexec /usr/bin/unsquashfs "$@"\n'
    )
    gate.chmod(0o755)
    job = cluster.sbatch("true", "-wn1", "--comment=enroot:main=./image.sqsh")
    cluster.until(
        lambda: any(cluster.path("n1", "/var/lib/enroot-lifecycle").glob("users/*/*.live")), "its record"
    )
    try:
        assert "main_1 on n1: still being made, after " in log(cluster, job).stdout
    finally:
        (cluster.shared / "go").touch()
    assert cluster.wait(job) == "COMPLETED"


@pytest.mark.pyxis
def test_each_component_names_its_image_its_digest_and_the_time_of_the_import(cluster, product, registry):
    serve(cluster, product)
    image = registry.push(cluster.tree, "worker:1")
    script = f"srun --container-image=./image.sqsh true\nsrun --het-group=1 --container-image={image} true"
    job = start_job(cluster, script, "-wn1", ":", "-wn2")
    found = json.loads(log(cluster, job, "--json").stdout)["containers"]
    assert [(e["node"], e["action"]) for e in found] == [("n1", "made"), ("n2", "fetched"), ("n2", "made")]
    assert found[0]["image"] == str(cluster.image)
    for event in found[1:]:
        assert "worker" in event["image"] and re.fullmatch("sha256:[0-9a-f]{64}", event["digest"])
        assert event["seconds"] > 0
    printed = log(cluster, job).stdout
    assert f"digest: {found[2]['digest']}" in printed
    requested = start_job(
        cluster, "srun --container-name=a_$SLURM_JOB_ID true", "-wn2", f"--comment=enroot:a={image}"
    )
    assert f"digest: {found[2]['digest']}" in log(cluster, requested).stdout


def test_a_job_is_named_as_slurm_shows_it(cluster):
    request = "--comment=enroot:main=./image.sqsh"
    array = cluster.sbatch("sleep 600", "--array=4,7", "-wn1", request)
    het = start_job(cluster, "", "-wn2", ":", "-wn1", request)
    state = cluster.path("n1", "/var/lib/enroot-lifecycle")
    cluster.until(lambda: len(list(state.glob("users/*/*.requests"))) == 3, "the three containers")
    own = dict(line.split() for line in cluster.run(["squeue", "-ho", "%i %A"]).stdout.splitlines())
    assert own[f"{array}_4"] != str(array) == own[f"{array}_7"]
    for shown in (f"{array}_4", f"{array}_7.batch", f"{het}+1", f"{het}+1.0", f"{array}.0"):
        job = own.get(shown.partition(".")[0], str(array))
        [made] = json.loads(log(cluster, shown, "--json", node="n1").stdout)["events"]
        assert (shown, made["name"]) == (shown, f"main_{job}")
    for shown in (f"{array}_4", f"{het}+1"):
        command = ["enroot-lifecycle", "stage", cluster.image, f"--jobid={shown}"]
        # It gets as far as that job's node, which has no service.
        assert cluster.run(command, user=ANA, check=False).stdout.startswith("n1: failed: steps will unpack")
    assert f"Slurm knows no job {array}_5" in log(cluster, f"{array}_5", status=1).stderr


def test_a_login_node_answers_from_the_reports_while_the_nodes_are_full(cluster):
    def printed(*words, user=ANA, node=None):
        return cluster.run(["enroot-lifecycle", *words], node, user).stdout

    def sweep():
        for node in cluster.nodes:
            printed("sweep", user=None, node=node)

    cluster.run(["enroot-lifecycle", "init", "--shared", top := cluster.shared / "fast"], "n1", check=False)
    cluster.deploy(paths={"reports": top / "reports"}, store={"budget": "50%"}, cleanup={"min_age": "0s"})
    script = "srun mkdir -p /var/lib/enroot/user-1500/pyxis_dev"
    jobs = [cluster.sbatch(script, "-N2", "--exclusive", REQUEST) for _ in range(2)]
    assert [cluster.wait(job) for job in jobs] == ["COMPLETED"] * 2
    other = start_job(cluster, "", "-N2", "--exclusive", REQUEST, user=BEN)
    # A running job is asked itself, so it needs no report.
    assert len(outcomes(cluster, other, user=BEN)[0]) == 4
    assert outcomes(cluster, jobs[0], status=1)[1] == dict.fromkeys(
        cluster.nodes, "it has left you no report"
    )
    assert f"`log --job {jobs[0]} --through-slurm` asks" in log(cluster, jobs[0], status=1).stderr
    assert "add --job ID" in cluster.run(["enroot-lifecycle", "log"], user=ANA).stderr
    sweep()
    assert "hint" not in log(cluster, jobs[0]).stderr

    told = log(cluster, jobs[0]).stdout
    assert "main_1 on n[1-2]: made" in told and "from reports under 5m old: n[1-2]" in told
    assert re.search(r"steps served +4\n +hit rate +50% ", printed("savings"))
    for words, status in ((["keep", "dev"], 2), (["doctor"], 3)):
        refused = cluster.run(["enroot-lifecycle", *words], user=ANA, check=False)
        assert refused.returncode == status and "hint: add --nodes" in refused.stderr
    assert "sweeps every 15m" in printed("keep", "dev", "--nodes=n2")
    sweep()
    rows = re.findall(r"^20.* pyxis_dev +(n\d) .* ago +(.*)", printed("status"), re.M)
    assert [(node, why[:9]) for node, why in rows] == [("n1", "unused fo"), ("n2", "its owner")]
    assert "not shown: 2 containers" in printed("status", user=None)
    assert "pyxis_dev" not in printed("status", "--partition=main", user=BEN)
    assert printed("status", node="n1").startswith("OWNER")
    finish_job(cluster, other)
    # None of that has needed a job.
    later = cluster.sbatch("true", REQUEST)
    assert later == other + 1

    # The reports are older than this job, and must not pass for its nodes' logs.
    assert cluster.wait(later) == "COMPLETED"
    stale = log(cluster, later)
    assert "the reports show no container for it" in stale.stdout and "--through-slurm" in stale.stderr
    assert f"main_{later} on n" in log(cluster, later, "--through-slurm").stdout
