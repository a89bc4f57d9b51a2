"""`doctor` on node images, each with one thing wrong."""

import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from enroot_lifecycle.config.settings import WRAPPER
from enroot_lifecycle.doctor import hooks, node, service, smoke
from enroot_lifecycle.doctor.examine import judge
from enroot_lifecycle.doctor.facts import gather
from enroot_lifecycle.doctor.problems import PROBLEMS
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.state.directory import State
from harness.manual import findings_of
from harness.node_image import CLUSTER, ENROOT, PLUGIN, PLUGSTACK, PROLOG, SLURM, NodeImage, run

PUBLIC = "/usr/local/bin/enroot"
CRON = "/etc/cron.d/enroot-lifecycle"
THEIRS = "/etc/slurm/epilog.d/90-site"
SYSCTL = "/etc/sysctl.d/10-userns.conf"
GRES = "/etc/slurm/gres.conf"
RESTRICTED = "kernel.apparmor_restrict_unprivileged_userns = 1\n"
JOB_SCOPE = '[pyxis]\ncontainer_scope = "job"\n'
WRAPPED = "[enroot]\nwrapper = true\n"
LINUX = "NamespaceType=namespace/linux\n"
OLD_PYXIS = "GCC 10.2.0\0\1{}\0pyxis: version v%s\0"
TMPFS = "JobContainerType=job_container/tmpfs\n"


@pytest.fixture
def image(tmp_path):
    return NodeImage(tmp_path / "image")


def found(image):
    report = judge(gather(image.root, None))
    assert report.errors == []
    return [(finding.id, finding.place) for finding in report.findings]


def move(image, name, path, more=""):
    lines = image.path(ENROOT).read_text()
    image.write(ENROOT, re.sub(rf"(ENROOT_{name.upper()}_PATH) .*", rf"\1 {path}", lines))
    image.install(f'[paths]\n{name} = "{path}"\n{more}')


def job_scope(image, name, path):
    image.write(PLUGSTACK, f"required {PLUGIN} container_scope=job\n")
    move(image, name, path, JOB_SCOPE)


def plug(options):
    return lambda image: image.write(PLUGSTACK, f"required {PLUGIN} {options}\n")


def other_plugin(image, symbol):
    image.append(PLUGSTACK, "optional other.so a=b\n")
    image.write("/usr/lib64/slurm/other.so", f"\0{symbol}\0")


