"""Lists of hosts, and the folding of answers, sound or not."""

import json
import subprocess
import sys
import time

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from enroot_lifecycle.cli.sweep_report import report_lines
from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.fleet import answers, clush, doctor, hosts, log, ssh, status
from enroot_lifecycle.state import events
from harness.site import run

DISK = {"mount": "/raid", "used_bytes": 1, "free_bytes": 9, "used_inodes": 0, "free_inodes": 0, "full": False}
IMAGE = {"kind": "image", "name": "image.1", "source": "/a.sqsh", "bytes": 5, "goes": False}
STATUS = {
    "versions": {},
    "items": [IMAGE],
    "filesystems": [DISK],
    "ram_bytes": 0,
    "last_good_sweep": None,
    "disabled": False,
    "warnings": [],
    "enforce": None,
    "version": "1",
    "cluster_sha256": "0" * 64,
    "mode": "enforce",
}
FINDING = {
    "id": "x",
    "severity": "warning",
    "file": "/f",
    "line": 2,
    "message": "m",
    "symptom": "s",
    "fix": "f",
}
DOCTOR = {
    "faster": None,
    "status": "WARNING",
    "findings": [FINDING],
    "skipped": [],
    "errors": [],
    "containers": {
        "way": "store",
        "reason": "fast",
        "why_not": {"lazy": "off"},
        "steps": "store",
        "steps_reason": "",
        "tried": True,
    },
    "smoke": {"way": "overlay", "reason": "", "ran": "a job"},
}
THING = {
    "kind": "container",
    "path": "/a",
    "reason": "idle",
    "bytes": 1,
    "held_back": True,
    "observed": False,
}
SWEEP = {
    "dry_run": True,
    "skipped": False,
    "removed": [THING],
    "kept": [THING],
    "failed": [THING],
    "shortfalls": [{"mount": "/raid", "bytes": 1, "inodes": 0}],
    "warnings": ["w"],
    "enforce": {"count": 1, "bytes": 1, "removed": [THING | {"path": "/b"}]},
}
EVENT = events.entry("prolog", 1, 7, "made", "main_7", "overlay", 0.5)


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERSHELL_CFGDIR", str(tmp_path))
    return tmp_path


def answer(read, content, node="n1", exit_code=0):
    printed = content if isinstance(content, bytes) else json.dumps({"format": 1, **content}).encode()
    return answers.understand(node, ssh.Capture(exit_code, bytearray(ssh.MARK + printed)), read)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("n[08-10],m1", ["m1", "n08", "n09", "n10"]),
        ("n1\r\nn2\r\nn1\r\n", ["n1", "n2"]),
        ("n1, n2", ["n1", "n2"]),
        ("r[1-2]-n[1-2].dc!r1-n1.dc", ["r1-n2.dc", "r2-n1.dc", "r2-n2.dc"]),
        ("node-2024-990000", ["node-2024-990000"]),
    ],
)
def test_a_list_of_hosts_as_people_type_it(typed, names):
    assert sorted(hosts.expand(typed)) == names


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *(
            (typed, "is not a list of hosts")
            for typed in ("", " ", "n[1-", "n[3-1]", "n[a]", "n1;id", "@g$(id)", "n%h")
        ),
        *((typed, "is not a host's name") for typed in ("-v", "n1,-Ffile", "root@n1")),
        *((typed, "more than 100,000 nodes") for typed in ("n[1-999999999]", "r[1-999]n[1-999]")),
        ("n1!n1", "names no node"),
        ("@absent:gpu", "cannot look up the groups"),
    ],
)
def test_a_bad_list_of_hosts(typed, cause):
    with pytest.raises(BadInput, match=cause):
        hosts.expand(typed)


@given(
    st.sets(st.from_regex(r"[ab](0?[0-9]{1,2}(-n[0-3])?(\.dc1?)?)?", fullmatch=True), min_size=1, max_size=40)
)
def test_a_node_set_names_exactly_its_nodes(names):
    assert sorted(NodeSet(hosts.fold(names))) == sorted(names)


def test_racks_fold_too():
    names = [f"r{rack:02}n{node}" for rack in range(1, 13) for node in range(1, 19)]
    assert hosts.fold([*names[1:], "login"]) == "login,r01n[2-18],r[02-12]n[1-18]"


@pytest.mark.parametrize(
    "line", ["fanout: many", "fanout: 0", "ssh_options: -o 'x", "no colon", "ssh_user: 5%"]
)
def test_a_wrong_clush_conf_is_named(settings, line):
    (settings / "clush.conf").write_text(f"[Main]\n{line}\n")
    with pytest.raises(BadInput, match="cannot use clush") as caught:
        clush.ssh_settings()
    assert str(settings / "clush.conf") in caught.value.hint


