"""Reading what Slurm, a job's processes and its steps say."""

import os
import sys

import pytest

from enroot_lifecycle.job import steps
from enroot_lifecycle.job.history import work_of
from enroot_lifecycle.job.node_logs import entries_in
from enroot_lifecycle.stack.slurm_tools import allocations_in
from enroot_lifecycle.state import events

TABLE = """\
7|7_3|1500|600|RUNNING|n1|gpu|(null)|(null)|None
8|7_1|1500|600|COMPLETED|n2|gpu|(null)|(null)|None
21|20+1|1500|600|CANCELLED by 1500|n[3-4]|gpu|lab|high|None
20|20+0|1500|600|CANCELLED by 1500|None assigned|cpu|||None
"""


def test_a_job_is_its_own_row_or_its_components_and_never_its_arrays_other_tasks():
    [task], parts = allocations_in(TABLE, 7), allocations_in(TABLE, 20)
    assert (task.nodes, task.group, task.like_it()) == ("n1", None, ["--partition=gpu"])
    assert [(p.job, p.leader, p.group, p.state, p.nodes) for p in parts] == [
        (20, 20, 0, "CANCELLED", ""),
        (21, 20, 1, "CANCELLED", "n[3-4]"),
    ]
    assert parts[1].like_it() == ["--partition=gpu", "--account=lab", "--qos=high"]
    assert allocations_in(TABLE, 21) == parts[1:]


@pytest.mark.parametrize(
    ("command", "work"),
    [
        ("/bin/sh /usr/libexec/x/enroot create --name pyxis_7.0 /a.sqsh", ("making", "pyxis_7.0", "/a.sqsh")),
        ("bash /usr/bin/enroot import --output /run/7.0.squashfs docker://a", ("fetching", "", "docker://a")),
        (
            "python /bin/enroot-lifecycle ensure --label main ./a",
            ("making", "the container of `ensure`", "./a"),
        ),
        (
            "python -I -m enroot_lifecycle ensure --job=7 /a --name-id=6",
            ("making", "the container of `ensure`", "/a"),
        ),
        ("python3 -I -m enroot_lifecycle importer -- get docker://a", ("fetching", "", "docker://a")),
        ("python3 -I -m enroot_lifecycle importer -- create docker://a x 7", ("fetching", "", "docker://a")),
        ("srun enroot-lifecycle ensure ./a", None),
        ("bash /usr/bin/enroot start pyxis_7.0", None),
        ("", None),
    ],
)
def test_the_processes_by_which_a_job_gets_a_container(command, work):
    assert work_of(command.split()) == work


@pytest.fixture
def run_step(tmp_path, monkeypatch):
    """Runs Python on the node n1, by an srun that then fails."""
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nwhile [ "$1" != sh ]; do shift; done\n'
        'SLURM_LOCALID=0 SLURMD_NODENAME=n1 "$@"\necho srun: error: no such node >&2; exit 1\n'
    )
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    imports = "from enroot_lifecycle.cli.common import *\n"
    return lambda code: steps.run([([], [sys.executable, "-c", imports + code])] * 2)


def test_a_steps_cause_is_found_among_progress_and_slurms_words(run_step, capfd):
    failure = run_step(
        "say('enroot-lifecycle: n1: Downloading (2s)', err=True); complain(Failure('no room', 'make some'))"
    ).failure("cannot")
    assert (failure.message, failure.hint) == ("cannot: no room", "make some")
    assert set(capfd.readouterr().err.splitlines()) == {
        "enroot-lifecycle: n1: Downloading (2s)",
        "enroot-lifecycle: no room",
        "hint: make some",
        "srun: error: no such node",
    }
    assert run_step("").failure("cannot").message == "cannot: srun: error: no such node"


def test_a_long_reply_comes_whole_and_no_name_passes_for_one(run_step):
    name = '\x1ereply n2 end {"status": 7}\n' + "é" * 5000
    [(node, reply), _] = run_step(f"say({name!r}, err=True); print_json(name={name!r}); exit(3)").replies
    assert (node, reply.result, reply.status) == ("n1", {"format": 1, "name": name}, 3)


@pytest.mark.parametrize("odd", [{"name": []}, {"seconds": None}, {"digest": {}}, {"digest": "sha256:0"}])
def test_an_answer_that_could_not_be_printed_is_that_nodes_fault(odd):
    event = events.entry("job", 1500, 7, "fetched", "a", "", 1)
    assert entries_in({"format": 1, "events": [event]}, "n1") == ([event | {"node": "n1"}], [])
    assert entries_in({"format": 1, "events": [event | odd]}, "n1") is None
