"""Middleware that refuses requests from other sites, and asks for a token off loopback."""

import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class AccessGuard:
    """With a `token` any Host header is accepted, and without one only this machine's names."""

    def __init__(self, token: str | None, host: str, port: int) -> None:
        self._token, self._names = token, (*_LOOPBACK_NAMES, host)
        self._cookie = f"pipetrain-{port}"  # A browser sends a cookie to every port of its host.

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if problem := self._reason_to_refuse(request):
            response: Response = PlainTextResponse(problem, 403)
        elif self._token and "token" in request.query_params and request.url.path == "/":
            # So that the token stays out of the address bar, and of links that are passed on.
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
        else:
            response = await call_next(request)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _reason_to_refuse(self, request: Request) -> str | None:
        headers, host = request.headers, request.headers.get("host", "")
        # A link from another site may open the page, which that site cannot read.
        is_page = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
        is_same_site = headers.get("sec-fetch-site", "none") in ("none", "same-origin") or is_page
        if not is_same_site or headers.get("origin", f"//{host}").partition("//")[2] != host:
            return "The dashboard answers no other site."
        if self._token is None:
            # This stops DNS rebinding, in which another site points its name at this machine.
            return None if _hostname(host) in self._names else "Open the dashboard as localhost."
        sent_token = request.query_params.get("token") or request.cookies.get(self._cookie, "")
        if not secrets.compare_digest(sent_token.encode(errors="replace"), self._token.encode()):
            return "Open the address that `pipetrain dashboard` printed, with its token."
        return None


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
