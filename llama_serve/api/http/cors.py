"""Which web pages may call the server. Any page can make its visitor's browser try."""

import ipaddress
import re
import socket
from functools import cache
from urllib.parse import urlsplit

import flask

from llama_serve.api.http import request_ids
from llama_serve.api.http.addresses import parse_address
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.settings import current_settings
from llama_serve.api.http.wildcards import matches

MAX_QUOTE_LENGTH = 256

# Editors and desktop apps, which Ollama lets in too. No web page can have such an origin.
_APPS = (
    *("app://*", "file://*", "vscode-file://*", "vscode-webview://*"),
    *("tauri://*", "http://tauri.localhost", "https://tauri.localhost"),
)
# The browser lets an extension read replies if its user allows that, so it needs no CORS headers.
_EXTENSIONS = ("chrome-extension://*", "moz-extension://*", "safari-web-extension://*")
# Nobody can register these names. Docker's host.docker.internal is among them.
_PRIVATE_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")


def check_origin() -> None:
    """Raise 403 for a foreign page. CORS alone would only hide the reply from the page."""
    request = flask.request
    name = _name_in(request.headers.get("Host", ""))
    if name and not _is_known_host(name):
        raise ApiError(
            403,
            f"The host name {name[:MAX_QUOTE_LENGTH]} is not known as this server's; if it "
            "is, add it to --allowed_hosts",
        )
    origin = request.origin
    if origin and not (_is_own(origin) or _is_allowed(origin) or matches(origin, _EXTENSIONS)):
        raise ApiError(
            403,
            f"Pages from {origin[:MAX_QUOTE_LENGTH]} may not call this server; to let them, "
            "add that origin to --cors_origins",
        )


def add_cors_headers(response: flask.Response) -> flask.Response:
    request, headers = flask.request, response.headers
    response.vary.add("Origin")
    if request.origin and _is_allowed(request.origin):
        headers["Access-Control-Allow-Origin"] = request.origin
        headers["Access-Control-Expose-Headers"] = f"Retry-After, {request_ids.HEADER}"
        if request.method == "OPTIONS":
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            # A "*" here would not cover Authorization.
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            headers["Access-Control-Allow-Headers"] = asked
    return response


def _is_known_host(name: str) -> bool:
    """Stop DNS rebinding: a site that points its name at this machine passes for our origin."""
    settings = current_settings()
    # By default, check Host only on a keyless loopback server. A key stops a rebinding page
    # anyway, and the host names of a server on a network are not known.
    is_unguarded = not settings.needs_key and is_loopback(settings.host)
    if not (is_unguarded or settings.allowed_hosts) or parse_address(name):
        return True
    advertised = urlsplit(settings.advertise_url or "").netloc
    hosts = (socket.gethostname(), settings.host, advertised, *settings.allowed_hosts)
    return matches(name, [*_PRIVATE_NAMES, *map(_name_in, hosts)])


def _is_allowed(origin: str) -> bool:
    listed = (pattern.rstrip("/") for pattern in current_settings().cors_origins)
    return matches(origin, [*_APPS, *listed])


def _is_own(origin: str) -> bool:
    """Whether `origin` is this server, perhaps behind a proxy. No page can forge these headers."""
    headers = flask.request.headers
    if relation := headers.get("Sec-Fetch-Site"):  # sent only over https, and to localhost
        return relation == "same-origin"
    hosts = headers.get("Host", ""), headers.get("X-Forwarded-Host", "").partition(",")[0]
    schemes = "http", "https"
    return origin.lower() in {f"{scheme}://{host.lower()}" for scheme in schemes for host in hosts}


def _name_in(host: str) -> str:
    return re.sub(r":\d*$", "", host).removesuffix(".").strip("[]")


@cache
def is_loopback(host: str) -> bool:
    """Whether --host names a loopback address. The server resolves the name once, at its start."""
    address = socket.getaddrinfo(host.strip("[]"), None)[0][4][0]
    return ipaddress.ip_address(address).is_loopback
