"""`ensure`, `srun`, `once` and `release`, the enroot wrapper, and the example scripts."""

import shlex
import subprocess

import pytest

from harness import story
from harness.product import CHECKOUT, finish_job, leftovers, logged, start_job
from lab.images import squash
from lab.users import ANA

# Slurm's default. The lab's own is too short for a trap on busy cores.
USUAL_KILL_WAIT = {"KillWait": 30}
DATA = "/var/lib/enroot/user-1500"
EXAMPLES = CHECKOUT / "deploy/examples"
REQUEST = "--comment=enroot:main=./image.sqsh"


def output_of(cluster, script, *options):
    job = cluster.sbatch(f"set -e\n{script}", *options)
    assert cluster.wait(job, timeout=120) == "COMPLETED", cluster.output(job)
    return cluster.output(job).splitlines()


def containers(cluster, node, data=DATA):
    return sorted(path.name for path in cluster.path(node, data).glob("*"))


def without_hooks(cluster):
    """A customer's cluster: no hook and no cluster file, and a data path that only enroot.conf knows."""
    cluster.run(["sh", "-c", "rm -r /etc/enroot-lifecycle /etc/slurm/*log.d/50-*"])
    paths = "".join(f"ENROOT_{key.upper()}_PATH /tmp/{key}-$UID\n" for key in ("runtime", "cache", "data"))
    cluster.path(None, cluster.enroot_conf).write_text(paths + "ENROOT_ALLOW_HTTP y\n")
    return "/tmp/data-1500"


def test_ensure_returns_the_prologs_container(cluster):
    script = f"""
    enroot-lifecycle ensure ./image.sqsh
    enroot-lifecycle ensure {cluster.image} --label main
    ls -A {DATA}
    """
    assert output_of(cluster, script, "-wn1", REQUEST) == ["main_1", "main_1", "pyxis_main_1"]


def test_ensure_shows_the_prologs_reason_and_unpacks_once_for_all_callers(cluster):
    cluster.deploy(precreate={"cold": False})
    cluster.path(None, "/usr/local/sbin").mkdir(exist_ok=True)
    counter = cluster.path(None, "/usr/local/sbin/unsquashfs")
    counter.write_text(f'#!/bin/sh\necho "$*" >>{cluster.shared}/calls\nexec /usr/bin/unsquashfs "$@"\n')
    counter.chmod(0o755)
    other = start_job(cluster, "", "-wn1")
    racer = f"(enroot-lifecycle ensure ./image.sqsh --label main && ls {DATA}/pyxis_main_2/etc/rc) &\n"
    lines = output_of(cluster, racer * 6 + "wait", "-wn1", REQUEST)
    assert (lines.count("main_2"), lines.count(f"{DATA}/pyxis_main_2/etc/rc")) == (6, 6)
    assert any("the prolog refused main_2" in line and "precreate.cold is false" in line for line in lines)
    assert not any("no epilog" in line for line in lines)
    assert (cluster.shared / "calls").read_text().count("-dest") == 1
    # As a container that we made, it does not wait for the owner's other job.
    assert containers(cluster, "n1") == []
    finish_job(cluster, other)


def test_ensure_refuses_a_label_that_names_another_image(cluster):
    squash(cluster.tree, cluster.shared / "other.sqsh")
    script = """
    enroot-lifecycle ensure ./image.sqsh --label mine
    for label in main mine; do enroot-lifecycle ensure ./other.sqsh --label $label 2>&1 | head -n 1; done
    """
    assert output_of(cluster, script, "-wn1", REQUEST) == [
        "mine_1",
        *(
            f"enroot-lifecycle: {name} is a container of another image, {cluster.image}"
            for name in ("main_1", "mine_1")
        ),
    ]


def test_a_sweep_takes_what_ensure_made_when_no_hook_ran(cluster):
    output_of(cluster, "true", "-wn1")
    cluster.run(["sh", "-c", "rm /etc/slurm/*log.d/50-*"])
    assert (
        "no epilog will remove mine_2"
        in output_of(cluster, "enroot-lifecycle ensure ./image.sqsh --label mine", "-wn1")[0]
    )
    cluster.run(["enroot-lifecycle", "sweep"], "n1")
    assert leftovers(cluster, "n1") == []


@pytest.mark.pyxis
@pytest.mark.parametrize("scope", ["global", "job"])
def test_with_no_hooks_and_no_cluster_file(cluster, scope):
    data = without_hooks(cluster)
    cluster.configure(plugstack=f"container_scope={scope}")
    script = f"""
    export ENROOT_DATA_PATH=/tmp/ignored
    enroot-lifecycle once --key k --image ./image.sqsh -- sh -c 'echo set >/etc/up'
    enroot-lifecycle srun --image ./image.sqsh -- cat /etc/up
    srun mkdir {data}/pyxis_mine
    enroot-lifecycle release 2>/dev/null
    srun ls -A {data}
    """
    lines = output_of(cluster, script, "-N2")
    assert [line for line in lines if "no epilog will remove" not in line] == ["set"] * 2 + ["pyxis_mine"] * 2
    assert len(lines) == (6 if scope == "global" else 4)


