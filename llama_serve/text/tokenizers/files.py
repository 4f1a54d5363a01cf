"""The three kinds of tokenizer file: tokenizer.json, sentencepiece's, and tiktoken's."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile

import msgspec
import sentencepiece
import tiktoken
import tokenizers

from llama_serve.text.chat.messages import END_THINK, THINK
from llama_serve.text.tokenizers.base import NO_MERGE, SHIELD, Tokenizer, unquote
from llama_serve.text.tokenizers.config import AddedToken
from llama_serve.text.tokenizers.word_cache import drop_word_cache

# Control tokens that tokenizer files often declare as ordinary ones.
_CODE_LLAMA_MARKERS = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>", "<step>")
UNDECLARED_MARKER = re.compile("|".join((r"<[|｜].+[|｜]>", *_CODE_LLAMA_MARKERS)))


def sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


BYTE_ALPHABET = _byte_level_alphabet()


def byte_level_bytes(piece: str) -> bytes:
    if not BYTE_ALPHABET.keys() >= set(piece):
        return piece.encode()
    return bytes(BYTE_ALPHABET[character] for character in piece)


class JsonTokenizer(Tokenizer):
    def __init__(self, text: str, added_tokens: Sequence[AddedToken] = ()) -> None:
        """As in transformers, `added_tokens` from tokenizer_config.json amend the file's own."""
        # Raw values leave the vocabulary, which is most of the file, unparsed.
        parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "model" not in parts:
            raise ValueError("it is not a tokenizer.json")
        listed = msgspec.json.decode(parts.get("added_tokens", b"[]"))
        added = {token["content"]: token for token in listed}
        for amended in added_tokens:  # The library gives a new token its id.
            token = added.setdefault(amended.content, {"id": 0, "special": False})
            is_special = token["special"] or amended.special
            token |= msgspec.structs.asdict(amended) | {"special": is_special}
        names = [
            t for t, token in added.items() if token["special"] or UNDECLARED_MARKER.fullmatch(t)
        ]
        for name in names:
            added[name]["normalized"] = False  # Match it before the normalizer removes SHIELD.

        normalizers = [{"type": "Replace", "pattern": {"String": SHIELD}, "content": ""}]
        if own_normalizer := msgspec.json.decode(parts.get("normalizer", b"null")):
            normalizers.append(own_normalizer)
        changes = {
            "added_tokens": list(added.values()),
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "truncation": None,
            "padding": None,
        }
        self._inner = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(parts | changes))
        ids = {name: self._inner.token_to_id(name) for name in (*names, *_CODE_LLAMA_MARKERS)}
        markers = {name: id_ for name in names if (id_ := ids[name]) is not None}
        if ids["▁<PRE>"] is not None:  # perhaps as an ordinary token
            for piece in _CODE_LLAMA_MARKERS:
                if piece not in markers and (id_ := ids[piece]) is not None:
                    markers[piece] = id_
                    self._inner.add_special_tokens([tokenizers.AddedToken(piece, normalized=False)])
        super().__init__(markers)
        self._added_ids = set(map(self._inner.token_to_id, added))
        self._is_byte_level = b'"ByteLevel"' in bytes(parts.get("decoder", b""))
        self.size = self._inner.get_vocab_size()

        if not self._is_byte_level and self._inner.token_to_id("▁") is None:
            raise ValueError("it is neither byte-level BPE nor in sentencepiece's style")
        # Encoding a sample shows which tokens the post-processor puts around a text.
        plain, framed = self.encode("a"), self._inner.encode("a").ids
        self.adds_space = bool(plain) and self.piece(plain[0]).startswith(b" ")
        if framed[:1] != plain[:1]:
            self.bos_id = framed[0]
        ending = takewhile(lambda token: token not in plain, reversed(framed))
        self._closing = list(ending)[::-1]

    def drop_word_cache(self) -> None:
        drop_word_cache(self._inner)

    def feed_encoder(self) -> None:
        self.feeds_encoder, self.closing = True, self._closing

    def _encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run, and computes no offsets.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _spell(self, token: int) -> bytes:
        piece: str = self._inner.id_to_token(token) or ""
        if not self._is_byte_level:
            return sentencepiece_bytes(piece)
        return piece.encode() if token in self._added_ids else byte_level_bytes(piece)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, data: bytes, added_tokens: Mapping[int, AddedToken], legacy: bool) -> None:
        self._inner = inner = sentencepiece.SentencePieceProcessor()
        try:
            inner.load_from_serialized_proto(data)
        except (RuntimeError, ValueError):
            raise ValueError("it is cut short, or not a tokenizer file") from None
        self.size = inner.get_piece_size()
        markers = {
            piece: id_
            for id_, piece in enumerate(inner.id_to_piece(list(range(self.size))))
            if inner.is_control(id_) or id_ == inner.unk_id() or UNDECLARED_MARKER.fullmatch(piece)
        }
        # Gemma also lists ordinary pieces as added tokens, such as its line breaks and HTML tags.
        markers |= {
            token.content: id_
            for id_, token in added_tokens.items()
            if token.special or id_ >= self.size or inner.id_to_piece(id_) != token.content
        }
        super().__init__(markers)
        self._lstrip_ids = {id_ for id_, token in added_tokens.items() if token.lstrip}
        self._rstrip_ids = {id_ for id_, token in added_tokens.items() if token.rstrip}
        self._is_legacy = legacy
        self.bos_id = inner.bos_id() if inner.bos_id() >= 0 else None
        self.eos_id = inner.eos_id() if inner.eos_id() >= 0 else None
        self.adds_space = inner.encode("a", out_type=str)[0].startswith("▁")

    def _encode(self, text: str) -> list[int]:
        parts = self._marker_pattern.split(text)
        ids = [self.markers[marker] for marker in parts[1::2]]
        tokens: list[int] = []
        for plain, before, after in zip(parts[::2], [None, *ids], [*ids, None], strict=True):
            plain = plain.lstrip() if before in self._rstrip_ids else plain
            plain = plain.rstrip() if after in self._lstrip_ids else plain
            # Without `legacy`, only the very start gains a space, and only if it has none.
            has_space = self._is_legacy or (before is None and not plain.startswith(" "))
            lead = NO_MERGE if self.adds_space and not has_space else ""
            encoded = self._encode_plain(lead + unquote(plain))
            tokens += encoded[len(self._encode_plain(lead)) :]
            tokens += [] if after is None else [after]
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        tokens = []
        for token in self._inner.encode(text):
            if token in self.marker_ids and token != self._inner.unk_id():
                # sentencepiece finds user-defined symbols in any text: spell this one out.
                tokens += self._inner.piece_to_id(list(self._inner.id_to_piece(token)))
            else:
                tokens.append(token)
        return tokens

    def _spell(self, token: int) -> bytes:
        return sentencepiece_bytes(self._inner.id_to_piece(token))


