"""Every route, reply field and metric of a release is still there, and its keys still work.

Additions pass. record.py made the recordings; never edit one to pass a test.
"""

import json
from types import SimpleNamespace

import pytest

from tests.released import servers, shapes
from tests.released.command_line import shell
from tests.released.recordings import RELEASES, copy_database, json_lines, load
from tests.support.waiting import PATIENCE_S

REPLIES = {release: load(release, "replies") for release in RELEASES}
each_release = pytest.mark.parametrize("site", RELEASES, indirect=True)


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    """Today's servers, of which the lone one runs on a copy of the release's database."""
    folder = tmp_path_factory.mktemp("site")
    copy_database(request.param, folder / "old.db")
    with (
        shell() as run,
        servers.peer() as peer,
        servers.lone(folder, peer) as lone,
        servers.team(folder, peer, run) as team,
    ):
        yield SimpleNamespace(
            release=request.param,
            folder=folder,
            run=run,
            peer=peer,
            lone=lone.wait_ready(),
            team=team.wait_ready(),
        )


def test_there_is_a_recording_of_the_first_release():
    """Without one, every other test of this folder would be skipped."""
    assert "496bf6c" in RELEASES


@each_release
def test_every_reply_has_what_it_had(site):
    lost = {}
    for name, case in REPLIES[site.release].items():
        for route in (case["request"]["route"], *case["also"]):
            facts = servers.replay(site.team, site.peer, case["request"] | {"route": route})
            if missing := shapes.missing(case["reply"], facts):
                lost[f"{name} (as {route})"] = missing
    assert not lost, json.dumps(lost, indent=1)


@each_release
@pytest.mark.parametrize("server", ["team", "lone"])
def test_every_metric_has_its_type_and_labels(site, server):
    """A series has a `model` label where there are several models, and none for a lone one."""
    recorded = load(site.release, "metrics")[server]
    assert sorted(set(recorded) - servers.metrics(getattr(site, server))) == []


@each_release
def test_a_member_sends_the_heartbeat_that_an_older_gateway_reads(site):
    heartbeat = site.peer.heartbeats.get(timeout=PATIENCE_S)
    assert heartbeat["authorization"] == f"Bearer {servers.SECRET}"
    assert shapes.missing(load(site.release, "heartbeat"), shapes.of_json(heartbeat)) == []


@each_release
def test_old_keys_are_admitted_or_refused_as_before_and_their_usage_grows(site):
    def read(line):
        return json_lines(site.run(site.folder, [*line.split(), "--database", "old.db"]).stdout)

    def used(keys):
        return {key["name"]: key["used"] for key in keys if not key["revoked_at"]}

    recorded = load(site.release, "database")
    expected = used(*recorded["printed"]["keys list --json"])
    for key in recorded["keys"]:
        reply = servers.send(site.lone, "POST /v1/completions", {"prompt": "Hi"}, key["secret"])
        assert reply.status_code == key["status"], key["name"]
        if reply.is_success:
            expected[key["name"]] += reply.json()["usage"]["total_tokens"]
    assert used(*read("keys list --json")) == expected

    old, dialogs = recorded["printed"]["dialogs"], read("dialogs")
    assert len(dialogs) == len(old) + sum(key["status"] == 200 for key in recorded["keys"])
    assert [each for each in old if each not in (shapes.cut_to(each, d) for d in dialogs)] == []


@each_release
def test_variables_choose_the_model_cache_the_compiler_and_the_kernel_cache(site):
    props = servers.send(site.lone, "GET /props").json()
    assert props["model_path"].startswith(str(site.folder / "hf"))  # HF_HOME
    arguments = (site.folder / "compiler.log").read_text()  # CXX
    assert "-DFROM_THE_VARIABLE" in arguments  # LLAMA_SERVE_CPU_FLAGS
    assert str(site.folder / "cache/llama_serve/kernels") in arguments  # XDG_CACHE_HOME
