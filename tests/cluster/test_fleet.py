"""`--nodes` through real ssh."""

import json
import re
import signal
from contextlib import contextmanager
from importlib.metadata import version

import pytest

from enroot_lifecycle.job import reply
from harness import ssh
from harness.manual import block
from harness.product import deploy, finish_job, start_job
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN, ROOT

pytestmark = pytest.mark.needs("sshd")

CLUSTER_FILE = "/etc/enroot-lifecycle/cluster.toml"
ODD = "a b'\"$(touch made)`touch made`;%h%hosts!\\\n-é"


@pytest.fixture(scope="module")
def lab(product):
    """Three nodes. A job of Ana's runs on the first two, in a container."""
    with Lab(nodes=3) as lab:
        deploy(lab, product, cleanup={"min_age": "0s"})
        ssh.start_ssh(lab, ROOT, ANA, BEN)
        lab.fleet = lambda *words, **who: lab.run(["enroot-lifecycle", *words], check=False, **who)
        lab.product = product
        lab.image = squash(busybox_tree(lab.shared / "tree"), lab.shared / "image.sqsh")
        lab.wait(lab.sbatch("true", "--nodes=3"))
        lab.job = start_job(
            lab, "srun true", "--nodelist=n[1-2]", "--nodes=2", f"--comment=enroot:main={lab.image}"
        )
        yield lab
        finish_job(lab, lab.job)


@contextmanager
def in_place_of_the_command(lab, node, script):
    (command := lab.path(node, f"{ssh.NODE_BIN}/enroot-lifecycle")).write_text(f"#!/bin/sh\n{script}\n")
    command.chmod(0o755)
    try:
        yield
    finally:
        command.unlink()


def table(result):
    return [tuple(re.split(r"  +", line)) for line in result.stdout.split("\n\n")[0].splitlines()[1:]]


def by_node(result):
    return {entry.pop("node"): entry for entry in json.loads(result.stdout)["nodes"]}


def test_one_status_tells_who_differs_who_is_filling_up_and_who_holds_an_image(lab, request):
    usual = lab.run(["sha256sum", CLUSTER_FILE]).stdout[:12]
    lab.path("n2", "/run/other.toml").write_text('[cleanup]\nmode = "observe"\n')
    other = lab.run(["sha256sum", "/run/other.toml"], "n2").stdout[:12]
    lab.run(["mount", "--bind", "/run/other.toml", CLUSTER_FILE], "n2")
    request.addfinalizer(lambda: lab.run(["umount", CLUSTER_FILE], "n2"))
    lab.run(["mount", "-t", "tmpfs", "-o", "size=10M,mode=755", "tmpfs", "/var/lib/enroot"], "n3")
    request.addfinalizer(lambda: lab.run(["umount", "/var/lib/enroot"], "n3"))
    lab.run(["fallocate", "-l", "8500K", "/var/lib/enroot/filler"], "n3")
    result = lab.fleet("status", "--nodes", "n[1-3]")
    assert (result.returncode, result.stderr) == (0, "")
    assert [row for row in table(result) if "under 50%" not in row[1] and row[0] != "last good sweep"] == [
        ("version", version("enroot-lifecycle"), "n[1-3] (3)"),
        ("cluster file", usual, "n[1,3] (2)"),
        ("cluster file", other, "n2"),
        ("mode", "enforce", "n[1,3] (2)"),
        ("mode", "observe", "n2"),
        ("disk", "/var/lib/enroot 80-89% full", "n3"),
        ("image", str(lab.image), "n[1-2] (2)"),
    ]
    assert re.search(
        rf"^after job {lab.job} +ana +pyxis_main_{lab.job} +n\[1-2\] .* now ", result.stdout, re.M
    )
    assert (
        "\n/var/lib/enroot on n3 is 83% full: " in result.stdout
        and "8.3 MiB is not enroot's" in result.stdout
    )
    last = result.stdout.splitlines()[-1]
    assert re.fullmatch(
        r"3 of 3 nodes answered, containers 2, images 2, .*, fullest disk 83% on n3, enforce .*", last
    )


def test_savings_adds_up_the_nodes_that_answer(lab):
    result = lab.fleet("savings", "--since=1d", "--json", "--nodes=n[1-3],down1")
    steps = {node: each["answer"] and each["answer"]["steps"] for node, each in by_node(result).items()}
    assert (result.returncode, json.loads(result.stdout)["steps"]) == (1, 2)
    assert steps == {"n1": 1, "n2": 1, "n3": 0, "down1": None}


