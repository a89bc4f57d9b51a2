"""The private mount namespace that Slurm may give each job."""

import re
from dataclasses import dataclass
from pathlib import Path

from enroot_lifecycle.site import rooted, slurm_conf
from enroot_lifecycle.site.includes import Setting
from enroot_lifecycle.site.slurm_conf import SlurmConf

DEFAULT_DIRECTORIES = "/tmp,/dev/shm"
# The three keys that concern us, in YAML's block or flow style. Their places in the document do not.
YAML_KEY = re.compile(r"""(?<![\w-])(dirs|path|shared)["']?\s*:\s*(?:"([^"]*)"|'([^']*)'|([^\s}]+))""")


@dataclass(frozen=True)
class JobNamespace:
    plugin: Setting
    hidden: list[str]
    shared: bool  # whether later mounts reach the job
    sharing: str  # how to bring that about


def read(conf: SlurmConf, root: Path) -> JobNamespace | None:
    """A setting for some nodes overrides the general one only there, so each may apply."""
    plugin = conf.get("NamespaceType") or conf.get("JobContainerType")
    if not plugin or not plugin.value.endswith(("tmpfs", "linux")):
        return None
    if plugin.value.endswith("linux"):
        path, switch = conf.beside("namespace.yaml"), "shared: true"
        text = re.sub(r"(?m)(^|\s)#.*", "", rooted.read_text(root, path)) if rooted.exists(root, path) else ""
        pairs = [(key, "".join(value).rstrip(",")) for key, *value in YAML_KEY.findall(text)]
    else:
        path, switch = conf.beside("job_container.conf"), "Shared=true"
        lines = slurm_conf.read_beside(conf, "job_container.conf", root)
        pairs = [pair for line in lines for pair in line.pairs.items()]
    lists = [value for key, value in pairs if key in ("dirs", "path")] or [DEFAULT_DIRECTORIES]
    hidden = [each.strip().rstrip("/") for value in lists for each in value.split(",") if each.strip()]
    shared = any(key == "shared" and value.lower() in ("true", "yes", "up", "1") for key, value in pairs)
    return JobNamespace(plugin, hidden, shared, f"set `{switch}` in {path}")
