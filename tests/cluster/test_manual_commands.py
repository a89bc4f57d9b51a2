"""The manual's commands, run as they are written, on a site as DeepOps would leave it."""

import json
import os
import re
import subprocess
import sys

import pytest

from enroot_lifecycle.lint.checks import check_file
from harness import packages, story
from harness.deepops import SLURM_CONF, set_up_deepops
from harness.manual import block, blocks, section
from harness.product import CHECKOUT, SYSTEM_PYTHON, logged
from lab import config, features
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

# `init` adopts only a site that has Pyxis.
pytestmark = [pytest.mark.pyxis, pytest.mark.needs("rpmbuild")]


def follow_the_printed_steps(lab, printed):
    """The README's numbered steps. The lab has no systemd, so it starts the service itself."""
    lines = [line.split() for line in printed.splitlines() if line.startswith("  ")]
    changed = [words[2:] for words in lines if words[0] == "required"]
    [pyxis] = changed if features.has("importer") else [*changed, [config.PLUGSTACK]]
    settings = dict(words[0].split("=", 1) for words in lines if len(words) == 1 and "=" in words[0])
    lab.configure(SLURM_CONF | settings, " ".join(pyxis))
    lab.start_service("n1")


@pytest.fixture(scope="module")
def site():
    """A node on which an admin has followed the README. pip finds in `wheels` what it would download."""
    with Lab(nodes=1) as lab:
        set_up_deepops(lab)
        clone = lab.shared / "clone"
        clone.mkdir()
        for name in ("pyproject.toml", "README.md", "LICENSE", "src", "templates", "deploy"):
            subprocess.run(["cp", "-r", CHECKOUT / name, clone], check=True)
        packages.prepare(lab)
        (clone / "dist").mkdir()
        subprocess.run(["cp", packages.built("deb"), clone / "dist"], check=True)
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
            [
                sys.executable,
                "-m",
                "pip",
                *download,
                "hatchling",
                "click",
                "ClusterShell",
                "Jinja2",
                "psutil",
                "tomli",
            ],
            check=True,
        )
        squash(busybox_tree(clone / "tree"), lab.shared / "image.sqsh")

        def as_admin(script):
            offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(clone / "wheels")}
            return lab.run(["bash", "-ec", script], "n1", cwd=clone, env=offline, timeout=300).stdout

        lab.as_admin = as_admin
        lab.with_package = block("README", "Install").replace("/shared/", f"{lab.shared}/")
        follow_the_printed_steps(lab, lab.as_admin(lab.with_package))
        with open(clone / "cluster.toml", "a") as cluster:
            cluster.write('[store]\nbudget = "50%"\n[sweep]\nmetrics_file = "/run/metrics"\n')
        lab.as_admin("rm /etc/slurm/epilog.d/42-*; enroot-lifecycle install --cluster cluster.toml --replace")
        yield lab


def test_the_smoke_test_ends_as_the_readme_says(site):
    # This site has findings of its own, such as ENROOT_RESTRICT_DEV.
    printed = site.run(["enroot-lifecycle", "doctor", "--smoke"], "n1", check=False).stdout
    assert "an unchanged step ran on an overlay" in printed.splitlines()[-2]


def test_the_job_scripts(site):
    def run(script):
        """The last line that it prints, and how its containers were made."""
        job = site.sbatch(script)
        assert site.wait(job) == "COMPLETED", site.output(job)
        lines = [line for line in site.output(job).splitlines() if not line.startswith("enroot-lifecycle:")]
        return lines[-1], [event["strategy"] for event in logged(site, "n1", job, "made")]

    assert list(map(run, blocks("bash", "README"))) == [("again", ["store"] * 2)]
    # The last is a launcher's, which has a test of its own.
    named, asking, refused, at_run_time = map(run, blocks("bash", "jobs")[:-1])
    assert [named, asking, at_run_time] == [("kept", ["store"]), ("hello", ["store"]), ("ready", ["store"])]
    assert "refused main_" in refused[0]
    example = (CHECKOUT / "deploy/examples/unchanged.sbatch").read_text().replace("--nodes=2", "--nodes=1")
    assert run(example) == ("evaluate", ["store"] * 3)
    assert run(story.UNCHANGED.replace("--nodes=2", "--nodes=1"))[0] in story.UNCHANGED_EXPECTED


def test_the_readmes_way_to_a_slow_job_and_to_the_next_container_to_go(site):
    job = site.sbatch("srun --container-image=./image.sqsh --container-name=asked true")
    assert site.wait(job) == "COMPLETED"
    site.wait_idle()
    site.as_admin("enroot-lifecycle sweep")
    # Only n1 has the package, and there --reports does what a login node does unasked.
    log, status = (
        site.run([*line.replace("--job 1", f"--job {job}").split(), "--reports"], "n1", ANA).stdout
        for line in re.findall(r"^\$ (.*)", section("README", "Find out why"), re.M)
    )
    assert "pyxis_asked on n1: made as an overlay" in log and "from reports" in log
    assert re.search(r"^GOES .*pyxis_asked +n1 ", status, re.M | re.S)


