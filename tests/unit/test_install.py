"""`install`, `uninstall` and `render --check` on a node image."""

import fcntl
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from enroot_lifecycle.cli.main import cli
from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import IMPORTER, WRAPPER
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.provision.client import SOCKET
from enroot_lifecycle.setup import changes, contents, machine, plan
from enroot_lifecycle.site import site_hooks, slurm_conf
from harness import deepops
from harness.product import toml

NAME = "50-enroot-lifecycle"
PROLOG, EPILOG = f"/etc/slurm/prolog.d/{NAME}", f"/etc/slurm/epilog.d/{NAME}"
CLUSTER, MANIFEST = "/etc/enroot-lifecycle/cluster.toml", "/etc/enroot-lifecycle/manifest.json"
GLOBS = "Prolog=/etc/slurm/prolog.d/*\nEpilog=/etc/slurm/epilog.d/*\n"
TIMING = "PrologFlags=Alloc,DeferBatch\nBatchStartTimeout=700\n"
LOOP = 'for f in /opt/first/* /etc/slurm/prolog.d/*; do {} "$f"; done'
SECLUDED, DISPATCHED = (
    f"/etc/enroot-lifecycle/prolog.d/{NAME}",
    "Prolog=/etc/enroot-lifecycle/prolog/opt/pre.sh",
)
UNITS, SLURMD = "/etc/systemd/system", "/lib/systemd/system/slurmd.service"
OVERRIDE, DEFAULTS = f"{UNITS}/slurmd.service.d/override.conf", "/etc/default/slurmd"
ENVIRONMENT = "/etc/enroot-lifecycle/slurmd.env"
DROP_IN = f"{UNITS}/slurmd.service.d/zz-enroot-lifecycle.conf"
PUBLIC = "/usr/local/bin/enroot"
MKDIR = "mkdir -p /var/lib/enroot/user-$SLURM_JOB_UID"


