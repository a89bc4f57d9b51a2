"""The deb and the rpm, under the real dpkg and rpm, on a node that has no network."""

import os
import re
import shutil
import subprocess
import zipfile
from importlib.metadata import version

import pytest

from enroot_lifecycle.setup import manual
from harness import packages
from harness.manual import section
from harness.packages import HOME, LATER, PYTHON
from harness.product import (
    CHECKOUT,
    PUBLIC_WRAPPER,
    WRAPPER_DIRECTORY,
    finish_job,
    logged,
    once_made,
    start_job,
    toml,
)
from harness.registry import Registry
from lab import installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

pytestmark = pytest.mark.needs("rpmbuild")

THIS = version("enroot-lifecycle")
PROLOG = "/etc/slurm/prolog.d/50-enroot-lifecycle"
IMPORTER = "/usr/libexec/enroot-lifecycle/importer"
REQUEST = "--comment=enroot:main=./image.sqsh"
CONTAINER = "/var/lib/enroot/user-$UID/pyxis_main_$SLURM_JOB_ID"
ADD = {"deb": "dpkg --install", "rpm": "rpm --upgrade --oldpackage --replacepkgs"}
REMOVE = {"deb": "dpkg --remove", "rpm": "rpm --erase"}
# It starts before an upgrade, and imports most of the package after it.
LINGERING = """
import importlib.metadata, os, sys, enroot_lifecycle
print("started", flush=True)
input()
import enroot_lifecycle.cli.install
files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
releases = {os.path.realpath(file).split("/")[5] for file in files if "/enroot-lifecycle/" in file}
print(len(releases), importlib.metadata.version("enroot-lifecycle"))
"""


class Node:
    def __init__(self, lab, kind):
        self.lab, self.kind = lab, kind

    def sh(self, script, works=True, **options):
        result = self.lab.run(["sh", "-ec", f"umask 077; {script}"], "n1", check=False, **options)
        assert (result.returncode == 0) == works, result.stdout + result.stderr
        return result.stdout + result.stderr

    def add(self, version=None, works=True):
        return self.sh(f"{ADD[self.kind]} {packages.copied(self.lab, self.kind, version)}", works)

    def remove(self, works=True):
        return self.sh(f"{REMOVE[self.kind]} enroot-lifecycle", works)

    def install(self, program="enroot-lifecycle", **sections):
        (self.lab.shared / "cluster.toml").write_text(toml(sections))
        return self.sh(f"{program} install --cluster cluster.toml")

    def has(self, path):
        return os.path.lexists(self.lab.path("n1", path))

    def version(self):
        return self.sh("enroot-lifecycle --version", user=ANA).split()[-1]

    def service_version(self):
        return self.sh(
            f"{PYTHON} -c 'from enroot_lifecycle.provision import client; print(client.ping())'"
        ).strip()

    def releases(self):
        return set(os.listdir(self.lab.path("n1", f"{HOME}/releases")))

    def current(self):
        return os.path.basename(os.readlink(self.lab.path("n1", f"{HOME}/venv")))

    def release_of_the_hooks(self):
        return re.search(r"^packages=.*/releases/(.*)/code$", self.sh(f"cat {PROLOG}"), re.M)[1]

    def output_of(self, script, *options):
        job = self.lab.last_job = self.lab.sbatch(f"set -e\n{script}", *options)
        assert self.lab.wait(job) == "COMPLETED", (self.lab.output(job), self.lab.syslog("n1"))
        return self.lab.output(job)

    def makes_containers(self):
        script = once_made(f"if test -x {CONTAINER}/bin/busybox; then echo yes; fi")
        return self.output_of(script, REQUEST) == "yes\n"


@pytest.fixture
def node(request):
    with Lab(nodes=1) as lab:
        packages.prepare(lab)
        node = Node(lab, getattr(request, "param", "deb"))
        if node.kind == "rpm":
            packages.add_python_rpm(lab)
        lab.tree = busybox_tree(lab.shared / "tree")
        squash(lab.tree, lab.shared / "image.sqsh")
        yield node
        lab.wait_idle(timeout=20)
        assert not [line for line in lab.syslog("n1") if "internal error" in line]


