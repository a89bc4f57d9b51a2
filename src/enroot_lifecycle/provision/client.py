"""Asks the node's service. The wrapper loads this for every container step, so it imports next to nothing."""

import os
from _socket import AF_UNIX, SOCK_STREAM, socket

from enroot_lifecycle.linux.descriptors import reference_of
from enroot_lifecycle.provision.wire import VERSION, WORKING, Channel, Garbled

SOCKET = "/run/enroot-lifecycle/socket"
SILENT_SECONDS = 5
MADE, FOUND, TAKEN, FREE, MOUNT = "made", "found", "taken", "free", "mount"
# What the service may want of a layer: its tar archive, or the bytes that its registry sends.
SEND, SEND_BLOB = "send", "send blob"


class Unserved(Exception):
    """The service did not do it. The argument says why."""


class Lacks(Unserved):
    """It needs layers first. This is how the service's `Lacking` reaches a caller."""

    def __init__(self, kind: str, *places: str) -> None:
        super().__init__("the store lacks some of its layers")
        self.kind, self.places = kind, list(map(int, places))


class Call:
    """One request and its answers. Use it in a `with` block."""

    def __init__(self, *request: object, fd: int | None = None) -> None:
        self._channel = Channel(socket(AF_UNIX, SOCK_STREAM))
        self._channel.connection.settimeout(SILENT_SECONDS)
        try:
            self._channel.connection.connect(SOCKET)
        except OSError as error:
            self.__exit__()
            state = "is too busy" if isinstance(error, BlockingIOError) else "is not running"
            raise Unserved(f"the service {state}") from None
        self.say(VERSION, *request, fd=fd)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.connection.close()

    def say(self, *fields: object, fd: int | None = None) -> None:
        try:  # noqa: SIM105
            self._channel.send(*fields, fd=fd)
        except OSError:
            # A refusal may be waiting to be read.
            pass

    def hear(self) -> list[str] | None:
        """None for a sign of life."""
        try:
            kind, *fields = self._channel.receive()
        except TimeoutError:
            raise Unserved(f"the service gave no answer for {SILENT_SECONDS}s") from None
        except (OSError, Garbled):
            raise Unserved("the service stopped before it had answered") from None
        if kind in ("no", "lacks"):
            raise (Unserved if kind == "no" else Lacks)(*fields)
        return None if kind == WORKING else fields

    def answer(self) -> list[str]:
        while (fields := self.hear()) is None:
            pass
        return fields


def ask(*request: object) -> list[str]:
    with Call(*request) as call:
        return call.answer()


def ping() -> str:
    """The service's version."""
    return ask("ping")[0]


def preload(job: object, image: int) -> str:
    """Make the open image ready for later jobs. Returns "unpacked", "in the store" or "trusted"."""
    with Call("preload", job, reference_of(image), fd=image) as call:
        return call.answer()[0]


def clear_the_way(path: str, may_share: bool) -> str:
    """Whether a container can be made here, is there to be shared, or is for enroot to refuse or replace."""
    if not os.path.lexists(path):
        return FREE
    if os.path.isdir(path) and may_share:
        return FOUND
    forced = os.environ.get("ENROOT_FORCE_OVERRIDE", "")[:1] not in ("", "n", "N", "f", "F")
    if forced and os.path.ismount(path):
        from enroot_lifecycle.provision import own_names

        return FREE if own_names.remove(path) else TAKEN
    try:
        target = os.readlink(path)
        if "/overlay." not in target or (os.path.exists(path) and not forced):
            return TAKEN
        if ".name." in target and not os.path.ismount(_mount_point(target)):
            # Its overlay cannot be mounted now, and the link is all that keeps what was written to it.
            from enroot_lifecycle.state import fallbacks

            os.rename(path, aside := f"{path}-unmounted-{os.urandom(4).hex()}")
            why = f"its overlay is not mounted, so it is now called {os.path.basename(aside)}"
            fallbacks.append(os.path.dirname(path), fallbacks.NO_JOB, "refused", os.path.basename(path), why)
        else:
            os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError:
        return TAKEN
    return FREE


def _mount_point(target: str) -> str:
    store, _, rest = target.partition("/overlay.")
    return f"{store}/overlay.{rest.partition('/')[0]}/root"


def create(
    job: object, name: str, image: int, may_share: bool, mark: tuple[str, str] | None = None, data: str = ""
) -> str:
    """Have an overlay made on the open image, and named. One with a `mark`, a link in it, is the job's."""
    with Call("create", job, name, "job" if mark else "", reference_of(image), fd=image) as call:
        path = f"{call.answer()[0]}/{name}"
        if data and path != f"{data}/{name}":
            raise Unserved("the service has another data path")
        if (way := clear_the_way(path, may_share)) != FREE:
            return way
        call.say("go")
        # For a named container, the service also says which directory it will mount it in.
        target, *directory = call.answer()
        status = os.stat(os.path.dirname(path)) if directory else None
        if not os.path.isdir(target) or (status and directory != [f"{status.st_dev} {status.st_ino}"]):
            call.say("unused")
            raise Unserved("this job cannot see the service's mounts")
        if directory:
            call.say(MOUNT)
            return MADE if call.answer() == [MADE] else FOUND if may_share else TAKEN
        try:
            if mark:
                if os.path.lexists(marker := f"{target}/{mark[0]}"):
                    os.unlink(marker)
                os.symlink(mark[1], marker)
            os.symlink(target, path)
        except FileExistsError:
            call.say(way := FOUND if may_share else TAKEN)
            return way
        except OSError as error:
            call.say("unused")
            raise Unserved(str(error)) from None
        call.say("linked")
        return MADE
