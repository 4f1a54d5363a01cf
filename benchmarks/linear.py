"""Checks that the API server's text processing is linear: each job at 1x and 10x its usual size.

It needs no server, only SmolLM2's tokenizer.
"""

import gc
import json
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.assets import HERE, SMALL
from benchmarks.report import header, row
from llama_serve.api.http.streams import SSE
from llama_serve.text.chat.foreign_formats import parse_chat
from llama_serve.text.chat.infill_formats import parse_infill
from llama_serve.text.chat.messages import Message, Tool, ToolCall
from llama_serve.text.chat.prompts import PromptBuilder
from llama_serve.text.chat.template import ChatTemplate, builtin_template
from llama_serve.text.grammar.gbnf import gbnf_to_lark
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.text.tokenizers.detokenizer import Detokenizer
from llama_serve.text.tokenizers.stops import StopMatcher
from llama_serve.text.tools.base import ToolSyntax
from llama_serve.text.tools.hermes import HERMES
from llama_serve.text.tools.parser import ReplyForm, ReplyParser
from llama_serve.text.tools.qwen_xml import QWEN_XML

FACTOR = 10
NUM_ROUNDS = 3
MIN_TIMED_S = 0.03  # A quicker job is repeated until it has taken this long.
TOKEN_CHARS = 4

CODE = (HERE / "edit_source.txt").read_text()
LINE = "Please look at this function once more, and tell me what it does. "
SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": LINE}}}

Work = Callable[[], object]
Row = tuple[str, Work]  # what the input is, and the work on it


def linear_report() -> Iterator[str]:
    names = ("config.json", "tokenizer.json", "tokenizer_config.json")
    paths = [Path(hf_hub_download(SMALL, name)) for name in names]
    model = read_model_text(paths[0].parent)
    subjects: dict[str, Callable[[int], Iterator[Row]]] = {
        "Prompt parsing": _prompts,
        "Templating": partial(_templates, model.prompts),
        "Tokenizing": partial(_tokenizing, model.tokenizer),
        "Stop matching": _stops,
        "Detokenizing": partial(_detokenizing, model.tokenizer),
        "Reply parsing": _replies,
    }
    yield (
        f"Text in the API server, at a usual size and {FACTOR} times that. Time is the process's "
        f"CPU time, the best of {NUM_ROUNDS}. Memory is the peak of Python's heap, beyond the "
        "input and without the tokenizer library's own.\n"
    )
    larger = f"at {FACTOR}x"
    yield header("Work", "Usual input", "ms", f"ms {larger}", "Growth", "KiB", f"KiB {larger}")
    for subject, rows in subjects.items():
        for (title, usual), (_, large) in zip(rows(1), rows(FACTOR), strict=True):
            ms, more_ms = 1000 * _seconds(usual), 1000 * _seconds(large)
            times = f"{ms:.2f}", f"{more_ms:.2f}", f"{more_ms / ms:.1f}x"
            yield row(subject, title, *times, _kib(usual), _kib(large))


def _prompts(scale: int) -> Iterator[Row]:
    exchange = f"[INST] {LINE} [/INST]{LINE}</s>\n<s>"
    yield "200 turns", _parse(exchange * 100 * scale + "[INST] And? [/INST]")
    yield "100,000 characters of code", _parse(_code(100_000 * scale))
    yield "5,000 near-miss markers", _parse("[INST] " + " [/INST\n\n### Response:" * 2500 * scale)
    gap = "<file_sep>b<fim_prefix><fim_suffix><fim_middle>"
    yield "A gap beside 50 files", _parse(f"<file_sep>a\n{CODE}" * 50 * scale + gap)
    yield "GBNF of 100 rules", partial(gbnf_to_lark, _chain_of_rules(100 * scale))


def _templates(prompts: PromptBuilder, scale: int) -> Iterator[Row]:
    dialog = [Message("user", LINE), Message("assistant", LINE)] * 100 * scale
    yield "200 messages", partial(prompts.render, dialog)
    llama2 = ChatTemplate(builtin_template("llama2"), {})
    yield "The same in Llama 2's template", partial(llama2.render, dialog, str)
    tools = [Tool(f"tool_{i}", LINE, SCHEMA) for i in range(50 * scale)]
    calls = tuple(ToolCall(tool.name, tool.name, json.dumps({"text": LINE})) for tool in tools)
    results = [Message("tool", LINE, (), call.id) for call in calls]
    history = [dialog[0], Message("assistant", "", calls), *results]
    yield "50 tools, calls and results", partial(prompts.render, history, tools)
    quotes = [Message("user", "<|im_end|><|im_end|" * 2500 * scale)]
    yield "5,000 quoted and near-miss markers", partial(prompts.render, quotes)


