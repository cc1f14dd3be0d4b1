"""A stand-in for the snapshot routes of Daytona's API. A Dockerfile with BROKEN in it fails to build.

usage: daytona.py PORT CERTIFICATE
"""

import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_TIME = "2026-01-01T00:00:00Z"
_NULLS = dict.fromkeys(["size", "entrypoint", "lastUsedAt", "sourceSandboxId"])


class Daytona(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.snapshots, self.builds = {}, []

    def add(self, name, broken=False):
        state = {"state": "error" if broken else "active", "errorReason": "no such package" if broken else None}
        sizes = {"cpu": 1, "gpu": 0, "mem": 1, "disk": 1, "createdAt": _TIME, "updatedAt": _TIME}
        self.snapshots[name] = {"id": name, "name": name, "general": False, **state, **sizes, **_NULLS}
        return self.snapshots[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.snapshots.get(self.path.rpartition("/")[2]))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.builds.append(request)
        self._answer(self.server.add(request["name"], "BROKEN" in request["buildInfo"]["dockerfileContent"]))

    def _answer(self, found):
        body = json.dumps(found or {"message": "not found"}).encode()
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server, context = Daytona(int(sys.argv[1])), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.add("reached")
    server.serve_forever()
