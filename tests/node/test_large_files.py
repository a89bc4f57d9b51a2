"""The first use of an image's file, and its later versions."""

import json
import os
import random
import shutil
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from enroot_lifecycle.images import squashfs
from enroot_lifecycle.linux import cgroups
from enroot_lifecycle.store.idmap import BUILDER
from harness import commands
from harness.service import Service, until
from harness.site import run, snapshot
from lab import linux
from lab.images import squash
from lab.users import ANA, BEN

JOB = 77


@pytest.fixture
def service(site, product):
    with closing(Service(site, product)) as service:
        site.call("prolog", JOB)
        service.start()
        yield service


def sources(site):
    metas = site.store_path().glob("v2/images/image.*/meta.json")
    return sorted(os.path.basename(json.loads(meta.read_text())["source"]) for meta in metas)


def run_job(site, job, image, user=ANA):
    site.call("prolog", job, user, f"enroot:main={image}")
    assert site.names(user) == [f"pyxis_main_{job}"], site.reasons("refused", user)
    site.call("epilog", job, user)


def save_over(image):
    os.rename(shutil.copy(image, f"{image}.new"), image)


# The unpacking


@pytest.mark.pyxis
@pytest.mark.parametrize("strategy", ["overlay", "extract"])
def test_several_writers_make_the_tree_that_enroot_makes(site, monkeypatch, strategy):
    dice, tree = random.Random(0), site.root / "tree"
    deep = "/".join("d" * 16)
    names = [
        "a",
        "lib/b",
        "lib/[c]*",
        "lib/ d\n",
        "#e",
        "closed/f",
        "locked/g",
        f"{deep}/h",
        "twin",
        "lib/sparse",
    ]
    for number, name in enumerate(names):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(dice.randbytes(squashfs.LARGE_FILE + number))
    os.truncate(tree / "lib/sparse", 50 << 20)
    os.setxattr(tree / "a", "user.note", b"kept")
    for name, other in (("twin", "lib/twin"), ("lib/b", "odd twin")):
        os.link(tree / name, tree / other)
    for name, mode in (("closed/f", 0), ("closed", 0), ("locked", 0o555), (deep, 0o555), ("a", 0o4755)):
        (tree / name).chmod(mode)
    run("find", tree, "-exec", "touch", "-d", "2020-02-02", "{}", "+")
    image = squash(tree, site.images / "large.sqsh", "-noD")
    monkeypatch.setattr(squashfs, "BYTES_OF_A_WRITER", 1)
    site.configure(precreate={"strategy": strategy})
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}")
    writers = [step for step in iter(prolog.step, None) if "-dest" in step]
    prolog.close()
    site.enroot("create", "-n", "stock", image)
    ours, stock = (site.data() / name for name in ("pyxis_main_7", "stock"))
    assert (len(writers), snapshot(ours, times=False)) == (4, snapshot(stock, times=False))
    times = ["-mindepth", "1", "-printf", r"%P %T@\n"]
    assert len({str(sorted(run("find", "-H", top, *times).stdout.split("\n"))) for top in (ours, stock)}) == 1
    assert os.getxattr(ours / "a", "user.note") == b"kept"


@pytest.mark.parametrize(("mode", "maker"), [(0o644, BUILDER.uid), (0o040, BUILDER.uid), (0o600, ANA.uid)])
def test_no_image_is_copied_and_no_user_can_reach_its_unpacking(site, image, mode, maker):
    os.chown(image, ANA.uid if mode == 0o600 else 0, ANA.groups[-1])
    image.chmod(mode)
    site.configure(precreate={"strategy": "overlay"})
    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to("Popen", "-dest")
    child = psutil.Process(prolog.process.pid).children(recursive=True)[-1]
    assert (child.uids().real, child.gids().real, os.listdir(f"/proc/{child.pid}/cwd")) == (
        maker,
        BUILDER.gid,
        [],
    )
    assert run("ls", f"/proc/{child.pid}/cwd/", user=ANA, check=False).returncode
    prolog.finish()
    strangers = run(
        "find", "-H", site.data() / "pyxis_main_7", "!", "(", "-uid", ANA.uid, "-gid", ANA.gid, ")"
    )
    assert (strangers.stdout, sources(site)) == ("", ["image.sqsh"])


