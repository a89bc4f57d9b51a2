"""Finds everyone who has something on the node, by matching the path templates against its disks."""

import re
from collections import defaultdict

from enroot_lifecycle.cleanup import caches
from enroot_lifecycle.cleanup.observe import Observer, Owner
from enroot_lifecycle.config.template import in_home
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux.account import NOGROUP, Account, look_up_all
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.paths import NotLocal, open_directory
from enroot_lifecycle.state.node import Node

LOOKUP_SECONDS = 30


def _pattern(template: str, uid: str = r"\d+") -> re.Pattern[str]:
    fields = {"{uid}": uid, "{gid}": r"\d+", "{user}": "[^/]+"}
    return re.compile(
        "".join(fields.get(part) or re.escape(part) for part in re.split(r"(\{\w+\})", template))
    )


def _matching(observer: Observer, template: str) -> list[str]:
    paths = [""]
    for part in template.split("/")[1:]:
        if "{" in part:
            fits = _pattern(part).fullmatch
            paths = [f"{path}/{name}" for path in paths for name in _names(observer, path) if fits(name)]
        else:
            paths = [f"{path}/{part}" for path in paths]
    return paths


def _names(observer: Observer, path: str) -> list[str]:
    try:
        with open_directory(path, observer.mounts) as cursor:
            return cursor.names()
    except (FileNotFoundError, NotLocal):
        return []
    except (OSError, Failure) as error:
        observer.passed_over.append(explain(error).message)
        return []


def templates_with_roles(node: Node) -> list[tuple[str, str]]:
    """The data path comes first."""
    settings = node.settings
    return [
        ("container", settings.paths.data),
        *caches.current(settings),
        *caches.former(node.state, settings),
        ("import", settings.pyxis.runtime_path + "/{uid}"),
        ("temp", settings.paths.temp or "/tmp"),
    ]


def find_owners(observer: Observer, deadline: Deadline) -> tuple[list[Owner], set[int]]:
    """Every owner, and the uids among them that cannot be looked up."""
    templates = templates_with_roles(observer.node)
    places: dict[int, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for role, template in templates:
        for path in [] if in_home(template) else _matching(observer, template):
            try:
                owners = observer.listing(path, role)
            except OSError as error:
                observer.passed_over.append(explain(error).message)
                continue
            for uid in owners:
                if _pattern(template, str(uid)).fullmatch(path):
                    places[uid][role, template].append(path)
                else:
                    observer.passed_over.append(f"{path} holds files of uid {uid}, but is not that user's")

    uids = sorted(
        {*places, *observer.node.state.users(), *(uid for store in observer.stores for uid in store.users())}
    )
    accounts = look_up_all(uids, deadline.within(LOOKUP_SECONDS))
    found = []
    for uid in uids:
        account = accounts.get(uid)
        for role, template in templates:
            if account and in_home(template) and account.home.startswith("/"):
                places[uid][role, template] = [account.expand(template)]
            elif account and "{user}" in template:
                own = _pattern(template.replace("{user}", account.name))
                places[uid][role, template] = list(filter(own.fullmatch, places[uid][role, template]))
        account = account or Account(uid=uid, gid=NOGROUP)
        others = [
            (path, role) for (role, _), paths in places[uid].items() if role != "container" for path in paths
        ]
        found.append(Owner(account=account, data=places[uid][templates[0]], others=others))
    return found, set(uids) - set(accounts)
