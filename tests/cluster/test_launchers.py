"""The recipes of docs/jobs.md, as they are written, with the real tools."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

from enroot_lifecycle.lint.checks import check_file
from harness.manual import blocks_in, recipe, section
from harness.product import WRAPPER_DIRECTORY, logged, place_wrapper, remove_wrapper, serve
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

pytestmark = pytest.mark.pyxis
both_ways = pytest.mark.parametrize("changed", [False, True], ids=["unchanged", "changed"])
by_variable = pytest.mark.pyxis("PYXIS_CONTAINER_NAME")
both_ways_by_variable = pytest.mark.parametrize(
    "changed", [False, pytest.param(True, marks=by_variable)], ids=["unchanged", "changed"]
)

# Even with its usage statistics off, Ray reports that they are, asks three clouds' metadata services where it
# runs, and finds its address by the route to a public DNS server. These settings and the file stop all that.
RAY_ENVIRONMENT = """\
RAY_USAGE_STATS_ENABLED=0
RAY_USAGE_STATS_REPORT_URL=nowhere
RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
"""
RAY_CLUSTER_FILE = "ray_bootstrap_config.yaml"


def needs(module):
    reason = f"{module} is not installed: pip install --editable '.[launchers]'"
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=reason)


def image_with_tools(lab):
    """It borrows the machine's Python and this virtual environment, so it stays small."""
    tree = busybox_tree(lab.shared / "tree")
    for name in ("lib", "lib64"):
        (tree / name).symlink_to(f"usr/{name}")
    borrowed = ["/usr", *([sys.prefix] if tools_are_visible(lab) else [])]
    (tree / "etc/fstab").write_text(
        "".join(f"{path} {path} none x-create=dir,rbind 0 -1\n" for path in borrowed)
    )
    (tree / "etc/environment").write_text(f"PATH={sys.prefix}/bin:/bin:/usr/bin\n{RAY_ENVIRONMENT}")
    (home := tree / ANA.home.relative_to("/")).mkdir()
    (home / RAY_CLUSTER_FILE).write_text("{}\n")
    return squash(tree, lab.shared / "image.sqsh")


def tools_are_visible(lab):
    return lab.run(["test", "-x", sys.executable], user=ANA, check=False).returncode == 0


@pytest.fixture(scope="module")
def site(product):
    with Lab() as lab:
        serve(lab, product, cleanup={"min_age": "0s"}, store={"budget": "50%"})
        lab.image = image_with_tools(lab)
        yield lab


@pytest.fixture
def lab(site):
    """With a new directory, `work`, which holds the image."""
    site.work = Path(tempfile.mkdtemp(dir=site.shared))
    os.chown(site.work, ANA.uid, ANA.gid)
    os.link(site.image, site.work / "image.sqsh")
    yield site
    site.run(["scancel", "--partition=main"])
    site.wait_idle()
    for node in site.nodes:
        for name in containers(site, node):
            site.run([f"{WRAPPER_DIRECTORY}/enroot", "remove", "-f", name], node, ANA)


@pytest.fixture
def tools(lab):
    if not tools_are_visible(lab):
        pytest.skip(f"the lab's users cannot run {sys.executable}")