class Image:
    def __init__(self, directory):
        self.root, self.cluster = directory / "image", directory / "cluster.toml"
        self.root.mkdir()
        self.configure()

    def __truediv__(self, path):
        return self.root / path.lstrip("/")

    def configure(self, **sections):
        self.cluster.write_text(toml(sections))

    def write(self, path, text, mode=None):
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        (self / path).write_text(text)
        (self / path).chmod(mode or (0o755 if text.startswith("#!") else 0o644))

    def link(self, path, target):
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        (self / path).symlink_to(target)

    def slurm_conf(self, text):
        self.write("/etc/slurm/slurm.conf", TIMING + text)

    def run(self, *arguments, status=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def install(self, *options):
        return self.run("install", "--root", self.root, "--cluster", self.cluster, *options)

    def uninstall(self, *options):
        return self.run("uninstall", "--root", self.root, *options)

    def check(self, status):
        return self.run("render", "--check", "--out", self.root, "--cluster", self.cluster, status=status)

    def contents(self):
        return {
            str(path.relative_to(self.root)): (
                path.lstat().st_mode,
                os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
            )
            for path in self.root.rglob("*")
        }

    def refuses(self, command, message):
        before = self.contents()
        with pytest.raises(Failure, match=message):
            command()
        assert self.contents() == before


@pytest.fixture
def image(tmp_path):
    mask = os.umask(0o022)
    yield Image(tmp_path)
    os.umask(mask)


@pytest.fixture
def site(image):
    deepops.deepops_image(image.root)
    image.configure(paths=deepops.PATHS, precreate={"cold": False})
    return image


def lines_for_slurm(output):
    return [line.strip() for line in output.partition("reconfigure`:\n")[2].splitlines() if line[:2] == "  "]


@pytest.mark.parametrize("scheduler", ["cron", "systemd"])
def test_a_second_install_changes_nothing_and_uninstall_gives_the_site_back(site, scheduler):
    site.configure(paths=deepops.PATHS, sweep={"scheduler": scheduler}, enroot={"wrapper": True})
    before = site.contents()
    site.install("--replace")
    inodes = {path: path.lstat().st_ino for path in site.root.rglob("*")}
    assert "nothing to change" in site.install("--replace")
    assert {path: path.lstat().st_ino for path in site.root.rglob("*")} == inodes
    assert site.check(0) == "no drift\n"
    site.uninstall()
    assert site.contents() == before
    assert "nothing to change" in site.uninstall()


def test_a_dry_run_shows_a_diff_and_changes_nothing(site):
    before = site.contents()
    assert f"--- {PROLOG} (absent)\n+++ {PROLOG} (mode 0755)\n" in site.install("--dry-run", "--replace")
    assert site.contents() == before
    site.install()
    before = site.contents()
    site.configure(paths=deepops.PATHS, cleanup={"mode": "observe"})
    assert '-  "mode": "enforce",\n+  "mode": "observe",\n' in site.install("--dry-run")
    assert f"+++ {EPILOG} (absent)" in site.uninstall("--dry-run")
    assert site.contents() == before


def test_conflicts_are_named_and_only_those_that_do_our_job_are_retired(site):
    def conflicts(output):
        return {line.split(":")[1].strip() for line in output.splitlines() if line.startswith("conflict:")}

    same_job = {deepops.MAKES_DIRECTORIES, deepops.REMOVES_DIRECTORIES}
    output = site.install()
    assert (conflicts(output), lines_for_slurm(output)) == ({*same_job, deepops.WIPES_TMP}, [])
    assert conflicts(site.install("--replace")) == set()
    assert sorted(os.listdir(site / "/etc/slurm/prolog.d")) == [NAME, "50-exclusive-gpu"]
    assert all((site / f"/etc/enroot-lifecycle/retired{path}").exists() for path in same_job)


def test_a_hook_that_tends_other_paths_than_ours_is_not_retired(site):
    site.configure()
    said = site.install("--replace")
    assert (
        "it stays, since /var/lib/enroot-cache/user-$(id -u) is not one of the cluster file's paths" in said
    )
    assert (site / deepops.MAKES_DIRECTORIES).exists() and (site / deepops.REMOVES_DIRECTORIES).exists()


@pytest.mark.parametrize(
    ("more", "retired"),
    [
        ('grep -q " /raid " /proc/mounts || { echo raid missing; exit 1; }', False),
        ("[ -d /raid ] || false", False),
        ("[ -d /raid ] || exit", False),
        ("check() { [ -d /raid ] || return 2; }", False),
        ("set -e; grep -q raid /proc/mounts", False),
        (f"{MKDIR}/more", False),
        ("rm -rf /raid/pyxis_*", False),
        ("command -v enroot >/dev/null || exit 0", True),
        ("if [ -d /a ] && [ -d /b ]; then exit 0; fi", True),
    ],
)
def test_a_hook_that_does_more_than_our_job_is_not_retired(image, more, retired):
    image.slurm_conf(GLOBS)
    image.write("/etc/slurm/prolog.d/10-site", f"#!/bin/sh\n{more}\n{MKDIR}\n")
    image.install("--replace")
    assert (image / "/etc/slurm/prolog.d/10-site").exists() != retired


def test_a_retired_hook_that_has_come_back_is_not_overwritten(site):
    site.install("--replace")
    site.write(deepops.MAKES_DIRECTORIES, "#!/bin/sh\n# newer\n")
    assert "is back already" in site.uninstall()
    assert (site / deepops.MAKES_DIRECTORIES).read_text() == "#!/bin/sh\n# newer\n"
    assert "mkdir" in (site / f"/etc/enroot-lifecycle/retired{deepops.MAKES_DIRECTORIES}").read_text()


def test_a_script_that_slurm_conf_names_is_never_retired(site):
    site.slurm_conf(f"Prolog={deepops.MAKES_DIRECTORIES}\n")
    assert "by hand" in site.install("--replace")
    assert (site / deepops.MAKES_DIRECTORIES).exists()


@pytest.mark.parametrize(
    ("conf", "script", "places", "lines"),
    [
        ("", "", [PROLOG], ["Prolog=/etc/slurm/prolog.d/*"]),
        ("prolog=/opt/hooks/pre/*", "", [f"/opt/hooks/pre/{NAME}"], []),
        ("Prolog=/opt/pre/[0-9]*.sh", "", [PROLOG, "/opt/pre/50-run-enroot-lifecycle.sh"], []),
        ("Prolog=/opt/pre.sh", "run-parts /opt/prolog.d", [f"/opt/prolog.d/{NAME}"], []),
        ("Prolog=/opt/pre.sh", 'for f in /opt/prolog.d/*; do "$f"; done', [f"/opt/prolog.d/{NAME}"], []),
        ("Prolog=/opt/pre.sh", LOOP.format("bash"), [PROLOG], []),
        ("Prolog=/opt/pre.sh", LOOP.format("/bin/sh -e"), [PROLOG], []),
        ("Prolog=/opt/pre.sh", LOOP.format("."), [SECLUDED], [DISPATCHED]),
        ("Prolog=/opt/pre.sh", LOOP.format("source").replace("*", "*.sh"), [SECLUDED], [DISPATCHED]),
        (
            "Prolog=/opt/pre.sh",
            'cd /etc/slurm/prolog.d; for f in *; do . "$f"; done',
            [SECLUDED],
            [DISPATCHED],
        ),
        (DISPATCHED, LOOP.format("."), [SECLUDED], []),
        ("Prolog=/opt/pre.sh", "if gpu; then run-parts /etc/slurm/prolog.gpu.d; fi", [PROLOG], [DISPATCHED]),
        ("Prolog=/opt/pre.sh", f"/opt/{NAME}", [f"/opt/{NAME}"], []),
        ("Prolog=/opt/more.sh\nProlog=/opt/pre.sh", "", [PROLOG], [DISPATCHED]),
        ("Prolog=../../opt/pre.sh", "", [PROLOG], [DISPATCHED]),
        ("Prolog=prolog.d/*", "", [PROLOG], []),
    ],
)
def test_the_hook_goes_where_slurm_will_run_it(image, conf, script, places, lines):
    image.slurm_conf(f"Epilog=/etc/slurm/epilog.d/*\n{conf}\n")
    image.write("/opt/pre.sh", f"#!/bin/sh\n{script}\n")
    assert lines_for_slurm(image.install()) == lines
    assert sorted(f"/{path}" for path in image.contents() if "/50-" in path) == sorted([EPILOG, *places])
    assert "nothing to change" in image.install()
    image.check(0)


def test_the_advice_keeps_the_sites_flags_and_wakes_no_dormant_script(image):
    image.write("/etc/slurm/slurm.conf", "PrologFlags=Contain\nBatchStartTimeout=10\n")
    image.write("/etc/slurm/prolog.d/old", "#!/bin/sh\n")
    assert lines_for_slurm(image.install()) == [
        f"Prolog={PROLOG}",
        "Epilog=/etc/slurm/epilog.d/*",
        "PrologFlags=Contain,DeferBatch",
        "BatchStartTimeout=660",
    ]


@pytest.mark.parametrize(
    ("limits", "lines"),
    [
        ("PrologEpilogTimeout=60", ["PrologEpilogTimeout=660"]),
        ("PrologTimeout=611\nEpilogTimeout=60", ["EpilogTimeout=110"]),
    ],
)
def test_a_limit_of_slurms_below_the_hooks_own_gets_its_line(image, limits, lines):
    image.slurm_conf(GLOBS + limits)
    image.configure(precreate={"cold": False})
    assert lines_for_slurm(image.install()) == lines


@pytest.mark.parametrize("cold", [True, False])
def test_install_says_what_the_choice_of_cold_costs(site, cold):
    site.configure(precreate={"cold": cold})
    said = site.install()
    assert ("take Serial out" in said, "`enroot-lifecycle ensure`" in said) == (cold, not cold)


def test_with_the_service_cold_matters_only_while_that_is_down(site):
    site.configure(precreate={"cold": False}, enroot={"wrapper": True})
    said = site.install()
    assert "while the service is down, the prolog refuses" in said and "enroot-lifecycle ensure" not in said


def test_a_slurm_conf_that_is_named_and_absent_stops_install_but_not_uninstall(site):
    site.install()
    site.configure(slurm={"conf": "/cm/slurm.cnf"})
    site.refuses(site.install, "/cm/slurm.cnf: no such file")
    site.uninstall("--cluster", site.cluster)
    assert not (site / PROLOG).exists()


@pytest.mark.parametrize("conf", ["Prolog=/opt/site-*", "Prolog=/opt/both/*\nEpilog=/opt/both/*"])
def test_a_glob_with_no_place_for_the_hook_is_refused(image, conf):
    image.slurm_conf(conf)
    image.refuses(image.install, "slurm.conf:3: Prolog=.* leaves no place")


def test_a_single_script_keeps_running_and_keeps_its_say(image, tmp_path):
    script = tmp_path / "it's a $(touch pwned) #1"
    script.write_text("#!/bin/sh\necho ran\nexit 7\n")
    script.chmod(0o755)
    value = str(script).replace("#", "\\#")
    image.slurm_conf(f'Prolog="{value}"\nEpilog="{value}"\n')
    lines = lines_for_slurm(image.install())
    assert lines == [f'{key}="/etc/enroot-lifecycle/{key.lower()}{value}"' for key in ("Prolog", "Epilog")]
    image.slurm_conf("\n".join(lines))
    assert lines_for_slurm(image.install()) == []
    assert sorted(lines_for_slurm(image.uninstall())) == [f'Epilog="{value}"', f'Prolog="{value}"']
    for hook in ("prolog", "epilog"):
        result = subprocess.run([image / f"/etc/enroot-lifecycle/{hook}{script}"], capture_output=True)
        assert (result.returncode, result.stdout, result.stderr) == (7, b"ran\n", b"")


def test_a_new_node_learns_the_sites_script_from_slurm_conf(image):
    image.slurm_conf("Prolog=/etc/enroot-lifecycle/prolog/opt/pre.sh\n")
    image.install()
    assert "\n/opt/pre.sh || exit\n" in (image / "/etc/enroot-lifecycle/prolog/opt/pre.sh").read_text()


def test_uninstall_leaves_no_glob_without_a_match(image):
    image.slurm_conf(GLOBS)
    image.write("/etc/slurm/epilog.d/10-site", "#!/bin/sh\n")
    before = image.contents()
    image.install()
    said = image.uninstall()
    assert f"{PROLOG} stays, and does nothing: /etc/slurm/slurm.conf:3 names it" in said
    assert "remove that line, run `scontrol reconfigure`, and run this again" in said
    assert subprocess.run([image / PROLOG]).returncode == 0
    assert ("python" in (image / PROLOG).read_text(), (image / EPILOG).exists()) == (False, False)
    image.slurm_conf("")
    image.uninstall()
    assert image.contents().keys() == before.keys()


@pytest.mark.parametrize(
    ("answer", "stays"),
    [
        ("echo 'Prolog                  = /etc/slurm/prolog.d/*'; echo 'PrologFlags = Alloc'", True),
        (f"echo 'Prolog[0] = /opt/a'; echo 'Prolog[1] = {PROLOG}'; echo 'PrologFlags = Alloc'", True),
        ("exit 1", True),
        ("true", True),
        ("echo 'Prolog = (null)'; echo 'PrologFlags = Alloc'", False),
    ],
)
def test_a_hook_stays_until_the_running_slurm_has_let_go_of_it(image, monkeypatch, answer, stays):
    image.slurm_conf(GLOBS)
    image.install()
    image.slurm_conf("")
    image.write("/bin/scontrol", f"#!/bin/sh\n{answer}\n")
    monkeypatch.setattr(machine, "is_live", lambda root: True)
    planned = plan.uninstall(image.root, file.parse(f'slurm.bin_dir = "{image / "/bin"}"'), False)
    [after] = [change.after for change in planned.changes if change.path == PROLOG]
    assert after == (contents.PLACEHOLDER if stays else None)


def test_uninstall_finds_the_hooks_without_the_manifest(image):
    image.slurm_conf("Prolog=/opt/h/pre/*\nEpilog=/opt/h/post/*.sh\n")
    theirs = ["opt/h/post/a.sh", "opt/h/pre/a"]
    for path in theirs:
        image.write(path, "#!/bin/sh\n")
    image.install()
    (image / MANIFEST).unlink()
    image.uninstall()
    files = [path for path, (_, data) in image.contents().items() if data]
    assert sorted(path for path in files if not path.startswith("etc/enroot-lifecycle/")) == [
        "etc/slurm/slurm.conf",
        *theirs,
    ]


def test_the_importer_stays_while_pyxis_is_told_to_call_it(site):
    importer = "/usr/libexec/enroot-lifecycle/importer"
    site.configure(pyxis={"importer": True}, enroot={"wrapper": True})
    site.write("/etc/slurm/plugstack.conf", "include more/*\n")
    site.write("/etc/slurm/more/pyxis.conf", f"required spank_pyxis.so importer={importer}\n")
    site.install()
    assert (
        f"{importer} stays: /etc/slurm/more/pyxis.conf:1 names it; remove that option, run `scontrol"
        in site.uninstall()
    )
    assert (os.access(site / importer, os.X_OK), (site / CLUSTER).exists()) == (True, True)
    site.write("/etc/slurm/more/pyxis.conf", f"required spank_pyxis.so #importer={importer}\n")
    site.uninstall()
    assert [path for path in site.contents() if "enroot-lifecycle" in path] == []


@pytest.mark.parametrize(
    ("name", "line", "hook_stays"),
    [
        ("slurm.conf", "Include gone.conf", True),
        ("slurm.conf", "Include slurm.conf", True),
        ("slurm.conf", "Prolog = two words", True),
        ("plugstack.conf", "include plugstack.conf", False),
    ],
)
def test_a_broken_slurm_file_does_not_stop_uninstall_and_what_it_may_name_stays(
    image, name, line, hook_stays
):
    image.slurm_conf(GLOBS)
    image.configure(pyxis={"importer": True})
    image.install()
    image.write(f"/etc/slurm/{name}", f"{line}\n")
    image.write("/etc/slurm/plugstack.conf" if hook_stays else "/etc/slurm/slurm.conf", "")
    said = image.uninstall()
    assert f"{IMPORTER} stays: Slurm's settings may name it, and cannot be read (/etc/slurm/{name}:1" in said
    assert not (image / "/etc/cron.d/enroot-lifecycle").exists()
    left = [(image / path).read_bytes() for path in (PROLOG, EPILOG) if (image / path).exists()]
    assert left == ([contents.PLACEHOLDER.data] * 2 if hook_stays else [])
    image.write(f"/etc/slurm/{name}", "")
    image.uninstall()
    assert [path for path in image.contents() if "enroot-lifecycle" in path] == []


def test_no_temporary_file_ever_matches_slurms_glob(image):
    """A kill may come between any two calls, so each look shows what one would leave."""
    image.slurm_conf(GLOBS)
    seen = set()

    def look(event, _):
        if watching and event in ("open", "os.chmod", "os.rename", "os.remove"):
            for hook in ("prolog", "epilog"):
                directory = image / f"/etc/slurm/{hook}.d"
                for name in os.listdir(directory) if directory.exists() else []:
                    status = (directory / name).stat()
                    seen.add(
                        "hidden" if name[0] == "." else (name, status.st_mode & 0o777, status.st_size > 0)
                    )

    watching = True
    sys.addaudithook(look)
    try:
        image.install()
        image.configure(cleanup={"mode": "observe"})
        image.install()
        image.uninstall()
    finally:
        watching = False
    assert seen == {"hidden", (NAME, 0o755, True)}


@pytest.mark.parametrize("killed", ["install", "uninstall"])
def test_a_run_that_is_cut_short_at_any_step_can_be_undone(site, monkeypatch, killed):
    site.configure(paths=deepops.PATHS, enroot={"wrapper": True})
    before, commit = site.contents(), changes.commit
    for steps in range(100):
        left = iter(range(steps))

        def counted(*arguments, left=left):
            if next(left, None) is None:
                raise InterruptedError
            commit(*arguments)

        if killed == "uninstall":
            site.install("--replace")
        with monkeypatch.context() as patch:
            patch.setattr(changes, "commit", counted)
            try:
                site.install("--replace") if killed == "install" else site.uninstall()
                break
            except InterruptedError:
                pass
        site.uninstall()
        assert site.contents() == before, steps
    assert 10 < steps < 99


def test_a_write_that_fails_changes_nothing(site):
    before = site.contents()
    result = subprocess.run(
        [
            sys.executable,
            "-Bm",
            "enroot_lifecycle",
            "install",
            "--root",
            site.root,
            "--cluster",
            site.cluster,
        ],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500)),
    )
    assert (result.returncode, result.stderr.endswith(": file too large\n")) == (1, True), result.stderr
    assert site.contents() == before


