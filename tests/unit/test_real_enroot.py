"""How the rendered wrapper finds the enroot behind it, with stand-ins that say which one ran."""

import subprocess

import pytest

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import WRAPPER
from enroot_lifecycle.setup import public_wrapper
from enroot_lifecycle.setup.tree import render
from enroot_lifecycle.stack.enroot import Enroot
from harness.product import toml

REAL = """#!/bin/bash

# Copyright (c) NVIDIA CORPORATION
printf '%s\\n' "$0" "$@"
[ "$1" != env ] || exec env
[ "$1" != fail ] || { cat >&2; exit 42; }
"""
# Both reach a container through stock enroot. The wrapper itself must not run the function.
ODD = {"spark.home": "/opt", "BASH_FUNC_read%%": "() { echo the function ran; }"}


class Directories:
    """Each holds an `enroot`."""

    def __init__(self, top):
        self.top = top

    def path(self, name):
        return self.top / name / "enroot"

    def script(self, name, text=REAL):
        self.path(name).parent.mkdir(exist_ok=True)
        self.path(name).write_text(text)
        self.path(name).chmod(0o755)

    def wrapper(self, *names, program=None, leaving=False):
        """With no package behind it."""
        enroot = {"wrapper": True, "program": program and self.path(program)}
        text = toml({"enroot": enroot, "hooks": {"python": "/nonexistent/python"}})
        content = render(file.Cluster(file.parse(text), text))[WRAPPER]
        for name in names:
            self.script(name, (public_wrapper.leaving(content) if leaving else content).data.decode())

    def run(self, names, *arguments, **options):
        path = ":".join([*(str(self.top / name) for name in names), "/usr/bin", "/bin"])
        return subprocess.run(
            ["enroot", *arguments],
            env={"PATH": path, **ODD},
            capture_output=True,
            text=True,
            timeout=60,
            **options,
        )

    def ran(self, *names):
        return [line.removeprefix(f"{self.top}/") for line in self.run(names, "version").stdout.splitlines()]


@pytest.fixture
def places(tmp_path):
    found = Directories(tmp_path)
    found.script("real")
    return found


def test_it_runs_the_next_enroot_on_the_path_past_its_own_copies(places):
    places.wrapper("libexec", "local")
    places.script("a b*")
    assert places.ran("libexec", "local", "libexec", "real") == ["real/enroot", "version"]
    assert places.ran("local", "nothing", "a b*", "real") == ["a b*/enroot", "version"]


@pytest.mark.parametrize(
    ("program", "wanted"), [("opt", "opt"), ("local", "real"), ("link", "real"), ("gone", "real")]
)
def test_the_named_program_holds_unless_it_is_the_wrapper_or_has_gone(places, program, wanted):
    places.wrapper("local", program=program)
    places.script("opt")
    places.path("link").parent.mkdir()
    places.path("link").symlink_to(places.path("local"))
    assert places.ran("local", "real") == [f"{wanted}/enroot", "version"]


def test_an_enroot_that_is_installed_over_one_copy_serves_the_other(places):
    places.wrapper("libexec", "local")
    places.script("local")
    assert places.ran("libexec", "local", "real") == ["local/enroot", "version"]


@pytest.mark.parametrize("order", [("site", "local"), ("local", "site")])
def test_a_sites_script_that_calls_the_wrapper_runs_once(places, order):
    places.wrapper("local")
    places.script("site", f'#!/bin/sh\necho site\nexec {places.path("local")} "$@"\n')
    assert places.ran(*order, "real") == ["site", "real/enroot", "version"]


@pytest.mark.parametrize(
    "arguments", [("env",), ("fail", "", "a b", "*", "$(id)"), ("start", "--help"), ("remove", "--help"), ()]
)
def test_the_caller_and_enroot_see_no_difference(places, arguments):
    def outcome(*names):
        result = places.run(names, *arguments, input="typed\n")
        lines = [
            line for line in result.stdout.splitlines() if not line.startswith(("PATH=", "_=", "SHLVL="))
        ]
        return result.returncode, sorted(lines), result.stderr

    places.wrapper("local")
    assert outcome("local", "real") == outcome("real")


@pytest.mark.parametrize(("program", "wanted"), [(None, "real"), ("local", "real"), ("opt", "opt")])
def test_the_package_calls_enroot_past_the_wrapper(places, program, wanted):
    places.wrapper("local")
    places.script("opt")
    environment = {"PATH": f"{places.top}/local:{places.top}/real"}
    assert Enroot(program and str(places.path(program)), environment).program == str(places.path(wanted))


def test_a_wrapper_that_is_leaving_makes_no_container(places):
    places.wrapper("local", leaving=True)
    assert public_wrapper.LEAVING in places.path("local").read_bytes()
    arguments = ["create", "--name", "pyxis_7.0", "image.sqsh"]
    assert places.run(["local", "real"], *arguments).stdout.split() == [str(places.path("real")), *arguments]
