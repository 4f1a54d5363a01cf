"""Whose prompts are found in whose cache."""

from types import SimpleNamespace

from tests.http.accounts.team import Person
from tests.support.servers import LLAMA_SERVE, serving


def count_cached(server, person, **headers):
    body = {"prompt": [*range(5, 105)], "n_predict": 1}
    response = server.http.post("/completion", json=body, headers=person.headers | headers)
    return response.json()["timings"]["cache_n"]


def test_a_key_finds_only_its_own_prompts(tiny, database):
    ann, bob = Person(database), Person(database)
    one, two = (SimpleNamespace(headers={"X-Api-Key": key}) for key in ("one", "two"))
    flags = ["--model", tiny, "--ranks", 1, "--database", database, "--api_key", "one,two"]
    with serving(LLAMA_SERVE, *flags) as server:
        for expected in (0, 96):
            assert [count_cached(server, each) for each in (ann, bob, one, two)] == [expected] * 4
            # A gateway's clients all come with its key.
            assert [count_cached(server, one, **{"X-Cache-Salt": s}) for s in "ab"] == [
                expected
            ] * 2


def test_with_share_cache_a_key_finds_anothers(tiny, tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    ann, bob = Person(url), Person(url)
    flags = ["--model", tiny, "--ranks", 1, "--database", url, "--share_cache"]
    with serving(LLAMA_SERVE, *flags) as server:
        assert [count_cached(server, each) for each in (ann, bob)] == [0, 96]
        assert count_cached(server, ann, **{"X-Cache-Salt": "a gateway's client"}) == 0