SHARING = """\
mkdir -p one two; touch one/first two/second; rm -f one/up
step="srun --overlap --container-image=./image.sqsh --container-name=x_$SLURM_JOB_ID{}"
$step --container-mounts=$PWD/one:/mnt sh -c 'touch /mnt/up; sleep 600' &
until [ -e one/up ]; do sleep 0.1; done
$step --container-mounts=$PWD/two:/mnt ls /mnt
"""
IN_CONTAINER = "#!/bin/sh\n#SBATCH --container-image=./image.sqsh\n#SBATCH --container-mounts={}\nls /mnt\n"
CREATED = "enroot create --name {} image.sqsh\nsrun --container-name={} echo found\n"
REQUESTED = "#SBATCH --comment=enroot:main=./image.sqsh\nsrun --container-name={}_$SLURM_JOB_ID echo found\n"


@pytest.mark.parametrize(
    ("finding", "faulty", "mended", "wanted"),
    [
        ("shared-name", SHARING.format(""), SHARING.format(":no_exec"), "second"),
        (
            "directive-variable",
            IN_CONTAINER.format("$HOME:/mnt/ana"),
            IN_CONTAINER.format("/var:/mnt/$USER"),
            "ana",
        ),
        ("name-prefix", CREATED.format("pyxis_a", "pyxis_a"), CREATED.format("pyxis_b", "b"), "found"),
        ("name-prefix", CREATED.format("c", "c"), CREATED.format("pyxis_d", "d"), "found"),
        ("name-unknown", REQUESTED.format("mian"), REQUESTED.format("main"), "found"),
    ],
    ids=["mounts", "variable", "prefix twice", "no prefix", "misspelt"],
)
def test_what_lint_finds_goes_wrong_and_what_it_passes_works(site, finding, faulty, mended, wanted):
    def outcome(script):
        (path := site.shared / "linted").write_text(
            script if script[:2] == "#!" else f"#!/bin/bash\n{script}"
        )
        printed = site.run(["sbatch", "--parsable", path], user=ANA, check=False).stdout.strip()
        works = bool(printed and site.wait(printed)) and wanted in site.output(printed).splitlines()
        return [each.id for each in check_file(str(path))], works

    assert (outcome(faulty), outcome(mended)) == (([finding], False), ([], True))


def test_the_admins_commands(site):
    warm, build = blocks("sh", "speed")
    site.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/mnt/local"], "n1")
    printed = site.as_admin(
        "\n".join([build, warm, block("troubleshooting", "On a node")]).replace("/images/", "/mnt/local/")
    )
    assert "torch.sqsh is now in the store" in printed
    assert re.search(r"^containers \d+, images \d", printed, re.M) and "would remove " in printed


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("command", ["sweep", "status", "log"])
def test_every_json_key_is_in_the_reference(site, command):
    site.wait(site.sbatch("true", "--comment=enroot:main=./image.sqsh enroot:bad"))
    introduction, _, table = section("reference", "JSON").partition("\n|")
    about = introduction + "".join(re.findall(rf"^\| `(?:{command}|sweep)` \|(.*)", table, re.M))
    documented = set(re.findall(r"`(\w+)`", about))
    printed = keys_in(json.loads(site.as_admin(f"enroot-lifecycle {command} --json"))) - {"format"}
    assert "reason" in printed and printed <= documented


def test_backing_out_and_installing_again(site):
    with_pip, move, back_out = (
        block("install", heading) for heading in ("With pip", "From a virtual environment", "Backing out")
    )
    package, _, set_up = site.with_package.partition("\n")
    site.wait_idle()
    site.as_admin(f"{back_out}\napt remove -y enroot-lifecycle")
    assert not [name for name in os.listdir(site.path("n1", "/etc/slurm/prolog.d")) if "lifecycle" in name]
    for again in (with_pip + set_up, f"{package}\n{move}", site.with_package):
        site.as_admin(again)
        assert site.as_admin("enroot-lifecycle render --check") == "no drift\n"


def test_copying_a_container(site):
    first = "srun --container-image=./image.sqsh --container-name=dev --container-writable touch /etc/mine"
    script = [first, *blocks("sh", "jobs"), "srun --container-name=new ls /etc/mine"]
    job = site.sbatch("\n".join(script), "-wn1")
    assert (site.wait(job), site.output(job).splitlines()[-1]) == ("COMPLETED", "/etc/mine")
