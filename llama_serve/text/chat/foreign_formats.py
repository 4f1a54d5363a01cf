"""Chat formats that clients render themselves, and the one parser that reads them back.

A format is a table: for each role, the strings that can end its text, and whose turn each begins.
The parser makes a fixed number of passes per format. A format must account for the whole prompt:
it starts with one of the format's openers and ends in an open assistant turn.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from llama_serve.config.limits import MAX_MESSAGES, check_limit
from llama_serve.text.chat.messages import Message
from llama_serve.text.tokenizers.base import any_of

START = "start"  # the role before the first turn

Openers = Mapping[str, str]  # a string -> the role whose turn it begins
Boundaries = Mapping[str, Openers]  # a role -> what can end its text


@dataclass(frozen=True)
class Turn:
    opener: str  # all that lies between the previous turn's text and this one's
    message: Message


@dataclass(frozen=True)
class Conversation:
    """Openers and texts, joined in order, give back the prompt, less any second wrapping."""

    format: str
    bos: str  # the format's, which the first opener may include
    turns: list[Turn]


class ChatFormat:
    def __init__(
        self,
        name: str,
        boundaries: Boundaries,
        end_marker: str = "",  # a prompt that ends in it has no open turn
        bos: str = "",  # may precede the first opener
        trailer: str = "",  # follows the last opener, and is no part of the reply
        closes_prefill: bool = False,  # writes a reply's start as a finished turn, then invites one
    ) -> None:
        self.name = name
        self._end_marker = end_marker
        self._bos = bos
        self._trailer = trailer
        self._closes_prefill = closes_prefill
        first = {lead + text: to for text, to in boundaries[START].items() for lead in ("", bos)}
        self._boundaries = {**boundaries, START: first}
        self._patterns = {role: any_of(ends) for role, ends in self._boundaries.items()}
        invitations = [text for text, to in boundaries["user"].items() if to == "assistant"]
        self._invitations = sorted(invitations, key=len, reverse=True)

    def parse(self, prompt: str) -> Conversation | None:
        if self._trailer:
            if not prompt.endswith(tuple(text + self._trailer for text in self._invitations)):
                return None
            prompt = prompt.removesuffix(self._trailer)
        if not (turns := self._read_open(prompt)):
            return None
        *history, last = self._unwrap(prompt, turns) or turns
        opener = last.opener if last.message.content else last.opener + self._trailer
        return Conversation(self.name, self._bos, [*history, Turn(opener, last.message)])

    def _unwrap(self, prompt: str, turns: list[Turn]) -> list[Turn]:
        """To add rules to an edit, Continue makes the finished prompt a message of a second one."""
        body, start = self._without_invitation(prompt), 0
        for index, turn in enumerate(turns[:2]):  # the rules, if written, come first
            start += len(turn.opener)
            inner = self._read_open(body[start:]) if turn.message.role == "user" else []
            if inner and inner[0].message.role == "user":
                return [*turns[:index], Turn(turn.opener, inner[0].message), *inner[1:]]
            start += len(turn.message.content)
        return []

    def _read_open(self, prompt: str) -> list[Turn]:
        reopened = self._read(self._without_invitation(prompt)) if self._closes_prefill else []
        return reopened or self._read(prompt)

    def _without_invitation(self, prompt: str) -> str:
        """Empty, unless the prompt ends by opening the assistant's turn."""
        return next((prompt[: -len(end)] for end in self._invitations if prompt.endswith(end)), "")

    def _read(self, prompt: str) -> list[Turn]:
        role, openers = START, []
        match = self._patterns[role].match(prompt)
        while match:
            role = self._boundaries[role][match[0]]
            openers.append((role, match.start(), match.end()))
            match = self._patterns[role].search(prompt, match.end())
        is_closed = self._end_marker and prompt.rstrip().endswith(self._end_marker)
        if role != "assistant" or len(openers) < 2 or is_closed:
            return []
        check_limit("prompt", len(openers), "turns", MAX_MESSAGES)
        openers.append(("", len(prompt), len(prompt)))
        return [
            Turn(prompt[start:end], Message(role, prompt[end:next_start]))
            for (role, start, end), (_, next_start, _) in pairwise(openers)
        ]


def _turns(openers: Openers, *separators: str, first: Openers | None = None) -> Boundaries:
    """A format in which a separator and an opener stand between any two texts."""
    ends = {gap + opener: role for gap in separators for opener, role in openers.items()}
    return {START: first or openers} | dict.fromkeys(("system", *openers.values()), ends)


def _headed(header: str, *separators: str) -> Boundaries:
    """A format whose openers name the role."""
    roles = ("system", "user", "assistant", "tool", "ipython")
    return _turns({header.format(role=role): role for role in roles}, *separators)


