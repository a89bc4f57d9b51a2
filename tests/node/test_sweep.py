"""The sweeper: who is alive, and what leaks."""

import json
import os
import time

import pytest
from prometheus_client import parser

from enroot_lifecycle.cleanup import act
from enroot_lifecycle.linux import processes
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.files import TRASH
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.stack.requests import PYXIS_OPTION
from enroot_lifecycle.state import fallbacks, locks, records
from enroot_lifecycle.state.directory import State
from harness.site import age, run, snapshot
from lab.images import squash
from lab.users import ANA, BEN, User

DEAD = 900_001
QUOTED = 'a "b" \\c'
GONE = User("gone", 4242, 4242)


def crash(site, image, job=DEAD, user=ANA):
    """A job whose epilog never comes."""
    site.prolog(job, user, f"enroot:main={image}")
    site.container(f"pyxis_{job}.0", user)
    site.container(f"pyxis_llm_{job}", user)


@pytest.mark.parametrize("rebooted", [False, True])
def test_what_a_dead_job_left_goes_as_the_dry_run_said(site, image, rebooted):
    crash(site, image)
    crash(site, image, DEAD + 1, BEN)
    site.container("pyxis_mine")
    if rebooted:
        site.reboot()
    before = snapshot(site.disk), snapshot(site.state)
    dry = site.sweep("--dry-run")
    assert (snapshot(site.disk), snapshot(site.state)) == before
    real = site.sweep()
    assert sorted(dry["removed"], key=str) == sorted(real["removed"], key=str)
    assert (site.leftovers(), site.leftovers(BEN), site.squeue_calls()) == (["pyxis_mine"], [], 2)


def test_a_dry_run_on_a_new_node_makes_nothing(site):
    assert site.sweep("--dry-run")["removed"] == []
    assert not site.state.exists()


def test_an_allocation_with_no_step_is_live_until_slurm_ends_it(site, slurm, image):
    job = slurm.allocate()
    crash(site, image, job)
    assert site.sweep()["removed"] == []
    slurm.end(job)
    site.sweep()
    assert site.leftovers() == []


def test_a_live_job_from_before_the_hooks_keeps_its_containers(site, slurm):
    site.configure(cleanup={"idle_after": "0s"})
    job = slurm.allocate()
    names = sorted([f"pyxis_{job}.4294967291", "pyxis_mine"])
    for name in names:
        site.container(name)
    site.sweep()
    assert site.names() == names


def test_an_id_that_recurs_for_another_user_protects_nothing(site, slurm, image):
    job = slurm.allocate(BEN)
    crash(site, image, job, ANA)
    crash(site, image, job, BEN)
    site.sweep()
    assert (site.names(ANA), len(site.names(BEN)), len(site.overlays())) == ([], 3, 1)


def test_with_no_record_only_forms_that_nobody_would_choose_go(site):
    for name in ("pyxis_9001.4294967290", "pyxis_9001.4294967291", "pyxis_23.10", "pyxis_llm_9001"):
        site.container(name)
    site.sweep()
    assert site.names() == ["pyxis_23.10", "pyxis_llm_9001"]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("echo 'Unable to contact slurm controller' >&2; exit 1", "Unable to contact"),
        ("echo 'squeue: error: Invalid node name' >&2", "Invalid node name"),
        ("echo 'JOBID PARTITION NAME'", "which is not a job"),
        ("printf '12\\n\\377\\0\\n'", "which is not a job"),
        ("kill -9 $$", "squeue failed"),
        ("exec tail -f /dev/null", "gave no answer"),
    ],
)
def test_nothing_goes_when_it_cannot_tell_who_is_alive(site, image, failure, cause):
    site.configure(sweep={"timeout": "4s" if "tail" in failure else "10m"})
    crash(site, image)
    site.container("pyxis_old", idle_days=30)
    site.set_squeue(failure)
    before = site.leftovers()
    report = site.sweep(status=1)
    assert (report["removed"], site.leftovers()) == ([], before)
    assert cause in report["error"]


