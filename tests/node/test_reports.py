"""paths.reports: what a sweep leaves there, who can read it, and the requests of `keep --nodes`."""

import ctypes
import json
import os
import re
import shutil
import stat
import time
from types import SimpleNamespace

import pytest

from enroot_lifecycle.cleanup import keep_requests, owner_commands
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.fleet import publish, reported
from enroot_lifecycle.state import events, reports
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import Node
from harness.site import age, run, snapshot
from lab.users import ANA, BEN, CY

NOBODY = 65534


@pytest.fixture
def top(site):
    (made := site.root / "reports").mkdir()
    made.chmod(0o1777)
    site.configure(paths={"reports": made})
    site.call("prolog", 1)
    site.call("epilog", 1)
    return made


def containers(command, *options, **who):
    nodes = json.loads(command("status", "--reports", "--json", *options, **who))["nodes"]
    return {n["node"]: [i["name"] for i in n["answer"]["items"] if i["kind"] == "container"] for n in nodes}


def call_publish(site):
    return publish.publish(Node(site.settings, events.Journal("sweep")), "n1", {})


def test_each_user_has_a_private_part_with_only_their_own_and_root_has_all(site, top, image, command):
    site.container("pyxis_anas")
    site.prolog(2, BEN, f"enroot:secret={image}")
    site.epilog(2, BEN)
    site.container("pyxis_secret", BEN)
    assert os.listdir(top) == []
    site.sweep()
    parts = {path.name: (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) for path in top.iterdir()}
    assert parts == {str(uid): (uid, 0o700) for uid in (0, ANA.uid, BEN.uid)}
    assert not re.search("secret|ben|image.sqsh", run("sh", "-c", f"cat {top}/{ANA.uid}/n1/*").stdout)
    assert containers(command) == {"n1": ["pyxis_anas"]}
    assert containers(command, user=None) == {"n1": ["pyxis_anas", "pyxis_secret"]}
    assert "no node has left you a report" in command("status", "--reports", user=CY)
    for user in (BEN, None):
        printed = command("log", "--reports", "--job=2.0", user=user)
        assert "secret_2 on n1: made as an overlay" in printed and "from reports under 5m old: n1" in printed
    assert "nor any report that you can read knows job 2" in command("log", "--reports", "--job=2", status=1)


def test_status_lists_the_containers_of_all_nodes_soonest_first_with_each_reports_age(site, top, command):
    site.container("pyxis_fresh", idle_days=1)
    site.container("pyxis_old", idle_days=6)
    site.sweep()
    own = top / str(ANA.uid)
    earlier = json.loads((own / "n1/status.json").read_text())
    earlier["time"] -= 7200
    earlier["items"] = [item | {"due": time.time() + 3 * 86400} for item in earlier["items"][:1]]
    others = {"n2": json.dumps(earlier), "n3": '{"format": 2}', "n4": '{"format": 1, "items": ['}
    for node, text in others.items():
        run("sh", "-c", f"mkdir {node}; cat >{node}/status.json", input=text, user=ANA, cwd=own)
    printed = command("status", "--reports", status=1)
    assert re.findall(r"^20\S+ \S+ +ana +(\S+) +(\S+) +\S+ \S+ +(?:\d+s|(2h)) ago", printed, re.M) == [
        ("pyxis_old", "n1", ""),
        ("pyxis_fresh", "n2", "2h"),
        ("pyxis_fresh", "n1", ""),
    ], printed
    assert re.search(r"^report +under 5m old +n1\nreport +1h to 6h old +n2\n", printed, re.M)
    assert f"n3: {reported.NEWER}" in printed and f"n4: {reported.DAMAGED}" in printed
    assert containers(command, "--nodes=n2") == {"n2": ["pyxis_fresh"]}
    assert f"n9: {reported.NONE}" in command("status", "--reports", "--nodes=n9", status=1)


def test_a_report_is_written_again_only_while_there_is_something_to_tell(site, top, command):
    def inodes():
        site.sweep()
        return {path.name: path.stat().st_ctime_ns for path in (top / f"{ANA.uid}/n1").iterdir()}

    container = site.container("pyxis_dev")
    first, second = inodes(), inodes()
    assert [name for name in first if first[name] != second[name]] == [reports.STATUS]
    shutil.rmtree(container)
    assert inodes() == inodes() and containers(command) == {"n1": []}