both = pytest.mark.parametrize("node", ["deb", "rpm"], indirect=True)


@both
def test_install_upgrade_and_removal_under_a_running_job(node):
    lab, listing = node.lab, "find /etc /run /usr/libexec /usr/local /var/lib -name '*enroot-lifecycle*'"
    node.add()
    assert [path for path in node.sh(listing).split() if not path.startswith("/var/lib/dpkg/")] == []
    assert node.version() == THIS
    assert "uninstall" in node.sh("man enroot-lifecycle", user=ANA)
    for shell in ("bash-completion", "zsh", "fish"):
        node.sh(f"grep _ENROOT_LIFECYCLE_COMPLETE /usr/share/{shell}/*/*enroot-lifecycle*", user=ANA)
    # A user cannot write bytecode, so what is missing would be compiled at every step.
    loading = node.sh(f"{PYTHON} -I -v -m enroot_lifecycle --help", user=ANA)
    loaded = re.findall(rf"^# code object from '?{HOME}/.*\.(pyc?)\b", loading, re.M)
    assert set(loaded) == {"pyc"}

    assert "warning" not in node.install(enroot={"wrapper": True}, precreate={"strategy": "overlay"})
    assert not any(map(node.has, manual.PATHS.values()))
    lab.start_service("n1")
    first = node.current()
    job = start_job(lab, once_made(f"echo kept >{CONTAINER}/written"), REQUEST)
    written = f"cat /var/lib/enroot/user-{ANA.uid}/pyxis_main_{job}/written"
    lingering = lab.popen([PYTHON, "-I", "-c", LINGERING], "n1", ANA, stdin=subprocess.PIPE)
    assert lingering.stdout.readline() == "started\n"

    assert "the prolog and the epilog work on this node" in node.add(LATER)
    assert node.version() == LATER
    assert node.release_of_the_hooks() == node.current() != first
    node.sh(f"{HOME}/setup configure")
    assert lingering.communicate("\n") == (f"1 {THIS}\n", "")
    # With no systemd, nothing has restarted it.
    assert node.service_version() == THIS and node.makes_containers()
    lab.signal_service("n1")
    node.sh(f"{HOME}/setup configure")
    assert node.releases() == {node.current()}
    lab.start_service("n1")
    assert node.service_version() == LATER and node.makes_containers()

    node.remove()
    assert not any(map(node.has, [HOME, PROLOG, "/usr/bin/enroot-lifecycle", f"{WRAPPER_DIRECTORY}/enroot"]))
    assert node.sh(written, user=ANA) == "kept\n"
    finish_job(lab, job)
    assert not node.makes_containers()


@pytest.mark.pyxis
@both
def test_removal_loses_no_named_container_and_fails_no_step(node):
    lab, named = node.lab, "srun --container-name=mine --container-writable"
    image = Registry(lab).push(lab.tree, "app:1")
    node.add()
    node.install(enroot={"wrapper": True}, pyxis={"importer": True})
    lab.configure(plugstack=f"container_scope=global importer={IMPORTER}")
    lab.start_service("n1")
    job = start_job(lab, f"{named} --container-image=./image.sqsh sh -c 'echo kept >/written'")
    assert [event["strategy"] for event in logged(lab, "n1", job, "made")] == ["store"]

    said = node.remove(works=False)
    assert f"the owner's job {job} is live" in said and "the package stays" in said
    assert node.version() == node.service_version() == THIS
    assert node.output_of(f"{named} cat /written") == "kept\n"
    finish_job(lab, job)

    assert "pyxis_mine a plain directory" in node.remove()
    lab.signal_service("n1")
    assert node.has(IMPORTER) and not node.has(HOME) and not node.has(PUBLIC_WRAPPER)
    assert not lab.path("n1", f"/var/lib/enroot/user-{ANA.uid}/pyxis_mine").is_symlink()
    steps = f"{named} cat /written; srun --container-image={image} echo imported"
    assert re.findall("^(kept|imported)$", node.output_of(steps), re.M) == ["kept", "imported"]

    node.add()
    assert not node.has(PROLOG)
    node.sh("enroot-lifecycle uninstall --purge")
    assert not node.has("/var/lib/enroot/.enroot-lifecycle-store")


