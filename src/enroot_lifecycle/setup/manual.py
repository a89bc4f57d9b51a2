"""The man page and the shell completions, made from the commands so that they cannot drift from them."""

import inspect
from collections.abc import Iterator
from importlib.metadata import version

import click
from click.shell_completion import get_completion_class

from enroot_lifecycle.config.settings import CLUSTER_FILE, DISABLED_FILE

PROGRAM = "enroot-lifecycle"
MARK = "Rendered by enroot-lifecycle"
PATHS = {
    "man": f"/usr/local/share/man/man8/{PROGRAM}.8",
    "bash": f"/usr/local/share/bash-completion/completions/{PROGRAM}",
    "zsh": f"/usr/local/share/zsh/site-functions/_{PROGRAM}",
    "fish": f"/usr/local/share/fish/vendor_completions.d/{PROGRAM}.fish",
}
FILES = {
    CLUSTER_FILE: "The cluster file. The hooks carry their own copy of it, so install again after a change.",
    DISABLED_FILE: "While it exists, the hooks only make directories and records, and nothing is removed.",
}


def text(kind: str, program: click.Group) -> str:
    if kind == "man":
        return "".join(f"{line}\n" for line in _man_page(program))
    shell = get_completion_class(kind)
    assert shell
    completion = shell(program, {}, PROGRAM, "_ENROOT_LIFECYCLE_COMPLETE")
    # Not source(), which asks this machine's bash for its version. zsh wants the first line for itself.
    return f"{completion.source_template % completion.source_vars()}# {MARK}.\n"


def _roff(words: str) -> str:
    escaped = words.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    return r"\&" + "".join(char if char.isascii() else rf"\[u{ord(char):04X}]" for char in escaped)


def _prose(words: str) -> Iterator[str]:
    for number, paragraph in enumerate(inspect.cleandoc(words).split("\n\n")):
        yield from [".PP"] if number else []
        # This is how a command's help asks click to keep the lines of a paragraph.
        if paragraph.startswith("\b\n"):
            yield from (".nf", *map(_roff, paragraph.splitlines()[1:]), ".fi")
        else:
            yield _roff(" ".join(paragraph.split()))


def _term(term: str, meaning: str) -> Iterator[str]:
    yield from (".TP", rf"\fB{_roff(term)}\fR", _roff(" ".join(meaning.split())))


def _man_page(program: click.Group) -> Iterator[str]:
    top = click.Context(program, info_name=PROGRAM, **program.context_settings)
    yield f'.\\" {MARK}.'
    yield f'.TH {PROGRAM.upper()} 8 "" "{PROGRAM} {version(PROGRAM)}"'
    yield from (".nh", ".ad l", ".SH NAME", _roff(f"{PROGRAM} - {program.get_short_help_str(200)}"))
    yield from (".SH SYNOPSIS", _roff(" ".join([PROGRAM, *program.collect_usage_pieces(top)])))
    yield from (".SH DESCRIPTION", *_prose(program.help or ""), *_options(top), ".SH COMMANDS")
    for name in program.list_commands(top):
        if (command := program.get_command(top, name)) and not command.hidden:
            context = click.Context(command, top, name)
            yield ".SS " + _roff(" ".join([name, *command.collect_usage_pieces(context)]))
            yield from (*_prose(command.help or ""), *_options(context))
    yield ".SH EXIT STATUS"
    yield "0 for success, 1 for a failure or a finding, and 2 for bad input. doctor follows Nagios."
    yield ".SH FILES"
    for path, meaning in FILES.items():
        yield from _term(path, meaning)
    yield from (".SH SEE ALSO", ".BR slurm.conf (5),", ".BR srun (1)")


def _options(context: click.Context) -> Iterator[str]:
    for parameter in context.command.params if context.parent else context.command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield from _term(*record)