def test_nodes_that_do_not_answer_are_named_and_the_others_still_count(lab):
    with in_place_of_the_command(lab, "n3", "exec /no/such/python"):
        result = lab.fleet("status", "--summary", "--nodes", "n[1,3]", "--nodes", "down[1-2]")
    assert (result.returncode, result.stdout.count("\n"), result.stdout[:21]) == (
        1,
        1,
        "1 of 4 nodes answered",
    )
    assert result.stderr.splitlines() == [
        "no answer from down[1-2] (2): ssh: connect to host 127.0.0.1 port 2301: Connection refused",
        "no answer from n3: enroot-lifecycle is not on the PATH that ssh gives a command",
    ]


def test_a_node_that_hangs_is_given_up_on(lab):
    ssh.start_sshd(lab, "n3", ssh.OTHERS["hung"]).send_signal(signal.SIGSTOP)
    with in_place_of_the_command(lab, "n3", "printf '{\"format\": 1'; exec tail -f /dev/null"):
        result = lab.fleet("log", "--nodes", "hung,n3", "--node-timeout", "2s")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("no answer from hung,n3 (2): timed out after 2s")


def test_a_node_that_never_stops_sending_is_cut_off(lab):
    with in_place_of_the_command(lab, "n3", "exec cat /dev/zero"):
        found = by_node(lab.fleet("status", "--json", "--nodes", "n[2-3]"))
    assert found["n2"]["error"] is None and "over 64 MiB" in found["n3"]["error"]


def test_json_has_each_nodes_own_answer_whatever_its_login_shell_prints(lab):
    lab.path("n1", "/root/.bashrc").write_text("""printf '{"format": 1}\nWelcome'; echo Behave >&2\n""")
    result = lab.fleet("log", "--json", "--job", lab.job, "--nodes", "n[1,3],down1")
    own = json.loads(lab.run(["enroot-lifecycle", "log", "--json", "--job", lab.job], "n1").stdout)
    found = by_node(result)
    assert own["events"] and found["n1"] == {"exit_code": 0, "error": None, "answer": own}
    assert found["n3"]["answer"]["events"] == []
    assert (result.returncode, found["down1"]["exit_code"], found["down1"]["answer"]) == (1, None, None)


def test_a_partition_and_a_group_name_nodes(lab):
    result = lab.fleet("log", "--job", lab.job, "--partition", "extra")
    [line] = result.stdout.splitlines()
    assert f" host-n[1-2] (2): job {lab.job}: made main_{lab.job}: overlay on {lab.image}" in line
    lab.path(None, "/etc/clustershell/groups.conf").write_text("[slurm]\nmap: sinfo -ho %N -p $GROUP\n")
    assert list(by_node(lab.fleet("log", "--json", "--nodes", "@slurm:main!n2"))) == ["n1", "n3"]
    for partition in ("absent", "", "main,absent"):
        result = lab.fleet("sweep", "--partition", partition)
        assert (result.returncode, result.stdout) == (2, "") and "there is no partition" in result.stderr


def test_a_login_host_among_the_nodes_reads_its_own_log_and_starts_no_step(lab):
    lab.run(["mkdir", "-p", "/run/sshd"])
    ssh.start_sshd(lab, None, ssh.OTHERS["login"])
    answers = by_node(lab.fleet("log", f"--job={lab.job}", "--json", "--nodes=login", user=ANA))
    assert answers["login"]["answer"] == {"format": 1, "events": []}


def test_users_see_their_own_and_cannot_sweep(lab):
    for user, containers in ((ANA, 2), (BEN, 0)):
        assert (
            f" containers {containers},"
            in lab.fleet("status", "--summary", "--nodes=n[1-2]", user=user).stdout
        )
    result = lab.fleet("sweep", "--nodes=n[1-2]", user=ANA)
    assert result.returncode == 1 and "n[1-2] (2): only root can sweep" in result.stderr


