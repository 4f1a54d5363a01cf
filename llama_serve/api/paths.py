"""Paths as people type them: with or without /v1, under any prefix, with slashes to spare."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.routing import Map

MAX_ROUTE_SEGMENTS = 8


def forgiving_paths(app: WSGIApplication, routes: Map) -> WSGIApplication:
    def rewrite(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ["PATH_INFO"] = find_route(routes, environ["PATH_INFO"], environ["REQUEST_METHOD"])
        return app(environ, start_response)

    return rewrite


def find_route(routes: Map, path: str, method: str) -> str:
    """The longest ending of `path` that is a route, as it stands or else behind /v1.

    So /x/v1/completions is OpenAI's and /x/completions is llama-server's.
    """
    segments = [segment for segment in path.split("/") if segment][-MAX_ROUTE_SEGMENTS:]
    endings = ["/" + "/".join(segments[start:]) for start in range(len(segments))] or ["/"]
    candidates = [prefix + ending for ending in endings for prefix in ("", "/v1")]
    adapter = routes.bind("")
    for wanted in (method, "OPTIONS"):  # every route takes OPTIONS, so a wrong method gets its 405
        for candidate in candidates:
            if adapter.test(candidate, wanted):
                return candidate
    return endings[0]
