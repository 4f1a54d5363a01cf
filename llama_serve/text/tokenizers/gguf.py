"""The kinds of tokenizer that a GGUF file holds, built to give the ids that llama.cpp gives."""

import re
import struct
from abc import abstractmethod
from collections.abc import Container, Iterable, Iterator

import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers

from llama_serve.text.tokenizers.base import SHIELD, Tokenizer, any_of, shield, unquote
from llama_serve.text.tokenizers.files import BYTE_ALPHABET, byte_level_bytes, sentencepiece_bytes
from llama_serve.text.tokenizers.gguf_metadata import Kind, Vocabulary
from llama_serve.text.tokenizers.gguf_splitters import SPLITTERS, Splitter
from llama_serve.text.tokenizers.word_cache import drop_word_cache


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Raises ValueError, saying what the file lacks."""
    if not vocabulary.tokens or not vocabulary.model:
        raise ValueError(f"it has no tokenizer.ggml.{'model' if vocabulary.tokens else 'tokens'}")
    if vocabulary.model == "gpt2":
        return _ByteLevel(vocabulary)
    if vocabulary.model == "llama":
        return _SentencePiece(vocabulary)
    if vocabulary.model == "gemma4":
        return _CharacterLevel(vocabulary)
    raise ValueError(
        f"its tokenizer.ggml.model is {vocabulary.model!r}, not 'gpt2', 'llama' or 'gemma4'"
    )


class _GgufTokenizer(Tokenizer):
    """Markers are cut out first, then user-defined tokens, which no quoting hides."""

    def __init__(self, vocabulary: Vocabulary, adds_bos: bool) -> None:
        super().__init__(vocabulary.markers)
        self._tokens, self._kinds = vocabulary.tokens, vocabulary.token_type
        self.size = len(self._tokens)
        if adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token:
            self.bos_id = vocabulary.declared_ids.get("bos")
        self.eos_id = vocabulary.declared_ids.get("eos")
        self._control_pattern = any_of(vocabulary.control_tokens.keys() - vocabulary.always_parsed)
        self._user_defined = vocabulary.user_defined
        self._user_pattern = any_of(self._user_defined.keys() - self.markers.keys())
        # Phi-3's added tokens absorb the white space after them, which GGUF cannot record. Like
        # llama.cpp, go by the name, but also match the "Phi 3.5" that its converter now writes.
        self._rstrip_ids: set[int] = set()
        if re.search("phi[- ]?3", vocabulary.model_name.lower()):
            exempt = ("<unk>", "<s>", "<|endoftext|>")
            whole = self.markers | self._user_defined
            self._rstrip_ids = {id_ for token, id_ in whole.items() if token not in exempt}

    def encode_unparsed(self, text: str) -> list[int]:
        return self.encode(self._control_pattern.sub(shield, text))

    def decode(self, tokens: Iterable[int]) -> str:
        """Like llama-server, it keeps the space that encoding puts before a text."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._cut(text):
            if isinstance(part, int):
                tokens.append(part)
                continue
            if tokens and tokens[-1] in self._rstrip_ids:
                part = part.lstrip(" \t\n\v\f\r")
            if part:
                tokens += self._encode_plain(part)
        return tokens

    def _cut(self, text: str) -> Iterator[str | int]:
        for index, stretch in enumerate(self._marker_pattern.split(text)):
            if index % 2:
                yield self.markers[stretch]
                continue
            for place, part in enumerate(self._user_pattern.split(unquote(stretch))):
                yield self._user_defined[part] if place % 2 else part

    def _spell(self, token: int) -> bytes:
        if self._kinds[token] in (Kind.NORMAL, Kind.BYTE):
            return self._spell_plain(self._tokens[token])
        return self._tokens[token].encode() if self._kinds[token] == Kind.USER_DEFINED else b""

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...

    @abstractmethod
    def _spell_plain(self, token: str) -> bytes: ...


