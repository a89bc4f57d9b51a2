"""The role, run for real on a node of the lab, which has no way to the internet."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import deepops
from harness.product import CHECKOUT, SYSTEM_PYTHON, installed_product, toml
from lab.cluster import Lab

TOOLS = Path(sys.executable).parent
ANSIBLE = CHECKOUT / "deploy/ansible"
PYTHON = "/opt/enroot-lifecycle/venv/bin/python"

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


def test_the_role_installs_upgrades_and_removes_with_no_network():
    # The lab hides /tmp and /home, where the checkout and its tools may lie.
    with installed_product("ansible-core") as tools, Lab(nodes=1) as lab:
        deepops.set_up_deepops(lab)
        wheels, cluster = lab.shared / "wheels", lab.shared / "cluster.toml"
        version = lab.run([SYSTEM_PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]).stdout
        subprocess.run(
            [ANSIBLE / "fetch-wheels", wheels, version.strip()],
            env={**os.environ, "PYTHON": sys.executable},
            check=True,
        )
        cluster.write_text(toml({"paths": deepops.PATHS}))
        shutil.copytree(ANSIBLE, lab.shared / "ansible")
        (lab.shared / "hosts.ini").write_text(
            f"[slurm_nodes]\nn1 ansible_connection=local ansible_python_interpreter={SYSTEM_PYTHON}\n"
            "[all:vars]\nansible_become=false\nansible_pipelining=true\nenroot_lifecycle_replace=true\n"
            f"enroot_lifecycle_wheels={wheels}\nenroot_lifecycle_cluster_file={cluster}\n"
            # As on RHEL 9, the first does not serve.
            f"enroot_lifecycle_pythons=['/bin/false', '/nonexistent', '{SYSTEM_PYTHON}']\n"
        )

        def play(*options):
            command = [tools / "ansible-playbook", "-ihosts.ini", "ansible/playbook.yml", *options]
            hardened = ["sh", "-c", 'umask 077; exec "$@"', "sh", *command]
            result = lab.run(
                hardened, "n1", env={"LC_ALL": "C.UTF-8", "HOME": "/tmp"}, check=False, timeout=300
            )
            changed = re.search(r"ok=\d+ +changed=(\d+)", result.stdout)
            return result.returncode, changed and int(changed[1]) > 0, result.stdout + result.stderr

        def release():
            return os.readlink(lab.path(None, "/opt/enroot-lifecycle/venv"))

        for options, changes in ((["--check"], True), ([], True), ([], False)):
            status, changed, output = play(*options)
            assert (status, changed) == (0, changes), output
        assert f"python={PYTHON}\n" in lab.path(None, "/etc/slurm/prolog.d/50-enroot-lifecycle").read_text()
        job = lab.sbatch("test -w /tmp/enroot-data/user-$UID && enroot-lifecycle --version")
        assert lab.wait(job) == "COMPLETED", lab.output(job)

        working = release()
        next(wheels.glob("tomli-*")).unlink()
        cluster.write_text("[cleanup]\nmod = 'observe'")
        status, _, output = play()
        assert (status, "did you mean cleanup.mode" in output, release()) == (2, True, working), output

        status, changed, output = play("-e", "enroot_lifecycle_state=absent enroot_lifecycle_purge=true")
        assert (status, changed) == (0, True), output
        assert lab.path(None, deepops.MAKES_DIRECTORIES).exists()
        assert not lab.path("n1", "/var/lib/enroot-lifecycle").exists()
