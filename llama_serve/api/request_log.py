"""One line for each request, when it ends."""

import flask

from llama_serve.settings import Settings


def attach(app: flask.Flask, settings: Settings) -> None:
    """Call it before any other hook is registered."""