def _labelled(
    user: str, assistant: str, separator: str, first: Openers, after_system: str | None = None
) -> Boundaries:
    """A format of plain words, which is read strictly so that less prose is mistaken for it."""
    boundaries = _turns({user: "user", assistant: "assistant"}, separator, first=first)
    return {**boundaries, "system": {(after_system or separator) + user: "user"}}


# Stock sentences stand where there is no system message, and are not read as one.
_ALPACA_STOCK = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n"
)
_DEEPSEEK_STOCK = (
    "You are an AI programming assistant, utilizing the DeepSeek Coder model, developed by "
    "DeepSeek Company, and your  role is to assist with questions related to computer science. "
    "For politically sensitive questions, security and privacy issues, and other non-computer "
    "science questions, you will not answer.\n"
)
_LLAVA_STOCK = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_XWIN_STOCK = (
    "<system>: You are an AI coding assistant that helps people with programming. "
    "Write a response that appropriately completes the user's request.\n"
)

_INSTRUCTION, _RESPONSE = "### Instruction:\n", "### Response:\n"
_ALPACA_OPENERS = {_ALPACA_STOCK + _INSTRUCTION: "user", _INSTRUCTION: "user"}
_LLAMA3_HEADER = "<|start_header_id|>{role}<|end_header_id|>"
_CONTINUES_LLAMA2 = {
    START: {"[INST] <<SYS>>\n ": "system", "[INST] ": "user"},
    "system": {"\n<</SYS>>\n\n ": "user"},
    "user": {" [/INST]": "assistant", " [/INST][INST] ": "user"},
    "assistant": {"</s>\n<s>[INST] ": "user"},
}

# Where two rows find as many turns, the earlier wins: put the stricter spelling first.
FORMATS = (
    ChatFormat("codestral", _CONTINUES_LLAMA2, end_marker="</s>", bos="<s>", trailer="\n"),
    ChatFormat("llama2", _CONTINUES_LLAMA2, end_marker="</s>", bos="<s>"),
    ChatFormat(  # as Meta and Mistral write it
        "llama2",
        {
            START: {"[INST] <<SYS>>\n": "system", "[INST] ": "user"},
            "system": {"\n<</SYS>>\n\n": "user"},
            "user": {" [/INST] ": "assistant", " [/INST]": "assistant"},
            "assistant": {
                f"{space}</s>{gap}[INST] ": "user"
                for space in ("", " ")
                for gap in ("", " ", "<s>", "<s> ")
            },
        },
        end_marker="</s>",
        bos="<s>",
    ),
    ChatFormat("chatml", _headed("<|im_start|>{role}\n", "<|im_end|>\n"), end_marker="<|im_end|>"),
    ChatFormat(  # as Meta writes it
        "llama3",
        _headed(_LLAMA3_HEADER + "\n\n", "<|eot_id|>", "<|eom_id|>"),
        end_marker="<|eot_id|>",
        bos="<|begin_of_text|>",
    ),
    ChatFormat(  # as Continue does
        "llama3",
        _headed(_LLAMA3_HEADER + "\n", "<|eot_id|>", "<|eot_id|>\n"),
        end_marker="<|eot_id|>",
        bos="<|begin_of_text|>",
    ),
    ChatFormat(
        "gemma",
        _turns(
            {"<start_of_turn>user\n": "user", "<start_of_turn>model\n": "assistant"},
            "<end_of_turn>\n",
        ),
        end_marker="<end_of_turn>",
        bos="<bos>",
    ),
    ChatFormat(
        "zephyr",
        _turns(
            {"<|user|>\n": "user", "<|assistant|>\n": "assistant"},
            "</s>\n",
            first={
                "<|system|>": "system",
                "<|system|>\n": "system",
                "<|system|> </s>\n<|user|>\n": "user",
                "<|user|>\n": "user",
            },
        ),
        end_marker="</s>",
        bos="<s>",
    ),
    ChatFormat(
        "openchat",
        _turns(
            {
                "GPT4 Correct User: ": "user",
                "GPT4 Correct Assistant: ": "assistant",
                "GPT4 Correct Assistant:": "assistant",
            },
            "<|end_of_turn|>",
        ),
        end_marker="<|end_of_turn|>",
        bos="<s>",
    ),
    ChatFormat(
        "codellama-70b",
        _turns(
            {f"Source: {role}\n\n ": role for role in ("system", "user", "assistant")}
            | {f"Source: assistant\nDestination: user{s}": "assistant" for s in ("\n\n", "\n\n ")}
            | {"Source: assistant\nDestination: user": "assistant"},  # trimmed, inside a message
            " <step> ",
        ),
        end_marker="<step>",
        bos="<s>",
        closes_prefill=True,
    ),
    ChatFormat(
        "deepseek",
        {
            START: {
                _DEEPSEEK_STOCK + _INSTRUCTION: "user",
                _DEEPSEEK_STOCK + _RESPONSE: "assistant",
            },
            "user": {
                f"\n{_INSTRUCTION}": "user",
                f"\n{_RESPONSE}": "assistant",
                f"\n{_DEEPSEEK_STOCK}{_INSTRUCTION}": "user",  # rules, then a wrapped prompt
            },
            "assistant": {f"<|EOT|>\n{_INSTRUCTION}": "user", f"<|EOT|>\n{_RESPONSE}": "assistant"},
        },
        end_marker="<|EOT|>",
        closes_prefill=True,  # a wrapped prompt's
    ),
    ChatFormat("alpaca", _labelled(_INSTRUCTION, _RESPONSE, "\n\n", _ALPACA_OPENERS)),
    ChatFormat(
        "phind",
        _labelled(
            "### User Message\n",
            "### Assistant\n",
            "\n",
            {"### System Prompt\n": "system", "### User Message\n": "user"},
            after_system="\n\n",
        ),
    ),
    ChatFormat(
        "neural-chat",
        _labelled(
            "### User:\n",
            "### Assistant:\n",
            "\n",
            {"### System:\n": "system", "### User:\n": "user"},
        ),
    ),
    ChatFormat(
        "xwin-coder",
        _labelled(
            "<user>: ", "<AI>: ", "\n", {"<system>: ": "system", f"{_XWIN_STOCK}<user>: ": "user"}
        ),
    ),
    ChatFormat(
        "llava",
        _labelled("USER: <image>", "ASSISTANT: ", "\n", {f"{_LLAVA_STOCK}USER: <image>": "user"}),
    ),
    ChatFormat(
        "granite",
        _labelled(
            "Question:\n", "Answer:\n", "\n\n", {"\n\nSystem:\n ": "system", "Question:\n": "user"}
        ),
    ),
    ChatFormat(
        "phi2", _labelled("\n\nInstruct: ", "\n\nOutput: ", " ", {"\n\nInstruct: ": "user"})
    ),
    ChatFormat(
        "anthropic",
        _turns(
            {"\n\nHuman: ": "user", "\n\nAssistant: ": "assistant", "\n\nAssistant:": "assistant"},
            " ",
            "",
            first={"\n\nHuman: ": "user"},
        ),
        closes_prefill=True,
    ),
)

