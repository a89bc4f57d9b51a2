"""What holds a thing on its disk, in a word, so that a full disk can be summed up by its causes."""

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.policy.facts import Decision, Situation
from enroot_lifecycle.policy.plan import is_kept_by_name, is_young


def holder_of(decision: Decision, settings: Settings, situation: Situation) -> str:
    """Of several causes, the one that lasts longest or that the admin can do least about."""
    item, rules = decision.item, settings.cleanup
    is_container = item.kind == "container"
    causes = {
        "sweep": decision.remove,
        "idle": decision.spare,
        "by hand": item.kind == "other",
        "job": decision.waits_for,
        "in use": item.busy,
        "cleanup.keep": is_container and is_kept_by_name(item.name, settings),
        "keep": decision.kept_until,
        "unknown owner": item.uid in situation.unknown_owners,
        "cleanup.named": is_container and decision.scope == "named" and rules.named == "keep",
        "disabled": situation.disabled,
        "containers": item.kind in ("image", "overlay"),
        "unread requests": decision.keepable and item.uid in situation.unread_requests,
        "cleanup.min_age": is_young(item, settings, situation),
        "cleanup.mode": rules.mode == "observe",
    }
    return next((cause for cause, applies in causes.items() if applies), "in use")