def test_the_admins_squeue_settings_do_not_filter_the_answer(site, slurm, image, product):
    crash(site, image, slurm.allocate())
    filters = {"SQUEUE_USERS": "root", "SQUEUE_STATES": "PD", "SLURM_CLUSTERS": "other"}
    result = run(product / "enroot-lifecycle", "sweep", "--json", "--cluster", site.cluster, env=filters)
    assert (json.loads(result.stdout)["removed"], site.squeue_calls()) == ([], 1)


def test_a_node_with_nothing_in_doubt_makes_no_call(site, image):
    site.configure(cleanup={"min_age": "10m"})
    site.container("pyxis_mine", BEN, idle_days=1)
    crash(site, image)
    assert (site.sweep()["removed"], site.squeue_calls()) == ([], 0)


def test_anything_younger_than_min_age_stays(site):
    site.configure(cleanup={"min_age": "10m"})
    site.container("pyxis_9001.4294967291")
    assert "younger than cleanup.min_age" in site.sweep()["kept"][0]["reason"]


@pytest.mark.parametrize("stop", [("Popen", "squeue"), ("take", "user")])
def test_a_job_that_starts_in_mid_sweep_is_safe(site, image, stop):
    site.container("pyxis_old", idle_days=30)
    crash(site, image)
    sweep = site.trace("sweep").run_to(*stop)
    site.prolog(DEAD, comment=f"enroot:main={image}", SLURM_JOB_RESTART_COUNT=1)
    site.container(f"pyxis_{DEAD}.0")
    sweep.finish()
    assert site.names() == [f"pyxis_{DEAD}.0", f"pyxis_main_{DEAD}", "pyxis_old"]
    assert (site.data() / f"pyxis_main_{DEAD}/etc/release").exists()


def test_a_process_that_comes_in_mid_sweep_is_seen(site):
    container = site.container("pyxis_old", idle_days=30)
    sweep = site.trace("sweep", "--node", "n1").run_to("Popen", "squeue")
    site.hold(f"cd {container}; exec sh")
    sweep.finish()
    assert container.exists()


def test_one_sweep_runs_at_a_time_and_at_idle_priority(site):
    site.container("pyxis_old", idle_days=30)
    first = site.trace("sweep", "--node", "n1").run_to("Popen", "squeue")
    assert run("ionice", "-p", first.process.pid).stdout == "idle\n"
    assert (site.sweep()["skipped"], site.names()) == (True, ["pyxis_old"])
    first.finish()
    assert site.names() == []


@pytest.mark.parametrize(
    ("named", "stays"),
    [
        ("idle", ["by-hand", "pyxis_fresh", "pyxis_future"]),
        ("last-job", ["by-hand"]),
        ("keep", ["by-hand", "pyxis_fresh", "pyxis_future", "pyxis_old"]),
    ],
)
def test_named_containers_from_before_the_hooks(site, named, stays):
    site.configure(cleanup={"named": named})
    for name, days in (("pyxis_old", 8), ("pyxis_fresh", 6), ("pyxis_future", -999), ("by-hand", 99)):
        os.utime(site.container(name, idle_days=days), (0, 0))
    report = site.sweep()
    assert site.names() == stays == sorted(entry["name"] for entry in report["kept"])


def test_a_time_in_the_future_does_not_keep_a_container_for_ever(site):
    site.configure(cleanup={"idle_after": "0s", "layers_idle_after": "0s"})
    site.container("pyxis_future", idle_days=-999)
    layer(site, "a", days=-999)
    seen = json.loads(site.cli("status", "--json").stdout)["items"]
    assert [item["last_use"] <= time.time() for item in seen] == [True, True]
    site.sweep()
    assert (site.names(), layers(site)) == ([], "")


def test_a_clock_that_jumps_ahead_makes_nothing_idle(site):
    site.sweep()
    # As the sweeper sees it after a jump of 30 days: the last start, and the boot, were that much earlier.
    note = json.loads((site.state / "clock.json").read_text())
    (site.state / "clock.json").write_text(json.dumps(note | {"epoch": note["epoch"] - 30 * 86400}))
    site.container("pyxis_recent", idle_days=31)
    site.container("pyxis_old", idle_days=38)
    site.sweep()
    site.sweep()
    assert site.names() == ["pyxis_recent"]


