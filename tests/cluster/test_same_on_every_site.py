"""One job gives the same on stock Pyxis and with us, on each site and under each scope."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from enroot_lifecycle.config import file
from harness import deepops
from harness.layouts import LAYOUTS, Layout, for_the_lab
from harness.product import CHECKOUT, toml
from lab import installed
from lab.cluster import Lab
from lab.images import busybox_tree, squash
from lab.users import ANA, BEN

pytestmark = pytest.mark.pyxis

SCRIPT = Path(__file__).with_name("same_on_every_site.bash").read_text()
SCOPES = ("global", "job")
STEPS = ("unnamed", "named", "job-named")
PLAIN_ENROOT = (
    "enroot create -n plain image.sqsh >/dev/null 2>&1 && enroot start plain echo ran"
    " && enroot remove -f plain"
)

USUAL = Layout(
    paths={
        "runtime": "/run/enroot/user-$(id -u)",
        "cache": "/var/cache/enroot/user-$(id -u)",
        "data": "/var/lib/enroot/user-$(id -u)",
    },
    directories={},
    slurm_conf={},
    scripts={},
    store="",
)
PROFILES = {"default": USUAL, "deepops": replace(USUAL, paths=deepops.PATHS), **LAYOUTS}
# enroot binds the data disk of each without recursion.
BOUND = {
    "shm": replace(
        USUAL,
        paths={name: f"/dev/shm/$(id -un)/enroot{name}" for name in ("runtime", "cache", "data")},
    ),
    "bound": replace(
        USUAL,
        paths=USUAL.paths | {"data": "/mnt/scratch/enroot/user-$(id -u)"},
        scripts={
            "/etc/enroot/mounts.d/50-scratch.fstab": "/mnt/scratch /scratch none x-create=dir,bind 0 0\n"
        },
        disk="/mnt/scratch",
    ),
}


def test_no_shipped_profile_is_left_out():
    assert set(PROFILES) == {path.stem for path in (CHECKOUT / "deploy/profiles").glob("*.toml")}


def expand(path, user):
    for spelling in ("$(id -u)", "${UID}"):
        path = path.replace(spelling, str(user.uid))
    return path.replace("$(id -un)", user.name).replace("$(id -g)", str(user.gid))


class Site:
    def __init__(self, lab, name, layout):
        self.lab, self.name, self.layout = lab, name, layout
        self.slurm_conf = deepops.SLURM_CONF if name == "deepops" else layout.slurm_conf
        self.plugstack = layout.plugstack.replace("container_scope=global", "")
        tree = busybox_tree(lab.shared / "tree")
        # enroot would make these at mode 0, which their owner could not copy.
        for point in ("hosts", "hostname", "resolv.conf", "machine-id", "localtime"):
            (tree / "etc" / point).touch()
        for point in ("scratch", "home/ana"):
            (tree / point).mkdir()
        squash(tree, lab.shared / "image.sqsh")
        if name == "deepops":
            deepops.set_up_deepops(lab)
        else:
            self._lay_out()
        self._make_directories()
        lab.run(["mkdir", "-p", "/opt/slurm/etc", "/opt/slurm/bin"])
        lab.run(["ln", "-s", "/etc/slurm/slurm.conf", "/etc/slurm/plugstack.conf", "/opt/slurm/etc"])
        for directory in ("/opt/slurm/bin", "/usr/local/bin"):
            lab.run(["ln", "-s", "/usr/bin/squeue", directory])

    def _lay_out(self):
        lab, layout = self.lab, self.layout
        if layout.disk:
            lab.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", layout.disk], "n1")
        for path, (mode, owner) in layout.directories.items():
            lab.run(["install", "-d", f"--mode={mode:o}", f"--owner={owner}", path], "n1")
        enroot_conf = layout.enroot_conf + ("ENROOT_RESTRICT_DEV yes\n" if self.name == "shm" else "")
        for path, text in {**layout.scripts, str(lab.enroot_conf): enroot_conf}.items():
            path = (
                path.replace("/etc/enroot", str(lab.enroot_conf.parent)) if path.endswith(".fstab") else path
            )
            lab.run(["install", "-D", "/dev/stdin", path], input=text)

    def _make_directories(self):
        """What a site without us must do for its users, where they cannot do it themselves."""
        for path in (path for path in self.layout.paths.values() if "HOME" not in path):
            if "$" not in path:
                self.lab.run(["install", "-d", "-m1777", path], "n1")
            elif not path.startswith(("/dev/shm", "/mnt/localssd")):
                mode = "-m770" if "id -g" in path else "-m700"
                for user in (ANA, BEN):
                    self.lab.run(
                        ["install", "-d", mode, f"-o{user.uid}", f"-g{user.gid}", expand(path, user)], "n1"
                    )

    def set_scope(self, scope):
        """slurmstepd reads this for each step and each epilog."""
        line = f"required {installed.pyxis_plugin()} {self.plugstack} container_scope={scope}\n"
        self.lab.path(None, "/etc/slurm/plugstack.conf").write_text(line)

    def cluster_file(self, scope):
        if self.name in BOUND:
            sections = {"paths": self.layout.paths, "pyxis": {"container_scope": scope}}
            return toml(sections | {"enroot": {"wrapper": True}})
        text = for_the_lab(file.load(self.name).text)
        text = text.replace('container_scope = "global"', f'container_scope = "{scope}"')
        # Two profiles leave the service to the admin's choice.
        text = text.replace("wrapper = false", "wrapper = true")
        return text if "wrapper = true" in text else f"{text}\n[enroot]\nwrapper = true\n"

    def install(self, product, scope):
        lab = self.lab
        self.set_scope(scope)
        (lab.shared / "cluster.toml").write_text(self.cluster_file(scope))
        lab.run(["ln", "-sf", product / "enroot-lifecycle", "/usr/local/bin/"])
        said = lab.run(["enroot-lifecycle", "install", "--cluster", "cluster.toml", "--replace"], "n1").stdout
        if (wanted := self.slurm_conf | dict(re.findall(r"^  (\w+)=(.*)", said, re.M))) != self.slurm_conf:
            self.slurm_conf = wanted
            lab.configure(wanted)
            self.set_scope(scope)
        lab.start_service("n1")

    def transcript(self, side, scope):
        """What the job printed, and the type of each step's root file system."""
        lab, place = self.lab, self.lab.shared / f"{side}-{scope}"
        lab.run(["mkdir", place], user=ANA)
        data = expand(self.layout.paths["data"], ANA)
        job = lab.sbatch(f"SCOPE={scope} DATA={data}\n{SCRIPT}", f"--chdir={place}")

        def started_or_ended(number, step):
            said = place / f"{number}.out"
            return (place / f"{step}.up").exists() or (said.exists() and "status" in said.read_text())

        lab.until(
            lambda: all(started_or_ended(*each) for each in enumerate(STEPS, 1)), "the three steps", 120
        )
        beside = lab.run(["sh", "-c", PLAIN_ENROOT], "n1", BEN, check=False)
        (place / "beside").touch()
        assert lab.wait(job, 180) == "COMPLETED", lab.output(job)
        assert lab.node_states() == {"n1": "idle"}, lab.slurmd_log("n1")
        kinds = {path.stem: path.read_text().strip() for path in place.glob("*.up")}
        return [*lab.output(job).splitlines(), f"beside: {beside.stdout}{beside.stderr}"], kinds


