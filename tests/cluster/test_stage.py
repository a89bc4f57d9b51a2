"""`stage`, on three nodes with the service."""

import json
import random
import shutil
import signal

import pytest

from harness.layers import layer
from harness.product import deploy, entries_on, finish_job, logged, serve, start_job
from harness.registry import Registry
from lab import installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

LASTING = {"store": {"budget": "50%"}}


@pytest.fixture(scope="module")
def shared_lab(product):
    with Lab(nodes=3) as lab:
        serve(lab, product, **LASTING)
        lab.tree, lab.registry = busybox_tree(lab.shared / "tree"), Registry(lab)
        yield lab


@pytest.fixture
def lab(shared_lab):
    """Every test must leave no job and no partial file."""
    yield shared_lab
    shared_lab.wait_idle()
    assert partial_files(shared_lab) == []


def partial_files(lab):
    caches = (lab.path(node, "/var/cache/enroot") for node in lab.nodes)
    return [
        path for cache in caches for path in cache.glob("*/*/v1/*") if path.name.startswith(("import", "."))
    ]


def stage(lab, *words, status=0, **more):
    ran = lab.run(["enroot-lifecycle", "stage", *words], check=False, **{"user": ANA, "timeout": 60} | more)
    assert ran.returncode == status and "Traceback" not in ran.stderr, (ran.stdout, ran.stderr)
    lab.complaints = ran.stderr
    return ran.stdout.splitlines()


def new_tree(lab, release):
    (lab.tree / "etc/release").write_text(f"{release}\n")
    return lab.tree


def held(lab):
    """Each node's entries and cached files. An import or an unpacking would change this."""
    found = [entries_on(lab, node) for node in lab.nodes]
    found += [lab.path(node, "/var/cache/enroot").glob("*/*/v1/*/image.sqsh") for node in lab.nodes]
    return {(path, path.stat().st_ino) for paths in found for path in paths}


def assert_ready(lab, image, release, nodes, way="store"):
    before, downloads = held(lab), lab.registry.requests("blobs")
    job = lab.sbatch(f"srun --container-image='{image}' cat /etc/release", f"-w{','.join(nodes)}")
    assert (lab.wait(job), lab.output(job).splitlines().count(release)) == ("COMPLETED", len(nodes))
    for node in nodes:
        [made] = logged(lab, node, job, "made")
        assert made["strategy"] == way and made["reason"].endswith(", in the store"), made
    assert (held(lab), lab.registry.requests("blobs")) == (before, downloads)


def configure(lab, text):
    lab.path(None, "/etc/enroot-lifecycle/cluster.toml").write_text(f"enroot.wrapper = true\n{text}\n")


@pytest.fixture
def configured(lab):
    yield lambda text: configure(lab, text)
    configure(lab, 'store.budget = "50%"')


def cached_layers(lab):
    return [len(list(lab.path(node, "/var/cache/enroot").glob("*/*/v1/*/blob"))) for node in lab.nodes]


def test_each_layer_is_downloaded_once_and_sent_only_to_the_nodes_that_lack_it(lab):
    image = lab.registry.push(new_tree(lab, "one"), "app:1", second := layer(("second", "2")))
    assert stage(lab, image, "-w", "n[2-3]") == ["n[2-3]: ready: unpacked"]
    assert "Sending 2 layer(s) to n3 " in lab.complaints and "srun: error" not in lab.complaints
    # With the configuration
    assert (len(lab.registry.requests("blobs")), cached_layers(lab)) == (3, [0, 2, 0])
    assert_ready(lab, image, "one", ["n2", "n3"], "layers")
    image = lab.registry.push(lab.tree, "app:new", second, layer(("etc/release", "new\n")))
    assert stage(lab, image, "-wn2") == ["n2: ready: unpacked"]
    assert stage(lab, image, "-pmain") == ["n[1,3]: ready: unpacked", "n2: ready: already in the store"]
    assert "Sending 3 layer(s) to n1 " in lab.complaints and "Sending 1 layer(s) to n3 " in lab.complaints
    assert (len(lab.registry.requests("blobs")), cached_layers(lab)) == (5, [0, 3, 0])
    assert "Unpacking: 0 of 3 nodes done" in lab.complaints
    assert_ready(lab, image, "new", lab.nodes, "layers")
    [line] = stage(lab, f"{image}x", "-N2", status=1)
    assert line.startswith("n[1-2]: failed: the import on ") and "no such image (404)" in line


