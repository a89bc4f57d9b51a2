"""The hooks, with and without a container."""

import itertools
import os
import shutil
from contextlib import closing

from bench.tools import medians, python_start, result, timed
from harness.site import Site, run
from lab.users import ANA, BEN, USERS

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
            result(f"{name}, no container", seconds, "Python's start", start, 3)
        assert site.squeue_calls() == 0


def with_containers(product, large, small):
    with new_site(product) as site:
        start = python_start(product / "python")
        life(site)

        def empty_the_store():
            run("rm", "-rf", *site.store(), *site.store_path().glob("v2/*/use.*"))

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

        def second_user():
            job = next(JOBS)
            seconds = timed(lambda: site.prolog(job, BEN, f"enroot:main={large}"))
            assert (site.data(BEN) / f"pyxis_main_{job}/etc/rc").exists()
            site.epilog(job, BEN)
            assert site.leftovers(BEN) == [], site.events(user=BEN)
            run("rm", "-r", site.data(BEN), site.store_path() / f"v2/{BEN.uid}")
            return seconds

        ours, second, theirs = medians(5, cold, second_user, create)
        peer = "`enroot create`" if shutil.which("enroot") else "`unsquashfs`"
        result("Prolog, image never seen", ours, peer, theirs, 1.15)
        result("Prolog, a second user's first container", second, peer, theirs, 1 / 20)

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
        result("Prolog, image in the store", warm, "Python's start", base, 7)
        result("Warm prolog, image 10 times larger", warm, "the smaller one", smaller, 1.2)
        result("Epilog of a job that wrote little", epilog, "`rm -rf`", sorted(removals)[2], 0.25)

        def used():
            return (os.statvfs(site.ram).f_blocks - os.statvfs(site.ram).f_bfree) * 4096 / 2**20

        empty_the_store()
        jobs = {next(JOBS): USERS[number % 3] for number in range(64)}
        for prolog in [site.start("prolog", job, jobs[job], f"enroot:main={large}") for job in jobs]:
            site.wait(prolog)
        made = [event for user in USERS for event in site.events("made", user) if event["job"] in jobs]
        assert len(made) == 64
        assert all((site.data(jobs[job]) / f"pyxis_main_{job}/bin/python").is_symlink() for job in jobs)
        unpackings = sum("unpacked" in event["reason"] for event in made)
        result("Unpackings for 64 prologs at once", unpackings, "images", 1, 1, "")
        for job in list(jobs)[10:]:
            site.epilog(job, jobs[job])
        ten = used()
        for job in list(jobs)[:10]:
            site.epilog(job, jobs[job])
        empty_the_store()
        run("unsquashfs", "-d", unpacked, large, user=ANA)
        result("Space for 10 jobs of three users", ten, "one unpacked image", used(), 1.05, "MiB")

        trusted = shutil.copy(large, site.images)
        site.configure(precreate={"trusted_image_dirs": [site.images]})

        def never_seen():
            os.utime(trusted)
            return life(site, trusted)[0]

        base, ours = medians(31, start, never_seen)
        assert site.events("made")[-1]["strategy"] == "trusted"
        result("Prolog, trusted image never seen", ours, "Python's start", base, 10)


def many_epilogs(product, image):
    with new_site(product) as site:

        def processor_time():
            jobs = [next(JOBS) for _ in range(64)]
            for job in jobs:
                site.prolog(job, comment=f"enroot:main={image}")
            before = os.times()
            for epilog in [site.start("epilog", job) for job in jobs]:
                site.wait(epilog)
            assert site.leftovers() == []
            return sum(os.times()[2:4]) - sum(before[2:4])

        def crowded():
            holding = "for n in $(seq 1000); do exec {fd}</etc/passwd; done; "
            holding += "exec 3< <(exec tail -s0.1 -f --pid=$$ /dev/null)"
            holder = site.hold(
                f"ulimit -n 2000; {holding}; for n in $(seq 126); do cat <&3 >/dev/null & done; exec sh", ANA
            )
            seconds = processor_time()
            site.release(holder)
            return seconds

        busy, idle = medians(3, crowded, processor_time)
        result("CPU time of 64 epilogs at once, 128,000 open files", busy, "an idle node", idle, 2)
