"""The dashboard's web server. Of a request it reads only the path and the Host header."""

from __future__ import annotations

import ipaddress
import json
import socket
import socketserver
import threading
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from urllib.parse import urlsplit

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import InputError
from hecopipe.dashboard.follower import ClusterFollower
from hecopipe.dashboard.view import view
from hecopipe.rpc.address import Address

_REFRESH_S = 1.0
_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    "charts.js": ("charts.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_PRIVATE_DOMAINS = (".localhost", ".local", ".home.arpa", ".internal")


class Dashboard(socketserver.ThreadingTCPServer):
    """Serve the page from background threads until closed. A `secret` prefixes every path."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(
        self, scheduler: Address, listen: Address, hosts: Collection[str] = (), secret: str = ""
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        try:
            super().__init__((listen.host, listen.port), _Handler)
        except OSError as error:
            problem = f"cannot listen on {listen} ({error.strerror})"
            raise InputError(f"{problem}: choose another --listen") from None
        self.root = f"/{secret}/" if secret else "/"
        self.url = f"http://{Address(listen.host, self.server_address[1])}{self.root}"
        self._hosts = {host.lower() for host in (*hosts, listen.host)}
        self._client, self._closing = SchedulerClient(scheduler), threading.Event()
        self._follower = ClusterFollower(self._client)
        self.state = json.dumps(view(self._follower) | {"trouble": "asking the scheduler"})
        self._following = threading.Thread(target=self._follow, daemon=True)
        self._following.start()
        threading.Thread(target=self.serve_forever, args=[0.2], daemon=True).start()

    @property
    def is_following(self) -> bool:
        return self._following.is_alive()

    def answers_to(self, host: str) -> bool:
        """Return whether to accept this Host. Refusing unknown names prevents DNS rebinding."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(host))
        return "." not in host or host.endswith(_PRIVATE_DOMAINS) or host in self._hosts

    def close(self) -> None:
        self._closing.set()
        self.shutdown()
        self.server_close()
        self._following.join()
        self._client.close()

    def _follow(self) -> None:
        while not self._closing.is_set():
            self._follower.refresh()
            self.state = json.dumps(view(self._follower))
            self._closing.wait(_REFRESH_S)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        try:
            host, path = urlsplit(f"//{self.headers['Host']}").hostname, urlsplit(self.path).path
        except ValueError:
            return self._send(HTTPStatus.BAD_REQUEST, "the Host header or the path is malformed")
        root = self.server.root
        name = path.removeprefix(root) if path.startswith(root) else None
        if not self.server.answers_to(host or ""):
            return self._send(HTTPStatus.FORBIDDEN, "unknown host name: add it with --allow-host")
        if name == "state.json":
            return self._send(HTTPStatus.OK, self.server.state, "application/json")
        if name == "health":
            status = HTTPStatus.OK if self.server.is_following else HTTPStatus.SERVICE_UNAVAILABLE
            return self._send(status, status.phrase)
        if name in _FILES:
            file, kind = _FILES[name]
            page = files("hecopipe.dashboard") / "page"
            return self._send(HTTPStatus.OK, (page / file).read_text("utf-8"), kind)
        return self._send(HTTPStatus.NOT_FOUND, "there is no such page")

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since an open page polls every second."""

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode()
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