def test_an_image_with_an_unknown_manifest_is_staged_as_a_file(lab):
    image = lab.registry.push(new_tree(lab, "odd"), "app:odd", rootfs={"type": "layers", "diff_ids": []})
    assert stage(lab, image, "-wn[1-2]") == ["n[1-2]: ready: unpacked"]
    assert "it is imported as a file, since" in lab.complaints
    assert_ready(lab, image, "odd", ["n1", "n2"])


def test_a_node_with_no_service_is_left_a_file_in_its_cache(lab):
    image = lab.registry.push(new_tree(lab, "unserved"), "app:unserved")
    lab.signal_service("n2")
    try:
        ready, failed = stage(lab, image, "-wn[1-2]", status=1)
    finally:
        lab.start_service("n2")
    assert ready == "n1: ready: unpacked" and failed.endswith("the service is not running")
    assert image in lab.run(["enroot-lifecycle", "images"], "n2", ANA).stdout


@pytest.mark.pyxis("use_squashfuse", "importer")
def test_where_pyxis_mounts_files_the_image_is_imported_once_and_sent_as_one(lab, product):
    deploy(lab, product, enroot={"wrapper": True}, pyxis={"importer": True}, **LASTING)
    image = lab.registry.push(new_tree(lab, "fuse"), "app:fuse")
    lab.configure(plugstack="use_squashfuse=1 importer=/usr/libexec/enroot-lifecycle/importer")
    try:
        assert stage(lab, image, "-wn[1-2]") == ["n[1-2]: ready: unpacked"]
        assert lab.complaints.count(": imported") == 1 and "Sending the image to n2 " in lab.complaints
        downloads = lab.registry.requests("blobs")
        step = ["srun", "-wn[1-2]", f"--container-image={image}", "cat", "/etc/release"]
        assert (lab.run(step, user=ANA).stdout, lab.registry.requests("blobs")) == ("fuse\n" * 2, downloads)
    finally:
        lab.configure(plugstack="")


def test_a_shared_file_is_used_where_it_lies_and_nodes_left_out_are_named(lab):
    image = squash(new_tree(lab, "shared"), lab.shared / "a b;$(x).sqsh")
    lab.run(["scontrol", "update", "nodename=n3", "state=drain", "reason=test"])
    try:
        lines = stage(lab, f"./{image.name}", "--partition", "extra", "--time=5")
        assert lines == ["n[1-2]: ready: unpacked", "n3: skipped: the node is drained"]
        assert "Sending" not in lab.complaints
        assert stage(lab, image, "-wn3", status=1) == ["n3: failed: the node is drained"]
        assert stage(lab, image, "-pmain", "-xn[1-2]", status=1) == [
            "n[1-2]: skipped: the node is excluded",
            "n3: skipped: the node is drained",
        ]
    finally:
        lab.run(["scontrol", "update", "nodename=n3", "state=resume"])
    assert_ready(lab, image, "shared", ["n1", "n2"])
    lab.signal_service("n2")
    try:
        [ready, failed] = json.loads(stage(lab, image, "-wn1,n2", "--json", status=1)[0])["groups"]
    finally:
        lab.start_service("n2")
    assert (ready["nodes"], ready["state"], failed["nodes"], failed["state"]) == (
        "n1",
        "ready",
        "n2",
        "failed",
    )
    assert failed["reason"] == "steps will unpack it, since the service is not running"


def test_a_file_of_this_host_is_sent_and_one_full_node_stops_no_other(lab):
    squash(new_tree(lab, "local"), lab.path(None, "/tmp/local.sqsh"))
    lab.run(["mount", "-t", "tmpfs", "-o", "size=64k,X-mount.mkdir", "tmpfs", "/var/cache/enroot"], "n2")
    try:
        ready, failed = stage(lab, "/tmp/local.sqsh", "-pmain", status=1)
    finally:
        lab.run(["umount", "--lazy", "/var/cache/enroot"], "n2")
    assert failed.startswith("n2: failed: a copy of the image would fill the disk")
    said, _, path = ready.partition("; use --container-image=")
    assert said == "n[1,3]: ready: unpacked"
    assert_ready(lab, path, "local", ["n1", "n3"])
    [line] = stage(lab, "/tmp/none.sqsh", "-wn1", status=1)
    assert line == "n1: failed: /tmp/none.sqsh: no such file or directory for uid 1500"


