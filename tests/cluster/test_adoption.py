"""The service comes and goes on a live node. The lab has no systemd, so a script stands in for systemctl."""

import json
import shutil
import subprocess

import pytest

from harness.product import CHECKOUT, PUBLIC_WRAPPER, WRAPPER_DIRECTORY, finish_job, logged, start_job
from lab import features, installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA

pytestmark = pytest.mark.pyxis
UNIT = "/etc/systemd/system/enroot-lifecycle.service"
# These depend on the size and the kind of the test machine's file systems.
MACHINE = ["--ignore=data-in-ram", "--ignore=pyxis-runtime-small"]
RELEASE = "4e156c7"
# A copy of the product's virtual environment, with the code of that commit.
UNPACK_RELEASE = """
cp -a "$1" /opt/old
sed -i '1s,.*,#!/opt/old/bin/python,' /opt/old/bin/enroot-lifecycle
tar -xf "$2" -C /opt/old --no-same-permissions
cd /opt/old/lib/python*/site-packages
rm -r enroot_lifecycle
echo /opt/old/src >old.pth
ln -sf /opt/old/bin/enroot-lifecycle /usr/local/bin/
"""


class Admin:
    def __init__(self, lab, product):
        self.lab, self.product = lab, product
        squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")

    def run(self, *arguments, status=0):
        result = self.lab.run([self.product / "enroot-lifecycle", *arguments], "n1", check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def install(self):
        (self.lab.shared / "cluster.toml").write_text(self.run("init"))
        return self.run("install", "--cluster", "cluster.toml")

    def doctor(self, *options, status=0):
        report = json.loads(self.run("doctor", "--json", *MACHINE, *options, status=status))
        return {finding["id"] for finding in report["findings"]}, report["smoke"] and report["smoke"]["way"]

    def serve(self):
        command = [self.product / "python", "-I", "-m", "enroot_lifecycle", "serve"]
        self.lab.popen(command, "n1", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.lab.until(self.lab.path("n1", "/run/enroot-lifecycle/socket").exists, "the service")

    def script(self, name, text):
        self.lab.run(["mkdir", "-p", "/usr/local/sbin"])
        (path := self.lab.path("n1", f"/usr/local/sbin/{name}")).write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def pretend_systemd(self):
        self.lab.run(["mkdir", "-p", "/run/systemd/system"], "n1")
        self.script("systemctl", 'echo "$@" >>/run/calls')

    def calls(self):
        text = (path := self.lab.path("n1", "/run/calls")).read_text()
        path.write_text("")
        return text.splitlines()


@pytest.fixture
def admin(product):
    with Lab(nodes=1) as lab:
        yield Admin(lab, product)
        lab.wait_idle(timeout=20)
        assert not [line for line in lab.syslog("n1") if "internal error" in line]


def test_the_printed_steps_end_in_a_clean_doctor_and_uninstall_keeps_a_named_container(admin):
    lab, said = admin.lab, admin.install()
    assert "-I -m enroot_lifecycle serve` running" in said and "slurmd" not in said
    undone = {"service-not-answering"}
    undone |= {"pyxis-setting-differs"} if features.has("importer") else set()
    assert admin.doctor("--smoke", status=1) == (undone, "unpacked")
    lines = [line for line in said.splitlines() if line[:2] == "  "]
    assert len(lines) == features.has("importer")
    for line in lines:
        lab.path(None, "/etc/slurm/plugstack.conf").write_text(f"{line}\n")
    admin.serve()
    assert admin.doctor("--smoke") == (set(), "overlay")
    assert admin.run("render", "--check") == "no drift\n"

    admin.pretend_systemd()
    said = admin.install()
    assert "the service answers" in said and "restart slurmd" not in said
    assert admin.calls() == [
        "daemon-reload",
        "start enroot-lifecycle.socket",
        "restart enroot-lifecycle.service",
    ]

    step = "srun --container-image=./image.sqsh --container-name=mine --container-writable /bin/sh -c "
    job = start_job(lab, step + "'echo kept >/file'")
    container = lab.path("n1", f"/var/lib/enroot/user-{ANA.uid}/pyxis_mine")
    (lab.shared / "off.toml").write_text("")
    said = admin.run("install", "--cluster", "off.toml", "--dry-run")
    assert "the service stays: named containers" in said and f"+++ {UNIT}" not in said
    said = admin.run("uninstall", status=1)
    assert f"pyxis_mine: the owner's job {job} is live" in said and "slurmd" not in said
    assert (lab.path(None, PUBLIC_WRAPPER).exists(), admin.calls()) == (True, [])
    finish_job(lab, job)
    assert "would make" in admin.run("uninstall", "--dry-run")
    assert "pyxis_mine a plain directory" in admin.run("uninstall")
    assert admin.calls() == ["stop enroot-lifecycle.socket", "stop enroot-lifecycle.service", "daemon-reload"]
    admin.run("uninstall", "--purge")
    job = lab.sbatch(step + "'cat /file'")
    assert (lab.wait(job), lab.output(job), container.is_symlink()) == ("COMPLETED", "kept\n", False)


def test_under_job_scope_the_wrapper_and_the_service_stay_until_the_job_has_ended(admin):
    lab = admin.lab
    lab.configure(plugstack="container_scope=job")
    admin.install()
    admin.serve()
    waiting = "sh -c 'touch /mnt/inside; exec sleep 600'"
    job = lab.sbatch(f"srun --container-image=./image.sqsh --container-mounts=$PWD:/mnt {waiting}")
    lab.until((lab.shared / "inside").exists, "the step")
    assert f"the service stays: job {job} is live" in admin.run("uninstall", status=1)
    assert lab.path(None, UNIT).exists() and lab.path(None, PUBLIC_WRAPPER).exists()
    # A later job does not hold the uninstall up.
    later = start_job(lab, "srun --container-image=./image.sqsh --container-name=mine true")
    lab.run(["scancel", job])
    lab.wait(job)
    assert "stop `enroot-lifecycle serve`" in admin.run("uninstall")
    assert not lab.path(None, UNIT).exists() and not lab.path(None, PUBLIC_WRAPPER).exists()
    finish_job(lab, later)


def test_under_inits_defaults_a_jobs_container_goes_and_no_other(admin):
    lab, data = admin.lab, f"/var/lib/enroot/user-{ANA.uid}"
    step = "srun --container-image=./image.sqsh --container-name={} --container-writable touch /mine\n"
    lab.run(["install", "-d", "-m1777", "/var/lib/enroot", "/var/cache/enroot", "/run/enroot"], "n1")
    spanning = start_job(lab, step.format("train_$SLURM_JOB_ID"))
    # These hold the ids of jobs to come, in each form that could make them a job's.
    coming = spanning + 1
    older = ["by-hand", "pyxis_old", f"pyxis_run_{coming}", f"pyxis_{coming}_x", f"pyxis_{coming}.7"]
    for name in older:
        lab.run(["enroot", "create", "--name", name, "image.sqsh"], "n1", ANA)
    lab.run(["cp", "image.sqsh", f"/var/cache/enroot/user-{ANA.uid}/"], "n1", ANA)
    lab.run(["find", data, "/var/cache/enroot", "-exec", "touch", "-hd", "2 years ago", "{}", "+"], "n1")

    admin.install()
    admin.serve()
    finish_job(lab, spanning)
    job = lab.sbatch(step.format("train_$SLURM_JOB_ID") + step.format("dev"))
    assert (job, lab.wait(job)) == (coming, "COMPLETED")
    wanted = sorted([*older, f"pyxis_train_{spanning}", "pyxis_dev"])
    assert lab.run(["enroot", "list"], "n1", ANA).stdout.split() == wanted

    pressed = 'min_age = "0s"\nidle_after = "1s"\nhigh_watermark = "2%"\nlow_watermark = "1%"\n'
    (lab.shared / "pressed.toml").write_text((lab.shared / "cluster.toml").read_text() + pressed)
    lab.run(["sh", "-c", "mount -o remount,size=200M /var/lib; fallocate -l 20M /var/lib/ballast"], "n1")
    admin.run("sweep", "--cluster", "pressed.toml", status=1)
    assert lab.run(["enroot", "list"], "n1", ANA).stdout.split() == wanted
    lab.run(["ls", f"{data}/pyxis_dev/mine", f"/var/cache/enroot/user-{ANA.uid}/image.sqsh"], "n1", ANA)


def test_enroot_is_still_enroot_with_the_package_and_libexec_gone(admin):
    lab = admin.lab
    completion = "enroot create --help; enroot remove --help; enroot list"
    script = (
        f"enroot version; enroot; {completion}; enroot create -n c image.sqsh >/dev/null 2>&1; enroot list;"
        " A='b c' enroot start -e A c sh -c 'env | sort; exit 3'; echo $?; enroot remove -f c; enroot list"
    )

    def transcript():
        result = lab.run(["bash", "-c", script], "n1", ANA)
        return result.stdout, result.stderr

    lab.run(["install", "-d", "-m1777", "/var/lib/enroot", "/var/cache/enroot", "/run/enroot"], "n1")
    stock = transcript()
    assert "A=b c\n" in stock[0] and "\n3\n" in stock[0]
    admin.install()
    assert lab.run(["sh", "-c", "command -v enroot"], "n1", ANA).stdout == f"{PUBLIC_WRAPPER}\n"
    assert transcript() == stock
    lab.run(["rm", "-r", "/usr/libexec/enroot-lifecycle"])
    lab.run(["mount", "-t", "tmpfs", "tmpfs", admin.product.parent], "n1")
    assert transcript() == stock
    job = lab.sbatch("srun --container-image=./image.sqsh echo ran")
    assert (lab.wait(job), lab.output(job)) == ("COMPLETED", "ran\n")


def test_a_slurmd_whose_path_misses_the_wrapper_needs_one_restart(admin):
    lab = admin.lab
    lab.run(["mkdir", "-p", "/etc/systemd/system"])
    lab.path(None, "/etc/systemd/system/slurmd.service").write_text("Environment=PATH=/usr/sbin:/usr/bin\n")
    lab.set_slurmd_path("/usr/sbin:/usr/bin")
    assert f"with {WRAPPER_DIRECTORY} first on its PATH" in admin.install()
    assert "wrapper-not-found" in admin.doctor(status=1)[0]
    lab.set_slurmd_path(lab.run(["sh", "-c", '. /etc/enroot-lifecycle/slurmd.env; printf %s "$PATH"']).stdout)
    assert "slurmd" not in admin.install().replace("slurmd.", "")
    assert "wrapper-not-found" not in admin.doctor(status=1)[0]


def test_an_upgrade_from_release_0_2_under_a_running_step_needs_no_restart(admin):
    lab, archive = admin.lab, admin.lab.shared / "release.tar"
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT, "archive", "--output", archive]
    parts = ["pyproject.toml", "src", "templates", "deploy"]
    if not shutil.which("git") or subprocess.run([*git, RELEASE, *parts]).returncode:
        pytest.skip(f"commit {RELEASE} is not here: this is a shallow clone, or no clone")
    lab.run(["sh", "-ec", UNPACK_RELEASE, "sh", admin.product.parent, archive])
    lab.configure(plugstack="container_scope=job")
    first = "enroot-lifecycle init >cluster.toml; enroot-lifecycle install --cluster cluster.toml"
    assert "restart slurmd" in lab.run(["sh", "-ec", first], "n1").stdout
    lab.set_slurmd_path(f"{WRAPPER_DIRECTORY}:{installed.PATH}")
    lab.start_service("n1")
    step = "srun --container-image=./image.sqsh --container-mounts=$PWD:/mnt"
    waiting = "touch /mnt/inside; until [ -e /mnt/go ]; do sleep 0.1; done; ls /bin/busybox"
    job = lab.sbatch(f"set -e\n{step} sh -c '{waiting}'\n{step} echo next")
    lab.until((lab.shared / "inside").exists, "the step")

    said = admin.run("install")
    assert "removed /etc/enroot-lifecycle/slurmd.env" in said and "restart slurmd" not in said
    lab.run(["ln", "-sf", admin.product / "enroot-lifecycle", "/usr/local/bin/"])
    lab.signal_service("n1")
    lab.start_service("n1")
    (lab.shared / "go").touch()
    assert (lab.wait(job), lab.output(job)) == ("COMPLETED", "/bin/busybox\nnext\n")
    assert [event["strategy"] for event in logged(lab, "n1", job, "made")] == ["store"] * 2
    assert admin.run("render", "--check") == "no drift\n"
