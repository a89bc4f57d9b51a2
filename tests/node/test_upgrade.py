"""An upgrade under running jobs, from the release that had version 1 of the store."""

import json
import os
import sys
from pathlib import Path

import pytest

from enroot_lifecycle.store.layout import MOUNTS
from harness.release import Release, checked_out
from harness.site import run, snapshot
from lab.users import ANA, BEN

RELEASE = "3140dd2"
# Runs a hook, which stops before it renames a finished entry into place, until its input is closed.
PAUSED_HOOK = """
import os, sys
from enroot_lifecycle.cluster.file import load
from enroot_lifecycle.hooks.main import main

def pause(event, details):
    if event == "os.rename" and "/image." in str(details[1]):
        print("paused", flush=True)
        sys.stdin.read()

sys.addaudithook(pause)
main("prolog", load(sys.argv[1]).settings.to_json())
"""


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return checked_out(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(site, source):
    return Release(site, source)


@pytest.fixture
def comment(image):
    return f"enroot:main={image}"


def entries(site, version):
    return sorted((site.store_path() if version == 2 else site.store_place()).glob(f"v{version}/*/image.*"))


def container(site, job, user=ANA):
    return site.data(user) / f"pyxis_main_{job}"


def files_of(site, job, user=ANA):
    return snapshot(container(site, job, user), times=False)


def tree_inode(entry):
    return (entry / "private/tree/.container/bin/busybox").stat().st_ino


def last_made(site, user=ANA):
    return site.events("made", user)[-1]["reason"]


@pytest.mark.parametrize("rendered_by", ["the release", "this version"])
def test_a_job_runs_through_an_upgrade_and_is_cleaned_up(site, slurm, old, comment, rendered_by):
    site.configure(store={"budget": "0", "idle_after": "0s"})
    old.render()
    old.prolog(first := slurm.allocate(), ANA, comment)
    run("sh", "-ec", "echo mine >>etc/release; rm bin/ls", user=ANA, cwd=container(site, first))
    site.container(f"pyxis_{first}.0")
    before, [entry] = files_of(site, first), entries(site, 1)
    old.upgrade()
    hooks = old if rendered_by == "the release" else site

    assert site.sweep()["removed"] == [] and [each.name for each in entries(site, 2)] == [entry.name]
    for user in (BEN, ANA):
        hooks.prolog(job := slurm.allocate(user), user, comment)
        assert os.readlink(container(site, job, user)).startswith(MOUNTS)
        assert (container(site, job, user) / "etc/release").read_text() == "one\n"
        hooks.epilog(job, user)
        site.sweep()
        assert files_of(site, first) == before
    assert f"pyxis_{first}.0" in site.names()

    hooks.epilog(first)
    assert (site.leftovers(), site.leftovers(BEN), entries(site, 1), entries(site, 2)) == ([], [], [], [])


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("live", [True, False])
def test_a_new_job_takes_over_the_old_entry_without_unpacking(site, slurm, old, comment, cold, live):
    old.prolog(first := slurm.allocate(), ANA, comment)
    whole, [entry] = files_of(site, first), entries(site, 1)
    inode = tree_inode(entry)
    if not live:
        old.epilog(first)
    site.configure(precreate={"cold": cold})
    for job in (9001, 9002):
        site.prolog(job, ANA, comment)
        assert last_made(site).endswith(", in the store")
        assert files_of(site, job) == whole
        site.epilog(job)
    assert (entries(site, 1), list(map(tree_inode, entries(site, 2)))) == ([], [inode])
    assert site.sweep()["removed"] == []

    # Only the old overlay can hold the entry now.
    site.configure(store={"idle_after": "0s"})
    site.sweep()
    assert len(entries(site, 2)) == live
    if live:
        assert files_of(site, first) == whole
        site.epilog(first)
        site.sweep()
    assert (site.leftovers(), entries(site, 2)) == ([], [])


def test_the_taking_over_of_an_old_entry_may_be_killed_at_any_step(site, old, comment):
    old.prolog(1, ANA, comment)
    whole, [entry] = files_of(site, 1), entries(site, 1)
    inode = tree_inode(entry)
    steps = [("create", "bait"), ("Popen", "-mindepth"), ("os.rename", "/index"), ("os.rename", "/v2/images")]
    for job, step in enumerate([*steps, ("os.mkdir", "/overlay.")], start=2):
        site.trace("prolog", job, ANA, comment).run_to(*step).kill()
        site.epilog(job)
        assert files_of(site, 1) == whole
    site.prolog(9, ANA, comment)
    assert (files_of(site, 9), list(map(tree_inode, entries(site, 2)))) == (whole, [inode])


def test_an_old_entry_that_its_owner_could_reach_serves_nobody_else(site, old, comment):
    old.prolog(1, ANA, comment)
    [entry] = entries(site, 1)
    (entry / "private/tree/.container/etc/release").write_text("two\n")
    site.prolog(2, ANA, comment)
    site.prolog(3, BEN, comment)
    assert (container(site, 3, BEN) / "etc/release").read_text() == "one\n"


@pytest.mark.parametrize("lost", ["etc/passwd", "bin", ".", "../../../meta.json"])
def test_an_old_entry_that_has_lost_files_is_not_handed_out(site, slurm, old, comment, lost):
    old.prolog(first := slurm.allocate(), ANA, comment)
    whole, [entry] = files_of(site, first), entries(site, 1)
    run("rm", "-r", os.path.normpath(entry / "private/tree/.container" / lost))
    rest = snapshot(entry / "private", times=False)
    site.prolog(second := slurm.allocate(), ANA, comment)
    assert files_of(site, second) == whole
    assert "earlier copy is not used, since it" in last_made(site)
    site.sweep()
    assert snapshot(site.store_path() / "v2/images" / entry.name / "private", times=False) == rest


def test_a_dead_jobs_old_overlay_goes_with_a_sweep_but_not_while_it_is_used(site, old, comment):
    old.prolog(9001, ANA, comment)
    whole = files_of(site, 9001)
    process = site.hold(f"cd {container(site, 9001)}/etc; exec bash", ANA)
    site.sweep()
    assert files_of(site, 9001) == whole
    site.release(process)
    site.sweep()
    assert site.leftovers() == []


def test_a_reboot_into_the_new_version_clears_old_overlays_and_keeps_synced_entries(
    site, slurm, old, comment
):
    old.prolog(first := slurm.allocate(), ANA, comment)
    old.sweep()
    whole = files_of(site, first)
    site.reboot()
    site.prolog(9001, ANA, comment)
    assert (files_of(site, 9001), last_made(site).endswith(", in the store")) == (whole, True)
    site.epilog(9001)
    assert site.leftovers() == []


def test_old_records_log_notes_and_counters_open_whole(site, slurm, old, comment):
    site.configure(sweep={"metrics_file": (metrics := site.root / "metrics.prom")})
    old.render()
    site.container("pyxis_mine", idle_days=1)
    old.prolog(9001, ANA, comment)
    old.epilog(9001)
    old.prolog(live := slurm.allocate(), ANA, f"{comment} enroot:absent=/absent.sqsh")
    site.container(f"pyxis_rank_{live}")
    old.sweep()

    def seen_by(release):
        status = json.loads(release.cli("status", "--json").stdout)
        items = [(i["path"], i["kind"], i["job"], i["scope"], i["reason"]) for i in status["items"]]
        converted = [
            (path.replace(f"v1/{ANA.uid}/image.", "v2/images/image."), *rest) for path, *rest in items
        ]
        return sorted(converted), bool(status["last_good_sweep"]), release.cli("log").stdout

    def counters():
        return {line for line in metrics.read_text().splitlines() if "_total" in line and line[0] != "#"}

    before, counted = seen_by(old), counters()
    assert len(before[0]) == 4 and before[1] and "refused absent" in before[2]
    assert 'enroot_lifecycle_precreates_total{result="store"} 2' in counted
    site.sweep()
    assert seen_by(site) == before
    assert counters() >= counted
    site.prolog(9002, ANA, comment)
    site.epilog(9002)
    site.epilog(live)
    site.sweep()
    assert 'enroot_lifecycle_precreates_total{result="store"} 3' in counters()
    assert site.leftovers() == ["pyxis_mine"]


def test_the_old_note_that_all_jobs_are_recorded_proves_nothing(site, slurm, old):
    site.configure(cleanup={"named": "last-job"})
    old.render()
    old.prolog(first := slurm.allocate(), ANA)
    old.sweep()
    assert (site.state / "all-jobs-recorded.json").exists()
    site.container("pyxis_of_a_job_with_no_record")
    site.epilog(first)
    assert site.names() == ["pyxis_of_a_job_with_no_record"]


def test_new_hooks_and_sweeps_leave_an_old_prolog_to_finish(site, slurm, old, comment):
    site.configure(store={"budget": "0", "idle_after": "0s"})
    environment = site.environment(first := slurm.allocate(), ANA, comment) | old.environment
    prolog = site.spawn(sys.executable, "-c", PAUSED_HOOK, site.cluster, env=environment)
    assert prolog.stdout.readline() == "paused\n"
    site.prolog(9001, ANA, comment)
    whole = files_of(site, 9001)
    site.epilog(9001)
    site.sweep()
    site.release(prolog)
    assert "/v1/" in os.readlink(container(site, first)) and files_of(site, first) == whole


@pytest.mark.parametrize("step", [("Popen", "-dest"), ("os.rename", "/image."), ("os.symlink",)])
def test_old_hooks_and_sweeps_leave_a_new_prolog_to_finish(site, slurm, old, comment, step):
    site.configure(store={"budget": "0", "idle_after": "0s"})
    old.render()
    prolog = site.trace("prolog", first := slurm.allocate(), ANA, comment).run_to(*step)
    old.prolog(9001, ANA, comment)
    whole = files_of(site, 9001)
    old.epilog(9001)
    old.sweep()
    prolog.finish()
    old.sweep()
    assert os.readlink(container(site, first)).startswith(MOUNTS) and files_of(site, first) == whole


def test_old_and_new_hooks_at_once_give_every_job_its_files_and_leave_nothing(site, old, comment):
    old.prolog(1, ANA, comment)
    whole, jobs = files_of(site, 1), range(2, 10)
    for prolog in [(old, site)[job % 2].start("prolog", job, ANA, comment) for job in jobs]:
        site.wait(prolog)
    assert [job for job in (1, *jobs) if files_of(site, job) != whole] == []
    for epilog in [(old, site)[job % 2].start("epilog", job) for job in (1, *jobs)]:
        site.wait(epilog)
    site.sweep()
    assert site.leftovers() == []


def test_a_sweep_takes_what_an_old_epilog_leaves_of_a_new_job(site, old, comment):
    site.prolog(9001, ANA, comment)
    old.epilog(9001)
    site.sweep()
    assert site.leftovers() == []


@pytest.fixture
def later_store(site, comment):
    """Laid out like ours, so that any part of ours that ignored the version would act on it."""
    site.prolog(9001, ANA, comment)
    (later := site.store_place() / "v3").mkdir()
    [entry] = entries(site, 2)
    (later / "images").mkdir()
    run("cp", "--archive", entry, later / "images")
    overlay = Path(site.overlays()[0]).parent.name
    for name in (f"{overlay}/root/pyxis_later", ".enroot-lifecycle-trash.1", ".enroot-lifecycle-staging.1"):
        (later / str(ANA.uid) / name).mkdir(parents=True)
    return later


def test_a_store_of_an_unknown_version_is_left_alone(site, comment, later_store):
    before = snapshot(later_store)
    site.configure(store={"budget": "0", "idle_after": "0s"})
    site.prolog(9002, ANA, comment)
    site.epilog(9001)
    site.epilog(9002)
    site.sweep()
    site.cli("status")
    assert (snapshot(later_store), entries(site, 2), site.mounts()) == (before, [], [])


def test_a_link_into_a_store_of_an_unknown_version_is_left_alone(site, later_store):
    [target] = later_store.glob("*/overlay.*/root/pyxis_later")
    run("ln", "-s", target, site.data(), user=ANA)
    site.configure(cleanup={"named": "last-job"})
    site.epilog(9001)
    site.sweep()
    assert site.names() == ["pyxis_later"]
