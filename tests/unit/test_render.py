"""`render`. After a deliberate change to the output, run with UPDATE_GOLDEN=1 and read the diff."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.product import toml

GOLDEN = Path(__file__).with_name("golden")
HOSTILE = "a'b\"c $(touch pwned) `touch pwned`;% \\% \\\\ {{ 7*7 }} #*é’"  # noqa: RUF001


def render(cluster, out, *more):
    command = [sys.executable, "-m", "enroot_lifecycle", "render", "--cluster", cluster, "--out", out, *more]
    return subprocess.run(command, capture_output=True, text=True, umask=0o077)


def contents(top):
    return {
        str(p.relative_to(top)): (p.read_text(), os.access(p, os.X_OK)) for p in top.rglob("*") if p.is_file()
    }


@pytest.mark.parametrize("name", [path.stem for path in GOLDEN.glob("*.toml")])
def test_the_output_is_the_golden_one(tmp_path, name):
    assert render(GOLDEN / f"{name}.toml", tmp_path).returncode == 0
    if os.environ.get("UPDATE_GOLDEN"):
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        shutil.copytree(tmp_path, GOLDEN / name).chmod(0o755)
    assert contents(tmp_path) == contents(GOLDEN / name)


def test_the_same_input_gives_the_same_bytes_and_modes_under_any_umask(tmp_path):
    for out in "ab":
        render("default", tmp_path / out)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o644, 0o755}


def test_a_wrong_file_exits_2_and_nothing_is_written(tmp_path):
    (tmp_path / "c.toml").write_text("[cleanup]\nmod = 'observe'")
    result = render(tmp_path / "c.toml", tmp_path / "out")
    assert (result.returncode, result.stdout, os.listdir(tmp_path)) == (2, "", ["c.toml"])
    assert (
        result.stderr == f"enroot-lifecycle: {tmp_path}/c.toml: cleanup.mod: unknown key\n"
        "hint: did you mean cleanup.mode?\n"
    )


@pytest.fixture
def hostile(tmp_path):
    """A tree rendered from odd values, with an interpreter that notes its arguments."""
    python = tmp_path / HOSTILE
    python.write_text(f"#!/bin/sh\nprintf '%s\\0' \"$@\" >{tmp_path}/arguments\n")
    python.chmod(0o755)
    (tmp_path / "c.toml").write_text(toml({"hooks": {"python": python}, "cleanup": {"keep": [HOSTILE]}}))
    assert render(tmp_path / "c.toml", tmp_path / "out").returncode == 0
    return tmp_path / "out"


def test_values_stay_text_in_a_hook(hostile, tmp_path):
    subprocess.run([hostile / "etc/slurm/prolog.d/50-enroot-lifecycle"], env={}, check=True)
    *_, hook, settings, _ = (tmp_path / "arguments").read_text().split("\0")
    assert (hook, json.loads(settings)["cleanup"]["keep"]) == ("prolog", [HOSTILE])


@pytest.mark.needs("shellcheck")
def test_rendered_shell_passes_shellcheck(hostile):
    scripts = [
        path
        for top in (hostile, GOLDEN)
        for path in top.rglob("*")
        if path.is_file() and os.access(path, os.X_OK)
    ]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert (len(scripts) >= 6, result.stdout, result.returncode) == (True, "", 0)


@pytest.mark.parametrize(
    ("data", "warning"),
    [("/run/user/$EUID/enroot/data", "logind"), ("${HOME}/enroot/data", "NFS"), ("/raid/$UID", "")],
)
def test_a_risky_path_renders_with_a_warning(tmp_path, data, warning):
    (tmp_path / "c.toml").write_text(toml({"paths": {"data": data}}))
    result = render(tmp_path / "c.toml", tmp_path / "out")
    assert (result.returncode, bool(result.stderr), warning in result.stderr) == (0, bool(warning), True)