@pytest.mark.parametrize(
    "damage", ["", "{", "[]", '{"format": 1, "made": 7}', '{"format": 1, "made": [{}]}', "\0" * 99]
)
def test_a_corrupt_record_still_protects_its_job(site, slurm, image, damage):
    job = slurm.allocate()
    crash(site, image, job)
    next(site.state.glob("users/1500/*.live")).write_text(damage)
    site.prolog(DEAD)
    site.container(f"pyxis_rank-{DEAD}")
    site.epilog(DEAD)
    assert site.sweep()["removed"] == []
    slurm.end(job)
    site.sweep()
    assert site.leftovers() == [f"pyxis_llm_{job}"]


def test_a_record_of_a_newer_format_is_left_alone_with_its_job(site, image):
    crash(site, image)
    next(site.state.glob("users/1500/*.live")).write_text('{"format": 2}')
    before = site.leftovers()
    site.epilog(DEAD)
    site.sweep()
    assert site.leftovers() == before


@pytest.mark.parametrize("named", ["idle", "keep"])
def test_files_of_an_unknown_owner_go_only_on_request(site, image, named):
    site.configure(cleanup={"named": named})
    crash(site, image, user=GONE)
    site.container("pyxis_mine", GONE)
    site.container("pyxis_9001.4294967291", ANA)
    assert len(site.sweep("--uid", BEN.uid)["removed"]) == 0
    report = site.sweep()
    assert len(site.names(GONE)) == 4
    assert all(
        "`sweep --uid 4242`" in entry["reason"] for entry in report["kept"] if entry["kind"] == "container"
    )
    site.sweep("--uid", GONE.uid)
    assert (site.leftovers(GONE), site.store(GONE)) == ([], [])


@pytest.mark.parametrize("data", ["$USER/enroot", "group-$(id -g)/$UID", "all", "group-$(id -g)"])
def test_every_spelling_of_the_data_path_is_swept(site, data):
    site.configure(paths={"data": f"{site.disk}/data/{data}"})
    for user in (ANA, BEN):
        site.prolog(1, user)
        site.epilog(1, user)
        site.container(f"pyxis_{user.name}", user, idle_days=30)
    run("rm", "-r", site.state)
    assert [entry["name"] for entry in site.sweep()["removed"]] == ["pyxis_ana", "pyxis_ben"]


def test_temporary_squashfs_files_go_unless_their_job_lives(site, slurm):
    job = slurm.allocate()
    run("install", "-d", "-o", ANA.uid, directory := site.root / "pyxis/1500")
    run("touch", f"{job}.0.squashfs", f"{DEAD}.0.squashfs", user=ANA, cwd=directory)
    site.sweep()
    assert os.listdir(directory) == [f"{job}.0.squashfs"]


def layer(site, letter, days, megabytes=1, suffix=""):
    path = site.path("cache") / (letter * 64 + suffix)
    run("install", "-d", "-o", ANA.uid, path.parent)
    run("fallocate", "-l", f"{megabytes}M", path, user=ANA)
    age(path, days)


def layers(site):
    return "".join(sorted(name[0] for name in os.listdir(site.path("cache"))))


def test_the_layer_cache_is_pruned_by_age_and_size(site, slurm):
    slurm.allocate()
    site.configure(cleanup={"layers_budget": "5M"})
    layer(site, "a", 31)
    layer(site, "b", 31, suffix=".Xy12345678")
    layer(site, "z", 99)
    for letter, days in (("c", 3), ("d", 2), ("e", 1)):
        layer(site, letter, days, megabytes=2)
    site.sweep()
    assert layers(site) == "dez"


@pytest.mark.parametrize(
    ("cache", "importer", "stays"), [("$UID", ANA, "a"), ("$UID", BEN, ""), ("all", BEN, "a")]
)
def test_no_layer_goes_under_an_import_that_could_use_it(site, cache, importer, stays):
    site.configure(paths={"cache": f"{site.disk}/{cache}"})
    layer(site, "a", 31)
    run("install", "-d", "-o", importer.uid, work := site.root / "enroot.Ab12345678")
    importing = site.hold(f"cd {work}; exec sh", importer)
    site.sweep()
    assert layers(site) == stays
    site.release(importing)
    site.sweep()
    assert layers(site) == ""


