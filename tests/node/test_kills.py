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
    """Yields a job id after each kill, a step later each time, until a run ends before its step."""
    for steps in itertools.count(1):
        job = next(JOBS)
        traced = start(job)
        if not all(traced.step() for _ in range(steps)):
            traced.close()
            assert steps > 10
            yield job
            return
        traced.kill()
        yield job


def is_whole(site, job):
    return (site.data() / f"pyxis_main_{job}/etc/release").exists()


def assert_whole_or_absent(site, job):
    assert is_whole(site, job) or not list(site.disk.glob(f"data/*/pyxis_main_{job}"))


@pytest.mark.parametrize("then", ["prolog", "sweep"])
def test_a_killed_prolog(site, canary, request_text, then):
    def start(job):
        site.lose_mounts()
        run("rm", "-rf", site.disk / "data", site.state)
        return site.trace("prolog", job, comment=request_text)

    for job in killed_at_each_step(start):
        assert_whole_or_absent(site, job)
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

    for job in killed_at_each_step(start):
        assert_whole_or_absent(site, job)
        site.call_sweep()
        assert (site.leftovers(), snapshot(site.data() / f"pyxis_main_{live}")) == untouched
