"""Passes requests on to the lab's registry, but for those that the `fault` file says should fail."""

import json
import sys
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DIRECTORY = Path(sys.argv[1])


class Front(BaseHTTPRequestHandler):
    def do_GET(self):
        with open(DIRECTORY / "requests", "a") as log:
            log.write(f"{self.command} {self.path} {self.headers.get('Authorization', '')}\n")
        fault, pattern, times = json.loads((DIRECTORY / "fault").read_text())
        hidden = "docker-content-digest" if fault == "no digest" else ""
        if fault == "redirect":
            if "manifests" in self.path and "?" not in self.path:
                moved = {"Location": f"{self.path}?moved", "Docker-Content-Digest": f"sha256:{'0' * 64}"}
                return self.answer(307, [*moved.items(), ("Content-Length", "0")], b"")
            fault = None
        elif fault == "login":
            fault = None if self.headers.get("Authorization") == f"Basic {pattern}" else 401
        elif fault == "after login":
            fault = pattern if self.headers.get("Authorization") else 401
        elif hidden or not (fault and times and pattern in self.path):
            fault = None
        elif times < 1000:
            (DIRECTORY / "fault").write_text(json.dumps([fault, pattern, times - 1]))
        if isinstance(fault, int):
            return self.answer(fault, [("WWW-Authenticate", 'Basic realm="lab"')] * (fault == 401), b"")
        real = HTTPConnection("localhost", 5001)
        real.request(self.command, self.path, headers=dict(self.headers))
        response = real.getresponse()
        body = response.read()
        headers = [header for header in response.getheaders() if header[0].lower() != hidden]
        self.answer(response.status, headers, body[: len(body) // 2] if fault else body)
        if fault == "stall":
            self.rfile.read()

    do_HEAD = do_GET

    def answer(self, status, headers, body):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("localhost", 5000), Front).serve_forever()
