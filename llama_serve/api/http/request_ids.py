"""The id of each request, which its reply, its line in the log and /admin/requests all show."""

import secrets

import flask

HEADER = "X-Request-Id"
ID_BYTES = 6  # short enough to type
MAX_CLIENT_ID_LENGTH = 128


def current_request_id() -> str:
    """The server's id for the request. A client cannot choose it, so it cannot pose as another."""
    if "request_id" not in flask.g:
        flask.g.request_id = secrets.token_hex(ID_BYTES)
    request_id: str = flask.g.request_id
    return request_id


def current_client_id() -> str:
    """The id that the client sent, cut short, or ""."""
    return flask.request.headers.get(HEADER, "")[:MAX_CLIENT_ID_LENGTH]


def add_header(response: flask.Response) -> flask.Response:
    response.headers[HEADER] = current_request_id()
    return response
