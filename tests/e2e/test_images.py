"""The real SmolVLM on two ranks in float32, through the real clients, against transformers."""

import base64
import functools
import json
import os

import anthropic
import ollama
import openai
import pytest
from PIL import Image, ImageDraw

from llama_serve.weights.locate import locate
from tests.support.servers import LLAMA_SERVE, serving
from tests.support.vision_models import (
    image_file,
    load_processor,
    oracle_greedy,
    oracle_inputs,
    oracle_prompt,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, NUM_TOKENS = "Can you describe the images briefly?", 12
GREEDY = {"temperature": 0}


def draw(shape, colour):
    image = Image.new("RGB", (640, 300), "white")
    getattr(ImageDraw.Draw(image), shape)((220, 50, 420, 250), colour)
    return image


IMAGES = [draw("ellipse", "red"), draw("rectangle", "blue")]
DATA = [base64.b64encode(image_file(image)).decode() for image in IMAGES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As published, an image is cut into 9 crops here. Without IMAGES=all it makes one."""
    published = locate(SMOLVLM).folder
    if os.getenv("IMAGES") == "all":
        return published
    folder = tmp_path_factory.mktemp("smolvlm")
    for path in published.iterdir():
        if path.name != "preprocessor_config.json":
            (folder / path.name).symlink_to(path)
    values = json.loads((published / "preprocessor_config.json").read_text())
    values["size"] = values["max_image_size"]
    (folder / "preprocessor_config.json").write_text(json.dumps(values))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--ranks 2 --dtype float32 --backend cpu --kv_cache_tokens 8192"
    with serving(LLAMA_SERVE, "--model", folder, *flags.split()) as server:
        yield server


@functools.cache
def expect(folder, count):
    """Return the template's text, the number of prompt tokens, and transformers' greedy reply."""
    content = [{"type": "image"}] * count + [{"type": "text", "text": QUESTION}]
    text = oracle_prompt(folder, [{"role": "user", "content": content}])
    inputs = oracle_inputs(folder, text, IMAGES[:count])
    reply = load_processor(folder).tokenizer.decode(oracle_greedy(folder, inputs, NUM_TOKENS))
    return text, inputs["input_ids"].shape[1], reply.partition("<end_of_utterance>")[0]


def openai_turn(data):
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{d}"}} for d in data
    ]
    return {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}


def ask_openai(server, *messages):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    return client.chat.completions.create(
        model="any", messages=messages, max_tokens=NUM_TOKENS, **GREEDY
    )


def by_chat(server, data, _):
    reply = ask_openai(server, openai_turn(data))
    return reply.usage.prompt_tokens, reply.choices[0].message.content


def by_responses(server, data, _):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{d}"} for d in data]
    turn = {"role": "user", "content": [*parts, {"type": "input_text", "text": QUESTION}]}
    reply = client.responses.create(
        model="any", input=[turn], max_output_tokens=NUM_TOKENS, **GREEDY
    )
    return reply.usage.input_tokens, reply.output_text


def by_anthropic(server, data, _):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    sources = [{"type": "base64", "media_type": "image/png", "data": each} for each in data]
    blocks = [{"type": "image", "source": source} for source in sources]
    turn = {"role": "user", "content": [*blocks, {"type": "text", "text": QUESTION}]}
    ask = {"model": "any", "messages": [turn], "max_tokens": NUM_TOKENS, "extra_body": GREEDY}
    with client.messages.stream(**ask) as stream:
        reply = stream.get_final_message()
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.content[0].text


def by_ollama(server, data, _):
    turn = {"role": "user", "content": QUESTION, "images": [*map(base64.b64decode, data)]}
    client = ollama.Client(server.url, trust_env=False)
    reply = client.chat("any", [turn], options=GREEDY | {"num_predict": NUM_TOKENS})
    return reply.prompt_eval_count, reply.message.content


def by_llama_cpp(server, data, text):
    text = text.replace("<image>", server.http.get("/props").json()["media_marker"])
    prompt = {"prompt_string": text, "multimodal_data": data}
    reply = server.complete(prompt=prompt, n_predict=NUM_TOKENS)
    return reply["tokens_evaluated"], reply["content"].removeprefix(" ")


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_anthropic, by_ollama, by_llama_cpp])
@pytest.mark.parametrize("count", [1, 2])
def test_the_greedy_reply_is_transformers(server, folder, count, ask):
    text, num_tokens, reply = expect(folder, count)
    assert "red" in reply or "blue" in reply  # so the reply rests on the image
    assert ask(server, DATA[:count], text) == (num_tokens, reply.removeprefix(" "))


def test_a_second_turn_comes_from_the_cache_and_another_image_of_that_size_does_not(server):
    first = ask_openai(server, turn := openai_turn(DATA[:1]))
    said = first.choices[0].message.content
    more = {"role": "assistant", "content": said}, {"role": "user", "content": "Sure?"}
    second = ask_openai(server, turn, *more)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16

    other = ask_openai(server, openai_turn(DATA[1:]))
    assert other.usage.prompt_tokens == first.usage.prompt_tokens
    assert other.usage.prompt_tokens_details.cached_tokens == 0
    assert "red" in said and "blue" in other.choices[0].message.content
