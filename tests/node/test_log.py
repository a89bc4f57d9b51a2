"""`log`, syslog, and who may read what."""

import json
import shutil
import socket
from contextlib import closing

from enroot_lifecycle.provision import client
from enroot_lifecycle.stack.requests import PYXIS_OPTION
from enroot_lifecycle.state import events
from enroot_lifecycle.state.directory import State
from harness.service import Service, acting_as, until
from harness.site import run
from lab.users import ANA, BEN


def test_the_log_says_what_happened_why_and_how_long_it_took(site, image, syslog):
    site.prolog(7, comment=f"enroot:main={image} enroot:other=./missing.sqsh")
    site.prolog(8, comment=f"enroot:main={image}")
    site.epilog(7)
    entries = json.loads(site.cli("log", "--job", 7, "--json").stdout)["events"]
    assert [(e["action"], e["name"]) for e in entries][:3] == [
        ("made", "main_7"),
        ("refused", "other_7"),
        ("removed", "pyxis_main_7"),
    ]
    assert {entry["job"] for entry in entries} == {7}
    assert entries[0]["seconds"] > 0
    assert "must be able to read the image" in entries[1]["hint"]
    in_syslog = [line.partition("]: ")[2] for line in syslog.lines()]
    assert in_syslog == [line[20:] for line in site.cli("log").stdout.splitlines()]


def test_owners_read_their_own_entries_and_no_one_elses(site, product):
    for job, user in ((7, ANA), (8, BEN)):
        site.prolog(job, user, f"enroot:{user.name}=./missing.sqsh")
    log = [product / "enroot-lifecycle", "log", "--cluster", site.cluster]
    assert [line.split()[2:6] for line in run(*log, user=ANA).stdout.splitlines()] == [
        ["job", "7:", "refused", "ana_7:"]
    ]
    assert run(*log, "--job", 8, user=ANA).stdout == ""
    assert run("grep", "-rl", "ben_8", site.state, user=ANA, check=False).stdout == ""
    for file, user in (("1501/events.jsonl", ANA), ("1501/events.jsonl", BEN)):
        assert run("truncate", "-s0", site.state / "users" / file, user=user, check=False).returncode != 0
    assert run("cat", site.state / "users/1501/events.jsonl", user=ANA, check=False).returncode != 0


def test_without_acls_the_owner_can_still_read(site, product):
    (ram := site.root / "ramfs").mkdir()
    run("mount", "-t", "ramfs", "-o", "mode=755", "ramfs", ram)
    site.configure(paths={"state": ram / "state"})
    site.prolog(7, comment="enroot:main=./missing.sqsh")
    assert (
        "refused main_7"
        in run(product / "enroot-lifecycle", "log", "--cluster", site.cluster, user=ANA).stdout
    )
    assert run("cat", ram / "state/users/1500/events.jsonl", user=BEN, check=False).returncode != 0


def test_a_users_text_stays_on_one_harmless_line(site, syslog):
    site.prolog(7)
    site.container("pyxis_a\nroot: \x1b[2J\udcff%s_7")
    site.epilog(7)
    for line in (syslog.lines()[0], site.cli("log").stdout.splitlines()[0]):
        assert r"removed pyxis_a\nroot: \x1b[2J\udcff%s_7: " in line


def test_the_files_are_bounded_and_keep_the_newest(site):
    journal = events.Journal("prolog")
    journal.state = State(str(site.state))
    for job in range(2000):
        journal.log(ANA.uid, job, "refused", "x", "y" * 100_000)
    assert sum(path.stat().st_size for path in site.state.glob("users/1500/*")) < 2 * events.MAX_BYTES + 4096
    assert site.events()[-1]["job"] == 1999


def test_a_torn_line_and_a_newer_format_spoil_nothing_else(site):
    site.prolog(7, comment="enroot:a")
    with open(site.state / "users/1500/events.jsonl", "a") as file:
        file.write('{"format": 2, "what": "new"}\n[]\n{"format": 1, "ti')
    site.prolog(8, comment="enroot:b")
    assert [event["job"] for event in site.events()] == [7, 8]


def test_a_syslog_daemon_that_has_stopped_reading_holds_no_hook(site):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as deaf,
        socket.socket(deaf.family, deaf.type) as filler,
    ):
        deaf.bind("/dev/log")
        filler.setblocking(False)
        try:
            while True:
                filler.sendto(b"x", "/dev/log")
        except BlockingIOError:
            site.prolog(7, comment="enroot:a enroot:b")
        finally:
            run("rm", "/dev/log")
    assert len(site.events("refused")) == 2


def test_a_job_that_only_starts_an_older_container_is_told_its_image(site, image):
    site.prolog(7, **{f"{PYXIS_OPTION}image": image, f"{PYXIS_OPTION}name": "dev"})
    site.epilog(7)
    site.container("pyxis_untouched")
    site.prolog(8)
    run("touch", site.data() / "pyxis_dev/.lock", user=ANA)
    for _ in range(3):
        found = json.loads(site.cli("log", "--job", 8, "--json").stdout)["events"]
        assert [(e["action"], e["name"], e["image"]) for e in found] == [("found", "pyxis_dev", str(image))]
        site.epilog(8)


def test_work_under_way_shows_as_such_until_it_is_done(site, product, image):
    def log():
        command = [product / "enroot-lifecycle", "log", "--json", "--job=7"]
        found = json.loads(run(*command, user=ANA).stdout)
        return [(e["action"], e["name"]) for e in [*found["events"], *found.get("under_way", [])]]

    prolog = site.trace("prolog", 7, comment=f"enroot:main={image}").run_to("Popen", "unsquashfs")
    with closing(Service(site, product)) as service:
        assert log() == [("making", "main_7")]
        prolog.finish()
        service.start()
        with service.unpackings_held():
            step = service.start_wrapper(7, "create", "--name", "pyxis_7.0", shutil.copy(image, f"{image}2"))
            until(service.unpackings, "the unpacking")
            assert log() == [("made", "main_7"), ("making", "pyxis_7.0")]
        step.communicate()
        service.settle()
        assert log() == [("made", "main_7"), ("made", "pyxis_7.0")]


def test_a_name_that_is_moved_aside_is_logged(site):
    site.prolog(7)
    (name := site.data() / "pyxis_dev").symlink_to("/absent/overlay.7.name.x/root/pyxis_dev")
    with acting_as(ANA):
        assert client.clear_the_way(str(name), may_share=True) == client.FREE
    [aside] = site.data().glob("pyxis_*")
    site.epilog(7)
    assert f"it is now called {aside.name}" in site.reasons("refused")
