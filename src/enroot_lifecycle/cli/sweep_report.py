"""A sweep's report in words. They come from its JSON, so another node's report reads like this one's."""

from collections.abc import Iterator
from typing import Any

from enroot_lifecycle.linux.space import Amount
from enroot_lifecycle.text import size


def forecast(enforce: dict[str, Any]) -> str:
    return f"enforce would remove {enforce['count']} and free {size(enforce['bytes'])}"


def report_lines(report: dict[str, Any]) -> Iterator[str]:
    """The last one has the totals."""
    if report["skipped"]:
        yield "another sweep is running"
        return
    verb = "would remove" if report["dry_run"] else "removed"
    removed, enforce = report["removed"], report["enforce"]
    for item in removed:
        yield f"{verb} {item['path']}: {item['reason']}"
    listed = {item["path"] for item in removed}
    for item in enforce["removed"] if enforce else ():
        if item["path"] not in listed:
            yield f"enforce would remove {item['path']} ({size(item['bytes'] or 0)}): {item['reason']}"
    for item in report["kept"]:
        # Of what only observe mode holds back, the lines above have said more, and with Slurm's answer.
        if item["held_back"] and not (item["observed"] and enforce):
            yield f"kept {item['path']}: {item['reason']}"
    for item in report["failed"]:
        yield f"cannot remove {item['path']}: {item['reason']}"
    for disk in report["shortfalls"]:
        missing = Amount(size=disk["bytes"], inodes=disk["inodes"])
        yield f"{disk['mount']} is still {missing} above the low watermark, and nothing else may be removed"
    for warning in report["warnings"]:
        yield f"warning: {warning}"
    if not enforce:
        yield f"{verb} {len(removed)}, kept {len(report['kept'])}"
        return
    # Counted as the forecast is: a container and its overlay are one.
    now = sum(item["path"] in listed for item in enforce["removed"])
    own = sum(item["kind"] in ("record", "debris") for item in removed)
    besides = f"; old records and logs, which go in either mode: {own}" if own else ""
    yield f"{forecast(enforce)}; in observe mode, a sweep removes {now}{besides}"
