"""Idle entries are a cache: they give way to whatever needs their room, and to nothing else."""

import os
import time
from contextlib import ExitStack, closing

import pytest

from enroot_lifecycle.cleanup import disk_watch
from enroot_lifecycle.images.room import NoRoom
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.claims import SpaceClaim
from harness.payloads import random_image
from harness.service import Service, until
from harness.site import run
from lab.images import squash
from lab.users import ANA, BEN

JOB = 77


def entries(site):
    return sorted(site.store_path().glob("v2/images/image.*"))


def is_watched(site):
    return State(str(site.state)).is_locked(disk_watch.LOCK)


@pytest.fixture
def disk(site):
    disk = site.add_ram("small", "size=42M,nr_inodes=2000")
    site.configure(paths={"data": f"{disk}/$UID"}, store={"budget": "100%"}, cleanup={"min_age": "1h"})
    return disk


def start_job(site, product, request, service):
    """With an idle entry of 18 MiB and 500 files, and the service in that state."""
    running = request.getfixturevalue("service")
    site.cli("warm", random_image(site, "idle", 18, files=500))
    if service != "never started":
        running.start()
    site.prolog(JOB)
    until(lambda: is_watched(site), "the disk watch")
    if service == "killed":
        running.kill()
    return running


@pytest.fixture
def service(site, product, disk):
    with closing(Service(site, product)) as service:
        yield service


@pytest.mark.parametrize(
    ("state", "writing"),
    [
        ("up", "head -c 21M /dev/zero >file"),
        ("up", "touch $(seq 1350)"),
        ("never started", "head -c 21M /dev/zero >file"),
        ("killed", "head -c 21M /dev/zero >file"),
    ],
)
def test_an_idle_entry_goes_as_a_job_fills_the_disk(site, product, request, state, writing):
    start_job(site, product, request, state)
    run("sh", "-ec", "head -c 1M /dev/zero >first", user=ANA, cwd=site.data())
    assert entries(site)
    run("sh", "-ec", writing, user=ANA, cwd=site.data())
    until(lambda: not is_watched(site), "the watch to end, with nothing left to give")
    run("sh", "-ec", "head -c 15M /dev/zero >more", user=ANA, cwd=site.data())
    assert (entries(site), site.squeue_calls()) == ([], 0)


def test_the_service_has_an_entry_watched_that_falls_idle_in_mid_job(site, service):
    service.start()
    site.prolog(JOB)
    service.wrapper(JOB, "create", "--name", "pyxis_77.0", random_image(site, "image", 1))
    # One may have started between the entry and its overlay.
    until(lambda: not is_watched(site), "no watch of an entry in use")
    service.wrapper(JOB, "remove", "-f", "pyxis_77.0")
    until(lambda: is_watched(site), "the disk watch")
    site.epilog(JOB)
    until(lambda: not is_watched(site), "the watch to end with the last job")
    assert entries(site)


def test_without_the_service_an_epilog_has_the_entry_watched_that_it_leaves_idle(site, disk):
    site.prolog(JOB)
    site.prolog(1, BEN, f"enroot:main={random_image(site, 'image', 1)}")
    assert not is_watched(site)
    site.epilog(1, BEN)
    until(lambda: is_watched(site), "the disk watch")


@pytest.mark.pyxis
@pytest.mark.parametrize(
    ("state", "megabytes", "overlay"), [("up", 36, True), ("up", 41, False), ("never started", 41, False)]
)
def test_a_step_runs_if_its_image_fits_but_for_an_idle_entry(
    site, product, request, state, megabytes, overlay
):
    service = start_job(site, product, request, state)
    service.wrapper(JOB, "create", "--name", "pyxis_77.0", random_image(site, "wanted", 0, filler=megabytes))
    container = site.data() / "pyxis_77.0"
    assert ((container / "filler").stat().st_size, container.is_symlink()) == (megabytes << 20, overlay)


def test_min_age_does_not_hold_an_idle_entry_against_a_sweep_that_needs_its_room(site, disk):
    site.cli("warm", random_image(site, "idle", 18))
    run("fallocate", "-l", "19M", disk / "filler")
    assert [removed["kind"] for removed in site.sweep()["removed"]] == ["image"]


@pytest.mark.parametrize("strategy", ["overlay", "extract"])
@pytest.mark.parametrize("links", [3, 1900])
def test_a_listing_that_claims_more_than_the_image_holds_costs_nobody_an_entry(site, disk, strategy, links):
    site.cli("warm", random_image(site, "bens", 18), "--user", "ben")
    [bens] = entries(site)
    (tree := site.root / "linked").mkdir()
    (tree / "payload").write_bytes(os.urandom(8 << 20))
    run("truncate", "-s", "1G", tree / "holes")
    # tmpfs counts each name as an inode.
    run("mount", "-o", "remount,nr_inodes=10000", disk)
    for number in range(links):
        os.link(tree / "payload", tree / str(number))
    site.configure(precreate={"strategy": strategy})
    site.prolog(1, ANA, f"enroot:main={squash(tree, site.images / 'linked', '-noD')}")
    assert (site.names(), bens.exists()) == (["pyxis_main_1"], True)


def test_of_two_unpackings_that_fill_the_disk_the_later_gives_up_and_the_earlier_waits(
    site, disk, monkeypatch
):
    node = Node(site.settings, Journal("service"))
    with SpaceClaim(node, ANA.uid, "earlier", str(disk), Deadline(60)) as earlier, ExitStack() as going:
        later = going.enter_context(SpaceClaim(node, BEN.uid, "later", str(disk), Deadline(60)))
        run("fallocate", "-l", "41M", disk / "theirs")
        going.callback((disk / "theirs").unlink)
        with pytest.raises(NoRoom, match="later would fill the disk"):
            later.make(Amount())
        monkeypatch.setattr(time, "sleep", lambda _: going.close())
        earlier.make(Amount())
        assert not (disk / "theirs").exists()


# Locks


def test_an_eviction_holds_up_no_other_unpacking(site, disk):
    site.cli("warm", random_image(site, "idle", 18))
    run("fallocate", "-l", "23M", disk / "filler")
    evicting = site.trace("prolog", 1, ANA, f"enroot:main={random_image(site, 'one', 1)}")
    evicting.run_to("Popen", "'rm'")
    (disk / "filler").unlink()
    site.prolog(2, BEN, f"enroot:main={random_image(site, 'two', 1)}")
    evicting.finish()
    assert (site.names(), site.names(BEN)) == (["pyxis_main_1"], ["pyxis_main_2"])


def test_the_remains_of_a_failed_unpacking_are_deleted_outside_the_images_lock(site, disk, image):
    failing = site.trace("prolog", 1, ANA, f"enroot:main={image}").run_to("Popen", "-dest")
    run("fallocate", "-l", "41M", disk / "filler")
    while "'rm'" not in (step := failing.step()) or "trash" not in step:
        pass
    (disk / "filler").unlink()
    site.prolog(2, BEN, f"enroot:main={image}")
    failing.finish()
    assert (site.names(), site.names(BEN)) == ([], ["pyxis_main_2"])


def test_an_epilog_does_not_wait_for_anothers_deleting_which_takes_its_trash_too(site):
    site.configure(cleanup={"epilog_timeout": "1h"})
    for job in (1, 2):
        site.prolog(job)
        site.container(f"pyxis_{job}.0")
    deleting = site.trace("epilog", 1).run_to("Popen", "'rm'")
    site.epilog(2)
    assert len(site.names()) == 2
    deleting.finish()
    assert site.leftovers() == []
