"""The role, run for real on a node of the lab, which has no way to the internet."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import deepops, packages
from harness.once import built_once
from harness.product import CHECKOUT, SYSTEM_PYTHON, make_venv, toml
from lab.cluster import Lab

TOOLS = Path(sys.executable).parent
ANSIBLE = CHECKOUT / "deploy/ansible"
PYTHON = "/opt/enroot-lifecycle/venv/bin/python"
PROLOG = "/etc/slurm/prolog.d/50-enroot-lifecycle"

pytestmark = pytest.mark.needs(str(TOOLS / "ansible-lint"))


def test_the_role_passes_ansible_lint(tmp_path):
    # A copy, since the linter leaves its cache in the project.
    copy = shutil.copytree(ANSIBLE, tmp_path / "ansible")
    result = subprocess.run(
        [TOOLS / "ansible-lint", "--offline", "--strict", "--profile=production", "--nocolor"],
        cwd=copy,
        env={"PATH": f"{TOOLS}:{os.defpath}", "HOME": tmp_path, "LC_ALL": "C.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def tools():
    # The lab hides /tmp and /home, where the checkout and its tools may lie.
    return built_once("ansible", lambda venv: make_venv(venv, "--no-compile", "ansible-core")) / "bin"


@pytest.fixture
def lab(tools):
    with Lab(nodes=1) as lab:
        deepops.set_up_deepops(lab)
        lab.cluster = lab.shared / "cluster.toml"
        lab.cluster.write_text(toml({"paths": deepops.PATHS}))
        shutil.copytree(ANSIBLE, lab.shared / "ansible")
        (lab.shared / "hosts.ini").write_text(
            f"[slurm_nodes]\nn1 ansible_connection=local ansible_python_interpreter={SYSTEM_PYTHON}\n"
            "[all:vars]\nansible_become=false\nansible_pipelining=true\nenroot_lifecycle_replace=true\n"
            f"enroot_lifecycle_cluster_file={lab.cluster}\n"
            # As on RHEL 9, the first does not serve.
            f"enroot_lifecycle_pythons=['/bin/false', '/nonexistent', '{SYSTEM_PYTHON}']\n"
        )

        # By default Ansible looks for a task's result a thousand times a second.
        (lab.shared / "ansible.cfg").write_text(
            "[defaults]\ninternal_poll_interval = 0.05\nmodule_compression = ZIP_STORED\n"
        )
        environment = {"LC_ALL": "C.UTF-8", "HOME": "/tmp", "ANSIBLE_CONFIG": lab.shared / "ansible.cfg"}

        def play(*options, status=0, **variables):
            """Whether it changed anything, and what it printed."""
            extra = [f"-eenroot_lifecycle_{name}={value}" for name, value in variables.items()]
            command = [tools / "ansible-playbook", "-ihosts.ini", "ansible/playbook.yml", *options, *extra]
            hardened = ["sh", "-c", 'umask 077; exec "$@"', "sh", *command]
            result = lab.run(hardened, "n1", env=environment, check=False, timeout=300)
            assert result.returncode == status, result.stdout + result.stderr
            return int(re.search(r"ok=\d+ +changed=(\d+)", result.stdout)[1]) > 0, result.stdout

        lab.play = play
        yield lab


def installs_once(lab, python, **source):
    for options, changes in ((["--check"], True), ([], True), ([], False)):
        changed, output = lab.play(*options, **source)
        assert changed == changes, output
        assert lab.path(None, PROLOG).exists() == (not options)
    assert f"python={python}\n" in lab.path(None, PROLOG).read_text()
    job = lab.sbatch("test -w /tmp/enroot-data/user-$UID && enroot-lifecycle --version")
    assert lab.wait(job) == "COMPLETED", lab.output(job)


def backs_out(lab):
    assert lab.play(state="absent", purge="true")[0]
    assert lab.path(None, deepops.MAKES_DIRECTORIES).exists()
    assert not lab.path("n1", "/var/lib/enroot-lifecycle").exists()


@pytest.mark.needs("rpmbuild")
def test_the_role_installs_from_wheels_and_moves_to_the_deb(lab):
    wheels = lab.shared / "wheels"
    version = lab.run([SYSTEM_PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]).stdout
    subprocess.run(
        [ANSIBLE / "fetch-wheels", wheels, version.strip()],
        env={**os.environ, "PYTHON": sys.executable},
        check=True,
    )
    installs_once(lab, PYTHON, wheels=wheels)

    link = lab.path(None, "/opt/enroot-lifecycle/venv")
    working, good = os.readlink(link), lab.cluster.read_text()
    next(wheels.glob("tomli-*")).unlink()
    lab.cluster.write_text("[cleanup]\nmod = 'observe'")
    assert "did you mean cleanup.mode" in lab.play(wheels=wheels, status=2)[1]
    assert os.readlink(link) == working
    lab.cluster.write_text(good)

    packages.prepare(lab)
    deb = packages.copied(lab, "deb")
    assert "either enroot_lifecycle_package" in lab.play(wheels=wheels, package=deb, status=2)[1]
    assert [lab.play(package=deb)[0] for _ in "12"] == [True, False]
    assert f"python={packages.PYTHON}\n" in lab.path(None, PROLOG).read_text()
    assert os.readlink(lab.path(None, "/usr/local/bin/enroot-lifecycle")) == "/usr/bin/enroot-lifecycle"

    # With the package gone, backing out falls to the virtual environment.
    lab.run(["dpkg", "--remove", "enroot-lifecycle"], "n1")
    backs_out(lab)


@pytest.mark.needs("rpmbuild")
def test_the_role_installs_upgrades_and_backs_out_with_the_rpm(lab):
    packages.prepare(lab)
    packages.add_python_rpm(lab)
    installs_once(lab, packages.PYTHON, package=packages.copied(lab, "rpm"))
    assert lab.play(package=packages.copied(lab, "rpm", packages.LATER))[0]
    assert lab.run(["enroot-lifecycle", "--version"], "n1").stdout.split()[-1] == packages.LATER
    backs_out(lab)