@pytest.mark.parametrize("path", [EPILOG, "/etc/cron.d/enroot-lifecycle", CLUSTER])
def test_a_file_that_we_did_not_write_is_neither_overwritten_nor_removed(site, path):
    site.write(path, "# the site's\n")
    site.refuses(site.install, f"{path} is not ours to overwrite")
    site.uninstall()
    assert (site / path).read_text() == "# the site's\n"


def test_the_admins_own_cluster_file_stays_as_it_is(site):
    site.write(CLUSTER, "[cleanup]\r\nmode = 'observe'", 0o640)
    before = site.contents()
    site.run("install", "--root", site.root)
    site.run("render", "--check", "--out", site.root, "--cluster", site / CLUSTER)
    assert '"mode": "observe"' in (site / EPILOG).read_text()
    site.uninstall()
    assert site.contents() == before


def test_a_broken_cluster_file_does_not_stop_an_uninstall(site):
    site.install()
    site.write(CLUSTER, "[oops")
    site.uninstall()
    assert ((site / PROLOG).exists(), (site / CLUSTER).read_text()) == (False, "[oops")


def test_an_edited_hook_is_drift_and_its_copy_is_kept_out_of_slurms_way(site):
    site.install()
    edited = (site / PROLOG).read_text() + "# mine\n"
    site.write(PROLOG, edited)
    (site / EPILOG).chmod(0o644)
    drift = site.check(1)
    assert "\n-# mine\n" in drift
    assert f"--- {EPILOG} (mode 0644)\n+++ {EPILOG} (mode 0755)\n" in drift
    site.install()
    site.check(0)
    assert [path.read_text() for path in (site / "/etc/enroot-lifecycle/saved").rglob(f"{NAME}*")] == [edited]


