from dataclasses import asdict
from pathlib import Path

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.cli.nodes import across_nodes
from enroot_lifecycle.cli.slurm import reports_directory
from enroot_lifecycle.config.settings import CLUSTER_FILE
from enroot_lifecycle.doctor.examine import STATUS_NAMES, UNKNOWN, Report, examine
from enroot_lifecycle.doctor.facts import gather
from enroot_lifecycle.doctor.problems import PROBLEMS
from enroot_lifecycle.doctor.smoke import smoke
from enroot_lifecycle.errors import BadInput, Failure, explain


class NagiosCommand(click.Command):
    """Nagios would take click's status for bad usage, 2, to mean that the node is critical."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            raise SystemExit(UNKNOWN) from None

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Failure, OSError) as error:
            failure = explain(error)
            # Nagios shows only standard output.
            common.say(f"UNKNOWN: {failure.message}".replace("|", "/"), err=ctx.params["as_json"])
            if failure.hint:
                common.say(f"hint: {failure.hint}", err=True)
            raise SystemExit(UNKNOWN) from None


@click.command(cls=NagiosCommand)
@click.option(
    "--cluster", metavar="FILE", help=f"A cluster file, or a profile's name.  [default: {CLUSTER_FILE}]"
)
@common.root_option("Read a node image that lies here, and skip what needs a live node.")
@common.json_option
@click.option("--one-line", "--summary", is_flag=True, help="Print one line, for Nagios, NHC or clush.")
@click.option("--smoke", "submit", is_flag=True, help="Also run one job here, and check its containers.")
@click.option(
    "--ignore",
    metavar="ID",
    multiple=True,
    type=click.Choice(list(PROBLEMS)),
    help="Leave out the findings with this id. May be repeated.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    default=25,
    show_default=True,
    type=click.IntRange(1, 3600),
    help="Give up on the checks after this long.",
)
@across_nodes
def doctor(
    cluster: str | None,
    root: Path,
    as_json: bool,
    one_line: bool,
    submit: bool,
    ignore: tuple[str, ...],
    timeout: int,
) -> None:
    """Find what is wrong with this node's Slurm, Pyxis, enroot and hooks.

    Exits 0 if nothing is, 1 for a warning, 2 for a critical finding, and 3 if it cannot tell.
    """
    report = Report()
    try:
        if submit and root != Path("/"):
            raise BadInput("--smoke needs a live node", "leave out --root")
        if root == Path("/") and cluster is None and reports_directory(CLUSTER_FILE, None):
            raise BadInput(
                "this login node has no hooks to check", "add --nodes, or run it on a compute node"
            )
        report = examine(root, cluster, timeout)
        if submit:
            smoke(gather(root, cluster), report)
    except Exception as error:
        failure = explain(error)
        report.errors.append({"check": "doctor", "reason": failure.message})
        if not (one_line or as_json):
            common.complain(failure)
    report.findings = [finding for finding in report.findings if finding.id not in ignore]
    if as_json:
        common.print_json(status=STATUS_NAMES[report.status], **asdict(report))
    else:
        common.say_all([report.summary(alone=one_line), *(() if one_line else report.lines())])
    raise SystemExit(report.status)
