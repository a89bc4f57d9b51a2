"""What the node's processes are using. Where that could not be found out, the answer is "in use"."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress

from enroot_lifecycle.errors import Failure, TimedOut
from enroot_lifecycle.linux.children import in_child, report
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.mounts import MountTable, lineage
from enroot_lifecycle.linux.paths import open_directory
from enroot_lifecycle.linux.proc_scan import Scan, key_of, pids_by_user, real_uid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each uid, in open files or their like in maps and mounts.
WORK_OF_A_STRANGER = 1_000_000
WORK_OF_THE_OWNER = 10_000_000
SECONDS_OF_A_STRANGER = 10
TOO_MUCH = "they have too many open files, maps or mounts"
TOO_SLOW = "they could not be read in time"


class Usage:
    def __init__(
        self, deadline: Deadline, owner: int = 0, *, mapped: bool = True, skip: Collection[int] = ()
    ) -> None:
        """Root's and `owner`'s processes are read first, and with the larger allowance.

        Without `mapped`, a file that is only mapped is missed. `skip` is the `cut_short` of an earlier
        look: those strangers stay in doubt, and are not waited for again.
        """
        self.stepd_pids: list[int] = []
        self.importing: list[int] = []
        self.hidden = ""  # why root's own containers are in doubt
        self.cut_short: set[int] = set()
        self._users: dict[str, int] = {}
        self._doubts: dict[int, str] = {}
        self._trusted, self._mapped = (0, owner), mapped
        self._pids = pids_by_user()
        # The caller needs time to act on the answer.
        self._deadline = deadline.within(deadline.left() * 0.75)
        self._waiting = sorted(self._pids, key=lambda uid: (uid not in self._trusted, uid))
        for uid in set(skip).intersection(self._waiting).difference(self._trusted):
            self._end_turn(uid, "an earlier look at them was cut short")
        while self._waiting:
            self._read_until_stalled()
        self._keys = sorted(self._users)

    def reason(self, place: tuple[str, str], uid: int, *, path: str | None = None) -> str:
        """Why the place, which the user owns, counts as in use; empty if it does not.

        Without its `path`, the place is taken to be within every user's reach.
        """
        key, mounted = key_of(*place), ""
        for index in range(bisect_left(self._keys, key), len(self._keys)):
            if not self._keys[index].startswith(key):
                break
            if pid := self._users[self._keys[index]]:
                return f"process {pid} uses it"
            mounted = "it is mounted elsewhere"
        if reason := mounted or self._doubts.get(uid) or self._doubts.get(0):
            return reason
        if self._doubts and not (path and _is_private(path, uid)):
            return f"other users can reach it, and we {next(iter(self._doubts.values()))}"
        return ""

    def _read_until_stalled(self) -> None:
        """One child reads user after user. If it stalls on one, the next child starts after that one."""
        table, turn = MountTable(), self._next_turn()

        def read() -> None:
            scan = Scan(table, self._mapped)
            for uid in self._waiting:
                allowance = WORK_OF_THE_OWNER if uid in self._trusted else WORK_OF_A_STRANGER
                report(["done", uid, scan.read(self._pids[uid], allowance)])

        def hear(message: list[Any]) -> None:
            kind, who, detail = message
            if kind == "done":
                self._end_turn(who, "" if detail else TOO_MUCH)
                turn.end = self._next_turn().end
            else:
                self._note(kind, who, detail)

        try:
            in_child(read, turn, "reading the process table", on_progress=hear)
        except TimedOut:
            # A thousand stalled users must not cost a thousand children.
            for uid in self._waiting[: 1 if self._deadline.left() > 0.1 else None]:
                self._end_turn(uid, TOO_SLOW)

    def _next_turn(self) -> Deadline:
        """Nobody may use up the time of those who come later."""
        left = self._deadline.left()
        if not self._waiting or self._waiting[0] in self._trusted:
            return self._deadline.within(left * 0.75)
        return self._deadline.within(min(SECONDS_OF_A_STRANGER, left / 3))

    def _end_turn(self, uid: int, trouble: str) -> None:
        self._waiting.remove(uid)
        if trouble:
            self.cut_short.add(uid)
            # A process may have another real uid than the one that it was read under.
            for doubted in {uid, *map(real_uid, self._pids[uid])}:
                if doubted is not None:
                    self._doubts[doubted] = f"cannot tell what the processes of uid {uid} use: {trouble}"

    def _note(self, kind: str, pid: int, keys: list[str]) -> None:
        if kind == "uses":
            # pid 0 stands for our own mount table, which says less than any process.
            self._users.update(dict.fromkeys(keys if pid else set(keys).difference(self._users), pid))
        elif kind == "stepd":
            self.stepd_pids.append(pid)
        elif kind == "importing":
            self.importing.append(self._waiting[0])
        elif kind == "hidden":
            # No later look would do better, so doubt for everybody would end all clean-up on the node.
            self.hidden = f"cannot tell what process {pid} uses: the kernel hides it from root"
        elif (uid := real_uid(pid)) is not None:
            for doubted in (uid, self._waiting[0]):
                self._doubts.setdefault(doubted, f"cannot tell what process {pid} uses")


def _is_private(path: str, uid: int) -> bool:
    """Whether a directory on the way lets in nobody but the user. An ACL shows in the group's bits."""
    for above in lineage(path):
        with suppress(OSError, Failure), open_directory(above) as cursor:
            if cursor.status.st_uid in (0, uid) and not cursor.status.st_mode & 0o011:
                return True
    return False
