"""The server's settings as they are now. A reload replaces them, so read them for each request."""

import flask

from llama_serve.config.settings import Settings


def current_settings() -> Settings:
    settings: Settings = flask.current_app.extensions["settings"]
    return settings
