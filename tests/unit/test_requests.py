"""What a job's comment and options ask for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enroot_lifecycle.stack.requests import PYXIS_OPTION, read_requests

SITE = [{"label": "main", "image": "/site.sqsh", "partitions": ["gpu"]}]


def asked(**environment):
    requests, refusals = read_requests({"SLURM_JOB_WORK_DIR": "/work", **environment}, 7, SITE)
    return [(request.name, request.image) for request in requests], len(refusals)


@pytest.mark.parametrize(
    ("comment", "requests", "refusals"),
    [
        ("", [], 0),
        ("about enroot: nothing", [], 1),
        ("x" * 100_000, [], 0),
        ("myenroot:a=/a", [], 0),
        ("first\tenroot:a=/a=b\r\nenroot:b.1=../b last", [("a_7", "/a=b"), ("b.1_7", "/work/../b")], 0),
        ("enroot:a=./a enroot:a=./a", [("a_7", "/work/a")], 0),
        ("enroot:a=/a enroot:a=/b", [("a_7", "/a")], 1),
        ("enroot:=/a enroot:-a=/a enroot:é=/a enroot:a:exec=/a", [], 4),
        (" ".join(f"enroot:{n}=/a" for n in range(8)), [(f"{n}_7", "/a") for n in range(8)], 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_comment(comment, requests, refusals):
    assert asked(SLURM_JOB_COMMENT=comment) == (requests, refusals)


def test_the_jobs_own_request_overrides_its_partitions():
    assert asked(SLURM_JOB_PARTITION="gpu") == ([("main_7", "/site.sqsh")], 0)
    assert asked(SLURM_JOB_PARTITION="gpu", SLURM_JOB_EXTRA="enroot:main=/a") == ([("main_7", "/a")], 0)
    assert asked(SLURM_JOB_PARTITION="gp") == ([], 0)


@pytest.mark.parametrize(
    ("name", "made"),
    [("x", True), ("x:auto", True), ("x:no_exec", True), ("x:create", False), ("x:exec", False), ("", False)],
)
def test_pyxiss_options(name, made):
    assert asked(**{PYXIS_OPTION + "name": name, PYXIS_OPTION + "image": "./a"}) == (
        [("x", "/work/a")] * made,
        0,
    )


@given(st.text(), st.text())
def test_no_text_gives_a_name_that_leaves_the_directory(label, name):
    requests, _ = asked(
        SLURM_JOB_COMMENT=f"enroot:{label}=/a", **{PYXIS_OPTION + "name": name, PYXIS_OPTION + "image": "/a"}
    )
    assert all("/" not in name and name.isprintable() for name, _ in requests)
