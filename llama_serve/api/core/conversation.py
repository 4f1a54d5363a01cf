"""A conversation as any dialect reads it, and the one place that decides what the model gets.

A dialect turns each message into a Turn of neutral parts, and decides nothing. `normalize` makes
text of the parts, and puts tool results where a chat template expects them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llama_serve.api.core.tool_results import order_results
from llama_serve.errors import InputError
from llama_serve.text.chat.images import Image
from llama_serve.text.chat.messages import Message, ToolCall, join
from llama_serve.text.tokenizers.base import IMAGE_MARK, quote_image_marks

# Claude Code starts its system prompt with these fields. They differ in every request, which would
# defeat the prefix cache (vllm-project/vllm#36829). Proxies join the instructions to the same line,
# so the match ends at the last field that is known to be Claude Code's.
_BILLING_HEADER = re.compile(
    r"\Ax-anthropic-billing-header:(?: *\w+=[^\s;]*;)* *(?:cch|cc_\w+)=(?:[^\s;]*;|[\w.-]*\r?$)"
    r" *[\r\n]*",
    re.MULTILINE,
)


class ImageSource(NamedTuple):
    """An image as a request gives it. `read_images` makes an Image of it, if the model sees."""

    text: str  # base64, a data: URL or another URL; empty if the request has none of these

    @classmethod
    def of(cls, value: object) -> "ImageSource":
        """A value of the wrong type is like any other bad image, which history may hold."""
        return cls(value if isinstance(value, str) else "")


class Reasoning(NamedTuple):
    text: str


class Other(NamedTuple):
    """Content that no model can read, such as audio or a PDF."""

    type: str  # as the dialect calls it


Part = str | ImageSource | Image | Reasoning | Other


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool
    parts: Sequence[Part]
    field: str = ""  # of the request, for an error to name
    is_new: bool = False  # The client has just added it, and can take it back after an error.
    tool_calls: tuple[ToolCall, ...] = ()  # Their ids may be empty, or repeat.
    tool_call_id: str = ""
    name: str = ""  # of the speaker, or of the tool that gave this result
    is_fragment: bool = False  # It makes one message with a previous turn of the same role.

    @property
    def can_be_refused(self) -> bool:
        """Only new unreadable content is worth an error, since agents resend history for ever.

        A tool's result never is: the model asked for it, and an error would end the agent's turn.
        """
        return self.is_new and self.role != "tool"


def normalize(turns: Iterable[Turn]) -> list[Message]:
    """The messages for the chat template."""
    runs: list[list[Message]] = []
    for turn in turns:
        if turn.role == "system" and turn.parts:
            turn = turn._replace(parts=[*_without_billing_headers(turn.parts)])
            if all(isinstance(part, Reasoning) for part in turn.parts):  # The header was all.
                continue
        if not (turn.is_fragment and runs and runs[-1][0].role == turn.role):
            runs.append([])
        runs[-1].append(_as_message(turn))
    return order_results(map(join, runs))


def without_billing_header(text: str) -> str:
    return _BILLING_HEADER.sub("", text, count=1)


def _without_billing_headers(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        if not (part and isinstance(part, str)):
            yield part
        elif rest := without_billing_header(part):
            yield rest


def _as_message(turn: Turn) -> Message:
    images: list[Image] = []
    passages: list[list[str]] = [[]]  # the texts before each image, and after the last
    for part in turn.parts:
        if isinstance(part, Image):
            images.append(part)
            passages.append([])
        elif not isinstance(part, Reasoning):
            passages[-1].append(_as_text(part, turn))
    text = IMAGE_MARK.join(quote_image_marks("\n".join(texts)) for texts in passages)
    reasoning = "".join(part.text for part in turn.parts if isinstance(part, Reasoning))
    return Message(
        turn.role, text, turn.tool_calls, turn.tool_call_id, reasoning, turn.name, tuple(images)
    )


def _as_text(part: str | ImageSource | Other, turn: Turn) -> str:
    if isinstance(part, str):
        return part
    if not turn.can_be_refused:
        return f"[{part.type if isinstance(part, Other) else 'image'} omitted]"
    problem = f"read content of type {part.type}" if isinstance(part, Other) else "see images"
    raise InputError(f"{turn.field}: this model cannot {problem}; send text only")
