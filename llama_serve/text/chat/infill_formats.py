"""Fill-in-the-middle formats, as rows of data, and the parser that reads a client's text back.

A format must account for the whole prompt: it starts with the format's opener, or with a head that
the format knows, and ends with its closer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Infill:
    """A gap in a file, and what is known of the files around it."""

    prefix: str
    suffix: str
    extra: Sequence[tuple[str, str]] = ()  # name, if known, and text; oldest first
    repository: str = ""
    filename: str = ""


@dataclass(frozen=True)
class InfillFormat:
    """Opener, prefix, divider, suffix, closer; or the two texts the other way round."""

    name: str
    opener: str
    divider: str
    closer: str
    suffix_first: bool = False
    bos: str = ""  # may come before all else
    repository: str = ""  # before the repository's name
    separator: str = ""  # before each file
    preamble: str = ""  # starts a head that only instructs the model that the client expected
    absent: str = ""  # a prompt that holds this is in some other format

    def parse(self, prompt: str) -> Infill | None:
        if not prompt.endswith(self.closer) or (self.absent and self.absent in prompt):
            return None
        body = prompt.removesuffix(self.closer).removeprefix(self.bos)
        start = body.find(self.opener)
        heads = tuple(filter(None, (self.repository, self.separator, self.preamble)))
        if start < 0 or (start > 0 and not body.startswith(heads)):
            return None
        first, found, second = body[start + len(self.opener) :].partition(self.divider)
        if not found:
            return None
        infill = Infill(second, first) if self.suffix_first else Infill(first, second)
        return self._with_files(infill, body[:start]) if self.separator else infill

    def _with_files(self, infill: Infill, head: str) -> Infill:
        repository, *blocks = head.split(self.separator)
        # The last separator announces the file with the gap. If that has no name, none has.
        filename = blocks.pop().strip() if blocks else ""
        extra = [block.partition("\n")[::2] if filename else ("", block) for block in blocks]
        repository = repository.removeprefix(self.repository).strip()
        return replace(infill, extra=tuple(extra), repository=repository, filename=filename)


CODE_LLAMA = InfillFormat("codellama", "<PRE> ", " <SUF>", " <MID>", bos="<s>")

FORMATS = (
    CODE_LLAMA,
    replace(CODE_LLAMA, opener="<PRE>"),
    InfillFormat(
        "starcoder",  # and Stable Code
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        repository="<repo_name>",
        separator="<file_sep>",
    ),
    InfillFormat(
        "qwen-coder",  # and Granite 4 and CodeGemma
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        repository="<|repo_name|>",
        separator="<|file_sep|>",
    ),
    InfillFormat("mercury", "", "<|fim_suffix|>", "<|fim_middle|>", absent="<|fim_prefix|>"),
    InfillFormat("seed-coder", "<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
    InfillFormat(
        "deepseek-coder",
        "<｜fim▁begin｜>",
        "<｜fim▁hole｜>",
        "<｜fim▁end｜>",
        bos="<｜begin▁of▁sentence｜>",
    ),
    InfillFormat("codestral", "[SUFFIX]", "[PREFIX]", "", suffix_first=True, bos="<s>"),
    InfillFormat(
        "codegeex",
        "<|code_suffix|>",
        "<|code_prefix|>",
        "<|code_middle|><|assistant|>\n",
        suffix_first=True,
        preamble="<|user|>\n###",
    ),
    InfillFormat(
        "gpt-blank",
        "```\n",
        "[BLANK]",
        "\n```\n\nFill in the blank to complete the code block. Your response should include only "
        "the code to replace [BLANK], without surrounding backticks.",
    ),
    InfillFormat(
        "hole-filler",
        "</COMPLETION>\n\n<QUERY>\n",  # the end of the last example
        "{{FILL_HERE}}",
        "\n</QUERY>\nTASK: Fill the {{FILL_HERE}} hole. Answer only with the CORRECT completion, "
        "and NOTHING ELSE. Do it now.\n<COMPLETION>",
        preamble="You are a HOLE FILLER.",
    ),
)


def parse_infill(prompt: str) -> tuple[str, Infill] | None:
    """The first format that fits, by name, and its reading; None for any other text."""
    return next(((row.name, infill) for row in FORMATS if (infill := row.parse(prompt))), None)
