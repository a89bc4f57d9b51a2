"""Debian's docker-registry on a lab's loopback, and a front for it that can be made to fail."""

import gzip
import hashlib
import json
import subprocess
from pathlib import Path

from harness.product import SYSTEM_PYTHON

REAL, FRONT = "localhost:5001", "localhost:5000"
FAULTY_FRONT = Path(__file__).with_name("faulty_front.py")


class Registry:
    """Clients use FRONT. Writing a fault's name and a path's pattern to `fault` makes those requests fail."""

    def __init__(self, lab, host=FRONT):
        self.lab, self.host, self.directory = lab, host, lab.shared / "registry"
        self.directory.mkdir()
        config = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(self.directory)}},
            "http": {"addr": REAL},
        }
        (self.directory / "config.yml").write_text(json.dumps(config))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        lab.popen(["docker-registry", "serve", self.directory / "config.yml"], **quiet)
        self.fail(None)
        self.front = lab.popen([SYSTEM_PYTHON, "-c", FAULTY_FRONT.read_text(), self.directory], **quiet)
        lab.until(
            lambda: len(lab.run(["ss", "-Hltn", "sport = :5000 or sport = :5001"]).stdout.splitlines()) >= 2,
            "the registry",
        )
        with open(lab.path(None, lab.enroot_conf), "a") as conf:
            conf.write("ENROOT_ALLOW_HTTP y\n")

    def fail(self, fault, pattern="", times=1000):
        (self.directory / "fault").write_text(json.dumps([fault, pattern, times]))

    def requests(self, pattern):
        log = self.directory / "requests"
        return [line for line in log.read_text().splitlines() if pattern in line] if log.exists() else []

    def push(self, tree, name, *more, **settings):
        """Returns the image's reference. `more` are tar archives, for layers on top of the tree's."""
        archives = [subprocess.check_output(["tar", "-C", tree, "--owner=0", "--group=0", "-c", "."]), *more]
        layout = self.directory / f"layout-{len(list(self.directory.iterdir()))}"
        (layout / "blobs/sha256").mkdir(parents=True)

        def blob(kind, content):
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(content).hexdigest()
            (layout / "blobs/sha256" / digest).write_bytes(content)
            return {
                "mediaType": f"application/vnd.oci.image.{kind}",
                "digest": f"sha256:{digest}",
                "size": len(content),
            }

        config = {
            "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
            "os": "linux",
            "history": [{"created_by": "tar"}] * len(archives),
            "config": {"Env": ["PATH=/usr/bin:/bin"]},
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in archives],
            },
        }
        layers = [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in archives]
        manifest = blob(
            "manifest.v1+json",
            {"schemaVersion": 2, "config": blob("config.v1+json", config | settings), "layers": layers},
        )
        (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
        (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        options = ["--quiet", "--insecure-policy", "--format=v2s2", "--dest-tls-verify=false"]
        self.lab.run(["skopeo", "copy", *options, f"oci:{layout}", f"docker://{REAL}/{name}"], timeout=600)
        return f"{self.host}#{name}"
