"""`init`, and the readers of the site's files."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from enroot_lifecycle.config import file
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.setup.adopt import adopt
from enroot_lifecycle.setup.timeouts import short_limits
from enroot_lifecycle.site import enroot_conf, rooted, site_hooks, slurm_conf
from enroot_lifecycle.site.software import read_site
from enroot_lifecycle.stack import slurmd
from harness import deepops
from harness.layouts import LAYOUTS
from harness.node_image import ENROOT, PLUGIN, PLUGSTACK, SLURM, NodeImage, run

DATA = "ENROOT_DATA_PATH"
# enroot.conf, a drop-in, and the data path that results; None for enroot's default.
ENROOT_CASES = [
    (f"{DATA}=/a/$UID\n", "", "/a/{uid}"),
    (f'\t{DATA}\t = "/a b/$(id -u)"  # fast\n', "", "/a b/{uid}"),
    (f"{DATA} '/a#b'/`id -u`\n", "", "/a#b/{uid}"),
    (f"{DATA} /a\n{DATA} /b\n", f"{DATA} /c\n", "/a"),
    (f"{DATA}\n", f"{DATA} /c\n", "/c"),
    (f"{DATA} /a # note\r\n", "", "/a"),
    (f"{DATA} /a", "", None),
    (f"export {DATA}=/a\n", "", None),
    (f"{DATA.lower()} /a\n", "", None),
    (f"\ufeff{DATA} /a\n", "", None),
    (f"{DATA} ${{XDG_DATA_HOME}}/enroot\n", "", None),
    (f"{DATA} ${{XDG_DATA_HOME:-$HOME/.local/share}}/enroot\n", "", None),
]


@pytest.fixture
def image(tmp_path):
    return NodeImage(tmp_path)


def site(image):
    return read_site(image.root, SLURM)


@pytest.mark.parametrize(("text", "drop_in", "path"), ENROOT_CASES)
def test_enroot_conf(image, text, drop_in, path):
    image.write(ENROOT, text)
    image.write(f"{ENROOT}.d/a.conf", drop_in)
    assert file.parse(adopt(site(image)).text).paths.data == (path or enroot_conf.DEFAULT_PATHS["data"])


@pytest.mark.pyxis
@pytest.mark.parametrize(("text", "drop_in", "path"), ENROOT_CASES)
def test_the_real_enroot_agrees(image, text, drop_in, path):
    """Runs the part of enroot that reads its settings, which ends before it makes any directory."""
    image.write(ENROOT, text)
    image.write(f"{ENROOT}.d/a.conf", drop_in)
    real = enroot_conf.find_enroot(Path("/"), None)
    head, cut, _ = Path(real.program).read_text().partition("\nconfig::fini\n")
    assert cut and real.conf in head
    script = head.replace(real.conf, str(image.path(ENROOT))) + f'\nprintf %s "${DATA}"'
    said = subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath, "HOME": "/h"}, text=True)
    assert said == site(image).enroot_conf.template("data").format(uid=os.getuid(), home="/h")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("/a\r", "CRLF"),
        ("${SCRATCH:-/tmp}/e", "job's environment"),
        ("/d/$(hostname; reboot)", "no command is ever run"),
        ("/tmp", "a directory of its own"),
        ("'/a/$UID'", "literal $"),
    ],
)
def test_what_cannot_be_adopted_is_named(image, value, cause):
    image.replace(ENROOT, "/var/lib/enroot/user-$(id -u)", value)
    draft = adopt(site(image))
    [line] = draft.not_adopted
    assert line.startswith(f"{ENROOT}:3: {DATA}: ") and cause in line and "# Not adopted: " in draft.text


@pytest.mark.parametrize(
    ("line", "scope"),
    [
        (f"required {PLUGIN}", "global"),
        (
            "optional spank_pyxis.so runtime_path=/run/pyxis container_scope=global importer= "
            "use_squashfuse=0",
            "global",
        ),
        ("required /usr/lib64/slurm/spank_pyxis.so execute_entrypoint=0 #container_scope=job", "global"),
        ("include /usr/share/pyxis/*", "job"),
        ("include\t../../usr/share/pyxis/*.conf", "job"),
    ],
)
def test_plugstack_lines(image, line, scope):
    image.write("/usr/share/pyxis/pyxis.conf", f"required {PLUGIN} container_scope=job\n")
    image.write(PLUGSTACK, line)
    draft = adopt(site(image))
    assert (file.parse(draft.text).pyxis.container_scope, draft.not_adopted) == (scope, [])


@pytest.mark.parametrize(
    ("version", "options", "importer"),
    [("v0.21.0", "", True), ("v0.20.0", "", False), ("", "", False), ("v0.24.0", "importer=/opt/own", False)],
)
def test_the_wrapper_is_on_and_the_importer_where_it_can_be(image, version, options, importer):
    image.write(PLUGIN, f"pyxis: version {version}")
    image.write(PLUGSTACK, f"required {PLUGIN} {options}\n")
    settings = file.parse(adopt(site(image)).text)
    assert (settings.enroot.wrapper, settings.pyxis.importer) == (True, importer)


def test_slurm_conf_as_people_save_it(image):
    image.write(SLURM, "ClusterName=Lab\r\nPrologFlags=X11\r\nINCLUDE %c.conf # more\r\n")
    image.write("/etc/slurm/lab.conf", "Include /etc/deep.conf\n")
    image.write("/etc/deep.conf", '\tprologflags = Alloc,\\\r\nSerial\t# why\nProlog="/a b/\\#1"')
    conf = site(image).slurm
    assert (conf.prolog_flags(), conf.get("PrologFlags").place) == ({"alloc", "serial"}, "/etc/deep.conf:1")
    assert (conf.get("prolog").value, conf.get("prolog").line) == ("/a b/#1", 3)


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        (SLURM, "Include slurm.conf\n", "include loop"),
        (PLUGSTACK, "include ./plug*\n", "include loop"),
        (SLURM, "Include gone.conf\n", f"{SLURM}:1: /etc/slurm/gone.conf: no such file"),
        (SLURM, "PrologFlags=Alloc, Serial\n", "cannot read 'Serial'"),
        (PLUGSTACK, "# one\rrequired two\r", "end in CR alone"),
        (SLURM, "\ufeffA=1\n", "byte-order mark"),
        (ENROOT, "#" * (rooted.MAX_BYTES + 1), "larger than 4 MiB"),
        (ENROOT, f'{DATA} "/a\n', "a quote is never closed"),
    ],
    ids=range(8),
)
def test_refusals(image, path, text, cause):
    image.write(path, text)
    with pytest.raises(BadInput, match=re.escape(cause)):
        site(image)


def test_links_stay_inside_the_root(image):
    image.path("/etc/absolute").symlink_to("/etc/passwd")
    image.path("/etc/relative").symlink_to("../" * 30 + "etc/passwd")
    assert {rooted.under(image.root, f"/etc/{name}") for name in ("absolute", "relative")} == {
        image.path("/etc/passwd")
    }


def test_configless_slurm_with_a_hook_timeout(image):
    image.append(SLURM, "PrologEpilogTimeout=120\n")
    image.path("/run/slurm").mkdir(parents=True)
    image.path("/etc/slurm").rename(image.path("/run/slurm/conf"))
    result = run("init", "--root", image.root)
    settings = file.parse(result.stdout)
    assert (result.returncode, settings.slurm.conf, settings.precreate.timeout) == (
        0,
        slurm_conf.CONFIGLESS,
        100,
    )


@pytest.mark.parametrize(("limit", "prolog", "epilog"), [(60, 40, 20), (40, 20, 5), (700, 600, 30)])
def test_both_hooks_end_before_slurms_limit(image, limit, prolog, epilog):
    image.append(SLURM, f"PrologEpilogTimeout={limit}\n")
    settings = file.parse(adopt(site(image)).text)
    assert (settings.precreate.timeout, settings.cleanup.epilog_timeout) == (prolog, epilog)
    assert list(short_limits(site(image).slurm, settings)) == []


def test_deepops_gives_its_profile(tmp_path):
    deepops.deepops_image(tmp_path)
    found = read_site(tmp_path, SLURM)
    settings, profile = file.parse(adopt(found).text), file.load("deepops").settings
    assert (settings.paths, settings.precreate, settings.cleanup) == (
        profile.paths.replace(store=None),  # the profile's own choice; no file of the site's has it
        profile.precreate,
        profile.cleanup,
    )
    assert not settings.precreate.cold
    assert {
        each.path: each.replaceable for each in site_hooks.conflicts(found.slurm, tmp_path, settings)
    } == {
        deepops.MAKES_DIRECTORIES: True,
        deepops.WIPES_TMP: False,
        deepops.REMOVES_DIRECTORIES: True,
    }


def test_init_and_each_sites_profile_enforce_and_keep_named_containers(image):
    profiles = [file.load(name).settings for name in [*LAYOUTS, "deepops"]]
    for settings in [file.parse(adopt(site(image)).text), *profiles]:
        assert (settings.cleanup.mode, settings.cleanup.named) == ("enforce", "keep")


def test_init_names_an_enroot_that_only_slurmds_path_leads_to(image):
    assert file.parse(run("init", "--root", image.root).stdout).enroot.program is None
    script = '#!/bin/bash\nENROOT_VERSION="4.1.2"\nconfig::load "/opt/e/etc/enroot.conf"\n'
    image.write("/opt/e/bin/enroot", script)
    image.write("/opt/e/etc/enroot.conf", image.path(ENROOT).read_text().replace("/var/lib", "/raid"))
    image.write("/etc/systemd/system/slurmd.service", "Environment=PATH=/usr/local/bin:/opt/e/bin:/usr/bin\n")
    image.write("/usr/local/bin/enroot", f"#!/bin/sh\n{slurmd.WRAPPER_MARK.decode()}\n")
    settings = file.parse(run("init", "--root", image.root).stdout)
    assert (settings.enroot.program, settings.paths.data) == ("/opt/e/bin/enroot", "/raid/enroot/user-{uid}")


@pytest.mark.parametrize(
    ("value", "path"),
    [("${TMPDIR:-/tmp}", "/tmp"), ("$TMPDIR", "/tmp"), ("${SLURM_TMPDIR:-/raid/tmp}", "/raid/tmp")],
)
def test_a_temp_path_that_a_job_may_override(image, value, path):
    image.append(ENROOT, f"ENROOT_TEMP_PATH {value}\n")
    draft = adopt(site(image))
    assert (file.parse(draft.text).paths.temp, draft.not_adopted) == (path, [])
    assert file.parse('paths.temp = "${TMPDIR:-/tmp}"').paths.temp == "/tmp"


@pytest.mark.parametrize(
    ("path", "line"),
    [
        (SLURM, 'PowerAction=rb Location=slurmd Program="/sbin/reboot"'),
        (SLURM, "SuspendExcNodes="),
        (SLURM, "PrologSlurmctld=/a b"),
        (SLURM, "NodeName=n2 Features= Gres=gpu:8"),
        (SLURM, "Later { syntax }"),
        (SLURM, "Include conf.d/*.conf"),
        (PLUGSTACK, "sometimes other.so"),
        (ENROOT, "ENROOT_LATER_KEY $(nproc) ${A:-b}"),
        (ENROOT, "ENROOT_LATER_KEY=()"),
    ],
)
def test_a_line_that_is_not_our_concern_changes_nothing(image, path, line):
    before = adopt(site(image))
    image.append(path, f"{line}\n")
    assert adopt(site(image)) == before


@pytest.mark.parametrize(
    ("library", "more", "timeout"),
    [
        (38, "", 430),
        (38, "SuspendTimeout=10\nResumeTimeout=20\n", 130),
        (38, "ResumeTimeout=600\n", 600),
        (39, "", 600),
    ],
)
def test_the_prolog_ends_before_an_old_srun_gives_up(image, library, more, timeout):
    image.write(f"/usr/lib64/libslurm.so.{library}", "")
    image.append(SLURM, more)
    assert file.parse(adopt(site(image)).text).precreate.timeout == timeout


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [(["-D", "-f", "CONF"], {}), (["-DfCONF"], {}), (["-D"], {"SLURM_CONF": "CONF"}), ([], {})],
)
def test_slurm_is_found_from_the_running_slurmd(image, monkeypatch, arguments, environment):
    path = "/cm/var/slurm.conf" if arguments else "/cm/current/etc/slurm.conf"
    image.write(path, "")
    image.write("/cm/current/bin/squeue", "#!")
    running = slurmd.Slurmd(
        program=str(image.path("/cm/current/sbin/slurmd")),
        arguments=[each.replace("CONF", str(image.path(path))) for each in arguments],
        environment=dict.fromkeys(environment, str(image.path(path))),
    )
    monkeypatch.setattr(slurmd, "running", lambda: [running])
    found = file.parse(adopt(read_site(Path("/"), slurm_conf.locate(Path("/")))).text).slurm
    assert (found.conf, found.bin_dir) == (str(image.path(path)), str(image.path("/cm/current/bin")))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_profile(image, name):
    layout = LAYOUTS[name]
    image.write(ENROOT, layout.enroot_conf)
    image.write(SLURM, "".join(f"{key}={value}\n" for key, value in layout.slurm_conf.items() if value))
    image.write(PLUGSTACK, f"required {PLUGIN} {layout.plugstack}\n")
    draft, profile = adopt(site(image)), file.load(name).settings
    settings, own_choices = (
        file.parse(draft.text),
        {"state": profile.paths.state, "store": profile.paths.store},
    )
    assert (draft.not_adopted, settings.paths.replace(**own_choices)) == ([], profile.paths)
    assert (settings.precreate, settings.pyxis.runtime_path) == (
        profile.precreate,
        profile.pyxis.runtime_path,
    )
    assert profile.slurm.bin_dir == layout.bin_dir


@pytest.mark.parametrize(
    "line", [f"required {PLUGIN}\r\n", "include more/*\r\n", f"\ufeffrequired {PLUGIN}\n"]
)
def test_a_spoiled_line_of_pyxis_is_not_taken_for_a_missing_one(image, line):
    image.write(PLUGSTACK, line)
    [refusal] = adopt(site(image)).not_adopted
    assert refusal.startswith(f"{PLUGSTACK}:1: ") and "save the file with" in refusal


@pytest.mark.parametrize("mistake", ["--slurm-conf=/none.conf", "--shared", "--share=/a", "--root=/none"])
def test_what_a_failed_init_leaves_cannot_be_installed(image, tmp_path, mistake):
    failed = run("init", "--root", image.root, mistake)
    (cluster := tmp_path / "failed.toml").write_text(failed.stdout)
    refused = run("install", "--root", image.root, "--cluster", cluster)
    assert (failed.returncode, refused.returncode, refused.stdout) == (2, 2, "")


def test_a_unit_that_cannot_be_read_does_not_stop_init(image):
    image.write("/etc/systemd/system/slurmd.service", "[Service]\rEnvironment=PATH=/opt\r")
    assert run("init", "--root", image.root).returncode == 0
