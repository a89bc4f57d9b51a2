"""SIGKILL before every step of the prolog, the epilog and the sweep. The next run must converge."""

import itertools

import pytest

from harness.site import run, snapshot
from lab.images import squash

JOBS = itertools.count(900_001)


@pytest.fixture(params=["extract", "store", "trusted"])
def request_text(site, request):
    (tree := site.root / "tree/etc").mkdir(parents=True)
    (tree / "release").write_text("one")
    site.configure(
        precreate={
            "strategy": "extract" if request.param == "extract" else "overlay",
            "trusted_image_dirs": [site.images] * (request.param == "trusted"),
        },
        store={"budget": "0"},
    )
    return f"enroot:main={squash(tree.parent, site.images / 'image')}"


def killed_at_each_step(start):
    """Yields a job and the steps that its run took: one more each time, until a run ends by itself."""
    for steps in itertools.count(1):
        job = next(JOBS)
        traced = start(job)
        *done, pending = [traced.step() for _ in range(steps)]
        if pending is None:
            traced.close()
            assert steps > 10
            yield job, list(filter(None, done))
            return
        traced.kill()
        yield job, done


def is_whole(site, job):
    return (site.data() / f"pyxis_main_{job}/etc/release").exists()


def name_was_changed(site, job, steps):
    """One step gives a container its name, and one takes it away."""
    calls = ("os.symlink", "os.rename", "renameat2", "os.remove")
    # Not the directory of that name inside the overlay.
    spellings = (f"'pyxis_main_{job}'", f"'{site.data()}/pyxis_main_{job}'")
    return any(name in step and step.startswith(calls, 2) for step in steps for name in spellings)


def assert_container(site, job, is_there):
    names = list(site.disk.glob(f"data/*/pyxis_main_{job}"))
    assert (is_whole(site, job), len(names)) == (is_there, is_there)


@pytest.mark.parametrize("then", ["prolog", "sweep"])
def test_a_killed_prolog(site, canary, request_text, then):
    def start(job):
        site.lose_mounts()
        run("rm", "-rf", site.disk / "data", site.state)
        return site.trace("prolog", job, comment=request_text)

    for job, steps in killed_at_each_step(start):
        assert_container(site, job, is_there=name_was_changed(site, job, steps))
        if then == "prolog":
            site.call("prolog", job, comment=request_text)
            assert is_whole(site, job)
            site.call("epilog", job)
            assert site.names() + site.overlays() == []
        site.call_sweep()
        assert site.leftovers() + site.store() == []


@pytest.mark.parametrize("killed", ["epilog", "sweep"])
def test_a_killed_clean_up(site, slurm, canary, request_text, killed):
    site.call("prolog", live := slurm.allocate(), comment=request_text)
    untouched = site.leftovers(), snapshot(site.data() / f"pyxis_main_{live}")

    def start(job):
        site.call("prolog", job, comment=request_text)
        site.container(f"pyxis_{job}.0")
        return site.trace("epilog", job) if killed == "epilog" else site.trace("sweep")

    for job, steps in killed_at_each_step(start):
        assert_container(site, job, is_there=not name_was_changed(site, job, steps))
        site.call_sweep()
        assert (site.leftovers(), snapshot(site.data() / f"pyxis_main_{live}")) == untouched
