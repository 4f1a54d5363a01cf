"""How each family of models writes tool calls, and what to tell a model that has learnt no way."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import groupby
from typing import Literal

from llama_serve.text.chat.messages import Message, ToolCall, join, one_call_per_turn


@dataclass(frozen=True)
class Syntax:
    """Calls read: start NAME middle ARGUMENTS, then (between NAME middle ARGUMENTS)*, then end."""

    body: Literal["json", "xml", "named"]  # what follows an opener
    openers: tuple[str, ...]  # these announce a call amid text; the last is the sure sign of one
    start: str
    middle: str
    between: str | None  # None: one call per turn
    end: str
    tags: tuple[str, ...]  # parts of the above that a vocabulary may have as control tokens

    @property
    def is_bare(self) -> bool:
        """Whether a reply may begin with a call that nothing announces."""
        return not self.start.startswith(self.openers)

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.between is None:
            return one_call_per_turn(messages)
        return list(map(_with_short_ids, messages)) if _CALLS in self.tags else messages


CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

HERMES = Syntax(
    body="json",
    openers=(CALL,),
    start=CALL + '\n{"name": "',
    middle='", "arguments": ',
    between="}\n" + END_CALL + "\n" + CALL + '\n{"name": "',
    end="}\n" + END_CALL,
    tags=(CALL, END_CALL),
)
QWEN_XML = Syntax(
    body="xml",
    openers=(CALL, FUNCTION),  # Qwen3-Coder often leaves out the first
    start=f"{CALL}\n{FUNCTION}",
    middle=">\n",
    between=f"{END_FUNCTION}\n{END_CALL}\n{CALL}\n{FUNCTION}",
    end=f"{END_FUNCTION}\n{END_CALL}",
    tags=(CALL, END_CALL),
)
MISTRAL_LIST = Syntax(
    body="json",
    openers=(_CALLS,),
    start=_CALLS + '[{"name": "',
    middle='", "arguments": ',
    between='}, {"name": "',
    end="}]",
    tags=(_CALLS,),
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, start=_CALLS + ' [{"name": "')
MISTRAL = Syntax(
    body="named",
    openers=(_CALLS,),
    start=_CALLS,
    middle=ARGS,
    between=_CALLS,
    end="",
    tags=(_CALLS, CALL_ID, ARGS),
)
LLAMA3 = Syntax(
    body="json",
    openers=("<|python_tag|>",),
    start='{"name": "',
    middle='", "parameters": ',
    between=None,
    end="}",
    tags=("<|python_tag|>",),
)
SYNTAXES = (HERMES, QWEN_XML, MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL, LLAMA3)


def recognise(rendered: str, call: ToolCall) -> Syntax | None:
    """The syntax in which a template has written `call`."""
    rendered = rendered.replace(CALL_ID + call.id, "")
    return next((s for s in SYNTAXES if s.start + call.name + s.middle in rendered), None)


def tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, str]]) -> list[Message]:
    """The same conversation in Hermes's syntax, for a template that knows only text."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            turns.append(Message("user", "\n".join(results)))
        else:
            turns += map(_calls_as_text, run)
    if not tools:
        return turns
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = _write_call(ToolCall("", "TOOL_NAME", '{"PARAMETER": "VALUE"}'))
    guide = Message(
        "system",
        f"These tools are at your disposal, one per line:\n{listing}\n\n"
        f"To use one, write this and end your turn:\n{example}\n"
        "Its result comes back inside <tool_response> tags. If you need no tool, just answer.",
    )
    has_system = bool(turns) and turns[0].role == "system"
    return [join([turns[0], guide]), *turns[1:]] if has_system else [guide, *turns]


def _calls_as_text(message: Message) -> Message:
    parts = [message.content, *map(_write_call, message.tool_calls)]
    return replace(message, content="\n".join(filter(None, parts)), tool_calls=())


def _write_call(call: ToolCall) -> str:
    return HERMES.start + call.name + HERMES.middle + call.arguments + HERMES.end


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but nine letters or digits."""

    def shorten(id_: str) -> str:
        return id_ if len(id_) == 9 and id_.isalnum() else sha256(id_.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=shorten(call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=calls, tool_call_id=shorten(message.tool_call_id))