def test_changing_the_scheduler_leaves_one(site):
    def schedule():
        return sorted(Path(path).name for path in site.contents() if "cron.d/" in path or "-sweep." in path)

    site.install()
    site.configure(sweep={"scheduler": "systemd"})
    assert "+++ /etc/cron.d/enroot-lifecycle (absent)" in site.check(1)
    site.install()
    assert schedule() == ["enroot-lifecycle-sweep.service", *["enroot-lifecycle-sweep.timer"] * 2]
    site.configure()
    site.install()
    assert schedule() == ["enroot-lifecycle"]


@pytest.mark.needs("systemd-analyze")
def test_systemd_reads_the_units_and_an_odd_path_stays_text(image):
    odd = {"python": "/opt/a b'\"%h;\\n$HOME"}
    image.configure(sweep={"scheduler": "systemd"}, enroot={"wrapper": True}, hooks=odd)
    image.write(f"{UNITS}/slurmd.service", "[Service]\nExecStart=/bin/true\nEnvironmentFile=-/etc/site\n")
    image.write("/etc/site", "PATH=/usr/bin\n")
    image.install()
    units = [path for path in (image / UNITS).iterdir() if path.is_file()]
    verify = ["systemd-analyze", "verify", "--man=no", *units]
    assert "enroot-lifecycle" not in subprocess.run(verify, capture_output=True, text=True).stderr
    dump = subprocess.run(verify, capture_output=True, text=True, env={"SYSTEMD_LOG_LEVEL": "debug"}).stdout
    # The dump is quoted for a shell, and $$ becomes $ only when the service starts.
    assert r"""/usr/bin/nice "/opt/a b'\"%h;\\n\$\$HOME" -I -m enroot_lifecycle sweep""" in dump
    assert r"""/usr/bin/nice -n 0 "/opt/a b'\"%h;\\n\$\$HOME" -I -m enroot_lifecycle serve""" in dump
    assert f"ListenStream: {SOCKET}\n" in dump and "SocketMode: 0666" in dump
    assert re.findall(r"EnvironmentFile: -(.*)", dump) == ["/etc/site", ENVIRONMENT]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({}, "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
        ({SLURMD: 'Environment=A=1 \\\n# why\n "PATH=/a b:/100%%"'}, "/a b:/100%"),
        ({SLURMD: "Environment=PATH=/a", f"{UNITS}/slurmd.service": "Environment = PATH=/b\r\n"}, "/b"),
        ({OVERRIDE: "Environment=PATH=/b", f"{SLURMD}.d/10.conf": "Environment=PATH=/a"}, "/b"),
        ({OVERRIDE: "Environment=PATH=/b", DEFAULTS: "PATH=/a\n PATH = '/c:/d'\r\n#PATH=/e"}, "/c:/d"),
        ({OVERRIDE: "EnvironmentFile=\nEnvironment=PATH=/b", DEFAULTS: "PATH=/c"}, "/b"),
        ({OVERRIDE: "Environment=PATH=/b", DEFAULTS: "export PATH=/c"}, "/b"),
        ({DEFAULTS: "PATH=/c:/usr/libexec/enroot-lifecycle/bin:\\\n/d"}, "/c:/d"),
    ],
)
def test_slurmd_gets_the_wrapper_ahead_of_the_sites_own_path(image, files, path):
    image.configure(enroot={"wrapper": True})
    image.write(PUBLIC, "#!")
    for name, text in {SLURMD: f"EnvironmentFile=-{DEFAULTS}", **files}.items():
        image.write(name, text if name == DEFAULTS else f"[Service]\n{text}")
    image.install()
    assert (image / ENVIRONMENT).read_text().endswith(f'\nPATH="/usr/libexec/enroot-lifecycle/bin:{path}"\n')
    assert "nothing to change" in image.install()
    image.check(0)


