"""How a llama_serve upstream tells its gateway the tokens that a request has cost so far.

The gateway marks the request with a random ticket. A whole reply then carries the counts in a
header, and a stream before each event. While nothing is being sent, the ticket can ask for them.
Counts are written as "PROMPT COMPLETION".
"""

import re
from collections.abc import Iterable, Iterator
from typing import cast
from weakref import WeakValueDictionary

import flask
from werkzeug.wsgi import ClosingIterator

from llama_serve.api.core.meter import Meter
from llama_serve.api.http.streams import JSON_LINES, SSE

TICKET_HEADER = "X-Gateway-Ticket"
COUNTS_HEADER = "X-Token-Counts"
COUNTS_ROUTE = "/gateway/counts"
COUNTS_FRAME = b": counts "
_FRAME_ENDS = {framing.mimetype: framing.end for framing in (SSE, JSON_LINES)}

_meters: WeakValueDictionary[str, Meter] = WeakValueDictionary()  # by ticket


def parse_counts(text: str) -> tuple[int, int] | None:
    found = re.fullmatch(r"(\d{1,12}) (\d{1,12})", text)
    return (int(found[1]), int(found[2])) if found else None


def note_ticket() -> None:
    ticket = flask.request.headers.get(TICKET_HEADER)
    if ticket and flask.request.blueprint != "gateway" and "meter" in flask.g:
        _meters[ticket] = flask.g.meter


def report_counts() -> flask.Response:
    """The counts of the request with this ticket. No key is needed: only its sender knows that."""
    meter = _meters.get(flask.request.headers.get(TICKET_HEADER, ""))
    return flask.Response(_format_counts(meter) if meter else "", mimetype="text/plain")


def add_counts(response: flask.Response) -> flask.Response:
    if TICKET_HEADER in flask.request.headers:
        meter = flask.g.get("meter")
        response.headers[COUNTS_HEADER] = _format_counts(meter) if meter else "0 0"
        if meter and response.is_streamed and (end := _FRAME_ENDS.get(response.mimetype or "")):
            frames = cast(Iterable[bytes], response.response)
            close = getattr(frames, "close", None)
            response.response = ClosingIterator(_with_counts(frames, meter, end), close)
    return response


def _with_counts(frames: Iterable[bytes], meter: Meter, end: bytes) -> Iterator[bytes]:
    for frame in frames:
        yield COUNTS_FRAME + _format_counts(meter).encode() + end + frame


def _format_counts(meter: Meter) -> str:
    return f"{meter.num_prompt_tokens} {meter.num_completion_tokens}"
