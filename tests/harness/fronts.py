"""Small servers on this test's loopback: a front for a registry, and a server of its tokens."""

import base64
import json
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from harness.site import run


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self)
        with suppress(ConnectionError):
            self.server.handle(self)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def ask(self, host):
        """The status, headers and body with which that server answers it."""
        connection = HTTPConnection(host)
        connection.request(self.command, self.path, headers=dict(self.headers))
        answer = connection.getresponse()
        found = answer.status, answer.getheaders(), answer.read()
        connection.close()
        return found

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(handle, address="127.0.0.1"):
    """Yields the server, which has its `host` and the requests that it has `seen`."""
    with ThreadingHTTPServer((address, 0), Request) as server:
        server.handle, server.seen, server.host = handle, [], f"{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Tokens:
    """Signs them for whoever has the password, as docker-registry wants them."""

    def __init__(self, directory, login):
        self.key, self.certificate, self.login = directory / "key", directory / "certificate", login
        files = ["-keyout", self.key, "-out", self.certificate]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tokens", *files)

    def settings(self, host):
        names = {"service": "registry", "issuer": "tokens", "rootcertbundle": str(self.certificate)}
        return {"token": {"realm": f"http://{host}/token", **names}}

    def sign(self, repository, seconds=600):
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self.certificate.read_text())).decode()]
        access = [{"type": "repository", "name": repository, "actions": ["pull"]}]
        claims = {"iss": "tokens", "aud": "registry", "exp": int(time.time()) + seconds, "access": access}
        parts = {"typ": "JWT", "alg": "RS256", "x5c": chain}, claims | {"jti": str(time.time_ns())}
        text = b".".join(_encoded(json.dumps(part).encode()) for part in parts)
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", self.key], input=text)
        return (text + b"." + _encoded(signature)).decode()

    def __call__(self, request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(self.login.encode()).decode()}":
            return request.answer(401)
        [scope] = parse_qs(urlsplit(request.path).query)["scope"]
        request.answer(200, body=json.dumps({"token": self.sign(scope.split(":")[1])}).encode())


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")
