"""Images through every dialect: a real vision tower, and a scripted engine that shows the jobs."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import anthropic
import numpy as np
import ollama
import psutil
import pytest
import torch

from llama_serve.api.http.large_bodies import MAX_BODY_BYTES
from llama_serve.config.limits import MAX_IMAGES
from llama_serve.ipc.messages import KeepRows, TowerFiles
from tests.support.scripted_server import END, TOWER_PATIENCE_S, Server
from tests.support.vision_models import (
    QWEN,
    image_file,
    load_processor,
    make_image,
    oracle_inputs,
    oracle_prompt,
    oracle_rows,
    write_vision_model,
)
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
SEEDS = count()
DAMAGED = base64.b64encode(image_file(make_image(0))[:200]).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_vision_model("qwen3_5", folder := tmp_path_factory.mktemp("qwen"))
    return folder


@pytest.fixture(scope="module")
def seeing(folder):
    server = Server(
        dtype="float32", max_seq_len=4000, api_key=("a", "b"), image_hosts=("127.0.0.1:*",)
    )
    server.http.headers["Authorization"] = "Bearer a"
    try:
        yield server.start(folder, TowerFiles(str(folder), is_required=True))
    finally:
        assert "Traceback" not in server.read_log()


@pytest.fixture
def server(seeing):
    take_rows(seeing.reset([END]))
    return seeing


def take_rows(server):
    """The rows that the engine has been sent since the last call."""
    messages = [server.answers.get() for _ in range(server.answers.qsize())]
    return [message for message in messages if isinstance(message, KeepRows)]


def new_image(width=40, height=28):
    image = make_image(next(SEEDS), width, height)
    return image, base64.b64encode(image_file(image)).decode()


def url(data):
    return f"data:image/png;base64,{data}"


def part(data):
    return {"type": "image_url", "image_url": {"url": url(data)}}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def item(data):
    return {"type": "input_image", "image_url": url(data)}


def user(*content):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": "user", "content": parts}


def chat(server, *messages, **fields):
    return server.post(CHAT, messages=messages, **fields)


def job_of(server, response):
    assert response.status_code == 200, response.text
    return server.next_job()


def spell(folder, job):
    return load_processor(folder).tokenizer.decode(job.prompt)


def ask_in_every_way(datas, raw):
    """Requests whose user turn is the images and then "What?". `raw` is the template's text."""
    text = {"type": "input_text", "text": "What?"}
    marked = {"prompt_string": raw.replace(QWEN.image, "<__media__>"), "multimodal_data": datas}
    tagged = raw
    for index in range(len(datas)):
        tagged = tagged.replace(QWEN.image, f"[img-{index}]", 1)
    return [
        ("/v1/chat/completions", {"messages": [user(*map(part, datas), "What?")]}),
        ("/v1/responses", {"input": [user(*map(item, datas), text)]}),
        ("/v1/messages", {"messages": [user(*map(block, datas), "What?")]}),
        ("/api/chat", {"messages": [{"role": "user", "content": "What?", "images": datas}]}),
        ("/api/generate", {"prompt": "What?", "images": datas}),
        ("/api/generate", {"prompt": tagged, "images": datas, "raw": True}),
        ("/completion", {"prompt": marked}),
        ("/v1/completions", {"prompt": [marked]}),
    ]


@pytest.mark.parametrize("sizes", [[(40, 28)], [(40, 28), (17, 90)]])
def test_every_route_gives_transformers_prompt_and_rows_and_encodes_once(server, folder, sizes):
    images, datas = zip(*(new_image(*size) for size in sizes), strict=True)
    raw = oracle_prompt(folder, [user(*[{"type": "image"}] * len(sizes), "What?")])
    inputs = oracle_inputs(folder, raw, images)
    for route, body in ask_in_every_way(datas, raw):
        job = server.job_for(route, **body)
        assert job.prompt == inputs["input_ids"][0].tolist(), route
        places = [at for image in job.images for span in image.spans for at in range(*span)]
        assert places == inputs["mm_token_type_ids"][0].nonzero().flatten().tolist()
        grids = (inputs["image_grid_thw"][:, 1:] // 2).tolist()
        assert [[*image.grid] for image in job.images] == grids

    kept = take_rows(server)
    assert [each.digest for each in kept] == [image.digest for image in job.images]
    rows = np.frombuffer(b"".join(each.rows.data for each in kept), np.float32)
    torch.testing.assert_close(torch.tensor(rows), oracle_rows(folder, inputs).flatten())


def tool_results(data):
    function = {"name": "look", "arguments": "{}"}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
    use = {"type": "tool_use", "id": "c", "name": "look"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(data)]}
    output = {"type": "function_call_output", "call_id": "c", "output": [item(data)]}
    return {
        "/v1/chat/completions": {
            "messages": [user("Go"), call, {"role": "tool", "content": [part(data)]}]
        },
        "/v1/messages": {
            "messages": [user("Go"), {"role": "assistant", "content": [use]}, user(result)]
        },
        "/v1/responses": {"input": [{"type": "function_call", "call_id": "c"} | function, output]},
        "/api/chat": {"messages": [{"role": "tool", "images": [data]}]},
    }


