"""A client of one repository in a registry. curl does the HTTP, with enroot's settings and credentials."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from enroot_lifecycle.errors import TimedOut
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.linux.pipes import widen
from enroot_lifecycle.stack.enroot import Denied, Enroot, PassingFault, Unexplained, registry_fault
from enroot_lifecycle.stack.reference import Reference
from enroot_lifecycle.value import Value

LISTS = (
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.index.v1+json",
)
MANIFESTS = (
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
)
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
MAX_DOCUMENT = 8 << 20
# Between the attempts at a download that bring nothing.
PAUSES = (1, 4)
RANGE_IGNORED = 33
ACCEPT = f"Accept: {', '.join(LISTS + MANIFESTS)}"
# What a header in curl's config can hold between quotes.
TOKEN = r"[!#-\[\]-~]+"


class Answer(Value):
    status: int
    headers: dict[str, str]
    body: bytes


def architecture() -> str:
    return ARCHITECTURES.get(machine := os.uname().machine, machine)


class Repository:
    """Several threads may download at once."""

    def __init__(
        self, enroot: Enroot, reference: Reference, stall_seconds: int, deadline: Deadline, anonymous: bool
    ) -> None:
        self._anonymous = anonymous
        self.enroot, self.reference, self.deadline = enroot, reference, deadline
        self.settings = settings = enroot.settings(deadline)
        protocols = "http,https" if settings.get("ENROOT_ALLOW_HTTP") else "https"
        self._url = f"{protocols.partition(',')[0]}://{reference.registry}/v2/{reference.repository}"
        # curl takes --disable, which has it pass over the user's .curlrc, only as its first option.
        self._curl = ["curl", "--disable"] if anonymous else ["curl"]
        self._curl += ["--silent", "--show-error", "--location", "--proto", f"={protocols}"]
        self._curl += ["--connect-timeout", settings.get("ENROOT_CONNECT_TIMEOUT", "30")]
        self._curl += ["--speed-limit", "1", "--speed-time", str(stall_seconds)]
        self._authorization: str | None = None
        self._logging_in = threading.Lock()
        self._running: set[Popen[bytes]] = set()
        self.called_off = False

    def head(self, version: str) -> tuple[str | None, bool]:
        """Its digest, and whether it is a list of images. Docker Hub does not count this against a limit."""
        headers = self._get(f"manifests/{version}", "--head").headers
        digest = headers.get("docker-content-digest", "")
        is_list = not headers.get("content-type", "").startswith(MANIFESTS)
        return digest if DIGEST.fullmatch(digest) else None, is_list

    def manifest(self, version: str) -> tuple[str, dict[str, Any]]:
        """That of this machine's image, chosen as enroot does, and its digest."""
        digest, found = self.document("manifests", version)
        if "manifests" not in found:
            return digest, found
        if not DIGEST.fullmatch(ours := _for_this_machine(found["manifests"])):
            raise Unexplained(
                f"the registry has no such image for {architecture()}", "check the name and the tag"
            )
        return self.document("manifests", ours)

    def document(self, kind: str, version: str) -> tuple[str, dict[str, Any]]:
        body = self._get(f"{kind}/{version}").body
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if DIGEST.fullmatch(version) and digest != version:
            raise Unexplained(f"what the registry sent for {version} has another digest", "tell its admin")
        return digest, _object_in(body)

    def download(self, digest: str, take: Callable[[IO[bytes]], Iterator[int]]) -> None:
        """`take` reads a stream to its end, and yields how many bytes. After a cut it gets the rest."""
        taken, ranges, pauses, renewed = 0, True, iter(PAUSES), False
        if self._authorization is None:
            self.head(self.reference.version)
        while True:
            before, authorization = taken, self._authorization
            resume = ["--continue-at", str(taken)] if taken and ranges else []
            with self._run(["--fail", *resume], f"{self._url}/blobs/{digest}", authorization) as curl:
                assert curl.stdout and curl.stderr
                widen(curl.stdout.fileno())
                _skip(curl.stdout, 0 if ranges else taken)
                for count in take(curl.stdout):
                    taken += count
                if not curl.wait():
                    return
                fault = registry_fault(complaints := os.fsdecode(curl.stderr.read()))
            if taken > before:
                pauses, renewed = iter(PAUSES), False
            if curl.returncode == RANGE_IGNORED and ranges:
                ranges = False
            elif "error: 416" in complaints and taken:
                # The cut came after the last byte.
                return
            elif isinstance(fault, Denied) and authorization and not renewed:
                # A token may last only minutes.
                renewed = True
                self._renew(authorization)
            elif (
                isinstance(fault, PassingFault)
                and (pause := next(pauses, 0))
                and self.deadline.left() > 2 * pause
            ):
                time.sleep(0 if taken > before else pause)
            else:
                raise fault

    def call_off(self) -> None:
        """End the other threads' downloads."""
        self.called_off = True
        for curl in list(self._running):
            curl.kill()

    def _renew(self, expired: str) -> None:
        with self._logging_in:
            if self._authorization == expired:
                self._log_in(self._ask(f"{self._url}/manifests/{self.reference.version}", ["--head"], None))

    def _get(self, path: str, *options: str) -> Answer:
        url, options = f"{self._url}/{path}", (*options, "--header", ACCEPT)
        if (answer := self._ask(url, options, self._authorization)).status == 401:
            self._log_in(answer)
            answer = self._ask(url, options, self._authorization)
        self._authorization = self._authorization or ""
        return _checked(answer)

    def _log_in(self, refusal: Answer) -> None:
        scheme, _, rest = refusal.headers.get("www-authenticate", "").partition(" ")
        user, netrc = self._credentials()
        if scheme.lower() == "bearer" and "realm" in (fields := dict(re.findall(r'(\w+)="([^"]*)"', rest))):
            realm, query = fields.pop("realm"), [f"{name}={value}" for name, value in fields.items()]
            options = ["--get", *(word for each in query for word in ("--data-urlencode", each))]
            # As with enroot, curl looks for the host of the realm among the credentials.
            answer = self._ask(realm, options, None if netrc else _basic(user), netrc)
            said = _object_in(_checked(answer).body)
            if re.fullmatch(TOKEN, token := str(said.get("token") or said.get("access_token") or "")):
                self._authorization = f"Bearer {token}"
        elif scheme.lower() == "basic":
            line = re.search(rf"{self._machine}{re.escape(user)}\s+password\s+(\"[^\"]*\"|\S+)", netrc, re.M)
            password = line and (shlex.split(line[1])[0] if re.fullmatch(r'"[^"\\]+"', line[1]) else line[1])
            self._authorization = _basic(f"{user}:{password}" if password else user)

    @property
    def _machine(self) -> str:
        return rf"^\s*machine\s+{re.escape(self.reference.registry.partition(':')[0])}\s+login\s+"

    def _credentials(self) -> tuple[str, str]:
        """The user, who may bring a password, and enroot's credentials if they have a line for that user."""
        try:
            with open(f"{self.settings.get('ENROOT_CONFIG_PATH')}/.credentials", "rb") as file:
                netrc = "" if self._anonymous else os.fsdecode(file.read())
        except OSError:
            netrc = ""
        known = re.findall(rf"{self._machine}(\S+)", netrc, re.M)
        user = self.reference.user or next(iter(known), "")
        if user not in known:
            return user, ""
        return user, self.enroot.credentials(self.deadline) if "$" in netrc else netrc

    def _ask(self, url: str, options: Sequence[str], authorization: str | None, netrc: str = "") -> Answer:
        with open(os.memfd_create("headers"), "rb") as headers:
            options = [*options, "--dump-header", f"/proc/self/fd/{headers.fileno()}"]
            with self._run(options, url, authorization, netrc, [headers.fileno()]) as curl:
                assert curl.stdout and curl.stderr
                if len(body := curl.stdout.read(MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
                    raise Unexplained(f"the registry's answer is longer than {MAX_DOCUMENT >> 20} MiB")
                if curl.wait():
                    raise registry_fault(os.fsdecode(curl.stderr.read()))
            # Redirects and proxies have answers of their own before it.
            first, *lines = os.fsdecode(headers.read()).strip().rpartition("\r\n\r\n")[2].split("\r\n")
        found = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        code = re.match(r"HTTP/\S+ (\d+)", first)
        return Answer(status=int(code[1]) if code else 0, headers=found, body=body)

    @contextmanager
    def _run(
        self,
        options: Sequence[str],
        url: str,
        authorization: str | None,
        netrc: str = "",
        fds: Sequence[int] = (),
    ) -> Iterator[Popen[bytes]]:
        """Secrets go by descriptor, since everybody can read a command line."""
        command, fds = [*self._curl, *options, "--max-time", f"{self.deadline.left() + 1:.0f}"], list(fds)
        header = authorization and f'header = "Authorization: {authorization}"'
        with ExitStack() as held:
            for option, secret in (("--config", header), ("--netrc-file", netrc)):
                if secret:
                    held.callback(os.close, fd := os.memfd_create("secret"))
                    os.write(fd, os.fsencode(secret))
                    command, fds = [*command, option, f"/proc/self/fd/{fd}"], [*fds, fd]
            command, environment = [*command, "--", url], self.settings | {"LC_ALL": "C"}
            curl = Popen(command, env=environment, pass_fds=fds, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
            held.enter_context(curl)
            held.callback(curl.kill)
            self._running.add(curl)
            held.callback(self._running.remove, curl)
            if self.called_off:
                curl.kill()
            yield curl
        if not self.deadline.left():
            raise TimedOut("timed out while talking to the registry", "fetch it ahead of time with `pull`")


def _for_this_machine(images: Any) -> str:
    """The digest of the first that fits, if any does."""
    with suppress(AttributeError, KeyError, TypeError):
        for image in images:
            if image.get("platform", {}).get("architecture") == architecture():
                return str(image["digest"])
    return ""


def _basic(login: str) -> str | None:
    return f"Basic {base64.b64encode(os.fsencode(login)).decode()}" if ":" in login else None


def _checked(answer: Answer) -> Answer:
    if answer.status >= 400:
        raise registry_fault(f"returned error: {answer.status}")
    return answer


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(body).items())
    except (AttributeError, RecursionError, ValueError):
        raise Unexplained("the registry's answer is no JSON object", "check the registry's name") from None


def _skip(stream: IO[bytes], count: int) -> None:
    while count and (chunk := os.read(stream.fileno(), min(count, 1 << 20))):
        count -= len(chunk)
