"""The man page and the completion, read by the programs that they are for."""

import os
import subprocess
import sys

import click
import pytest

from enroot_lifecycle.cli.main import COMMANDS, cli
from enroot_lifecycle.setup import manual


@pytest.mark.needs("groff")
def test_the_man_page_has_every_command_and_option():
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=2000n"]
    result = subprocess.run(command, input=manual.text("man", cli), capture_output=True, text=True)
    assert result.stderr == ""
    for name in COMMANDS:
        found = cli.get_command(click.Context(cli), name)
        if not found.hidden:
            options = [
                o for p in found.params if isinstance(p, click.Option) and not p.hidden for o in p.opts
            ]
            section = result.stdout.partition(f"\n   {name} [OPTIONS]")[2].partition(" [OPTIONS]")[0]
            assert found.help.split("\n")[0] in " ".join(section.split())
            assert [option for option in options if option not in section] == []


@pytest.mark.parametrize(("typed", "offered"), [("unin", "uninstall"), ("install --rep", "--replace")])
def test_bash_completes_commands_and_options(typed, offered):
    script = f"""
    eval "$(enroot-lifecycle manual bash)"
    COMP_WORDS=(enroot-lifecycle {typed}) COMP_CWORD={len(typed.split())}
    _enroot_lifecycle_completion enroot-lifecycle
    echo "${{COMPREPLY[@]}}"
    """
    path = f"{os.path.dirname(sys.executable)}:{os.defpath}"
    assert subprocess.check_output(["bash", "-c", script], env={"PATH": path}, text=True) == f"{offered}\n"
