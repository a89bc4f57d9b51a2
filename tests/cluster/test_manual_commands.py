"""The manual's commands, run as they are written, on a site as DeepOps would leave it."""

import json
import os
import re
import subprocess
import sys

import pytest

from harness.deepops import set_up_deepops
from harness.manual import blocks, first_column, section
from harness.product import CHECKOUT, SYSTEM_PYTHON
from lab.cluster import Lab
from lab.images import busybox_tree, squash

# `init` adopts only a site that has Pyxis.
pytestmark = pytest.mark.pyxis


@pytest.fixture(scope="module")
def site():
    """A node on which an admin has followed the README. pip finds in `wheels` what it would download."""
    with Lab(nodes=1) as lab:
        set_up_deepops(lab)
        clone = lab.shared / "clone"
        clone.mkdir()
        for name in ("pyproject.toml", "README.md", "LICENSE", "src", "templates", "deploy"):
            subprocess.run(["cp", "-r", CHECKOUT / name, clone], check=True)
        version = lab.run(
            [SYSTEM_PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
        ).stdout.strip()
        download = [
            "download",
            "--quiet",
            "--only-binary=:all:",
            f"--python-version={version}",
            "--dest",
            clone / "wheels",
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, "hatchling", "click", "Jinja2", "psutil", "tomli"],
            check=True,
        )
        squash(busybox_tree(clone / "tree"), lab.shared / "image.sqsh")

        def as_admin(script):
            offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(clone / "wheels")}
            return lab.run(["bash", "-ec", script], "n1", cwd=clone, env=offline, timeout=300).stdout

        lab.as_admin = as_admin
        lab.as_admin(*blocks("sh", "README"))
        with open(clone / "cluster.toml", "a") as cluster:
            cluster.write('[store]\nbudget = "50%"\n[sweep]\nmetrics_file = "/run/metrics"\n')
        lab.as_admin("rm /etc/slurm/epilog.d/42-*; enroot-lifecycle install --cluster cluster.toml --replace")
        yield lab


def test_the_job_scripts(site):
    def last_line_of(script):
        job = site.sbatch(script)
        assert site.wait(job) == "COMPLETED", site.output(job)
        return [line for line in site.output(job).splitlines() if not line.startswith("enroot-lifecycle:")][
            -1
        ]

    assert last_line_of(*blocks("bash", "README")) == "hello"
    site.as_admin(
        "sed -i 's/^cold = false/cold = true/' cluster.toml; enroot-lifecycle install --cluster cluster.toml"
    )
    asking, refused, at_run_time = map(last_line_of, blocks("bash", "jobs"))
    assert (asking, "refused main_" in refused, at_run_time) == ("hello", True, "ready")


def test_the_admins_commands(site):
    warm, build = blocks("sh", "images")
    site.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/mnt/local"], "n1")
    printed = site.as_admin(
        "\n".join([build, warm, *blocks("sh", "admins")]).replace("/images/", "/mnt/local/")
    )
    assert printed.count("is now in the store") == 2
    assert re.search(r"^containers \d+, images \d", printed, re.M) and "would remove " in printed


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("command", ["sweep", "status", "log"])
def test_every_json_key_is_in_the_reference(site, command):
    site.wait(site.sbatch("true", "--comment=enroot:main=./image.sqsh enroot:bad"))
    documented = set(re.findall(r"`(\w+)`", section("commands", command) + section("commands", "sweep")))
    printed = keys_in(json.loads(site.as_admin(f"enroot-lifecycle {command} --json"))) - {"format"}
    assert "reason" in printed and printed <= documented


def test_the_metrics_are_as_documented_and_the_alerts_name_real_ones(site):
    written = set(
        re.findall(
            r"^# TYPE enroot_lifecycle_(\w+)", site.as_admin("enroot-lifecycle sweep; cat /run/metrics"), re.M
        )
    )
    assert written == set(first_column(section("admins", "Metrics"))[1:])
    alerts = (CHECKOUT / "deploy/prometheus/alerts.yml").read_text()
    assert set(re.findall(r"enroot_lifecycle_(\w+)", alerts)) <= written


def test_backing_out_and_installing_again(site):
    again, back_out, _fleet, _offline = blocks("sh", "install")
    site.wait_idle()
    site.as_admin(f"{back_out}\nrm -r /opt/enroot-lifecycle /usr/local/bin/enroot-lifecycle")
    assert not [name for name in os.listdir(site.path("n1", "/etc/slurm/prolog.d")) if "lifecycle" in name]
    site.as_admin(again)
    assert site.as_admin("enroot-lifecycle render --check") == "no drift\n"