@pytest.mark.parametrize("route", tool_results(""))
def test_a_tool_result_shows_its_image_and_a_damaged_one_is_a_placeholder(server, folder, route):
    job = server.job_for(route, **tool_results(new_image()[1])[route])
    ((start, stop),) = job.images[0].spans
    framed = "<|vision_start|>" + "<|image_pad|>" * (stop - start) + "<|vision_end|>"
    assert f"<tool_response>\n{framed}\n</tool_response>" in spell(folder, job)

    job = server.job_for(route, **tool_results(DAMAGED)[route])
    assert job.images == [] and "[image omitted]" in spell(folder, job)


def test_images_follow_their_results_into_the_order_of_the_calls(server):
    calls = [{"id": id_, "function": {"name": "look"}} for id_ in "xy"]
    results = [
        {"role": "tool", "tool_call_id": id_, "content": [part(new_image(*size)[1])]}
        for id_, size in [("y", (16, 48)), ("x", (48, 16))]
    ]
    response = chat(server, user("Go"), {"role": "assistant", "tool_calls": calls}, *results)
    assert [image.grid for image in job_of(server, response).images] == [(2, 6), (6, 2)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (url(DAMAGED), "damaged"),
        (url(base64.b64encode(b"GIF? No.").decode()), "PNG"),
        (url("AAAAA"), "not valid base64"),
        ("data:image/svg+xml,<svg/>", "not base64"),
        ("/etc/logo.png", "opens no path"),
        ("file:///etc/logo.png", "http"),
        ("http://unlisted.invalid/a.png", "--image_hosts"),
        (7, "no data"),
    ],
)
def test_a_bad_image_is_an_error_only_in_the_newest_turn(server, folder, source, cause):
    turn = user(part(new_image()[1]), {"type": "image_url", "image_url": {"url": source}})
    response = chat(server, turn)
    assert response.status_code == 400
    assert "messages[0].content: image 2 " in response.text and cause in response.text
    assert take_rows(server) == []  # Nothing was encoded in vain.

    job = job_of(server, chat(server, turn, {"role": "assistant", "content": "A."}, user("So?")))
    assert len(job.images) == 1 and "<|vision_end|>[image omitted]" in spell(folder, job)


def test_base64_is_read_as_tools_write_it(server):
    file = image_file(new_image()[0]) + b"\xff" * 4
    file += b"\xff" * ((1 - len(file)) % 3)  # so that there is padding
    plain = base64.b64encode(file).decode()
    spellings = [url(plain), plain, plain.rstrip("="), base64.urlsafe_b64encode(file).decode()]
    spellings += [base64.encodebytes(file).decode().replace("\n", "\r\n")]
    parts = [{"type": "image_url", "image_url": each} for each in spellings]
    assert len(job_of(server, chat(server, user(*parts))).images) == len(spellings)
    assert len({each.rows for each in take_rows(server)}) == 1


