"""An image cache on disk. It may be shared between nodes, so every change is one mkdir, link or rename.

CACHE/v1/image.KEY/image.sqsh
                  /reference -> TEXT    what it was imported from
                  /lease.HOLDER         in use until its mtime; in the site's cache, under leases/
         image.layers-KEY/layers        an image as the list of its layers
         image.blob-DIGEST/blob         a layer as its registry sent it
         import.KEY/TOKEN/              the lock on an import, and its work
         tag.REFERENCE -> KEY           what the tag meant at the link's mtime
         pin.JOB.REFERENCE -> KEY       what it means for one job; site.KEY is in the site's cache

This is also all that is known of earlier caches. Release 0.1 made no `reference`, and under enroot 3 it and
release 0.2 numbered a tag's imports, so such a KEY holds no digest.
"""

from __future__ import annotations

import os
import time

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.light import suppress
from enroot_lifecycle.linux.paths import list_names
from enroot_lifecycle.policy.facts import Item

VERSION = "v1"
ENTRY, IMPORT, TAG, PIN, LEASE, IN_SITE = "image.", "import.", "tag.", "pin.", "lease.", "site."
# The keys of the entries that are no squashfs files start with these, which are also their files' names.
LIST, BLOB = "layers", "blob"
FILE, REFERENCE, LEASES = "image.sqsh", "reference", "leases"
# How the reference of a file that came from no registry starts. No host has a name in .invalid.
STAGED = "staged.invalid#"
# With the uid, since enroot's cache may be a group's.
BESIDE_LAYERS = "enroot-lifecycle-{uid}"
# Markers in the user's runtime path. One has the epilog end a job's leases, and the other has the wrapper
# fetch what the registry refused the prolog.
LEASED, DENIED = ".enroot-lifecycle-leased.{uid}.{job}", ".enroot-lifecycle-denied.{uid}.{job}"


def cache_template(settings: Settings) -> str:
    return f"{settings.images.cache or f'{settings.paths.cache}/{BESIDE_LAYERS}'}/{VERSION}"


def key_of(digest: str) -> str:
    return f"{os.uname().machine}-{digest.replace(':', '-')}"


def list_key(key: str) -> str:
    return f"{LIST}-{key}"


def blob_key(digest: str) -> str:
    return f"{BLOB}-{digest.replace(':', '-')}"


def file_name(key: str) -> str:
    return kind if (kind := key.partition("-")[0]) in (LIST, BLOB) else FILE


def is_list(file: str) -> bool:
    return file.endswith(f"/{LIST}")


def digest_in(key: str) -> str | None:
    """None for a numbered import, and for an image that a local daemon gave."""
    exact = key.partition("-sha256-")[2]
    return f"sha256:{exact}" if exact else None


def digest_of(file: str) -> str | None:
    return digest_in(os.path.basename(os.path.dirname(file)))


def convert_entry(entry: str, source: str) -> None:
    """Only an entry's next use tells what its missing `reference` should say."""
    with suppress(OSError):
        os.symlink(source, f"{entry}/{REFERENCE}")


def describe_entry(item: Item, entry: int) -> Item:
    """`entry` is its open directory."""
    unnamed = "an image of an earlier release" if item.name.startswith(ENTRY) else "an unfinished import"
    item = item.replace(used=os.fstat(entry).st_mtime, source=unnamed)
    for name in list_names(entry, item.path):
        with suppress(FileNotFoundError):
            if name.startswith(LEASE) and os.lstat(name, dir_fd=entry).st_mtime > time.time():
                item = item.replace(busy=item.busy or "a job has a lease on it")
            elif name in (FILE, LIST, BLOB):
                item = item.replace(size=os.lstat(name, dir_fd=entry).st_size, inodes=2)
    with suppress(OSError):
        item = item.replace(source=os.readlink(REFERENCE, dir_fd=entry))
    return item