def test_nodes_that_share_a_cache_are_sent_one_copy(lab, configured):
    configured(f'store.budget = "50%"\nimages.cache = "{lab.shared}/cache-$UID"')
    before = len(lab.registry.requests("blobs"))
    assert stage(lab, lab.registry.push(new_tree(lab, "two"), "app:2"), "-N2") == ["n[1-2]: ready: unpacked"]
    assert len(lab.registry.requests("blobs")) == before + 2 and "Sending" not in lab.complaints
    squash(lab.tree, lab.path(None, "/tmp/two.sqsh"))
    claimed = f"ls -d {lab.shared}/cache-1500/*/*delivery-* >/dev/null 2>&1"
    with_tool(lab, "prolog", f'[ "$SLURMD_NODENAME" = n1 ] || until {claimed}; do sleep 0.05; done')
    n2_is_late = (
        f'case "$*" in *stage-receive*) set -- --task-prolog={lab.shared}/faulty-prolog/prolog "$@"; esac'
    )
    path = with_tool(lab, "srun", f'{n2_is_late}; exec {shutil.which("srun")} "$@"')
    [line] = stage(lab, "/tmp/two.sqsh", "-wn[1-2]", env=path)
    assert line.startswith(f"n[1-2]: ready: unpacked; use --container-image={lab.shared}/cache-1500/")
    assert "Sending the image to n1 " in lab.complaints and "Sending the image to n2" not in lab.complaints


def test_in_an_allocation_it_uses_that_jobs_nodes(lab):
    image = lab.registry.push(new_tree(lab, "own"), "app:own")
    script = (
        f"enroot-lifecycle stage '{image}' -wn2 2>/dev/null\nenroot-lifecycle stage '{image}' 2>/dev/null"
    )
    job = lab.sbatch(script, "-N3", "-n7", user=BEN)
    assert (lab.wait(job), lab.output(job).splitlines()) == (
        "COMPLETED",
        ["n2: ready: unpacked", "n[1,3]: ready: unpacked", "n2: ready: already in the store"],
    )
    squash(lab.tree, lab.path("n1", "/tmp/het.sqsh"))
    script = (
        "#SBATCH -wn1\n#SBATCH hetjob\n#SBATCH -wn[2-3]\nenroot-lifecycle stage /tmp/het.sqsh --het-group=1"
    )
    job = lab.sbatch(script)
    assert lab.wait(job) == "COMPLETED" and "n[2-3]: ready: unpacked; use" in lab.output(job), lab.output(job)


def test_it_reaches_a_job_from_outside(lab):
    image = squash(new_tree(lab, "outside"), lab.shared / "outside.sqsh")
    job = start_job(lab, "", "-wn[2-3]", "--exclusive")
    assert stage(lab, image, f"--jobid={job}") == ["n[2-3]: ready: unpacked"]
    assert stage(lab, image, f"--jobid={job}", "-wn1", status=2) == []
    assert f"job {job} does not have n1" in lab.complaints
    assert stage(lab, image, "-pmain") == ["n1: ready: unpacked", "n[2-3]: skipped: the node is allocated"]
    finish_job(lab, job)


def test_it_says_when_the_image_cannot_stay(lab, configured):
    image = squash(new_tree(lab, "ram"), lab.shared / "ram.sqsh")
    assert lab.run(["findmnt", "-no", "FSTYPE", "-T", "/var/lib/enroot"], "n1").stdout.endswith("tmpfs\n")
    configured("")
    why = "since the store is in RAM, and has no store.budget"
    assert stage(lab, image, "-wn1", status=1) == [f"n1: failed: it cannot stay, {why}"]
    job = lab.sbatch(f"enroot-lifecycle stage {image} 2>/dev/null", "-wn1")
    assert (lab.wait(job), lab.output(job)) == (
        "COMPLETED",
        f"n1: temporary: it will not outlast this job, {why}\n",
    )