@pytest.mark.parametrize(
    ("path", "theirs", "drop_in"),
    [
        (None, "/usr/bin", False),
        ("/opt/none:/local/bin/:/usr/bin", "/usr/bin", False),
        ("/usr/bin:/usr/local/bin", "/usr/bin", True),
        (None, "/usr/local/sbin", True),
    ],
)
def test_slurmd_gets_a_drop_in_only_if_its_path_misses_the_wrapper(image, path, theirs, drop_in):
    image.configure(enroot={"wrapper": True})
    image.write(f"{theirs}/enroot", "#!")
    image.link("/local", "/usr/local")
    if path:
        image.write(OVERRIDE, f"[Service]\nEnvironment=PATH={path}\n")
    image.install()
    assert ((image / DROP_IN).exists(), (image / ENVIRONMENT).exists()) == (drop_in, drop_in)
    assert image.contents()[PUBLIC[1:]] == image.contents()[WRAPPER[1:]]
    image.check(0)
    (image / PUBLIC).unlink()
    assert f"--- {PUBLIC} (absent)" in image.check(1)


@pytest.mark.parametrize("kind", ["script", "large binary", "link", "dangling link", "directory"])
@pytest.mark.parametrize("comes", ["before", "after"])
def test_the_sites_own_enroot_in_usr_local_bin_is_never_touched(image, kind, comes):
    image.configure(enroot={"wrapper": True}, pyxis={"container_scope": "job"})
    image.write("/usr/bin/enroot", "#!")
    (image / PUBLIC).parent.mkdir(parents=True)
    if comes == "after":
        image.install()
        (image / PUBLIC).unlink()
    if kind == "directory":
        (image / PUBLIC).mkdir()
    elif "link" in kind:
        image.link(PUBLIC, "/usr/bin/enroot" if kind == "link" else "/nfs/enroot")
    else:
        image.write(PUBLIC, f'#!/bin/sh\nexec {WRAPPER} "$@"\n')
        if kind == "large binary":
            os.truncate(image / PUBLIC, changes.MAX_BYTES + 1)
    theirs = (image / PUBLIC).lstat()
    assert f"{PUBLIC} is the site's own, so Pyxis's epilog cannot reach the wrapper" in image.install()
    assert (image / DROP_IN).exists() and PUBLIC not in (image / MANIFEST).read_text()
    image.check(0)
    image.uninstall()
    now = (image / PUBLIC).lstat()
    assert (now.st_ino, now.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns)


