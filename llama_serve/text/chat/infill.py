"""A model's own fill-in-the-middle markers, and the ids that they make of a gap in a file."""

import sys
from dataclasses import dataclass
from itertools import chain

from llama_serve.config.limits import MAX_TEXT_PARTS, check_limit
from llama_serve.errors import InputError
from llama_serve.text.chat.infill_formats import CODE_LLAMA, FORMATS, Infill, InfillFormat
from llama_serve.text.tokenizers.base import Tokenizer, check_length

SNIPPET_SEPARATOR = "\n\n--- snippet ---\n\n"  # for a model with no marker between files
PREFIX_SHARE = 3 / 4  # of the room, when prefix and suffix are both too long

_OTHER_END_MARKERS = ("<|fim_pad|>", "<fim_pad>", "<|file_separator|>", "[MIDDLE]")


class NoInfillMarkers(InputError):
    def __init__(self) -> None:
        super().__init__("Infill is not supported by this model: it has no fill-in-middle tokens")


@dataclass(frozen=True)
class Infiller:
    tokenizer: Tokenizer
    format: InfillFormat
    ids: dict[str, int]  # of those of the format's markers that the model has

    @property
    def end_ids(self) -> set[int]:
        """Whichever marker comes next, the middle is over."""
        markers = self.tokenizer.markers
        return {*self.ids.values(), *(markers[end] for end in _OTHER_END_MARKERS if end in markers)}

    def encode(self, infill: Infill, max_tokens: int = sys.maxsize) -> list[int]:
        """The text nearest to the gap gets the room first, and other files get what is left."""
        row, tokenizer = self.format, self.tokenizer
        check_limit("prompt", len(infill.extra), "other files", MAX_TEXT_PARTS)
        check_length(infill.prefix, infill.suffix, *chain.from_iterable(infill.extra))
        # Meta and Mistral give the prefix sentencepiece's leading space, and the suffix none.
        space = " " if tokenizer.adds_space and infill.prefix else ""
        prefix = tokenizer.encode_fragment(space + infill.prefix)
        suffix = tokenizer.encode_fragment(infill.suffix)
        bos = tokenizer.with_bos([])
        opener, divider, closer = map(self._marked, (row.opener, row.divider, row.closer))

        room = max(max_tokens - len(bos + opener + divider + closer), 0)
        num_prefix = min(len(prefix), max(int(room * PREFIX_SHARE), room - len(suffix)))
        prefix, suffix = prefix[len(prefix) - num_prefix :], suffix[: room - num_prefix]
        files = self._encode_files(infill, room - len(prefix) - len(suffix))
        first, second = (suffix, prefix) if row.suffix_first else (prefix, suffix)
        return bos + files + opener + first + divider + second + closer

    def _encode_files(self, infill: Infill, room: int) -> list[int]:
        """Whole files are dropped, oldest first: a cut that moved would defeat the prefix cache."""
        row = self.format
        head, tail = [], []
        if row.separator in self.ids and (infill.extra or infill.filename):
            tail = self._marked(row.separator, _line(infill.filename))
        if row.repository in self.ids and infill.repository:
            head = self._marked(row.repository, _line(infill.repository))
        room -= len(head) + len(tail)
        if room < 0:
            return []
        files = []
        for name, text in reversed(infill.extra):
            header = _line(name) if row.separator in self.ids else SNIPPET_SEPARATOR
            tokens = self._marked(row.separator, header + text)
            room -= len(tokens)
            if room < 0:
                break
            files.append(tokens)
        return [*head, *chain.from_iterable(reversed(files)), *tail]

    def _marked(self, marker: str, text: str = "") -> list[int]:
        ids = [self.ids[marker]] if marker in self.ids else []
        return ids + self.tokenizer.encode_fragment(text)


def find_infiller(tokenizer: Tokenizer, vocab_size: int, *own: InfillFormat) -> Infiller | None:
    """The first known format whose markers the model has, or else the one that its file declares.

    Two Code Llamas have the markers and no use for them. The 34B's files list them past the model's
    `vocab_size`. The 70B, known by its `<step>`, was not trained to fill in.
    """
    if "<step>" in tokenizer.markers:
        return None
    for row in (*FORMATS, *own):
        ids = {}
        for marker in (row.opener, row.divider, row.closer, row.repository, row.separator):
            piece = f"▁{marker.strip()}" if row is CODE_LLAMA else marker
            if tokenizer.markers.get(piece, vocab_size) < vocab_size:
                ids[marker] = tokenizer.markers[piece]
        if row.opener in ids and row.divider in ids and (row.closer in ids or not row.closer):
            return Infiller(tokenizer, row, ids)
    return None


def _line(name: str) -> str:
    return f"{name}\n" if name else ""