@pytest.mark.parametrize("name", [*PROFILES, *BOUND])
def test_a_job_gives_the_same_as_on_stock(product, name):
    layout = (PROFILES | BOUND)[name].in_the_lab()
    with Lab(nodes=1, slurm_conf=layout.slurm_conf) as lab:
        site, stock = Site(lab, name, layout), {}
        for scope in SCOPES:
            site.set_scope(scope)
            stock[scope], kinds = site.transcript("stock", scope)
            assert kinds == dict.fromkeys(STEPS, "tmpfs"), stock[scope]
            # The new container has no note, and then there is none to list.
            failures = [line for line in stock[scope] if re.fullmatch("status [^0].*", line)]
            assert len(failures) == (2 if scope == "global" else 1), "\n".join(stock[scope])
            assert stock[scope][-1] == "beside: ran\n"
        for scope in SCOPES:
            site.install(product, scope)
            ours, kinds = site.transcript("ours", scope)
            assert ours == stock[scope], lab.syslog("n1")
            expected = dict.fromkeys(STEPS, "overlay")
            if name in BOUND and scope == "global":
                # A number in a name does not prove that the container goes with its job.
                expected |= {"named": "tmpfs", "job-named": "tmpfs"}
            assert kinds == expected, lab.syslog("n1")
            lab.signal_service("n1")
        assert not [line for line in lab.syslog("n1") if "internal error" in line]
