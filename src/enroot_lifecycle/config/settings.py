"""The checked settings of a cluster, as the hooks carry them. Durations are in seconds.

Path templates hold the fields {uid}, {gid}, {user} and {home}. A size is bytes, or a share of the
file system (for `memory`, of the RAM) when it is a float.
"""

from __future__ import annotations

from enroot_lifecycle.config.template import fixed_part, in_home
from enroot_lifecycle.errors import Failure
from enroot_lifecycle.light import from_json
from enroot_lifecycle.value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

FORMAT = 1
CLUSTER_FILE = "/etc/enroot-lifecycle/cluster.toml"
IMPORTER = "/usr/libexec/enroot-lifecycle/importer"
WRAPPER = "/usr/libexec/enroot-lifecycle/bin/enroot"
DISABLED_FILE = "/etc/enroot-lifecycle/disabled"


class Paths(Value):
    runtime: str = "/run/enroot/user-{uid}"
    cache: str = "/var/cache/enroot/user-{uid}"
    data: str = "/var/lib/enroot/user-{uid}"
    temp: str | None = None
    config: str | None = None
    state: str = "/var/lib/enroot-lifecycle"
    store: str | None = None
    reports: str | None = None


class Slurm(Value):
    bin_dir: str = "/usr/bin"
    conf: str = "/etc/slurm/slurm.conf"


class Pyxis(Value):
    container_scope: str = "global"
    runtime_path: str = "/run/pyxis"
    plugin: str = "/usr/local/lib/slurm/spank_pyxis.so"
    importer: bool = False


class EnrootSection(Value):
    program: str | None = None
    wrapper: bool = False


class Images(Value):
    cache: str | None = None
    budget: int | float = 100 << 30
    shared: str | None = None
    shared_owner: str = "root"
    shared_budget: int | float = 1 << 40
    max_age: int = 86400  # it has no effect, but released cluster files may set it
    stale_for: int = 0
    prolog_imports: bool = True
    stall_timeout: int = 60
    squash_options: Sequence[str] = ("-comp", "zstd", "-Xcompression-level", "1", "-exit-on-error")


class Hooks(Value):
    python: str | None = None
    drain_on_node_fault: bool = False


class Precreate(Value):
    strategy: str = "auto"
    trusted_image_dirs: Sequence[str] = ()
    trusted_owners: Sequence[str] = ()
    first_use: str = "unpack"
    cold: bool = True
    timeout: int = 600
    cpus: int = 4
    memory: int | float = 4 << 30
    containers: Sequence[dict[str, Any]] = ()


class StoreSection(Value):
    budget: int | float | None = None
    idle_after: int = 7 * 86400


class Cleanup(Value):
    mode: str = "enforce"
    named: str = "idle"
    idle_after: int = 7 * 86400
    min_age: int = 600
    keep: Sequence[str] = ()
    keep_limit: int = 3
    keep_for: int = 30 * 86400
    job_scoped: Sequence[str] = ()
    epilog_timeout: int = 30
    high_watermark: float = 0.85
    low_watermark: float = 0.80
    layers_idle_after: int = 30 * 86400
    layers_budget: int | float = 0.10


class Sweep(Value):
    scheduler: str = "cron"
    interval: int = 900
    timeout: int = 600
    metrics_file: str | None = None


class Settings(Value):
    paths: Paths = Paths()
    slurm: Slurm = Slurm()
    pyxis: Pyxis = Pyxis()
    enroot: EnrootSection = EnrootSection()
    hooks: Hooks = Hooks()
    images: Images = Images()
    precreate: Precreate = Precreate()
    store: StoreSection = StoreSection()
    cleanup: Cleanup = Cleanup()
    sweep: Sweep = Sweep()

    def to_json(self) -> str:
        import json

        sections = {name: section.as_dict() for name, section in self.as_dict().items()}
        return json.dumps({"format": FORMAT, **sections}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Settings:
        """A key that the hook's release lacked takes its default, and one that ours lacks is passed over."""
        sections = from_json(text)
        if sections.get("format") != FORMAT:
            raise Failure("this hook was rendered by a newer release", "upgrade the package on this node")
        found = {}
        for name, defaults in cls().as_dict().items():
            given = sections.get(name, {})
            found[name] = defaults.replace(**{key: given[key] for key in defaults.as_dict() if key in given})
        return cls(**found)


def in_bytes(budget: int | float, capacity: int) -> int:
    return int(budget * capacity) if isinstance(budget, float) else budget


def store_path(paths: Paths) -> str:
    if paths.store:
        return paths.store
    if in_home(paths.data):
        return f"{paths.state}/store"
    return f"{fixed_part(paths.data).rstrip('/')}/.enroot-lifecycle-store"
