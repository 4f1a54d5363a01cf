"""Servers that register with a gateway by themselves."""

import pytest

from llama_serve.api.gateway.http_client import Peer
from llama_serve.errors import FatalError
from tests.http.api.dialects import say
from tests.http.gateway.servers import WORDS, Call, Foreign
from tests.support.scripted_server import text_of
from tests.support.waiting import wait_until

SECRET = "sesame"


def register(gateway, url, *models, secret=SECRET, **fields):
    body = {"url": url, "port": 1, "models": models, "lease_s": 60} | fields
    headers = {"Authorization": f"Bearer {secret}"}
    return gateway.http.post("/gateway/register", json=body, headers=headers)


def names(client):
    return [model["id"] for model in client.get("/v1/models").json()["data"]]


def test_a_member_joins_with_its_key_and_again_after_the_gateway_restarts(new_node):
    gateway = new_node(registration_secret=SECRET)
    member = new_node(
        register=gateway.url,
        registration_secret=SECRET,
        api_key=("private",),
        aliases=("gpt-*",),
        role="infill",
    )
    assert gateway.ready().post("/completion").status_code == 503
    say(member.start(), "Hello")
    wait_until(lambda: names(gateway.http) == ["smol"])
    assert text_of(gateway.post("/completion", model="gpt-4o")) == "Hello"
    shown = gateway.http.post("/api/show", json={"model": "smol"}).json()
    assert "insert" in shown["capabilities"] and shown["parameters"] == "num_ctx 256"
    headers = {"Authorization": f"Bearer {SECRET}"}
    assert (
        member.http.post("/completion", json={"prompt": "Hi"}, headers=headers).status_code == 401
    )

    gateway.stop()
    member.await_log("does not answer, still trying")
    reborn = new_node(registration_secret=SECRET, at_port=gateway.port).ready()
    wait_until(lambda: names(reborn.http) == ["smol"])
    assert text_of(reborn.post("/completion")) == "Hello"


def test_a_member_says_what_is_wrong(gateway, new_node, nowhere):
    joining = {"register": gateway.url, "upstreams": (nowhere,), "alias": "lost"}
    stranger = new_node(**joining, registration_secret="wrong")
    hidden = new_node(**joining, registration_secret=SECRET, advertise_url=nowhere)
    stranger.await_log("answers 401, still trying: Wrong registration secret")
    hidden.await_log(
        f"cannot reach this server at {nowhere} (Connection refused); "
        "--host 127.0.0.1 serves only this machine"
    )


def test_a_member_is_dropped_when_its_heartbeats_stop(gateway, person, foreign, other):
    register(gateway, foreign.url, {"name": "shared"})
    register(gateway, other.url, {"name": "shared"}, {"name": "brief"})
    assert person.chat("brief").status_code == 200
    register(gateway, other.url, {"name": "shared"}, {"name": "brief"}, lease_s=0.1)
    wait_until(lambda: "brief" not in names(person))
    other.calls.clear()
    assert [person.chat("shared").status_code for _ in range(4)] == [200] * 4
    assert not other.calls
    assert person.chat("brief").status_code == 503

    register(gateway, other.url, {"name": "brief"})
    assert person.chat("brief").status_code == 200


def test_a_request_leaves_a_frozen_server_for_one_that_is_up(gateway, person, other):
    def freeze(call):
        frozen.probe = Call.fall_silent
        register(gateway, other.url, {"name": "moving"})
        call.fall_silent()

    with Foreign() as frozen:
        frozen.answer = freeze
        register(gateway, frozen.url, {"name": "moving"})
        assert text_of(person.chat("moving", stream=True)) == "".join(WORDS)
    assert len(frozen.calls) == len(other.calls) == 1
    assert person.charged() == (11, 5)


def test_a_member_that_restarts_is_reached_with_its_new_key(gateway, person, foreign):
    for key in ("old", "new"):
        register(gateway, foreign.url, {"name": "keyed"}, api_key=key)
    for _ in range(2):
        person.chat("keyed")
    assert [call.headers["Authorization"] for call in foreign.calls] == ["Bearer new"] * 2


def test_a_member_cannot_take_a_local_models_names(new_node, foreign):
    gateway = new_node(registration_secret=SECRET, model="weights", aliases=("gpt-4o",)).start()
    say(gateway, "Mine")
    taken = ["smol", "SMOL:latest", "gpt-4o", "weights"]
    offers = [*({"name": name} for name in taken), {"name": "guest", "aliases": [*taken, "*"]}]
    refusals = register(gateway, foreign.url, *offers).json()["refusals"]
    assert [refusal.rpartition(": ")[0] for refusal in refusals] == taken
    assert names(gateway.http) == ["smol", "guest"]
    assert [text_of(gateway.post("/completion", model=name)) for name in taken] == ["Mine"] * 4
    assert not foreign.calls


def test_a_member_cannot_take_a_configured_remote_models_other_names(
    gateway, person, foreign, other
):
    taken = ["gpt-4o", "their/name", "tuned:latest"]
    guest = {"name": "guest", "aliases": [*taken, "claude-x", "visitor"]}
    offers = [*({"name": name} for name in taken), guest]
    refusals = register(gateway, other.url, *offers).json()["refusals"]
    assert [refusal.rpartition(": ")[0] for refusal in refusals] == taken
    served = [person.chat(name).json()["model"] for name in [*taken, "claude-x", "visitor"]]
    assert served == ["tuned"] * 4 + ["guest"]


def test_a_member_cannot_change_a_models_role(gateway, foreign):
    (refusal,) = register(gateway, foreign.url, {"name": "embed"}).json()["refusals"]
    assert "has the role embedding" in refusal


def test_only_the_secret_can_name_a_url(gateway, person, ours, foreign):
    for secret in ("wrong", SECRET[:-1], person.key):
        assert register(gateway, foreign.url, {"name": "x"}, secret=secret).status_code == 401
    assert register(ours, foreign.url, {"name": "x"}, secret="None").status_code == 404
    assert "x" not in names(person)


@pytest.mark.parametrize(
    "fields", [{"url": "ftp://127.0.0.1"}, {"port": 0}, {"api_key": "a\n"}, {"models": [{}]}]
)
def test_a_bad_heartbeat_is_400(gateway, foreign, fields):
    body = {"url": foreign.url, "port": 1, "models": []} | fields
    headers = {"Authorization": f"Bearer {SECRET}"}
    response = gateway.http.post("/gateway/register", json=body, headers=headers)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


def test_a_loop_is_refused(gateway, person):
    register(gateway, gateway.url, {"name": "loop"}, api_key=person.key)
    response = person.chat("loop")
    assert response.status_code == 508 and "lead back" in response.text


@pytest.mark.parametrize(
    "rest", ["a:99999", "[a", ":80", "me:pw@a", "me:pw@a:99999", "me:pw/x@a", "me:pw@", "a?key=pw"]
)
def test_a_bad_url_is_named_at_the_start(rest):
    with pytest.raises(FatalError, match="bad URL") as caught:
        Peer(f"http://{rest}")
    assert "pw" not in str(caught.value)
