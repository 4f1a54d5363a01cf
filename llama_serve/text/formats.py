"""Chat formats that clients render themselves, and the one parser that reads them back.

A format is a table: for each role, the strings that can end its text, and whose turn each begins.
The parser makes one pass per format. A format must account for the whole prompt: it starts with
one of the format's openers and ends in an open assistant turn.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from llama_serve.text.template import Message
from llama_serve.text.tokenizer import any_of

START = "start"  # the role before the first turn


@dataclass(frozen=True)
class Turn:
    opener: str  # all that lies between the previous turn's text and this one's
    message: Message


@dataclass(frozen=True)
class Conversation:
    """Openers and texts, joined in order, give back the prompt."""

    format: str
    bos: str  # the format's, which the first opener may include
    turns: list[Turn]


class ChatFormat:
    def __init__(
        self,
        name: str,
        boundaries: Mapping[str, Mapping[str, str]],  # role -> boundary -> next role
        end_marker: str = "",  # a prompt that ends in it has no open turn
        bos: str = "",  # may precede the first opener
    ) -> None:
        self.name = name
        self._end_marker = end_marker
        self._bos = bos
        first = {lead + text: to for text, to in boundaries[START].items() for lead in ("", bos)}
        self._boundaries = {**boundaries, START: first}
        self._patterns = {role: any_of(ends) for role, ends in self._boundaries.items()}

    def parse(self, prompt: str) -> Conversation | None:
        role, openers = START, []
        match = self._patterns[role].match(prompt)
        while match:
            role = self._boundaries[role][match[0]]
            openers.append((role, match.start(), match.end()))
            match = self._patterns[role].search(prompt, match.end())
        is_closed = self._end_marker and prompt.rstrip().endswith(self._end_marker)
        if role != "assistant" or len(openers) < 2 or is_closed:
            return None
        openers.append(("", len(prompt), len(prompt)))
        turns = [
            Turn(prompt[start:end], Message(role, prompt[end:next_start]))
            for (role, start, end), (_, next_start, _) in pairwise(openers)
        ]
        return Conversation(self.name, self._bos, turns)


def _headed(header: str, *closers: str) -> dict[str, dict[str, str]]:
    """The boundaries of a format in which every turn is a header, a text and a closer."""
    roles = ("system", "user", "assistant", "tool", "ipython")
    openers = {header.format(role=role): role for role in roles}
    ends = {closer + opener: role for closer in closers for opener, role in openers.items()}
    return {START: openers} | dict.fromkeys(roles, ends)


_LLAMA3_HEADER = "<|start_header_id|>{role}<|end_header_id|>"

# Where two rows find as many turns, the earlier wins: put the stricter spelling first.
FORMATS = (
    ChatFormat(  # as Continue writes it
        "llama2",
        {
            START: {"[INST] <<SYS>>\n ": "system", "[INST] ": "user"},
            "system": {"\n<</SYS>>\n\n ": "user"},
            "user": {" [/INST]": "assistant", " [/INST][INST] ": "user"},
            "assistant": {"</s>\n<s>[INST] ": "user"},
        },
        end_marker="</s>",
        bos="<s>",
    ),
    ChatFormat(  # as Meta and Mistral do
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
)


def parse_chat(prompt: str) -> Conversation | None:
    """The reading that finds the most turns, or None for plain text."""
    readings = filter(None, (row.parse(prompt) for row in FORMATS))
    return max(readings, key=lambda reading: len(reading.turns), default=None)
