"""A chat request and the model's reply to it, independent of any dialect."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.conversation import Turn, normalize
from llama_serve.api.core.generation import Generation
from llama_serve.api.core.options import Extras, Options, Window
from llama_serve.api.core.truncation import Truncation
from llama_serve.api.core.vision.turns import read_images
from llama_serve.config.limits import MAX_NAME_CHARS, check_limit
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Prefill, ReasoningBudget, Sampling
from llama_serve.text.chat.messages import END_THINK, THINK, Message, Tool, ToolCall, open_turn
from llama_serve.text.chat.prefill import json_prefill, prefilled_answer, text_prefill
from llama_serve.text.chat.prompts import Prompt
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.tools.frame import Frame, ReasoningState
from llama_serve.text.tools.grammar import reply_grammar
from llama_serve.text.tools.parser import (
    CallArguments,
    CallStart,
    Part,
    Reasoning,
    ReplyForm,
    ReplyParser,
    Text,
    merge,
)

_TOOL_NAME = re.compile(r'[^\s\x00-\x1f"\\<>\[\]{}]+')  # needs no escaping in any tool syntax


@dataclass(frozen=True)
class Ping:
    """A keep-alive event: the engine has sent nothing for a while."""


class PreparedChat(NamedTuple):
    """All that the replies to one chat have in common."""

    prompt: Prompt
    form: ReplyForm
    grammar: str
    shown_markers: frozenset[int]
    prefill: Prefill | None


@dataclass(frozen=True)
class Chat:
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None  # a reply that is not a call must fit it
    grammar: str = ""  # from text/grammar/compile.py, for the whole reply
    template_variables: Mapping[str, object] = field(default_factory=dict)
    num_top_logprobs: int | None = None
    shows_markers: bool = False  # spell out every control token in the reply
    reasoning_budget: int = -1  # in tokens; negative for none
    opens_turn: bool = True  # as transformers' add_generation_prompt; a prefill always has one
    parses_calls: bool = True  # Otherwise they stay in the reply's text, and so for reasoning.
    parses_reasoning: bool = True
    truncation: Truncation = field(default_factory=Truncation)
    reports_progress: bool = False

    def prompt(self, model: ServedModel) -> Prompt:
        return self._render(model, self._read(model))

    def _read(self, model: ServedModel) -> list[Message]:
        turns = read_images(model, self.turns)
        with one_per_owner(0, len(turns)):
            messages = normalize(turns)
        if not messages:
            raise InputError("messages: there must be at least one")
        return messages

    def _render(self, model: ServedModel, messages: Sequence[Message]) -> Prompt:
        prompts = model.text.prompts
        tools = () if self.tool_choice == "none" else self.tools
        try:
            text = prompts.render(messages, tools, self.template_variables, self.opens_turn)
        except RecursionError:
            raise InputError("messages: a call's arguments are nested too deeply") from None
        if self.grammar and not open_turn(messages):
            text = prompts.template.frame.lead_to_text(text)
        return prompts.from_rendered(text, messages)

    def prepare(self, model: ServedModel) -> PreparedChat:
        tools, messages = self._callable_tools(), self._read(model)
        prompt = self._render(model, messages)
        fitted = self.truncation.fit(model, prompt)  # before grammars are built in vain
        tokenizer, answer = model.text.tokenizer, prefilled_answer(messages)
        prefill = None
        if self.grammar:
            if tools or self.schema is not None:
                raise InputError("grammar: it rules the whole reply, so send no tools or schema")
            form, grammar = ReplyForm(reasoning="none"), self.grammar
            prefill = text_prefill(tokenizer, answer)
        else:
            form = self._reply_form(model, prompt, tools, open_turn(messages))
            if form.needs_call and any(opener in answer for opener in form.syntax.openers):
                raise InputError(
                    "messages: a required tool call cannot begin in an assistant prefill"
                )
            if form.schema is not None and not form.needs_call:
                prefill = json_prefill(tokenizer, answer, form.schema, has_tools=bool(tools))
                form = replace(form, tools={}) if prefill else form  # The JSON answer has begun.
            grammar = reply_grammar(form, tokenizer.markers)
        shown = tokenizer.markers if self.shows_markers else form.find_markers(tokenizer.markers)
        if not self.parses_calls:
            form = replace(form, tools={}, needs_call=False)
        return PreparedChat(fitted, form, grammar, frozenset(shown.values()), prefill)

    def _reply_form(
        self, model: ServedModel, prompt: Prompt, tools: dict[str, Tool], prefill: str
    ) -> ReplyForm:
        template = model.text.prompts.template
        reasoning = _reasoning_state(prompt, template.frame, prefill)
        has_text = bool(prefill) or template.frame.opens_text(prompt.text)
        form = ReplyForm(
            reasoning=reasoning,
            syntax=template.tool_syntax,
            tools=tools,
            needs_call=self.tool_choice == "required" or self.forced_tool is not None,
            is_parallel=self.parallel_tool_calls and self.forced_tool is None,
            schema=self.schema,
            frame=template.frame,
            is_text_open=has_text and reasoning != "open",
            keeps_reasoning=not self.parses_reasoning,
            is_prefilled=bool(prefill),
        )
        is_free = form.schema is None and not form.needs_call
        if form.reasoning == "possible" and not is_free and not template.can_think:
            # Otherwise reasoning would be a way out of the grammar.
            form = replace(form, reasoning="none")
        return form

    def _callable_tools(self) -> dict[str, Tool]:
        tools = {} if self.tool_choice == "none" else {tool.name: tool for tool in self.tools}
        for name in tools:
            check_limit("tools", len(name), "characters in a name", MAX_NAME_CHARS)
            if not _TOOL_NAME.fullmatch(name):
                raise InputError(f"tools: {name[:80]!r} is no name; use letters, digits, _ and -")
        if self.forced_tool is not None:
            if self.forced_tool not in tools:
                raise InputError(f"tool_choice: no tool is named {self.forced_tool[:80]!r}")
            return {self.forced_tool: tools[self.forced_tool]}
        if self.tool_choice == "required" and not tools:
            raise InputError("tool_choice: it requires a call, but there are no tools")
        return tools


def _reasoning_state(prompt: Prompt, frame: Frame, prefill: str) -> ReasoningState:
    if prefill:
        return "open" if prefill.startswith(THINK) and END_THINK not in prefill else "none"
    return frame.reasoning_after(prompt.text)


class ChatOptions(Options, kw_only=True):
    """llama-server's and vLLM's additions to OpenAI's chat route, for other dialects."""

    enable_thinking: bool | None = None
    reasoning_budget_tokens: Window = -1
    thinking_budget_tokens: Window = -1
    parse_tool_calls: bool = True
    truncate_prompt_tokens: Window | None = None

    def extend(self, chat: Chat) -> Chat:
        switch = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        budgets = chat.reasoning_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        return replace(
            chat,
            template_variables={**chat.template_variables, **switch},
            reasoning_budget=min((n for n in budgets if n >= 0), default=-1),
            parses_calls=self.parse_tool_calls,
            truncation=Truncation(self.truncate_prompt_tokens, "left", self.token_limit),
        )


