"""Job scripts that know nothing of us, through the wrapper and the service."""

import difflib
import signal
from functools import partial
from pathlib import Path

import pytest

from harness.product import (
    WRAPPER_DIRECTORY,
    entries_on,
    finish_job,
    leftovers,
    logged,
    place_wrapper,
    serve,
    start_job,
)
from harness.registry import Registry
from lab import installed
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

WAY = "awk '$5 == \"/\" { print $(NF-2) }' /proc/self/mountinfo"
STEP = "srun --container-image=./image.sqsh"


@pytest.fixture
def served(cluster, product):
    def start(scope="global", plugstack="", **sections):
        pyxis = {"container_scope": scope, **sections.pop("pyxis", {})}
        if scope != "global" or plugstack:
            cluster.configure(plugstack=f"container_scope={scope} {plugstack}")
        serve(
            cluster,
            product,
            **{"pyxis": pyxis, "cleanup": {"min_age": "0s"}, "store": {"budget": "50%"}} | sections,
        )
        return cluster

    return start


def output_of(lab, script, *options, **who):
    job = lab.sbatch(f"set -e\n{script}", "-wn1" if not options else options[0], *options[1:], **who)
    assert lab.wait(job) == "COMPLETED", (lab.output(job), lab.syslog("n1"))
    lab.last_job = job
    return [line for line in lab.output(job).splitlines() if not line.startswith("pyxis: import")]


def entries(lab, node="n1"):
    return len(entries_on(lab, node))


def differences(one, other):
    return "".join(difflib.unified_diff(one.splitlines(True), other.splitlines(True)))


def ways(lab, job):
    return [event["strategy"] for event in logged(lab, "n1", job, "made")]


@pytest.mark.parametrize("scope", ["global", "job"])
def test_every_kind_of_container_is_an_overlay_on_one_entry(served, scope):
    lab = served(scope)
    steps = f"{STEP} {WAY}\n{STEP} --container-name=llm_$SLURM_JOB_ID {WAY}\n"
    steps += f"srun --container-name=main_$SLURM_JOB_ID:no_exec {WAY}"
    assert output_of(lab, steps, "-N2", "--comment=enroot:main=./image.sqsh") == ["overlay"] * 6
    assert ways(lab, lab.last_job) == ["store"] * 3
    for more in ([], ["--container-name=x"] * (scope == "job")):
        job = lab.sbatch(f"#!/bin/sh\n{WAY}", "-wn1", "--container-image=./image.sqsh", *more, user=BEN)
        assert (lab.wait(job), lab.output(job)) == ("COMPLETED", "overlay\n")
    array = lab.sbatch(f"{STEP} {WAY}", "-wn1", "--array=1-4")
    assert lab.wait(array) == "COMPLETED"
    assert [lab.output(job) for job in range(array, array + 4)] == ["overlay\n"] * 4
    lab.until(lambda: not any(leftovers(lab, node) for node in lab.nodes), "the last removals")
    assert [entries(lab, node) for node in lab.nodes] == [1, 1]


def test_a_steps_overlay_goes_while_its_job_runs_and_both_are_logged(served):
    lab = served()
    job = start_job(lab, f"{STEP} true", "-wn1")
    lab.until(lambda: len(leftovers(lab, "n1")) == 1, "all but the job's record to go")
    [made], removed = logged(lab, "n1", job, "made"), logged(lab, "n1", job, "removed")
    assert (made["name"], made["image"], made["seconds"] > 0) == (f"pyxis_{job}.0", str(lab.image), True)
    assert [event["name"] for event in removed] == [f"pyxis_{job}.0", f"the overlay of pyxis_{job}.0"]
    finish_job(lab, job)


