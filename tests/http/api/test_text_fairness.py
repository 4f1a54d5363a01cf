"""One key's long work on text does not hold up another key's request, on any route.

The server runs in this process, so that a test can hold key A's work at a chosen point.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from types import SimpleNamespace

import flask
import msgspec
import pytest

from llama_serve.api.app import ApiServer
from llama_serve.api.core import chat
from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import Vocabulary
from llama_serve.text import fair_share
from llama_serve.text.chat.jinja import JinjaTemplate
from llama_serve.text.grammar import validate
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers import base
from llama_serve.text.tokenizers.pairs import EncoderText
from tests.support.scripted_server import LIMITS
from tests.support.text_folders import smollm_folder
from tests.support.waiting import PATIENCE_S, wait_until

LONG, HUGE = "word " * 12_000, "word " * 120_000
TOKENIZED = (200, 400, 418)  # The request was answered, overflowed, or has reached the engine.


def says(text, num_messages=1):
    return {"messages": [{"role": "user", "content": text}] * num_messages}


BODIES = {
    "/completion": lambda text: {"prompt": text},
    "/v1/completions": lambda text: {"prompt": [[1, text]]},
    "/infill": lambda text: {"input_prefix": text, "input_suffix": ""},
    "/tokenize": lambda text: {"content": text},
    "/v1/chat/completions": says,
    "/v1/messages/count_tokens": says,
    "/v1/responses/input_tokens": lambda text: {"input": text},
    "/api/generate": lambda text: {"prompt": text},
    "/v1/embeddings": lambda text: {"input": text},
    "/rerank": lambda text: {"query": text, "documents": ["a"]},
}


class NoEngine:
    failure = ""

    def __getattr__(self, name):
        raise ApiError(418, "The request has reached the engine")


@pytest.fixture(scope="module")
def app():
    api = ApiServer(Settings(quiet=True, api_key=("A", "B")))
    limits = msgspec.structs.replace(LIMITS, embedding_size=4)
    parts = {"folder": "", "limits": limits, "link": NoEngine()}
    settings = Settings(role="infill")
    text = read_model_text(smollm_folder())
    text = replace(text, prompts=text.prompts.with_settings(settings))
    models = [ServedModel(name="chat", role="chat", text=text, settings=settings, **parts)]
    encoder = EncoderText(Vocabulary((smollm_folder() / "tokenizer.json").read_text()))
    for role in ("embedding", "rerank"):
        model = EncoderModel(name=role, role=role, encoder=encoder, settings=Settings(), **parts)
        models.append(model)
    api.take_models(None, models)
    api.is_loading = False
    return api.app


def post(app, key, route, body):
    with app.test_client().post(route, json=body, headers={"X-Api-Key": key}) as response:
        return response.status_code


@pytest.fixture
def flood(app, monkeypatch):
    """Has key A send requests, which each stop at a function or queue before it. Then they fail."""
    is_over, held, queued = threading.Event(), [], {}
    monkeypatch.setattr(fair_share, "POLL_S", 0.005)

    def is_from_a():
        return flask.has_request_context() and flask.request.headers["X-Api-Key"] == "A"

    def check(meter):
        if is_from_a():
            queued[threading.current_thread()] = meter
        real_check(meter)

    real_check = Meter.check
    monkeypatch.setattr(Meter, "check", check)

    def start(holder, name, route, bodies):
        def stop_a(*arguments):
            if not is_from_a():
                return real(*arguments)
            held.append(threading.current_thread())
            is_over.wait(PATIENCE_S)
            raise ApiError(400, "It is over")

        real = getattr(holder, name)
        monkeypatch.setattr(holder, name, stop_a)
        results = [threads.submit(post, app, "A", route, body) for body in bodies]
        wait_until(lambda: held and len({*held, *queued}) == len(bodies))
        return SimpleNamespace(results=results, held=held, queued=queued)

    with ThreadPoolExecutor(8) as threads:
        yield start
        is_over.set()


@pytest.mark.parametrize("route", BODIES)
def test_a_long_text_does_not_wait_for_huge_ones_which_go_one_at_a_time(app, flood, route):
    load = flood(base, "catching_panics", route, [BODIES[route](HUGE)] * 3)
    assert post(app, "B", route, BODIES[route](LONG)) in TOKENIZED
    assert len(load.held) == 1 and not any(result.done() for result in load.results)


def test_an_owners_texts_of_middling_size_use_only_two_cores(app, flood):
    body = {"content": LONG[:40_000]}
    load = flood(base, "catching_panics", "/tokenize", [body] * 4)
    assert post(app, "B", "/tokenize", body) == 200
    assert len(load.held) == 2 and not any(result.done() for result in load.results)


@pytest.mark.parametrize(
    ("holder", "name", "route", "body"),
    [
        (chat, "normalize", "/v1/messages/count_tokens", says("Hi", 300)),
        (JinjaTemplate, "render", "/v1/messages/count_tokens", says("Hi", 300)),
        (EncoderText, "encode", "/v1/embeddings", {"input": ["Hi"] * 300}),
        (EncoderText, "encode", "/rerank", {"query": "a", "documents": ["Hi"] * 300}),
    ],
)
def test_an_owners_long_work_in_python_uses_one_thread(app, flood, holder, name, route, body):
    load = flood(holder, name, route, [body] * 3)
    assert post(app, "B", route, body) in TOKENIZED
    assert len(load.held) == 1 and not any(result.done() for result in load.results)


def test_slow_grammars_leave_a_checker_for_another_key(app, flood):
    bodies = [{"prompt": "Hi", "json_schema": {"const": f"flood {n}"}} for n in range(6)]
    load = flood(validate._Checker, "check", "/completion", bodies[1:])
    assert post(app, "B", "/completion", bodies[0]) == 418
    assert len(load.held) == 2 and not any(result.done() for result in load.results)


def test_a_request_can_be_cancelled_while_it_queues(flood):
    load = flood(base, "catching_panics", "/tokenize", [{"content": LONG}] * 2)
    (meter,) = load.queued.values()
    meter.cancel(ApiError(409, "Cancelled"))
    assert next(as_completed(load.results)).result() == 409
