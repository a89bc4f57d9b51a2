"""The soak's cluster, and the jobs that its users submit."""

import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

from harness.product import serve
from lab import installed
from lab.images import busybox_tree, squash
from lab.users import USERS

SLURM_CONF = {"AuthInfo": "cred_expire=15", "MessageTimeout": 10, "DebugFlags": "NO_CONF_HASH"}
# One node has our records on the disk that fills. Neither has slurmd's spool there.
DISKS = {"n1": "/var/lib", "n2": "/var/lib/enroot"}
# The functions of job.bash, with their shares of the jobs.
STORIES = {
    "nothing": 46,
    "unnamed": 22,
    "requested": 7,
    "lasting": 10,
    "copied": 6,
    "moved": 2,
    "removed": 5,
    "removed_in_use": 2,
}
# enroot would make these at mode 0, which their owner could not copy.
MOUNT_POINTS = ("hosts", "hostname", "resolv.conf", "machine-id", "localtime")


def hold_requeued_jobs_longer(lab):
    """The controller holds one until a second after its credential expires, but slurmd 22.05 may take two to
    forget that. It then runs no prolog, waits for one in vain, and drains the node, without our hooks too.
    """
    conf = lab.path(None, "/etc/slurm/slurm.conf")
    text = conf.read_text()
    lab.stop_controller()
    conf.write_text(re.sub(r"(?<=cred_expire=)\d+", lambda seconds: str(int(seconds[0]) + 4), text))
    lab.start_controller()
    conf.write_text(text)
    lab.wait_idle()


class Site:
    def __init__(self, lab, product, scope, chance):
        self.lab, self.product, self.scope, self.chance = lab, product, scope, chance
        self.jobs, self.done = [], Counter()
        # Loop devices are the whole machine's, and this name tells ours.
        self.trusted = f"/opt/{lab.shared.parent.name}/image.sqsh"
        hold_requeued_jobs_longer(lab)
        for node in lab.nodes:
            lab.add_disk(node, DISKS[node], "512M")
            self.make_directories(node)
        serve(
            lab,
            product,
            pyxis={"container_scope": scope},
            cleanup={"min_age": "0s", "named": "keep"},
            precreate={"trusted_image_dirs": [Path(self.trusted).parent]},
            store={"idle_after": "5s", "budget": "50%"},
        )
        self.images = [*self._make_images(), self.trusted]
        lab.run(["install", "-D", "-m644", self.images[0], self.trusted])
        lab.run(["install", "-d", "-m1777", "ledgers"])
        shutil.copy(Path(__file__).with_name("job.bash"), lab.shared)

    def make_directories(self, node):
        """As a site's boot script would. Without them, stock runs no step."""
        self.lab.run(["install", "-d", "-m1777", "/mnt/local/spare"], node)
        for user in USERS:
            paths = [f"{top}/enroot/user-{user.uid}" for top in ("/run", "/var/cache", "/var/lib")]
            self.lab.run(["install", "-d", "-m700", f"-o{user.uid}", f"-g{user.gid}", *paths], node)

    def _make_images(self):
        tree = busybox_tree(self.lab.shared / "tree")
        (tree / "var/deep").mkdir()
        (tree / "var/deep/count").write_text(str(len(list((tree / "bin").iterdir()))))
        for name in MOUNT_POINTS:
            (tree / "etc" / name).touch()
        # As in a real image, and so a cleaner's prey.
        self.lab.run(["find", tree, "-exec", "touch", "-hd", "2020-01-01", "{}", "+"])
        return [squash(tree, self.lab.shared / name) for name in ("image.sqsh", "other.sqsh")]

    def queue(self, *options):
        return self.lab.run(["squeue", "-h", "-o", "%A", *options]).stdout.split()

    def submit(self, story=None, *options, user=None):
        choose = self.chance.choice
        if not story:
            [story] = self.chance.choices(list(STORIES), STORIES.values()) if self.lab.pyxis else ["nothing"]
        variables = {
            "scope": self.scope,
            "real_enroot": installed.enroot(),
            "image": choose(self.images),
            "turns": self.chance.randint(1, 5),
            "box": choose(["red", "blue"]),
            "copy": choose(["cp", "tar"]),
            "delete": choose(["wrapper", "enroot", "rm"]),
        }
        given = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
        asks = story == "requested" or self.chance.random() < 0.25
        options = [
            f"--comment={f'enroot:main={choose(self.images)}' if asks else 'none'}",
            "--open-mode=append",
            *(options or [f"--nodes={choose([1, 1, 1, 1, 2])}", f"--nodelist={choose(self.lab.nodes)}"]),
        ]
        script = f"{given}\n. ./job.bash\nplant\n{story}\nlook\necho @ end"
        self.jobs.append(job := self.lab.sbatch(script, *options, user=user or choose(USERS)))
        self.done["jobs"] += 1
        return job