def test_a_request_is_honoured_before_the_sweep_removes_anything(site, top, command):
    site.configure(cleanup={"keep_limit": 1})
    for name in ("dev", "more", "other"):
        site.container(f"pyxis_{name}")
    site.sweep()
    for name in ("dev", "other"):
        age(site.data() / f"pyxis_{name}/.lock", 9)
    assert "warning" not in command("keep", "dev", "--nodes=n1")
    assert "n1: its last report shows no container typo" in command("keep", "typo", "--nodes=n1")
    command("keep", "more", "--nodes=n1", "--user=ana", user=None)
    assert "only root can" in command("keep", "other", "--nodes=n1", "--user=ana", user=BEN, status=1)
    command("keep", "other", "--nodes=n1", user=BEN)
    site.sweep()
    assert (site.names(), list(top.glob(f"{ANA.uid}/n1/keep.*"))) == (["pyxis_dev", "pyxis_more"], [])
    printed = command("status", "--reports")
    assert re.search(r"pyxis_dev .* its owner keeps it for another 30d", printed)
    assert "keep_limit is 1, and its owner keeps pyxis_dev" in printed and "has no container typo" in printed
    assert "give one up" in command("keep", "more", "--nodes=n1")
    command("keep", "--undo", "dev", "--nodes=n1")
    site.sweep()
    assert (site.names(), len(site.events("honoured"))) == (["pyxis_more"], 2)


def test_under_last_job_the_epilog_leaves_a_named_container_to_the_sweep(site, top, command):
    site.configure(cleanup={"named": "last-job"})
    site.container("pyxis_dev")
    site.container("pyxis_other")
    State(str(site.state)).write_note("all-jobs-recorded", time=time.time())
    site.prolog(2)
    command("keep", "dev", "--nodes=n1")
    site.epilog(2)
    site.sweep()
    assert site.names() == ["pyxis_dev"]


def test_a_damaged_request_is_refused_and_a_newer_releases_is_left(site, top):
    site.container("pyxis_dev")
    site.sweep()
    old = json.dumps({"format": 1, "name": "dev", "undo": False, "time": 5})
    script = f"""mkfifo keep.1; echo '[' >keep.2; echo '{{"format": 2}}' >keep.3; ln -s /etc/shadow keep.4
        mkdir keep.5; echo '{old}' >keep.6"""
    run("sh", "-ec", script, user=ANA, cwd=top / f"{ANA.uid}/n1")
    site.container("pyxis_idle", idle_days=9)
    site.sweep()
    assert sorted(path.name for path in top.glob("*/n1/keep.*")) == [f"keep.{n}" for n in (1, 3, 4, 5)]
    assert (site.names(), len(site.events("refused")), site.events("honoured")) == (["pyxis_dev"], 2, [])


def test_a_hung_server_holds_up_no_hook_and_no_clean_up_but_what_an_owner_may_have_asked_to_keep(
    site, hung, monkeypatch, command
):
    site.configure(paths={"reports": hung / "reports"})
    monkeypatch.setattr(keep_requests, "SECONDS", 0.2)
    monkeypatch.setattr(publish, "SECONDS", 0.2)
    site.prolog(1)
    site.epilog(1)
    site.container("pyxis_idle", idle_days=9)
    site.container("pyxis_9.4294967291")
    for _ in range(2):
        site.call_sweep()
        assert "timed out" in call_publish(site).message
    assert (site.names(), len(site.events("failed"))) == (["pyxis_idle"], 1)
    assert re.search("held back .* requests in paths.reports cannot be read", command("status"))
    assert "check that its file server answers" in command(
        "status", "--reports", "--node-timeout=1s", status=1
    )
    monkeypatch.setattr(keep_requests, "PATIENCE_SECONDS", 0)
    site.call_sweep()
    assert site.names() == []


def test_a_container_stays_while_its_marker_cannot_be_written(site, top, command, monkeypatch):
    def no_room(path):
        raise Failure("no space left on device")

    site.container("pyxis_dev", idle_days=9)
    command("keep", "dev", "--nodes=n1")
    with monkeypatch.context() as patch:
        patch.setattr(owner_commands, "_touch", no_room)
        site.call_sweep()
    site.call_sweep()
    assert (site.names(), len(site.events("honoured"))) == (["pyxis_dev"], 1)


