from typing import Any

import click

from enroot_lifecycle import text
from enroot_lifecycle.cleanup.status_words import ago
from enroot_lifecycle.cli import common
from enroot_lifecycle.images.cache_layout import FILE, digest_in
from enroot_lifecycle.job.context import UserContext, site_of
from enroot_lifecycle.policy.facts import Item


@click.command()
@click.option("--shared", is_flag=True, help="List the site's cache alone.")
@common.json_option
@common.cluster_option
def images(shared: bool, as_json: bool, cluster: str) -> None:
    """List the registry images in your cache and in the site's, the most recently used first."""
    context = UserContext(cluster)
    cache = context.cache
    own = {"team" if cache.is_teams else "own": cache.own, "site": cache.site}
    caches = {"site": site_of(context.settings)} if shared else own
    found = [_describe(name, item) for name, each in caches.items() if each for item in each.images()]
    found.sort(key=lambda image: -image["last_use"])
    if as_json:
        common.print_json(images=found)
    else:
        common.print_table([["CACHE", "REFERENCE", "DIGEST", "SIZE", "LAST USE"], *map(_row, found)])


def _describe(cache: str, item: Item) -> dict[str, Any]:
    return {
        "cache": cache,
        "reference": item.source,
        "digest": digest_in(item.name),
        "bytes": item.size or 0,
        "last_use": item.last_use,
        "in_use": bool(item.busy),
        "path": f"{item.path}/{FILE}",
    }


def _row(image: dict[str, Any]) -> list[str]:
    return [
        image["cache"],
        image["reference"],
        image["digest"] or "-",
        text.size(image["bytes"]),
        "in use" if image["in_use"] else ago(image["last_use"]),
    ]
