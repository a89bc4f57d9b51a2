"""Sites as they are: each profile on its layout, a configless cluster, and a login node."""

import json
import re

import pytest

from enroot_lifecycle.config import file
from harness import deepops
from harness.layouts import LAYOUTS, for_the_lab
from harness.manual import block
from harness.product import finish_job, logged, start_job, store_on
from lab import features, installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis
# These depend on the size and the kind of the test machine's file systems.
MACHINE = ["--ignore=data-in-ram", "--ignore=pyxis-runtime-small"]
REQUEST = "--comment=enroot:main=./image.sqsh"
BOTH_WAYS = """set -e
srun --container-image=./image.sqsh true
srun --container-name=main_$SLURM_JOB_ID:no_exec true
"""


def write(lab, path, text, node=None):
    lab.run(["install", "-D", "/dev/stdin", path], node, input=text)


def prepare(lab, product):
    squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
    lab.run(["ln", "-s", product / "enroot-lifecycle", "/usr/local/bin/"])


def command(lab, *arguments, node="n1"):
    return lab.run(["enroot-lifecycle", *arguments], node).stdout


def doctor(lab, *options):
    report = json.loads(
        lab.run(
            ["enroot-lifecycle", "doctor", "--json", "--timeout=100", *MACHINE, *options], "n1", check=False
        ).stdout
    )
    assert report["errors"] == []
    return report


def two_users_get_overlays(lab):
    for user in (ANA, BEN):
        job = lab.sbatch(BOTH_WAYS, REQUEST, user=user)
        assert lab.wait(job, 120) == "COMPLETED", lab.output(job)
        assert [event["strategy"] for event in logged(lab, "n1", job, "made")] == ["store"] * 2, lab.syslog(
            "n1"
        )


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_profile_on_its_layout(product, name):
    layout = LAYOUTS[name].in_the_lab()
    with Lab(nodes=1, slurm_conf=layout.slurm_conf) as lab:
        prepare(lab, product)
        if layout.disk:
            lab.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", layout.disk], "n1")
        for path, (mode, owner) in layout.directories.items():
            lab.run(["install", "-d", f"--mode={mode:o}", f"--owner={owner}", path], "n1")
        for path, text in {**layout.scripts, lab.enroot_conf: layout.enroot_conf}.items():
            write(lab, path, text)
        # The profiles take the default scope for global, which under Pyxis 0.16 and 0.17 it is not.
        plugstack = layout.plugstack + " container_scope=global" * ("container_scope" not in layout.plugstack)
        lab.path(None, "/etc/slurm/plugstack.conf").write_text(
            f"required {installed.pyxis_plugin()} {plugstack}\n"
        )
        lab.run(["mkdir", "-p", "/opt/slurm/etc", "/opt/slurm/bin"])
        lab.run(["ln", "-s", "/etc/slurm/slurm.conf", "/etc/slurm/plugstack.conf", "/opt/slurm/etc"])
        if layout.bin_dir != "/usr/bin":
            lab.run(["ln", "-s", "/usr/bin/squeue", layout.bin_dir])
        (lab.shared / "cluster.toml").write_text(for_the_lab(file.load(name).text))

        said = command(lab, "install", "--cluster", "cluster.toml", "--replace")
        assert "warning" not in said and "conflict" not in said
        settings = dict(re.findall(r"^  (\w+)=(.*)", said, re.M))
        lab.configure(
            layout.slurm_conf | settings,
            [plugstack, *re.findall(r"^  required \S+ (.*)", said, re.M)][-1],
        )
        lab.start_service("n1")
        two_users_get_overlays(lab)

        report = doctor(lab)
        too_old = ["version-too-old"] * (
            file.load(name).settings.pyxis.importer and not features.has("importer")
        )
        assert sorted(finding["id"] for finding in report["findings"]) == layout.findings + too_old, report
        assert (report["containers"]["way"], report["containers"]["steps"]) == ("store", "store")
        store = store_on(lab, "n1", layout.store)
        assert all(lab.path("n1", f"{store}/v2/{user.uid}").is_dir() for user in (ANA, BEN))
        lab.wait_idle()
        command(lab, "uninstall", "--purge")
        assert not lab.path("n1", layout.store).exists()


