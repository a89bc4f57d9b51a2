"""Reading what Slurm, a job's processes and its steps say."""

import json

import pytest

from enroot_lifecycle.cli import job_log
from enroot_lifecycle.job.history import work_of
from enroot_lifecycle.job.steps import failure_of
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
            "python3 -I -m enroot_lifecycle importer --briefly -- get docker://a",
            ("fetching", "", "docker://a"),
        ),
        (
            "python /bin/enroot-lifecycle ensure --label main ./a",
            ("making", "the container of `ensure`", "./a"),
        ),
        (
            "python -I -m enroot_lifecycle ensure --job=7 /a --name-id=6",
            ("making", "the container of `ensure`", "/a"),
        ),
        ("python3 -I -m enroot_lifecycle.job.importer get docker://a", ("fetching", "", "docker://a")),
        ("srun enroot-lifecycle ensure ./a", None),
        ("bash /usr/bin/enroot start pyxis_7.0", None),
        ("", None),
    ],
)
def test_the_processes_by_which_a_job_gets_a_container(command, work):
    assert work_of(command.split()) == work


def test_a_steps_cause_is_found_among_progress_and_slurms_words():
    failure = failure_of(
        "cannot",
        "enroot-lifecycle: n1: Downloading (2s)\n"
        + "enroot-lifecycle: no room\nhint: make some\n" * 2
        + "enroot-lifecycle: n1: a#b:1: from the cache\nsrun: error: n2: task 1: Exited with exit code 1\n",
    )
    assert (failure.message, failure.hint) == ("cannot: no room", "make some")
    assert failure_of("cannot", "srun: error: no such node\n").message == "cannot: srun: error: no such node"


@pytest.mark.parametrize("odd", [{"name": []}, {"seconds": None}, {"digest": {}}, {"digest": "sha256:0"}])
def test_an_answer_that_could_not_be_printed_is_that_nodes_fault(odd):
    def read(event):
        return job_log._entries("n1", [json.dumps({"format": 1, "events": [event]})])

    event = events.entry("job", 1500, 7, "fetched", "a", "", 1)
    assert read(event) == (
        [event | {"node": "n1"}],
        [],
    )
    with pytest.raises(ValueError):
        read(event | odd)
