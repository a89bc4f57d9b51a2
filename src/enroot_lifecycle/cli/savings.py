import os
import time
from collections.abc import Iterator, Mapping

import click

from enroot_lifecycle import text
from enroot_lifecycle.cleanup import savings as ledgers
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.config import values
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.state.directory import State


def start_of(since: str) -> int:
    if not 0 < (seconds := values.duration(since)) <= ledgers.KEPT_SECONDS:
        raise BadInput(
            f"--since {since} is not between 1s and 366d", "nodes keep their figures for that long"
        )
    return ledgers.start_of_period(time.time() - seconds, time.time())


@click.command()
@common.cluster_option
@click.option("--since", default="30d", show_default=True, metavar="DURATION", help="The period, up to now.")
@common.json_option
@across_nodes
def savings(cluster: str, since: str, as_json: bool) -> None:
    """Estimate the waiting and the space that have been saved. Users see their own."""
    start, state = start_of(since), State(common.load_settings(cluster).paths.state, create=False)
    uids = [os.geteuid()] if os.geteuid() else state.users()
    figures = ledgers.totals((row for uid in uids for row in ledgers.read(state, uid).rows), start)
    if as_json:
        return common.print_json(since=start, **figures)
    common.say_all(lines(figures, start, os.uname().nodename))


def lines(figures: Mapping[str, float], start: float, where: str) -> Iterator[str]:
    steps, hits, unmeasured = (int(figures[name]) for name in ("steps", "hits", "unmeasured"))
    whose = "your jobs" if os.geteuid() else "all jobs"
    yield f"An estimate for {whose} on {where}, since {time.strftime('%F %R', time.localtime(start))}:"
    rows = {
        "steps served": f"{steps:,}",
        "hit rate": f"{hits / steps:.0%} ({hits:,} unpacked nothing)" if steps else "-",
        "waiting spared": text.duration(figures["waiting_seconds"]),
        "node-hours spared": f"{figures['node_seconds'] / 3600:,.2f}",
        "space spared": f"{text.size(figures['spared_bytes'])} of copies not written",
        "space reclaimed": text.size(figures["reclaimed_bytes"]),
    }
    yield from (f"  {label:19}{value}" for label, value in rows.items())
    yield "Each hit is taken to spare what its image's first unpacking took on that node."
    if unmeasured:
        yield f"Hits that count for no time, since no unpacking of their image was measured: {unmeasured:,}."