class Paced:
    """An unsquashfs that gets on by one percent each time it is told to."""

    def __init__(self, site):
        os.mkfifo(fifo := Path("/run/pace"))
        fifo.chmod(0o666)
        self.fifo, self.script = fifo, Path("/usr/local/sbin/unsquashfs")
        self.script.write_text(
            '#!/bin/bash\ncase "$*" in *-dest*)\n'
            f'while read -r percent; do echo "$percent%"; done <{fifo} ;; esac\n'
            'exec /usr/bin/unsquashfs "$@"\n'
        )
        self.script.chmod(0o755)
        self.pipe = open(fifo, "rb+", buffering=0)  # noqa: SIM115

    def process(self):
        def find():
            found = run("pgrep", "-f", f"^/bin/bash {self.script} .*-dest", check=False).stdout.split()
            return found and psutil.Process(int(found[0]))

        return until(find, "the unpacking")

    def get_on(self):
        self.pipe.write(b"1\n")

    def cpus(self):
        self.get_on()
        rows = (
            line.split(":", 2) for line in Path(f"/proc/{self.process().pid}/cgroup").read_text().splitlines()
        )
        groups = [f"{cgroups.TOP}/{names}{path}" for _, names, path in rows if cgroups.PREFIX in path]
        files = [Path(group, name) for group in groups for name in ("cpu.max", "cpu.cfs_quota_us")]
        return next(int(each.read_text().split()[0]) for each in files if each.exists()) // cgroups.PERIOD_US


@pytest.fixture
def paced(site):
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/usr/local/sbin")
    made = Paced(site)
    yield made
    made.pipe.close()
    made.fifo.unlink()
    run("umount", "--lazy", "/usr/local/sbin")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_an_unpacking_gets_the_cpus_of_the_jobs_that_come_to_wait_for_it(site, service, image, paced):
    site.configure(precreate={"cpus": 1})
    site.call("prolog", 78, BEN)
    steps = []
    for number, (cpu, job, user) in enumerate(
        zip(os.sched_getaffinity(0), (JOB, 78), (ANA, BEN), strict=False)
    ):
        command = "taskset", "-c", cpu, service.wrapper_path, "create", "--name", f"pyxis_{job}.0", image
        steps.append(site.spawn(*command, user=user, env=service.environment(job)))
        until(lambda number=number: paced.cpus() == number + 1, f"{number + 1} CPU(s)")
    # The first job is suspended, and then cancelled.
    run("pkill", "-STOP", "--parent", steps[0].pid)
    site.call("epilog", JOB)
    paced.pipe.close()
    assert (steps[1].wait(), os.path.islink(site.data(BEN) / "pyxis_78.0")) == (0, True)
    for child in psutil.Process(steps[0].pid).children(recursive=True):
        child.send_signal(signal.SIGKILL)


def test_an_unpacking_outlasts_the_time_out_while_it_gets_on(site, service, image, paced):
    site.configure(precreate={"timeout": "6s"})
    callers = [service.create(JOB, f"pyxis_{JOB}.{number}", image).go() for number in range(2)]
    paced.process()
    # Each is a second's sign of life.
    for _ in range(8):
        paced.get_on()
        assert callers[0].receive() == ["working"]
    paced.pipe.close()
    assert ([caller.answer()[0] for caller in callers], sources(site)) == (["ok", "ok"], ["image.sqsh"])


def test_an_unpacking_that_stands_still_is_ended(site, service, image, paced):
    site.configure(precreate={"timeout": "5s"})
    assert "timed out while unpacking" in service.create(JOB, f"pyxis_{JOB}.0", image).go().refusal()
    service.settle()
    assert os.listdir(site.store_path() / "v2/images") == []