CASES = [
    ("restrict-dev", f"{ENROOT}:4", lambda i: i.append(ENROOT, "ENROOT_RESTRICT_DEV y\n")),
    (
        "gres-cores",
        f"{GRES}:2",
        lambda i: i.write(GRES, "# GPUs\nNodeName=n1 name=gpu File=/dev/g0 cores=0-3"),
    ),
    ("slow-imports", ENROOT, lambda i: i.replace(SLURM, "CPUs=64", "CPUs=2")),
    ("entrypoint", f"{PLUGSTACK}:1", plug("execute_entrypoint=1")),
    ("cache-shared", f"{ENROOT}:2", lambda i: move(i, "cache", "/raid/group-$(id -g)")),
    ("job-scope-drains", f"{ENROOT}:2", lambda i: job_scope(i, "cache", "${HOME}/cache")),
    ("hook-unrunnable", PROLOG, lambda i: i.path(PROLOG).chmod(0o644)),
    ("hook-unrunnable", f"{THEIRS}:1", lambda i: i.write(THEIRS, "#!/bin/sh\r\n")),
    ("hook-not-wired", SLURM, lambda i: i.replace(SLURM, "Prolog=", "#Prolog=")),
    ("hook-not-wired", f"{SLURM}:1", lambda i: i.replace(SLURM, "/etc/slurm/prolog.d/*", "/usr/bin/squeue")),
    ("apparmor-userns", f"{SYSCTL}:1", lambda i: i.write(SYSCTL, RESTRICTED)),
    ("hook-wipes-paths", f"{THEIRS}:2", lambda i: i.write(THEIRS, "#!/bin/sh\nrm -rf /var/lib/enroot/*\n")),
    (
        "hook-wipes-paths",
        f"{THEIRS}:2",
        lambda i: i.write(THEIRS, "#!/bin/sh\nsudo -u $U enroot remove -f x\n"),
    ),
    (
        "hook-duplicate",
        f"{THEIRS}:2",
        lambda i: i.write(THEIRS, "#!/bin/sh\nmkdir /run/enroot/user-$SLURM_JOB_UID\n"),
    ),
    ("prolog-flags", f"{SLURM}:3", lambda i: i.replace(SLURM, "Alloc,", "")),
    ("prolog-serial", f"{SLURM}:3", lambda i: i.replace(SLURM, "Alloc,", "alloc,serial,")),
    ("batch-start-timeout", f"{SLURM}:4", lambda i: i.replace(SLURM, "700", "610")),
    ("hook-timeout", f"{SLURM}:6", lambda i: i.append(SLURM, "prologepilogtimeout = 300")),
    ("paths-hidden", f"{SLURM}:6", lambda i: (i.append(SLURM, TMPFS), move(i, "data", "/tmp/e/$UID"))),
    (
        "mounts-hidden",
        f"{SLURM}:3",
        lambda i: (i.append(SLURM, TMPFS), i.replace(SLURM, "Alloc", "RunInJob")),
    ),
    ("version-too-old", f"{PLUGSTACK}:1", lambda i: i.write(PLUGIN, OLD_PYXIS.format("0.11.1"))),
    (
        "version-too-old",
        f"{SLURM}:3",
        lambda i: (i.write("/usr/lib64/libslurm.so.37", ""), i.append(SLURM, "ResumeTimeout=0\n")),
    ),
    ("srun-gives-up", SLURM, lambda i: i.write("/usr/lib64/libslurm.so.38", "")),
    (
        "srun-gives-up",
        SLURM,
        lambda i: i.write("/usr/lib/x86_64-linux-gnu/slurm-wlm/libslurmfull.so", "\x0022.05.8\0"),
    ),
    ("slurm-not-found", CLUSTER, lambda i: i.install('[slurm]\nbin_dir = "/cm/bin"\n')),
    ("paths-hidden", f"{SLURM}:6", lambda i: (i.append(SLURM, LINUX), move(i, "data", "/tmp/e/$UID"))),
    ("data-shared", f"{ENROOT}:3", lambda i: move(i, "data", "/raid/enroot")),
    ("spank-prolog", f"{PLUGSTACK}:2", lambda i: other_plugin(i, "slurm_spank_job_prolog")),
    ("enroot-missing", "/usr/bin/enroot", lambda i: i.path("/usr/bin/enroot").unlink()),
    ("enroot-setting-ignored", f"{ENROOT}:4", lambda i: i.append(ENROOT, "ENROOT_DATA_PATH /raid\n")),
    ("enroot-setting-ignored", f"{ENROOT}:4", lambda i: i.append(ENROOT, "ENROOT_MOUNT_HOME y")),
    ("enroot-setting-misread", f"{ENROOT}:4", lambda i: i.append(ENROOT, "ENROOT_MOUNT_HOME 0\n")),
    ("path-differs", f"{ENROOT}:3", lambda i: i.replace(ENROOT, "/var/lib", "/raid")),
    ("path-under-logind", f"{ENROOT}:1", lambda i: move(i, "runtime", "/run/user/$UID/enroot")),
    ("data-in-home", f"{ENROOT}:3", lambda i: move(i, "data", "$HOME/enroot")),
    ("pyxis-missing", f"{PLUGSTACK}:1", lambda i: i.path(PLUGIN).unlink()),
    ("plugstack-line", f"{PLUGSTACK}:1", plug("scope=job")),
    ("scope-differs", f"{PLUGSTACK}:1", plug("container_scope=job")),
    ("scope-differs", f"{PLUGSTACK}:1", lambda i: i.write(PLUGIN, OLD_PYXIS.format("0.16.1"))),
    ("pyxis-setting-differs", f"{PLUGSTACK}:1", plug("runtime_path=/raid/pyxis")),
    ("wrapper-not-found", WRAPPER, lambda i: (i.install(WRAPPED), i.path(WRAPPER).unlink())),
    ("sweeper-not-scheduled", CRON, lambda i: i.path(CRON).unlink()),
    ("cluster-file-missing", CLUSTER, lambda i: i.path(CLUSTER).unlink()),
    ("disabled", "/etc/enroot-lifecycle/disabled", lambda i: i.write("/etc/enroot-lifecycle/disabled", "")),
]


@pytest.mark.parametrize(("name", "place", "spoil"), CASES, ids=[case[0] for case in CASES])
def test_one_fault_gives_one_finding(image, name, place, spoil):
    spoil(image)
    assert found(image) == [(name, place)]


