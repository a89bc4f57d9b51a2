"""`savings`, on real first uses and on a log with known figures."""

import json
import time

import pytest

from enroot_lifecycle.cleanup import savings
from enroot_lifecycle.state import events
from enroot_lifecycle.state.directory import State
from lab.users import ANA, BEN

HIT = {"unpacked": False, "image_bytes": 1000, "first_use_seconds": 61}


def figures(site, *options):
    found = json.loads(site.cli("savings", "--json", *options).stdout)
    return [found[name] for name in savings.FIGURES]


def log(site, ago, job=1, action="made", seconds=1, source="service", user=ANA, **more):
    journal = events.Journal(source)
    journal.state = State(str(site.state))
    entry = events.entry(source, user.uid, job, action, f"pyxis_{ago}", "why", seconds, **more)
    journal.write(entry | {"time": time.time() - ago})


def test_a_hit_is_reckoned_from_its_images_first_use_whoever_made_that(site, image, command):
    site.configure(store={"budget": "50%"})
    for job, user in enumerate((BEN, ANA, ANA), 1):
        site.prolog(job, user, f"enroot:main={image}")
        site.epilog(job, user)
    [first], hits = site.events("made", BEN), site.events("made")
    assert first["unpacked"] and 0 < first["first_use_seconds"] <= first["seconds"]
    assert first["image_bytes"] == json.loads(site.cli("status", "--json").stdout)["items"][0]["bytes"]
    spared = pytest.approx(sum(max(0, first["first_use_seconds"] - e["seconds"]) for e in hits), abs=0.011)
    freed = sum(event["bytes"] for user in (ANA, BEN) for event in site.events("emptied", user))
    assert figures(site) == [3, 2, 0, spared, spared, 2 * first["image_bytes"], freed]
    site.sweep()
    assert [json.loads(command("savings", "--json", user=user))["hits"] for user in (ANA, BEN)] == [2, 0]
    printed = site.cli("savings").stdout
    assert printed.startswith("An estimate for all jobs") and "67% (2 unpacked nothing)" in printed


def test_what_counts_and_for_how_much(site):
    log(site, 100, unpacked=True, image_bytes=1000, first_use_seconds=61, seconds=62)
    # It waited for that unpacking.
    log(site, 99, job=2, seconds=62, **HIT)
    # Two steps side by side, and one later.
    for ago in (50, 49.9, 30):
        log(site, ago, **HIT)
    log(site, 20, unpacked=False, strategy="trusted")
    log(site, 19, source="job")
    log(site, 18, job=None, source="warm")
    log(site, 17, strategy="store")
    log(site, 16, action="found")
    log(site, 15, action="emptied", bytes=70)
    log(site, 14, action="removed", kind="layer", bytes=7)
    for damage in ({"image_bytes": "many"}, {"first_use_seconds": float("inf")}, {"job": [1]}):
        log(site, 13, **HIT | damage)
    assert figures(site) == [7, 5, 1, 180, 120, 4000, 77]


def test_the_figures_outlast_the_log_and_are_counted_once_everywhere(site):
    (top := site.root / "reports").mkdir()
    site.configure(sweep={"metrics_file": site.root / "metrics.prom"}, paths={"reports": top})
    for days in (400, 40, 3, 0):
        log(site, days * 86400, **HIT)
    site.sweep()
    # A job's notes come late, with an earlier time.
    log(site, 7200, source="job")
    site.sweep()
    site.sweep()
    (site.state / f"users/{ANA.uid}/{events.FILE}").unlink()
    log(site, 1, job=2, **HIT)
    periods = ("1h", "1d", "7d", "366d")
    assert [figures(site, "--since", since)[0] for since in periods] == [2, 3, 4, 5]
    site.sweep()
    assert [figures(site, "--reports", "--since", since)[0] for since in periods] == [2, 3, 4, 5]
    assert "reports under 5m old: n1" in site.cli("savings", "--reports").stdout
    metrics = (site.root / "metrics.prom").read_text()
    assert "_savings_steps_total 6\n" in metrics and "_savings_waiting_seconds_total 300\n" in metrics


@pytest.mark.parametrize("stored", ['{"format": 2, "rows": 1}', '{"format": 1, "rows": [["x"], 2]}', "{"])
def test_a_damaged_ledger_is_made_again_and_a_newer_one_is_left(site, stored):
    log(site, 1, **HIT)
    (ledger := site.state / f"users/{ANA.uid}/{savings.FILE}").write_text(stored)
    site.sweep()
    assert (figures(site)[0], ledger.read_text() == stored) == (1, '"format": 2' in stored)


@pytest.mark.parametrize("since", ["0", "2y", "400d", "yesterday"])
def test_a_period_that_cannot_be_answered_is_refused(site, since):
    result = site.cli("savings", "--since", since, check=False)
    assert result.returncode == 2 and "hint: " in result.stderr