def with_tool(lab, name, script):
    directory = lab.shared / f"faulty-{name}"
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    return {"PATH": f"{directory}:{installed.PATH}"}


@pytest.mark.parametrize(
    ("slurm", "choice"), [("22.05", "--jobid=$SLURM_JOB_ID"), ("25.11", "--het-group=0")]
)
def test_in_a_heterogeneous_job_only_the_nodes_that_lack_the_image_are_sent_it(lab, slurm, choice):
    # As that release does, it takes --nodelist, and without it sends to the whole component.
    newer = f"""\
case $* in
--nodelist=*\\ --version) ;;
*\\ --nodelist=n[12]\\ *) exec {shutil.which("sbcast")} "$1" "$2" "$4" "$5" ;;
*) exec {shutil.which("sbcast")} "${{1%.*}}" "$2" "$3" "$4" ;;
esac
"""
    path = with_tool(lab, "sbcast", newer)["PATH"] if slurm == "25.11" else installed.PATH
    image = lab.registry.push(new_tree(lab, slurm), f"app:het{slurm}")
    parts = "#SBATCH -wn[1-2]\n#SBATCH hetjob\n#SBATCH -wn3"
    job = lab.sbatch(f"{parts}\nPATH={path} enroot-lifecycle stage '{image}' {choice}")
    assert lab.wait(job) == "COMPLETED" and "n[1-2]: ready: unpacked" in lab.output(job), lab.output(job)


def test_in_a_jobs_second_component_it_leaves_no_marker(lab):
    image = lab.registry.push(new_tree(lab, "second"), "app:second")
    parts = "#SBATCH -wn1\n#SBATCH hetjob\n#SBATCH -wn2"
    job = lab.sbatch(f"{parts}\nenroot-lifecycle stage '{image}' --het-group=1")
    assert lab.wait(job) == "COMPLETED" and "n2: ready: unpacked" in lab.output(job), lab.output(job)
    lab.wait_idle()
    assert list(lab.path("n2", "/run/enroot").glob("*/.enroot-lifecycle-leased.*")) == []


def test_a_failed_broadcast_and_ctrl_c_leave_nothing(lab):
    squash(new_tree(lab, "cut"), lab.path(None, "/tmp/cut.sqsh"))
    lab.path(None, "/tmp/part").write_text("hsqs")
    half = f'[ "$2" != --version ] || exit 1; {shutil.which("sbcast")} "$1" /tmp/part "$4"'
    failing = with_tool(lab, "sbcast", f"{half}; echo cut off >&2; exit 1")
    assert stage(lab, "/tmp/cut.sqsh", "-N2", status=1, env=failing) == [
        "n[1-2]: failed: sbcast failed: cut off"
    ]
    stuck = with_tool(lab, "sbcast", f"{half}; touch stuck; exec sleep 600")
    for more, reached in (
        ([], (lab.shared / "stuck").exists),
        (["--begin=now+1hour"], lambda: lab.run(["squeue", "-h"]).stdout),
    ):
        running = lab.popen(["enroot-lifecycle", "stage", "/tmp/cut.sqsh", "-N2", *more], user=ANA, env=stuck)
        lab.until(reached, "stage to get stuck")
        assert len(partial_files(lab)) == (0 if more else 2)
        running.send_signal(signal.SIGINT)
        assert "Traceback" not in running.communicate(timeout=60)[1] and running.returncode == 130
        assert partial_files(lab) == []
        lab.wait_idle()


def test_ctrl_c_ends_an_import(lab):
    image = lab.registry.push(new_tree(lab, "stalled"), "app:stalled")
    lab.registry.fail("stall", "blobs")
    try:
        running = lab.popen(["enroot-lifecycle", "stage", image, "-wn1"], user=ANA)
        before = len(lab.registry.requests("blobs"))
        lab.until(lambda: len(lab.registry.requests("blobs")) > before, "the import to start")
        assert partial_files(lab)
        running.send_signal(signal.SIGINT)
        assert "Traceback" not in running.communicate(timeout=60)[1] and running.returncode == 130
    finally:
        lab.registry.fail(None)