@pytest.mark.parametrize("prepared", ["ln -s {canary} {name}", "mkdir -m 777 {name}", "mkfifo {name}"])
def test_a_name_that_another_user_has_taken_is_passed_over(site, top, canary, command, prepared):
    for name in (0, BEN.uid):
        run("sh", "-c", prepared.format(canary=canary, name=name), user=ANA, cwd=top)
    site.container("pyxis_dev", BEN, idle_days=9)
    command("keep", "dev", "--nodes=n1", user=BEN)
    site.sweep()
    site.sweep()
    assert containers(command, user=BEN) == containers(command, user=None) == {"n1": ["pyxis_dev"]}
    assert sorted(path.stat().st_uid for path in top.glob("*.*")) == [0, BEN.uid]
    assert [os.lstat(top / name).st_uid for name in ("0", str(BEN.uid))] == [ANA.uid] * 2
    assert not list(top.glob("0/n1"))


def test_a_link_in_a_users_own_part_gets_only_that_users_rights(site, top):
    site.container("pyxis_dev")
    run("sh", "-c", f"mkdir -m 700 {ANA.uid}; ln -s {site.images} {ANA.uid}/n1", user=ANA, cwd=top)
    before = snapshot(site.images)
    site.sweep()
    assert snapshot(site.images) == before and "permission denied" in site.reasons("failed")


def test_root_needs_no_rights_of_its_own_there(site, top, monkeypatch):
    enter = reports.enter_own_part

    def squashed(*arguments, **more):
        if os.geteuid() == 0:
            ctypes.CDLL(None).setfsuid(NOBODY)
        return enter(*arguments, **more)

    monkeypatch.setattr(reports, "enter_own_part", squashed)
    site.container("pyxis_dev")
    assert (call_publish(site), call_publish(site)) == (None, None)
    assert {path.name: path.stat().st_uid for path in top.iterdir()} == {"0": NOBODY, str(ANA.uid): ANA.uid}
    assert "pyxis_dev" in reported.texts(str(top), reports.STATUS, None)["n1"]


@pytest.mark.parametrize(
    ("spoil", "cause"), [("chmod 777", "replace each other's"), ("rmdir", "no such file")]
)
def test_a_sweep_that_can_leave_no_report_says_why_and_still_cleans(site, top, spoil, cause):
    run(*spoil.split(), top)
    site.container("pyxis_9.4294967291")
    assert cause in site.sweep(status=1)["error"] and site.names() == []


def test_a_report_holds_the_end_of_a_long_log(site, top, monkeypatch):
    monkeypatch.setattr(publish, "LOG_BYTES", 1000)
    journal = events.Journal("service")
    journal.state = State(str(site.state))
    for job in (*range(100, 120), 1):
        journal.log(ANA.uid, job, "made", '"job": 110, ', "overlay")
    call_publish(site)
    found = reported.logs(str(top), None, [1, 100, 110, 119])["n1"]
    assert [event["job"] for event in found["events"]] == [119, 1]


def test_a_container_stays_while_its_owner_has_requests_left_for_the_next_sweep(
    site, top, command, monkeypatch
):
    monkeypatch.setattr(reports, "MAX_REQUESTS", 2)
    site.container("pyxis_dev", idle_days=9)
    for name in ("elsewhere", "gone", "dev"):
        command("keep", name, "--nodes=n1")
    for _ in range(3):
        site.call_sweep()
    assert (site.names(), len(site.events("honoured"))) == (["pyxis_dev"], 1)


def test_a_node_that_was_down_for_days_waits_for_the_requests(site, top, command, monkeypatch):
    site.container("pyxis_dev", idle_days=5)
    with monkeypatch.context() as patch:
        patch.setattr(keep_requests, "time", SimpleNamespace(time=lambda: time.time() - 4 * 86400))
        site.call_sweep()
    age(site.data() / "pyxis_dev/.lock", 9)
    command("keep", "dev", "--nodes=n1")
    away = top.rename(site.root / "not-mounted-yet")
    site.call_sweep()
    away.rename(top)
    site.call_sweep()
    assert (site.names(), len(site.events("honoured"))) == (["pyxis_dev"], 1)
