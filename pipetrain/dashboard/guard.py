"""Decides which requests the dashboard answers: its own page's, and none from another site."""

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


class Guard:
    """With a `token` any address may be used, and without one only this machine's own names."""

    def __init__(self, token: str | None, host: str, port: int) -> None:
        self._token, self._names = token, (*_LOOPBACK_NAMES, host)
        self._cookie = f"pipetrain-{port}"  # A browser sends a cookie to every port of its host.

    async def __call__(
        self, request: Request, answer: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if problem := self._refusal(request):
            response: Response = PlainTextResponse(problem, 403)
        elif self._token and "token" in request.query_params and request.url.path == "/":
            # So that the token stays out of the address bar, and of links that are passed on.
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
        else:
            response = await answer(request)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _refusal(self, request: Request) -> str | None:
        headers, host = request.headers, request.headers.get("host", "")
        # A link from another site may open the page, which that site cannot read.
        is_page = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
        is_own = headers.get("sec-fetch-site", "none") in ("none", "same-origin") or is_page
        if not is_own or headers.get("origin", f"//{host}").partition("//")[2] != host:
            return "The dashboard answers no other site."
        if self._token is None:
            # Another site can have its own name point at this machine.
            return None if _name_of(host) in self._names else "Open the dashboard as localhost."
        given = request.query_params.get("token") or request.cookies.get(self._cookie, "")
        if not secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            return "Open the address that `pipetrain dashboard` printed, with its token."
        return None


def _name_of(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