def test_a_node_that_cannot_import_leaves_it_to_another(lab):
    large = layer(("large", random.Random(0).randbytes(1 << 17)))
    image = lab.registry.push(new_tree(lab, "second"), "app:second", large)
    lab.run(["mount", "-t", "tmpfs", "-o", "size=64k,X-mount.mkdir", "tmpfs", "/var/cache/enroot"], "n1")
    try:
        ready, failed = stage(lab, image, "-pmain", status=1)
    finally:
        lab.run(["umount", "--lazy", "/var/cache/enroot"], "n1")
    assert ready == "n[2-3]: ready: unpacked" and failed.startswith("n1: failed: ")


def test_a_file_that_changes_on_its_way_is_not_kept(lab):
    squash(new_tree(lab, "moving"), lab.path(None, "/tmp/moving.sqsh"))
    lab.run(["chown", ANA.name, "/tmp/moving.sqsh"])
    before = held(lab)
    changing = with_tool(lab, "sbcast", f'{shutil.which("sbcast")} "$@" || exit; echo >>/tmp/moving.sqsh')
    lines = stage(lab, "/tmp/moving.sqsh", "-wn1", status=1, env=changing)
    assert (lines, held(lab)) == (["n1: failed: /tmp/moving.sqsh changed while it was sent"], before)


def paused_before_the_last_step(lab, release):
    image = squash(new_tree(lab, release), lab.shared / f"{release}.sqsh")
    wait = f"touch {release}.paused; until [ -e {release}.resumed ]; do sleep 0.05; done"
    script = f'case "$*" in *stage-unpack*) {wait}; esac; exec {shutil.which("srun")} "$@"'
    running = lab.popen(
        ["enroot-lifecycle", "stage", image, "-pmain"], user=ANA, env=with_tool(lab, "srun", script)
    )
    lab.until((lab.shared / f"{release}.paused").exists, "the last step")

    def resume():
        (lab.shared / f"{release}.resumed").touch()
        return running.communicate(timeout=100)[0].splitlines(), running.returncode

    return resume


def test_a_node_that_goes_down_meanwhile_stops_no_other(lab):
    resume = paused_before_the_last_step(lab, "down")
    lab.run(["scontrol", "update", "nodename=n2", "state=down", "reason=test"])
    try:
        assert resume() == (["n[1,3]: ready: unpacked", "n2: failed: Slurm can start no step there"], 1)
    finally:
        lab.run(["scontrol", "update", "nodename=n2", "state=resume"], check=False)
        lab.restart_slurmd("n2")


def test_it_says_when_its_job_was_cancelled(lab):
    resume = paused_before_the_last_step(lab, "cancelled")
    lab.run(["scancel", "--name=stage"])
    lab.wait_idle()
    assert resume() == (["n[1-3]: failed: the job has ended"], 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["app:1"], "no nodes are named"),
        (["-wn1", "app:1"], "-wn1 is not an image"),
        (["/etc/passwd", "-wn1"], "is not a squashfs image"),
        (["app:1", "-wn[1-"], "is not a list of nodes"),
        (["app:1", "-wn[3-1]"], "is not a list of nodes"),
        (["app:1", "-wn[1-999999999]"], "is not a list of nodes"),
        (["app:1", "app:2", "-wn1"], "app:2 is of no use here"),
        (["app:1", "-w", "n1", "hostname"], "hostname is of no use here"),
        (["app:1", "-wn1", "-Mother"], "cannot reach another cluster"),
        (["app:1", "-wn1", "--bogus"], "unrecognized option '--bogus'"),
        (["app:1", "-wn1", "--exclusive", "hostname"], "srun does not take these as options"),
        (["app:1", "--jobid=99999"], "you have no running job 99999"),
        (["app:1", "-wn[3-5]"], "Slurm has no node n[4-5]"),
        (["app:1", "-pnone"], "no nodes in a partition 'none'"),
        (["app:1", "-wn1", "--container-name=x"], "--container-name is of no use here"),
    ],
)
def test_bad_input_gets_a_cause_and_a_hint(lab, words, cause):
    assert stage(lab, *words, status=2) == []
    assert cause in lab.complaints and "\nhint: " in lab.complaints