def test_an_unpacking_in_progress_is_no_leak(site, image):
    for job, strategy in ((DEAD, "extract"), (DEAD + 1, "overlay")):
        site.configure(precreate={"strategy": strategy})
        prolog = site.trace("prolog", job, comment=f"enroot:main={image}").run_to("Popen", "-dest")
        site.sweep()
        prolog.finish()
        assert (site.data() / f"pyxis_main_{job}/etc/release").exists()


def test_old_logs_and_half_written_files_go(site):
    site.prolog(1, comment="enroot:bad")
    site.epilog(1)
    age(site.state / "users/1500/events.jsonl", 91)
    (site.state / "users/1500/.tmp.4999999.1").touch()
    assert len(site.sweep()["removed"]) == 2
    assert os.listdir(site.state / "users/1500") == []


def test_what_is_held_back_is_logged_once(site):
    site.configure(cleanup={"mode": "observe"})
    site.container("pyxis_old", idle_days=30)
    site.sweep()
    site.sweep()
    assert [event["name"] for event in site.events("kept")] == ["pyxis_old"]


def test_metrics(site, image):
    def scrape():
        families = parser.text_string_to_metric_families((site.root / "metrics.prom").read_text())
        return {
            (s.name.removeprefix("enroot_lifecycle_"), *s.labels.values()): s.value
            for f in families
            for s in f.samples
        }

    site.configure(
        sweep={"metrics_file": site.root / "metrics.prom"}, paths={"data": f"{site.add_disk(QUOTED)}/$UID"}
    )
    crash(site, image)
    site.container("pyxis_old", idle_days=30, megabytes=5)
    site.prolog(2, comment="enroot:main=./missing.sqsh")
    began = time.time()
    site.sweep()
    good = scrape()
    assert (
        good["precreates_total", "store"]
        == good["precreates_total", "refused"]
        == good["items", "image"]
        == 1
    )
    assert (good["removed_total", "container"], good["leaks_total",]) == (4, 4)
    assert good["freed_bytes_total",] >= 5 << 20 and good["held_bytes", "image"] > 1 << 20
    assert (
        good["precreate_seconds_total", "store"] > 0 and good["disk_used_bytes", str(site.root / QUOTED)] > 0
    )
    assert good["last_good_sweep_timestamp_seconds",] >= began
    site.container("pyxis_old", idle_days=30)
    site.set_squeue("exit 1")
    site.sweep(status=1)
    bad = scrape()
    assert bad["last_sweep_timestamp_seconds",] > bad["last_good_sweep_timestamp_seconds",]
    assert bad["last_good_sweep_timestamp_seconds",] == good["last_good_sweep_timestamp_seconds",]


def test_another_nodes_name_is_refused(site, image):
    crash(site, image)
    result = site.cli("sweep", "--node", "n2", check=False)
    assert (result.returncode, len(site.names())) == (2, 3)
    assert "slurmd calls this node n1, not n2" in result.stderr


def test_a_start_that_the_image_remembers_is_not_the_containers(site):
    (tree := site.root / "used").mkdir()
    run("touch", "-d", "30 days ago", tree / ".lock")
    options = {f"{PYXIS_OPTION}name": "dev", f"{PYXIS_OPTION}image": squash(tree, site.images / "used")}
    site.prolog(1, **options)
    site.epilog(1)
    site.sweep()
    assert site.names() == ["pyxis_dev"]


@pytest.mark.parametrize(("holder", "reason"), [(ANA, "uses it"), (BEN, "cannot tell")])
def test_a_strangers_files_past_the_allowance_are_unknown(site, monkeypatch, holder, reason):
    monkeypatch.setattr(processes, "WORK_OF_A_STRANGER", 100)
    (file := site.root / "last").touch()
    site.hold(f"for n in $(seq 300); do exec {{fd}}</dev/null; done; exec 900<{file}; exec sh", holder)
    usage = processes.Usage(Deadline(60), ANA.uid)
    assert reason in usage.reason(MountTable().locate(str(file)), ANA.uid)