class _ByteLevel(_GgufTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        splitter = find_splitter(vocabulary)
        super().__init__(vocabulary, splitter.adds_bos)
        ids = _mergeable_ids(vocabulary)
        # A byte that has no token is dropped, but only after it has kept its neighbours apart.
        missing = BYTE_ALPHABET.keys() - ids.keys()
        ids |= {byte: id_ for id_, byte in enumerate(missing, self.size)}
        merges = list_merges(vocabulary, ids)
        model = tokenizers.models.BPE(ids, merges, ignore_merges=splitter.keeps_words)
        self._inner = tokenizers.Tokenizer(model)
        self._inner.pre_tokenizer = split_into_bytes(splitter)

    def drop_word_cache(self) -> None:
        drop_word_cache(self._inner)

    def _encode_plain(self, text: str) -> list[int]:
        return [id_ for id_ in self._inner.encode_batch_fast([text])[0].ids if id_ < self.size]

    def _spell_plain(self, token: str) -> bytes:
        return byte_level_bytes(token)


class _CharacterLevel(_GgufTokenizer):
    """Gemma 4's BPE: sentencepiece's spellings, with ranked merges in place of scores.

    It merges characters across whole lines. A character that has no token is spelled in bytes.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, adds_bos=True)
        ids = _mergeable_ids(vocabulary)
        model = tokenizers.models.BPE(ids, list_merges(vocabulary, ids), byte_fallback=True)
        self._inner = tokenizers.Tokenizer(model)
        self._line_breaks = {token: id_ for token, id_ in ids.items() if not token.strip("\n")}

    def drop_word_cache(self) -> None:
        drop_word_cache(self._inner)

    def _encode_plain(self, text: str) -> list[int]:
        """A run of line breaks that is a token is taken whole, whatever the merges say."""
        parts = re.findall(r"\n+|[^\n]+", text.replace(" ", "▁"))
        ids = {part: [id_] for part, id_ in self._line_breaks.items()}
        others = [*set(parts) - ids.keys()]
        for part, encoding in zip(others, self._inner.encode_batch_fast(others), strict=True):
            ids[part] = encoding.ids
        return [id_ for part in parts for id_ in ids[part]]

    def _spell_plain(self, token: str) -> bytes:
        return sentencepiece_bytes(token)


def find_splitter(vocabulary: Vocabulary) -> Splitter:
    if splitter := SPLITTERS.get(vocabulary.pre or "default"):
        return splitter
    raise ValueError(f"its tokenizer.ggml.pre, {vocabulary.pre!r}, is not known")


def split_into_bytes(splitter: Splitter) -> pre_tokenizers.PreTokenizer:
    """Return the step that cuts a text into words, and spells those in byte-level BPE's letters."""
    cuts = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*cuts, to_bytes])


def _mergeable_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Leave out the control tokens, or merges could lead quoted text to one."""
    kinds = vocabulary.token_type
    return {token: id_ for token, id_ in vocabulary.ids.items() if kinds[id_] != Kind.CONTROL}


def list_merges(vocabulary: Vocabulary, ids: Container[str]) -> list[tuple[str, str]]:
    """Return, best first, the merges that lead from two of `ids` to a third."""
    if vocabulary.merges is None:
        raise ValueError("it has no tokenizer.ggml.merges")
    merges = []
    for merge in dict.fromkeys(vocabulary.merges):  # of two that are equal, the first counts
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


class _SentencePiece(_GgufTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, adds_bos=True)
        self.adds_space = vocabulary.add_space_prefix
        self._unknown_id = vocabulary.declared_ids["unknown"]
        self._inner = sentencepiece.SentencePieceProcessor()
        self._inner.load_from_serialized_proto(_sentencepiece_model(vocabulary))

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._inner.encode(f" {text}" if self.adds_space else text)
        return [id_ if id_ < self.size else self._unknown_id for id_ in ids]

    def _spell_plain(self, token: str) -> bytes:
        return sentencepiece_bytes(token)


def _sentencepiece_model(vocabulary: Vocabulary) -> bytes:
    """The tokenizer.model, a protocol buffer, that merges by score and normalizes nothing.

    The library insists on distinct pieces, on all 256 bytes and on one unknown piece. Stand-ins
    keep the places of those that it must not produce, and what is missing comes after the last.
    """
    byte_names = {f"<0x{byte:02X}>" for byte in range(256)}
    pieces = []
    for id_, token in enumerate(vocabulary.tokens):
        is_control = vocabulary.token_type[id_] in (Kind.CONTROL, Kind.UNKNOWN)
        kind = Kind.BYTE if token in byte_names else Kind.NORMAL
        if vocabulary.ids.get(token) != id_ or "\0" in token or (is_control and kind != Kind.BYTE):
            token, kind = f"{SHIELD}{id_}", Kind.CONTROL
        pieces.append(_piece(token, kind, vocabulary.scores[id_]))
    pieces += [_piece(name, Kind.BYTE) for name in byte_names - vocabulary.ids.keys()]
    pieces.append(_piece(SHIELD, Kind.UNKNOWN))
    trainer = _number(3, 2) + _number(35, 1)  # model_type: BPE, byte_fallback: true
    normalizer = _number(3, 0) + _number(4, 0)  # no add_dummy_prefix or remove_extra_whitespaces
    return b"".join(pieces) + _message(2, trainer) + _message(3, normalizer)


def _piece(token: str, kind: Kind, score: float = 0.0) -> bytes:
    score_field = _varint(2 << 3 | 5) + struct.pack("<f", score)
    return _message(1, _message(1, token.encode()) + score_field + _number(3, kind))


def _message(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