# Alpaca's system text has no opener, so any document could start it: this row is the last resort.
_ALPACA_WITH_SYSTEM = ChatFormat(
    "alpaca", _labelled(_INSTRUCTION, _RESPONSE, "\n\n", {"": "system", **_ALPACA_OPENERS})
)

# These begin as a page of Markdown might, and have no marker that ends a reply.
_PAGE_LIKE = ("alpaca", "granite", "neural-chat", "phind")
_HEADING = re.compile(r"\n#{1,6}\s")
_PARAGRAPH = re.compile(r"\n\r?\n\S")


def parse_chat(prompt: str) -> Conversation | None:
    """The reading that finds the most turns, or None for plain text."""
    if readings := [reading for row in FORMATS if (reading := row.parse(prompt))]:
        best = max(readings, key=lambda reading: len(reading.turns))
        may_be_page = best.format in _PAGE_LIKE and not prompt.startswith(_ALPACA_STOCK)
        return None if may_be_page and _runs_on(best, _HEADING) else best
    reading = _ALPACA_WITH_SYSTEM.parse(prompt)
    return None if reading is None or _is_document(prompt, reading) else reading


def _is_document(prompt: str, reading: Conversation) -> bool:
    """Whether Alpaca's headings are only quoted, or are two sections of a longer page."""
    system = reading.turns[0].message.content
    is_quoted = any(system.count(quote) % 2 for quote in ("```", '"""', "'''"))
    is_titled = system.startswith("#") and not prompt.endswith(_RESPONSE)
    return is_quoted or is_titled or _runs_on(reading, _HEADING, _PARAGRAPH)


def _runs_on(reading: Conversation, *breaks: re.Pattern[str]) -> bool:
    """Whether the open turn, once begun, has one of `breaks` outside its code fences."""
    prose, depth = [], 0
    for line in reading.turns[-1].message.content.lstrip().split("\n"):
        if depth == 0:
            prose.append(line)
        if (fence := line.strip()).startswith("```"):
            # One that names a language never closes: the file being edited may be Markdown.
            depth += 1 if depth == 0 or fence.strip("`") else -1
    # An edit's prefill may set its open fence apart from the words before it.
    text = "\n".join(prose[:-1] if depth else prose)
    return any(pattern.search(text) for pattern in breaks)
