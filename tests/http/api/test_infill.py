"""The three ways to ask for infill, and the requests of llama.vim and llama.vscode."""

import pytest
import sentencepiece

from llama_serve.api.core.cutoffs import LineCutoff, make_cutoff
from tests.support.scripted_server import LIMITS, Server, text_of
from tests.unit.text import coders

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n\nprint(add(1, 2))\n"
GAP = {"input_prefix": PREFIX, "input_suffix": SUFFIX}
EDITOR = {
    "id_slot": 0,
    "input_prefix": "def add(a, b):\n",
    "prompt": "    ",
    "input_suffix": SUFFIX,
    "input_extra": [{"filename": "other.py", "text": "import os\n", "time": 1}],
    "n_predict": 128,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "stop": [],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


@pytest.fixture(scope="module")
def meta():
    return sentencepiece.SentencePieceProcessor(model_proto=coders.code_llama_model())


@pytest.fixture(scope="module")
def running_coder(tmp_path_factory):
    server = Server()
    try:
        yield server.start(coders.write_coder("codellama", tmp_path_factory.mktemp("coder")))
    finally:
        server.stop()


@pytest.fixture
def coder(running_coder, meta):
    """Code Llama, which answers with a line, a blank one, and one that leaves the block."""
    while not running_coder.jobs.empty():
        running_coder.jobs.get()
    middle = meta.encode("c = a\n\n    return c\n  x = 1")
    running_coder.script = [*middle, meta.piece_to_id("▁<EOT>"), *middle]
    return running_coder


def test_every_route_builds_the_same_ids_and_stops_at_the_end_token(coder, meta):
    pre, suf, mid, _ = meta.piece_to_id(coders.CODE_LLAMA)
    expected = [1, pre, *meta.encode(PREFIX), suf, *meta.encode("☺" + SUFFIX)[2:], mid]
    for route, fields in [
        ("/infill", GAP),
        ("/infill", {"input_prefix": PREFIX[:-6], "prompt": PREFIX[-6:], "input_suffix": SUFFIX}),
        ("/v1/completions", {"prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 99}),
        ("/completion", {"prompt": f"<PRE> {PREFIX} <SUF>{SUFFIX} <MID>"}),
        ("/completion", {"prompt": f"[SUFFIX]{SUFFIX}[PREFIX]{PREFIX}", "stream": True}),
    ]:
        assert text_of(coder.post(route, **fields)) == " c = a\n\n    return c\n  x = 1"
        assert coder.next_job().prompt == expected


def test_llama_vims_request(coder):
    fields = ["content", "truncated", "timings/prompt_n", "tokens_cached"]
    response = coder.post("/infill", **EDITOR, response_fields=fields)
    assert response.text.startswith('{"content":" c = a\\n\\n    return c\\n  ",')
    assert list(response.json()) == fields
    assert coder.next_job().sampling.temperature == 1  # `samplers` leaves that stage out


def test_llama_vims_warm_up_only_fills_the_cache(coder):
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "response_fields": [""]}
    warm_up = EDITOR | empty | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1}
    assert coder.post("/infill", **warm_up).json() == {}
    warmed, real = coder.next_job(), coder.job_for("/infill", **EDITOR)
    assert warmed.max_tokens == 0
    assert real.prompt[: len(warmed.prompt) - 2] == warmed.prompt[:-2]  # all but <SUF> and <MID>


def test_each_of_llama_vscodes_replies_is_cut_on_its_own(coder):
    replies = coder.post("/infill", **EDITOR, n_cmpl=3).json()
    assert [reply["content"] for reply in replies] == [" c = a\n\n    return c\n  "] * 3
    assert {reply["stop_type"] for reply in replies} == {"limit"}
    assert "import os" in replies[0]["prompt"] and "generation_settings" in replies[0]


@pytest.mark.parametrize(("n_predict", "room"), [(0, 1), (16, 16), (4096, 64), (-1, 64)])
def test_too_much_text_is_trimmed_to_leave_room_for_the_reply(coder, n_predict, room):
    long = {"input_prefix": "a = 1\n" * 999 + "near", "input_suffix": "by" + "\nb = 2" * 999}
    reply = coder.post("/infill", **EDITOR | long | {"prompt": "", "n_predict": n_predict}).json()
    assert reply["tokens_evaluated"] == LIMITS.max_seq_len - room
    assert "near▁<SUF>by" in reply["prompt"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input_prefix": ""}, "input_suffix"),
        ({"input_suffix": ""}, "input_prefix"),
        (GAP | {"input_extra": [{"filename": "a"}]}, "input_extra"),
        (GAP | {"input_extra": [{"text": 1}]}, "input_extra"),
        (GAP | {"input_extra": "a"}, "input_extra"),
        (GAP | {"prompt": [1]}, "prompt"),
    ],
)
def test_a_bad_request_names_its_field(coder, fields, named):
    response = coder.post("/infill", **fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_model_with_no_markers_refuses_infill_but_continues_a_prefix(server, encode):
    response = server.post("/infill", **GAP)
    assert (response.status_code, response.json()["error"]["type"]) == (501, "not_supported_error")
    assert server.post("/v1/completions", prompt=PREFIX, suffix=SUFFIX).status_code == 400
    text = f"<fim_prefix>{PREFIX}<fim_suffix>{SUFFIX}<fim_middle>"
    assert server.job_for("/completion", prompt=text).prompt == encode(PREFIX)


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("a\n  b\n c\n  d", "a\n  b\n "),
        ("a\r\n\r\n \n\t\tb\r\nc", "a\r\n\r\n \n\t\tb\r\n"),
        ("\nb", "\n"),
        ("a b\n  c d\n", "a b\n  c d\n"),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_line_that_leaves_the_block_is_cut_however_the_text_arrives(reply, kept, size):
    cutoff, text = make_cutoff(n_indent=2, t_max_predict_ms=0), ""
    for start in range(0, len(reply), size):
        if not cutoff.is_reached:
            text += cutoff.add(reply[start : start + size])
    assert (text, cutoff.is_reached) == (kept, kept != reply)


def test_a_late_reply_finishes_its_line():
    cutoff = LineCutoff(0, timeout_s=1, clock=iter([50, 50.9, 51.1, 51.2]).__next__)
    assert [cutoff.add(text) for text in ("a\n", "b\n", "c")] == ["a\n", "b\n", "c"]
    assert not cutoff.is_reached
    assert (cutoff.add("d\ne"), cutoff.is_reached) == ("d\n", True)
