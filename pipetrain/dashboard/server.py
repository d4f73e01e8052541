"""The dashboard's web server: on loopback, or with a token on another address."""

import errno
import ipaddress
import secrets
import socket
from pathlib import Path

import uvicorn

from pipetrain.api.errors import InputError
from pipetrain.dashboard.api import application
from pipetrain.dashboard.guard import AccessGuard
from pipetrain.dashboard.registry import Registry

DEFAULT_PORT = 7473


class Dashboard:
    """Binds its socket at once, and answers requests when `serve` is called."""

    def __init__(self, folder: Path, host: str, port: int | None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        token = None if ipaddress.ip_address(address).is_loopback else secrets.token_urlsafe(24)
        name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{port}/"
        self.url += f"?token={token}" if token else ""
        root = folder.resolve()
        app = application(Registry(root), root.name, AccessGuard(token, host, port))
        quiet = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2, ws="none")
        self.server = uvicorn.Server(quiet)

    def serve(self) -> None:
        with self._socket:
            self.server.run([self._socket])


def _listen(host: str, port: int | None) -> socket.socket:
    """Without a `port`, tries the default one, and then any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        raise InputError(f"the dashboard cannot listen there: {error.strerror}") from None
