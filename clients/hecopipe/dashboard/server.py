"""The dashboard's web server. Only the page's own chat box can make it do anything."""

from __future__ import annotations

import ipaddress
import json
import socket
import socketserver
import threading
from collections.abc import Collection
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import InputError
from hecopipe.dashboard.chat import Comparison
from hecopipe.dashboard.follower import ClusterFollower
from hecopipe.dashboard.view import view
from hecopipe.rpc.address import Address

_REFRESH_S = 1.0
_MAX_PROMPT_BYTES = 64 << 10
_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    **{name: (name, "text/javascript") for name in ("charts.js", "chat.js", "text.js")},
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
        self,
        scheduler: Address,
        listen: Address,
        hosts: Collection[str] = (),
        secret: str = "",
        chat: Comparison | None = None,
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
        self._follower, self._scheduler, self.chat = ClusterFollower(self._client), scheduler, chat
        self._follower.trouble = "asking the scheduler"
        self._following = threading.Thread(target=self._follow, daemon=True)
        self._following.start()
        threading.Thread(target=self.serve_forever, args=[0.2], daemon=True).start()

    @property
    def is_following(self) -> bool:
        return self._following.is_alive()

    def state(self, job: str) -> str:
        with self._follower.lock:
            state = view(self._follower, self._scheduler, job)
        return json.dumps(state | {"chat": self.chat.names if self.chat else None})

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
        if self.chat:
            self.chat.close()

    def _follow(self) -> None:
        while not self._closing.is_set():
            self._follower.refresh()
            self._closing.wait(_REFRESH_S)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        if (name := self._page_name()) is None:
            return None
        if name != "chat" or not self.server.chat:
            return self._send(HTTPStatus.NOT_FOUND, "there is no such page")
        # Another site's page can send neither this header nor this origin.
        origin, host = self.headers["Origin"] or "", self.headers["Host"]
        if not self.headers["X-Hecopipe-Chat"] or origin.partition("://")[2] != host:
            return self._send(HTTPStatus.FORBIDDEN, "only the dashboard's own page may ask")
        length = self.headers["Content-Length"] or ""
        if not (length.isdecimal() and len(length) < 10 and int(length) <= _MAX_PROMPT_BYTES):
            problem = f"a prompt may have up to {_MAX_PROMPT_BYTES:,} bytes"
            return self._send(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
        prompt = self.rfile.read(int(length)).decode(errors="replace")
        self._send_headers(HTTPStatus.OK, {"Content-Type": "application/x-ndjson"})
        with closing(self.server.chat.answer(prompt)) as pieces:
            self.wfile.writelines(json.dumps(piece).encode() + b"\n" for piece in pieces)
        return None

    def do_GET(self) -> None:
        if (name := self._page_name()) is None:
            return None
        if name == "state.json":
            job = parse_qs(urlsplit(self.path).query).get("job", [""])[0]
            return self._send(HTTPStatus.OK, self.server.state(job), "application/json")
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

    def _page_name(self) -> str | None:
        """Return the path below the root, or else refuse the request and return None."""
        try:
            host, path = urlsplit(f"//{self.headers['Host']}").hostname, urlsplit(self.path).path
        except ValueError:
            self._send(HTTPStatus.BAD_REQUEST, "the Host header or the path is malformed")
            return None
        if not self.server.answers_to(host or ""):
            self._send(HTTPStatus.FORBIDDEN, "unknown host name: add it with --allow-host")
        elif path == "/health":
            return "health"
        elif path.startswith(self.server.root):
            return path.removeprefix(self.server.root)
        else:
            self._send(HTTPStatus.NOT_FOUND, "there is no such page")
        return None

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode()
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        self._send_headers(status, own)
        self.wfile.write(body)

    def _send_headers(self, status: HTTPStatus, own: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