@pytest.mark.pyxis
def test_a_step_on_an_overlay_outlives_an_upgrade_and_a_removal(node):
    lab, step = node.lab, "srun --container-image=./image.sqsh --container-mounts=$PWD:/shared"
    node.add()
    node.install(enroot={"wrapper": True})
    lab.start_service("n1")
    waiting = "touch /shared/inside; until [ -e /shared/go ]; do sleep 0.1; done; ls /bin/busybox"
    job = lab.sbatch(f"set -e\n{step} sh -c '{waiting}'\n{step} echo next")
    lab.until((lab.shared / "inside").exists, "the step")
    assert [event["strategy"] for event in logged(lab, "n1", job, "made")] == ["store"]
    node.add(LATER)
    assert node.current() in node.sh(f"cat {PUBLIC_WRAPPER}")
    node.remove()
    lab.signal_service("n1")
    (lab.shared / "go").touch()
    assert (lab.wait(job), lab.output(job)) == ("COMPLETED", "/bin/busybox\nnext\n")


@pytest.mark.pyxis
@both
def test_the_package_takes_over_from_the_released_one_under_a_running_job(node):
    lab, named = node.lab, "srun --container-name=mine --container-writable --container-image=./image.sqsh"
    node.sh(f"{ADD[node.kind]} {shutil.copy(packages.released(node.kind, '4e156c7'), lab.shared)}")
    node.install(enroot={"wrapper": True})
    lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{installed.PATH}")
    lab.start_service("n1")
    job = start_job(lab, f"{named} sh -c 'echo kept >/written'", REQUEST)

    assert "the prolog and the epilog work on this node" in node.add(LATER)
    assert node.sh("enroot-lifecycle render --check") == "no drift\n"
    # With no systemd, the released service is still running.
    assert node.service_version() == "0.2.0" and node.makes_containers()
    assert node.output_of(f"{named} cat /written") == "kept\n"
    lab.signal_service("n1")
    lab.start_service("n1")
    assert node.output_of(f"{named} cat /written") == "kept\n"
    finish_job(lab, job)
    assert not node.has(f"/var/lib/enroot/user-{ANA.uid}/pyxis_main_{job}")


def test_an_upgrade_applies_no_edit_and_a_broken_one_changes_nothing(node):
    node.add()
    node.install()
    first = node.current()

    node.sh(f"dpkg --unpack {packages.copied(node.lab, 'deb', LATER)}")
    with zipfile.ZipFile(node.lab.path("n1", f"{HOME}/release.zip"), "a") as archive:
        archive.writestr("click/core/__init__.py", "raise ImportError")
    assert "nothing has switched to it" in node.sh("dpkg --configure enroot-lifecycle", works=False)
    assert node.version() == THIS and node.makes_containers()

    node.sh("printf '[enroot]\\nwrapper = true\\n' >>/etc/enroot-lifecycle/cluster.toml")
    assert "go on with the earlier release" in node.add(LATER)
    assert not node.has(f"{WRAPPER_DIRECTORY}/enroot")
    # Installing the same package again mends its release, and spares the one that the hooks name.
    node.sh(f"rm -r {HOME}/venv/code/click")
    node.add(LATER)
    assert node.releases() == {first, node.current()}
    assert (node.version(), node.release_of_the_hooks()) == (LATER, first) and node.makes_containers()