def test_a_drop_in_that_is_no_longer_needed_goes_and_the_directory_that_it_named_stays(image):
    image.configure(enroot={"wrapper": True})
    image.write(PUBLIC, "#!")
    image.install()
    (image / PUBLIC).unlink()
    assert f"+++ {DROP_IN} (absent)" in image.check(1)
    image.install()
    paths = (WRAPPER, PUBLIC, DROP_IN, ENVIRONMENT)
    assert [(image / path).exists() for path in paths] == [True, True, False, False]
    assert "nothing to change" in image.install()


def test_a_link_to_the_wrapper_becomes_a_copy_and_goes_without_the_manifest(image):
    image.configure(enroot={"wrapper": True})
    image.link(PUBLIC, WRAPPER)
    image.install()
    assert not (image / PUBLIC).is_symlink()
    (image / MANIFEST).unlink()
    image.uninstall()
    assert not os.path.lexists(image / PUBLIC)


@pytest.mark.parametrize("spelling", ["/alias", "/ali*", "/alias/../slurm", "../../alias"])
@pytest.mark.parametrize("first", ["/etc/slurm", "/alias"])
def test_hooks_that_slurm_reaches_through_a_link_stay_whole(image, first, spelling):
    def hooks():
        return [(image / path).read_text() for path in (PROLOG, EPILOG)]

    image.link("/alias", "/etc/slurm")
    image.slurm_conf(GLOBS.replace("/etc/slurm", first))
    image.install()
    written = hooks()
    assert contents.PLACEHOLDER.data.decode() not in written
    for directory in (first, spelling, spelling, "/etc/slurm"):
        image.slurm_conf(GLOBS.replace("/etc/slurm", directory))
        if "*" in directory:
            image.refuses(image.install, "leaves no place")
        else:
            image.install()
            assert hooks() == written
            assert (image.check(0), (image / plan.SAVED).exists()) == ("no drift\n", False)
    image.slurm_conf(GLOBS.replace("/etc/slurm", spelling))
    assert image.uninstall().count("stays, and does nothing") == 2
    assert hooks() == [contents.PLACEHOLDER.data.decode()] * 2


def test_uninstall_leaves_nothing_dangling_that_a_link_leads_to(site):
    site.configure(pyxis={"importer": True})
    site.slurm_conf(GLOBS)
    site.install()
    site.link("/site/prolog", PROLOG)
    site.link("/site/importer", IMPORTER)
    site.slurm_conf("Prolog=/site/prolog\n")
    site.write("/etc/slurm/plugstack.conf", "optional spank_pyxis.so importer=/site/importer\n")
    site.uninstall()
    assert [(site / path).exists() for path in (PROLOG, IMPORTER, EPILOG)] == [True, True, False]