@pytest.mark.pyxis
def test_a_damaged_image_fails_as_on_stock(site, service, image):
    content = bytearray(squash(site.root / "images", site.root / "packed.sqsh").read_bytes())
    content[200:5000] = bytes(4800)
    image.write_bytes(content)
    ours = service.wrapper(JOB, "create", "--name", f"pyxis_{JOB}.0", image, check=False)
    stock = site.enroot("create", "--name", "stock", image, check=False)
    assert ours.returncode == stock.returncode != 0
    assert "uncompress failed" in ours.stderr and "unsquashfs failed" in site.reasons("refused")
    # Stock leaves the part that it has unpacked, and the next step would start on that.
    assert site.names() == ["stock"]


# Later versions


def test_a_rename_and_two_saves_leave_one_copy(site, image):
    run_job(site, 1, image)
    run_job(site, 2, image := image.rename(site.images / "renamed.sqsh"))
    for job, user in ((3, BEN), (4, ANA)):
        save_over(image)
        run_job(site, job, image, user)
    assert sources(site) == ["renamed.sqsh"]
    assert "replaced, renamed or deleted" in site.reasons("removed")


def test_an_old_version_goes_with_the_last_container_on_it(site, image):
    site.call("prolog", 1, BEN, f"enroot:main={image}")
    save_over(image)
    run_job(site, 2, image)
    assert (len(sources(site)), (site.data(BEN) / "pyxis_main_1/etc/release").read_text()) == (2, "one\n")
    site.call("epilog", 1, BEN)
    assert len(sources(site)) == 1


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        ("true", True),
        ("cp a.sqsh n; mv n a.sqsh", False),
        ("mv a.sqsh b", False),
        ("mount -t tmpfs x .", True),
    ],
)
def test_a_sweep_takes_a_version_that_no_job_has_asked_for_since(site, image, change, stays):
    run_job(site, 1, image.rename(site.images / "a.sqsh"))
    run("sh", "-ec", change, cwd=site.images)
    site.call_sweep()
    assert bool(sources(site)) == stays


def test_evict_is_for_root_and_an_entrys_only_user(site, service, image):
    def evict(user=None):
        ran = run(service.program, "evict", image.name, user=user, cwd=image.parent, check=False)
        return ran.returncode, ran.stdout.partition(",")[0].strip()

    site.call("prolog", 1, ANA, f"enroot:main={image}")
    assert evict(ANA) == evict() == (1, "an entry stays: job 1 uses it")
    site.call("epilog", 1)
    assert evict(BEN) == (0, "the store has no entry of this image")
    assert (evict(ANA), sources(site)) == ((0, "evicted 1 of the store's entries"), [])
    for job, user in ((2, ANA), (3, BEN)):
        site.call("prolog", job, user, f"enroot:main={image}")
        site.call("epilog", job, user)
    assert evict(ANA) == (1, "an entry stays: another user has used it too")
    image.unlink()
    assert (
        json.loads(commands.run("evict", "--json", image, "--cluster", site.cluster).stdout)["removed"] == 1
    )
    assert os.listdir(site.store_path() / "v2/images") == []


# Without the service


@pytest.mark.pyxis
def test_what_only_enroot_can_unpack_is_published_whole_and_logged_as_its_work(site, service, image):
    service.kill()
    run("mount", "--bind", programs := site.add_ram("programs"), "/usr/local/sbin")
    # Only we pass an image by its descriptor.
    (programs / "unsquashfs").write_text(
        '#!/bin/sh\ncase "$*" in *-dest*/proc/self/fd/*) exit 1 ;; esac\n'
        f'exec {shutil.which("unsquashfs")} "$@"\n'
    )
    (programs / "unsquashfs").chmod(0o755)
    try:
        service.wrapper(JOB, "create", "--name", name := f"pyxis_{JOB}.0", image)
    finally:
        linux.detach("/usr/local/sbin")
    site.enroot("create", "--name", "stock", image)
    assert snapshot(site.data() / name, times=False) == snapshot(site.data() / "stock", times=False)
    site.call("epilog", JOB)
    assert (site.names(), [event["strategy"] for event in site.events("made")]) == (["stock"], ["enroot"])
