"""Texts, and pairs of texts, to the ids that an embedding model or a reranker reads."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from llama_serve.errors import InputError
from llama_serve.ipc.messages import Vocabulary
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.tokenizers.base import guarding
from llama_serve.text.tokenizers.word_cache import drop_word_cache

SLOTS = re.compile(r"\{(?:query|document)\}")  # of a reranker's template
_MAX_MERGED = 8  # about how many tokens are saved where texts merge with a template's words


class Input(NamedTuple):
    tokens: list[int]
    second_segment: int = 0  # where the document begins, or the text after a prompt
    num_dropped: int = 0  # tokens that did not fit


class EncoderText:
    """Cuts and frames by itself, since the library's truncation is a setting that threads share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._inner = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._prompts = vocabulary.prompts
        self._default = vocabulary.default_prompt
        self.opening, self.closing = _frame(self._inner.encode("a"))
        pair = self._inner.encode("a", "b")
        self._pair_frame = _frame(pair)
        # How many of the ids between a pair's texts already count as the second one's.
        self._num_early = sum(pair.type_ids[: pair.sequence_ids.index(1)])
        self._template = SLOTS.split(vocabulary.pair_template)
        self.has_template = bool(vocabulary.pair_template)
        if self.has_template:
            self._pair_frame, self._num_early = [*map(self.encode, self._template)], 0

    def drop_word_cache(self) -> None:
        drop_word_cache(self._inner)

    def encode(self, text: str) -> list[int]:
        with guarding(text):
            return list(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        return self.decode([token]).encode()

    def singles(self, texts: Sequence[str], limit: int, prompt_name: str | None) -> list[Input]:
        if prompt_name is not None and prompt_name not in self._prompts:
            names = ", ".join(self._prompts) or "none"
            raise InputError(f"prompt_name: this model has {names}")
        prompt = self._prompts.get(prompt_name or self._default, "")
        start = len(self.opening) + len(self.encode(prompt)) if prompt else 0
        with one_per_owner(0, len(texts)):
            return [self.framed(self.encode(prompt + text), limit, start) for text in texts]

    def framed(self, tokens: list[int], limit: int, start: int = 0) -> Input:
        kept = tokens[: max(limit - len(self.opening) - len(self.closing), 0)]
        return Input(self.opening + kept + self.closing, start, len(tokens) - len(kept))

    def pairs(self, query: str, documents: Sequence[str], limit: int) -> list[Input]:
        with one_per_owner(0, len(documents)):
            return self._pairs(query, documents, limit)

    def _pairs(self, query: str, documents: Sequence[str], limit: int) -> list[Input]:
        first = self.encode(query)
        pairs = [self._pair(first, self.encode(document), limit) for document in documents]
        if not self.has_template:
            return pairs
        # A template's words merge with the texts, so a pair that fits is encoded as one text.
        before, between, after = self._template
        for index, document in enumerate(documents):
            if pairs[index].num_dropped <= _MAX_MERGED:
                tokens = self.encode(before + query + between + document + after)
                if len(tokens) <= limit:
                    pairs[index] = Input(tokens)
        return pairs

    def _pair(self, first: list[int], second: list[int], limit: int) -> Input:
        """The longer text is cut first, as in transformers."""
        opening, middle, closing = self._pair_frame
        room = max(limit - len(opening) - len(middle) - len(closing), 0)
        shorter = min(len(first), len(second), room // 2)
        num_first = shorter if len(first) <= len(second) else room - shorter
        head = opening + first[:num_first] + middle
        num_dropped = max(len(first) + len(second) - room, 0)
        tokens = head + second[: room - num_first] + closing
        return Input(tokens, len(head) - self._num_early, num_dropped)

    def has_frame(self, tokens: list[int]) -> bool:
        ending = tokens[len(tokens) - len(self.closing) :]
        return tokens[: len(self.opening)] == self.opening and ending == self.closing


def _frame(encoding: tokenizers.Encoding) -> list[list[int]]:
    """The control ids that stand before, between and after the texts."""
    parts: list[list[int]] = [[]]
    for token, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if sequence is None:
            parts[-1].append(token)
        elif sequence == len(parts) - 1:
            parts.append([])
    return parts