def test_under_job_scope_pyxis_epilog_must_reach_the_wrapper(image):
    image.write(PLUGSTACK, f"required {PLUGIN} container_scope=job\n")
    image.install(JOB_SCOPE + WRAPPED)
    assert found(image) == [("epilog-misses-wrapper", PUBLIC)]
    image.write(PUBLIC, image.path(WRAPPER).read_text())
    assert found(image) == []
    image.write(PUBLIC, image.path("/usr/bin/enroot").read_text())
    [finding] = judge(gather(image.root, None)).findings
    assert f"{PUBLIC} is the site's own" in finding.fix


@pytest.mark.parametrize("program", ["", f'program = "{PUBLIC}"\n'])
def test_the_wrapper_is_not_taken_for_enroot(image, program):
    image.install(WRAPPED + program)
    image.write(PUBLIC, image.path(WRAPPER).read_text())
    assert (found(image), gather(image.root, None).site.enroot.program) == ([], "/usr/bin/enroot")
    image.path("/usr/bin/enroot").unlink()
    assert [name for name, _ in found(image)] == ["enroot-missing"]


def test_job_scope_without_a_runtime_directory(image):
    job_scope(image, "runtime", "/run/user/$UID/enroot")
    assert ("job-scope-drains", f"{ENROOT}:1") in found(image)


def test_hooks_that_are_old_or_lack_their_interpreter(image):
    image.append(CLUSTER, '[cleanup]\nnamed = "keep"\n')
    image.path("/usr/bin/python3").unlink()
    assert [name for name, _ in found(image)] == ["hook-out-of-date"] * 2 + ["hook-interpreter"] * 2


def test_a_second_prolog_line_overrides_ours_before_slurm_24_05(image):
    image.append(SLURM, "Prolog=/usr/bin/squeue\n")
    image.write("/usr/lib64/libslurm.so.40", "")
    assert found(image) == [("hook-not-wired", f"{SLURM}:6"), ("version-too-old", f"{SLURM}:1")]
    image.write("/usr/lib64/libslurm.so.41", "")
    assert found(image) == []


def test_what_looks_like_a_fault_and_is_none(image):
    image.write(SYSCTL, RESTRICTED)
    image.write("/etc/apparmor.d/enroot", "/usr/bin/enroot-nsenter flags=(unconfined) {}\n")
    image.write(THEIRS, "#!/bin/sh\n# rm -rf /var/lib/enroot\nrm -rf /var/lib/$SLURM_JOB_ID /tmp/*\n")
    image.append(ENROOT, "ENROOT_RESTRICT_DEV no\n")
    image.append(SLURM, TMPFS + "PrologEpilogTimeout=65534\n")
    image.replace(SLURM, "Alloc,", "NoHold,")
    other_plugin(image, "slurm_spank_task_init")
    assert found(image) == []


@pytest.mark.parametrize(
    ("yaml", "findings"),
    [
        ('defaults:\n  base_path: "/var/lib"\n  shared: true  # dirs: /var/lib\n', []),
        ("defaults: {shared: true, dirs: '/tmp,/var/lib'}\r\n", ["paths-hidden"] * 2),
        ("defaults:\n  dir_confs:\n    - path: /run/enroot\n", ["paths-hidden"]),
    ],
)
def test_what_namespace_yaml_hides(image, yaml, findings):
    image.install(WRAPPED)
    image.append(SLURM, LINUX)
    image.write("/etc/slurm/namespace.yaml", yaml)
    assert [name for name, _ in found(image)] == findings


def test_a_script_that_is_named_relative_to_slurm_conf(image):
    image.replace(SLURM, "/etc/slurm/prolog.d/*", "prolog.sh")
    image.replace(SLURM, "/etc/slurm/epilog.d/*", "epilog.d/*")
    image.write("/etc/slurm/prolog.sh", f"#!/bin/sh\n{PROLOG}\nrm -rf /var/lib/enroot\n")
    assert found(image) == [("hook-wipes-paths", "/etc/slurm/prolog.sh:3")]


