"""Tells `text/` whom a request's thread works for, so that owners share what it has fairly."""

import flask

from llama_serve.api.core.meter import current_meter
from llama_serve.api.http.errors import ClientGoneError
from llama_serve.api.http.waitress import current_client
from llama_serve.text.fair_share import Requester, requester


def name_requester() -> None:
    """Run before each view, after the check that gives the request its meter."""
    if "meter" not in flask.g:
        return
    meter, client = current_meter(), current_client()

    def check() -> None:
        if client.is_gone():
            raise ClientGoneError
        meter.check()

    requester.set(Requester(meter.caller.owner, check))


def forget_requester(_error: BaseException | None) -> None:
    requester.set(Requester())