@pytest.mark.parametrize("strategy", ["extract", "overlay"])
def test_a_crash_that_takes_a_state_directory_in_ram_leaves_nothing_of_its_jobs(site, image, strategy):
    site.configure(precreate={"strategy": strategy})
    site.container("pyxis_23.10")
    crash(site, image)
    site.reboot()
    run("rm", "-r", site.state)
    site.sweep()
    assert site.leftovers() == ["pyxis_23.10"]
    assert list(site.disk.glob("data/.*/records/*/*")) == []


def test_a_record_that_is_being_written_is_no_debris(site):
    prolog = site.trace("prolog", 7).run_to("os.rename", ".live")
    assert site.sweep()["removed"] == []
    prolog.finish()
    assert (
        site.events("failed"),
        json.loads(next(site.state.glob("users/*/*.live")).read_text())["job"],
    ) == ([], 7)


def test_a_user_with_too_many_names_fails_alone(site):
    site.configure(paths={"data": f"{site.add_ram('ram', 'nr_inodes=0')}/$UID"})
    for user in (ANA, BEN):
        site.container("pyxis_old", user, idle_days=30)
    run("sh", "-c", "seq -f pyxis_%g 50001 | xargs touch", cwd=site.data(ANA), user=ANA)
    report = site.sweep()
    assert [(entry["uid"], entry["name"]) for entry in report["removed"]] == [(BEN.uid, "pyxis_old")]
    assert report["warnings"] == [f"{site.data(ANA)}: holds more than 50000 names"]


def test_a_dry_run_in_observe_mode_says_what_enforce_then_frees(site, slurm):
    site.configure(cleanup={"mode": "observe", "keep": ["pyxis_old"]})
    old = site.container("pyxis_old", idle_days=9, megabytes=3)
    site.container("pyxis_recent", idle_days=1, megabytes=1)
    # Only Slurm knows of the job that holds this one.
    site.container("pyxis_old", BEN, idle_days=9, megabytes=1)
    slurm.allocate(BEN)
    dry = site.sweep("--dry-run")
    assert (dry["removed"], dry["enforce"]["count"], dry["enforce"]["bytes"] >> 20) == ([], 1, 3)
    printed = site.cli("sweep", "--dry-run", "--node", "n1")
    assert printed.stdout.startswith(f"enforce would remove {old} (3 MiB): unused for 9d")
    assert printed.stdout.splitlines()[-1].startswith("enforce would remove 1 and free 3 MiB;")
    assert str(site.data(BEN)) not in printed.stdout
    assert "cleanup.keep: 'pyxis_old' will not match" in printed.stderr

    site.set_squeue("exit 1")
    assert (unsure := site.sweep("--dry-run"))["enforce"] is None and "squeue failed" in unsure["warnings"][0]
    site.set_squeue(None)
    site.configure(cleanup={"mode": "enforce"})
    assert [each["path"] for each in site.sweep()["removed"]] == [
        e["path"] for e in dry["enforce"]["removed"]
    ]


def test_no_job_is_taken_for_dead_by_a_sweep_that_has_not_asked_slurm(site, slurm):
    site.prolog(job := slurm.allocate())
    site.container(f"{TRASH}0")
    with State(str(site.state)).lock(locks.job(job), Deadline(0), shared=True):
        sweep = site.trace("sweep").run_to("take", "user")
    sweep.finish()
    assert (site.leftovers(), site.squeue_calls()) == (site.records(), 0)
    assert [record.live for record in records.read(State(str(site.state)), ANA.uid)] == [True]


def test_a_sweep_takes_only_so_many_of_a_users_notes(site, monkeypatch):
    monkeypatch.setattr(act, "MAX_NOTES", 2)
    site.container(f"pyxis_{DEAD}.4294967291")
    for job in range(DEAD, DEAD + 3):
        fallbacks.append(str(site.data()), job, "made", f"pyxis_{job}.0", "it was unpacked")
        os.chown(site.data() / f"{fallbacks.PREFIX}{job}", ANA.uid, ANA.gid)
    site.call_sweep()
    assert (len(site.events("made")), len(site.events("removed"))) == (2, 1)
    site.call_sweep()
    assert (len(site.events("made")), site.leftovers()) == (3, [])
