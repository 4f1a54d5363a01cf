"""Reads what a model's folder says about its tokenizer, besides the vocabulary itself."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from llama_serve.files.json import read_json


class AddedToken(Struct, frozen=True):
    """A token that is matched whole before the rest is tokenized, as in `tokenizers`."""

    content: str
    special: bool = False
    lstrip: bool = False  # It absorbs the white space before it.
    rstrip: bool = False  # It absorbs the white space after it, as Phi-3's tokens do.
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class TokenizerConfig:
    special_tokens: dict[str, str] = field(default_factory=dict)  # by name, such as "bos_token"
    added_tokens: dict[int, AddedToken] = field(default_factory=dict)  # by id
    add_bos_token: bool | None = None  # None leaves it to the tokenizer's file.
    legacy: bool = True  # sentencepiece adds its leading space after each added token too.
    folder: Path | None = None  # where this was read


class _SpecialTokens(Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None

    def by_name(self) -> dict[str, str]:
        tokens = {name: getattr(self, name) for name in _SpecialTokens.__struct_fields__}
        return {name: getattr(token, "content", token) for name, token in tokens.items() if token}


class _ConfigFile(_SpecialTokens):
    added_tokens_decoder: dict[int, AddedToken] = {}
    add_bos_token: bool | None = None
    legacy: bool | None = None


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    """Merge tokenizer_config.json with the older files, which count if it lists no added token."""
    config = read_json(folder / "tokenizer_config.json", _ConfigFile, _ConfigFile())
    older = read_json(folder / "special_tokens_map.json", _SpecialTokens, _SpecialTokens())
    if added := config.added_tokens_decoder:
        special = older.by_name() | config.by_name()
    else:
        special = config.by_name() | older.by_name()
        if not (folder / "tokenizer.json").exists():  # That file would list them itself.
            ids = read_json(folder / "added_tokens.json", dict[str, int], {})
            added = {id_: AddedToken(text) for text, id_ in ids.items()}
    return TokenizerConfig(
        special_tokens=special,
        added_tokens=added,
        add_bos_token=config.add_bos_token,
        legacy=config.legacy is not False,
        folder=folder,
    )