def test_the_files_of_a_confdir_count_and_a_wrong_one_is_named(settings):
    (settings / "clush.conf").write_text("[Main]\nfanout: 3\nssh_path: sh\nconfdir: $CFGDIR/clush.conf.d\n")
    (part := settings / "clush.conf.d/site.conf").parent.mkdir()
    part.write_text("[Main]\nfanout: 7\nssh_user: admin\n[mode:sudo]\nssh_user: other\n")
    found = clush.ssh_settings()
    assert (found["fanout"], found["ssh_user"], found["connect_timeout"]) == (7, "admin", 15)
    part.write_text("[Main]\nfanout: many\n")
    with pytest.raises(BadInput, match="cannot use clush") as caught:
        clush.ssh_settings()
    assert str(part) in caught.value.hint


def test_a_missing_ssh_is_named(settings):
    (settings / "clush.conf").write_bytes(b"\xef\xbb\xbf[Main]\r\nssh_path: /absent/ssh -v\r\n")
    with pytest.raises(Failure, match="/absent/ssh is not installed"):
        clush.ssh_settings()


@pytest.mark.parametrize(("uid", "read"), [(0, False), (1500, True)])
def test_root_reads_no_settings_from_a_home_directory(monkeypatch, uid, read):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/home/ana/.config")
    monkeypatch.setattr("os.geteuid", lambda: uid)
    assert ("/home/ana/.config/clustershell/groups.conf" in clush.settings_files("groups.conf")) == read


@pytest.mark.parametrize(
    ("words", "exit_code", "cause"),
    [
        (["sweep", "--nodes="], 2, "is not a list of hosts"),
        (["sweep", "--nodes=n[", "--node=n1"], 2, "--node cannot go with --nodes"),
        (["sweep", "--node-timeout=1m"], 2, "needs --nodes or --partition"),
        (["log", "--nodes=n[", "--node-timeout=soon"], 2, "is not a duration"),
        (["status", "--nodes=n[", "--partition=main"], 2, "both choose the nodes"),
        (["doctor", "--nodes=n[", "--root=/"], 3, "UNKNOWN: --root cannot go with"),
    ],
)
def test_bad_usage(words, exit_code, cause):
    result = run(sys.executable, "-m", "enroot_lifecycle", *words, check=False)
    assert result.returncode == exit_code and cause in result.stdout + result.stderr
    assert result.stderr.splitlines()[-1].startswith("hint: ")


def test_status_puts_figures_into_bands():
    def node(age, **disk):
        return answer(
            status.read, STATUS | {"filesystems": [DISK | disk], "last_good_sweep": time.time() - age}
        ).content

    seen = {
        "n1": node(5),
        "n2": node(900, used_bytes=8),
        "n3": node(9000, used_bytes=80, free_bytes=20),
        "n4": node(90000, used_bytes=89, free_bytes=11),
        "n5": node(-60, used_inodes=7),
    }
    assert [row[1:] for row in status.rows(seen) if row[0] in ("disk", "last good sweep")] == [
        ["within 2h", "n[1-2,5] (3)"],
        ["2h to 1d ago", "n3"],
        ["over 1d ago", "n4"],
        ["/raid 90-100% of inodes", "n5"],
        ["/raid 80-89% full", "n[3-4] (2)"],
        ["/raid under 50% full", "n[1-2] (2)"],
    ]
    assert (
        status.summary(seen, 6)
        == "5 of 6 nodes answered, containers 0, images 5, held 25 B, in RAM 0 B, fullest disk 100% on n5"
    )


def test_what_only_some_nodes_report_is_shown():
    observing = answer(status.read, STATUS | {"enforce": {"count": 3, "bytes": 1024}}).content
    seen = {"n1": observing, "n2": observing, "n3": answer(status.read, STATUS).content}
    assert status.summary(seen, 3).endswith(", enforce would remove 6 and free 2 KiB")
    busy = answer(log.read, {"events": [], "under_way": [EVENT | {"action": "making"}]}).content
    assert [line.split(" ", 2)[2][:24] for line in log.lines({"n1": busy})] == ["n1: job 7: making main_7"]


def test_the_log_folds_what_nodes_did_together_and_loses_nothing():
    def node(*moments, seconds=0.5):
        return answer(
            log.read, {"events": [EVENT | {"time": moment, "seconds": seconds} for moment in moments]}
        ).content

    logs = {"n1": node(100, 150), "n2": node(101, seconds=42), "n3": node(9000)}
    assert [line.split(" ", 2)[2] for line in log.lines(logs)] == [
        "n[1-2] (2): job 7: made main_7: overlay (prolog, uid 1, 42s) slowest: n2",
        "n1: job 7: made main_7: overlay (prolog, uid 1, 0.5s)",
        "n3: job 7: made main_7: overlay (prolog, uid 1, 0.5s)",
    ]


def test_findings_that_differ_only_in_their_figures_fold():
    said = {"n1": "holds 1.9 MiB", "n2": "holds 0 B", "n3": "is release 1.2", "n4": "is release 1.3"}
    found = {
        node: doctor.read(DOCTOR | {"findings": [FINDING | {"message": words}]})
        for node, words in said.items()
    }
    assert [line for line in doctor.lines(found) if not line.startswith(" ")] == [
        "n[1-2] (2): /f:2: warning: holds 1.9 MiB (figures of n1) [x]",
        "n3: /f:2: warning: is release 1.2 [x]",
        "n4: /f:2: warning: is release 1.3 [x]",
        "n[1-4] (4): containers: store: fast",
        "n[1-4] (4): smoke: a job",
        "n[1-4] (4): smoke: an unchanged step ran on an overlay",
    ]


