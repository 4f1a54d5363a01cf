"""What the tests of the Anthropic, Ollama and Responses dialects share."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.scripted_server import END, smollm_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WITH_REASONING = "<think>Let me see.</think>It is four."
TOO_LONG = "word " * 300
TOKENIZER = smollm_tokenizer()


def say(server, text):
    server.script = [*TOKENIZER.encode(text).ids, END]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def next_prompt(server):
    return TOKENIZER.decode(server.next_job().prompt, skip_special_tokens=False)


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def answered_with(server, request, *outputs):
    """Make the request, and answer its job with these arguments to `emit`."""
    server.script = None
    with ThreadPoolExecutor() as pool:
        result = pool.submit(request)
        job = server.next_job()
        for output in outputs:
            server.emit(job, **output)
        return result.result()


def broken_off(server, request):
    failure = {"tokens": [], "finish": "error", "error": "a rank died"}
    return answered_with(server, request, {"tokens": TOKENIZER.encode("So").ids}, failure)
