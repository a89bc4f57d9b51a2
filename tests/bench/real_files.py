"""The large image as a file: the data path on a disk, and the page cache dropped before each first use."""

import os
import shutil
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from bench.tools import ENROOT_OPTIONS, medians, result
from bench.unchanged import STOCK, ways
from harness.product import entries_on
from lab.images import busybox_tree, squash
from lab.users import ANA

# A round of these benchmarks takes minutes.
ROUNDS = int(os.environ.get("ROUNDS", 3))


@contextmanager
def on_disk(product, directory):
    """As `ways`. Each node's data path and cache lie in that directory, as does its `disk` for users."""
    with tempfile.TemporaryDirectory(dir=directory) as top, ways(product) as way:
        os.chmod(top, 0o755)

        def make(*arguments, **sections):
            (disk := Path(tempfile.mkdtemp(dir=top))).chmod(0o1777)
            return way(*arguments, disk=disk, **sections)

        yield make


def go_cold():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def cold_step(way, image, user=ANA):
    """The seconds until srun has ended, and until its command had begun."""
    line = way.srun(image, "echo", "up", user=user)
    go_cold()
    began, step = time.perf_counter(), way.lab.popen(line, user=user)
    assert step.stdout.readline() == "up\n", step.communicate()
    started = time.perf_counter() - began
    assert step.wait() == 0
    ended = time.perf_counter() - began
    way.settle()
    return ended, started


def paired_medians(rounds, *works):
    columns = zip(*([work() for work in works] for _ in range(rounds)), strict=True)
    return [list(map(statistics.median, zip(*column, strict=True))) for column in columns]


@contextmanager
def peak_memory(way):
    """Of all that the node runs for a step, in MB beyond what it ran before. Shared pages count once."""
    namespace, samples, done = (
        way.lab.run(["readlink", "/proc/self/ns/net"]).stdout.strip(),
        [],
        threading.Event(),
    )

    def sample():
        total = 0
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                ours = os.readlink(f"/proc/{process.pid}/ns/net") == namespace
                if ours and process.name() != "docker-registry":
                    total += process.memory_full_info().pss
        return total / 1e6

    def watch():
        while not done.wait(0.25):
            samples.append(sample() - idle)

    idle, watcher = sample(), threading.Thread(target=watch)
    watcher.start()
    yield lambda: max(samples)
    done.set()
    watcher.join()


def first_uses(product, images):
    with on_disk(product, images["default"].parent) as way:
        ours, few, stock = (
            way(store={"budget": "90%"}),
            way(store={"budget": "90%"}, precreate={"cpus": 1}),
            way(),
        )

        def first(on, image, mode):
            os.chown(image, ANA.uid, ANA.gid)
            image.chmod(mode)
            seconds = cold_step(on, image)
            assert on.last_made() == "store"
            on.forget()
            image.chmod(0o644)
            return seconds

        for packing, image in images.items():
            cases = {"public": (ours, 0o644), "private, `precreate.cpus = 1`": (few, 0o600)}
            works = (partial(first, on, image, mode) for on, mode in cases.values())
            theirs, *mine = paired_medians(ROUNDS, partial(cold_step, stock, image), *works)
            for case, (ended, started) in zip(cases, mine, strict=True):
                result(f"Large file, first use: {packing} packing, {case}", ended, STOCK, theirs[0], 0.7)
                result("... until its command starts", started, STOCK, theirs[1], 1)


def warm_and_saved(product, image):
    with on_disk(product, image.parent) as way:
        ours, stock = way(store={"budget": "90%"}), way()
        [[theirs, _]], _ = paired_medians(1, partial(cold_step, stock, image)), ours.step(image, "true")
        stock.step(image, "--container-name=plain", "true")
        os.sync()
        warm, plain = medians(
            21,
            partial(ours.step, image, "true"),
            partial(stock.step, image, "--container-name=plain", "true"),
        )
        result("Large file, warm step", warm, STOCK, theirs, 1 / 40)
        result("Large file, warm step", warm, "a plain container that exists", plain, 1.15)
        _saves(ours, stock, image, "Large file")


def saved_without_copies(product, tree):
    """mksquashfs packs equal files once, so the large image's copies spare stock its slow compression."""
    with on_disk(product, tree.parent) as way:
        ours, stock = way(store={"budget": "90%"}), way()
        image = squash(tree, ours.disk / "once.sqsh", "-comp", "lz4", "-wildcards", "-e", "opt/part-*")
        ours.step(image, "true")
        stock.step(image, "--container-name=plain", "true")
        _saves(ours, stock, image, "Without its copies")


def _saves(ours, stock, image, what):
    def save(on, *options):
        go_cold()
        seconds = on.step(image, *options, f"--container-save={(file := on.disk / 'saved.sqsh')}", "true")
        size = file.stat().st_size
        file.unlink()
        return seconds, size / 1e6

    mine, theirs = paired_medians(ROUNDS, partial(save, ours), partial(save, stock, "--container-name=plain"))
    result(f"{what}, a step that saves", mine[0], "stock's export", theirs[0], 0.35)
    result("... the saved file", mine[1], "stock's", theirs[1], 0.5, "MB")


def versions_and_scale(product, small):
    with on_disk(product, small.parent) as way:
        ours = way(store={"budget": "90%"})
        os.chown(image := shutil.copy(small, ours.disk / "saved.sqsh"), ANA.uid, ANA.gid)

        def held():
            entries = entries_on(ours.lab, "n1")
            return sum(path.lstat().st_blocks for entry in entries for path in entry.rglob("*")) / 2000

        ours.step(image, "true")
        one = held()
        for _ in range(10):
            ours.step(image, f"--container-save={image}", "true")
        ours.step(image, "true")
        result("Space after ten saves over one file", held(), "one copy", one, 1.1, "MB")

        def first(image):
            ours.forget()
            with peak_memory(ours) as peak:
                return cold_step(ours, image)[0], peak()

        images = [_many_files(small.parent, count) for count in (30_000, 300_000)]
        fewer, more = paired_medians(ROUNDS, *(partial(first, image) for image in images))
        assert ours.last_made() == "store"
        result("First use of 300,000 small files", more[0], "30,000", fewer[0], 10)
        result("... its peak memory", more[1], "30,000", fewer[1], 10, "MB")


def _many_files(directory, count):
    if not (image := directory / f"files-{count}.sqsh").exists():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
            tree = busybox_tree(Path(top, "tree"))
            for number in range(count):
                (above := tree / f"opt/{number // 2000}/{number // 20}").mkdir(parents=True, exist_ok=True)
                (above / f"module-{number}.py").write_text(f"number = {number}\n" * 100)
            # The search for duplicates among so many files of one size would take hours.
            squash(tree, image, *ENROOT_OPTIONS, "-no-duplicates")
    return image
