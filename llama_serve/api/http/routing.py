"""Lenient paths: a route is found with or without /v1, under any prefix, and with extra slashes."""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.routing import Map

MAX_ROUTE_SEGMENTS = 8
NAME_IN_PATH = "llama_serve.model"  # in the WSGI environment

# OpenAI's older API names the model in the path. Docker's /engines/llama.cpp/v1 is only a prefix.
_ENGINE = re.compile(r"/engines((?:/(?!v1/)[^/]+)+?)((?:/chat)?/completions|/embeddings)$")


def forgiving_paths(app: WSGIApplication, routes: Map) -> WSGIApplication:
    def rewrite(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path, method = environ["PATH_INFO"], environ["REQUEST_METHOD"]
        if engine := _ENGINE.search("/" + "/".join(_last_segments(path))):
            # WSGI presents a path's bytes as Latin-1.
            environ[NAME_IN_PATH] = engine[1][1:].encode("latin-1").decode(errors="replace")
            path = f"/v1{engine[2]}"
        environ["PATH_INFO"] = find_route(routes, path, method, _is_openai_sdk(environ))
        return app(environ, start_response)

    return rewrite


def _last_segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment][-MAX_ROUTE_SEGMENTS:]


def _is_openai_sdk(environ: WSGIEnvironment) -> bool:
    """Whether OpenAI's SDK is calling. Its X-Stainless headers outlast a changed User-Agent."""
    is_named = "OpenAI/" in environ.get("HTTP_USER_AGENT", "")
    return is_named or any(key.startswith("HTTP_X_STAINLESS_") for key in environ)


def find_route(routes: Map, path: str, method: str, prefers_v1: bool = False) -> str:
    """The longest ending of `path` that is a route, as it stands or else behind /v1.

    So /x/v1/completions is OpenAI's and /x/completions is llama-server's, unless `prefers_v1`.
    """
    segments = _last_segments(path)
    endings = ["/" + "/".join(segments[start:]) for start in range(len(segments))] or ["/"]
    prefixes = ("/v1", "") if prefers_v1 else ("", "/v1")
    candidates = [prefix + ending for ending in endings for prefix in prefixes]
    adapter = routes.bind("")
    for wanted in (method, "OPTIONS"):  # every route takes OPTIONS, so a wrong method gets its 405
        for candidate in candidates:
            if adapter.test(candidate, wanted):
                return candidate
    return endings[0]