def test_one_directory_under_two_names_does_not_get_both_hooks(image):
    image.write("/etc/slurm/prolog.d/00-site", "#!/bin/sh\n")
    image.link("/etc/slurm/epilog.d", "prolog.d")
    image.slurm_conf("")
    image.refuses(image.install, "are one file")
    image.slurm_conf(GLOBS)
    image.refuses(image.install, "leaves no place")


def test_a_guard_still_runs_its_script_when_slurm_reaches_it_through_a_link(site):
    def through(directory):
        site.slurm_conf(f"Prolog=/etc/slurm/prolog.d/*\nEpilog={directory}/epilog.d/*\n")

    site.link("/alias", "/etc/slurm")
    through("/etc/slurm")
    site.install("--replace")
    through("/alias")
    assert "nothing to change" in site.install("--replace")


def test_an_enroot_that_the_hooks_would_pass_over_is_named(image):
    image.configure(enroot={"wrapper": True})
    image.write(OVERRIDE, "[Service]\nEnvironment=PATH=/opt/bin:/usr/bin\n")
    image.write("/usr/bin/enroot", "#!")
    assert "warning" not in image.install()
    image.write("/opt/bin/enroot", "#!")
    assert 'set enroot.program = "/opt/bin/enroot"' in image.install()


def test_a_new_path_of_the_sites_is_drift(image):
    image.configure(enroot={"wrapper": True})
    image.install()
    image.write(OVERRIDE, "[Service]\nEnvironment=PATH=/new\n")
    assert '+PATH="/usr/libexec/enroot-lifecycle/bin:/new"' in image.check(1)


@pytest.mark.parametrize("lost", [False, True])
def test_turning_the_wrapper_off_takes_the_service_away(image, lost):
    image.write(CLUSTER, "")
    image.cluster = image / CLUSTER
    image.configure(enroot={"wrapper": True})
    image.install()
    links = sorted(str(path.relative_to(image / UNITS)) for path in (image / UNITS).glob("*.wants/*"))
    assert links == [
        "multi-user.target.wants/enroot-lifecycle.service",
        "sockets.target.wants/enroot-lifecycle.socket",
    ]
    if lost:
        (image / MANIFEST).unlink()
    image.configure()
    image.install()
    assert [*(image / UNITS).rglob("*enroot*"), *image.root.glob(ENVIRONMENT[1:])] == []


def test_the_line_for_plugstack_keeps_the_sites_options(site):
    site.configure(pyxis={"importer": True})
    site.write("/etc/slurm/plugstack.conf", "optional spank_pyxis.so sbatch_support=0 # ours\n")
    line = "optional spank_pyxis.so sbatch_support=0 importer=/usr/libexec/enroot-lifecycle/importer"
    assert f"/etc/slurm/plugstack.conf:1:\n  {line}\n" in site.install()
    site.write("/etc/slurm/plugstack.conf", line)
    assert "plugstack" not in site.install()


def test_no_line_for_plugstack_is_offered_that_would_stop_slurmd(site):
    site.configure(pyxis={"importer": True})
    site.write("/usr/local/lib/slurm/spank_pyxis.so", "pyxis: version v0.20.0")
    site.write("/etc/slurm/plugstack.conf", "required spank_pyxis.so\n")
    said = site.install()
    assert "importer= needs Pyxis 0.21" in said and "required spank_pyxis.so" not in said


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format": 2}), "has format 2"), ("{", "damaged"), ("[]", "damaged")]
)
def test_a_manifest_that_we_cannot_read_is_left_alone(site, text, message):
    site.install()
    site.write(MANIFEST, text)
    site.refuses(site.install, message)
    site.refuses(site.uninstall, message)


@pytest.mark.parametrize(
    "loose", ["/opt", "/opt/venv/bin", "/usr/bin/python3", "/opt/venv/pyvenv.cfg", "/opt/venv/lib/a.pth"]
)
def test_an_interpreter_that_others_can_change_is_refused(site, loose):
    for path in ("/usr/bin/python3", "/opt/venv/pyvenv.cfg", "/opt/venv/lib/a.pth", "/opt/venv/bin/pip"):
        site.write(path, "#!")
    (site / "/opt/venv/bin/python").symlink_to("/usr/bin/python3")
    site.configure(hooks={"python": "/opt/venv/bin/python"})
    assert "lacks" not in site.install("--dry-run")
    (site / loose).chmod(0o775)
    site.refuses(site.install, f"someone other than root can change {site / loose} ")


@pytest.mark.parametrize("closed", ["/opt", "/opt/venv", "/opt/venv/lib/a.py"])
def test_a_package_that_only_root_can_run_gets_a_warning(site, closed):
    for path in ("bin/python", "pyvenv.cfg", "lib/a.py", "lib/__pycache__/a.pyc"):
        site.write(f"/opt/venv/{path}", "#!")
    (site / "/opt/venv/lib/__pycache__").chmod(0o700)
    site.configure(hooks={"python": "/opt/venv/bin/python"})
    assert "warning" not in site.install()
    (site / closed).chmod(0o700)
    assert f"warning: ordinary users cannot read {closed}," in site.install()


