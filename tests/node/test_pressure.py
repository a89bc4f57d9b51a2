"""A disk that is nearly full, or quite full."""

import os

import pytest

from harness.site import age, run
from lab.images import squash
from lab.users import ANA, BEN


@pytest.fixture
def small(site):
    disk = site.add_ram("small", "size=100M,nr_inodes=1000")
    site.configure(
        paths={"data": f"{disk}/data/$UID", "cache": f"{disk}/cache/$UID"},
        store={"budget": "100%"},
        cleanup={"layers_budget": "100%"},
    )
    return disk


def fill(disk, megabytes):
    used = os.statvfs(disk).f_blocks - os.statvfs(disk).f_bfree
    run("fallocate", "-l", (megabytes << 20) - used * 4096, disk / "filler")


@pytest.fixture
def stocked(site, small):
    """Things of 4 MiB each: a store entry, a layer, two named containers, and two that must stay."""
    (tree := site.root / "tree").mkdir()
    (tree / "payload").write_bytes(b"x" * (4 << 20))
    site.prolog(1, comment=f"enroot:main={squash(tree, site.images / 'image')}")
    site.epilog(1)
    run("fallocate", "-l", "4M", site.path("cache") / ("a" * 64), user=ANA)
    age(site.path("cache") / ("a" * 64), 1)
    for name, days in (("pyxis_newer", 2), ("pyxis_older", 3), ("by-hand", 5), ("pyxis_busy", 4)):
        site.container(name, idle_days=days, megabytes=4)
    site.hold(f"cd {site.data()}/pyxis_busy; exec sh")


@pytest.mark.parametrize(
    ("percent", "going"),
    [
        (84, []),
        (86, ["aaaaaa", "image."]),
        (90, ["aaaaaa", "image.", "pyxis_older"]),
        (95, ["aaaaaa", "image.", "pyxis_newer", "pyxis_older"]),
    ],
)
def test_what_can_be_made_again_goes_first(site, small, stocked, percent, going):
    fill(small, percent)
    for options in (["--dry-run"], []):
        names = [entry["name"] for entry in site.sweep(*options)["removed"]]
        assert sorted(name if name.startswith("pyxis_") else name[:6] for name in names) == going


def test_a_shortfall_is_reported(site, small, stocked):
    fill(small, 99)
    [shortfall] = site.sweep(status=1)["shortfalls"]
    assert (shortfall["mount"], round(shortfall["bytes"] / 2**20)) == (str(small), 3)
    assert site.names() == ["by-hand", "pyxis_busy"]


@pytest.mark.parametrize(
    "cleanup", [{"named": "keep"}, {"mode": "observe"}, {"keep": ["*er"]}, {"min_age": "1h"}]
)
def test_pressure_overrides_no_setting(site, small, stocked, cleanup):
    site.configure(cleanup=cleanup)
    fill(small, 99)
    site.sweep(status=1)
    assert len(site.names()) == 4


def test_a_live_jobs_owner_keeps_their_named_containers(site, slurm, small, stocked):
    site.container("pyxis_bens", BEN, idle_days=1, megabytes=12)
    slurm.allocate(ANA)
    fill(small, 95)
    site.sweep()
    assert (len(site.names(ANA)), site.names(BEN)) == (4, [])


def test_inodes_count_too(site, small):
    for name, days in (("pyxis_older", 2), ("pyxis_newer", 1)):
        run("touch", *range(440), cwd=site.container(name, idle_days=days), user=ANA)
    [removed] = site.sweep()["removed"]
    assert (removed["name"], removed["reason"]) == ("pyxis_older", f"{small} is over 85% full in inodes")


def exhaust(disk, what):
    (filler := disk / f"filler-{what}").mkdir()
    if what == "blocks":
        run("dd", "if=/dev/zero", f"of={filler}/zero", "bs=4k", check=False)
        run("sync", "-f", disk)
        for number in range(os.statvfs(disk).f_bavail):
            run("fallocate", "-l", 4096, filler / str(number))
        assert os.statvfs(disk).f_bavail == 0
    else:
        run("touch", *range(os.statvfs(disk).f_ffree), cwd=filler)
        assert os.statvfs(disk).f_ffree == 0


@pytest.fixture
def tiny(site):
    disk = site.add_disk("tiny", "32M", "-N", "1024")
    site.configure(paths={"data": f"{disk}/data/$UID", "state": disk / "state"})
    site.state = disk / "state"
    return disk


@pytest.mark.parametrize("what", ["blocks", "inodes"])
@pytest.mark.parametrize("strategy", ["extract", "overlay"])
@pytest.mark.parametrize("by", ["epilog", "sweep"])
def test_a_disk_with_no_room_at_all_is_still_cleaned(site, tiny, image, what, strategy, by):
    site.configure(precreate={"strategy": strategy})
    site.prolog(9001, comment=f"enroot:main={image}")
    site.container("pyxis_llm_9001")
    # The directory's one block is full, so not even a rename can add a name.
    padding = [f"{number:04}" for number in range(336)]
    run("touch", *padding, cwd=site.data())
    exhaust(tiny, what)
    site.epilog(9001) if by == "epilog" else site.cli("sweep", check=False)
    assert site.leftovers() == padding


@pytest.mark.parametrize("what", ["blocks", "inodes"])
def test_a_job_that_starts_on_a_full_disk_still_counts_as_live(site, tiny, what):
    site.prolog(3)
    site.container("pyxis_worker-3")
    exhaust(tiny, what)
    site.prolog(4)
    site.epilog(3)
    assert site.names() == ["pyxis_worker-3"]
    site.epilog(4)
    assert site.leftovers() == []


def test_trash_that_cannot_be_deleted_is_not_counted_on_twice(site, small):
    stuck = site.container(".enroot-lifecycle-trash.1") / "roots"
    stuck.mkdir()
    run("fallocate", "-l", "20M", stuck / "file")
    site.container("pyxis_idle", BEN, idle_days=1, megabytes=12)
    fill(small, 89)
    assert len(site.sweep(status=1)["shortfalls"]) == 1
    assert (site.sweep(status=1)["shortfalls"], site.names(BEN)) == ([], [])
