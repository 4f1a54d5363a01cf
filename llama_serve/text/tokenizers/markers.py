"""What a marker means, known by its spelling, since a model's files often fail to say."""

from collections.abc import Container

# Models end their turns with these even where their configuration names only one of them.
_TURN_ENDS = (
    "</s> <step> ▁<EOT> <|EOT|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot_id|> <|im_end|> "
    "<eos> <end_of_turn> <turn|> <|tool_response> "  # Gemma
    "<|return|> <|call|> <|flush|> <|calls|> "  # gpt-oss and Solar
    "<|eot|>"  # Muse, whose <|eom|> ends only one message of a reply
)
# These divide a reply into reasoning, tool calls and the answer. As in llama.cpp, a reply shows
# them, or its parts would run together.
_DIVIDERS = frozenset(
    {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}  # gpt-oss and Muse
    | {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}  # Gemma 4
)


def has_channels(markers: Container[str]) -> bool:
    """Return whether <|end|> ends only a part of a reply (gpt-oss, Solar), not the turn (Phi)."""
    return "<|return|>" in markers or "<|flush|>" in markers


def list_turn_ends(markers: Container[str]) -> list[str]:
    """Return the spellings that end a reply, in a vocabulary that has these markers."""
    ends = _TURN_ENDS.split()
    if not has_channels(markers):
        ends.append("<|end|>")
    if "[gMASK]" in markers:  # GLM has no closing marker: it opens the next speaker's turn.
        ends += ["<|user|>", "<|observation|>"]
    return ends


def list_dividers(markers: Container[str]) -> frozenset[str]:
    """Return the spellings that a reply shows, in a vocabulary that has these markers."""
    return _DIVIDERS | {"<|end|>"} if has_channels(markers) else _DIVIDERS
