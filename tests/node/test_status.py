"""`status`."""

import json
import re
import shlex
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from enroot_lifecycle.setup import manifest, versions
from harness.service import Service
from harness.site import run, snapshot
from lab.users import ANA, BEN


@pytest.fixture
def busy_node(site, image):
    site.configure(paths={"store": site.add_ram("ram") / "store"})
    site.prolog(7, comment=f"enroot:main={image}")
    run("fallocate", "-l", "3M", site.data() / "pyxis_main_7/written", user=ANA)
    site.container("pyxis_mine", BEN, idle_days=2, megabytes=5)
    site.container("pyxis_old", BEN, idle_days=9)


def test_each_thing_has_its_owner_job_kind_size_and_fate(site, busy_node):
    before = snapshot(site.disk), snapshot(site.state)
    status = json.loads(site.cli("status", "--json").stdout)
    rows = [
        (i["owner"], i["job"], i["kind"], i["scope"], i["bytes"] >> 20, i["goes"]) for i in status["items"]
    ]
    assert rows == [
        ("ana", 7, "container", "job", 3, False),
        ("ana", None, "image", None, 1, False),
        ("ben", None, "container", "named", 5, False),
        ("ben", None, "container", "named", 0, True),
    ]
    assert [item["reason"] for item in status["items"][:3]] == [
        "made for job 7, which is live",
        "job 7 uses it",
        "unused for 2d; goes after 7d",
    ]
    assert round(status["items"][2]["due"] - status["items"][2]["last_use"]) == 7 * 86400
    totals = {(disk["mount"], disk["ram"], disk["held_bytes"] >> 20) for disk in status["filesystems"]}
    assert totals == {(str(site.disk), False, 5), (str(site.root / "ram"), True, status["ram_bytes"] >> 20)}
    assert status["ram_bytes"] >> 20 == 4
    assert (site.squeue_calls(), snapshot(site.disk), snapshot(site.state)) == (0, *before)


def test_the_table_and_the_one_line_summary(site, busy_node):
    table = site.cli("status").stdout
    assert "tmpfs (RAM)" in table and "if Slurm agrees: unused for 9d" in table
    [summary] = site.cli("status", "--summary").stdout.splitlines()
    held = r"held [.0-9]+ MiB, in RAM [.0-9]+ MiB"
    assert re.fullmatch(
        rf"containers 3, images 1, {held}, to go 1, fullest disk \d%, last good sweep never", summary
    )


def test_the_table_says_when_each_container_goes(site, busy_node):
    rows = {
        row[3]: row[6]
        for line in site.cli("status").stdout.splitlines()[1:5]
        if (row := re.split("  +", line))
    }
    assert (rows["pyxis_main_7"], rows["pyxis_old"]) == ("after job 7", "next sweep")
    assert (
        abs(time.mktime(time.strptime(rows["pyxis_mine"], "%Y-%m-%d %H:%M")) - time.time() - 5 * 86400) < 4000
    )


def test_observe_mode_counts_what_enforce_would_free(site, busy_node):
    site.configure(cleanup={"mode": "observe", "idle_after": "1d"})
    enforce = json.loads(site.cli("status", "--json").stdout)["enforce"]
    assert (enforce["count"], enforce["bytes"] >> 20) == (2, 5)
    table = site.cli("status").stdout
    assert "to go 0 in observe mode (enforce would remove 2 and free 5 MiB)" in table
    assert table.count("under enforce") == 2


@pytest.mark.parametrize(("user", "kinds"), [(ANA, ["container", "image"]), (BEN, ["container"] * 2)])
def test_users_see_their_own(site, busy_node, product, user, kinds):
    command = [product / "enroot-lifecycle", "status", "--cluster", site.cluster]
    everyones = json.loads(run(*command, "--json").stdout)["items"]
    own = json.loads(run(*command, "--json", user=user).stdout)["items"]
    assert [item["kind"] for item in own] == kinds
    assert [(i["path"], i["reason"]) for i in own] == [
        (i["path"], i["reason"]) for i in everyones if i["uid"] == user.uid
    ]
    assert user.name in run(*command, user=user).stdout


def test_only_root_sweeps(site, busy_node, product):
    result = run(product / "enroot-lifecycle", "sweep", "--cluster", site.cluster, user=ANA, check=False)
    assert (result.returncode, result.stderr.splitlines()[0]) == (1, "enroot-lifecycle: only root can sweep")


