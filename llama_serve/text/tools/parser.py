"""Sorts a model's reply, as it arrives, into reasoning, text and tool calls.

Nothing is lost but tags and the white space around them: what begins like a call and is none
comes out as text, unless the reply may hold only calls.
"""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from llama_serve.text.chat.messages import END_THINK, THINK, Tool
from llama_serve.text.tools import syntax as tags
from llama_serve.text.tools.parameters import Parameter, parameter
from llama_serve.text.tools.scanner import Scanner, Waiting
from llama_serve.text.tools.syntax import HERMES, Syntax


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of a call's JSON."""

    index: int
    text: str


Part = Text | Reasoning | CallStart | CallArguments


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold. The parser reads it, and a grammar can enforce it."""

    reasoning: Literal["open", "possible", "none"] = "possible"  # open: the prompt ends inside one
    syntax: Syntax = HERMES
    tools: Mapping[str, Tool] = field(default_factory=dict)  # by name
    needs_call: bool = False
    is_parallel: bool = True
    schema: Mapping[str, object] | None = None  # for a reply that is not a call

    @property
    def tags(self) -> list[str]:
        """What the parser must see, even if it is a control token."""
        thinking = [] if self.reasoning == "none" else [THINK, END_THINK]
        return [*thinking, *(self.syntax.tags if self.tools else ())]


def merge(parts: list[Part]) -> list[Part]:
    """Join the pieces that continue one another."""
    merged: list[Part] = []
    for _, group in groupby(parts, key=lambda part: (type(part), getattr(part, "index", None))):
        run = list(group)
        text = "".join(part.text for part in run if not isinstance(part, CallStart))
        merged.append(run[0] if isinstance(run[0], CallStart) else replace(run[0], text=text))
    return merged


class ReplyParser:
    """It is a Generation's Cutoff too, which ends the reply once the only call allowed is whole."""

    def __init__(self, form: ReplyForm) -> None:
        self.parts: list[Part] = []  # grows as text is added
        self.num_calls = 0
        self.num_whole_calls = 0
        self.is_reached = False
        self._form = form
        self._input = Scanner()
        self._held: list[str] = []  # white space, which is dropped if a tag follows
        self._steps = self._reply()

    def add(self, text: str) -> str:
        self._input.feed(text)
        next(self._steps, None)
        return text

    def flush(self) -> str:
        self._input.has_ended = True
        return self.add("")

    def _reply(self) -> Waiting[None]:
        form, source = self._form, self._input
        space = "" if form.reasoning == "none" else (yield from source.space())
        opens = form.reasoning != "none" and (yield from source.accept(THINK))
        if opens or form.reasoning == "open":
            if not opens and form.reasoning == "open" and not space.startswith("\n"):
                self._say(space, Reasoning)  # it parts a written thought from its continuation
            yield from source.space()
            yield from source.until((END_THINK,), lambda text: self._say(text, Reasoning))
            self._held, space = [], ""
            yield from source.space()
        self._held.append(space)
        if form.tools:
            yield from self._text_and_calls()
        self._emit(Text("".join(self._held)))
        yield from source.until((), lambda text: self._emit(Text(text)))

    def _text_and_calls(self) -> Waiting[None]:
        source, syntax = self._input, self._form.syntax
        self._say((yield from source.space()))
        if syntax.is_bare and (yield from source.peek()) == "{":
            yield from self._calls("")
        if self._form.schema is not None and (yield from source.peek()) != syntax.openers[0][0]:
            return  # A JSON answer may quote an opener.
        while opener := (yield from source.until(syntax.openers, self._say)):
            yield from self._calls(opener)

    def _calls(self, opener: str) -> Waiting[None]:
        source, body = self._input, self._form.syntax.body
        num_taken, num_calls = len(source.taken), self.num_calls
        if body == "json":
            yield from self._json_calls(is_announced=bool(opener))
        elif body == "named":
            yield from self._named_call()
        elif opener == tags.FUNCTION or (yield from source.token(tags.FUNCTION)):
            yield from self._xml_call()
        if self.num_calls == num_calls:
            self._say(opener + "".join(source.taken[num_taken:]))
        else:
            yield from source.token(tags.END_CALL)
            yield from source.space()

    def _json_calls(self, is_announced: bool) -> Waiting[None]:
        source = self._input
        is_list = yield from source.token("[")
        while (yield from source.token("{")) and (yield from self._json_call(is_announced)):
            if not (yield from source.token(",", ";")):
                break
        if is_list:
            yield from source.token("]")

    def _json_call(self, is_announced: bool) -> Waiting[bool]:
        """The members of {"name": ..., "arguments": ...}, in either order."""
        source, name, has_started = self._input, "", False
        arguments: list[str] = []  # if they come before the name
        while (key := (yield from self._string())) and (yield from source.token(":")):
            yield from source.space()
            if key == "name":
                name = yield from self._string()
                if not is_announced and name not in self._form.tools:
                    return has_started
            elif key in ("id", "type"):
                yield from self._string()
            elif key not in ("arguments", "parameters") or has_started:
                return has_started
            elif name:
                has_started = True
                self._start_call(name)
                yield from self._arguments()
            elif (yield from source.peek()) == "{":
                yield from source.json_value(arguments.append, tags.END_CALL)
            yield from source.token(",")
        is_call = name and (is_announced or arguments)
        if (yield from source.token("}")) and is_call and not has_started:
            self._start_call(name)
            self._end_call("".join(arguments) or "{}")
            return True
        return has_started

    def _named_call(self) -> Waiting[None]:
        source = self._input
        written: list[str] = []
        tag = yield from source.until((tags.CALL_ID, tags.ARGS), written.append)
        if tag == tags.CALL_ID:
            tag = yield from source.until((tags.ARGS,), lambda _: None)
        if tag and (name := "".join(written).strip()):
            self._start_call(name)
            yield from source.space()
            yield from self._arguments()

    def _arguments(self) -> Waiting[None]:
        source = self._input
        first = yield from source.peek()
        if first == "{":
            if (yield from source.json_value(self._add_arguments, tags.END_CALL)):
                self._end_call("")
        elif first == '"':  # the object inside a string, as on OpenAI's wire
            if text := (yield from self._string()):
                self._end_call(text)
        elif (yield from source.accept("null")):
            self._end_call("{}")

    def _string(self) -> Waiting[str]:
        """The JSON string that comes next, or "" if none does."""
        written: list[str] = []
        yield from self._input.space()
        if (yield from self._input.peek()) == '"':
            yield from self._input.json_value(written.append, tags.END_CALL)
        try:
            return str(json.loads("".join(written), strict=False)).encode(errors="replace").decode()
        except ValueError:
            return ""

    def _xml_call(self) -> Waiting[None]:
        source = self._input
        if not (name := (yield from self._xml_name())):
            return
        tool, separator = self._form.tools.get(name), ""
        self._start_call(name)
        self._add_arguments("{")
        while (yield from source.token(tags.PARAMETER)) and (key := (yield from self._xml_name())):
            self._add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._xml_value(parameter(tool.parameters if tool else {}, key))):
                return
            separator = ", "
        if (yield from source.accept(tags.END_FUNCTION, tags.END_CALL)):
            self._end_call("}")
        else:
            yield from source.until((tags.END_CALL,), lambda _: None)

    def _xml_name(self) -> Waiting[str]:
        written: list[str] = []
        closer = yield from self._input.until((">", "\n"), written.append)
        return "".join(written) if closer == ">" else ""

    def _xml_value(self, expected: Parameter) -> Waiting[bool]:
        source = self._input
        closers: tuple[str, ...] = ("\n" + tags.END_PARAMETER, tags.END_PARAMETER)
        has_own_line = yield from source.accept("\n")
        if expected.is_text and "null" not in expected.types:  # it may be a whole file: stream it
            self._add_arguments('"')
            closer = yield from source.until(closers, self._add_escaped)
            self._add_arguments('"' if closer else "")
            return bool(closer)
        if has_own_line and not expected.is_text and (yield from source.peek()) in '{["':
            closers = closers[:1]  # A JSON string can hold the tag, but no line break.
        written: list[str] = []
        if closer := (yield from source.until(closers, written.append)):
            self._add_arguments(expected.to_json("".join(written)))
        return bool(closer)

    def _start_call(self, name: str) -> None:
        self._held = []
        if not self.is_reached:
            self.parts.append(CallStart(self.num_calls, f"call_{secrets.token_hex(12)}", name))
            self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        self._emit(CallArguments(self.num_calls - 1, text))

    def _add_escaped(self, text: str) -> None:
        self._add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _end_call(self, last_arguments: str) -> None:
        self._add_arguments(last_arguments)
        self.num_whole_calls += not self.is_reached
        self.is_reached = not self._form.is_parallel

    def _say(self, text: str, kind: type[Text | Reasoning] = Text) -> None:
        if words := text.rstrip():
            self._emit(kind("".join(self._held) + words))
            self._held = []
        self._held.append(text[len(words) :])

    def _emit(self, part: Text | Reasoning | CallArguments) -> None:
        # Where a call is required, text can only be the start of one that was cut off.
        is_fragment = self._form.needs_call and isinstance(part, Text)
        if part.text and not self.is_reached and not is_fragment:
            self.parts.append(part)
