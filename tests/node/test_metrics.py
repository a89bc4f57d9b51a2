"""The metrics of containers' making, and the dashboard and rules that read them."""

import json
import re
from importlib.metadata import version

import pytest
from prometheus_client import parser

from enroot_lifecycle.state import fallbacks
from harness.manual import first_column, section
from harness.product import CHECKOUT
from harness.site import run
from lab.users import ANA, BEN

SHIPPED = CHECKOUT / "deploy/prometheus"
PREFIX = "enroot_lifecycle_"
WAIT = "time_to_container_seconds"


@pytest.fixture
def scrape(site):
    """Sweeps, and gives each sample's value by its name and labels."""
    site.configure(sweep={"metrics_file": site.root / "metrics.prom"}, store={"budget": "50%"})

    def after_a_sweep():
        site.sweep()
        return {(s.name.removeprefix(PREFIX), *s.labels.values()): s.value for s in samples(site)}

    return after_a_sweep


def samples(site):
    families = parser.text_string_to_metric_families((site.root / "metrics.prom").read_text())
    return [sample for family in families for sample in family.samples]


def job_with_notes(site, job, *lines):
    """As the wrapper leaves them when the service is down."""
    site.prolog(job)
    notes = "".join(f"{action}\t{way}\tpyxis_x\t{seconds}\t/x.sqsh\twhy\n" for action, way, seconds in lines)
    run("tee", site.data() / f"{fallbacks.PREFIX}{job}", input=notes, user=ANA)
    site.epilog(job)


def test_the_first_container_of_an_image_is_a_miss_and_the_next_are_hits(site, image, scrape):
    for job, user in enumerate((ANA, ANA, BEN), 1):
        site.prolog(job, user, f"enroot:main={image} enroot:absent=/absent.sqsh")
        site.epilog(job, user)
    found = scrape()
    assert (found["store_lookups_total", "miss"], found["store_lookups_total", "hit"]) == (1, 2)
    assert found[f"{WAIT}_count", "store"] == found[f"{WAIT}_bucket", "store", "+Inf"] == 3
    logged = sum(event["seconds"] for user in (ANA, BEN) for event in site.events("made", user))
    assert found[f"{WAIT}_sum", "store"] == pytest.approx(logged, abs=0.01)
    assert found["fallbacks_total", "request"] == found["fallbacks_total", "step"] == 0


def test_unpacking_is_a_fall_back_unless_the_site_chose_it(site, image, scrape):
    for job, sections in enumerate(
        [{"pyxis": {"container_scope": "job"}}, {"precreate": {"strategy": "extract"}}], 1
    ):
        site.configure(**sections)
        site.prolog(job, comment=f"enroot:main={image}")
        site.epilog(job)
        found = scrape()
        assert (found[f"{WAIT}_count", "extract"], found["fallbacks_total", "request"]) == (job, 1)


def test_what_steps_unpacked_is_counted_once_and_their_text_is_in_no_label(site, scrape):
    made = [("made", "extract", 0.25), ("made", "enroot", 45), ("made", 'odd"} 1', 9e8)]
    job_with_notes(site, 1, *made, ("found", "found", 1), ("removed", "", 0))
    scrape()
    found = scrape()
    within = [found[f"{WAIT}_bucket", "step", bound] for bound in ("0.1", "0.25", "30", "60", "600", "+Inf")]
    assert (within, found["fallbacks_total", "step"]) == ([0, 1, 1, 2, 2, 3], 3)
    assert found[f"{WAIT}_sum", "step"] == 0.25 + 45 + 3600
    assert "odd" not in (site.root / "metrics.prom").read_text()


def test_the_metrics_and_status_say_the_version_and_the_mode(site, scrape):
    site.configure(cleanup={"mode": "observe"})
    assert scrape()["info", version("enroot-lifecycle"), "observe"] == 1
    status, sha256 = (
        json.loads(site.cli("status", "--json").stdout),
        run("sha256sum", site.cluster).stdout[:64],
    )
    assert (status["version"], status["mode"], status["cluster_sha256"]) == (
        version("enroot-lifecycle"),
        "observe",
        sha256,
    )
    assert (
        f"version {status['version']}, mode observe, cluster file {sha256[:12]}\n"
        in site.cli("status").stdout
    )


def test_the_manual_the_dashboard_and_the_rules_name_only_what_is_written(site, scrape):
    site.container("pyxis_mine")
    written = {name for name, *_ in scrape()}
    for name in ("dashboard.json", "alerts.yml", "alerts-test.yml"):
        named = set(re.findall(rf"{PREFIX}(\w+)", (SHIPPED / name).read_text()))
        assert named and (name, named - written) == (name, set())
    families = re.findall(rf"^# TYPE {PREFIX}(\w+)", (site.root / "metrics.prom").read_text(), re.M)
    assert sorted(families) == sorted(first_column(section("reference", "Metrics"))[1:])


@pytest.mark.needs("promtool")
def test_every_panel_shows_something_from_a_real_nodes_metrics(site, image, scrape):
    site.container("pyxis_mine")
    before = scrape()
    site.prolog(2, comment=f"enroot:main={image}")
    scrape()
    run("promtool", "check", "metrics", input=(site.root / "metrics.prom").read_text())

    def series(sample):
        labels = ",".join(
            f"{key}={json.dumps(value)}" for key, value in (sample.labels | {"instance": "n1"}).items()
        )
        first = before[(sample.name.removeprefix(PREFIX), *sample.labels.values())]
        return {"series": f"{sample.name}{{{labels}}}", "values": f"{first:f} {sample.value:f}"}

    def gives_numbers(target):
        # NaN fails the comparison, and a series goes if it lacks a label that the legend names.
        expression, labels = (
            target["expr"].replace("$instance", ".+").replace("$__range", "1h"),
            re.findall(r"{{(\w+)}}", target["legendFormat"]),
        )
        for label in labels:
            expression = f"({expression}) unless on ({label}) vector(0)"
        return {
            "expr": f"count(({expression}) >= 0) > bool 0",
            "eval_time": "15m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }

    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    case = {
        "interval": "15m",
        "input_series": list(map(series, samples(site))),
        "promql_expr_test": [gives_numbers(target) for panel in panels for target in panel["targets"]],
    }
    (cases := site.root / "panels.json").write_text(json.dumps({"tests": [case]}))
    assert case["promql_expr_test"] and "SUCCESS" in run("promtool", "test", "rules", cases).stdout
