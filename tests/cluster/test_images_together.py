"""`stage`, the shared caches, and lazy and trusted images, in their combinations."""

import pytest

from harness import squashfuse
from harness.product import deploy, logged, network_directory, serve
from harness.registry import Registry
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

pytestmark = [pytest.mark.pyxis, pytest.mark.lazy]

LAZY = {"first_use": "lazy"}


@pytest.fixture(scope="module")
def lab(product):
    with Lab() as lab:
        lab.run(["ln", "-s", squashfuse.copy_to(lab.shared / "squashfuse"), "/usr/local/sbin/"])
        serve(lab, product)
        lab.tree, lab.registry = busybox_tree(lab.shared / "tree"), Registry(lab)
        always = {"enroot": {"wrapper": True}, "store": {"budget": "50%"}}
        lab.deploy = lambda **sections: deploy(lab, product, **always | sections)
        yield lab


def push(lab, name):
    (lab.tree / "etc/release").write_text(f"{name}\n")
    return lab.registry.push(lab.tree, f"{name}:1")


def command(lab, *words, **who):
    return lab.run(["enroot-lifecycle", *words], timeout=120, **who).stdout.strip()


def made(lab, image, script="true", user=ANA):
    job = lab.sbatch(
        f"srun --container-image='{image}' --container-writable sh -ec '{script}'", "-wn1", user=user
    )
    assert lab.wait(job) == "COMPLETED", lab.output(job)
    [event] = logged(lab, "n1", job, "made")
    return event


@pytest.mark.parametrize(
    ("compression", "said", "strategy"),
    [("gzip", "a trusted image, which needs no unpacking", "trusted"), ("lzma", "unpacked", "store")],
)
def test_stage_unpacks_what_the_kernel_cannot_mount_from_the_sites_cache(lab, compression, said, strategy):
    images = {"shared": f"{lab.shared}/site", "squash_options": ["-comp", compression]}
    lab.deploy(images=images, precreate=LAZY)
    command(lab, "pull", "--shared", image := push(lab, compression))
    downloads = lab.registry.requests("blobs")
    assert command(lab, "stage", image, "-N2", user=ANA) == f"n[1-2]: ready: {said}"
    assert (made(lab, image, user=BEN)["strategy"], lab.registry.requests("blobs")) == (strategy, downloads)


@pytest.mark.needs("bindfs")
def test_what_one_member_stages_serves_the_team(lab):
    lab.deploy(images={"cache": f"{network_directory(lab)}/team-$(id -g)"}, precreate=LAZY)
    assert command(lab, "stage", image := push(lab, "team"), "-N2", user=ANA) == "n[1-2]: ready: unpacked"
    # The configuration and the layer
    assert len(downloads := lab.registry.requests("team/blobs")) == 2
    assert (
        made(lab, image, user=BEN)["strategy"] == "layers"
        and lab.registry.requests("team/blobs") == downloads
    )


def test_an_image_that_the_team_has_as_a_file_is_staged_as_that(lab):
    lab.deploy(images={"cache": f"{lab.shared}/team-$(id -g)"}, precreate=LAZY)
    command(lab, "pull", image := push(lab, "file"), user=BEN)
    downloads = lab.registry.requests("blobs")
    assert made(lab, image, user=BEN)["strategy"] == "lazy"
    assert command(lab, "stage", image, "-N2", user=ANA) == "n[1-2]: ready: unpacked"
    assert (made(lab, image, user=BEN)["strategy"], lab.registry.requests("blobs")) == ("store", downloads)


def test_a_staged_file_keeps_its_name_and_gets_its_modes_corrected(lab):
    lab.deploy(precreate={"trusted_owners": [ANA.name]})
    (lab.tree / "opt/closed").mkdir(parents=True, mode=0o555)
    squash(lab.tree, lab.path(None, "/tmp/My Build.sqsh"))
    path = command(lab, "stage", "/tmp/My Build.sqsh", "-wn1", user=ANA).partition("--container-image=")[2]
    event = made(lab, path, "ls -ld /opt/closed | grep ^drwx")
    assert event["strategy"] == "trusted" and "my-build-sqsh" in event["reason"]


def test_an_image_that_its_user_overwrites_drains_no_node_under_job_scope(lab):
    lab.deploy(precreate=LAZY, pyxis={"container_scope": "job"})
    lab.configure(plugstack="container_scope=job")
    for number in range(400):
        (lab.tree / f"many/{number}/{'x' * 200}").mkdir(parents=True, exist_ok=True)
    lab.run(["install", "-m644", "-o", ANA.uid, squash(lab.tree, lab.shared / "new.sqsh"), "own.sqsh"])
    script = (
        "srun --container-image=./own.sqsh --container-name=x true\n"
        "dd if=/dev/urandom of=own.sqsh conv=notrunc bs=$(stat -c %s own.sqsh) count=1"
    )
    job = lab.sbatch(script, "-wn1")
    assert lab.wait(job) == "COMPLETED", lab.output(job)
    lab.until(lambda: not lab.run(["squeue", "-h"]).stdout, "the epilog")
    assert lab.node_states()["n1"] == "idle", lab.slurmd_log("n1")[-1500:]
