"""Lists of hosts: from what an admin types to names, and from names to a short node set."""

import configparser
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable

from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverConfig, GroupResolverError, GroupSourceError
from ClusterShell.RangeSet import RangeSet, RangeSetException

from enroot_lifecycle.errors import BadInput, Failure
from enroot_lifecycle.fleet.clush import settings_files
from enroot_lifecycle.stack.slurm_tools import SlurmTools
from enroot_lifecycle.text import shorten

MAX_NODES = 100_000
HINT = "write it as Slurm does, such as 'gpu[001-064],cpu7', or name a ClusterShell @group"
# ClusterShell puts a group's name into a shell command.
HOSTLIST = re.compile(r"[\w.,:@!&^*/\[\]-]+", re.ASCII)
# ssh would take a leading dash for an option.
HOST = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
LAST_NUMBER = re.compile(r"(.*\D|)(\d+)(\D*)", re.ASCII)


def expand(hostlist: str) -> list[str]:
    """Blanks and line ends separate names too, as in a file of them."""
    text = ",".join(word.strip(",") for word in hostlist.split())
    shown = repr(shorten(hostlist, 80))
    too_many = BadInput(f"{shown} names more than {MAX_NODES:,} nodes", "check its ranges")
    if not HOSTLIST.fullmatch(text):
        raise BadInput(f"{shown} is not a list of hosts", HINT)
    try:
        # ClusterShell lists every number of a range before it can count them.
        ranges = re.findall(r"(?<=[\[,])(\d+)-(\d+)", text)
        if sum(max(0, int(last) - int(first)) for first, last in ranges) > MAX_NODES:
            raise too_many
        nodes = NodeSet(text, resolver=GroupResolverConfig(settings_files("groups.conf"), set("@,!&^*")))
    except (NodeSetException, RangeSetException, ValueError) as error:
        raise BadInput(f"{shown} is not a list of hosts: {shorten(str(error), 120)}", HINT) from None
    except (GroupResolverError, GroupSourceError, configparser.Error) as error:
        message = f"cannot look up the groups in {shown}: {shorten(str(error), 200)}"
        raise BadInput(message, "check ClusterShell's groups.conf") from None
    if len(nodes) > MAX_NODES:
        raise too_many
    if not nodes:
        raise BadInput(f"{shown} names no node", HINT)
    names = list(nodes)
    for name in names:
        if not HOST.fullmatch(name):
            raise BadInput(f"{shorten(name, 80)!r} is not a host's name", HINT)
    return names


def of_partition(partition: str, as_hosts: bool = True) -> list[str]:
    """Nodes that are down count too."""
    hint = "`sinfo` lists the partitions; --nodes works without Slurm"
    if not shutil.which("sinfo"):
        raise Failure("--partition needs sinfo, which is not on the PATH", "add it, or use --nodes")
    slurm = SlurmTools.as_in_this_shell()
    hosts: set[str] = set()
    field = "--format=%n" if as_hosts else "--format=%N"
    # To sinfo, an empty name means every partition.
    for name in partition.split(","):
        try:
            listed = name.strip() and slurm.ask("sinfo", "--noheader", "--Node", f"--partition={name}", field)
        except Failure as error:
            raise Failure(error.message, hint) from None
        if not listed.split():
            raise BadInput(f"there is no partition {shorten(name, 80)!r}, or it has no nodes", hint)
        hosts.update(listed.split())
    return expand(fold(hosts))


def fold(names: Iterable[str]) -> str:
    """ClusterShell's own folding takes quadratic time for names with two numbers, such as rack3-node12."""
    return ",".join(sorted(_patterns(names)))


def _patterns(names: Iterable[str]) -> list[str]:
    """Fold the last number, and then whatever comes before equal ranges."""
    plain, numbers, heads = [], defaultdict(list), defaultdict(list)
    for name in names:
        if match := LAST_NUMBER.fullmatch(name):
            numbers[match[1], match[3]].append(match[2])
        else:
            plain.append(name)
    for (head, tail), found in numbers.items():
        heads[(f"[{RangeSet(','.join(found))}]" if len(found) > 1 else found[0]) + tail].append(head)
    return plain + [head + rest for rest, alike in heads.items() for head in _patterns(alike)]
