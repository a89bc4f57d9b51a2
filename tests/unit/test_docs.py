"""The manual's reference matches the program."""

import inspect
import re

import click
import pytest

from enroot_lifecycle import api
from enroot_lifecycle.cli.main import COMMANDS, cli
from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.state import locks
from harness.manual import PAGES, blocks, first_column, page, section
from harness.product import CHECKOUT

SHOWN = {name: command for name in COMMANDS if not (command := cli.get_command(None, name)).hidden}


def test_every_command_is_in_the_reference_and_every_option_in_its_help():
    assert sorted(first_column(section("reference", "Commands"))) == sorted(SHOWN)
    for command in SHOWN.values():
        options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
        assert [option.opts for option in options if not option.help] == []


@pytest.mark.parametrize("name", sorted(SHOWN.keys() - {"srun", "once", "stage"}))
def test_the_manual_gives_a_command_only_options_that_it_has(name):
    """Those three pass any other option on to srun."""
    text = "".join(path.read_text() for path in PAGES)
    calls = " ".join(re.findall(rf"(?:`|enroot-lifecycle ){name}( [^`#|\n]*)", text))
    known = {word for option in SHOWN[name].params for word in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r" (--\w[\w-]*)", calls)) - known == set()


def test_every_key_is_in_the_reference_with_its_default():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (?:`(.*?)`|none) \|", section("reference", "Keys"), re.M)
    assert sorted(key for key, _ in rows) == sorted(
        f"{name}.{key}" for name in file.KEYS for key in file.KEYS[name]
    )
    for key, default in rows:
        name, field = key.split(".")
        if default:
            assert file.parse(f"{key} = {default}").to_json() == Settings().to_json(), key
        else:
            assert getattr(getattr(Settings(), name), field) is None, key


def test_the_python_api_is_as_documented():
    def spelled(function):
        def parameter(found):
            default = "…" if found.name == "program" else repr(found.default)
            return found.name if found.default is found.empty else f"{found.name}={default}"

        parameters = map(parameter, inspect.signature(function).parameters.values())
        return f"{function.__name__}({', '.join(parameters)})"

    functions = filter(inspect.isfunction, (getattr(api, name) for name in api.__all__))
    assert sorted(first_column(section("jobs", "Python API"))) == sorted(map(spelled, functions))


def test_the_python_and_toml_examples_run():
    [python], [toml] = blocks("python", "jobs"), blocks("toml", "reference")
    exec(python, {})
    assert file.parse(toml).precreate.containers[0]["label"] == "torch"


def test_every_message_under_troubleshooting_is_one_of_ours():
    sources = [*(CHECKOUT / "src").rglob("*.py"), *(CHECKOUT / "templates").rglob("*.j2")]
    everything = "".join(path.read_text() for path in sources)
    messages = first_column(section("troubleshooting", "From enroot-lifecycle"))
    assert messages and [message for message in messages if message not in everything] == []


def test_the_tour_of_the_source_names_what_is_there():
    package, text = CHECKOUT / "src/enroot_lifecycle", page("development")
    for name in re.findall(r"`(\w+/[a-z_/]+\.py)`", text):
        assert (package / name).exists() or (CHECKOUT / name).exists(), name
    rows = re.findall(r"^\| (?:User|Root) \| `(.*?)` \| (.*?) \|", text, re.M)
    assert rows
    for name, functions in rows:
        for function in re.findall(r"(\w+)`", functions):
            assert f"def {function}(" in (package / name).read_text(), (name, function)


def test_the_locks_are_listed_in_their_order():
    [line] = [line for line in section("development", "Locks").splitlines() if line.startswith("`task`")]
    named = re.findall(r"^def (\w+)", inspect.getsource(locks), re.M)
    assert list(dict.fromkeys(re.findall(r"`(\w+)`", line))) == named


def test_every_make_target_exists():
    targets = {
        line.split()[2]
        for block in blocks("console")
        for line in block.splitlines()
        if line.startswith("$ make")
    }
    assert targets and targets <= set(re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
