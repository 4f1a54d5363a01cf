"""A reply's Markdown as a tree of elements. It uses no model, and costs a key nothing."""

import flask
import msgspec

from llama_serve.api.http.body import JSON_TYPE, read_body, validate
from llama_serve.api.http.errors import OwnError
from llama_serve.config.limits import check_limit
from llama_serve.text.markdown.renderer import Renderer

MAX_CHARS = 200_000

_renderer = Renderer()


class _MarkdownRequest(msgspec.Struct):
    text: str


def markdown() -> flask.Response:
    text = validate(read_body(), _MarkdownRequest).text
    check_limit("text", len(text), "characters", MAX_CHARS)
    if (blocks := _renderer.render(text)) is None:
        raise OwnError(500, "The process that renders Markdown has ended")
    return flask.Response(b'{"blocks":%b}' % blocks.rstrip(), content_type=JSON_TYPE)