def test_a_sweep_removes_on_the_chosen_nodes_and_a_dry_run_on_none(lab):
    left = f"/var/lib/enroot/user-{ANA.uid}/pyxis_9001.4294967291"

    def holders():
        return [node for node in lab.nodes if lab.path(node, left).exists()]

    for node in lab.nodes:
        lab.run(["mkdir", left], node, ANA)
    dry = lab.fleet("sweep", "--dry-run", "--nodes=n[1-3]")
    assert dry.stdout.startswith(f"n[1-3] (3): would remove {left}: ") and holders() == lab.nodes
    real = lab.fleet("sweep", "--nodes=n[1-2]")
    assert real.stdout.startswith(f"n[1-2] (2): removed {left}: ") and holders() == ["n3"]
    quiet = lab.fleet("sweep", "--quiet", "--nodes=n3")
    assert (dry.returncode, real.returncode, quiet.returncode, quiet.stdout, holders()) == (0, 0, 0, "", [])


def test_a_sweep_that_fails_on_a_node_exits_1_and_says_why(lab):
    """Only n2 must ask Slurm about the job, since n1 runs its script."""
    (cluster := lab.shared / "no-squeue.toml").write_text(
        '[slurm]\nbin_dir = "/absent"\n[cleanup]\nmin_age = "0s"\n'
    )
    result = lab.fleet("sweep", "--dry-run", "--cluster", cluster.name, "--nodes=n[1-2]")
    assert result.returncode == 1 and "n2: cannot tell which jobs are live: /absent/squeue" in result.stderr


def test_doctor_folds_findings_and_exits_as_the_worst_node_would(lab, request):
    own = json.loads(lab.run(["enroot-lifecycle", "doctor", "--json"], "n1", check=False).stdout)
    # What the lab itself lacks, such as a running cron.
    doctor = ["doctor", "--timeout=120", *(f"--ignore={finding['id']}" for finding in own["findings"])]
    result = lab.fleet(*doctor, "--one-line", "--nodes=n1,down1")
    assert (result.returncode, result.stdout) == (3, "UNKNOWN: no answer from down1; ok on n1\n")
    for node in ("n2", "n3"):
        lab.run(["mount", "--bind", "/etc/hostname", hook := "/etc/slurm/epilog.d/00-nothing"], node)
        request.addfinalizer(lambda node=node: lab.run(["umount", hook], node))
    result = lab.fleet(*doctor, "--nodes=n[1-3],down1")
    first, finding, symptom, fix, *_ = result.stdout.splitlines()
    assert (result.returncode, first) == (
        2,
        "CRITICAL: critical on n[2-3] (2); no answer from down1; ok on n1",
    )
    assert finding.startswith("n[2-3] (2): ") and finding.endswith("[hook-unrunnable]")
    assert symptom.startswith("  symptom: ") and fix.startswith("  fix: ")


def test_an_argument_reaches_the_node_as_it_was_typed(lab):
    (lab.shared / ODD).write_text('[cleanup]\nmode = "observe"\n')
    found = by_node(lab.fleet("status", "--json", "--cluster", ODD, "--nodes=n[1-2]"))
    assert [entry["answer"]["mode"] for entry in found.values()] == ["observe"] * 2
    result = lab.fleet("status", "--cluster", f"absent {ODD}", "--nodes=n[1-2]")
    assert (
        result.returncode == 2 and f"n[1-2] (2): absent {ODD}: no such".replace("\n", "\\n") in result.stderr
    )
    assert not lab.path("n1", "/root/made").exists() and not (lab.shared / "made").exists()


def test_what_a_node_sends_is_escaped(lab):
    report = json.loads(lab.run(["enroot-lifecycle", "sweep", "--dry-run", "--json"], "n3").stdout)
    report |= {"removed": [], "kept": [], "warnings": ["\x1b[2J\r?"]}
    (lab.shared / "report").write_bytes(json.dumps(report).encode().replace(b"?", b"\xff"))
    failure = json.dumps({"failure": "\x1b]0;x\a", "hint": ""})
    script = f"cat {lab.shared}/report; {reply.PRINTF} - '{failure}'; exit 1"
    with in_place_of_the_command(lab, "n3", script):
        result = lab.fleet("sweep", "--nodes=n3")
    assert result.stdout == "n3: warning: \\x1b[2J\\r\ufffd\nn3: would remove 0, kept 0\n"
    assert result.stderr == "n3: \\x1b]0;x\\x07\n"


def test_the_manuals_commands(lab):
    commands = block("troubleshooting", "Many nodes")
    script = commands.replace("gpu[001-512]", "n[1-3]").replace("batch", "main").replace("4711", str(lab.job))
    for line in script.splitlines():
        result = lab.run(["bash", "-c", line], check=False)
        assert "n[1-" in result.stdout and not result.stderr, result