@pytest.mark.parametrize(
    ("command", "finding"),
    [
        ("rm -rf $DATA/pyxis_$SLURM_JOB_ID.*", "hook-duplicate"),
        ('rm -rf /var/lib/enroot/*/pyxis_"${SLURM_JOBID}"_*', "hook-duplicate"),
        ('find $DATA -maxdepth 1 -name "pyxis_*_$SLURM_JOB_ID" -exec rm -rf {} +', "hook-duplicate"),
        ("enroot remove -f pyxis_$SLURM_JOB_ID.0", "hook-duplicate"),
        (
            'for c in $(enroot list | grep "^pyxis_$SLURM_JOB_ID\\."); do enroot remove -f $c; done',
            "hook-duplicate",
        ),
        (
            'for c in $(enroot list | grep -v "pyxis_$SLURM_JOB_ID\\."); do enroot remove -f $c; done',
            "hook-wipes-paths",
        ),
        ("rm -rf $DATA/pyxis_$SLURM_JOB_ID*", "hook-wipes-paths"),
        ("rm -rf $DATA/pyxis_*", "hook-wipes-paths"),
        ('D=(/opt/x); D+=($DATA); for d in "${D[@]}"; do rm -rf $d; done', "hook-wipes-paths"),
        ("D=(); D+=(pyxis_$SLURM_JOB_ID.0); rm -rf $DATA/${D[0]}", "hook-duplicate"),
        ("D=$DATA; D+=/pyxis_$SLURM_JOB_ID.0; rm -rf $D", "hook-duplicate"),
        ('case $1 in enroot) : ;; (*) sudo -u x bash -c "rm -r $DATA" ;; esac', "hook-wipes-paths"),
        ("rm -rf $DATA/pyxis_$SLURM_JOB_ID.* $DATA", "hook-wipes-paths"),
    ],
)
def test_an_epilog_that_takes_only_its_own_jobs_containers(image, command, finding):
    image.write(THEIRS, f"#!/bin/sh\nDATA=/var/lib/enroot/user-$SLURM_JOB_UID\n{command}\n")
    assert found(image) == [(finding, f"{THEIRS}:3")]


@pytest.mark.parametrize(
    ("cluster", "way", "steps", "why"),
    [
        ("", "store", "enroot", "enroot.wrapper is not on"),
        (WRAPPED, "store", "store", 'not lazy: precreate.first_use is "unpack"'),
        (
            WRAPPED + '[precreate]\nfirst_use = "lazy"\n',
            "lazy",
            "lazy",
            "not trusted: precreate.trusted_image_dirs",
        ),
        (WRAPPED + '[precreate]\ntrusted_owners = ["*"]\n', "trusted", "trusted", "otherwise store"),
        (
            WRAPPED + '[precreate]\nstrategy = "extract"\n',
            "extract",
            "extract",
            'or store: precreate.strategy is "extract"',
        ),
        (WRAPPED + '[paths]\ndata = "$HOME/enroot"\n', "store", "extract", "in a home directory"),
        (JOB_SCOPE, "extract", "enroot", "an overlay needs the wrapper"),
        (JOB_SCOPE + WRAPPED, "extract", "extract", "where Pyxis's epilog looks"),
    ],
    ids=range(8),
)
def test_the_way_of_making_containers_is_always_stated(image, cluster, way, steps, why):
    image.install(cluster)
    report = judge(gather(image.root, None))
    assert (report.containers.way, report.containers.steps) == (way, steps)
    assert why in "\n".join(report.lines()) and f"containers: {way}" in report.summary(alone=True)


def test_under_job_scope_an_overlay_needs_only_the_wrapper_that_the_epilog_finds(image):
    image.install(WRAPPED)
    image.write(PUBLIC, image.path(WRAPPER).read_text())
    image.install(JOB_SCOPE)
    made = judge(gather(image.root, None)).containers
    assert (made.way, made.steps) == ("store", "enroot")


@pytest.mark.parametrize(
    ("command", "wipes"),
    [
        ("find /tmp /dev/shm -user $USER -exec rm -rf {} +", True),
        ("find /tmp /dev/shm -path /tmp/enroot-data -prune -o -user $USER -prune -exec rm -rf {} +", False),
        ("find /tmp -xdev -name enroot-data -prune -o -user $USER -print0 | xargs -0 rm -fr", False),
        (
            r"find /tmp \( -path /tmp/a -o -path '/tmp/enroot*' \) -prune -o -user $USER -exec rm -r {} +",
            False,
        ),
        ("find /tmp -path /tmp/other -prune -o -user $USER -exec rm -rf {} +", True),
        ("find /tmp -path /tmp/enroot-data/ -prune -o -user $USER -exec rm -rf {} +", True),
        ("find /tmp -path /tmp/enroot-data -prune -o -user $USER -delete", True),
        ("find /tmp -path /tmp/enroot-data -prune -exec rm -rf {} +", True),
        ("find /var/lib -maxdepth 1 -type f -mtime +3 -delete", False),
        ("find /var/lib -maxdepth 2 -type f -delete", True),
        ("find /tmp -maxdepth 1 -mtime +3 -exec rm -rf {} +", True),
        ("find /tmp -maxdepth 1 -user $USER -exec rm -rf {} +", False),
        ("find /tmp -maxdepth 2 -user $USER -exec rm -rf {} +", True),
        ("find /tmp -user $USER ! -name '.X11*' -exec rm -rf {} +", True),
        ("find /tmp -mindepth 1 -not -name keep | xargs rm -rf", True),
        ("find /tmp -maxdepth 1 -type f ! -name keep -delete", False),
        ("find /tmp ! -name keep -name '*.log' -delete", False),
        ("find /tmp -maxdepth 1 ! -name tmp ! -name enroot-data -exec rm -rf {} +", False),
    ],
)
def test_how_far_a_find_reaches(image, command, wipes):
    move(image, "data", "/tmp/enroot-data/user-$UID")
    image.write(THEIRS, f"#!/bin/sh\n{command}\n")
    assert found(image) == [("hook-wipes-paths", f"{THEIRS}:2")] * wipes