def test_deepops_wipes_a_users_files_and_spares_their_containers(product):
    with Lab(nodes=1) as lab:
        prepare(lab, product)
        deepops.set_up_deepops(lab)
        (lab.shared / "cluster.toml").write_text(command(lab, "init"))
        assert "conflict" not in command(lab, "install", "--cluster", "cluster.toml", "--replace")
        lab.start_service("n1")
        step = "srun --container-image=./image.sqsh --container-name=mine sh -c "
        job = start_job(lab, step + "'echo kept >/file'; touch /tmp/litter /dev/shm/litter")
        finish_job(lab, job)
        assert [lab.path("n1", f"{top}/litter").exists() for top in ("/tmp", "/dev/shm")] == [False] * 2
        job = lab.sbatch(step + "'cat /file'")
        assert (lab.wait(job), lab.output(job)) == ("COMPLETED", "kept\n")
        assert not [each for each in doctor(lab)["findings"] if each["id"].startswith("hook-")]
        lab.wait_idle()


@pytest.fixture(scope="module")
def configless(product):
    """The node has nothing in /etc/slurm, and its slurmd lies where a vendor's would."""
    with Lab(nodes=1, slurm_conf={"SlurmctldParameters": "enable_configless"}) as lab:
        prepare(lab, product)
        lab.run(["mkdir", "-p", "/opt/vendor/sbin", "/opt/vendor/bin"])
        lab.run(["ln", "-s", "/usr/sbin/slurmd", "/opt/vendor/sbin"])
        programs = [f"/usr/bin/{name}" for name in ("squeue", "srun", "salloc", "scancel", "scontrol")]
        lab.run(["ln", "-s", *programs, "/opt/vendor/bin"])
        write(
            lab,
            "/usr/local/sbin/slurmd",
            '#!/bin/sh\nexec /opt/vendor/sbin/slurmd --conf-server login "$@"\n',
        )
        for directory in ("/etc/slurm", "/etc/enroot-lifecycle"):
            lab.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", directory], "n1")
        lab.restart_slurmd("n1")
        lab.run(["bash", "-ec", block("install", "Configless clusters")], "n1")
        # Pyxis's line stays as it is, which the importer does without.
        lab.start_service("n1")
        yield lab


def test_a_configless_node(configless):
    lab = configless
    settings = file.parse((lab.shared / "cluster.toml").read_text())
    assert (settings.slurm.conf, settings.slurm.bin_dir) == ("/run/slurm/conf/slurm.conf", "/opt/vendor/bin")
    two_users_get_overlays(lab)
    report = doctor(lab, "--smoke", "--ignore=pyxis-setting-differs")
    assert (report["findings"], report["smoke"]["way"]) == ([], "overlay")
    assert report["smoke"]["ran"].endswith("the epilog removed it")
    lab.wait_idle()
    # A sweep that finds a dead job's container must ask the controller.
    left = f"/var/lib/enroot/user-{ANA.uid}/pyxis_999.4294967291"
    lab.run(["mkdir", left], "n1", ANA)
    (lab.shared / "now.toml").write_text(
        (lab.shared / "cluster.toml").read_text().replace('"enforce"', '"enforce"\nmin_age = "0s"')
    )
    command(lab, "sweep", "--cluster", "now.toml")
    assert not lab.path("n1", left).exists()


def test_a_login_node(configless):
    lab = configless
    lab.run(["bash", "-ec", block("install", "Login nodes")])
    (lab.shared / "job.sh").write_text(f"#!/bin/bash\n#SBATCH {REQUEST}\n{BOTH_WAYS}")
    for user in (ANA, BEN):
        lab.run(["enroot-lifecycle", "lint", "job.sh"], user=user)
        lab.run(["enroot", "list"], user=user)
    step = ["enroot-lifecycle", "srun", "--image", "./image.sqsh", "--", "echo", "hello"]
    assert lab.run(["salloc", "--quiet", *step], user=ANA).stdout == "hello\n"
    assert "enroot" in lab.path(None, "/usr/local/share/man/man8/enroot-lifecycle.8").read_text()
