"""What it means for the client when an upstream does not answer with a reply."""

from llama_serve.api.gateway.events import parse_json, part
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.errors import ApiError

MAX_QUOTE_LENGTH = 500


class UpstreamError(ApiError):
    """This upstream cannot serve the request. Another may, if the client has had nothing yet."""

    def __init__(self, status: int, upstream: Upstream, what: str) -> None:
        super().__init__(status, f"The upstream {upstream} {what}")


class NoRouteError(UpstreamError):
    def __init__(self, upstream: Upstream, route: str) -> None:
        advice = "check its URL, or if it speaks only OpenAI's API, set the client to use that"
        super().__init__(501, upstream, f"has no route {route}; {advice}")


def refusal(upstream: Upstream, route: str, status: int, body: bytes) -> ApiError | None:
    """None for an error that is the client's own, in its dialect, and is passed on as it is."""
    said = message_of(body)
    answered = f"answered with status {status}" + (said and f": {said}")
    if status in (401, 402, 403, 407):  # Its words are left out, as they may repeat the key.
        what = f"refused the gateway's key with status {status}; check upstream_api_key"
        return UpstreamError(502, upstream, what)
    if status < 400:
        return UpstreamError(
            502, upstream, f"{answered}; check its URL, as no redirect is followed"
        )
    if status == 404 and "model" in said.lower():
        if not upstream.model_name:
            return UpstreamError(404, upstream, answered)
        what = f"has no model {upstream.model_name}; set `model` to its name there ({said})"
        return UpstreamError(502, upstream, what)
    if status in (404, 405):
        return NoRouteError(upstream, route)
    if status in (429, 500, 502, 503, 504):
        return UpstreamError(status, upstream, answered)
    if not isinstance(parse_json(body), dict):
        return ApiError(status, f"The upstream {upstream} {answered}")
    return None


def message_of(body: bytes) -> str:
    """The words of an error, wherever servers put them."""
    if not isinstance(reply := parse_json(body), dict):
        return ""
    places = part(reply, "error").get("message"), *map(reply.get, ("error", "message", "detail"))
    return next((place for place in places if isinstance(place, str)), "")[:MAX_QUOTE_LENGTH]