class _TiktokenTokenizer(Tokenizer):
    """The file holds only ranked byte strings. A subclass gives the markers and word pattern."""

    # tiktoken cannot take more at once. Meta cuts at the same places, so the ids agree.
    _MAX_TEXT_CHARS = 400_000
    _MAX_RUN_CHARS = 25_000

    def __init__(self, ranks: dict[bytes, int], words: str, markers: dict[str, int]) -> None:
        super().__init__(markers)
        self._strings = {rank: string for string, rank in ranks.items()}
        self._inner = tiktoken.Encoding("", pat_str=words, mergeable_ranks=ranks, special_tokens={})

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._marker_pattern.split(text)):
            tokens += [self.markers[part]] if index % 2 else self._encode_plain(unquote(part))
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        cuts = [*self._cuts(text), len(text)]
        parts = (text[start:stop] for start, stop in pairwise(cuts))
        return [token for part in parts for token in self._inner.encode_ordinary(part)]

    def _cuts(self, text: str) -> Iterator[int]:
        runs = re.compile(r"\s+|\S+")
        for start in range(0, len(text), self._MAX_TEXT_CHARS):
            yield start
            for run in runs.finditer(text, start, start + self._MAX_TEXT_CHARS):
                yield from range(run.start() + self._MAX_RUN_CHARS, run.end(), self._MAX_RUN_CHARS)

    def _spell(self, token: int) -> bytes:
        return self._strings.get(token, b"")


def _read_ranks(text: str) -> dict[bytes, int]:
    """Parse a tiktoken file, each line of which has a byte string in base64, and its rank."""
    fields = text.split()
    try:
        pairs = zip(fields[::2], fields[1::2], strict=True)
        ranks = {base64.b64decode(string): int(rank) for string, rank in pairs}
    except ValueError:
        raise ValueError("it is cut short, or not a tiktoken file") from None
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or 2 * len(set(ranks.values())) != len(fields):
        raise ValueError("its list of tokens is incomplete")
    return ranks


class Llama3Tokenizer(_TiktokenTokenizer):
    _WORDS = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    _NUM_MARKERS = 256  # They follow the ranked strings. Those with no name here are reserved.
    _NAMED_MARKERS = (
        (0, "<|begin_of_text|>"),
        (1, "<|end_of_text|>"),
        (6, "<|start_header_id|>"),
        (7, "<|end_header_id|>"),
        (8, "<|eom_id|>"),
        (9, "<|eot_id|>"),
        (10, "<|python_tag|>"),
    )

    def __init__(self, text: str) -> None:
        ranks = _read_ranks(text)
        if list(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its list of tokens is incomplete")
        markers = {name: len(ranks) + offset for offset, name in self._NAMED_MARKERS}
        super().__init__(ranks, self._WORDS, markers)
        self.size = len(ranks) + self._NUM_MARKERS
        self.bos_id = self.markers["<|begin_of_text|>"]
        self.eos_id = self.markers["<|end_of_text|>"]


class Qwen4Tokenizer(_TiktokenTokenizer):
    """Qwen3.5's word pattern, without its Unicode normalization.

    Every added token is a marker, since Qwen4's own encoder finds none of them in a message.
    """

    _WORDS = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    # A text completion shows these markers, or its parts would run together.
    _SHOWN = (THINK, END_THINK, "<tool_call>", "</tool_call>")

    def __init__(self, text: str, added_tokens: Mapping[int, AddedToken]) -> None:
        ranks = _read_ranks(text)
        if not added_tokens:
            raise ValueError(
                "its control tokens are missing: the model's tokenizer_config.json must list them "
                "in added_tokens_decoder"
            )
        if (last := max(ranks.values())) + 1 != min(added_tokens):
            raise ValueError(
                f"it is cut short, or another model's: its last id is {last}, and the model's "
                f"control tokens start at {min(added_tokens)}"
            )
        super().__init__(ranks, self._WORDS, {t.content: id_ for id_, t in added_tokens.items()})
        self.hidden_ids -= {self.markers.get(tag) for tag in self._SHOWN}
        self.size = max(added_tokens) + 1
