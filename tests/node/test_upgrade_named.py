"""An upgrade under running jobs, from the release whose named containers were links into the store."""

import json
import os
import sys

import pytest

from enroot_lifecycle.state.records import KEPT
from harness.release import Release, checked_out
from harness.site import run, snapshot
from lab.users import ANA, BEN

RELEASE, JOB, NAME = "4e156c7", 9001, "pyxis_dev"
# What the service of that release does for a step that names a container.
MAKE_NAMED = """
import os, sys
from enroot_lifecycle.config.file import load
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.provision.container import Order, provide
from enroot_lifecycle.state import records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.source import opened_as

cluster, image, path, uid, gid = sys.argv[1:]
node, account = Node(load(cluster).settings, Journal("service")), Account(uid=int(uid), gid=int(gid))
[record] = records.read(node.state, account.uid)
order = Order(account=account, record=record, name=os.path.basename(path), owner="name")
with opened_as(account, image, Deadline(60)) as opened:
    provide(node, order, opened, lambda target: os.symlink(target, path), Deadline(60))
os.lchown(path, account.uid, account.gid)
"""


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return checked_out(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture
def released(site, source, image):
    """Makes a named container with writes and a keep, in a job that is still live."""

    def make():
        site.configure(cleanup={"idle_after": "0s"})
        old, path = Release(site, source), site.data() / NAME
        old.prolog(JOB, ANA, f"enroot:main={image}")
        run(
            sys.executable, "-c", MAKE_NAMED, site.cluster, image, path, ANA.uid, ANA.gid, env=old.environment
        )
        run("sh", "-ec", "echo mine >>etc/release; rm bin/ls; mv home moved", user=ANA, cwd=path)
        old.cli("keep", "--user", "ana", "dev")
        [entry] = site.store(kind="image.")
        while not json.loads((entry / "meta.json").read_text())["synced"]:
            os.sched_yield()
        return old, path

    return make


def files_of(path):
    return [line for line in snapshot(path, times=False) if KEPT not in line]


def in_the_store(site):
    return [point for point in site.mounts() if point.startswith(f"{site.store_place()}/")]


def sweep(site, *jobs):
    site.call_sweep(lambda _: dict.fromkeys(jobs, ANA.uid))


@pytest.mark.parametrize("reboot", [False, True])
def test_a_link_becomes_a_directory_with_its_writes_and_its_keep(site, released, image, reboot):
    _, path = released()
    before = files_of(path)
    image.unlink()
    site.reboot() if reboot else site.call("epilog", JOB)
    for _ in range(2):
        sweep(site)
        assert (os.path.ismount(path), site.names(), files_of(path)) == (True, [NAME], before)
        assert in_the_store(site) == []
    assert site.store_path() != site.store_place()
    site.cli("keep", "--undo", "--user", "ana", "dev")
    sweep(site)
    assert site.leftovers() == []


def test_a_job_that_uses_it_is_not_disturbed(site, released, image):
    _, path = released()
    before, resolved, jobs_own = files_of(path), path.resolve(), site.data() / f"pyxis_main_{JOB}"
    site.hold(f"cd {path}; exec sh", ANA)
    sweep(site, JOB)
    assert os.path.ismount(path) and files_of(resolved) == files_of(path) == before
    run("sh", "-c", "echo later >note", user=ANA, cwd=resolved)
    assert (path / "note").read_text() == "later\n"
    # The entry's files are the earlier builder's.
    site.call("prolog", 9002, BEN, f"enroot:main={image}")
    run("sh", "-c", "echo x >>etc/release", user=BEN, cwd=site.data(BEN) / "pyxis_main_9002")
    assert site.reasons("made", BEN).endswith(", in the store") and (jobs_own / "etc/release").exists()
    site.call("epilog", JOB)
    sweep(site)
    assert (site.names(), in_the_store(site), (path / "note").exists()) == ([NAME], [], True)


def test_a_link_that_was_copied_outlives_the_removal_of_the_first(site, released):
    _, path = released()
    before, copy = files_of(path), site.data() / "pyxis_copy"
    run("cp", "-a", path, copy, user=ANA)
    site.configure(cleanup={"named": "keep"})
    site.call("epilog", JOB)
    sweep(site)
    site.cli("remove", "--user", "ana", "dev")
    sweep(site)
    assert (site.names(), os.path.ismount(copy), files_of(copy)) == ([copy.name], True, before)


def test_where_a_mount_would_do_harm_it_becomes_a_plain_directory(site, released):
    site.add_shm()
    site.configure(paths={"data": "/dev/shm/enroot/$UID"})
    _, path = released()
    before = files_of(path)
    site.call("epilog", JOB)
    for _ in range(2):
        site.sweep()
        assert (path.is_symlink(), files_of(path), site.overlays()) == (False, before, [])
    run("unshare", "-Urm", "mount", "--bind", "/dev/shm", "/mnt", user=BEN)


def test_the_earlier_release_leaves_a_converted_container_alone(site, released):
    old, path = released()
    before = files_of(path)
    site.call("epilog", JOB)
    sweep(site)
    old.sweep()
    assert files_of(path) == before
