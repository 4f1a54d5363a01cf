"""Paths as people type them, and which web pages may call them."""

import anthropic
import ollama
import openai
import pytest

from llama_serve.api.app import ApiServer
from llama_serve.api.http.routing import find_route
from llama_serve.config.settings import Settings
from tests.support.scripted_server import MESSAGES

URL_MAP = ApiServer(Settings()).app.url_map
RULES = [rule for rule in URL_MAP.iter_rules() if not rule.arguments and rule.rule != "/"]
ORIGIN = "https://chat.example"


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_every_route_is_found_however_it_is_typed(rule):
    def endpoint(path, method):
        return URL_MAP.bind("").match(find_route(URL_MAP, path, method), method)[0]

    path, bare = rule.rule, rule.rule.removeprefix("/v1")
    spellings = [path, f"{path}/", path.replace("/", "//"), f"/proxy/llm{path}"]
    if bare not in ("/completions", "/embeddings", "/metrics"):  # /v1 decides between two routes
        spellings += [prefix + bare for prefix in ("", "/v1", "/v1/v1", "/openai/v1")]
    for method in rule.methods - {"OPTIONS"}:
        assert {endpoint(spelling, method) for spelling in spellings} == {rule.endpoint}


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/completions/", None),
        ("/llama/completions", None),
        ("/v1/completion", None),
        ("/v1/v1/completions", "text_completion"),
        ("//openai//v1//completions//", "text_completion"),
        ("/chat/completions", "chat.completion"),
        ("/v1/models/smol/v1/chat/completions?api-version=1", "chat.completion"),
    ],
)
def test_the_path_chooses_the_dialect_with_no_redirect(server, path, kind):
    response = server.http.post(server.url + path, json={"prompt": "Hi", "messages": MESSAGES})
    assert (response.status_code, response.json().get("object")) == (200, kind)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's view of this route
@pytest.mark.parametrize("headers", [{}, {"User-Agent": "an-app/1.0"}])
def test_openais_client_needs_no_v1(server, headers):
    with openai.OpenAI(base_url=server.url, api_key="none", default_headers=headers) as client:
        [choice] = client.completions.create(model="any", prompt="Hi").choices
    assert choice.text == "The quick brown fox"


def test_openais_name_alone_chooses_its_completions(server):
    headers = {"User-Agent": "OpenAI/JS 4.0.0"}
    response = server.http.post("/completions", json={"prompt": "Hi"}, headers=headers)
    assert "choices" in response.json()


def test_a_missing_route_is_worded_in_its_dialect(server):
    with pytest.raises(ollama.ResponseError) as missing:
        ollama.Client(server.url, trust_env=False).pull("any")
    assert (missing.value.status_code, missing.value.error) == (404, "Not Found")
    assert server.http.get("/llm/api/chat").json() == {"error": "Method Not Allowed"}
    for path, status, kind in [
        ("/api/v1/messages/batches", 404, "not_found_error"),
        ("/v1/messages", 405, "invalid_request_error"),
    ]:
        response = server.http.get(path)
        error = anthropic.types.ErrorResponse.model_validate(response.json()).error
        assert (response.status_code, error.type) == (status, kind)
    assert "param" in server.http.get("/v1/responses/resp_1").json()["error"]
    assert server.http.get("/api/v1/nothing").json()["error"]["code"] == 404


def test_the_root_is_a_heartbeat(server):
    assert server.http.head("/").status_code == 200
    response = server.http.get("/")
    assert response.status_code == 200
    assert "<title>llama_serve</title>" in response.text


def test_what_is_no_route_is_still_an_error(server):
    for path in ("/v1/nothing", "/health/x", "/xhealth", "/%ff", "/a" * 20_000):
        assert server.http.get(path).status_code == 404
    assert server.http.get("/openai/v1/completions/").status_code == 405


def test_a_prefix_does_not_get_round_the_key(new_server):
    server = new_server(api_key=("one",)).start()
    for path in ("/health/props", "/v1/health/../props", "/props/"):
        assert server.http.get(path).status_code == 401
    assert server.http.get("/llm/v1/health/").status_code == 200


def test_only_listed_origins_are_allowed(new_server):
    server = new_server(api_key=("one",), cors_origins=(f"{ORIGIN}/",)).start()
    asking = {"Origin": ORIGIN, "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = server.http.options("/openai/v1/chat/completions", headers=asking)
    assert preflight.status_code == 200
    assert preflight.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]

    for key, status in [("one", 200), ("two", 401)]:  # a page must be able to read errors too
        headers = {"Origin": ORIGIN, "X-Api-Key": key}
        body = {"prompt": "Hi", "stream": True}
        response = server.http.post("/completion", json=body, headers=headers)
        assert (response.status_code, response.headers["Vary"]) == (status, "Origin")
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN

    for origin in (f"{ORIGIN}.test", "null"):
        response = server.http.options("/completion", headers={"Origin": origin})
        assert not any(name.startswith("access-control") for name in response.headers)


def test_a_star_allows_any_origin(new_server):
    response = new_server(cors_origins=("*",)).http.get("/health", headers={"Origin": ORIGIN})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (503, ORIGIN)