@pytest.mark.parametrize(
    "plugstack",
    [
        "",
        pytest.param("use_enroot_load=1", marks=pytest.mark.pyxis("use_enroot_load")),
        pytest.param("importer=/usr/libexec/enroot-lifecycle/importer", marks=pytest.mark.pyxis("importer")),
    ],
)
def test_a_registry_image_is_downloaded_and_unpacked_once(served, plugstack):
    lab = served(plugstack=plugstack, pyxis={"importer": True})
    image = (registry := Registry(lab)).push(lab.tree, "app:1")
    named = f"srun --overlap --container-image={image} --container-name=x_$SLURM_JOB_ID:no_exec"
    racing = f"for n in 1 2 3; do {named} {WAY} & done"
    assert output_of(lab, f"{racing}; wait; srun --container-image={image} {WAY}") == ["overlay"] * 4
    # Its layer, enroot's own, and their list; and the downloads of that layer and the configuration
    assert (entries(lab), len(registry.requests("blobs"))) == (3, 2), "\n".join(lab.syslog("n1"))
    assert set(ways(lab, lab.last_job)) == {"layers"}


@pytest.mark.parametrize("scope", ["global", "job"])
def test_one_list_of_commands_gives_the_same_on_stock_and_on_ours(cluster, served, scope):
    cluster.configure(plugstack=f"container_scope={scope}")
    cluster.deploy(pyxis={"container_scope": scope})
    script = f"set +e\nSCOPE={scope}\n{Path(__file__).with_name('same_on_stock.bash').read_text()}"

    def transcript(path=installed.PATH):
        lines = output_of(
            cluster, f"PATH={path} DELETERS_PATH={installed.PATH if scope == 'global' else path}\n{script}"
        )
        return "\n".join(lines).replace(f"pyxis_{cluster.last_job}_", "pyxis_J_")

    stock = transcript()
    assert stock.count("status 0") > 15 and "\nfirst\n" in stock
    served(scope)
    # A user can still call the real enroot.
    past_the_wrapper = f"{installed.enroot().parent}:{installed.PATH}"
    for path in (past_the_wrapper, f"{WRAPPER_DIRECTORY}:{installed.PATH}"):
        (unshown := cluster.shared / "unshown").unlink()
        assert not (changes := differences(stock, transcript(path))), f"{changes}\n{unshown.read_text()}"
        assert set(ways(cluster, cluster.last_job)) == {"store"}


@pytest.mark.parametrize(
    "deed",
    [
        "enroot remove -f $name",
        'rm -rf "$(readlink $path)"',
        # Before 4.1.1, enroot fails on a plain container too, and the node is drained.
        pytest.param(
            'chmod 0 $path/ "$(dirname "$(readlink $path)")"',
            marks=pytest.mark.pyxis("removal of unreadable directories"),
        ),
        "target=$(readlink $path); mv $target $target.moved; touch $target",
        "mv $path ${path}2; enroot remove -f ${name}2",
        "true",
    ],
)
def test_pyxiss_own_epilog_succeeds_whatever_the_user_did(served, deed):
    lab = served("job")
    names = "name=pyxis_${SLURM_JOB_ID}_box; path=/var/lib/enroot/user-1500/$name"
    assert output_of(lab, f"{STEP} --container-name=box {WAY}\n{names}\n{deed}") == ["overlay"]
    lab.wait_idle()
    lab.until(lambda: not leftovers(lab, "n1"), "the last removals")


def test_a_named_container_keeps_its_writes(served):
    lab = served()
    lab.run(["cp", "image.sqsh", "brief.sqsh"])
    write = "--container-name=dev --container-writable sh -c 'echo $SLURM_JOB_ID >>/etc/jobs; cat /etc/jobs'"
    output_of(lab, f"srun --container-image=./brief.sqsh {write}")
    (lab.shared / "brief.sqsh").unlink()
    lab.signal_service("n1")
    # What a reboot does to us. The service stays down, so the prolog must mount it again.
    lab.until(lambda: '"synced": true' in (entries_on(lab, "n1")[0] / "meta.json").read_text(), "the sync")
    ours = "/var/lib/enroot/user-*/pyxis_dev /run/enroot-lifecycle/overlays/*/root"
    lab.run(["sh", "-ec", f"umount {ours}; rm -r /run/enroot-lifecycle/overlays"], "n1")
    new_boot = "cd /proc/sys/kernel/random; cat uuid >/run/boot; mount --bind /run/boot boot_id"
    lab.run(["sh", "-ec", new_boot], "n1")
    assert output_of(lab, f"srun {write}") == ["1", "2"]
    lab.start_service("n1")
    lab.deploy(enroot={"wrapper": True}, cleanup={"min_age": "0s"}, store={"budget": "0"})
    lab.run(["enroot-lifecycle", "sweep"], "n1")
    assert output_of(lab, f"srun {write}; srun --container-name=dev {WAY}") == ["1", "2", "3", "overlay"]
    lab.deploy(enroot={"wrapper": True}, cleanup={"min_age": "0s", "idle_after": "0s"}, store={"budget": "0"})
    lab.run(["enroot-lifecycle", "sweep"], "n1")
    assert (leftovers(lab, "n1"), entries(lab)) == ([], 0)


