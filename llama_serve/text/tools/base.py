"""The interface of a tool syntax: the way in which one family of models writes tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from llama_serve.text.chat.messages import Message, Tool, ToolCall, one_call_per_turn
from llama_serve.text.tools.lark_rules import LarkRules
from llama_serve.text.tools.parameters import Schema
from llama_serve.text.tools.scanner import Scanner, Waiting

CALL, END_CALL = "<tool_call>", "</tool_call>"  # Several families use these tags.


class CallSink(Protocol):
    """Receives the calls that a syntax parses, with their arguments as pieces of JSON text."""

    @property
    def tools(self) -> Mapping[str, Tool]: ...

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self, last_arguments: str) -> None: ...


@dataclass(frozen=True)
class ToolSyntax(ABC):
    """Calls read: start NAME middle ARGUMENTS, then (between NAME middle ARGUMENTS)*, then end."""

    openers: tuple[str, ...]  # Each announces a call amid text. Every call has the last one.
    start: str
    middle: str
    between: str | None  # None if the model writes one call per turn
    end: str
    tags: tuple[str, ...]  # parts of the strings above that a vocabulary may have as control tokens

    # Whether values are written without quotes, so that only the tool's schema gives their types.
    has_untyped_values: ClassVar[bool] = False

    @property
    def is_bare(self) -> bool:
        """Whether a reply may begin with a call that no opener announces."""
        return not self.start.startswith(self.openers)

    def matches(self, rendered: str, call: ToolCall) -> bool:
        """Whether a chat template's output has `call` in this syntax."""
        return self.start + call.name + self.middle in rendered

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite earlier calls and results into a form that this family's templates accept."""
        return one_call_per_turn(messages) if self.between is None else messages

    @abstractmethod
    def parse(self, source: Scanner, out: CallSink, opener: str) -> Waiting[None]:
        """Read the calls after `opener`, which is empty for a bare call.

        If no call is started, the caller returns what was read as ordinary text.
        """

    def arguments_grammar(self, tool: Tool, schema: Schema, rules: LarkRules) -> str:
        """Return the Lark expression for a call's ARGUMENTS, constrained to `schema`."""
        return rules.json(schema)