@pytest.mark.pyxis
@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("-N1 -n1 -w n2", ["n2"]),
        ("--nodes 1 -n 1 --exclude=n1", ["n2"]),
        ("-N1 -n3", ["n1"] * 3),
        ("-lN1 -n1 -r1", ["0: n2"]),
        ("", ["n1", "n2"]),
    ],
)
def test_srun_ensures_on_the_steps_nodes_and_no_others(cluster, options, nodes):
    job = start_job(
        cluster,
        f"enroot-lifecycle srun --image ./image.sqsh {options} --overlap -- sh -c 'echo $SLURMD_NODENAME'",
        "-N2",
        "-n6" if "n3" in options else "-n2",
    )
    assert sorted(cluster.output(job).splitlines()) == nodes
    assert [node for node in cluster.nodes if containers(cluster, node)] == sorted(
        {name[-2:] for name in nodes}
    )


@pytest.mark.pyxis
def test_srun_uses_the_prologs_container_and_passes_on_input_and_status(cluster):
    script = f"""
    echo typed | enroot-lifecycle srun --image ./image.sqsh --container-writable -- \
        sh -c 'cat >/etc/new; exit 7' 2>/dev/null || echo $?
    cat {DATA}/pyxis_main_1/etc/new
    """
    assert (output_of(cluster, script, "-wn1", REQUEST), leftovers(cluster, "n1")) == (["7", "typed"], [])


@pytest.mark.pyxis
def test_print_starts_nothing_and_its_lines_work(cluster):
    job = start_job(cluster, "", "-N2")
    command = [
        "enroot-lifecycle",
        "srun",
        "--print",
        "--image=./image.sqsh",
        f"--jobid={job}",
        "-N1",
        "-wn2",
        "--",
        "echo",
        "a b",
    ]
    printed = cluster.run(command, user=ANA).stdout
    assert containers(cluster, "n2") == []
    assert cluster.run(["sh", "-ec", printed], user=ANA).stdout == "ensured-on=n2\na b\n"


ONCE = "enroot-lifecycle once --key k --image ./image.sqsh --container-mounts=$PWD:/mnt -- sh -c"
HOLD = "echo run >>/mnt/runs; until [ -e /mnt/go ]; do sleep 0.05; done"
WAITER = f"""
until [ -e runs ]; do sleep 0.05; done
({ONCE} 'echo waiter >>/mnt/runs' 2>waiting; echo "waiter $?") &
until grep -qs 'waiting for k' waiting; do sleep 0.05; done
"""


@pytest.mark.pyxis
def test_a_failure_reaches_those_waiting_and_a_later_call_tries_again(cluster):
    script = f"""
    set +e
    ({ONCE} '{HOLD}; exit 3' 2>/dev/null; echo "holder $?") &
    {WAITER}
    touch go; wait
    for call in 1 2; do {ONCE} 'echo later >>/mnt/runs'; done
    """
    assert sorted(output_of(cluster, script, "-wn1")) == ["holder 3", "waiter 3"]
    assert (cluster.shared / "runs").read_text() == "run\nlater\n"


@pytest.mark.pyxis
@pytest.mark.parametrize("srun", ["^srun .*no_exec", "^srun --overlap"], ids=["on the node", "the caller"])
def test_a_killed_holder_frees_the_lock(cluster, srun):
    script = f"""
    set +e; exec 2>/dev/null
    ({ONCE} '{HOLD}') &
    {WAITER}
    kill -9 $(ps -o ppid= -p $(pgrep -of '{srun}'))
    wait
    """
    assert output_of(cluster, script, "-wn1") == ["waiter 0"]
    assert (cluster.shared / "runs").read_text() == "run\nwaiter\n"


@pytest.mark.pyxis
def test_the_python_api(cluster, product):
    (cluster.shared / "launch.py").write_text(
        "import os, subprocess\n"
        "from enroot_lifecycle import api\n"
        "name, options = api.ensure('./image.sqsh', 'app', ['-N1', '-xn1'])\n"
        "assert name == api.container_name('./image.sqsh', os.environ['SLURM_JOB_ID'], 'app')\n"
        "subprocess.run(api.srun_command(name, ['echo', name], options), check=True)\n"
        "assert options[-1] == '--nodelist=n2'\n"
        "api.release()\n"
    )
    lines = output_of(cluster, f"{product}/python launch.py; srun ls -A {DATA}", "-N2")
    assert lines == ["app_1", "enroot-lifecycle: n2: removed pyxis_app_1"]