@pytest.mark.parametrize(
    ("fault", "way", "why"),
    [
        ("down", "extract", "the service is not running"),
        ("hung", "extract", "the service gave no answer"),
        ("no overlays", "extract", "precreate.strategy"),
        ("cluster file", "extract", "not valid TOML"),
        ("data path", "extract", "enroot's data path is"),
        ("package", "enroot", "the package of enroot-lifecycle is broken"),
    ],
)
def test_a_step_runs_whatever_is_broken_and_the_log_says_why(served, product, fault, way, why):
    lab = served(precreate={"strategy": "extract" if fault == "no overlays" else "auto"})
    cluster_file = lab.path(None, "/etc/enroot-lifecycle/cluster.toml")
    good = cluster_file.read_text()
    if fault in ("down", "hung"):
        lab.signal_service("n1", signal.SIGKILL if fault == "down" else signal.SIGSTOP)
    elif fault == "cluster file":
        cluster_file.write_text("[")
    elif fault == "data path":
        lab.run(["install", "-d", "-m1777", "/mnt/local/elsewhere"], "n1")
        lab.run(["sed", "-i", "s,/var/lib/enroot,/mnt/local/elsewhere,", lab.enroot_conf])
    elif fault == "package":
        wrapper = lab.path(None, f"{WRAPPER_DIRECTORY}/enroot")
        wrapper.write_text(wrapper.read_text().replace(str(product / "python"), "/bin/false"))
        place_wrapper(lab)
    assert output_of(lab, f"{STEP} {WAY}") == ["tmpfs"]
    cluster_file.write_text(good)
    [made] = logged(lab, "n1", lab.last_job, "made")
    assert (made["strategy"], why in made["reason"], leftovers(lab, "n1")) == (way, True, []), str(made)


def test_a_job_that_cannot_see_our_mounts_unpacks(served):
    lab = served()
    job = start_job(lab, "", "-wn1")
    hidden = [
        "unshare",
        "-m",
        "--propagation",
        "private",
        "setpriv",
        f"--reuid={ANA.uid}",
        f"--regid={ANA.gid}",
        "--clear-groups",
    ]
    create = [f"{WRAPPER_DIRECTORY}/enroot", "create", "--name", f"pyxis_{job}.9", lab.image]
    lab.run([*hidden, *create], "n1", env={"SLURM_JOB_ID": job, "HOME": ANA.home})
    assert lab.path("n1", f"/var/lib/enroot/user-1500/pyxis_{job}.9/etc/rc").exists()
    assert "this job cannot see the service's mounts" in logged(lab, "n1", job, "made")[0]["reason"]
    finish_job(lab, job)
    assert leftovers(lab, "n1") == []


@pytest.mark.pyxis("importer")
def test_the_importer_falls_back_on_enroot(served):
    lab = served(plugstack="importer=/usr/libexec/enroot-lifecycle/importer", pyxis={"importer": True})
    image = Registry(lab).push(lab.tree, "app:1")
    lab.path(None, "/etc/enroot-lifecycle/cluster.toml").write_text("[")
    assert output_of(lab, f"srun --container-image={image} echo hello") == ["hello"]
    assert list(lab.path("n1", "/run/pyxis/1500").iterdir()) == []


