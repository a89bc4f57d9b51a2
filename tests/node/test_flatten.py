"""Named overlays become plain directories."""

import os
import signal

import pytest

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import NAME
from enroot_lifecycle.provision import driver, flatten
from enroot_lifecycle.state import records
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node
from enroot_lifecycle.store.backend import Order
from enroot_lifecycle.store.keys import opened_as
from harness.site import run, snapshot
from lab.users import ANA, BEN

WRITES = """
echo two >etc/release; rm bin/ls; mv etc moved; ln -s /nowhere dangling; mkfifo pipe
truncate -s 1G sparse; echo x >>sparse; echo x >a; ln a b; chmod 4711 a
"""


@pytest.fixture
def container(site, image):
    site.configure(cleanup={"named": "keep"})
    site.prolog(7)
    node, path = Node(site.settings, Journal("test")), site.data() / "pyxis_mine"
    account, [record] = Account(uid=ANA.uid, gid=ANA.gid, name=ANA.name), records.read(node.state, ANA.uid)
    order = Order(account=account, record=record, name=path.name, owner=NAME)
    with opened_as(account, str(image), Deadline(60)) as opened:
        driver.make(node, order, opened, lambda _: None, Deadline(60), "step")
    # No epilog: `uninstall` has removed the hooks, so the record stays live.
    shell(path, WRITES)
    os.setxattr(path / "a", "user.note", b"kept")
    return path


def shell(directory, script):
    run("sh", "-ec", script, cwd=directory, user=ANA)


def flatten_all(site, ask=lambda _: {8: BEN.uid}, dry_run=False):
    found = flatten.flatten_all(Node(site.settings, Journal("uninstall")), ask, dry_run)
    return {os.path.basename(path): failure and failure.message for path, failure in found}


def assert_plain(site, container, before, others=()):
    assert (container.is_mount(), snapshot(container, times=False)) == (False, before)
    assert (site.names(), site.mounts(), site.store(kind="overlay")) == ([container.name, *others], [], [])


@pytest.mark.parametrize("reboot", [False, True])
@pytest.mark.parametrize(
    "more", ["chgrp vision sparse", "mkdir shut; echo x >shut/file; chmod 0 shut/file shut; chmod 555 ."]
)
def test_nothing_is_lost(site, image, container, more, reboot):
    shell(container, more)
    before = snapshot(container, times=False)
    image.unlink()
    if reboot:
        site.reboot()
    assert flatten_all(site) == {"pyxis_mine": None}
    assert_plain(site, container, before)
    assert os.getxattr(container / "b", "user.note") == b"kept"
    assert (container / "sparse").stat().st_blocks < 100
    assert flatten_all(site) == {}


def test_other_names_go_on_sharing_the_files(site, container):
    target = f"{site.overlays()[0]}/{container.relative_to(site.disk)}"
    shell(site.data(), f"ln -s {target} pyxis_twin; ln -s {target}/moved pyxis_part")
    before = snapshot(container, times=False)
    assert set(flatten_all(site).values()) == {None}
    assert_plain(site, container, before, ["pyxis_part", "pyxis_twin"])
    assert (site.data() / "pyxis_twin").samefile(container)
    assert (site.data() / "pyxis_part").samefile(container / "moved")


def test_what_enroot_remove_leaves_goes(site, container):
    run("rm", "-r", container, user=ANA, check=False)
    flatten_all(site)
    assert (site.names(), site.mounts()) == ([], [])


def no_answer(_):
    raise Failure("squeue failed")


@pytest.mark.parametrize(
    "obstacle", ["job 9 is live", "squeue failed", "uses it", "would fill the disk", "cp failed", "a mount"]
)
def test_it_stays_whole_while_something_is_in_the_way(site, container, obstacle):
    ask = {"job 9 is live": lambda _: {9: ANA.uid}, "squeue failed": no_answer}.get(obstacle, lambda _: {})
    if obstacle == "uses it":
        site.hold(f"cd {container}/bin; exec sh", ANA)
    elif obstacle == "would fill the disk":
        run("fallocate", "-l", os.statvfs(site.disk).f_bavail * 4096 - (8 << 20), site.disk / "ballast")
    elif obstacle == "cp failed":
        (container / "roots").touch(0o600)
    elif obstacle == "a mount":
        run("mount", "-t", "tmpfs", "tmpfs", container / "moved")
    before = snapshot(container, times=False)
    assert obstacle in flatten_all(site, ask)["pyxis_mine"].replace("unshare", "cp")
    assert (container.is_mount(), snapshot(container, times=False)) == (True, before)
    assert site.names() == ["pyxis_mine"]


def test_a_job_that_comes_and_goes_during_the_copy_keeps_its_write(site, container):
    def ask(_):
        if len(site.names()) == 2:
            shell(container, "echo y >a")
        return {}

    assert flatten_all(site, ask) == {"pyxis_mine": "it changed while it was copied"}
    assert flatten_all(site) == {"pyxis_mine": None}
    assert (container / "b").read_text() == "y\n"


def test_a_dry_run_changes_nothing(site, container):
    before = snapshot(site.data())
    assert flatten_all(site, dry_run=True) == {"pyxis_mine": None}
    assert snapshot(site.data()) == before


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_kill_after_any_step_loses_nothing(site, container, steps):
    before, real, left = snapshot(container, times=False), flatten.as_user, iter(range(steps - 1))

    def counted(*arguments, **options):
        real(*arguments, **options)
        if next(left, None) is None:
            signal.raise_signal(signal.SIGKILL)

    if not (child := os.fork()):
        try:
            flatten.as_user = counted
            flatten_all(site)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert snapshot(container, times=False) == before
    assert not any(flatten_all(site).values())
    assert_plain(site, container, before)
