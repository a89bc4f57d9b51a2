"""Reads and checks a cluster file."""

import codecs
import os
import re
import stat
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from enroot_lifecycle.config import values
from enroot_lifecycle.config.resources import shipped
from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.config.template import fixed_part, in_home, is_within
from enroot_lifecycle.errors import BadInput, systems_reason
from enroot_lifecycle.stack.requests import check_label

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The hooks pass their settings in one argument, which Linux limits to 128 KiB.
MAX_BYTES = 64 * 1024
MAX_SETTINGS_BYTES = 100 * 1024

Readers = Mapping[str, Callable[[object], Any]]


class Cluster(NamedTuple):
    settings: Settings
    text: str


class _AtKey(BadInput):
    """An error that already names its key."""


def _table(table: object, readers: Readers, prefix: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise BadInput(f"expected a table, found {table!r}", f"put its keys under a [{prefix[:-1]}] line")
    result = {}
    for key, value in table.items():
        if key not in readers:
            raise _AtKey(f"{prefix}{key}: unknown key", f"did you mean {_nearest_key(key, readers, prefix)}?")
        try:
            result[key] = readers[key](value)
        except _AtKey:
            raise
        except BadInput as error:
            raise _AtKey(f"{prefix}{key}: {error.message}", error.hint) from None
    return result


def _nearest_key(key: str, readers: Readers, prefix: str) -> str:
    misplaced = [f"{section}.{key}" for section, keys in KEYS.items() if key in keys]
    return " or ".join(misplaced) or prefix + values.nearest(key, readers)


def _partition_container(table: object) -> dict[str, Any]:
    readers: Readers = {
        "label": lambda value: check_label(values.text(value)),
        "image": values.image,
        "partitions": values.list_of(values.text),
    }
    entry = _table(table, readers, "precreate.containers.")
    for key in readers:
        if not entry.get(key):
            raise BadInput(f"an entry has no {key}", "each needs label, image and partitions")
    return entry


KEYS: Mapping[str, Readers] = {
    "paths": {
        "runtime": values.enroot_directory,
        "cache": values.enroot_directory,
        "data": values.enroot_directory,
        "temp": values.enroot_path,
        "config": values.enroot_path,
        "state": values.our_directory,
        "store": values.our_directory,
        "reports": values.our_directory,
    },
    "slurm": {"bin_dir": values.plain_path, "conf": values.plain_path},
    "pyxis": {
        "container_scope": values.one_of("global", "job"),
        "runtime_path": values.word_path,
        "plugin": values.word_path,
        "importer": values.boolean,
    },
    "enroot": {"program": values.plain_path, "wrapper": values.boolean},
    "hooks": {"python": values.plain_path, "drain_on_node_fault": values.boolean},
    "images": {
        "cache": values.owned_directory,
        "budget": values.size,
        "shared": values.our_directory,
        "shared_owner": values.account,
        "shared_budget": values.size,
        "max_age": values.duration,
        "stale_for": values.duration,
        "prolog_imports": values.boolean,
        "stall_timeout": values.timeout,
        "squash_options": values.list_of(values.word),
    },
    "precreate": {
        "strategy": values.one_of("auto", "overlay", "extract"),
        "trusted_image_dirs": values.list_of(values.plain_path),
        "trusted_owners": values.list_of(values.owner),
        "first_use": values.one_of("unpack", "lazy"),
        "cold": values.boolean,
        "timeout": values.timeout,
        "cpus": values.count,
        "memory": values.memory,
        "containers": values.list_of(_partition_container),
    },
    "store": {"budget": values.size, "idle_after": values.duration},
    "cleanup": {
        "mode": values.one_of("enforce", "observe"),
        "named": values.one_of("idle", "last-job", "keep"),
        "idle_after": values.duration,
        "min_age": values.duration,
        "keep": values.list_of(values.text),
        "keep_limit": values.count_or_zero,
        "keep_for": values.duration,
        "job_scoped": values.list_of(values.job_pattern),
        "epilog_timeout": values.timeout,
        "high_watermark": values.share,
        "low_watermark": values.share,
        "layers_idle_after": values.duration,
        "layers_budget": values.size,
    },
    "sweep": {
        "scheduler": values.one_of("cron", "systemd"),
        "interval": values.interval,
        "timeout": values.timeout,
        "metrics_file": values.plain_path,
    },
}


def _section(name: str) -> Callable[[object], Any]:
    return lambda table: getattr(Settings(), name).replace(**_table(table, KEYS[name], f"{name}."))


def _check_together(settings: Settings) -> None:
    if settings.cleanup.low_watermark > settings.cleanup.high_watermark:
        raise BadInput("cleanup.low_watermark: is above high_watermark", "set it a few points below")
    paths = settings.paths
    for key, ours in (("state", paths.state), ("store", paths.store), ("reports", paths.reports)):
        for theirs in (paths.runtime, paths.cache, paths.data):
            if ours and (is_within(ours, theirs) or is_within(fixed_part(theirs), ours)):
                raise BadInput(
                    f"paths.{key}: overlaps one of enroot's paths", "give it a directory of its own"
                )
    if len(settings.to_json()) > MAX_SETTINGS_BYTES:
        raise BadInput("the settings are too large to embed in a hook", "shorten its lists")


def warnings(settings: Settings) -> list[str]:
    """What is allowed, but is known to go wrong."""
    found = []
    for key in ("runtime", "cache", "data"):
        template = getattr(settings.paths, key)
        if is_within(template, "/run/user"):
            found.append(
                f"paths.{key}: logind mounts over /run/user/UID at a login, and removes it at the logout"
            )
        elif in_home(template):
            found.append(f"paths.{key}: a home directory is often on NFS, and Pyxis's epilog has no HOME")
    return found + pattern_warnings(settings)


# What a glob on containers' names may hold by mistake, and why that matches none.
_MISTAKES = {
    "/": "a name holds no /; give the name alone, without its directory",
    ":": "Pyxis ends a name at the first colon; leave the flags out",
    r"^pyxis_": "it is compared with the name as the user typed it; leave pyxis_ out",
    r"^\^|\$$|\\": "it is a glob, in which ^, $ and \\ are plain characters; use *, ? and [...]",
    r"\$[\w{(]": "variables are not expanded in it; write * in their place",
    r"\{.*\}": "braces are plain characters in it; write * in their place, or list each name",
}


def pattern_warnings(settings: Settings) -> list[str]:
    rules = settings.cleanup
    globs = [("keep", glob, glob) for glob in rules.keep]
    globs += [("job_scoped", glob, glob.replace("{job}", "1")) for glob in rules.job_scoped]
    found = []
    for key, glob, plain in globs:
        causes = [why for sign, why in _MISTAKES.items() if re.search(sign, values.outside_brackets(plain))]
        found += [f"cleanup.{key}: {glob!r} will not match: {why}" for why in causes[:1]]
    return found


# The service reads the file for every request, and its workers inherit this.
@lru_cache(1)
def parse(text: str) -> Settings:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"not valid TOML: {error}", 'a line reads key = "value", with straight quotes'
        ) from None
    settings = Settings(**_table(document, {name: _section(name) for name in KEYS}, ""))
    _check_together(settings)
    return settings


def profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("deploy/profiles").glob("*.toml"))}


def load(file_or_profile: str) -> Cluster:
    path = file_or_profile if os.path.isfile(file_or_profile) else profiles().get(file_or_profile)
    try:
        text = read_text(path or file_or_profile, MAX_BYTES)
        return Cluster(parse(text), text)
    except OSError as error:
        hint = f"--cluster takes a readable file, or one of the profiles: {', '.join(profiles())}"
        raise BadInput(f"{file_or_profile}: {systems_reason(error)}", hint) from None
    except BadInput as error:
        raise BadInput(f"{file_or_profile}: {error.message}", error.hint) from None


def read_text(path: str | Path, limit: int) -> str:
    """The file as a clean one would read, whatever its byte-order mark and line ends."""
    # Opening a FIFO that nobody writes to would wait for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(limit + 1)
        if not data and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise BadInput("is not a regular file, and gave no text", "name a file")
    if len(data) > limit:
        raise BadInput(f"is larger than {limit // 1024} KiB", "check that this is the right file")
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} is not UTF-8", "save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n") + "\n"