class ChatGeneration:
    """One reply to a chat. The constructor validates the request; choices can share `prepared`."""

    def __init__(
        self,
        model: ServedModel,
        chat: Chat,
        options: Options,
        defaults: Sampling,
        choice: int = 0,
        prepared: PreparedChat | None = None,
    ) -> None:
        prompt, form, grammar, shown_markers, prefill = prepared or chat.prepare(model)
        extras = Extras(
            grammar=grammar,
            prefill=prefill,
            reports_progress=chat.reports_progress,
            num_top_logprobs=chat.num_top_logprobs,
            shown_markers=shown_markers,
            reasoning_budget=_make_budget(model, chat, form),
            choice=choice,
        )
        self._parser = ReplyParser(form)
        self._num_taken = 0
        self.generation = Generation(model, prompt, options, defaults, extras, self._parser)

    @property
    def content(self) -> str:
        return "".join(part.text for part in self._parser.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self._parser.parts if isinstance(part, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls so far. A call that was cut off has incomplete arguments."""
        parts = merge(self._parser.parts)
        arguments = {part.index: part.text for part in parts if isinstance(part, CallArguments)}
        starts = (part for part in parts if isinstance(part, CallStart))
        return [ToolCall(call.id, call.name, arguments.get(call.index, "")) for call in starts]

    @property
    def finish(self) -> Literal["stop", "length", "tool_calls"]:
        parser = self._parser
        is_out_of_tokens = self.generation.stop_type == "limit" and not parser.is_reached
        if is_out_of_tokens or parser.num_whole_calls < parser.num_calls:
            return "length"
        return "tool_calls" if parser.num_calls else "stop"

    def run(self) -> None:
        self.generation.run()

    def stream(self, ping_s: float | None = None) -> Iterator[Part | Ping]:
        """With `ping_s`, a silence that long yields a Ping."""
        for delta in self.generation.stream(ping_s):
            yield from self.take_parts()
            if not any(delta) and not self.generation.stop_type:
                yield Ping()
        yield from self.take_parts()

    def take_parts(self) -> list[Part]:
        """The parts parsed since the last call, for a caller that streams `generation` itself."""
        parts = self._parser.parts[self._num_taken :]
        self._num_taken += len(parts)
        return merge(parts) if len(parts) > 1 else parts


def _make_budget(model: ServedModel, chat: Chat, form: ReplyForm) -> ReasoningBudget | None:
    limits = [n for n in (chat.reasoning_budget, model.settings.reasoning_budget) if n >= 0]
    if not limits or form.reasoning == "none" or not model.text.prompts.template.can_think:
        return None
    start, end = form.frame.reasoning_tags
    closing = model.text.tokenizer.encode(end)
    if max(closing) >= model.limits.vocab_size:
        return None  # The model cannot write that marker.
    return ReasoningBudget(min(limits), "" if form.reasoning == "open" else start, end, closing)


def allowed_tools(tools: Sequence[Tool], names: Collection[str]) -> list[Tool]:
    if unknown := set(names) - {tool.name for tool in tools}:
        raise InputError(f"tool_choice: no tool is named {min(unknown)[:80]!r}")
    return [tool for tool in tools if tool.name in names]
