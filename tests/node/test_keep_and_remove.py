"""`keep` and `remove`, for owners and for root; and the overlays that cleanup.job_scoped gives to a job."""

import json
from contextlib import closing

import pytest

from enroot_lifecycle.cleanup import act
from enroot_lifecycle.linux import processes
from enroot_lifecycle.linux.files import TRASH
from enroot_lifecycle.state.records import KEPT
from harness.service import Service, until
from harness.site import run
from lab.users import ANA, BEN


@pytest.fixture
def service(site, product):
    with closing(Service(site, product)) as made:
        made.start()
        yield made


def test_a_kept_container_outlasts_sweeps_until_the_keep_is_undone(site, service, image, command):
    site.configure(cleanup={"idle_after": "0s"})
    site.call("prolog", 7)
    service.wrapper(7, "create", "--name", "pyxis_dev", image)
    site.container("pyxis_plain_7")
    site.container("pyxis_other")
    assert command("keep", "dev").startswith("pyxis_dev is kept until 20")
    command("keep", "pyxis_plain_7", "--user", "ana", user=None)
    assert [mark.stat().st_uid for mark in site.data().glob(f"*/{KEPT}*")] == [ANA.uid] * 2
    service.kill()
    site.call("epilog", 7)
    site.reboot()
    site.call_sweep()
    assert site.names() == ["pyxis_dev", "pyxis_plain_7"]
    for user in (ANA, None):
        items = json.loads(command("status", "--json", user=user))["items"]
        days = [round((i["due"] - i["last_use"]) / 86400) for i in items if i["kept_until"]]
        assert days == [30, 30]
    for name in ("dev", "plain_7"):
        command("keep", "--undo", name)
    site.call_sweep()
    assert (site.names(), site.overlays()) == ([], [])


def test_the_limit_binds_the_command_and_marks_made_by_hand(site, command):
    site.configure(cleanup={"keep_limit": 1})
    first, second = (site.container(name, idle_days=9) for name in ("pyxis_b", "pyxis_a"))
    command("keep", "b")
    command("keep", "b")
    assert "keep_limit is 1, and its owner keeps pyxis_b" in command("keep", "a", status=1)
    assert "refused the request to keep a: cannot keep" in command("log")
    run("touch", "-d", "2001-01-01", second / f"{KEPT}{second.stat().st_ino}", user=ANA)
    site.call_sweep()
    assert site.names() == ["pyxis_b"]
    assert "cleanup.keep_limit is 1" in site.reasons("removed")

    run("touch", "-d", "+9 years", *first.glob(f"{KEPT}*"), user=ANA)
    site.configure(cleanup={"keep_for": "1s"})
    until(lambda: site.call_sweep().removed, "the keep to run out")
    assert site.names() == []


def test_a_keep_that_comes_during_a_sweeps_last_look_is_seen(site, command, monkeypatch):
    def look(*arguments, real=processes.Usage, **options):
        command("keep", "dev")
        return real(*arguments, **options)

    site.container("pyxis_dev", idle_days=9)
    monkeypatch.setattr(processes, "Usage", look)
    assert [decision.reason for decision in site.call_sweep().kept] == ["it changed during the sweep"]
    assert site.names() == ["pyxis_dev"]


def test_what_cannot_be_kept_or_named_gets_its_reason(site, image, command, canary):
    site.call("prolog", 7, comment=f"enroot:main={image}")
    for name in ("pyxis_7.0", "byhand", "pyxis_x", "pyxis_pyxis_x"):
        site.container(name)
    run("ln", "-s", canary, site.data() / "pyxis_link", user=ANA)
    for name, cause in [
        ("main_7", "goes with its job"),
        ("7.0", "goes with its job"),
        ("link", "only a link"),
    ]:
        assert cause in command("keep", name, "--user", "ana", user=None, status=1)
    assert "made by hand" in command("remove", "byhand", status=1)
    assert "ana has no container ../x" in command("remove", "../x", status=1)
    assert "could mean any of" in command("remove", "pyxis_x", status=2)
    assert "only root can" in command("remove", "x", "--user", "ana", user=BEN, status=1)
    assert "there is no user" in command("keep", "x", "--user", "nobody-at-all", user=None, status=2)
    command("remove", "link", SLURM_JOB_ID="7")
    assert "pyxis_link" not in site.names() and len(list(site.data().glob("[!.]*"))) == 5