@pytest.mark.parametrize(("runner", "findings"), [(".", [("hook-sourced", PROLOG)]), ("bash", [])])
def test_a_runner_must_not_source_our_hook(image, runner, findings):
    image.write("/opt/pre.sh", f'#!/bin/sh\nfor f in /etc/slurm/prolog.d/*; do {runner} "$f"; done\n')
    image.replace(SLURM, "/etc/slurm/prolog.d/*", "/opt/pre.sh")
    assert found(image) == findings


@pytest.mark.parametrize("by_name", [False, True])
def test_replace_is_advised_only_where_it_would_act(image, by_name):
    image.write(THEIRS, "#!/bin/sh\nrm -rf /var/lib/enroot/user-$SLURM_JOB_UID\n")
    image.append(SLURM, f"Epilog={THEIRS}\n" * by_name)
    [finding] = judge(gather(image.root, None)).findings
    assert ("--replace" in finding.fix) != by_name


@pytest.mark.parametrize(
    ("test", "advised"),
    [
        ("[[ -d /a && -d /b ]]", False),
        ("if [[ -d /a &&\n-d /b ]]; then :; fi", True),
        ("[ -d /a ] || :", True),
    ],
)
def test_a_script_that_may_be_a_health_check_is_not_replaced(image, test, advised):
    image.write(THEIRS, f"#!/bin/bash\nrm -rf /var/lib/enroot/user-$SLURM_JOB_UID\n{test}\n")
    [finding] = judge(gather(image.root, None)).findings
    assert ("--replace" in finding.fix) == advised


def test_a_slurm_conf_that_is_named_and_absent(image):
    image.install('[slurm]\nconf = "/cm/slurm.cnf"\n')
    status, report = image.doctor()
    assert (status, report["errors"][0]["reason"]) == (3, "/cm/slurm.cnf: no such file")


def test_exit_codes_and_what_is_skipped(image):
    status, report = image.doctor()
    assert (status, report["status"], report["findings"]) == (0, "OK", [])
    assert {"check": "sweeper-ran", "reason": "needs a live node"} in report["skipped"]
    image.append(ENROOT, "ENROOT_RESTRICT_DEV y\n")
    assert image.doctor()[0] == 1
    assert run("doctor", "--root", image.root, "--ignore", "restrict-dev").returncode == 0
    image.path(PROLOG).chmod(0o644)
    result = run("doctor", "--root", image.root, "--one-line")
    assert (result.returncode, result.stdout.count("\n")) == (2, 1)
    assert result.stdout.startswith(f"CRITICAL: hook-unrunnable: {PROLOG}: ")
    image.append(SLURM, "Include slurm.conf\n")
    status, report = image.doctor()
    assert status == 3 and "include loop" in report["errors"][0]["reason"]
    assert (
        run("doctor", "--bogus").returncode == run("doctor", "--root", image.root, "--smoke").returncode == 3
    )


def test_a_bug_in_one_check_does_not_lose_the_findings_of_the_others(image, monkeypatch):
    image.append(ENROOT, "ENROOT_RESTRICT_DEV y\n")
    monkeypatch.setattr(hooks.tree, "render", lambda cluster: 1 / 0)
    report = judge(gather(image.root, None))
    assert [finding.id for finding in report.findings] == ["restrict-dev"]
    assert [(each["check"], each["reason"][:14]) for each in report.errors] == [
        ("hooks-current", "internal error")
    ]


