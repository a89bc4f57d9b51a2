"""Debian's docker-registry on this test's loopback, and images that are made of chosen layers."""

import gzip
import hashlib
import io
import json
import random
import socket
import subprocess
import tarfile
from http.client import HTTPConnection
from urllib.parse import urlsplit

from enroot_lifecycle.images.oci import architecture
from harness.service import until

# This registry answers 404 to enroot for a manifest of OCI's own type.
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
CONFIG = "application/vnd.docker.container.image.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
PACKERS = {
    "gzip": lambda archive: gzip.compress(archive, 1, mtime=0),
    "zstd": lambda archive: subprocess.check_output(["zstd", "-qc"], input=archive),
    "": bytes,
}


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def layer(*members):
    """Each is a path, with a file's text or fields of its TarInfo or both. A path alone is a directory."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for path, *more in ((member,) if isinstance(member, str) else member for member in members):
            info, content = tarfile.TarInfo(path), None
            info.mtime, info.type, info.mode = 1_600_000_000, tarfile.DIRTYPE, 0o755
            for each in more:
                if isinstance(each, dict):
                    for name, value in each.items():
                        setattr(info, name, value)
                else:
                    content = each if isinstance(each, bytes) else each.encode()
                    info.type, info.mode, info.size = tarfile.REGTYPE, 0o644, len(content)
            tar.addfile(info, content and io.BytesIO(content))
    return archive.getvalue()


BASE = layer("etc", ("etc/release", "one\n"), "opt", ("opt/large", random.Random(0).randbytes(1 << 20)))


def layer_of(tree):
    return subprocess.check_output(["tar", "-C", tree, "--owner=0", "--group=0", "--sort=name", "-c", "."])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LocalRegistry:
    def __init__(self, site, storage=None, **more):
        """Several can serve one `storage`, such as one to push to and one that asks for a login."""
        self.port, self.storage = free_port(), storage or site.root / "registry"
        self.host, self.log = f"127.0.0.1:{self.port}", site.root / f"registry-{self.port}.log"
        self._pushed = {}
        config = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(self.storage)}},
            "http": {"addr": self.host},
            **more,
        }
        (file := self.log.with_suffix(".yml")).write_text(json.dumps(config))
        with open(self.log, "w") as log:
            site.spawn("docker-registry", "serve", file, stdout=log, stderr=subprocess.DEVNULL)
        until(self._listens, "the registry")

    def downloads(self, archive):
        return len(self.requests("GET", digest_of(PACKERS["gzip"](archive))))

    def stored(self, archive):
        """The file that holds the layer."""
        name = digest_of(PACKERS["gzip"](archive)).removeprefix("sha256:")
        return self.storage / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def requests(self, *words):
        return [line for line in self.log.read_text().splitlines() if all(word in line for word in words)]

    def _send(self, method, path, body=None, **headers):
        connection = HTTPConnection(self.host)
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        assert answer.status < 300, answer.read()
        connection.close()
        return answer

    def blob(self, repository, kind, content):
        place = urlsplit(self._send("POST", f"/v2/{repository}/blobs/uploads/").headers["Location"])
        self._send("PUT", f"{place.path}?{place.query}&digest={digest_of(content)}", content)
        return {"mediaType": kind, "digest": digest_of(content), "size": len(content)}

    def manifest(self, name, kind, **fields):
        repository, _, tag = name.partition(":")
        content = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
        self._send("PUT", f"/v2/{repository}/manifests/{tag}", content, **{"Content-Type": kind})
        return {"mediaType": kind, "digest": digest_of(content), "size": len(content)}

    def push(self, name, *archives, packing=("gzip",), diff_ids=None, config=None, in_a_list=False):
        """The lowest layer comes first. Returns the image as Pyxis hands it to enroot."""
        repository, blobs = name.partition(":")[0], self._pushed.setdefault(name.partition(":")[0], {})
        kinds = [packing[number % len(packing)] for number in range(len(archives))]
        for archive, kind in set(zip(archives, kinds, strict=True)) - set(blobs):
            blobs[archive, kind] = self.blob(
                repository, f"{LAYER}+{kind}".rstrip("+"), PACKERS[kind](archive)
            )
        settings = {
            "architecture": architecture(),
            "os": "linux",
            "history": [{"created_by": "tar"}] * len(archives),
            "config": config or {"Env": ["PATH=/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": diff_ids or list(map(digest_of, archives))},
        }
        config = self.blob(repository, CONFIG, json.dumps(settings).encode())
        layers = [blobs[each] for each in zip(archives, kinds, strict=True)]
        ours = self.manifest(name, MANIFEST, config=config, layers=layers)
        if in_a_list:
            other = self.manifest(name, MANIFEST, config=config, layers=layers[:1])
            machines = [(other, "riscv64"), (ours, architecture())]
            manifests = [
                each | {"platform": {"architecture": arch, "os": "linux"}} for each, arch in machines
            ]
            self.manifest(name, LIST, manifests=manifests)
        return f"docker://{self.host}#{name}"