def launch(lab, program, text):
    """Run a launcher on the login host, and wait for its jobs. Gives what it printed, and their ids."""

    def jobs():
        return set(map(int, lab.run(["squeue", "-h", "--array", "--states=all", "-o", "%A"]).stdout.split()))

    before = jobs()
    (lab.work / "launcher").write_text(text)
    settings = {"NEMORUN_HOME": lab.work, "HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    printed = lab.run([program, "launcher"], user=ANA, cwd=lab.work, env=settings, timeout=300).stdout
    submitted = sorted(jobs() - before)
    for job in submitted:
        assert lab.wait(job, 300) == "COMPLETED", [path.read_text() for path in lab.work.rglob("*.out")]
    lab.wait_idle()
    return printed, submitted


def output(lab, job):
    return (lab.work / f"slurm-{job}.out").read_text().splitlines()


def made(lab, job):
    """Each container's name with J for the job's id, and how it was made, on any node."""
    events = [event for node in lab.nodes for event in logged(lab, node, job, "made")]
    return [
        (event["name"].removeprefix("pyxis_").replace(str(job), "J", 1), event["strategy"])
        for event in events
    ]


def containers(lab, node=None):
    nodes = [node] if node else lab.nodes
    return [path.name for each in nodes for path in lab.path(each, "/var/lib/enroot").glob("user-*/pyxis_*")]


def findings(path):
    return [finding.id for finding in check_file(str(path))]


def run_sub(lab, changed):
    [script] = blocks_in(section("jobs", "MLPerf-style scripts"), "bash")
    (lab.work / "run.sub").write_text(script)
    _, [job] = launch(lab, "bash", recipe("jobs", "MLPerf-style scripts", changed))
    assert output(lab, job) == ["trial 1"] * 2 + ["trial 2"] * 2
    assert containers(lab) == findings(lab.work / "run.sub") == []
    return made(lab, job)


@both_ways
def test_a_run_sub_gets_one_overlay_on_each_node(lab, changed):
    assert run_sub(lab, changed) == [("bert_J", "store")] * 2


def test_without_the_service_only_the_request_gives_a_run_sub_an_overlay(lab):
    remove_wrapper(lab)
    for node in lab.nodes:
        lab.signal_service(node)
    try:
        assert (run_sub(lab, False), run_sub(lab, True)) == ([], [("bert_J", "store")] * 2)
    finally:
        for node in lab.nodes:
            lab.start_service(node)
        place_wrapper(lab)


@both_ways_by_variable
def test_background_steps_keep_their_mounts_and_share_files_under_a_name(lab, changed):
    roles = ["decode", "prefill", "router"]
    _, [job] = launch(lab, "sbatch", recipe("jobs", "Many background steps", changed))
    assert sorted(path.parent.name for path in lab.work.glob("*/ready")) == roles
    assert sorted(output(lab, job)) == [f"/var/{role}.done" for role in roles if changed]
    names = ["app_J"] if changed else [f"J.{step}" for step in range(4)]
    assert sorted(made(lab, job)) == [(name, "store") for name in names]
    assert containers(lab) == findings(lab.work / "launcher") == []


@by_variable
def test_the_two_ways_past_a_launcher(lab):
    (lab.work / "job").write_text(
        "#!/bin/bash\n#SBATCH --comment=enroot:replaced=./image.sqsh\n"
        "export PYXIS_CONTAINER_NAME=main_$SLURM_JOB_ID:no_exec\n"
        "where='test -d /home/ben && echo host || echo container'\n"
        'srun sh -c "$where"\nsrun --container-image=./missing.sqsh sh -c "$where"\n'
        'env -u PYXIS_CONTAINER_NAME srun sh -c "$where"\n'
    )
    _, [job] = launch(lab, "bash", 'IMAGE=./image.sqsh; sbatch --comment="enroot:main=$IMAGE" job')
    assert output(lab, job) == ["container", "container", "host"]
    assert made(lab, job) == [("main_J", "store")]


@needs("submitit")
@both_ways_by_variable
def test_submitit(lab, tools, changed):
    printed, jobs = launch(lab, sys.executable, recipe("jobs", "submitit", changed))
    assert printed.splitlines()[-1] == str([changed] * 2)
    names = ["main_J"] if changed else ["J.0", "J.1"]
    assert [made(lab, job) for job in jobs] == [[(name, "store") for name in names]] * 2
    [script] = lab.work.glob("logs/*_submission.sh")
    assert containers(lab) == findings(script) == []


@needs("submitit")
def test_submitit_does_not_expand_the_job_id_in_srun_args(lab, tools):
    [trap] = blocks_in(section("jobs", "submitit"), "text")
    launch(
        lab,
        sys.executable,
        recipe("jobs", "submitit", False).replace("srun_args=[", f"srun_args=[{trap}"),
    )
    assert set(containers(lab)) == {"pyxis_main_$SLURM_JOB_ID"}
    [script] = lab.work.glob("logs/*_submission.sh")
    assert "variable-quoted" in findings(script)


@needs("nemo_run")
@both_ways
def test_nemo_run(lab, tools, changed):
    _, [job] = launch(lab, sys.executable, recipe("jobs", "NeMo-Run", changed))
    [log] = lab.work.glob("experiments/**/log-*.out")
    assert "hello" in log.read_text().splitlines()
    assert made(lab, job) == [("main_J", "store")] * changed + [("J.1", "store")]
    [script] = lab.work.glob("experiments/**/*sbatch.sh")
    assert containers(lab) == findings(script) == []


@needs("ray")
@both_ways
def test_ray(lab, tools, changed):
    settled = f'test -f ~/{RAY_CLUSTER_FILE} && test "$RAY_USAGE_STATS_REPORT_URL" = nowhere'
    lab.run(["srun", f"--container-image={lab.image}", "sh", "-c", settled], user=ANA)
    _, [job] = launch(lab, "sbatch", recipe("jobs", "Ray", changed))
    assert "hello from a task" in output(lab, job)
    assert made(lab, job) == [("ray-head_J" if changed else "ray-head", "store")]
    assert containers(lab) == ([] if changed else ["pyxis_ray-head"])
    assert findings(lab.work / "launcher") == []