def test_an_absolute_link_in_an_image_does_not_lead_out_of_it(image, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (image / str(outside)).mkdir(parents=True)
    (image / "/etc").symlink_to(outside)
    image.install()
    assert (os.listdir(outside), (image / f"{outside}/slurm/prolog.d/{NAME}").exists()) == ([], True)


def test_two_runs_do_not_mix(site):
    other = os.open(site.root, os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)
    site.refuses(site.install, "another install or uninstall is running")
    os.close(other)


def test_an_image_cannot_be_purged(site):
    site.refuses(lambda: site.uninstall("--purge"), "needs a live node")


@pytest.mark.parametrize(
    ("library", "first", "line"),
    [
        (40, "/opt/a.sh", DISPATCHED),
        (40, "/opt/dead/*", DISPATCHED),
        (45, "/opt/a.sh", "Prolog=/etc/slurm/prolog.d/*"),
    ],
)
def test_the_advice_for_two_prolog_lines_keeps_the_sites_prolog(image, library, first, line):
    image.write(f"/usr/lib64/libslurm.so.{library}", "")
    image.slurm_conf(f"Epilog=/etc/slurm/epilog.d/*\nProlog={first}\nProlog=/opt/pre.sh\n")
    said = image.install()
    assert lines_for_slurm(said) == [line] and "at /etc/slurm/slurm.conf:5" in said


@pytest.mark.parametrize("library", [40, 41])
def test_a_script_that_the_controller_sends_stays_named(image, library):
    conf, script = "/run/slurm/conf/slurm.conf", "/run/slurm/conf/prolog.sh"
    image.write(f"/usr/lib64/libslurm.so.{library}", "")
    image.write(conf, text := f"{TIMING}Prolog=prolog.sh\nEpilog=/etc/slurm/epilog.d/*\n")
    image.write(script, "#!/bin/sh\n")
    said = image.install()
    calls, lines = re.findall(r"^    (.*)", said, re.M), lines_for_slurm(said)
    assert (len(calls), lines) == ((1, []) if library == 40 else (0, ["Prolog=/etc/slurm/prolog.d/*"]))
    image.write(conf, text + "".join(lines))
    image.write(script, "#!/bin/sh\n" + "".join(calls))
    assert image.install().startswith("nothing to change\nskipped")
    assert PROLOG in site_hooks.scripts_run(slurm_conf.read(conf, image.root), "prolog", image.root)


def test_a_guard_follows_the_paths_and_outlasts_a_run_of_deepops(site):
    original = (site / deepops.WIPES_TMP).read_text()
    assert "`install --replace` keeps it out" in site.install()
    assert "cannot see /tmp/enroot-data;" in site.install("--replace")
    site.configure(paths=deepops.PATHS | {"store": "/tmp/a store", "runtime": "/dev/shm/e-$UID/run"})
    site.install()
    hidden = """/dev/shm/e-"$SLURM_JOB_UID" '/tmp/a store' /tmp/enroot-data\n"""
    assert hidden in (site / deepops.WIPES_TMP).read_text()
    site.write(deepops.WIPES_TMP, original + "# newer\n")
    site.install("--replace")
    assert hidden in (site / deepops.WIPES_TMP).read_text()
    site.uninstall()
    assert (site / deepops.WIPES_TMP).read_text() == original + "# newer\n"


@pytest.mark.parametrize(
    "script",
    [
        "rm -rf /tmp/*",
        "find /tmp -mtime +1 -delete",
        "find /tmp -user $USER -delete; umount /scratch",
        "find /tmp -user $USER -delete; [ -d /scratch ] || exit 1",
    ],
)
def test_a_script_that_a_guard_would_break_gets_none(site, script):
    site.write(deepops.WIPES_TMP, f"#!/bin/sh\n{script}\n")
    assert "by hand" in site.install("--replace")
    assert script in (site / deepops.WIPES_TMP).read_text()


@pytest.mark.needs("shellcheck")
def test_a_guard_passes_shellcheck(site):
    site.install("--replace")
    assert subprocess.run(["shellcheck", site / deepops.WIPES_TMP]).returncode == 0


def test_uninstall_warns_if_nothing_else_makes_enroots_directories(image):
    image.slurm_conf(GLOBS)
    image.write("/etc/slurm/prolog.d/10-site", f"#!/bin/sh\n{MKDIR}\n")
    (image / "/var/cache/enroot").mkdir(parents=True)
    (image / "/var/cache/enroot").chmod(0o1777)
    image.install("--replace")
    said = image.uninstall()
    assert "nothing makes /run/enroot/user-$(id -u), so" in said
    assert re.findall(r"^    (.*)", said, re.M) == ["d /run/enroot 1777 root root -"]
    assert "nothing makes" not in image.uninstall()


@pytest.mark.parametrize("runtime", ["/run/enroot-$UID", "/run/user/$UID/enroot"])
def test_uninstall_never_advises_opening_a_directory_of_the_systems(image, runtime):
    image.slurm_conf(GLOBS)
    image.configure(paths={"runtime": runtime, "cache": "/var/cache/enroot-$UID"})
    image.install()
    said = image.uninstall()
    assert re.findall(r"^    (.*)", said, re.M) == ["d /var/lib/enroot 1777 root root -"]
    assert "Have a prolog of the site's make /run/" in said


def test_uninstall_does_not_warn_where_the_sites_prolog_comes_back(site):
    site.install("--replace")
    assert "nothing makes" not in site.uninstall()
