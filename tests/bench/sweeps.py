"""Planning on a crowded node, and deleting."""

from bench.hooks import new_site
from bench.tools import medians, python_start, result, timed
from harness.controller import Controller
from harness.site import run
from lab.users import ANA, USERS


def crowd(site, containers, processes):
    """Each on top of those that are there."""
    for number in containers:
        site.container(f"pyxis_named-{number}x", USERS[number % len(USERS)], idle_days=1)
    site.hold(
        f"exec 3< <(exec tail -f --pid=$$ /dev/null); "
        f"for n in $(seq {processes}); do busybox cat <&3 >/dev/null & done; exec sh",
        ANA,
    )


def planning(product):
    with new_site(product) as empty, new_site(product) as site:

        def plan(on):
            command = [product / "enroot-lifecycle", "sweep", "--dry-run", "--cluster", on.cluster]
            return lambda: timed(lambda: run(*command))

        crowd(site, range(1000), 2000)
        start, base, ours = medians(15, python_start(product / "python"), plan(empty), plan(site))
        result("Planning for 1,000 containers and 2,000 processes", ours - base, "Python's start", start, 20)
        crowd(site, range(1000, 10_000), 18_000)
        later_base, tenfold = medians(5, plan(empty), plan(site))
        result("Planning at ten times that size", tenfold - later_base, "the above", ours - base, 12)
        peak = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
        command = [product / "enroot-lifecycle", "sweep", "--dry-run", "--quiet", "--cluster", site.cluster]
        kibibytes = int(run(product / "python", "-c", peak, *command).stdout)
        result("Memory at that size", kibibytes * 1024 / 1e6, "the limit", 100, 1, "MB")


def deleting(product, image):
    with Controller() as controller, new_site(product, controller.squeue) as site:
        site.prolog(1)
        site.epilog(1)
        names = [site.data() / f"pyxis_900{number}.4294967291" for number in range(3)]

        def after_unpacking(remove):
            for name in names:
                run("unsquashfs", "-d", name, image, user=ANA)
            return remove()

        def sweep():
            before = len(site.events())
            site.sweep()
            assert site.names() == []
            return sum(event["seconds"] for event in site.events()[before:])

        ours, theirs = medians(
            5,
            lambda: after_unpacking(sweep),
            lambda: after_unpacking(lambda: timed(lambda: run("rm", "-rf", *names, user=ANA))),
        )
        result("Deleting three containers", ours, "`rm -rf`", theirs, 1.2)
