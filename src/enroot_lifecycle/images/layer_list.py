"""What stands for a registry's image in place of a squashfs file: the list of its layers.

    enroot-lifecycle layers 1
    REFERENCE
    DIFF_ID:BYTES ...    the top one first, which holds enroot's own files. BYTES are those of the download
    {"blobs": [DIGEST, ...], "top": that top layer, as a tar archive in base64}

The service reads only the first three lines, and believes none of them: a user gets a layer by its bytes.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.linux.descriptors import MAX_REFERENCE
from enroot_lifecycle.text import size
from enroot_lifecycle.value import Value

MAGIC = b"enroot-lifecycle layers 1\n"
# The kernel's limit for an overlay, which also binds enroot. Its own files take one.
MAX_LAYERS = 500
MAX_LAYER_BYTES, MAX_LAYER_FILES = 256 << 30, 10_000_000
HEAD_BYTES = 64 << 10


class BadLayer(Failure):
    """It is not what its image says, or is past a limit. No other way of fetching it may be tried."""


class LayerList(Value):
    path: str
    shown: str  # what it was fetched from, by its user's word
    diff_ids: Sequence[str]  # each the SHA-256 of a layer's tar archive, in hexadecimal
    sizes: Sequence[int]

    def head(self) -> bytes:
        layers = [f"{diff_id}:{count}" for diff_id, count in zip(self.diff_ids, self.sizes, strict=True)]
        return MAGIC + f"{self.shown}\n{' '.join(layers)}\n".encode()

    def within_limits(self) -> LayerList:
        if len(self.diff_ids) > MAX_LAYERS:
            raise BadLayer(f"it has more than {MAX_LAYERS - 1} layers", "build it with fewer")
        if max(self.sizes) > MAX_LAYER_BYTES:
            raise too_large()
        return self


def too_large() -> BadLayer:
    return BadLayer(f"a layer has more than {size(MAX_LAYER_BYTES)} or {MAX_LAYER_FILES:,} files", "split it")


def read(fd: int) -> LayerList | None:
    """None if the file is of another kind."""
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode) or os.pread(fd, len(MAGIC), 0) != MAGIC:
            return None
    except OSError:
        return None
    # A prolog whose image is a file does without it.
    import re

    pattern = rb"([ -~]{1,%d})\n((?:[0-9a-f]{64}:\d{1,19}[ \n])+)" % MAX_REFERENCE
    if not ((found := re.match(pattern, os.pread(fd, HEAD_BYTES, len(MAGIC)))) and found[2].endswith(b"\n")):
        raise Failure("its list of layers is damaged")
    diff_ids, sizes = zip(*(layer.split(":") for layer in found[2].decode().split()), strict=True)
    path = os.readlink(f"/proc/self/fd/{fd}")
    layers = LayerList(path=path, shown=found[1].decode(), diff_ids=diff_ids, sizes=list(map(int, sizes)))
    return layers.within_limits()


def at(path: str) -> LayerList:
    with open(path, "rb") as file:
        if not (found := read(file.fileno())):
            raise Failure(f"{path} is no list of layers")
    return found