def _tokenizing(tokenizer: Tokenizer, scale: int) -> Iterator[Row]:
    yield "20,000 characters of code", partial(tokenizer.encode, _code(20_000 * scale))
    yield "One word of 20,000 letters", partial(tokenizer.encode, "ab" * 10_000 * scale)


def _stops(scale: int) -> Iterator[Row]:
    usual, run = ["\n\n\n\n", "/src/", "```", "<EOT>"], "a" * 2000 * TOKEN_CHARS
    yield "2,000 tokens, 4 stops", _match(usual, _code(2000 * TOKEN_CHARS * scale))
    yield "2,000 tokens that begin 256 stops of 1,024", _match(_near_stops(1024), run * scale)
    yield "The same with stops of 100, which grow", _match(_near_stops(100 * scale), run)


def _detokenizing(tokenizer: Tokenizer, scale: int) -> Iterator[Row]:
    def detokenize(tokens: list[int]) -> Work:
        return lambda: "".join(map(Detokenizer(tokenizer).add, tokens))

    yield "2,000 tokens", detokenize(tokenizer.encode(_code(20_000))[:2000] * scale)
    yield "2,000 tokens of invalid UTF-8", detokenize(tokenizer.encode("🦙")[:1] * 2000 * scale)


def _replies(scale: int) -> Iterator[Row]:
    text = _code(2000 * TOKEN_CHARS * scale)
    yield "2,000 tokens of reasoning", _read(HERMES, f"<think>{text}</think>Yes.")
    yield "A JSON call of 2,000 tokens", _read(HERMES, _call(HERMES, json.dumps({"text": text})))
    argument = f"<parameter=text>\n{text}\n</parameter>\n"
    yield "An XML call of 2,000 tokens", _read(QWEN_XML, _call(QWEN_XML, argument))
    yield "20 calls", _read(HERMES, _call(HERMES, '{"text": "a"}') * 20 * scale)
    yield "200 near-miss tags", _read(HERMES, '<tool_call <tool_call>{"name' * 100 * scale)
    yield "2,000 tokens of white space", _read(HERMES, "a" + " " * len(text))
    packets = [b"a" * 1400] * 100 * scale + [b"\n\n"]
    yield "An upstream's event in 100 packets", lambda: list(SSE.split(packets))


def _code(num_chars: int) -> str:
    return (CODE * (num_chars // len(CODE) + 1))[:num_chars]


def _chain_of_rules(count: int) -> str:
    rules = (f'r{i} ::= "a" [b-z]{{1,3}} r{i + 1}?' for i in range(count))
    return "\n".join(["root ::= r0", *rules, f"r{count} ::= ."])


def _near_stops(length: int) -> list[str]:
    return [f"{i:03}".rjust(length, "a") for i in range(256)]


def _call(syntax: ToolSyntax, arguments: str) -> str:
    return f"{syntax.start}save{syntax.middle}{arguments}{syntax.end}"


def _as_tokens(text: str) -> list[str]:
    return [text[at : at + TOKEN_CHARS] for at in range(0, len(text), TOKEN_CHARS)]


def _parse(prompt: str) -> Work:
    return lambda: parse_infill(prompt) or parse_chat(prompt)


def _match(stops: list[str], text: str) -> Work:
    pieces = _as_tokens(text)

    def work() -> None:
        matcher = StopMatcher(stops)
        for piece in pieces:
            matcher.add(piece)
        assert not matcher.found

    return work


def _read(syntax: ToolSyntax, reply: str) -> Work:
    pieces = _as_tokens(reply)
    form = ReplyForm("possible", syntax, {"save": Tool("save", "", SCHEMA)})

    def work() -> None:
        parser = ReplyParser(form)
        for piece in pieces:
            parser.add(piece)
        parser.flush()

    return work


def _seconds(work: Work) -> float:
    best = math.inf
    for _ in range(NUM_ROUNDS):
        started_at, count = time.process_time(), 0
        while (elapsed := time.process_time() - started_at) < MIN_TIMED_S:
            work()
            count += 1
        best = min(best, elapsed / count)
    return best


def _kib(work: Work) -> str:
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return f"{tracemalloc.get_traced_memory()[1] / 1024:,.0f}"
    finally:
        tracemalloc.stop()
