"""The facts that the checks judge."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from enroot_lifecycle.config import file
from enroot_lifecycle.config.settings import CLUSTER_FILE, Settings
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.linux.mounts import MountTable
from enroot_lifecycle.setup.adopt import adopt
from enroot_lifecycle.site import enroot_conf, rooted, slurm_conf
from enroot_lifecycle.site.finding import Finding
from enroot_lifecycle.site.includes import Setting
from enroot_lifecycle.site.plugstack import Pyxis
from enroot_lifecycle.site.software import Site, read_site
from enroot_lifecycle.state.directory import State
from enroot_lifecycle.state.node import choose_place, store_places

Findings = Iterator[Finding]


class Skipped(Exception):
    """A check cannot be made here. The argument says why."""


@dataclass(frozen=True)
class Facts:
    site: Site
    cluster: file.Cluster
    cluster_path: str  # empty if there is no file, and `cluster` is what `init` would print
    mounts: MountTable | None  # None for an image

    @property
    def root(self) -> Path:
        return self.site.root

    @property
    def settings(self) -> Settings:
        return self.cluster.settings

    @property
    def pyxis(self) -> Pyxis | None:
        return self.site.plugstack.pyxis

    @property
    def wants_wrapper(self) -> bool:
        return bool(self.cluster_path) and self.settings.enroot.wrapper

    @property
    def hooks_conf(self) -> slurm_conf.SlurmConf:
        return self.site.slurm.in_force()

    @property
    def store(self) -> str:
        paths = self.settings.paths
        return choose_place(paths, self.mounts) if self.mounts else store_places(paths)[0]

    def state(self) -> State:
        return State(self.settings.paths.state, create=False)

    def live(self) -> MountTable:
        if not self.mounts:
            raise Skipped("needs a live node")
        return self.mounts

    def as_root(self) -> None:
        self.live()
        if os.geteuid():
            raise Skipped("needs root")

    def for_trials(self) -> None:
        """Without a cluster file, nothing here is ours to make."""
        self.as_root()
        if not self.cluster_path:
            raise Skipped("needs a cluster file")

    def enroot_path(self, name: str) -> str:
        """The path that enroot really uses, where that can be told."""
        try:
            return self.site.enroot_conf.template(name)
        except BadInput:
            return getattr(self.settings.paths, name) or enroot_conf.DEFAULT_PATHS[name]

    def enroot_place(self, key: str) -> Setting | str:
        conf = self.site.enroot_conf
        return conf.settings.get(enroot_conf.PATH_KEYS.get(key, key), conf.path)

    def slurm_place(self, key: str) -> Setting | str:
        return self.site.slurm.get(key) or self.site.slurm.path


def gather(root: Path, named_cluster: str | None) -> Facts:
    cluster = None
    if named_cluster or rooted.exists(root, CLUSTER_FILE):
        cluster = file.load(named_cluster or str(rooted.under(root, CLUSTER_FILE)))
    settings = cluster.settings if cluster else Settings()
    conf = slurm_conf.locate(root, settings.slurm.conf)
    site = read_site(root, conf, settings.enroot.program, settings.slurm.bin_dir if cluster else None)
    cluster_path = (named_cluster or CLUSTER_FILE) if cluster else ""
    if not cluster:
        text = adopt(site).text
        cluster = file.Cluster(file.parse(text), text)
    return Facts(site, cluster, cluster_path, MountTable() if root == Path("/") else None)
