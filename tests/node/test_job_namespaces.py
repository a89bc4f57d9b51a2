"""Jobs with a mount namespace of their own, made and held as Slurm's job_container/tmpfs does it."""

from contextlib import closing

import pytest

from harness.service import Service
from harness.site import run
from lab import linux
from lab.users import ANA, BEN


class Namespace:
    def __init__(self, site, job, propagation="private", holder=".ns"):
        self.holder = site.root / f"jobs/{job}/{holder}"
        linux.mount_tmpfs(directory := site.root / f"jobs/{job}")
        run("mount", "--make-private", directory)
        self.holder.parent.mkdir(exist_ok=True)
        self.holder.touch()
        run("unshare", f"--mount={self.holder}", f"--propagation={propagation}", "true")

    def run(self, *command):
        return run("nsenter", f"--mount={self.holder}", *command, check=False).stdout

    def overlays(self):
        return self.run("findmnt", "-rno", "TARGET", "--source", "enroot-lifecycle").split()


@pytest.fixture(autouse=True)
def base_path(site):
    (site.root / "jobs").mkdir()


@pytest.mark.parametrize(
    ("propagation", "holder"), [("private", ".ns"), ("private", ".ns/mnt"), ("slave", ".ns")]
)
def test_a_job_sees_its_request_once_and_keeps_nothing(site, image, propagation, holder):
    """Shared=true gives the slave."""
    namespace = Namespace(site, 7, propagation, holder)
    site.prolog(7, comment=f"enroot:main={image}")
    assert namespace.run("cat", site.data() / "pyxis_main_7/etc/release") == "one\n"
    assert len(namespace.overlays()) == 1
    site.epilog(7)
    assert namespace.overlays() + site.leftovers() == []


def test_a_named_container_reaches_each_job_of_its_user_also_after_a_boot(site, product, image):
    def start_jobs(*jobs):
        namespaces = [Namespace(site, job) for job, _ in jobs]
        for job, user in jobs:
            site.call("prolog", job, user)
        return namespaces

    release = site.data() / "pyxis_dev/etc/release"
    with closing(Service(site, product)) as service:
        service.start()
        namespaces = start_jobs((7, ANA), (8, ANA), (9, BEN))
        service.wrapper(7, "create", "--name", "pyxis_dev", image)
        assert [namespace.run("cat", release) for namespace in namespaces] == ["one\n", "one\n", ""]
    for job in (7, 8, 9):
        linux.detach(site.root / f"jobs/{job}")
    site.reboot()
    [namespace] = start_jobs((10, ANA))
    assert namespace.run("cat", release) == "one\n"


def test_nothing_is_mounted_where_the_job_has_its_own_directory_in_the_data_paths_place(site, product, image):
    with closing(Service(site, product)) as service:
        service.start()
        site.call("prolog", 7)
        service.wrapper(7, "create", "--name", "pyxis_dev", image)
    site.reboot()
    namespace, container = Namespace(site, 8), site.data() / "pyxis_dev"
    namespace.run("mount", "-t", "tmpfs", "-o", "mode=755", "private", site.data())
    assert namespace.run("mkdir", "-v", container)
    site.call("prolog", 8)
    assert container.is_mount(), site.events("failed")
    assert namespace.overlays() == site.overlays()


@pytest.mark.pyxis
def test_a_job_with_a_data_directory_of_its_own_unpacks_a_named_container_there(site, product, image):
    namespace = Namespace(site, 7)
    with closing(Service(site, product)) as service:
        service.start()
        site.call("prolog", 7)
        namespace.run("mount", "-t", "tmpfs", "-o", f"uid={ANA.uid}", "private", site.data())
        as_ana = [
            "setpriv",
            f"--reuid={ANA.uid}",
            f"--regid={ANA.gid}",
            "--clear-groups",
            "env",
            "SLURM_JOB_ID=7",
            *(f"ENROOT_{key.upper()}_PATH={site.path(key)}" for key in ("runtime", "cache", "data")),
        ]
        namespace.run(
            *as_ana, "HOME=/nonexistent", service.wrapper_path, "create", "--name", "pyxis_dev", image
        )
        service.settle()
    assert namespace.run("cat", site.data() / "pyxis_dev/etc/release") == "one\n"
    assert (site.names(), site.overlays()) == ([], [])
