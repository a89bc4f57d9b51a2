import os
import signal
import sys
import time
import zlib
from contextlib import suppress
from typing import Any

import click
import psutil

from enroot_lifecycle.cleanup import sweep as sweeper
from enroot_lifecycle.cleanup.metrics import metrics
from enroot_lifecycle.cleanup.planner import node_name
from enroot_lifecycle.cleanup.status_json import describe, forecast_json
from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.cli.sweep_report import report_lines
from enroot_lifecycle.config import file, values
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.fleet.publish import publish
from enroot_lifecycle.linux import files
from enroot_lifecycle.provision import flatten
from enroot_lifecycle.setup.versions import identity
from enroot_lifecycle.state.events import Journal
from enroot_lifecycle.state.node import Node, is_disabled

GRACE_SECONDS = 30


def offset(host: str, spread: int) -> float:
    """The same for a node every time, so that its sweeps stay one interval apart."""
    return zlib.crc32(host.encode()) / 2**32 * spread


@click.command()
@common.cluster_option
@click.option("--dry-run", is_flag=True, help="Change nothing; list what would go.")
@common.json_option
@click.option(
    "--uid", type=click.IntRange(min=0), metavar="N", help="Only this owner, even if the account is gone."
)
@click.option(
    "--node", "name", metavar="NAME", help="This node's name in Slurm, if no prolog has noted it yet."
)
@click.option(
    "--spread", default="0", metavar="DURATION", help="First wait this node's part of the duration."
)
@click.option("--quiet", is_flag=True, help="Report only to the log.")
@across_nodes
def sweep(
    cluster: str, dry_run: bool, as_json: bool, uid: int | None, name: str | None, spread: str, quiet: bool
) -> None:
    """Remove what dead jobs left and what has gone idle."""
    time.sleep(offset(os.uname().nodename, values.duration(spread)))
    journal = Journal("sweep")
    try:
        report = _run(cluster, journal, dry_run, uid, name)
    except Exception as error:
        # Cron's mail is seldom read.
        if not dry_run:
            journal.fail(0, None, "failed", "the sweep", error)
        raise explain(error) from error
    if as_json:
        common.print_json(**_json(report))
    elif not quiet:
        common.say_all(report_lines(_json(report)))
    if report.error and not quiet:
        common.complain(report.error)
    sys.exit(1 if report.error or report.failed or report.shortfalls else 0)


def _run(cluster: str, journal: Journal, dry_run: bool, uid: int | None, name: str | None) -> sweeper.Report:
    settings = (loaded := file.load(cluster)).settings
    # An ordinary user may sweep a scratch tree of their own.
    state = settings.paths.state
    common.require_root("sweep", allowed=os.path.isdir(state) and os.stat(state).st_uid == os.geteuid())
    with suppress(psutil.Error, OSError):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)

    def give_up(*_: object) -> None:
        failure = Failure("it overran sweep.timeout", "check the node's disks")
        journal.fail(0, None, "failed", "the sweep", failure)
        os._exit(1)

    # Every wait has its deadline; this ends a sweep that a failing disk holds all the same.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(settings.sweep.timeout + GRACE_SECONDS)
    node = Node(settings, journal, create=not dry_run)
    ask = sweeper.squeue_for(node, name)
    report = sweeper.sweep(node, ask, dry_run, uid, name)
    for warning in file.pattern_warnings(settings) if dry_run else ():
        common.warn(warning)
    if dry_run and settings.cleanup.mode == "observe" and not report.error:
        try:
            report.enforced = sweeper.under_enforce(report, ask)
        except Failure as error:
            report.warnings.append(f"cannot tell what enforce would remove: {error.message}")
    signal.alarm(0)
    journal.save_counts()
    if dry_run or report.skipped or uid is not None:
        return report
    running = identity(loaded) if settings.sweep.metrics_file or settings.paths.reports else {}
    if path := settings.sweep.metrics_file:
        try:
            files.write(path, metrics(node, report, running["versions"]).encode(errors="replace"), mode=0o644)
        except OSError as error:
            failure = Failure(explain(error).message, "make its directory, or change sweep.metrics_file")
            journal.fail(0, None, "failed", "the metrics", failure)
            report.error = report.error or failure
    if os.geteuid() == 0 and not is_disabled():
        flatten.flatten_misplaced(node, ask)
    # Last, and with no lock held, since its file system may hang.
    reporting = os.geteuid() == 0 and settings.paths.reports
    if reporting and (why := publish(node, node_name(node, name), running)):
        report.error = report.error or Failure(f"cannot leave the report: {why.message}", why.hint)
    return report


def _json(report: sweeper.Report) -> dict[str, Any]:
    return {
        "dry_run": report.dry_run,
        "skipped": report.skipped,
        "asked_slurm": report.asked_slurm,
        "error": report.error and report.error.message,
        "removed": list(map(describe, report.removed)),
        "kept": [describe(d) | {"held_back": d.held, "observed": d.observed} for d in report.kept],
        "failed": [{"path": path, "reason": reason} for path, reason in report.failed.items()],
        "shortfalls": [
            {"mount": point, "bytes": a.size, "inodes": a.inodes} for point, a in report.shortfalls.items()
        ],
        "warnings": report.warnings,
        "enforce": forecast_json(report.enforced),
    }