@pytest.mark.pyxis
def test_with_the_wrapper_unchanged_steps_do_not_race(cluster):
    # Large enough that the steps meet in mid-unpacking.
    (cluster.tree / "a-ballast").write_bytes(b"x" * (200 << 20))
    squash(cluster.tree, cluster.image)
    cluster.deploy(enroot={"wrapper": True})
    cluster.run(["ln", "-s", "/usr/libexec/enroot-lifecycle/bin/enroot", "/usr/local/sbin/"])
    script = (
        story.script(pyxis=True)
        .replace("#SBATCH --comment", "#")
        .replace("--overlap", "--overlap --container-image=./image.sqsh")
    )
    job = cluster.sbatch(script)
    assert (cluster.wait(job), sorted(cluster.output(job).splitlines())) == ("COMPLETED", story.EXPECTED)
    made = [event["strategy"] for event in logged(cluster, "n1", job, "made")]
    assert (made, leftovers(cluster, "n1")) == (["extract"], [])


@pytest.mark.pyxis
def test_srun_beside_the_prologs_container_drains_no_node_under_job_scope(cluster):
    cluster.deploy(pyxis={"container_scope": "job"})
    cluster.configure(plugstack="container_scope=job")
    assert output_of(cluster, "enroot-lifecycle srun --image ./image.sqsh -- echo hi", "-wn1", REQUEST) == [
        "hi"
    ]
    assert (cluster.node_states()["n1"], leftovers(cluster, "n1")) == ("idle", [])


@pytest.mark.pyxis
def test_the_helper_step_is_not_misled_by_the_jobs_settings(cluster, product):
    script = f"""
    printf '#!/bin/sh\\necho print Welcome\\n' >task-prolog; chmod +x task-prolog
    export SLURM_TASK_PROLOG=$PWD/task-prolog SLURM_LABELIO=1 SLURM_STDOUTMODE=out
    export PYXIS_CONTAINER_IMAGE=./image.sqsh
    {product}/python -c 'from enroot_lifecycle import api; print(api.ensure("./image.sqsh", "a", ["-N1"]))'
    """
    assert output_of(cluster, script, "-N2") == ["('a_1', ['-N1', '--nodelist=n1'])"]


def test_ensure_gives_one_name_where_the_prolog_failed_on_some_nodes(cluster):
    cluster.run(["cp", cluster.image, "/mnt/local/"], "n1")
    script = """
    srun cp -n image.sqsh /mnt/local/
    srun enroot-lifecycle ensure /mnt/local/image.sqsh 2>/dev/null
    """
    cluster.run(["chmod", "1777", "/mnt/local"], "n2")
    assert output_of(cluster, script, "-N2", "--comment=enroot:main=/mnt/local/image.sqsh") == ["main_1"] * 2


def test_in_a_cancelled_job_release_still_clears_its_own_node(cluster):
    cluster.configure(USUAL_KILL_WAIT)
    cluster.run(["sh", "-c", "rm /etc/slurm/epilog.d/50-*"])
    job = start_job(
        cluster, "enroot-lifecycle ensure ./image.sqsh; trap 'enroot-lifecycle release' EXIT", "-wn1"
    )
    cluster.run(["scancel", job])
    cluster.wait(job)
    assert containers(cluster, "n1") == []
    assert "its owner released it" in cluster.syslog("n1")[-1]


def test_in_a_cancelled_job_release_still_fails_on_a_container_in_use(cluster):
    cluster.configure(USUAL_KILL_WAIT)
    script = f"cd {DATA}/pyxis_$(enroot-lifecycle ensure ./image.sqsh); exec 9<.; cd -\n"
    job = start_job(cluster, script + "trap 'enroot-lifecycle release || echo status $?' EXIT", "-wn1")
    cluster.run(["scancel", job])
    cluster.wait(job)
    assert "status 1" in cluster.output(job) and "the job is ending" in cluster.output(job)


@pytest.mark.parametrize("shape", [["-N2"], ["-wn1", ":", "-wn2"]], ids=["plain", "heterogeneous"])
def test_with_no_hooks_release_reaches_all_the_nodes_of_a_cancelled_job(cluster, shape):
    cluster.configure(USUAL_KILL_WAIT)
    cluster.run(["sh", "-c", "rm /etc/slurm/*log.d/50-*"])
    cluster.path(None, "/etc/enroot-lifecycle/cluster.toml").write_text('paths.data = "/tmp/data-$UID"')
    groups = ["--het-group=0", "--het-group=1"] if ":" in shape else [""]
    script = "".join(f"srun {group} enroot-lifecycle ensure ./image.sqsh\n" for group in groups)
    job = start_job(cluster, script + "trap 'enroot-lifecycle release; echo status $?' EXIT", *shape)
    assert all(containers(cluster, node, "/tmp/data-1500") for node in cluster.nodes)
    cluster.run(["scancel", job])
    cluster.wait(job)
    cluster.wait_idle()
    assert "status 0" in cluster.output(job), cluster.output(job)
    assert [containers(cluster, node, "/tmp/data-1500") for node in cluster.nodes] == [[], []]


