"""The web page's static files, and the security headers that confine a browser to them."""

from pathlib import Path

import flask
from werkzeug.exceptions import NotFound

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# A request can only choose among these files, and so can never name a path.
_FILES = {
    path.name: path
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _TYPES
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the icon and the user's own images. Such a URL fetches nothing.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser refuses to parse a string as HTML.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would look its host up, unclicked
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


def file(name: str = "index.html") -> flask.Response:
    if not (path := _FILES.get(name)):
        raise NotFound
    response = flask.Response(path.read_bytes(), headers=_HEADERS, mimetype=_TYPES[path.suffix])
    response.add_etag()
    response.make_conditional(flask.request)
    return response
