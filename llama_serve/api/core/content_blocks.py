"""A chat reply as a sequence of blocks, one open at a time: reasoning, text and tool calls.

Anthropic's content blocks, OpenAI's output items and Ollama's whole calls are all made from these.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from llama_serve.api.core.chat import ChatGeneration, Ping
from llama_serve.api.http.body import Json, check_shape
from llama_serve.errors import InputError
from llama_serve.text.tools.parser import CallStart, Reasoning, Text

PING_S = 5.0


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of a call: its arguments, as JSON text
    is_cut: bool = False  # by the token limit

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's parsed arguments, or None if they are unfinished or malformed."""
        try:
            check_shape(self.text.encode())  # Arguments that parse may still be too deep to encode.
            return msgspec.json.decode(self.text, type=Json)
        except (msgspec.DecodeError, InputError):
            return None


BlockEvent = tuple[Literal["open", "grow", "close"], Block]  # "grow" has appended to `pieces`


def stream_blocks(
    reply: ChatGeneration, ping_s: float | None = None
) -> Iterator[BlockEvent | Ping]:
    block: Block | None = None
    for event in reply.stream(ping_s):
        if isinstance(event, Ping):
            yield event
            continue
        if following := _opened_by(event, block):
            if block:
                yield "close", block
            block = following
            yield "open", block
        if not isinstance(event, CallStart):
            assert block is not None
            block.pieces.append(event.text)
            yield "grow", block
    if block:
        block.is_cut = reply.finish == "length"
        yield "close", block


def run_blocks(reply: ChatGeneration) -> list[Block]:
    steps = [step for step in stream_blocks(reply) if not isinstance(step, Ping)]
    return [block for change, block in steps if change == "close"]


def _opened_by(event: object, current: Block | None) -> Block | None:
    kind = current.kind if current else None
    match event:
        case CallStart():
            return Block("call", event.id, event.name)
        case Text() if kind != "text":
            return Block("text")
        case Reasoning() if kind != "reasoning":
            return Block("reasoning")
    return None
