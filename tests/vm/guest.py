"""The guest as a Slurm node: the product, jobs and steps."""

import json
import shlex
from contextlib import contextmanager

from harness.product import toml
from lab.users import ANA, ROOT
from vm import debian, site_files
from vm.machine import Machine
from vm.site_files import IMAGE, SERVER, WORK

CLUSTER_FILE = "/etc/enroot-lifecycle/cluster.toml"
PLACE = "/var/lib/enroot/.enroot-lifecycle-store"
# For a shell: beneath its cover, if it has one.
STORE = f"$(ls -d /run/enroot-lifecycle/stores/* 2>/dev/null || echo {PLACE})"
SETTINGS = {
    "enroot": {"wrapper": True},
    "sweep": {"scheduler": "systemd"},
    "cleanup": {"min_age": "0s"},
}
ROOT_TYPE = """awk '$2 == "/" { print $3 }' /proc/mounts"""


class Guest(Machine):
    def create(self, product):
        debian.run("cp", "--sparse=always", "--reflink=auto", debian.root_disk(), self.disk)
        site_files.write_archive(self.files, product)
        self.power_on("6.1")
        self.run(site_files.SET_UP)
        self.installed = self.install()

    def install(self, **sections):
        self.configure(**sections)
        return self.out(f"enroot-lifecycle install --cluster {CLUSTER_FILE}")

    def configure(self, **sections):
        """The service and the commands follow at once. The hooks do only after `install`."""
        self.run(f"mkdir -p /etc/enroot-lifecycle; cat >{CLUSTER_FILE}", input=toml(SETTINGS | sections))

    def boot(self, kernel="6.1"):
        self.power_on(kernel)
        self.run("systemctl is-system-running --wait", check=False)

    def wait_for(self, condition, seconds=120):
        """In the guest's own time."""
        self.run(f"until {condition}; do [ $SECONDS -lt {seconds} ] || exit; sleep 0.5; done")

    def restart_slurmd(self):
        self.run("systemctl restart slurmd")
        self.wait_for("scontrol show slurmd >/dev/null && sinfo -ho %T | grep -qx '[a-z]*'")

    def wait_idle(self):
        self.wait_for('[ "$(squeue -h)$(sinfo -ho %T)" = idle ]')

    def property(self, unit, name):
        return self.out(f"systemctl show --value --property={name} {unit}")

    def ask(self, *arguments, user=ROOT):
        return json.loads(self.run(["enroot-lifecycle", *arguments, "--json"], user, check=False).stdout)

    def events(self, *actions, job=None):
        """Read from the files, since each start of Python takes the emulator seconds."""
        # A power cut leaves torn lines.
        lines = self.out(
            "grep -hax '{[[:print:]]*}' /var/lib/enroot-lifecycle/users/*/events.jsonl"
        ).splitlines()
        events = sorted(map(json.loads, lines), key=lambda event: event["time"])
        return [e for e in events if e["action"] in actions and job in (None, e["job"])]

    def leftovers(self):
        """Containers, overlays, mounts, loop devices and readers. The store's entries outlive jobs."""
        return self.out(
            f"shopt -s nullglob; echo /var/lib/enroot/user-*/* {STORE}/v2/*/overlay.* /sys/block/loop*/loop\n"
            "grep -o '[^ ]*/overlay[.][^ ]*' /proc/mounts || :; pgrep -l squashfuse_ll || :"
        ).split()

    def new_image(self, directory="/images", user=ROOT, mode="644"):
        """One that the store has never seen."""
        return self.out(
            f"f=$(mktemp {directory}/XXXXXX.sqsh); cat {IMAGE} >$f; chmod {mode} $f; echo $f", user
        )

    @contextmanager
    def job(self, *options, user=ANA):
        yield (job := Job(self, options, user))
        job.end()

    @contextmanager
    def job_on(self, image, user=ANA):
        """One that requests a container, once that is made or refused."""
        with self.job(f"--comment=enroot:main={image}", user=user) as job:
            job.wait_for_request()
            yield job

    @contextmanager
    def without_file_server(self):
        # Nothing may be answered from the client's caches, and dropping those needs the server.
        self.run(f"echo 2 >/proc/sys/vm/drop_caches; ip address del {SERVER}/32 dev lab0")
        try:
            yield
        finally:
            self.run(f"ip address add {SERVER}/32 dev lab0")


class Job:
    """A batch job that waits, while the test runs steps in it."""

    def __init__(self, guest, options, user):
        self.guest, self.user = guest, user
        sbatch = ["sbatch", "--parsable", f"--chdir={WORK}", "--wrap=echo started; exec sleep inf", *options]
        self.id = int(guest.out(sbatch, user))
        guest.wait_for(f"[ -s {WORK}/slurm-{self.id}.out ]")

    def _srun(self, script, options):
        srun = ["srun", f"--jobid={self.id}", "--overlap", *options, "sh", "-ec", script]
        return f"cd {WORK}; {shlex.join(srun)}"

    def step(self, script, *options, check=True):
        return self.guest.run(self._srun(script, options), self.user, check)

    def out(self, script, *options):
        return self.step(script, *options).stdout.strip()

    def pause_step(self, before, after, *options):
        """Start a step that waits between two scripts. The result lets it go on, and returns its output."""
        guest, directory = self.guest, self.guest.out(f"mktemp -d -p {WORK}", self.user)
        script = f"{before}\ntouch /mnt/waiting; read -r _ </mnt/gate\n{after}"
        srun = self._srun(script, [*options, f"--container-mounts={directory}:/mnt"])
        background = f"(set +e; {srun}; echo $? >{directory}/status) </dev/null &>{directory}/out &"
        guest.run(f"mkfifo {directory}/gate; {background}", self.user)
        guest.wait_for(f"[ -e {directory}/waiting -o -s {directory}/status ]")
        assert guest.succeeds(f"test -e {directory}/waiting"), guest.out(f"cat {directory}/out")

        def resume():
            guest.run(f"echo | timeout 10 tee {directory}/gate", self.user)
            guest.wait_for(f"[ -s {directory}/status ]")
            *lines, status = guest.out(f"cat {directory}/out {directory}/status").splitlines()
            assert status == "0", lines
            return lines

        return resume

    def wait_for_request(self):
        self.guest.wait_for(f"! [ -e /var/lib/enroot-lifecycle/users/{self.user.uid}/{self.id}.pending ]")

    def container(self, label="main"):
        return f"/var/lib/enroot/user-{self.user.uid}/pyxis_{label}_{self.id}"

    def made(self):
        return self.guest.events("made", job=self.id)

    def strategies(self):
        return [event["strategy"] for event in self.made()]

    def end(self):
        self.guest.run(f"scancel {self.id}")
        self.guest.wait_for(f'[ -z "$(squeue -h --jobs {self.id})" ]')