@pytest.mark.parametrize("who", ["the service", "the owner", "root"])
def test_remove_takes_one_container_once_nothing_needs_it_and_all_is_logged(
    site, service, image, command, who
):
    def remove(name, **more):
        return command(
            "remove", name, *["--user=1500"] * (who == "root"), user=None if who == "root" else ANA, **more
        )

    site.call("prolog", 7)
    service.wrapper(7, "create", "--name", "pyxis_dev", image)
    site.container("pyxis_plain")
    site.container("pyxis_other")
    service.settle()
    if who != "the service":
        service.kill()
    assert "job 7 is live" in remove("dev", status=1)
    site.call("epilog", 7)
    holder = site.hold(f"cd {site.data()}/pyxis_dev/etc; exec sh", ANA)
    assert f"process {holder.pid} uses it" in remove("dev", status=1)
    site.release(holder)
    assert [remove(name) for name in ("dev", "plain")] == ["removed pyxis_dev\n", "removed pyxis_plain\n"]
    if who == "the service":
        service.settle()
    assert [name for name in site.names() if "-log." not in name] == ["pyxis_other"]
    assert len(site.overlays()) == (who == "the owner")

    for reader in (ANA, None):
        found = json.loads(command("log", "--json", user=reader))["events"]
        assert [
            (e["action"], e["name"]) for e in found[1:] if "pyxis" in e["name"] and "overlay" not in e["name"]
        ] == [
            *[("refused", "the removal of pyxis_dev")] * 2,
            ("removed", "pyxis_dev"),
            ("removed", "pyxis_plain"),
        ]
        site.call_sweep()
    assert site.leftovers() == ["pyxis_other"]


@pytest.mark.parametrize(("mode", "owner", "left"), [("enforce", "job", 0), ("observe", "name", 1)])
def test_a_name_that_matches_job_scoped_gets_a_jobs_overlay(site, service, image, mode, owner, left):
    site.configure(cleanup={"job_scoped": ["srtctl_*_{job}"], "mode": mode})
    for job in (6, 7):
        site.call("prolog", job)
    service.wrapper(7, "create", "--name", "pyxis_srtctl_3f9a_7", image)
    service.settle()
    assert f".{owner}." in site.overlays()[0]
    site.call("epilog", 7)
    assert (len(site.names()), len(site.overlays())) == (left, left)


@pytest.mark.pyxis
def test_what_the_real_enroot_removes_is_in_the_jobs_log(site, service, image, command):
    site.call("prolog", 7)
    service.wrapper(7, "create", "--name", "pyxis_dev", image)
    site.enroot("remove", "-f", "pyxis_dev", check=False)
    until(lambda: site.events("removed"), "the link to go")
    assert "job 7: removed pyxis_dev" in command("log", "--job=7")


@pytest.mark.parametrize("user", [ANA, None], ids=["the owner", "root"])
def test_a_container_on_a_file_that_may_vanish_cannot_be_kept_under_any_name(site, image, command, user):
    site.configure(precreate={"trusted_image_dirs": [site.images]})
    site.call("prolog", 7, comment=f"enroot:main={image}")
    assert site.events("made")[0]["strategy"] == "trusted"
    run("cp", "-P", "pyxis_main_7", "pyxis_dev", user=ANA, cwd=site.data())
    for name in ("main_7", "dev"):
        assert "goes with its job" in command("keep", name, "--user=ana", user=user, status=1)
        link = site.data() / f"pyxis_{name}"
        run("touch", link / f"{KEPT}{link.lstat().st_ino}", user=ANA)
    site.call("epilog", 7)
    assert site.leftovers() == []


def test_an_undo_that_cannot_see_the_mark_does_not_claim_success(site, service, image, command):
    site.call("prolog", 7)
    service.wrapper(7, "create", "--name", "pyxis_dev", image)
    command("keep", "dev")
    service.kill()
    site.reboot()
    assert "not mounted" in command("keep", "--undo", "dev", status=1)


def test_remove_leaves_another_users_trash_in_a_shared_directory(site, command):
    (shared := site.root / "everybody").mkdir()
    shared.chmod(0o1777)
    site.configure(paths={"data": str(shared)})
    run("mkdir", "-p", shared / f"{TRASH}1/etc", user=BEN)
    run("mkdir", "-p", shared / "pyxis_dev/etc", user=ANA)
    assert command("remove", "dev") == "removed pyxis_dev\n"
    assert [path.name for path in shared.glob(f"{TRASH}*")] == [f"{TRASH}1"]


@pytest.mark.parametrize("shape", ["directory", "overlay"])
def test_a_keep_that_comes_after_the_last_plan_is_seen(site, service, image, command, monkeypatch, shape):
    def discard(*arguments, real=act._discard):
        assert "is kept until" in command("keep", "dev")
        return real(*arguments)

    site.configure(cleanup={"idle_after": "0s"})
    site.call("prolog", 7)
    if shape == "overlay":
        service.wrapper(7, "create", "--name", "pyxis_dev", image)
    else:
        site.container("pyxis_dev")
    service.kill()
    site.call("epilog", 7)
    monkeypatch.setattr(act, "_discard", discard)
    site.call_sweep()
    assert (site.data() / "pyxis_dev").is_dir()
    monkeypatch.undo()
    assert command("remove", "dev") == "removed pyxis_dev\n"
