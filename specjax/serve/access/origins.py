"""Which web pages may use the server. Any page can make its visitor's browser send a request to loopback."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from specjax.serve.errors import ApiError
from specjax.serve.settings import ServerSettings

_ADVICE = "Name its origin in --allowed-origins."
_PREFLIGHT_SECONDS = 600


class Origins:
    def __init__(self, settings: ServerSettings) -> None:
        self._origins = settings.origins
        self._hosts = {settings.host.lower(), *(urlsplit(origin).hostname for origin in self._origins)}

    def check(self, request: web.Request) -> None:
        """A browser names the page in every POST, also in a form's, and in one to the page's own host.

        So a page that has pointed its own name at loopback, which is DNS rebinding, is left with GET. There the Host
        header gives it away. Proxies pass on foreign hosts too, so that is only held against a browser.
        """
        origin = request.headers.get("Origin")
        if origin is not None:
            if not self._allows(origin):
                raise _refusal(f"A page from {origin[:100]!r} may not use this server. {_ADVICE}")
        elif _is_browsers_read(request) and _came_by_loopback(request) and not self._knows_host(request.host):
            raise _refusal(f"A browser may not reach this server as {request.host[:100]!r}. {_ADVICE}")

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer, if a browser is asking what its page may send. It asks without the API key."""
        if request.method != "OPTIONS" or not all(
            name in request.headers for name in ("Origin", "Access-Control-Request-Method")
        ):
            return None
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Lets an allowed page read the reply, be it a stream or an error."""
        origin = request.headers.get("Origin")
        if origin is not None and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id, Request-Id"
        response.headers.add("Vary", "Origin")

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins

    def _knows_host(self, authority: str) -> bool:
        """No page can rebind an address or localhost."""
        try:
            host = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        is_local = host == "localhost" or host.endswith(".localhost")
        return "*" in self._origins or is_local or host in self._hosts or _address(host) is not None


def _is_browsers_read(request: web.Request) -> bool:
    is_browser = request.headers.get("User-Agent", "").startswith("Mozilla/") or "Referer" in request.headers
    return is_browser and request.method in ("GET", "HEAD")


def _came_by_loopback(request: web.Request) -> bool:
    address = _address(request.remote or "")
    return address is not None and address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _refusal(message: str) -> ApiError:
    return ApiError(message, status=403, code="origin_not_allowed")
