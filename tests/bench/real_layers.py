"""The large image in a registry on loopback, beside containerd, `enroot load` and stock Pyxis."""

import json
import random
import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

from bench.large_image import BYTES, PARTS
from bench.real_files import ROUNDS, cold_step, go_cold, on_disk, peak_memory
from bench.tools import medians, result, timed
from bench.unchanged import IMPORTS, STOCK
from harness.layers import LocalRegistry, layer
from harness.product import entries_on
from harness.site import run
from lab.users import BEN

HOST = "localhost:5001"
FIRST, NEW_TAG, DEEP = (f"{HOST}#{name}" for name in ("large:1", "large:2", "deep:1"))


def fill_registry(tree):
    if (storage := tree.with_name("registry")).exists():
        return storage

    def archive(*words):
        return subprocess.check_output(["tar", "-C", tree, "--owner=0", "--group=0", "-c", *words])

    started, aside = [], storage.with_suffix(".unfinished")
    site = SimpleNamespace(
        root=tree.parent, spawn=lambda *words, **more: started.append(subprocess.Popen(words, **more))
    )
    try:
        registry, base = LocalRegistry(site, aside), archive("--exclude=./opt/part-*", ".")
        parts, dice = [archive(f"opt/part-{part}") for part in range(PARTS)], random.Random(0)
        for tag in (1, 2):
            registry.push(
                f"large:{tag}", base, *parts, layer(("opt/application", dice.randbytes(BYTES // 100)))
            )
        # Python must look through them all for each of its packages.
        above = (
            layer((f"opt/packages/other{number}/__init__.py", ""), (f"usr/lib/{number}", ""))
            for number in range(99)
        )
        registry.push("deep:1", base, *above)
    finally:
        for process in started:
            process.kill()
            process.wait()
    return aside.rename(storage)


def _serve(way, storage):
    lab = way.lab
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": HOST},
    }
    (file := lab.shared / "registry.yml").write_text(json.dumps(config))
    lab.popen(["docker-registry", "serve", file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    lab.until(lambda: lab.run(["ss", "-Hltn", "sport = :5001"]).stdout, "the registry")
    with open(lab.path(None, lab.enroot_conf), "a") as conf:
        conf.write("ENROOT_ALLOW_HTTP y\n")
    return way


def _containerd(way):
    """The seconds of its pulls of both tags."""
    lab, socket = way.lab, "/run/containerd.sock"
    (config := lab.shared / "containerd.toml").write_text(
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
    )
    places = [
        "--config",
        config,
        "--root",
        way.disk / "containerd",
        "--state",
        "/run/containerd",
        "--address",
        socket,
    ]
    lab.popen(["containerd", *places], "n1", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    lab.until(
        lambda: not lab.run(["ctr", "-a", socket, "version"], "n1", check=False).returncode, "containerd"
    )
    seconds = []
    for image in (FIRST, NEW_TAG):
        go_cold()
        pull = ["ctr", "-a", socket, "images", "pull", "--plain-http", image.replace("#", "/")]
        seconds.append(timed(partial(lab.run, pull, "n1", timeout=1800)))
    return seconds


def _held(way):
    return int(run("du", "-scB1", *entries_on(way.lab, "n1")).stdout.split()[-2]) / 1e6


def pulls(product, storage):
    """The peers run once each, since one of their pulls takes minutes."""
    with on_disk(product, storage.parent) as way:
        stock = _serve(way(), storage)
        stock_first, stock_new = (cold_step(stock, image)[0] for image in (FIRST, NEW_TAG))
        stock.end_job()
        stock.lab.configure(plugstack="use_enroot_load=1")
        stock.lab.run(["sh", "-c", "rm -rf /var/cache/enroot/*/*"], "n1")
        loading = cold_step(stock, FIRST)[0]
        pulled = _containerd(stock) if shutil.which("containerd") else None
    with on_disk(product, storage.parent) as way:
        ours = _serve(way(store={"budget": "90%"}), storage)

        def afresh():
            ours.forget()
            ours.lab.run(["sh", "-c", "rm -rf /var/cache/enroot/*/*"], "n1")

        def first():
            afresh()
            return cold_step(ours, FIRST)[0]

        [mine] = medians(ROUNDS, first)
        assert ours.last_made() == "layers"
        result("Layers, first step", mine, STOCK, stock_first, 0.2)
        result("Layers, first step", mine, "`use_enroot_load=1`", loading, 0)
        one, new_tag = _held(ours), cold_step(ours, NEW_TAG)[0]
        both, second = _held(ours), cold_step(ours, FIRST, BEN)[0]
        if pulled:
            result("Layers, first step", mine, "containerd's pull", pulled[0], 0.5)
            result("Layers, a new tag that changes 1%", new_tag, "containerd's pull", pulled[1], 0)
        result("Layers, a new tag that changes 1%", new_tag, STOCK, stock_new, 1 / 40)
        result("... its space", both - one, "the new layer", BYTES / 100 / 1e6, 1.1, "MB")
        result("Layers, a second user's first step", second, STOCK, stock_first, 1 / 12)
        result("... the store after it", _held(ours), "before", both, 1, "MB")
        afresh()
        with peak_memory(ours) as peak:
            ours.step(FIRST, "true")
        result("Layers, peak memory of a pull", peak(), "the limit", 200, 1, "MB")


def later_steps(product, storage, file):
    with on_disk(product, storage.parent) as way:
        ours = _serve(way(store={"budget": "90%"}), storage)
        for image in (FIRST, DEEP, file):
            ours.step(image, "true")
        go_cold()

        def in_a_new_job(image):
            ours.end_job()
            return ours.step(image, "true")

        for what, rounds, step in (
            ("", 21, lambda image: ours.step(image, "true")),
            (", as a job's first", 11, in_a_new_job),
        ):
            layers, flat = medians(rounds, partial(step, FIRST), partial(step, file))
            result(f"Layers, a later step{what}", layers, "a warm step on a file", flat, 1.25)
        layers, flat = medians(7, *(partial(ours.step, image, *IMPORTS) for image in (DEEP, file)))
        result("Importing large Python packages through 100 layers", layers, "one entry", flat, 1.1)
