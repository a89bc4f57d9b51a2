"""The hooks, with and without a container."""

import itertools
import os
import shutil
from contextlib import closing

from bench.tools import medians, python_start, result, timed
from harness.site import Site, run
from lab.users import ANA

JOBS = itertools.count(1)


def new_site(product, squeue=None):
    """The data path is in RAM, where unpacking and `rm -rf` are at their fastest."""
    site = Site(squeue)
    site.ram = site.add_ram("ram", "size=12G,nr_inodes=0")
    site.configure(
        paths={"data": f"{site.ram}/user-$UID"}, hooks={"python": product / "python"}, store={"budget": "90%"}
    )
    return closing(site)


def life(site, image=None, during=lambda job: None):
    """The times of one job's prolog and epilog."""
    job = next(JOBS)
    prolog = timed(lambda: site.prolog(job, comment=image and f"enroot:main={image}"))
    assert not image or (site.data() / f"pyxis_main_{job}/etc/rc").exists(), site.events()
    during(job)
    return prolog, timed(lambda: site.epilog(job))


def without_a_container(product):
    with new_site(product) as site:
        start, *hooks = medians(
            61, python_start(product / "python"), lambda: life(site)[0], lambda: life(site)[1]
        )
        for name, seconds in zip(("Prolog", "Epilog"), hooks, strict=True):
            result(f"{name}, no container", seconds, "Python's start", start, 4)
        assert site.squeue_calls() == 0


def with_containers(product, large, small):
    with new_site(product) as site:
        start = python_start(product / "python")
        life(site)

        def empty_the_store():
            run("rm", "-rf", *site.store())

        def cold():
            empty_the_store()
            return life(site, large)[0]

        removals, unpacked = [], site.data() / "peer"

        def create():
            if shutil.which("enroot"):
                seconds = timed(lambda: site.enroot("create", "--name", unpacked.name, large))
            else:
                seconds = timed(lambda: run("unsquashfs", "-d", unpacked, large, user=ANA))
            removals.append(timed(lambda: run("rm", "-rf", unpacked, user=ANA)))
            return seconds

        ours, theirs = medians(5, cold, create)
        result(
            "Prolog, image never seen",
            ours,
            "`enroot create`" if shutil.which("enroot") else "`unsquashfs`",
            theirs,
            1.15,
        )

        def write_a_little(job):
            run(
                "sh",
                "-c",
                "echo x >>etc/rc; mkdir new; touch new/a new/b",
                user=ANA,
                cwd=site.data() / f"pyxis_main_{job}",
            )

        life(site, small)
        base, warm, smaller, epilog = medians(
            31,
            start,
            lambda: life(site, large)[0],
            lambda: life(site, small)[0],
            lambda: life(site, large, write_a_little)[1],
        )
        result("Prolog, image in the store", warm, "Python's start", base, 8)
        result("Warm prolog, image 10 times larger", warm, "the smaller one", smaller, 1.2)
        result("Epilog of a job that wrote little", epilog, "`rm -rf`", sorted(removals)[2], 0.25)

        def used():
            return (os.statvfs(site.ram).f_blocks - os.statvfs(site.ram).f_bfree) * 4096 / 2**20

        empty_the_store()
        jobs = [next(JOBS) for _ in range(64)]
        for prolog in [site.start("prolog", job, comment=f"enroot:main={large}") for job in jobs]:
            site.wait(prolog)
        made = [event for event in site.events("made") if event["job"] in jobs]
        assert len(made) == 64 and all(
            (site.data() / f"pyxis_main_{job}/bin/python").is_symlink() for job in jobs
        )
        result(
            "Unpackings for 64 prologs at once",
            sum("unpacked" in event["reason"] for event in made),
            "images",
            1,
            1,
            "",
        )
        for job in jobs[10:]:
            site.epilog(job)
        ten = used()
        for job in jobs[:10]:
            site.epilog(job)
        empty_the_store()
        run("unsquashfs", "-d", unpacked, large, user=ANA)
        result("Space for 10 jobs at once", ten, "one unpacked image", used(), 1.05, "MiB")

        trusted = shutil.copy(large, site.images)
        site.configure(precreate={"trusted_image_dirs": [site.images]})

        def never_seen():
            os.utime(trusted)
            return life(site, trusted)[0]

        base, ours = medians(31, start, never_seen)
        assert site.events("made")[-1]["strategy"] == "trusted"
        result("Prolog, trusted image never seen", ours, "Python's start", base, 10)


def wrapper(product):
    with new_site(product) as site:
        site.configure(enroot={"wrapper": True, "program": "/bin/true"})
        script = site.root / "out/usr/libexec/enroot-lifecycle/bin/enroot"
        wrapped, bare = medians(
            101, *(lambda p=p: timed(lambda: run(p, "list", "-f")) for p in (script, "/bin/true"))
        )
        result("Time that the enroot wrapper adds", wrapped - bare, "the limit", 0.01, 1)