def test_the_smoke_job_gets_no_options_from_the_callers_own_job(image, monkeypatch):
    image.write("/bin/srun", "#!/bin/sh\nenv\n")
    (image.path("/bin/squeue")).symlink_to("srun")
    image.install(f'[slurm]\nbin_dir = "{image.root}/bin"\n')
    facts = gather(image.root, None)
    facts = replace(facts, site=replace(facts.site, root=Path("/")))
    theirs = ["SLURM_JOB_ID", "PYXIS_CONTAINER_IMAGE", "_SLURM_SPANK_OPTION_pyxis_container_image"]
    for name in [*theirs, "SALLOC_PARTITION"]:
        monkeypatch.setenv(name, "x")
    passed = set(re.findall(r"(?m)^\w+", smoke._slurm(facts, ["srun"]).output))
    assert "SALLOC_PARTITION" in passed and not passed & set(theirs)


def live(image, kind, point):
    table = image.root / "mountinfo"
    table.write_text(f"1 0 8:1 / / rw - ext4 disk rw\n2 1 0:9 / {point} rw - {kind} source rw\n")
    return replace(gather(image.root, None), mounts=MountTable(f"..{image.root}"))


def test_the_data_path_on_nfs(image):
    [finding] = node.data_file_system(live(image, "nfs4", "/var/lib/enroot"))
    assert (finding.id, finding.place) == ("data-on-network", f"{ENROOT}:3")
    assert list(node.data_file_system(live(image, "nfs4", "/var/cache/enroot"))) == []


def test_the_data_path_in_memory(image, tmp_path):
    move(image, "data", f"{tmp_path}/data/$UID")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_bytes(os.urandom(3 << 20))
    [finding] = node.data_file_system(live(image, "tmpfs", tmp_path))
    assert finding.id == "data-in-ram" and "3 MiB of memory" in finding.message


@pytest.mark.parametrize(
    ("installed", "last", "good", "message"),
    [
        (0, None, None, None),
        (24, None, None, "no sweep has ever run"),
        (24, 0.1, 0.1, None),
        (24, 3, 3, "the last sweep was 3h ago"),
        (24, 0.1, 5, "every sweep has failed for 5h"),
    ],
)
def test_a_sweeper_that_has_not_run(image, tmp_path, installed, last, good, message):
    def ago(hours):
        return time.time() - hours * 3600

    image.install(f'[paths]\nstate = "{tmp_path}/state"\n')
    os.utime(image.path(CRON), (0, ago(installed)))
    if last:
        State(f"{tmp_path}/state").write_note("sweep", time=ago(last), good=ago(good))
    findings = node.sweeper_ran(live(image, "ext4", "/raid"))
    assert [finding.message for finding in findings] == [message] * bool(message)


def test_a_service_of_another_release(image, monkeypatch):
    image.install(WRAPPED)
    monkeypatch.setattr(service.client, "ping", lambda: "0.0.0")
    [finding] = service.service_answers(live(image, "ext4", "/raid"))
    assert finding.id == "service-out-of-date" and "the service is 0.0.0" in finding.message


def test_hooks_of_another_release(image, tmp_path):
    (older := tmp_path / "enroot_lifecycle-0.0.1.dist-info").mkdir()
    (older / "METADATA").write_text("Name: enroot-lifecycle\nVersion: 0.0.1\n")
    image.write(sys.executable, "#!/bin/sh\n")
    image.write(PROLOG, f"#!/bin/sh\npython={sys.executable}\npackages={tmp_path}\n")
    found = [each for each in hooks.hooks_package(live(image, "ext4", "/raid")) if each.file == PROLOG]
    assert [(each.id, each.message[:14]) for each in found] == [("hook-out-of-date", "it runs 0.0.1,")]


def test_the_manual_lists_every_finding_as_the_program_has_it():
    assert findings_of("doctor") == {name: severity for name, (severity, *_) in PROBLEMS.items()}


def test_the_checks_name_every_kind_of_finding_and_no_other():
    """Some are reached only on a node that is broken in that way."""
    checks = "".join(
        path.read_text() for path in Path(node.__file__).parent.glob("*.py") if path.stem != "problems"
    )
    calls = re.findall(
        r"(?:finding|_report)\(\s*(\S+),|_found\((.*?)\)|(?:problem|HOOKS_IDLE) = (.*)", checks
    )
    assert set(re.findall(r'"([a-z-]+)"', str(calls))) == set(PROBLEMS)


def test_a_jobs_own_namespace_does_not_rule_out_overlays(image):
    image.append(SLURM, TMPFS)
    image.install(WRAPPED)
    assert found(image) == []