def test_a_site_moves_from_a_virtual_environment(node, product):
    node.install(product / "enroot-lifecycle")
    node.sh(f"ln -s {product}/enroot-lifecycle /usr/local/bin/")
    assert all(map(node.has, manual.PATHS.values()))
    hook = node.sh(f"cat {PROLOG}")
    job = start_job(node.lab, once_made(f"test -d {CONTAINER}"), REQUEST)
    assert f"go on running from {product}/python" in node.add()
    node.remove()
    assert node.sh(f"cat {PROLOG}") == hook

    node.add()
    node.sh(re.search(r"```sh\n(.*?)```", section("install", "From a virtual environment"), re.S)[1])
    assert node.release_of_the_hooks() == node.current()
    assert node.sh(f"grep -rl {product.parent} /etc /usr/libexec/enroot-lifecycle 2>/dev/null || :") == ""
    assert not any(map(node.has, manual.PATHS.values()))
    assert node.sh("enroot-lifecycle render --check") == "no drift\n"
    finish_job(node.lab, job)
    assert not node.has(f"/var/lib/enroot/user-{ANA.uid}/pyxis_main_{job}")

    # As on a login node that shares /etc/slurm with the compute nodes.
    node.sh("rm -r /etc/enroot-lifecycle /etc/cron.d/enroot-lifecycle")
    node.remove()
    assert node.has(PROLOG) and not node.makes_containers()


@pytest.mark.parametrize("node", ["rpm"], indirect=True)
def test_the_rpm_follows_the_interpreters_beside_an_old_python3(node):
    node.sh("rm /usr/bin/python3 /usr/bin/python3.1[0-9]; ln -s /bin/false /usr/bin/python3")
    node.add()
    node.install()
    packages.add_python_rpm(node.lab, "python3.12", "python3.99")
    assert node.current().endswith("-python3.98")
    node.sh("rpm --erase python3.11")
    assert node.current().endswith("-python3.99") and node.makes_containers()
    assert "is needed by (installed) enroot-lifecycle" in node.sh("rpm --erase python3.12", works=False)


def test_the_deb_needs_an_interpreter_and_follows_python3(node):
    node.sh("cp /usr/bin/python3 /tmp/python; rm /usr/bin/python3 /usr/bin/python3.1[0-9]")
    assert "has no Python 3.10 or later" in node.add(works=False)
    node.remove()
    node.sh("cp -p /tmp/python /usr/bin/python3.98; chmod 755 /usr/bin/python3.98")
    node.add()
    node.install()
    node.sh("""
        umask 022; mkdir -p /tmp/new/DEBIAN /tmp/new/usr/bin
        dpkg --status python3 | grep -v ^Status >/tmp/new/DEBIAN/control
        install /tmp/python /tmp/new/usr/bin/python3.99; ln -s python3.99 /tmp/new/usr/bin/python3
        dpkg-deb -Znone --build /tmp/new; dpkg --install /tmp/new.deb; rm /usr/bin/python3.98""")
    assert node.release_of_the_hooks().endswith("-python3.99") and node.makes_containers()


def test_the_code_suits_every_python_from_3_10_on(tmp_path):
    subprocess.run(["dpkg-deb", "--extract", packages.built("deb"), tmp_path], check=True)
    names = zipfile.ZipFile(f"{tmp_path}{HOME}/release.zip").namelist()
    assert {name.partition(".")[2] for name in names if name.endswith((".so", ".pyc"))} == {"abi3.so"}
    assert "tomli/__init__.py" in names
    assert "ClusterShell/Task.py" in names


@pytest.mark.parametrize("setting", ["FORMATS=apk", "ARCHITECTURES=vax", "REVISION=1-2", "PYTHON=false"])
def test_the_build_refuses_a_bad_setting(tmp_path, setting):
    command = ["env", setting, CHECKOUT / "deploy/packages/build", tmp_path / "dist"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (
        result.returncode == 2 and setting.partition("=")[2] in result.stderr and "\nhint: " in result.stderr
    )
    assert not (tmp_path / "dist").exists()


@pytest.mark.needs("shellcheck")
def test_the_scripts_pass_shellcheck():
    files = [path for path in (CHECKOUT / "deploy/packages").rglob("*") if path.is_file()]
    scripts = [path for path in files if path.read_bytes().startswith(b"#!/bin/sh")]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
