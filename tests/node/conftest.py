import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from enroot_lifecycle.doctor.facts import gather
from enroot_lifecycle.linux.mounts import MountTable
from harness import commands
from harness.controller import Controller
from harness.layers import LocalRegistry
from harness.node_image import ENROOT, PLUGIN, PLUGSTACK, NodeImage
from harness.product import CHECKOUT
from harness.service import Service
from harness.site import PATH, Site, run, snapshot
from harness.steps import Steps
from lab import linux, sandbox
from lab.images import busybox_tree, squash
from lab.syslog import Syslog
from lab.users import ANA


class QuickSite(Site):
    """Not for the benchmarks, where a command's start counts."""

    def cli(self, *arguments, check=True):
        result = commands.run(*arguments, "--cluster", self.cluster, env={"PATH": PATH}, cwd="/")
        assert not (check and result.returncode), result
        return result


@pytest.fixture(scope="session", autouse=True)
def private_machine(tmp_path_factory):
    os.umask(0o022)
    sandbox.enter(tmp_path_factory.mktemp("sandbox"))


@pytest.fixture(autouse=True)
def private_tmp(controller, tmp_path_factory):
    """A sweep looks into /tmp, where it would find, and remove, what another test's users have."""
    with sandbox.own_tmp(tmp_path_factory.getbasetemp(), CHECKOUT, sys.prefix, sys.base_prefix):
        yield


@pytest.fixture(scope="session")
def controller(private_machine):
    with Controller() as running:
        yield running


@pytest.fixture
def slurm(controller):
    yield controller
    controller.end_all()


@pytest.fixture
def syslog():
    with closing(Syslog("/dev/log")) as listening:
        yield listening


@pytest.fixture
def site(controller):
    with closing(QuickSite(controller.squeue)) as made:
        yield made
        bugs = [
            line
            for log in made.state.glob("users/*/events*")
            for line in log.open()
            if "internal error" in line
        ]
        assert not bugs


@pytest.fixture
def look(site, tmp_path):
    """Gives the site as `doctor` would see it, if enroot.conf and plugstack.conf matched it."""
    files = NodeImage(tmp_path / "image")

    def facts(more_plugins=""):
        paths = site.sections["paths"]
        keys = [key for key in ("runtime", "cache", "data", "temp") if key in paths]
        files.write(ENROOT, "".join(f"ENROOT_{key.upper()}_PATH {paths[key]}\n" for key in keys))
        files.write(
            PLUGSTACK, f"required {PLUGIN} runtime_path={site.settings.pyxis.runtime_path}\n{more_plugins}"
        )
        found = gather(files.root, str(site.cluster))
        return replace(found, mounts=MountTable(), site=replace(found.site, root=Path("/")))

    return facts


@pytest.fixture
def command(site, product):
    """The installed program, for a user. It gives all that was printed."""

    def call(*arguments, user=ANA, status=0, **variables):
        default = os.path.exists("/etc/enroot-lifecycle/cluster.toml")
        line = [product / "enroot-lifecycle", *arguments, *([] if default else ["--cluster", site.cluster])]
        result = run(*line, user=user, check=False, env={"PATH": PATH, **variables})
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return call


@pytest.fixture
def registry(site):
    return LocalRegistry(site)


@pytest.fixture
def steps(site, product):
    with closing(Service(site, product)) as service:
        service.start()
        yield Steps(site, service)


@pytest.fixture
def hung(site):
    """A file system whose server never answers."""
    (point := site.root / "hung").mkdir()
    server = os.open("/dev/fuse", os.O_RDWR)
    linux.mount("hung", point, "fuse", f"fd={server},rootmode=40000,user_id=0,group_id=0,allow_other")
    yield point
    os.close(server)


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory):
    tree = busybox_tree(tmp_path_factory.mktemp("image") / "tree")
    (tree / "etc/release").write_text("one\n")
    os.link(tree / "etc/release", tree / "etc/release-twin")
    return tree


@pytest.fixture
def image(site, rootfs):
    return squash(rootfs, site.images / "image.sqsh", "-noI", "-noD", "-noF")


@pytest.fixture
def canary(site):
    """A tree of the user's, outside all that we may touch. It must come out of the test unchanged."""
    tree = site.disk / "canary"
    (tree / "pyxis_7.0/locked").mkdir(parents=True)
    (tree / "file").write_text("precious")
    (tree / "file").chmod(0o400)
    (tree / "pyxis_7.0/locked").chmod(0o500)
    run("chown", "-R", f"{ANA.uid}:{ANA.gid}", tree)
    before = snapshot(tree, times=False)
    yield tree
    assert snapshot(tree, times=False) == before