def test_a_dry_run_counts_observe_and_enforce_in_the_same_way(site, image):
    site.configure(cleanup={"mode": "observe"})
    site.call("prolog", 7, comment=f"enroot:main={image}")
    site.reboot()
    total = site.cli("sweep", "--dry-run", "--node", "n1").stdout.splitlines()[-1]
    found = re.fullmatch(r"enforce would remove (\d+) and .*, a sweep removes (\d+)(.*)", total)
    assert (found[2], found[3]) == (found[1], "; old records and logs, which go in either mode: 1"), total


def test_a_full_disk_says_who_and_what_fills_it_and_the_commands_free_it(site, command):
    disk = site.add_disk("small", "64M")
    site.configure(paths={"data": f"{disk}/user-$UID"}, cleanup={"named": "keep"})
    site.container("pyxis_9.4294967291", megabytes=8)
    site.container("pyxis_big one", BEN, megabytes=20)
    site.container("pyxis_small", BEN, megabytes=1)
    assert "% full" not in site.cli("status").stdout
    site.container("by-hand", megabytes=4)
    (disk / "other").write_bytes(b"x" * (19 << 20))
    block = site.cli("status").stdout.partition(f"{disk} is ")[2].partition("\n\n")[0].splitlines()
    assert block[1:] == [
        "  by user: ben 21 MiB, ana 12 MiB",
        "  by kind: container 29 MiB, other 4 MiB",
        "  a sweep can free 8 MiB: run `enroot-lifecycle sweep`",
        '  21 MiB stays: cleanup.named is "keep"; set it to "idle"; or'
        " `enroot-lifecycle remove --user ben 'pyxis_big one'` takes the largest",
        "  4 MiB stays: made by hand with enroot; ana can run `enroot remove by-hand` for the largest",
        f"  19 MiB is not enroot's; `du -x -d2 -h {disk}` shows it",
    ]
    own = command("status")
    assert (
        "by user: ana 12 MiB\n" in own and "ben" not in own and re.search(r"40(\.1)? MiB is not yours", own)
    )
    site.configure(cleanup={"min_age": "10m"})
    printed = site.cli("status").stdout
    assert "a sweep can free nothing" in printed and "8 MiB stays: younger than cleanup.min_age" in printed
    site.cli(*shlex.split(block[4].split("`")[1])[1:])
    assert "% full" not in site.cli("status").stdout


def test_a_disk_that_is_short_of_inodes_is_summed_in_those(site):
    disk = site.add_disk("small", "64M", "-N", "128")
    site.configure(paths={"data": f"{disk}/user-$UID"}, cleanup={"named": "keep"})
    many = site.container("pyxis_many")
    site.container("pyxis_large", BEN, megabytes=9)
    for number in range(96):
        (many / str(number)).touch()
    printed = site.cli("status").stdout
    assert "by user: ana 100 inodes, ben 4 inodes" in printed and "--user ana pyxis_many`" in printed


def test_a_node_whose_parts_run_different_releases_says_so(site, product, tmp_path):
    ours = version("enroot-lifecycle")
    (older := tmp_path / "enroot_lifecycle-0.0.1.dist-info").mkdir()
    (older / "METADATA").write_text("Name: enroot-lifecycle\nVersion: 0.0.1\n")
    hook = site.hook_path("prolog").read_text()
    assert versions.of_hook(hook) == ours
    (moved := site.root / "50-enroot-lifecycle").write_text(
        re.sub("(?m)^packages=.*", f"packages={tmp_path}", hook)
    )
    with closing(Service(site, product)) as service:
        Path(manifest.PATH).write_bytes(manifest.Manifest(files={str(moved): ""}).content().data)
        service.start(**{"worker.RELEASE": '"0.0.2"'})
        site.configure(sweep={"metrics_file": site.root / "metrics.prom"})
        assert f"version {ours} (hooks 0.0.1, service 0.0.2), mode" in site.cli("status").stdout
        site.sweep()
    assert '_part_info{part="hooks",version="0.0.1"} 1' in (site.root / "metrics.prom").read_text()
    found = json.loads(site.cli("status", "--json").stdout)
    assert found["versions"] == {"command": ours, "hooks": "0.0.1", "service": None}
