"""The caches that a sweep visits: those of the cluster file, and those that earlier ones named."""

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.images.cache_layout import cache_template
from enroot_lifecycle.state.directory import State

NOTE, MAX_REMEMBERED = "caches", 20

# The kind of thing that it holds, and the template of its path.
Cache = tuple[str, str]


def current(settings: Settings) -> list[Cache]:
    return [("layer", settings.paths.cache), ("pulled", cache_template(settings))]


def former(state: State, settings: Settings) -> list[Cache]:
    """The default image cache always counts: jobs may have filled it before any sweep took a note."""
    default = cache_template(settings.replace(images=settings.images.replace(cache=None)))
    known = [("pulled", default), *((kind, template) for kind, template in state.note(NOTE).get("known", ()))]
    return [cache for cache in dict.fromkeys(known) if cache not in current(settings)]


def remember(state: State, settings: Settings) -> None:
    known = [*current(settings), *former(state, settings)][:MAX_REMEMBERED]
    state.write_note(NOTE, known=list(map(list, known)))
