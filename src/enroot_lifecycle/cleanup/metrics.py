"""Metrics for node_exporter's textfile collector. No label holds a user's text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from enroot_lifecycle.cleanup.savings import FIGURES
from enroot_lifecycle.cleanup.sweep import Report
from enroot_lifecycle.state.node import Node, is_disabled
from enroot_lifecycle.state.tallies import BOUNDS, STEP
from enroot_lifecycle.store import backends

KINDS = ("container", "overlay", "image", "layer", "pulled", "import", "staging", "trash", "other")
RESULTS = (*backends.NAMES, "extract", "found", "refused")
WAYS = (*backends.NAMES, "extract", STEP)
SAVINGS = (
    "Containers that were made for jobs.",
    "Those for which nothing was unpacked.",
    "Hits on an image whose unpacking was never measured.",
    "An estimate of the waiting that the hits spared.",
    "The same, with a job's steps that started together counted once.",
    "The size of the copies that the hits did not write.",
    "Space that removals freed.",
)

# What follows the family's name, the labels, and the value.
Sample = tuple[str, Mapping[str, str], float]


def _written(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> str:
    def quoted(value: str) -> str:
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    name = f"enroot_lifecycle_{name}"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
    for suffix, labels, value in samples:
        pairs = ",".join(f"{label}={quoted(text)}" for label, text in labels.items())
        lines.append(f"{name}{suffix}{pairs and '{' + pairs + '}'} {value}")
    return "\n".join(lines) + "\n"


def _family(name: str, meaning: str, values: float | Mapping[str, float], label: str = "") -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    if isinstance(values, Mapping):
        return _written(name, kind, meaning, [("", {label: key}, value) for key, value in values.items()])
    return _written(name, kind, meaning, [("", {}, values)])


def _waits(counters: Counter[str]) -> Iterator[Sample]:
    for way in WAYS:
        within = 0
        for bound in BOUNDS:
            within += counters[f"waits {way} {bound}"]
            yield "_bucket", {"way": way, "le": bound}, within
        yield "_sum", {"way": way}, counters[f"wait_seconds {way}"]
        yield "_count", {"way": way}, within


def metrics(node: Node, report: Report, versions: Mapping[str, str | None]) -> str:
    """`versions` has the release of the command, the hooks and the service."""
    counters, sweep = Counter(node.state.note("counters")), node.state.note("sweep")
    items = [decision.item for decision in report.kept]
    disks = list(report.planner.disks.values()) if report.planner else []

    def each(counter: str, keys: tuple[str, ...]) -> dict[str, float]:
        return {key: counters[f"{counter} {key}"] for key in keys}

    held = {
        kind: sum(item.size or 0 for item in items if item.kind == kind)
        for kind in ("image", "layer", "pulled", "import")
    }
    # An overlay holds what was written to its container.
    containers = [item for item in items if item.kind in ("container", "overlay")]
    if report.planner:
        report.planner.measure_all(containers)
        held["container"] = sum(map(report.planner.size_of, containers))
    missing = [amount for point, amount in report.shortfalls.items() if any(d.point == point for d in disks)]
    running = {"version": str(versions["command"]), "mode": node.settings.cleanup.mode}
    families = [
        _written("info", "gauge", "The release, and cleanup.mode.", [("", running, 1)]),
        _written(
            "part_info",
            "gauge",
            "The release that each part of the node runs.",
            [("", {"part": part, "version": version}, 1) for part, version in versions.items() if version],
        ),
        _family(
            "items", "Things on the node.", {k: sum(item.kind == k for item in items) for k in KINDS}, "kind"
        ),
        _family("held_bytes", "Space held.", held, "kind"),
        _family("held_back", "Items that are due for removal but blocked.", sum(d.held for d in report.kept)),
        _family(
            "disk_used_bytes",
            "Space used on each file system that holds containers, images or layers.",
            {d.point: d.space.used for d in disks},
            "mountpoint",
        ),
        _family("disk_free_bytes", "Space left there.", {d.point: d.space.free for d in disks}, "mountpoint"),
        _family(
            "ram_used_bytes",
            "The part of the used space that is in RAM.",
            sum(d.space.used for d in disks if d.in_ram),
        ),
        _family("shortfall_bytes", "Space that could not be freed.", sum(a.size for a in missing)),
        _family("shortfall_inodes", "Inodes that could not be freed.", sum(a.inodes for a in missing)),
        _family("freed_bytes_total", "Space freed.", counters["freed_bytes"]),
        _family("removed_total", "Things removed.", each("removed", KINDS[:7]), "kind"),
        _family("removal_failures_total", "Removals that failed.", counters["removal_failures"]),
        _family("leaks_total", "Items that a dead job left for a sweep to remove.", counters["leaks"]),
        _family("precreates_total", "Requests for a container.", each("precreates", RESULTS), "result"),
        _family(
            "precreate_seconds_total", "Time spent on those.", each("precreate_seconds", RESULTS), "result"
        ),
        _written("time_to_container_seconds", "histogram", "How long a container took.", _waits(counters)),
        _family(
            "store_lookups_total",
            "Overlays on the store, by whether the image was there.",
            each("store_lookups", ("hit", "miss")),
            "result",
        ),
        _family(
            "fallbacks_total",
            "Containers that were unpacked because no overlay could be made.",
            each("fallbacks", ("request", STEP)),
            "asker",
        ),
        *(
            _family(f"savings_{name}_total", meaning, round(counters[f"savings {name}"], 2))
            for name, meaning in zip(FIGURES, SAVINGS, strict=True)
        ),
        _family("disabled", "Whether the disabled file exists.", int(is_disabled())),
        _family("last_sweep_timestamp_seconds", "When a sweep last ended.", sweep.get("time") or 0),
        _family("last_good_sweep_timestamp_seconds", "When a sweep last succeeded.", sweep.get("good") or 0),
    ]
    return "".join(families)
