"""A registry's image as layers, by every way in, under the real Pyxis."""

import pytest

from harness.layers import layer
from harness.product import deploy, logged, network_directory, serve
from harness.registry import Registry
from lab.cluster import Lab
from lab.images import busybox_tree
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

IMPORTER = "importer=/usr/libexec/enroot-lifecycle/importer"
ALWAYS = {"enroot": {"wrapper": True}, "pyxis": {"importer": True}, "store": {"budget": "50%"}}


@pytest.fixture(scope="module")
def lab(product):
    with Lab() as lab:
        serve(lab, product, **ALWAYS)
        lab.tree, lab.registry = busybox_tree(lab.shared / "tree"), Registry(lab)
        yield lab
        lab.wait_idle()


def push(lab, name):
    return lab.registry.push(lab.tree, f"app:{name}", layer("etc", ("etc/release", f"{name}\n")))


def errors(lab):
    return (lab.shared / f"errors-{lab.latest}").read_text()


def run_job(lab, script, *options, **who):
    """The lines that it prints, and how its containers on n1 were made."""
    lab.latest = job = lab.sbatch(
        f"set -e; exec 2>errors-$SLURM_JOB_ID\n{script}", *options or ["-wn1"], **who
    )
    assert lab.wait(job) == "COMPLETED", errors(lab)
    return lab.output(job).splitlines(), [event["strategy"] for event in logged(lab, "n1", job, "made")]


def test_a_request_ensure_and_warm_stand_on_layers(lab):
    show = "srun --container-name={}:no_exec cat /etc/release".format
    request = f"--comment=enroot:main={push(lab, 'request')}"
    assert run_job(lab, show("main_$SLURM_JOB_ID"), "-wn1", request) == (["request"], ["layers"])
    ensured = f"name=$(enroot-lifecycle ensure {push(lab, 'ensure')})\n{show('$name')}"
    assert run_job(lab, ensured) == (["ensure"], ["layers"])
    assert "for 1 layer(s), and reused 1 of 2" in errors(lab)
    for said in ("is now in", "is already in"):
        assert (
            said
            in lab.run(["enroot-lifecycle", "warm", image := push(lab, "warm"), "--user=ana"], "n1").stdout
        )
    downloads = lab.registry.requests("GET /v2/app/blobs")
    assert run_job(lab, f"srun --container-image={image} cat /etc/release") == (["warm"], ["layers"])
    assert lab.registry.requests("GET /v2/app/blobs") == downloads


def test_a_named_container_keeps_its_writes_and_can_be_saved(lab):
    write = "sh -c 'echo mine >/note; rm /etc/release'"
    run_job(
        lab, f"srun --container-image={push(lab, 'named')} --container-name=dev --container-writable {write}"
    )
    script = (
        "srun --container-name=dev --container-save=./saved.sqsh cat /note\n"
        "srun --container-image=./saved.sqsh sh -c 'cat /note; test ! -e /etc/release'"
    )
    assert run_job(lab, script) == (["mine", "mine"], ["store"])


@pytest.mark.needs("bindfs")
def test_nodes_that_share_a_cache_download_each_layer_once(lab, product):
    deploy(lab, product, **ALWAYS, images={"cache": f"{network_directory(lab)}/$UID"})
    image, before = push(lab, "shared"), len(lab.registry.requests("blobs"))
    assert run_job(lab, f"srun --container-image={image} cat /etc/release", "-N2", user=BEN) == (
        ["shared"] * 2,
        ["layers"],
    )
    # With the configuration
    assert len(lab.registry.requests("blobs")) == before + 3
    kept = {path.name.partition("-")[0] for path in (lab.shared / "exported").glob("*/v1/[!pt]*")}
    assert kept == {"image.blob", "image.layers"}
    deploy(lab, product, **ALWAYS)


@pytest.mark.pyxis("use_squashfuse", "importer")
@pytest.mark.parametrize(("more", "layered"), [("", 2), (IMPORTER, 1)], ids=["plain", "importer"])
def test_under_squashfuse_only_the_importers_unnamed_step_needs_a_file(lab, more, layered):
    lab.configure(plugstack=f"use_squashfuse=1 {more}")
    step = f"srun --container-image={push(lab, name := f'fuse{len(more)}')}"
    script = f"{step} --container-name=x_$SLURM_JOB_ID cat /etc/release\n{step} cat /etc/release"
    assert run_job(lab, script) == ([name] * 2, ["layers"] * layered)
    missing = lab.run([*f"{step}x".split(), "-wn1", "true"], user=ANA, check=False)
    assert (missing.returncode != 0, "no such image (404)" in missing.stderr) == (True, True)
    lab.wait_idle()
    assert list(lab.path("n1", "/run/pyxis").glob("*/*")) == []
