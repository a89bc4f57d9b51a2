"""Checks of enroot and its settings."""

import os
import re

from enroot_lifecycle.config.spelling import spell
from enroot_lifecycle.config.template import in_home, is_personal, is_within
from enroot_lifecycle.doctor.facts import Facts, Findings, Skipped
from enroot_lifecycle.doctor.problems import finding
from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.site import rooted
from enroot_lifecycle.site.enroot_conf import PATH_KEYS, is_wrapper
from enroot_lifecycle.text import is_number

FEW_CPUS = 8
SWITCH = re.compile(
    r"ENROOT_(ALLOW_\w+|UNSHARE_\w+|ROOTFS_WRITABLE|REMAP_ROOT|MOUNT_HOME|RESTRICT_DEV|LOGIN_SHELL)"
)
USERNS = "apparmor_restrict_unprivileged_userns"


def enroot_installed(facts: Facts) -> Findings:
    program = facts.settings.enroot.program
    places = [program] if program else ["/usr/bin/enroot", "/usr/local/bin/enroot"]
    real = (path for path in places if not is_wrapper(facts.root, path))
    if not facts.site.enroot and not any(rooted.is_executable(facts.root, path) for path in real):
        yield finding("enroot-missing", places[0], "enroot is not installed")


def enroot_settings(facts: Facts) -> Findings:
    conf = facts.site.enroot_conf
    for each in conf.ignored:
        message = f"{each.setting.key}: {each.reason}"
        yield finding("enroot-setting-ignored", each.setting, message, each.fix)
    for key, setting in conf.settings.items():
        if setting.value.endswith("\r") and (trap := conf.traps.get(key)):
            yield finding("enroot-setting-misread", setting, f"{key}: {trap.message}", trap.hint)
        elif SWITCH.fullmatch(key) and setting.value.lower() in ("0", "off", "disabled"):
            yield finding("enroot-setting-misread", setting, f"{key} {setting.value} turns it on", "write no")


def enroot_paths(facts: Facts) -> Findings:
    for name, key in PATH_KEYS.items():
        if not (ours := getattr(facts.settings.paths, name)):
            continue
        try:
            if (theirs := facts.site.enroot_conf.template(name)) == ours:
                continue
            message, fix = f"{key} is {spell(theirs)}, but paths.{name} is {spell(ours)}", ""
        except BadInput as error:
            message, fix = f"{key}: {error.message}", error.hint
        yield finding("path-differs", facts.enroot_place(name), message, fix)


def path_choices(facts: Facts) -> Findings:
    for name in ("runtime", "cache", "data"):
        if is_within(facts.enroot_path(name), "/run/user"):
            message = f"{PATH_KEYS[name]} is in /run/user, which logind mounts over and removes"
            yield finding("path-under-logind", facts.enroot_place(name), message)
    if in_home(facts.enroot_path("data")):
        yield finding("data-in-home", facts.enroot_place("data"), "containers lie in home directories")
    elif not is_personal(data := facts.enroot_path("data")):
        message = f"users share {spell(data)}, and so the names of their containers"
        yield finding("data-shared", facts.enroot_place("data"), message)
    if not is_personal(cache := facts.enroot_path("cache")):
        message = f"users share {spell(cache)}, where a layer may be readable by its owner alone"
        yield finding("cache-shared", facts.enroot_place("cache"), message)


def restrict_dev(facts: Facts) -> Findings:
    if facts.site.enroot_conf.is_on(key := "ENROOT_RESTRICT_DEV"):
        yield finding("restrict-dev", facts.enroot_place(key), f"{key} is on")


def squash_options(facts: Facts) -> Findings:
    conf, pyxis = facts.site.enroot_conf, facts.pyxis
    options = conf.settings.get(key := "ENROOT_SQUASH_OPTIONS")
    is_default = not options or options.value.removesuffix(" -exit-on-error") == "-comp lzo -noD"
    if not is_default or facts.wants_wrapper or (pyxis and pyxis.entry.options.get("importer")):
        return
    nodes = [
        node.options.get("cpus") or node.options.get("procs", "") for node in facts.site.slurm.all("NodeName")
    ]
    counts = [int(count) for count in nodes if is_number(count)]
    if facts.mounts and not counts:
        counts.append(os.cpu_count() or 1)
    if (cap := conf.settings.get("ENROOT_MAX_PROCESSORS")) and is_number(cap.value):
        counts.append(int(cap.value))
    if counts and min(counts) <= FEW_CPUS:
        message = f"{key} is at its default, and an import may have only {min(counts)} CPUs"
        yield finding("slow-imports", facts.enroot_place(key), message)


def userns_restriction(facts: Facts) -> tuple[str, int | None] | None:
    """The file and the line by which AppArmor restricts user namespaces, if it does."""
    root, switch = facts.root, f"/proc/sys/kernel/{USERNS}"
    if rooted.exists(root, switch):
        return (switch, None) if rooted.read_text(root, switch).strip() == "1" else None
    if facts.mounts:
        return None
    found = [
        (match[1], path, number)
        for path in [*rooted.drop_ins(root, ["/usr/lib/sysctl.d", "/etc/sysctl.d"]), "/etc/sysctl.conf"]
        if rooted.exists(root, path)
        for number, line in enumerate(rooted.read_text(root, path).split("\n"), 1)
        if (match := re.match(rf"\s*-?kernel[./]{USERNS}\s*=\s*(\d)", line))
    ]
    if not found:
        raise Skipped("needs a live node")
    return found[-1][1:] if found[-1][0] == "1" else None


def apparmor(facts: Facts) -> Findings:
    if not (place := userns_restriction(facts)):
        return
    profiles = rooted.glob(facts.root, "/etc/apparmor.d/*")
    if not any(b"enroot" in rooted.peek(facts.root, path) for path in profiles):
        message = f"kernel.{USERNS} is 1, and no profile names enroot"
        yield finding("apparmor-userns", place[0], message, line=place[1])
