from dataclasses import asdict

import click

from enroot_lifecycle.cli import common
from enroot_lifecycle.lint.checks import check_file


@click.command()
@common.json_option
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
def lint(scripts: tuple[str, ...], as_json: bool) -> None:
    """Check a job script's use of containers, before it waits in the queue."""
    findings = [finding for script in scripts for finding in check_file(script)]
    if as_json:
        common.print_json(findings=list(map(asdict, findings)))
    else:
        common.say_all(line for finding in findings for line in finding.lines())
    if findings:
        raise SystemExit(1)
