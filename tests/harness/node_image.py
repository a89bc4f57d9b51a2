"""A healthy node as a tree of files, for the commands that take --root."""

import json

from enroot_lifecycle.config import file
from enroot_lifecycle.setup import tree
from harness import commands

SLURM = "/etc/slurm/slurm.conf"
ENROOT = "/etc/enroot/enroot.conf"
PLUGSTACK = "/etc/slurm/plugstack.conf"
PLUGIN = "/usr/local/lib/slurm/spank_pyxis.so"
CLUSTER = "/etc/enroot-lifecycle/cluster.toml"
PROLOG = "/etc/slurm/prolog.d/50-enroot-lifecycle"
FILES = {
    SLURM: "Prolog=/etc/slurm/prolog.d/*\nEpilog=/etc/slurm/epilog.d/*\n"
    "PrologFlags=Alloc,DeferBatch\nBatchStartTimeout=700\nNodeName=n1 CPUs=64\n",
    ENROOT: "ENROOT_RUNTIME_PATH /run/enroot/user-$(id -u)\n"
    "ENROOT_CACHE_PATH /var/cache/enroot/user-$(id -u)\n"
    "ENROOT_DATA_PATH /var/lib/enroot/user-$(id -u)\n",
    PLUGSTACK: f"required {PLUGIN}\n",
    PLUGIN: "\0pyxis: version v0.24.0\0",
    "/usr/bin/enroot": '#!/bin/bash\nexport ENROOT_VERSION="4.1.2"\n',
    "/usr/bin/squeue": "#!/bin/sh\n",
    "/usr/bin/python3": "#!/bin/sh\n",
}


def run(*arguments):
    result = commands.run(*arguments)
    assert "Traceback" not in result.stderr
    return result


class NodeImage:
    def __init__(self, root):
        self.root = root
        for path, text in FILES.items():
            self.write(path, text)
        self.install()

    def path(self, path):
        return self.root / path[1:]

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_bytes(text.encode())
        self.path(path).chmod(0o755 if text.startswith("#!") else 0o644)

    def append(self, path, text):
        self.write(path, self.path(path).read_bytes().decode() + text)

    def replace(self, path, old, new):
        text = self.path(path).read_text()
        assert old in text
        self.write(path, text.replace(old, new))

    def install(self, text=""):
        text += '[hooks]\npython = "/usr/bin/python3"\n'
        tree.write_tree(tree.render(file.Cluster(file.parse(text), text)), self.root)

    def doctor(self):
        result = run("doctor", "--root", self.root, "--json")
        return result.returncode, json.loads(result.stdout)