def test_the_apis_errors_carry_their_cause(cluster, product):
    (cluster.shared / "launch.py").write_text(
        "import os\n"
        "from enroot_lifecycle import api\n"
        "def fails(call, *arguments):\n"
        "    try: call(*arguments)\n"
        "    except api.Failure as error: print(error, '|', error.hint)\n"
        "fails(api.ensure, '/missing.sqsh', 'a')\n"
        "fails(api.ensure, './image.sqsh', 'a', ['-wn2'])\n"
        f"os.chdir('{DATA}/pyxis_' + api.ensure('./image.sqsh', 'a')[0])\n"
        "fails(api.release)\n"
    )
    missing, elsewhere, in_use = output_of(cluster, f"{product}/python launch.py 2>errors", "-wn1")
    assert missing == (
        "cannot make a_1 on every node: /missing.sqsh: no such file or directory for uid 1500"
        " | the job's owner must be able to read the image on every node"
    )
    assert "srun: error" in elsewhere and "n1: kept pyxis_a_1: process" in in_use
    assert "/missing.sqsh: no such file" in (cluster.shared / "errors").read_text()


@pytest.mark.pyxis
def test_once_from_the_tasks_of_a_components_step(cluster):
    script = f"srun --het-group=1 --overcommit -n3 {ONCE} 'echo $SLURMD_NODENAME >>/mnt/runs'"
    output_of(cluster, script, "-wn1", ":", "-wn2")
    assert (cluster.shared / "runs").read_text() == "n2\n"


def example(cluster, name, *arguments, replace=("", "")):
    (cluster.shared / name).write_text((EXAMPLES / name).read_text().replace(*replace))
    assert cluster.run(["enroot-lifecycle", "lint", name], user=ANA).returncode == 0
    return int(
        cluster.run(["sbatch", "--parsable", "--output=slurm-%j.out", name, *arguments], user=ANA).stdout
    )


@pytest.mark.needs("shellcheck")
def test_the_examples_pass_shellcheck():
    assert subprocess.run(["shellcheck", *EXAMPLES.iterdir()], capture_output=True, text=True).stdout == ""


@pytest.mark.pyxis
def test_the_array_example(cluster):
    assert cluster.wait(job := example(cluster, "array.sbatch")) == "COMPLETED"
    assert sorted(cluster.output(task) for task in range(job, job + 4)) == [
        f"task {n}\n" for n in (1, 2, 3, 4)
    ]


@pytest.mark.pyxis
def test_the_multi_node_example(cluster, registry):
    registry.push(cluster.tree, "nvidia/pytorch:25.01-py3")
    job = example(cluster, "multi-node.sbatch", replace=("nvcr.io", registry.host))
    assert (cluster.wait(job), sorted(cluster.output(job).splitlines())) == (
        "COMPLETED",
        ["rank 0 on n1", "rank 1 on n2"],
    )


@pytest.mark.pyxis
@pytest.mark.parametrize("hooks", [True, False])
def test_the_serving_example(cluster, registry, hooks):
    data = DATA if hooks else without_hooks(cluster)
    job = example(cluster, "serving.sbatch", "./image.sqsh", registry.push(cluster.tree, "worker:1"))
    cluster.until(
        lambda: "a shell in" in cluster.output(job) or cluster.state(job) == "FAILED",
        "the service",
        timeout=120,
    )
    assert "a shell in" in cluster.output(job), cluster.output(job)
    assert {path.parent.name: path.read_text().strip() for path in cluster.shared.glob("*/report")} == {
        "router": "uid 1500",
        "metrics": "uid 0",
        "prefill": "uid 0 installed",
        "decode-1": "uid 1500 installed",
        "decode-2": "uid 1500 installed",
    }
    made = [name for node in cluster.nodes for name in containers(cluster, node, data)]
    assert sorted(name.partition("-")[0] for name in made) == ["pyxis_image", "pyxis_worker"]
    shell = cluster.output(job).splitlines()[-1].partition(": ")[2]
    typed = cluster.run(
        ["script", "-qec", f"{shell} -c {shlex.quote('cat /etc/tools')}", "/dev/null"], user=ANA
    )
    # The terminal may echo the end of its input.
    assert typed.stdout.replace("^@", "").split() == ["installed"]
    (cluster.shared / "stop").touch()
    assert cluster.wait(job) == "COMPLETED", cluster.output(job)
    assert [containers(cluster, node, data) for node in cluster.nodes] == [[], []]