def test_doctor_says_how_each_node_makes_containers():
    sound = DOCTOR | {"findings": [], "smoke": None}
    slow = DOCTOR["containers"] | {"way": "extract", "reason": "slow", "why_not": {"store": "no place"}}
    found = {"n1": sound, "n2": sound, "n3": sound | {"containers": slow}, "n4": sound | {"containers": None}}
    layers = "  registry images: layers: an overlay on them, unless a cache has the image as a file"
    assert list(doctor.lines({node: doctor.read(each) for node, each in found.items()})) == [
        "n[1-2] (2): containers: store: fast",
        "  not lazy: off",
        layers,
        "n3: containers: extract: slow",
        "  not store: no place",
        layers,
    ]


@pytest.mark.parametrize(
    ("changes", "exit_code"),
    [
        ([{"findings": []}, {"findings": []}], 0),
        ([{"findings": []}, {"findings": [FINDING | {"later": 1}], "later": 1}], 1),
        ([{}, {"errors": [{"check": "c", "reason": "r"}]}], 3),
        ([{}, {"findings": None}], 3),
        ([{"findings": None}, {"findings": [FINDING | {"severity": "critical"}]}], 2),
    ],
)
def test_doctors_verdict(changes, exit_code):
    assert doctor.exit_code([answer(doctor.read, DOCTOR | change).content for change in changes]) == exit_code


@pytest.mark.parametrize(
    ("codes", "overall"), [([0, 0], 0), ([0, 1], 1), ([2, 1], 2), ([0, 137], 1), ([0, 255], 1)]
)
def test_exit_codes_keep_their_meaning(codes, overall):
    assert answers.exit_code([answer(dict, {}, exit_code=code) for code in codes]) == overall


def test_errors_that_differ_only_in_the_nodes_name_fold():
    said = {
        node: f"Banner\nssh: connect to host {node} port 22: No route to host\r\n"
        for node in ("n1", "n2", "n22")
    }
    found = [
        answers.understand(node, ssh.Capture(255, errors=text.encode()), status.read)
        for node, text in said.items()
    ]
    assert list(answers.unanswered(found)) == [
        "no answer from n[1-2,22] (3): ssh: connect to host NODE port 22: No route to host"
    ]


@pytest.mark.parametrize(
    ("printed", "error"),
    [
        *(
            (text, "cannot be read")
            for text in (
                b"[]",
                b'{"format": 1',
                b"\xff",
                b'{"format": 1, "x": NaN}',
                b'{"format": 1, "x": 1e999}',
            )
        ),
        pytest.param(b"[" * 100_000, "cannot be read", id="deep"),
        (b'{"format": 2}', "a format that this version does not know"),
        (b"", "printed nothing"),
    ],
)
def test_an_answer_that_is_not_ours(printed, error):
    found = answer(dict, printed)
    assert found.content is None and error in found.error and answers.exit_code([found]) == 1


def damaged(value):
    """Every way to drop one part of it, or to put something else in its place."""
    yield from (None, True, -1, 10**400, 1e300, "\x1b", [], [[]], {}, {"a": {}})
    if isinstance(value, dict):
        for key in value:
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: each} for each in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([each] for item in value for each in damaged(item))


@pytest.mark.parametrize(
    ("read", "sound", "show"),
    [
        (status.read, STATUS, lambda seen: [*map(" ".join, status.rows(seen)), status.summary(seen, 2)]),
        (doctor.read, DOCTOR, doctor.lines),
        (lambda report: list(report_lines(report)), SWEEP, answers.folded),
        (log.read, {"events": [EVENT]}, log.lines),
    ],
    ids=["status", "doctor", "sweep", "log"],
)
def test_one_damaged_answer_never_hides_the_others(read, sound, show):
    for content in filter(lambda each: isinstance(each, dict), damaged(sound)):
        found = [answer(read, sound, "good"), answer(read, content, "bad")]
        assert bool(found[1].error) == (found[1].content is None)
        assert "good" in "".join(show(answers.contents(found)))


def test_an_ssh_that_ends_before_reading_its_input_adds_nothing_to_stderr(tmp_path):
    (tmp_path / "clush.conf").write_text("[Main]\nssh_path: /bin/false\n")
    # In a process of its own, since pytest takes over logging.
    script = (
        "from enroot_lifecycle.fleet import ssh\n"
        "write = ssh._Client._handle_write\n"
        "ssh._Client._handle_write = lambda self, name: (self.popen.wait(), write(self, name))\n"
        "print(ssh.run(['n1'], ['status'], 60)['n1'].status)"
    )
    environment = {"CLUSTERSHELL_CFGDIR": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("1\n", "")
