"""What every tokenizer offers, and how a control marker is quoted so that it stays text.

A marker is the spelling of a control token, such as `<|im_end|>`. `encode` turns markers into
their ids. `quote` breaks them with a shield, which `encode` removes only after it has looked for
markers: quoted text can pass through any template and still be tokenized as it was written.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, groupby
from os.path import commonprefix

from llama_serve.config.limits import MAX_TEXT_CHARS, check_limit
from llama_serve.errors import InputError, first_line
from llama_serve.text.fair_share import FairSemaphore
from llama_serve.text.tokenizers.markers import list_dividers

SHIELD = "\ufdd0\ufdd1"  # Unicode keeps these noncharacters for a program's own use
# No token spans a boundary: the texts on either side of it are encoded apart.
BOUNDARY = "\ufdd0\ufdd3"
IMAGE_MARK = "\ufdd0\ufdd4"  # where a message's text has one of its images
# Put before a text, it takes sentencepiece's leading space, and merges with nothing that follows.
NO_MERGE = "☺"

# Texts queue with those of their own size, so that none waits for a far longer one. Each queue is
# for more characters than its key. Encoding takes some 250 bytes of memory per character, so the
# two queues of long texts each let in one at a time. The third limits an owner's use of cores.
_QUEUES = {
    500_000: FairSemaphore(1),
    50_000: FairSemaphore(1),
    4_000: FairSemaphore(2, num_spare=sys.maxsize),
}


def check_length(*texts: str, field: str = "prompt") -> None:
    check_limit(field, sum(map(len, texts)), "characters", MAX_TEXT_CHARS)


@contextmanager
def guarding(text: str) -> Iterator[None]:
    """To be held while the text is encoded."""
    check_length(text)
    queue = next((queue for least, queue in _QUEUES.items() if len(text) > least), None)
    with queue.hold() if queue else nullcontext(), catching_panics():
        yield


@contextmanager
def catching_panics() -> Iterator[None]:
    """A panic in a library's Rust is no Exception, so nothing above would answer the client."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Each library makes a class of its own.
            raise
        raise InputError(f"the tokenizer failed: {first_line(error)}") from None


def shield(found: re.Match[str]) -> str:
    return found[0][0] + SHIELD + found[0][1:]


def quote_image_marks(text: str) -> str:
    return text.replace(IMAGE_MARK, SHIELD.join(IMAGE_MARK))


def unquote(text: str) -> str:
    return text.replace(SHIELD, "").replace(BOUNDARY, "")


def any_of(literals: Iterable[str]) -> re.Pattern[str]:
    """Match the longest of these strings, as group 1. With no strings, match nothing."""
    ordered = sorted(set(literals))
    return re.compile(f"({_as_tree(ordered) if ordered else '(?!)'})")


def _as_tree(ordered: list[str]) -> str:
    """A shared start is compared once. Vocabularies have thousands of markers that begin alike."""
    start = commonprefix(ordered)  # noqa: RUF071
    rests = [text[len(start) :] for text in ordered]
    branches = [_as_tree([*run]) for initial, run in groupby(rests, lambda r: r[:1]) if initial]
    optional = "?" if "" in rests else ""
    return re.escape(start) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")


class Tokenizer(ABC):
    size: int  # ids below this have a spelling
    bos_id: int | None = None  # set if plain text should start with it
    eos_id: int | None = None
    adds_space = False  # whether encoding puts a space before the text, as sentencepiece does
    feeds_encoder = False  # Then a prompt is closed, and the reply is a text of its own.
    closing: list[int] = []  # such as T5's </s>

    def __init__(self, markers: dict[str, int]) -> None:
        self.markers = markers
        self.marker_ids = frozenset(markers.values())
        dividers = list_dividers(markers)
        self.hidden_ids = frozenset(id_ for text, id_ in markers.items() if text not in dividers)
        self._marker_pattern = any_of(markers)
        self._pieces = {id_: marker.encode() for marker, id_ in markers.items()}

    def encode(self, text: str) -> list[int]:
        """Markers become control ids unless they are quoted. No BOS is added."""
        with guarding(text):
            return list(chain.from_iterable(map(self._encode, text.split(BOUNDARY))))

    def encode_fragment(self, text: str) -> list[int]:
        """Text from the middle of a document: it gains no leading space and has no control id."""
        tokens = []
        for token in self._encode_continuation(self.quote(text)):
            if token in self.marker_ids and (piece := self.piece(token).decode()).startswith("▁"):
                # Code Llama's merges lead to its markers, which no shield can prevent.
                tokens += self._encode_continuation(f" {piece[1:-1]}")
                tokens += self._encode_continuation(piece[-1])
            else:
                tokens.append(token)
        return tokens

    def _encode_continuation(self, text: str) -> list[int]:
        lead = NO_MERGE if self.adds_space else ""
        return self.encode(lead + text)[len(self.encode(lead)) :] if text else []

    def drop_word_cache(self) -> None:  # noqa: B027
        """Keep nothing between texts. See `word_cache.py`."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _spell(self, token: int) -> bytes: ...

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. A model's padding ids have none."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token) if token < self.size else b""
        return piece

    def decode(self, tokens: Iterable[int]) -> str:
        """The inverse of `encode`, with markers spelled out."""
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def quote(self, text: str) -> str:
        return quote_image_marks(self._marker_pattern.sub(shield, text))

    def encode_unparsed(self, text: str) -> list[int]:
        """As llama.cpp's `"parse_special": false`."""
        check_length(text)
        return self.encode(self.quote(text))

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Start with BOS if the model wants one, and never with two. Close an encoder's prompt."""
        if self.closing and tokens[-len(self.closing) :] != self.closing:
            tokens = tokens + self.closing
        if self.bos_id is None or tokens[:1] == [self.bos_id]:
            return tokens
        return [self.bos_id, *tokens]