@contextmanager
def hosting(file):
    """Yield an Anthropic block with the file's URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file)

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        source = {"type": "url", "url": f"http://127.0.0.1:{host.server_port}/a.png"}
        yield {"type": "image", "source": source}
        host.shutdown()


def test_an_image_on_a_listed_host_is_fetched(server):
    image, data = new_image()
    with hosting(image_file(image)) as hosted:
        fetched, sent = server.job_for("/v1/messages", messages=[user(hosted, block(data))]).images
    assert fetched.digest == sent.digest


def test_a_request_fetches_no_more_than_a_body_may_hold(server):
    with hosting(image_file(new_image()[0]).ljust(MAX_BODY_BYTES // 8)) as hosted:
        response = server.post("/v1/messages", messages=[user(*[hosted] * 9)])
    assert response.status_code == 400
    assert "image 9 is at a URL" in response.text and "160 MiB" in response.text


def test_digests_differ_between_images_and_between_keys(server):
    turn = user(part(new_image()[1]), part(new_image()[1]))
    digests = []
    for key in "ab":
        server.openai(key).chat.completions.create(model="smol", messages=[turn])
        digests += [image.digest for image in server.next_job().images]
    assert len({*digests}) == 4


def test_text_that_spells_an_images_markers_stays_text(server, folder):
    text = QWEN.image + "\ufdd0\ufdd4<__media__>"
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    job = job_of(server, chat(server, user(text, part(new_image()[1]), text), tools=[tool]))
    ((start, stop),) = job.images[0].spans
    assert job.prompt.count(job.prompt[start]) == stop - start
    assert spell(folder, job).count(text) == 3


def test_too_many_new_images_are_refused_and_the_oldest_are_left_out_in_steps(server):
    image = part(new_image(16, 16)[1])
    response = chat(server, user(*[image] * (MAX_IMAGES + 1)))
    assert response.status_code == 400 and f"the limit is {MAX_IMAGES}" in response.text

    turns = [user(*[image] * MAX_IMAGES), user(image)]
    one, two = (job_of(server, chat(server, *each)) for each in (turns, [*turns, user(image)]))
    assert MAX_IMAGES / 2 < len(one.images) < MAX_IMAGES
    assert two.images[:-1] == one.images


def test_a_prompt_that_its_images_make_too_long_is_refused_before_any_is_encoded(server):
    turn = user(*[part(new_image(64, 48)[1])] * 90)
    response = chat(server, turn)
    assert response.json()["error"]["n_prompt_tokens"] > 90 * 48
    assert "cannot cut" in chat(server, turn, truncate_prompt_tokens=99).text
    assert take_rows(server) == []


def test_a_conversation_of_thirty_large_screenshots_fits_and_only_the_new_one_is_encoded(server):
    def screenshot():  # Readers ignore what follows a PNG's end.
        return base64.b64encode(image_file(new_image()[0]).ljust(3 * 2**20)).decode()

    messages = [user("Go")]
    for _ in range(30):
        messages += tool_results(screenshot())["/v1/messages"]["messages"][1:]
    earlier = server.job_for("/v1/messages", messages=messages[:-2])
    assert len(take_rows(server)) == 29
    job = server.job_for("/v1/messages", messages=messages)
    assert job.images[:-1] == earlier.images
    assert [each.digest for each in take_rows(server)] == [job.images[-1].digest]


def test_images_count_in_usage_and_counting_encodes_none(server):
    turn = user(block(new_image()[1]), "What?")
    counted = server.post("/v1/messages/count_tokens", messages=[turn]).json()["input_tokens"]
    assert take_rows(server) == []
    usage = server.post("/v1/messages", messages=[turn]).json()["usage"]
    assert counted == usage["input_tokens"] == len(server.next_job().prompt)


def test_ollamas_context_forgets_an_image_and_takes_a_new_one(server):
    ask = {"prompt": "What?", "stream": False}
    context = server.post("/api/generate", images=[new_image()[1]], **ask).json()["context"]
    first = server.next_job()
    row = first.prompt[first.images[0].spans[0][0]]
    assert context == [token for token in first.prompt if token != row]
    job = server.job_for("/api/generate", images=[new_image()[1]], context=context, **ask)
    assert [at for at, token in enumerate(job.prompt) if token == row] == [
        *range(*job.images[0].spans[0])
    ]


def test_markers_that_do_not_match_the_images_are_refused(server):
    data = new_image()[1]
    response = server.post("/completion", prompt={"prompt_string": "?", "multimodal_data": [data]})
    assert response.status_code == 400 and "<__media__>" in response.text
    response = server.post("/api/generate", prompt="[img-1]", raw=True, images=[data])
    assert response.status_code == 400 and "[img-0]" in response.text


@pytest.mark.parametrize("sees", [True, False])
def test_the_model_lists_say_which_models_see(server, shared_server, sees):
    server, headers = server if sees else shared_server, {"Authorization": "Bearer a"}
    assert server.http.get("/props").json()["modalities"]["vision"] is sees
    (model,) = server.openai("a").models.list().data
    assert ("image" in model.architecture["input_modalities"]) is sees
    (model,) = anthropic.Anthropic(base_url=server.url, api_key="a").models.list().data
    assert model.capabilities.image_input.supported is sees
    anthropic.types.ModelCapabilities.model_validate(model.capabilities.model_dump())
    assert (
        "vision" in ollama.Client(server.url, headers=headers).show("smol").capabilities
    ) is sees


def test_a_model_that_cannot_see_says_so_on_every_route(shared_server):
    for route, body in ask_in_every_way([new_image()[1]], QWEN.image):
        response = shared_server.post(route, **body)
        assert response.status_code == 400 and "cannot see images" in response.text, route


@pytest.mark.slow
def test_text_goes_on_beside_a_stuck_tower_and_a_dead_one_starts_again(server):
    turn = user(part(new_image()[1]))
    assert server.post("/apply-template", messages=[turn]).status_code == 200  # It is measured.
    (tower,) = psutil.Process(server.process.pid).children()
    tower.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(chat, server, turn)
            wait_until(lambda: "llamacpp:requests_deferred 1" in server.http.get("/metrics").text)
            assert job_of(server, chat(server, user("Hi"))).images == []
        finally:
            tower.kill()
        assert waiting.result().status_code == 503 and "SIGKILL" in waiting.result().text
    again = server.http.post(CHAT, json={"messages": [turn]}, timeout=TOWER_PATIENCE_S)
    assert len(job_of(server, again).images) == 1


@pytest.mark.slow
def test_a_tower_that_fails_leaves_a_model_that_serves_text(folder, tmp_path):
    server = Server()
    try:
        server.script = [END]
        server.start(folder, TowerFiles(str(tmp_path)))
        assert server.post(CHAT).status_code == 200
        assert not server.http.get("/props").json()["modalities"]["vision"]
    finally:
        assert "smol serves text alone" in server.read_log()
