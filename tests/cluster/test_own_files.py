"""Image files that jobs write: `pull --output`, and `--container-save`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from enroot_lifecycle.images import output_file
from harness.product import serve
from lab.users import ANA

pytestmark = pytest.mark.pyxis

SHOW = ["srun", "-wn2", "--container-image=./out/app.sqsh", "cat", "/etc/release"]


@pytest.fixture
def lab(cluster, registry):
    def push(release):
        (cluster.tree / "etc/release").write_text(f"{release}\n")
        return registry.push(cluster.tree, "app:1")

    def pull(image, *options, node="n1", output="out/app.sqsh", check=True):
        command = ["enroot-lifecycle", "pull", "--output", output, *options, image]
        return cluster.run(command, node, ANA, check=check)

    cluster.push, cluster.pull, cluster.file = push, pull, cluster.shared / "out/app.sqsh"
    cluster.run(["srun", "-N2", "mkdir", "-p", "out"], user=ANA)
    return cluster


def identity(path):
    return path.stat().st_ino, path.stat().st_ctime_ns


def test_of_many_pulls_one_imports_and_the_file_follows_the_tag(lab, registry):
    image = lab.push("one")
    with ThreadPoolExecutor() as pool:
        pulls = list(pool.map(lambda node: lab.pull(image, node=node), lab.nodes * 2))
    assert {each.stdout for each in pulls} == {f"{lab.file}\n"}
    said = "".join(each.stderr for each in pulls)
    assert [said.count(words) for words in (": imported", "Writing", "holds it already")] == [1, 1, 3]
    assert (os.listdir(lab.file.parent), lab.file.stat().st_mode & 0o777) == (["app.sqsh"], 0o644)
    assert lab.run(SHOW, user=ANA).stdout == "one\n"
    # The kernel reads it too.
    lab.run(["sh", "-c", "mount --mkdir -o ro out/app.sqsh /mnt/x && umount /mnt/x"], "n1")

    first, digest = identity(lab.file), output_file.origin_of(str(lab.file)).digest
    registry.fail(503)
    lab.pull(f"{image.removesuffix(':1')}@{digest}")
    registry.fail(None)
    lab.pull(image, "--refresh")
    assert identity(lab.file) == first

    old = lab.file.read_bytes()
    with lab.file.open("rb") as reader:
        lab.pull(lab.push("two"))
        assert reader.read() == old
    assert lab.run(SHOW, user=ANA).stdout == "two\n"

    # Appending leaves a file that no longer is the image.
    stamp = lab.file.read_bytes()[-output_file.STAMP_BYTES :]
    lab.run(["mksquashfs", "tree/etc/release", lab.file, "-no-recovery"], user=ANA)
    with lab.file.open("ab") as file:
        file.write(stamp)
    assert lab.pull(image).stderr.count("from the cache") == 1
    assert lab.file.read_bytes().endswith(stamp) and output_file.origin_of(str(lab.file))


def test_a_pull_that_fails_or_is_killed_leaves_the_old_file(lab, registry):
    image = lab.push("one")
    lab.run(["sh", "-c", "echo old >out/app.sqsh; mkfifo pipe; ln -s out/app.sqsh link"], user=ANA)

    def refusal(*arguments, **options):
        ran = lab.pull(*arguments, check=False, **options)
        assert (os.listdir(lab.file.parent), lab.file.read_text(), ran.stdout) == (["app.sqsh"], "old\n", "")
        return ran.returncode, ran.stderr.splitlines()[-2].removeprefix("enroot-lifecycle: ")

    assert refusal(f"{image}0") == (1, f"{image}0: the registry has no such image (404)")
    assert refusal(image, output="pipe") == (2, "pipe is not a regular file")
    assert refusal(image, output="out") == (2, "out is not a regular file")
    assert refusal(image, output="/no/x") == (1, "cannot write /no/x: there is no directory /no")
    assert refusal(image, output="/etc/x") == (1, "cannot write /etc/x: permission denied")
    assert refusal(image, "--shared") == (2, "--output and --shared do not go together")

    registry.fail("stall", "blobs")
    killed = lab.popen(["enroot-lifecycle", "pull", "-o", "link", image], "n1", ANA)
    lab.until(lambda: registry.requests("blobs"), "the import")
    killed.kill()
    killed.wait()
    assert lab.file.read_text() == "old\n"
    registry.fail(None)
    lab.pull(image, output="link")
    assert os.listdir(lab.file.parent) == ["app.sqsh"] and (lab.shared / "link").is_symlink()

    lab.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "/mnt/small"], "n1")
    lab.run(["sh", "-c", "echo old >/mnt/small/x"], "n1", ANA)
    full = lab.pull(image, output="/mnt/small/x", check=False)
    assert full.returncode == 1 and "cannot write /mnt/small/x: no space left on device" in full.stderr
    assert [(path.name, path.read_text()) for path in lab.path("n1", "/mnt/small").iterdir()] == [
        ("x", "old\n")
    ]


def test_the_file_follows_the_tag_of_a_registry_that_tells_no_digest(lab, registry):
    registry.fail("no digest")
    lab.pull(image := lab.push("one"))
    first = identity(lab.file)
    lab.pull(image, node="n2")
    assert identity(lab.file) == first
    lab.pull(lab.push("two"))
    assert lab.run(SHOW, user=ANA).stdout == "two\n"


def test_a_steps_saves_are_in_the_jobs_log_and_a_failed_one_keeps_the_image(cluster, product):
    serve(cluster, product)
    cluster.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "size=6M", "tmpfs", "/mnt/small"], "n1")
    step = "srun --container-writable --container-save=/mnt/small/x.sqsh --container-image"
    job = cluster.sbatch(
        f"{step}=./image.sqsh sh -c 'echo one >/note'\n"
        f"{step}=/mnt/small/x.sqsh sh -c 'echo two >/note; head -c 8000000 /dev/urandom >/big'\n"
        "srun --container-image=/mnt/small/x.sqsh cat /note; ls -A /mnt/small",
        "-wn1",
    )
    assert (cluster.wait(job), cluster.output(job).splitlines()[-2:]) == ("COMPLETED", ["one", "x.sqsh"])
    assert "the old file is as it was" in cluster.output(job)
    log = json.loads(cluster.run(["enroot-lifecycle", "log", "--json", "--job", job], "n1", ANA).stdout)
    saved, failed = [event for event in log["events"] if event["action"] in ("saving", "saved", "failed")]
    assert (saved["action"], saved["name"]) == ("saved", f"pyxis_{job}.0")
    assert (failed["action"], failed["name"]) == ("failed", f"pyxis_{job}.1")
    assert "/mnt/small/x.sqsh: no space left on device" in failed["reason"]
