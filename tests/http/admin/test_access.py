"""Who may manage the server or read its metrics, and whose share a request uses."""

import hashlib

import flask
import msgspec
import pytest

from llama_serve.accounts.database import DatabaseError
from llama_serve.accounts.ledger import Ledger
from llama_serve.api.app import ApiServer
from llama_serve.api.core.meter import current_meter
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings

KEYS = {"admin_key": ("admin",), "api_key": ("other", "user"), "metrics_key": ("monitor",)}


class Site:
    """The application in this process, with a route for admins and one that shows the meter."""

    def __init__(self, **settings):
        self.api, self.num_managed = ApiServer(Settings(quiet=True, **settings)), 0
        self.api.is_loading = False

        @self.api.app.post("/manage")
        @for_admins
        def manage():
            self.num_managed += 1
            return flask.Response()

        @self.api.app.route("/use", methods=["GET", "POST"])
        def use():
            self.meter = current_meter()
            return flask.Response()

    def send(self, path, key=None, method="GET", peer="127.0.0.1", headers=()):
        headers = dict(headers) | ({"X-Api-Key": key} if key else {})
        return self.api.app.test_client().open(
            path, method=method, headers=headers, environ_base={"REMOTE_ADDR": peer}, buffered=True
        )

    def manage(self, key=None, **request):
        before, status = self.num_managed, self.send("/manage", key, "POST", **request).status_code
        assert self.num_managed - before == (status == 200)
        return status

    def meter_for(self, key=None, **request):
        assert self.send("/use", key, **request).status_code == 200
        return self.meter

    def reload(self, **changes):
        self.api.app.extensions["settings"] = msgspec.structs.replace(self.api.settings, **changes)


@pytest.mark.parametrize(
    ("key", "manage", "use", "metrics"),
    [
        (None, 401, 401, 401),
        ("wrong", 401, 401, 401),
        ("user", 403, 200, 200),
        ("monitor", 403, 403, 200),
        ("admin", 200, 200, 200),
    ],
)
def test_each_key_opens_its_own_routes(key, manage, use, metrics):
    site = Site(**KEYS)
    assert site.manage(key) == site.send("/admin/requests", key).status_code == manage
    assert {site.send(path, key).status_code for path in ("/use", "/page/status")} == {use}
    assert {site.send(path, key).status_code for path in ("/metrics", "/v1/metrics")} == {metrics}


@pytest.mark.parametrize(
    ("settings", "key", "headers", "status"),
    [
        ({}, None, {}, 200),
        ({}, "any", {}, 200),
        ({}, None, {"X-Forwarded-For": "127.0.0.1"}, 401),
        ({}, None, {"Forwarded": "for=192.0.2.1"}, 401),
        ({}, None, {"Origin": "https://site.example"}, 403),
        ({"host": "0.0.0.0"}, None, {}, 401),
        ({"api_key": ("user",)}, None, {}, 401),
        ({"api_key": ("user",)}, "user", {}, 403),
        ({"metrics_key": ("monitor",)}, None, {}, 401),
        ({"admin_key": ("admin",)}, None, {}, 401),
        ({"admin_key": ("admin",), "host": "0.0.0.0"}, "admin", {"Forwarded": "for=_a"}, 200),
    ],
    ids=str,
)
def test_management_is_open_only_on_loopback_with_no_keys(settings, key, headers, status):
    assert Site(**settings).manage(key, headers=headers) == status


def test_an_admin_key_alone_leaves_the_models_open():
    site = Site(admin_key=("admin",))
    names = [site.meter_for(key).caller.name for key in (None, "placeholder", "admin")]
    assert names == ["", "", "admin_key#1"]


def test_management_needs_neither_a_place_in_the_queue_nor_the_database(tmp_path, monkeypatch):
    def fail(*_):
        raise DatabaseError("disk I/O error")

    def refuse(_):
        raise ApiError(503, "overloaded")

    site = Site(database=f"sqlite:///{tmp_path}/team.db", **KEYS)
    monkeypatch.setattr(site.api.admission, "acquire", refuse)
    monkeypatch.setattr(Ledger, "identify", fail)
    assert site.send("/use", "admin", "POST").status_code == 503
    assert site.send("/use", "personal").status_code == 503
    assert site.manage("admin") == 200


def test_a_draining_server_can_be_watched_but_not_changed():
    site = Site()
    site.api.is_closing = True
    assert (site.send("/admin/requests").status_code, site.manage()) == (200, 503)


def test_a_key_is_one_owner_whose_name_and_id_reveal_nothing_of_it():
    site = Site(**KEYS)
    caller = site.meter_for("user").caller
    behind_gateway = {"X-Cache-Salt": "a", "X-Forwarded-For": "192.0.2.1"}
    assert caller.name == "api_key#2"
    assert site.meter_for("user", headers=behind_gateway).caller == caller
    others = site.meter_for("other").caller.owner, Site(**KEYS).meter_for("user").caller.owner
    assert caller.owner not in (*others, hashlib.sha256(b"user").hexdigest())


@pytest.mark.parametrize(
    ("peer", "forwarded_for", "owner"),
    [
        ("192.0.2.1", "", "192.0.2.1"),
        ("192.0.2.1", "192.0.2.2", "192.0.2.1"),
        ("127.0.0.1", "192.0.2.3, 192.0.2.2", "192.0.2.2"),
        ("::ffff:127.0.0.1", "2001:DB8::1%any text", "2001:db8::1"),
        ("::1", "192.0.2.2, unknown", "::1"),
    ],
)
def test_without_keys_the_owner_is_the_address(peer, forwarded_for, owner):
    meter = Site().meter_for(peer=peer, headers={"X-Forwarded-For": forwarded_for})
    assert meter.caller.owner == owner


def test_new_settings_apply_to_the_next_request_and_keep_the_salts(caplog):
    caplog.set_level("INFO", "llama_serve")
    site, page = Site(**KEYS), {"Origin": "https://chat.example"}
    before = site.meter_for("user")
    assert site.send("/use", "user", headers=page).status_code == 403
    assert not caplog.records

    site.reload(api_key=("user", "new"), admin_key=("boss",), request_timeout=7, quiet=False)
    after = site.meter_for("user")
    assert (after.cache_salt, after.caller.owner) == (before.cache_salt, before.caller.owner)
    assert after.timeout_s == 7
    assert len(caplog.records) == 1
    assert [site.send("/use", key).status_code for key in ("other", "new")] == [401, 200]
    assert (site.manage("admin"), site.manage("boss")) == (401, 200)

    site.reload(share_cache=True, cors_origins=(page["Origin"],), allowed_hosts=("llm.example",))
    assert site.meter_for("user").cache_salt == site.meter_for("new").cache_salt
    exposed = site.send("/use", "user", headers=page).headers["Access-Control-Expose-Headers"]
    assert "X-Request-Id" in exposed
    hosts = ({"Host": "llm.example"}, {"Host": "other.example"})
    assert [site.send("/use", "user", headers=host).status_code for host in hosts] == [200, 403]
