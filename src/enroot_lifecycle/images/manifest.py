"""Turns an image's manifest into a list of layers, with the files that enroot would add on top."""

from __future__ import annotations

import base64
import calendar
import hashlib
import io
import json
import re
import tarfile
from typing import Any

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.images.layer_list import LayerList
from enroot_lifecycle.images.oci import DIGEST, Repository, architecture
from enroot_lifecycle.linux import files

# zip files, and so Python's wheels, can hold no earlier time than 1980.
EARLIEST = 315_619_200


def write_list(repository: Repository, version: str, source: str, file: str, temp: str) -> None:
    manifest = repository.manifest(version)[1]
    try:
        blobs = [(_digest(layer["digest"]), int(layer["size"])) for layer in reversed(manifest["layers"])]
        config = repository.document("blobs", _digest(manifest["config"]["digest"]))[1]
        diff_ids = [_digest(each).removeprefix("sha256:") for each in reversed(config["rootfs"]["diff_ids"])]
        if not blobs or len(blobs) != len(diff_ids) or min(size for _, size in blobs) < 0:
            raise ValueError
    except (KeyError, OverflowError, TypeError, ValueError):
        raise Failure("its manifest is of a kind that is not known") from None
    top = _top_layer(repository, config, temp)
    diff_ids, sizes = [hashlib.sha256(top).hexdigest(), *diff_ids], [0, *(size for _, size in blobs)]
    head = LayerList(path=file, shown=source, diff_ids=diff_ids, sizes=sizes).within_limits().head()
    rest = {"blobs": ["", *(digest for digest, _ in blobs)], "top": base64.b64encode(top).decode()}
    files.write(file, head + json.dumps(rest).encode())


def _digest(text: str) -> str:
    if not DIGEST.fullmatch(text):
        raise ValueError
    return text


def _top_layer(repository: Repository, config: dict[str, Any], temp: str) -> bytes:
    """The same bytes for every user, so that they share this layer too."""
    files.write(f"{temp}/config", json.dumps(config).encode())
    repository.enroot.configure(root := f"{temp}/top", f"{temp}/config", architecture(), repository.deadline)
    created = re.match(r"([12]\d{3})-(0[1-9]|1[0-2])-(\d\d)T(\d\d):(\d\d):(\d\d)", str(config.get("created")))
    moment = max(EARLIEST, calendar.timegm(tuple(map(int, created.groups()))) if created else 0)

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime, member.mode = moment, 0o755 if member.isdir() else 0o644
        return member

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(root, ".", filter=plain)
    return archive.getvalue()