@pytest.fixture
def slow(served):
    """A node on which unpacking waits for the file `go`."""
    lab = served(precreate={"cold": False})
    lab.run(["cp", "/usr/bin/unsquashfs", "/usr/local/bin/real-unsquashfs"])
    script = lab.path(None, "/usr/local/sbin/unsquashfs")
    waiting = f"until [ -e {lab.shared}/go ]; do sleep 0.05; done"
    script.write_text(f'#!/bin/sh\ncase "$*" in *-dest*) {waiting} ;; esac\nexec real-unsquashfs "$@"\n')
    script.chmod(0o755)
    lab.runs = lambda *words: bool(lab.run(["pgrep", "-f", *words], "n1", check=False).stdout)
    lab.unpacking = partial(lab.runs, "unsquashfs.*-dest")
    return lab


@pytest.mark.parametrize(
    ("mishap", "way"),
    [
        (None, "overlay"),
        ("restart before the step", "overlay"),
        ("restart while the step waits", "tmpfs"),
        ("down", "tmpfs"),
    ],
)
def test_the_prolog_hands_an_unpacking_over_and_the_first_step_waits(slow, mishap, way):
    script = "echo started; until [ -e step ]; do sleep 0.05; done\n"
    script += f"srun --container-name=main_$SLURM_JOB_ID:no_exec {WAY}"
    job = slow.sbatch(script, "-wn1", "--comment=enroot:main=./image.sqsh")
    slow.until(lambda: slow.output(job) and slow.unpacking(), "the job to start during the unpacking")
    if mishap in ("restart before the step", "down"):
        slow.signal_service("n1")
    if mishap == "restart before the step":
        slow.start_service("n1")
    (slow.shared / "step").touch()
    if mishap != "down":
        slow.until(lambda: slow.runs(" wait$", "--uid", ANA.uid), "the step to wait for the service")
    if mishap == "restart while the step waits":
        slow.signal_service("n1")
        slow.until(lambda: slow.unpacking("--uid", ANA.uid), "the step to unpack by itself")
        slow.start_service("n1")
    (slow.shared / "go").touch()
    assert (slow.wait(job), slow.output(job).split()) == ("COMPLETED", ["started", way])
    slow.run(["enroot-lifecycle", "sweep"], "n1")
    assert leftovers(slow, "n1") == []


@pytest.mark.parametrize("asked_by", [["--comment=enroot:main=./image.sqsh"], []])
def test_a_cancelled_job_frees_its_node_and_its_unpacking_stops(slow, asked_by):
    job = slow.sbatch(f"{STEP} --container-name=main_$SLURM_JOB_ID true", "-wn1", *asked_by)
    slow.until(lambda: slow.state(job) == "RUNNING" and slow.unpacking(), "the unpacking")
    slow.run(["scancel", job])
    slow.wait_idle()
    slow.until(lambda: not (slow.unpacking() or leftovers(slow, "n1")), "the unpacking to stop")


def test_ensure_srun_and_once_get_overlays_and_slurm_places_the_steps(served):
    lab = served()
    script = f"""
    enroot-lifecycle once --key k --image ./image.sqsh -- sh -c 'echo ready >/etc/note'
    meet='touch /mnt/up-$0; until [ $(ls /mnt/up-* | wc -l) = 4 ]; do sleep 0.05; done; cat /etc/note'
    for n in 1 2 3 4; do
        enroot-lifecycle srun --container-image=./image.sqsh -N1 -n1 -c30 --exact \\
            --container-mounts=$PWD:/mnt -- sh -c "$meet" $n &
    done
    wait
    enroot-lifecycle srun --image ./image.sqsh --label own -N1 -wn1 -n1 -- {WAY}
    enroot-lifecycle release 2>/dev/null
    ls /var/lib/enroot/user-1500
    """
    assert output_of(lab, script, "-N2", "--exclusive") == ["ready"] * 4 + ["overlay"]
    assert ways(lab, lab.last_job) == ["store"] * 2


def test_srun_takes_a_heterogeneous_step(served):
    lab = served()
    lab.run(["cp", "image.sqsh", "other.sqsh"])
    script = f"enroot-lifecycle srun --image ./image.sqsh -n1 : --container-image ./other.sqsh -n1 -- {WAY}"
    assert output_of(lab, script, "-wn1", ":", "-wn2") == ["overlay"] * 2
    images = [
        event["image"]
        for n, node in enumerate(lab.nodes)
        for event in logged(lab, node, lab.last_job + n, "made")
    ]
    assert images == [str(lab.image), str(lab.shared / "other.sqsh")]
